"""What users get from context parallelism: memory, even work, plans, refusals, and the manual's extension."""

import shlex

import pytest
import torch
import yaml

from megatrain.config import load_config
from megatrain.config.layout import check_layout, layout_problem
from megatrain.errors import UserError
from megatrain.plan import check_memory
from megatrain.spec.chunks import chunks_per_rank
from megatrain.spec.layers.latent_attention import LatentAttentionSpec
from megatrain.spec.layers.mlp import MLPSpec
from megatrain.spec.model import model_spec
from tests.manual import BLOCK, ROOT
from tests.parallel.context_costs import LONG_STEPS, activations, attention_blocks, random_documents
from tests.plan.commands import run
from tests.recovery.runs import events, rows, signal_at, train, train_on
from tests.small import small_config


def test_four_ranks_hold_about_a_quarter_of_the_activations_each():
    keys = "layers=2 model.first_k_dense_replace=2 model.num_nextn_predict_layers=0 recompute=none"
    keys += " model.vocab_size=256"  # the head's forward holds its weight's gradient, which is no activation
    alone, shared = (activations("deepseek-v3", keys, cp) for cp in (1, 4))
    assert shared.saved <= 0.35 * alone.saved
    assert shared.peak <= 0.35 * alone.peak


@pytest.mark.manual
@pytest.mark.parametrize("case", LONG_STEPS, ids=lambda case: case.preset)
def test_a_step_of_131072_tokens_fits_in_80_gb(case):
    predicted, allocated, _ = case.measure()
    assert allocated < 80e9
    assert predicted == pytest.approx(allocated, rel=0.1)


