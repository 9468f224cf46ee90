"""A published model, fetched from the Hugging Face hub by name."""

import json

import pytest
import torch
import transformers

import megatrain
from megatrain.model import Model
from megatrain.precision import Precision
from tests.hf.oracle import open_stock, worst_error
from tests.infer.models import command, result
from tests.small import small_config

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def in_fp32(model):
    exact = Model(model.config, Precision(small_config().precision, torch.device("cpu")))
    exact.load_state_dict(model.state_dict())
    return exact.requires_grad_(False)


@pytest.mark.manual
def test_it_has_transformers_logits_trains_on_and_exports_with_its_chat_template(tmp_path, capsys):
    """transformers runs in FP64: over 30 blocks, its own FP32 logits are already 9e-6 from those."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    published = open_stock(NAME).double()(ids).logits
    imported = worst_error(in_fp32(megatrain.load(NAME))(ids).logits, published)
    assert imported < 1e-5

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
    stock = open_stock(tmp_path / "out").double()
    exported = worst_error(stock(ids).logits, in_fp32(megatrain.load(tmp_path / "run"))(ids).logits)
    assert exported < 1e-5 < worst_error(stock(ids).logits, published)
    assert "Paris" in again.decode(stock.generate(ids, max_new_tokens=10, do_sample=False)[0, ids.shape[1] :])
    print(f"logits within {imported:.1e} and {exported:.1e}; loss {rows[0]['loss']:.2f} to {rows[-1]['loss']:.2f}")
