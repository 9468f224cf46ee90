"""A model with a hash table, a latent and SiTU: exported, read back, and generated from."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import megatrain
from megatrain.errors import UserError
from megatrain.infer.frozen import load_frozen
from megatrain.infer.saved import open_model
from tests.hf.oracle import IDS, worst_error
from tests.infer.models import result, save_model
from tests.infer.test_cache import stepwise_logits
from tests.model.moe_keys import EVERY_OPTION, V4_EXPERTS

TABLE = "model.layers.1.mlp.gate.tid2eid"
MANY_EXPERTS = "model.n_routed_experts=300 model.num_hidden_layers=2 model.num_nextn_predict_layers=0"


def repeat_an_expert(model):
    table = model.layers["1"].mlp.gate.tid2eid
    table[::2, 0] = table[::2, 1]


@pytest.mark.parametrize("keys", [EVERY_OPTION, V4_EXPERTS], ids=["every option", "V4"])
@torch.no_grad()
def test_an_export_and_the_cache_give_the_logits_of_training(keys, tmp_path, capsys):
    model = save_model(tmp_path / "run", *keys.split(), edit=repeat_an_expert)
    result(capsys, "export", tmp_path / "run", "--out", tmp_path / "out", "--format", "fp32")
    want = model(IDS).logits
    assert torch.equal(megatrain.load(tmp_path / "out")(IDS).logits, want)
    frozen = load_frozen(open_model(tmp_path / "out"), torch.device("cpu"), None)
    assert worst_error(stepwise_logits(frozen, "fp32")[1], want) < 1e-5


def test_a_table_is_stored_as_integers_and_checked_when_it_is_read(tmp_path, capsys):
    """BF16 cannot hold the odd numbers above 256."""
    model, out = save_model(tmp_path / "run", *f"{V4_EXPERTS} {MANY_EXPERTS}".split()), tmp_path / "out"
    table = model.layers["1"].mlp.gate.tid2eid
    result(capsys, "export", tmp_path / "run", "--out", out, "--format", "bf16")
    [file] = out.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    assert tensors[TABLE].dtype == torch.int64 and torch.equal(tensors[TABLE], table) and table.max() > 256

    def load_with(stored):
        save_file(tensors | {TABLE: stored}, file)
        return megatrain.load(out).layers["1"].mlp.gate.tid2eid

    assert torch.equal(load_with(table.int()), table)
    for wrong, cause in [(table.bfloat16(), "I64 or I32"), (table.long() + 300, "0 to 299"), (-table.long(), "from -")]:
        with pytest.raises(UserError, match=cause):
            load_with(wrong)