@pytest.mark.parametrize("cp", [2, 4, 8])
def test_ranks_share_attention_evenly_and_skip_the_blocks_between_documents(cp):
    positions = torch.arange(8192)[None]
    assert attention_blocks(positions * 0, cp).tolist() == [64 * 65 // 2 // cp] * cp
    assert attention_blocks(positions // 1024, cp).tolist() == [8 * (8 * 9 // 2) // cp] * cp


@pytest.mark.parametrize("cp", [2, 4, 8])
@pytest.mark.parametrize("mean", [1024, 4096, 32768])
def test_the_busiest_rank_is_within_five_percent_of_the_mean_in_every_micro_batch_of_documents(cp, mean):
    for documents in random_documents(3, 32768, mean):
        blocks = attention_blocks(documents, cp).double()
        assert blocks.max() <= 1.05 * blocks.mean()


@pytest.mark.parametrize("mean", [1024, 4096, 32768])
def test_so_it_is_over_a_step_of_a_model_with_delta_attention(mean):
    blocks = torch.stack([attention_blocks(each, 8, "kimi-k3") for each in random_documents(4, 131072, mean)]).double()
    assert blocks.amax(1).sum() <= 1.05 * blocks.mean(1).sum()


@pytest.mark.parametrize(
    ("preset", "length", "chunks"),
    [
        ("deepseek-v3", 32768, 32),
        ("deepseek-v3", 5 * 128, 5),
        ("deepseek-v3", 1000, 2),  # no number of chunks makes whole blocks
        ("deepseek-v4-flash", 8192, 8),
        ("kimi-k3", 16384, 16),
        ("kimi-k3", 2048, 2),
    ],
)
def test_chunks_are_whole_blocks_and_as_long_as_the_layers_need(preset, length, chunks):
    layers = model_spec(load_config([preset]).model).layers
    assert chunks_per_rank(layers, length, masks_documents=True) == chunks
    assert chunks_per_rank(layers, length, masks_documents=False) == 2


@pytest.mark.parametrize(
    ("ranks", "keys", "message"),
    [
        (4, "parallel.cp=4 data.seq_len=12", "into 8 equal chunks; try data.seq_len=8 or data.seq_len=16"),
        (8, "parallel.cp=2 parallel.tp=4 data.seq_len=10", "try data.seq_len=8 or data.seq_len=16"),
        (8, "parallel.cp=2 parallel.tp=4 train.micro_batch_size=1", "× parallel.cp=2 does not divide a micro-batch"),
        (2, "parallel.cp=3", "launch a multiple of 3(?s:.*)parallel.pp=1 parallel.cp=2"),
    ],
)
def test_what_does_not_divide_is_refused(ranks, keys, message):
    with pytest.raises(UserError, match=message):
        check_layout(small_config(*keys.split()), ranks)


def test_a_layer_that_does_not_say_that_it_supports_it_is_refused(monkeypatch):
    class AnotherModule(LatentAttentionSpec):
        module = "elsewhere:Attention"

    class SameModule(LatentAttentionSpec):
        pass

    assert SameModule.supports_context_parallelism() and not AnotherModule.supports_context_parallelism()
    monkeypatch.delattr(MLPSpec, "context_traffic")
    assert "MLPSpec" in layout_problem(small_config("parallel.cp=2", "data.seq_len=28", "model.hidden_size=23"), 2)


def test_plan_shares_a_sequence_that_fits_no_other_way(capsys):
    line = "plan deepseek-v2-lite --gpus 16 --json --top 1 model.max_position_embeddings=524288 data.seq_len=524288"
    line += " train.batch_ramp=null train.global_batch_size=4 parallel.tp=1 parallel.pp=1"
    (best,) = run(capsys, line)["layouts"]
    assert f"parallel.cp={best['cp']}" in best["overrides"] and best["bytes_per_token"]["context"] > 0
    assert best["cp"] * best["dp"] == 16
    assert "cannot cut data.seq_len" in run(capsys, f"{line} parallel.cp=3".replace("16", "12"))["problem"]


def _manual():
    """The page's config, and the keys of its commands."""
    page = (ROOT / "docs/long-context.md").read_text(encoding="utf-8")
    commands = BLOCK.search(page)[3].replace("\\\n", "").splitlines()
    keys = [dict(word.split("=") for word in shlex.split(line.partition("extend.yaml")[2])) for line in commands]
    return page.partition("```yaml\n")[2].partition("```")[0], keys


def test_the_manuals_extension_fits_its_gpus(tmp_path):
    config, phases = _manual()
    (tmp_path / "extend.yaml").write_text(config)
    for keys in phases:
        settings = [f"{key}={value}" for key, value in keys.items() if key != "train.init_from"]
        check_memory(load_config([str(tmp_path / "extend.yaml"), *settings]), 2048, 80e9 / 1.15)


def test_the_manuals_extension_runs_at_a_toy_size_and_resumes_without_cp(tmp_path, monkeypatch):
    """Lengths are 1/512 of the page's. The last phase is stopped half way, and must equal one process's."""
    monkeypatch.chdir(tmp_path)
    config, phases = _manual()
    tree = yaml.safe_load(config)
    rope = tree["model"]["rope_parameters"] | {"original_max_position_embeddings": 8}
    toy = [f"model.rope_parameters.{key}={value}" for key, value in rope.items()]
    toy += [f"optimizer.{key}={tree['optimizer'][key]}" for key in ("schedule", "warmup_steps")]
    toy = " ".join([*toy, "train.steps=2 data.mask_documents=true train.validate_every=2"])

    def settings(keys):
        return f"{toy} train.init_from={keys['train.init_from']} data.seq_len={int(keys['data.seq_len']) // 512}"

    (first, second), (medium, long) = phases, (tmp_path / keys["run.dir"] for keys in phases)
    train(tmp_path / first["train.init_from"], "data.seq_len=8 train.steps=2")
    train_on(2, medium, f"{settings(first)} parallel.cp=2")
    train_on(2, long, f"{settings(second)} parallel.cp=2", signal_at(1), code=75)
    train(long, settings(second))
    train(tmp_path / "alone", settings(second))
    assert events(long, "start")[1]["changes"]["parallel.cp"] == [2, 1]
    assert rows(medium)[-1]["val_loss"] > 0
    for key in ("loss", "mtp_loss", "grad_norm", "tokens"):
        got, want = ([row[key] for row in rows(folder)] for folder in (long, tmp_path / "alone"))
        torch.testing.assert_close(got, want, rtol=1e-5, atol=0)
