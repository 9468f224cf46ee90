"""DeepSpeed's engine against one process of the torch engine."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

from megatrain.errors import UserError
from megatrain.model.batch import Batch
from megatrain.model.objective import MicroBatch, Tally
from tests.parallel.equivalence import assert_matches_one_process, worst_errors
from tests.ranks import run_ranks
from tests.small import assemble, new_trainer, relative_error, samples_of, share, small_config, snapshot

RAMP = "train.global_batch_size=6 train.batch_ramp.start=2 train.batch_ramp.increment=2 train.batch_ramp.every=1"
OTHER_MODEL = "model.q_lora_rank=null model.n_shared_experts=0 model.tie_word_embeddings=true"


@pytest.mark.parametrize(
    ("ranks", "layout", "shared"),
    [
        # Three ranks, so that partitions cut through rows.
        *[(3, f"zero_stage={stage} train.micro_batch_size=1", "train.global_batch_size=6") for stage in (1, 2, 3)],
        (2, "ep=2 zero_stage=2", ""),
        (4, "ep=2 zero_stage=1 train.micro_batch_size=1", ""),
        (4, "ep=2 zero_stage=2 train.micro_batch_size=1 train.recompute=blocks", ""),
        (2, "zero_stage=2 train.micro_batch_size=1", RAMP),
        (2, "zero_stage=3 train.micro_batch_size=1 train.recompute=projections", f"{RAMP} {OTHER_MODEL}"),
        (2, "zero_stage=3 train.micro_batch_size=2 train.recompute=blocks", "train.freeze_trunk=true"),
        (4, "ep=2 zero_stage=1", "train.freeze_trunk=true"),
    ],
)
def test_matches_one_process(ranks, layout, shared):
    assert_matches_one_process(ranks, f"engine=deepspeed {layout}", shared)


@pytest.mark.parametrize(("recipe", "stage"), [("bf16", 1), ("fp8", 2), ("fp8", 3)])
def test_low_precision_matches_one_process_with_the_same_micro_batches(recipe, stage):
    """Ranks take alternate sequences. With one to a micro-batch every tile is the same, and only FP32 sums differ."""
    shared = f"precision.recipe={recipe} train.micro_batch_size=1 train.global_batch_size=4 train.steps=2"
    errors = worst_errors(2, f"engine=deepspeed zero_stage={stage}", shared)
    assert errors["gradient 1"][0] <= 1e-5
    assert errors["validation"][0] <= 1e-3  # the last bit of a master weight can tip a rounding


def _weighted_micro_batches(*overrides):
    """For two steps, the gradients of one micro-batch at weight 1 and of four at 1/4, 2/4, 4/4 and 8/4."""
    config = small_config(*overrides)
    trainer, samples, found = new_trainer(config), samples_of(config)[:2], []
    unmasked, tally = Batch.from_samples(samples, 2), Tally(config.model, samples.device)
    for factors in [[1.0], [0.25, 0.5, 1.0, 2.0]] * 2:
        trainer.engine.run([MicroBatch(unmasked, torch.full([3], f), 0, tally) for f in factors])
        found.append(snapshot(trainer, grads=True))
        trainer.engine.weights_changed()
    return found


@pytest.mark.parametrize(("engine", "stage"), [("deepspeed", 1), ("deepspeed", 2), ("deepspeed", 3), ("torch", 2)])
def test_no_micro_batch_is_lost_or_carried_into_the_next_step(engine, stage):
    ranks = run_ranks(2, _weighted_micro_batches, f"parallel.engine={engine}", f"parallel.zero_stage={stage}")
    one, four, one_again, four_again = (assemble(*found) for found in zip(*ranks, strict=True))
    for name, gradient in one.items():
        assert gradient.any() and torch.equal(one_again[name], gradient)
        assert relative_error(four[name], 3.75 * gradient) < 1e-6
        assert relative_error(four_again[name], 3.75 * gradient) < 1e-6


def _loss_after_halving_the_weights(*overrides):
    trainer = new_trainer(small_config("precision.recipe=fp8", "train.micro_batch_size=4", *overrides))
    with torch.no_grad():
        before = trainer.forward_backward(share(trainer)).losses
        for piece in trainer.pieces(moments=False):
            piece.data.mul_(0.5)
        trainer.engine.weights_changed()
        return torch.stack([before, trainer.forward_backward(share(trainer)).losses])


@pytest.mark.parametrize("stage", [1, 3])
def test_weights_written_without_a_backward_are_published(stage):
    want = _loss_after_halving_the_weights()
    got, _ = run_ranks(2, _loss_after_halving_the_weights, "parallel.engine=deepspeed", f"parallel.zero_stage={stage}")
    assert relative_error(want[0], want[1]) > 1e-2
    assert relative_error(got, want) < 1e-4


def _most_blocks_held():
    """The most blocks whose weights were whole at once, and whose working copies were, from allocation to step 3."""
    from megatrain.model.block import Block

    blocks, whole, copied = [], [0], [0]

    def look(*_):
        held = [list(block.parameters()) for block in blocks]
        whole.append(sum(any(weight.numel() and not weight.is_meta for weight in weights) for weights in held))

    def to_empty(block, **kwargs):
        blocks.append(torch.nn.Module.to_empty(block, **kwargs))
        look()

    Block.to_empty = to_empty
    keys = "parallel.engine=deepspeed parallel.zero_stage=3 precision.recipe=fp8"
    trainer = new_trainer(small_config(*keys.split()))
    precision = trainer.model.precision
    derive = precision.working_copy

    def working_copy(layer, backward):
        look()
        copied.append(sum(any(module in precision._copies for module in block.modules()) for block in blocks))
        return derive(layer, backward)

    precision.working_copy = working_copy
    for step in (1, 2, 3):
        trainer.step(share(trainer, step))
    return len(blocks), max(whole), max(copied)


def test_zero_3_never_holds_the_whole_model():
    for blocks, whole, copied in run_ranks(2, _most_blocks_held):
        assert blocks == 5 and 1 <= whole <= 3 and copied == 1


def _step_without_a_launcher(log, stage):
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    trainer = new_trainer(small_config("parallel.engine=deepspeed", f"parallel.zero_stage={stage}"))
    outcomes = [trainer.step(share(trainer, step)) for step in (1, 2)]
    sys.stdout.flush()
    return outcomes[-1].grad_norm


@pytest.mark.parametrize("stage", [1, 3])
def test_one_process_needs_no_launcher_and_prints_nothing(tmp_path, stage):
    trainer = new_trainer(small_config())
    want = [trainer.step(share(trainer, step)) for step in (1, 2)][-1].grad_norm
    [got] = run_ranks(1, _step_without_a_launcher, tmp_path / "log", stage)
    assert relative_error(got, want) < 1e-5
    assert (tmp_path / "log").read_text() == ""


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(UserError, match=r"megatrain\[deepspeed\]"):
        new_trainer(small_config("parallel.engine=deepspeed"))
