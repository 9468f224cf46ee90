"""Training on packed conversations, and validation by source."""

import json
import math
import random
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import megatrain
from benchmarks.chaos import DATA
from megatrain.config import load_config
from megatrain.data import load_tokenizer, open_corpus
from megatrain.data.loader.corpus import HeldOut
from megatrain.data.loader.samples import Sample, stack_samples
from megatrain.infer.generation import Generator
from megatrain.kernels.emulation import round_to_fp8
from megatrain.model import Model
from megatrain.precision import Precision
from megatrain.train.batches import batch_on
from tests import small
from tests.data import chats
from tests.data.chats import conversations, marked_tokenizer, turns, write_chats
from tests.data.corpora import documents, jsonl, write
from tests.infer.models import refusal, result, save_model
from tests.parallel.equivalence import assert_matches_one_process
from tests.parallel.fp64 import in_fp64
from tests.recovery.runs import arguments, batch_at, command, rows, signal_at, train, train_on
from tests.report.test_report import drawn, titled  # noqa: F401
from tests.small import EOS, FRONTIER, assemble, new_trainer, small_config, snapshot, worst_error

# The lengths of each sample's conversations, at data.seq_len=12. The third has no real token at MTP depth 2.
LENGTHS = [[4, 9], [3, 2, 5], [2], None, [13], [6, 6], None, [7]]


def mixed_samples(step=1):
    """Conversations with separators and targets anywhere, and plain text where LENGTHS has None."""
    rng = random.Random(step)

    def sample(lengths):
        tokens = np.array([rng.choice((EOS, *rng.choices(range(2, 67), k=4))) for _ in range(sum(lengths or [13]))])
        if lengths is None:
            return Sample(tokens)
        is_target = [n == length - 1 or (n > 0 and rng.random() < 0.5) for length in lengths for n in range(length)]
        return Sample(tokens, np.repeat(range(len(lengths)), lengths), np.array(is_target))

    return list(map(sample, LENGTHS))


def packed_share(trainer, step=1):
    samples = mixed_samples(step)
    own = stack_samples([samples[i] for i in trainer.share(range(len(samples)))], 13, True, None)
    return batch_on(trainer.world.device, trainer.config, own, EOS)


def sequences_in(sample):
    """The ids and the mask of each conversation, or of all of a sample of plain text."""
    if sample.documents is None:
        return [(torch.tensor(sample.tokens), torch.ones(len(sample.tokens), dtype=torch.bool))]
    each = [sample.documents == number for number in np.unique(sample.documents)]
    return [(torch.tensor(sample.tokens[own]), torch.tensor(sample.is_target[own])) for own in each]


def losses_alone(model, ids, is_target):
    """The loss of each target at each depth, for one sequence by itself."""
    out = model(F.pad(ids, (0, 2))[None])  # longer than any MTP depth
    return [
        F.cross_entropy(logits[0, : len(ids[depth + 1 :])], ids[depth + 1 :], reduction="none")[is_target[depth + 1 :]]
        for depth, logits in enumerate([out.logits, *out.mtp_logits])
    ]


@pytest.mark.parametrize("layers", ["", FRONTIER], ids=["latent attention", "other layers"])
def test_a_packed_step_has_the_gradient_of_each_conversation_by_itself(layers):
    config = small_config("train.balance_weight=0", "train.mtp_weight=0.4", "train.micro_batch_size=2", *layers.split())
    trainer = new_trainer(config)
    outcome = trainer.forward_backward(packed_share(trainer))
    got = assemble(snapshot(trainer, grads=True))

    model = Model(config.model, Precision(config.precision, torch.device("cpu")))
    model.load_state_dict(assemble(snapshot(trainer)))
    alone = [losses_alone(model, *sequence) for sample in mixed_samples() for sequence in sequences_in(sample)]
    by_depth = [torch.cat(losses) for losses in zip(*alone, strict=True)]
    (by_depth[0].mean() + 0.2 * by_depth[1].mean() + 0.2 * by_depth[2].mean()).backward()
    want = {name: weight.grad.to_dense() for name, weight in model.named_parameters() if weight.grad is not None}
    assert outcome.targets.tolist() == list(map(len, by_depth)) and len(want) > 40
    assert outcome.losses.tolist() == pytest.approx([losses.mean().item() for losses in by_depth], rel=1e-5)
    assert worst_error({name: got[name] for name in want}, want)[0] < 1e-4


