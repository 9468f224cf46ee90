from pathlib import Path

import pytest
import torch

from megatrain.config import ModelConfig, load_config
from megatrain.errors import UserError
from megatrain.train.init_from import SourceModel, adopt
from megatrain.train.initial_weights import load_weights
from tests.infer.models import save_model
from tests.small import new_trainer, small_config


def adopted(source, *keys):
    said, given = [], {key.partition("=")[0] for key in keys}
    source = SourceModel(Path("there"), source, source.max_position_embeddings, lacks_router_bias=False)
    return adopt(load_config(["train.init_from=there", *keys]), source, given, said.append), said


def test_settings_are_checked_against_the_sources_shape():
    source = ModelConfig(max_position_embeddings=32768, index_topk=8)
    assert adopted(source, "data.seq_len=8192", "train.indexer_stage=warmup")[0].model == source
    with pytest.raises(UserError, match="max_position_embeddings=32768"):
        adopted(source, "data.seq_len=40000")


@pytest.mark.parametrize(("theirs", "ours"), [("chain", "parallel"), ("parallel", "chain"), ("parallel", "parallel")])
def test_mtp_modules_of_the_other_style_are_initialised_anew(theirs, ours, tmp_path):
    source = save_model(tmp_path / "source", f"model.mtp_style={theirs}", "run.seed=5").state_dict()
    assert adopted(ModelConfig(mtp_style=theirs), f"model.mtp_style={ours}")[0].model.mtp_style == ours
    trainer, said = new_trainer(small_config(f"model.mtp_style={ours}")), []
    fresh = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    load_weights(trainer, tmp_path / "source", said.append)
    for name, tensor in trainer.model.state_dict().items():
        anew = theirs != ours and name.startswith(("layers.3.", "layers.4."))
        assert torch.equal(tensor, (fresh if anew else source)[name]), name
    assert len(said) == 2 * (theirs != ours)


def test_a_dense_model_can_gain_an_indexer_but_not_another_width():
    config, said = adopted(
        ModelConfig(hidden_size=64), "model.index_topk=4", "model.index_n_heads=2", "model.hidden_size=32"
    )
    assert (config.model.index_topk, config.model.index_n_heads, config.model.hidden_size) == (4, 2, 64)
    assert said == [
        "data.seq_len is 128; set it to use more of the source's context of 4096",
        "model.hidden_size is 64, as in train.init_from, and not 32",
    ]
