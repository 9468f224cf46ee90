import json
import math
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain.data import load_tokenizer
from megatrain.data.loader.samples import Sample
from megatrain.infer.evaluation import evaluate
from megatrain.infer.request import Request
from megatrain.infer.saved import open_model
from megatrain.infer.sequences import EvalData, EvalSample, given_sequences
from megatrain.infer.text import TextStream, sample
from megatrain.parallel.world import join
from tests.infer.models import command, letters, refusal, result, save_model
from tests.ranks import run_ranks

DOCUMENTS = ["a café, near the sea.", "b", "the quick brown fox jumps over the lazy dog" * 3]


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    (folder / "documents.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    return save_model(folder / "run", "model.max_position_embeddings=40", "data.mask_documents=false"), folder / "run"


@pytest.fixture
def run(random_model):
    return random_model[1]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A few FP8 steps with a sentencepiece tokenizer, in a folder that has moved since."""
    from megatrain.cli import main
    from tests.small import SHAPE

    folder = tmp_path_factory.mktemp("trained")
    settings = {item.partition("=")[0]: item for item in SHAPE.split()} | {
        "model.vocab_size": "model.vocab_size=400",
        "precision.recipe": "precision.recipe=fp8",
    }
    with pytest.raises(SystemExit, match="0"):
        main(["train", *settings.values(), f"data.path={json.decoder.__file__}", f"run.dir={folder / 'first'}"])
    return (folder / "first").rename(folder / "moved")


def test_any_model_can_be_scored_with_its_experts_in_fp4(tmp_path, capsys):
    keys = "model.index_topk=4", "model.index_head_dim=6", "precision.fp4_indexer=false"
    (text := tmp_path / "text.txt").write_text(DOCUMENTS[2])
    for recipe in ("fp8", "fp4_qat"):  # the same weights
        save_model(tmp_path / recipe, *keys[: 2 + (recipe != "fp8")], f"precision.recipe={recipe}")
    plain, qat = (result(capsys, "eval", tmp_path / recipe, "--data", text)["loss"] for recipe in ("fp8", "fp4_qat"))
    assert result(capsys, "eval", tmp_path / "fp8", "--data", text, "--precision", "FP4_QAT")["loss"] == qat != plain


def test_streamed_text_is_the_json_text(run, capsys):
    arguments = ["generate", run, "--prompt", "the sea", "--prompt", "a", "--seed", 1, "--max-new-tokens", 20]
    batch = result(capsys, *arguments, "--ignore-eos", "--temperature", 5)
    assert batch["text"] == [letters().decode(ids) for ids in batch["token_ids"]]
    assert [len(ids) for ids in batch["token_ids"]] == [20, 20] and batch["tokens_per_s"] > 0
    code, out, err = command(capsys, *arguments, "--ignore-eos", "--temperature", 5)
    assert (code, out) == (0, "=== prompt 1\nthe sea{}\n=== prompt 2\na{}\n".format(*batch["text"]))
    assert err.startswith("40 tokens")


def test_ids_that_the_tokenizer_lacks_are_never_drawn(tmp_path, capsys):
    save_model(tmp_path / "run", edit=lambda model: model.lm_head.weight[60:].mul_(100))
    for more in ([], ["--top-k", 5], ["--temperature", 2, "--draft-depth", 2]):
        out = result(capsys, "generate", tmp_path / "run", "--prompt", "a", "--max-new-tokens", 10, *more)
        assert max(out["token_ids"]) < 60 and len(out["acceptance"]) == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [("p.txt", "\ufeffthe sea\r\n\r\né \r\n"), ("p.JSONL", '{"prompt": "the sea"}\n\n{"prompt": "\\u00e9 ", "id": 2}')],
)
def test_prompts_come_from_a_file(name, content, run, tmp_path, capsys):
    (tmp_path / name).write_bytes(content.encode())
    want = result(capsys, "generate", run, "--prompt", "the sea", "--prompt", "é ", "--max-new-tokens", 5)
    got = result(capsys, "generate", run, "--prompts", tmp_path / name, "--max-new-tokens", 5)
    assert got["token_ids"] == want["token_ids"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "no prompt"),
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "a", "--prompt", "a" * 40], "prompt 2 is too long: it has 40 tokens"),
        (["--prompt", "a" * 30, "--max-new-tokens", 11], "try --max-new-tokens 10"),
        (["--prompt", "\udcff"], "UTF-8"),
        (["--prompts", "absent.txt"], "absent.txt"),
        (["--chat", "--prompt", " "], "--prompt is empty"),
        (["--prompt", "a", "--temperature", "nan"], "--temperature"),
        (["--prompt", "a", "--top-p", 0], "--top-p"),
        (["--prompt", "a", "--top-k", 0], "--top-k"),
        (["--prompt", "a", "--draft-depth", 3], "2 MTP modules"),
        (["--prompt", "a", "--draft-depth", 1, "--no-speculative"], "only one"),
        (["--prompt", "a", "--cache-gib", 1e-6], "try --cache-gib 1.6e-05"),
        (["--prompt", "a", "--layers", "1,2"], "each of the 1 ranks"),
    ],
)
def test_bad_input_is_named(arguments, named, run, capsys):
    assert named in refusal(capsys, "generate", run, *arguments)


def test_a_folder_without_a_model_is_named(tmp_path, capsys):
    assert "does not exist" in refusal(capsys, "eval", tmp_path / "absent")
    assert "holds no model" in refusal(capsys, "export", tmp_path, "--out", tmp_path / "out")
    (tmp_path / "config.yaml").touch()
    assert "no checkpoint yet" in refusal(capsys, "generate", tmp_path, "--prompt", "a")


def test_torchrun_prints_one_result(run, capsys):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = ["generate", str(run), "--prompt", "the sea", "--prompt", "a", "--max-new-tokens", "8"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*launcher, "-m", "megatrain", *arguments, "--json"], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    out = json.loads(done.stdout)
    assert out["token_ids"] == result(capsys, *arguments)["token_ids"] and len(out["busy"]) == 2


def test_a_sample_is_cut_to_the_context(run):
    text = sample(run, "abc" * 30, 100)
    assert text.startswith(("abc" * 30)[-20:]) and 20 < len(text) <= 40 and text == sample(run, "abc" * 30, 100)


TEXT = st.text(" \nab_é日🙂", min_size=1, max_size=12)


@given(prompt=TEXT, rest=TEXT, step=st.integers(1, 3))
def test_a_stream_never_splits_a_character_or_loses_a_space(trained, prompt, rest, step):
    tokenizer = load_tokenizer(trained)
    ids, new = tokenizer.encode(prompt), tokenizer.encode(rest)
    request = Request(0, list(ids), len(ids), 99)
    stream, pieces = TextStream(request, tokenizer), []
    for start in range(0, len(new), step):
        request.tokens += new[start : start + step]
        pieces.append(stream.read())
    assert prompt + "".join(pieces) == tokenizer.decode(ids + new)


def test_eval_scores_every_token_once(random_model, capsys):
    model, run = random_model
    stream = [1, *(token for text in DOCUMENTS for token in [*letters().encode(text), 1])]
    losses, hits = [[], [], []], [[], [], []]
    for start in range(0, len(stream) - 1, 12):
        window = torch.tensor(stream[start : start + 13])
        out = model(window[None, :-1])
        for depth, logits in enumerate([out.logits, *out.mtp_logits]):
            losses[depth] += torch.nn.functional.cross_entropy(
                logits[0], window[depth + 1 :], reduction="none"
            ).tolist()
            hits[depth] += (logits[0].argmax(-1) == window[depth + 1 :]).tolist()
    got, size = result(capsys, "eval", run, "--data", run.parent / "documents.jsonl"), len("".join(DOCUMENTS).encode())
    assert (got["tokens"], got["bytes"]) == (len(stream) - 1, size)
    assert [got["loss"], *got["mtp_loss"]] == pytest.approx([sum(x) / len(x) for x in losses], rel=1e-5)
    assert got["accuracy"] == pytest.approx([sum(x) / len(x) for x in hits]) and any(got["accuracy"])
    assert got["perplexity"] == pytest.approx(math.exp(got["loss"]))
    assert got["bits_per_byte"] == pytest.approx(sum(losses[0]) / math.log(2) / size, rel=1e-5)
    assert f"depth 2: loss {got['mtp_loss'][1]:.4f}" in command(capsys, "eval", run, "--data", got["data"])[1]


def test_a_limit_on_sequences_is_shared_by_all_the_data(run, tmp_path, capsys):
    (first := tmp_path / "a.txt").write_text("abc " * 200)
    (second := tmp_path / "b.txt").write_text("the quick brown fox " * 50)
    alone = [result(capsys, "eval", run, "--data", file, "--max-sequences", 2)["loss"] for file in (first, second)]
    both = ["eval", run, "--data", first, "--data", second, "--max-sequences"]
    assert result(capsys, *both, 4)["loss"] == pytest.approx(sum(alone) / 2, rel=1e-5) != alone[0]
    assert "try 2 or more" in refusal(capsys, *both, 1)


def evaluate_on_ranks(run, stages):
    with join() as world:
        sequences = list(given_sequences([str(run.parent / "documents.jsonl")], letters(), 12, "text", None))
        samples = [EvalSample(Sample(ids), n % 2, n % 3 < 2) for n, ids in enumerate(sequences)]
        data = [EvalData(samples[:n], 12, ["even", "odd"]) for n in (1, 99)]
        return [evaluate(open_model(run), letters(), some, world, s) for s in stages for some in data]


def test_eval_is_the_same_on_many_ranks(run):
    wanted = evaluate_on_ranks(run, [1])
    for got, want in zip(run_ranks(4, evaluate_on_ranks, run, [1, 2, 4])[0], wanted * 3, strict=True):
        assert (got.tokens, got.bytes, got.accuracy) == (want.tokens, want.bytes, want.accuracy)
        assert [got.loss, *got.mtp_loss] == pytest.approx([want.loss, *want.mtp_loss], rel=1e-6)
        assert got.loss_by_source == pytest.approx(want.loss_by_source)


def test_eval_of_a_run_gives_its_last_validation_loss(trained, capsys):
    logged = json.loads((trained / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]
    assert result(capsys, "eval", trained, "--max-sequences", 64)["loss"] == pytest.approx(logged, rel=1e-4)
    assert not (trained.parent / "first").exists()
    assert "--seq-len 12" in refusal(capsys, "eval", trained, "--seq-len", 8)


def test_eval_reads_prepared_data_and_exports_alike(trained, run, tmp_path, capsys):
    text = run.parent / "documents.jsonl"
    result(capsys, "prepare", text, "--out", tmp_path / "data", "--tokenizer", trained, "--workers", 1)
    result(capsys, "export", trained, "--out", tmp_path / "out", "--format", "fp32")
    want = result(capsys, "eval", trained, "--data", text)
    assert (
        result(capsys, "eval", tmp_path / "out", "--data", tmp_path / "data", "--precision", "fp8")["loss"]
        == want["loss"]
    )
    assert "another tokenizer" in refusal(capsys, "eval", run, "--data", tmp_path / "data")