def test_padding_changes_no_loss_gradient_or_load():
    def step(filler):
        trainer, samples = new_trainer(small_config()), stack_samples(mixed_samples(), 13, True, None)
        samples.tokens[np.arange(13) >= samples.lengths[:, None]] = filler
        tally = trainer.forward_backward(batch_on(torch.device("cpu"), trainer.config, samples, EOS)).tally
        return tally, assemble(snapshot(trainer, grads=True)) | {"tally": tally.all}

    (tally, first), (_, second) = step(5), step(40)
    assert worst_error(first, second)[0] < 1e-5
    inputs = [min(len(sample.tokens), 12) for sample in mixed_samples()]
    real = [sum(count - depth for count in inputs) for depth in (0, 0, 1, 2)]
    assert tally.load[1:].sum(1).tolist() == [3 * count for count in real]


def _round_columns_without_subnormals(x, format, by_columns, power_of_two):
    """Under `ep` a weight gradient's tiles cover other tokens, so other values fall below E4M3's normal range."""
    rounded, (mantissa, exponent) = round_to_fp8(x, format, by_columns, power_of_two), x.frexp()
    return rounded._replace(data=torch.ldexp((16 * mantissa).round() / 16, exponent)) if by_columns else rounded


def record_packed(config):
    with (
        mock.patch.object(small, "share", packed_share),
        mock.patch("megatrain.kernels.definitions.linear.round_to_fp8", _round_columns_without_subnormals),
        in_fp64(),
    ):
        return small.record_training(config)


MORE_LAYOUTS = [
    (2, "", ""),
    (4, "tp=2 pp=2 ep=2", ""),
    (2, "tp=2", FRONTIER),
    (2, "cp=2", FRONTIER),
    (4, "cp=2 tp=2", ""),
    (4, "pp=2 ep=2 schedule=dualpipev split=[2,1,1,3] train.micro_batch_size=1", ""),
    (4, "pp=2 tp=2 schedule=interleaved train.micro_batch_size=1", ""),
    (2, "ep=2 train.recompute=blocks", "precision.recipe=fp8 train.micro_batch_size=1"),
]


