"""A published model, fetched from the Hugging Face hub by name."""

import json
from unittest import mock

import pytest
import torch
import transformers

import megatrain
from megatrain.kernels import blocked_attention
from megatrain.model import Model
from megatrain.precision import Precision
from tests.hf.oracle import open_stock, worst_error
from tests.infer.models import command, result
from tests.parallel.fp64 import in_fp64
from tests.ranks import run_ranks
from tests.small import relative_error, small_config

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def unquantised(model):
    exact = Model(model.config, Precision(small_config().precision, torch.device("cpu")))
    exact.load_state_dict(model.state_dict())
    return exact.requires_grad_(False)


def logits_on_both_sides(source, export, ids):
    """Ours and transformers' in FP32, and then in FP64. `double()` would leave its norms and its rotation in FP32."""
    model, stock = megatrain.load(source), open_stock(export)
    narrow = unquantised(model)(ids).logits, stock(ids).logits
    with in_fp64(), mock.patch.object(blocked_attention._gather, "__defaults__", (torch.float64,)):
        exact = transformers.AutoModelForCausalLM.from_config(stock.config, dtype=torch.float64).requires_grad_(False)
        exact.load_state_dict(stock.state_dict())
        return *narrow, unquantised(model)(ids).logits, exact(ids).logits


def assert_same_logits(source, export, ids):
    """Returns the exact ones, and a report.

    Single positions are compared in FP64, as over 30 blocks either side's FP32 may be off by over 1e-5 at the worst.
    """
    ((ours, theirs, ours_exact, exact),) = run_ranks(1, logits_on_both_sides, source, export, ids)
    overall, wide = relative_error(ours, theirs), worst_error(ours_exact, exact)
    assert overall < 1e-5 and wide < 1e-11
    worst = (worst_error(*pair) for pair in ((ours, theirs), (ours, exact), (theirs, exact)))
    report = "worst position {:.1e} apart; from FP64, ours {:.1e} and transformers' {:.1e}".format(*worst)
    return exact, f"FP32: {overall:.1e} apart, {report}. FP64: {wide:.1e}"


@pytest.mark.manual
def test_it_has_transformers_logits_trains_on_and_exports_with_its_chat_template(tmp_path, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    published, imported = assert_same_logits(NAME, NAME, ids)

    (tmp_path / "text.txt").write_text("The lighthouse keeper of Orsk paints his gulls green every Tuesday.\n" * 100)
    keys = f"""train.init_from={NAME} data.path={tmp_path / "text.txt"} data.seq_len=32 run.dir={tmp_path / "run"}
        model.num_nextn_predict_layers=1 train.steps=4 train.global_batch_size=2 train.validation_sequences=1
        train.log_every=1 optimizer.lr=1e-4 optimizer.warmup_steps=0 precision.recipe=bf16""".split()
    assert command(capsys, "train", *keys)[0] == 0
    rows = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert rows[-1]["loss"] < 0.8 * rows[0]["loss"] and rows[-1]["mtp_loss"] < rows[0]["mtp_loss"]

    written = result(capsys, "export", tmp_path / "run", "--out", tmp_path / "out", "--format", "fp32")
    assert written["architecture"] == "LlamaForCausalLM"
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert again.chat_template == tokenizer.chat_template
    assert again.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"] == ids[0].tolist()
    trained, exported = assert_same_logits(tmp_path / "run", tmp_path / "out", ids)
    assert worst_error(trained, published) > 1e-5
    stock = open_stock(tmp_path / "out")
    assert "Paris" in again.decode(stock.generate(ids, max_new_tokens=10, do_sample=False)[0, ids.shape[1] :])
    print(f"imported: {imported}\nexported: {exported}\nloss {rows[0]['loss']:.2f} to {rows[-1]['loss']:.2f}")