@pytest.mark.parametrize(
    ("ranks", "layout", "shared"),
    [(2, "cp=2", ""), *(pytest.param(*case, marks=pytest.mark.manual) for case in MORE_LAYOUTS)],
)
def test_the_layout_does_not_change_a_packed_step(ranks, layout, shared):
    assert_matches_one_process(ranks, layout, f"train.steps=1 {shared}", record_packed, bound=1e-11)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A run from a model without a template, on its text and conversations, and on other text that never joins."""
    folder = tmp_path_factory.mktemp("tuned")
    file = write_chats(folder / "chats.jsonl", conversations(150, words=1))
    ended = command(
        "prepare", file, "--out", folder / "chats", "--chat", "--tokenizer", DATA, "--chat-template", "plain"
    )
    assert ended.code == 0, ended.text
    train(folder / "base", "train.steps=1")
    later = write(folder / "later.jsonl", jsonl(documents(300, 5)))
    weights = {DATA: 1, folder / "chats": 2, later: {1: 0, 99: 1}}
    sources = [{"path": str(path), "weight": weight} for path, weight in weights.items()]
    keys = f"data.path={json.dumps(sources, separators=(',', ':'))} data.seq_len=96 data.validation_tokens=600"
    keys += f" train.init_from={folder / 'base'} train.steps=2 train.validate_every=2 train.validation_sequences=5"
    train(folder / "run", keys)
    return folder, keys


def test_each_source_is_validated_on_its_own_first_sequences(tuned):
    folder, keys = tuned
    corpus, model = open_corpus(load_config(arguments(folder / "run", keys))), megatrain.load(folder / "run")
    row = rows(folder / "run")[-1]
    assert list(row["val_loss_by_source"]) == [str(DATA), str(folder / "chats"), str(folder / "later.jsonl")]
    for source, name in enumerate(row["val_loss_by_source"]):
        sequences = [each for n in range(5) for each in sequences_in(corpus.validation_sample(HeldOut(source, n)))]
        losses = torch.cat([losses_alone(model, *sequence)[0] for sequence in sequences]).detach()
        size = corpus.tokenizer.count_bytes(torch.cat([ids[1:][is_target[1:]] for ids, is_target in sequences]))
        assert row["val_loss_by_source"][name] == pytest.approx(losses.mean().item(), rel=1e-5)
        assert row["val_bits_per_byte_by_source"][name] == pytest.approx(losses.sum().item() / math.log(2) / size)
    mixed = [each for held in corpus.validation_plan(5)[0] for each in sequences_in(corpus.validation_sample(held))]
    overall = torch.cat([losses_alone(model, *sequence)[0] for sequence in mixed]).mean().item()
    assert row["val_loss"] == pytest.approx(overall, rel=1e-5)


@pytest.mark.parametrize(
    "layout",
    [
        "tp=2",
        *(pytest.param(layout, marks=pytest.mark.manual) for layout in ("pp=2", "cp=2", "ep=2", "engine=deepspeed")),
    ],
)
def test_a_run_on_four_ranks_has_the_same_metrics(tuned, tmp_path, layout):
    train_on(4, tmp_path / "run", f"{tuned[1]} parallel.{layout}")
    for got, want in zip(rows(tmp_path / "run"), rows(tuned[0] / "run"), strict=True):
        for key in ("loss", "grad_norm", "val_loss", "val_loss_by_source", "val_bits_per_byte_by_source"):
            assert got[key] == pytest.approx(want[key], rel=1e-5), key


def test_conversations_may_join_a_run_when_it_is_resumed(tuned, tmp_path):
    sources = [{"path": str(DATA), "weight": 1}, {"path": str(tuned[0] / "chats"), "weight": {1: 0, 3: 1}}]
    plain = "data.seq_len=96 train.steps=4 train.validate_every=2"
    mixed = f"{plain} data.path={json.dumps(sources, separators=(',', ':'))}"
    train(tmp_path / "planned", mixed)
    train(tmp_path / "run", plain, signal_at(1), code=75)
    assert not load_tokenizer(tmp_path / "run").chat_template
    train(tmp_path / "run", mixed)
    for key in ("loss", "val_loss", "val_loss_by_source"):
        assert rows(tmp_path / "run")[-1][key] == pytest.approx(rows(tmp_path / "planned")[-1][key], rel=1e-5)
    assert load_tokenizer(tmp_path / "run").chat_template and len(rows(tmp_path / "run")[-1][key]) == 2


def test_eval_gives_the_runs_figures_for_any_model(tuned, tmp_path, capsys):
    run, row = tuned[0] / "run", rows(tuned[0] / "run")[-1]
    result(capsys, "export", run, "--out", tmp_path / "export", "--format", "fp32")
    for model in ([run], [tmp_path / "export", "--data", run]):
        scores = result(capsys, "eval", *model, "--max-sequences", 5)
        for key in ("loss", "loss_by_source", "bits_per_byte_by_source"):
            assert scores[key] == pytest.approx(row[f"val_{key}"], rel=1e-5)
    whole = result(
        capsys, "eval", run, "--seq-len", 128, "--data", tuned[0] / "chats", "--data", tuned[0] / "later.jsonl"
    )
    alone = result(capsys, "eval", run, "--seq-len", 128, "--data", tuned[0] / "chats")
    assert alone["tokens"] == json.loads((tuned[0] / "chats" / "manifest.json").read_text())["chat"]["targets"]
    assert whole["loss_by_source"][str(tuned[0] / "chats")] == pytest.approx(alone["loss"], rel=1e-5)
    assert "scored alone" in refusal(capsys, "eval", run, "--data", run, "--data", DATA)


def test_a_model_with_another_tokenizer_is_scored_on_the_same_text(tuned, tmp_path, capsys):
    save_model(tmp_path / "other", "model.vocab_size=420", tokenizer=marked_tokenizer())
    own = result(capsys, "eval", tuned[0] / "base", "--max-sequences", 9)
    other = result(capsys, "eval", tmp_path / "other", "--data", tuned[0] / "base", "--max-sequences", 9)
    # The two differ in each sample's first token, which is no target.
    assert other["bytes"] == pytest.approx(own["bytes"], abs=9 * 4) and other["tokens"] != own["tokens"]
    assert "another tokenizer" in refusal(capsys, "eval", tmp_path / "other", "--data", tuned[0] / "run")


def test_the_report_has_a_chart_for_each_source(tuned, tmp_path, capsys, drawn):  # noqa: F811
    result(capsys, "report", tuned[0] / "run", "--out", tmp_path / "page.html")
    figures, name = titled(drawn, tmp_path / "page.html"), str(tuned[0] / "later.jsonl")
    for title, key in (("Loss", "val_loss_by_source"), ("Bits per byte", "val_bits_per_byte_by_source")):
        assert list(figures[f"{title}: {name}"].lines[0].get_ydata()) == [r[key][name] for r in rows(tuned[0] / "run")]


def test_batch_shows_the_targets(tuned):
    sample = next(sample for sample in batch_at(tuned[0] / "run", 1) if "loss_mask" in sample)
    assert sample["marked_text"].count("assistant:\n⟦") == sample["marked_text"].count("</s>⟧") > 0


def test_the_template_travels_to_generation_and_into_an_export(tuned, tmp_path, capsys):
    run, messages = tuned[0] / "run", [{"role": "system", "content": "Be brief."}, *turns("ka mo")]
    result(capsys, "export", run, "--out", tmp_path / "export")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    want = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert want.count(load_tokenizer(run).eos_id) == 2
    chat = partial(result, capsys, "generate", run, "--chat", "--max-new-tokens", 2)
    with mock.patch.object(Generator, "run", autospec=True, side_effect=Generator.run) as spy:
        chat("--prompt", "ka mo", "--system", "Be brief.", "--prompts", write_chats(tmp_path / "a.jsonl", [messages]))
    assert [request.tokens[: request.prompt_length] for request in spy.call_args.args[1]] == [want, want]
    assert "no chat template" in refusal(capsys, "generate", tuned[0] / "base", "--chat", "--prompt", "a")
    answered = write_chats(tmp_path / "b.jsonl", [turns("a", "b")])
    assert "line 1" in refusal(capsys, "generate", run, "--chat", "--prompts", answered)


def test_a_base_model_learns_a_reply_and_to_stop_at_a_marker_that_is_not_its_separator(tmp_path, capsys):
    marked_tokenizer().save(tmp_path / "tokenizer")
    file = write_chats(tmp_path / "a.jsonl", [turns(f"{n}?", "No.") for n in range(99)])
    options = "--chat", "--tokenizer", tmp_path / "tokenizer", "--chat-template", write(tmp_path / "t", chats.CHATML)
    result(capsys, "prepare", file, "--out", tmp_path / "chats", *options)
    train(tmp_path / "run", f"data.path={tmp_path / 'chats'} train.steps=25 optimizer.lr=3e-2")
    reply = result(capsys, "generate", tmp_path / "run", "--chat", "--prompt", "7?")
    assert (reply["text"], reply["finish_reason"]) == ("No.", "eos")
    result(capsys, "export", tmp_path / "run", "--out", tmp_path / "export")
    stops = transformers.GenerationConfig.from_pretrained(tmp_path / "export").eos_token_id
    assert marked_tokenizer().spell(stops) == "<|endoftext|><|im_end|>"
