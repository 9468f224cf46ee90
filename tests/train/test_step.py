import pytest
import torch

from megatrain.optim.adamw import AdamW
from megatrain.optim.gradient_norm import sum_of_squares
from megatrain.parallel.shards import Placement, Shard
from megatrain.parallel.world import World
from megatrain.spec.parameters import MATRICES, Constant, ParameterSpec
from megatrain.train.trainer import Trainer
from tests.small import (
    EOS,
    FRONTIER,
    as_batch,
    assemble,
    batch,
    new_trainer,
    relative_error,
    samples_of,
    small_config,
    snapshot,
)

RECIPES = ["fp32", "bf16", "fp8"]


def gradients(config, samples=None):
    trainer = new_trainer(config)
    trainer.forward_backward(batch(config) if samples is None else as_batch(config, samples))
    return assemble(snapshot(trainer, grads=True))


@pytest.mark.parametrize("clip", [0, 0.5])
def test_updates_equal_torchs_adamw_and_clipping(clip):
    trainer = new_trainer(small_config(f"optimizer.clip_norm={clip}", "optimizer.weight_decay=3"))
    ours = list(trainer.model.parameters())
    theirs = [torch.nn.Parameter(p.detach().clone()) for p in ours]
    groups = [
        {"params": [p for p in theirs if p.dim() == dim], "weight_decay": decay} for dim, decay in ((1, 0), (2, 3))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), foreach=False)
    for step in (1, 2, 3):
        trainer.schedule(step)
        before, outcome = [p.detach().clone() for p in ours], trainer.forward_backward(batch(trainer.config, step))
        for mine, other in zip(ours, theirs, strict=True):
            other.grad = mine.grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(theirs, clip or torch.inf)
        assert norm > 0.5 and outcome.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
        for group in optimizer.param_groups:
            group["lr"] = trainer.config.optimizer.lr_at(step, 3)
        optimizer.step()
        trainer.update(outcome, torch.tensor(False))
        for mine, other, old in zip(ours, theirs, before, strict=True):
            assert not torch.equal(mine, old)
            assert relative_error(mine, other) < 1e-6
            assert (
                relative_error(
                    trainer.optimizer.adamw.moments[name_of(trainer, mine)][0],
                    optimizer.state[other]["exp_avg"].flatten(),
                )
                < 1e-5
            )


def name_of(trainer, parameter):
    return next(name for name, p in trainer.model.named_parameters() if p is parameter)


def test_bf16_moments_follow_fp32_moments_to_their_own_precision():
    def moved(moments):
        value, generator = torch.zeros(1000), torch.Generator().manual_seed(0)
        shard = Shard("w", Placement.whole((10, 100)), 0, value, torch.empty(1000), True, True)
        specs = {"w": ParameterSpec("w", (10, 100), Constant(0), MATRICES)}
        optimizer = AdamW(small_config(f"optimizer.moments={moments}").optimizer, specs, [shard], value.device)
        for _ in range(30):
            shard.grad.normal_(0.3, 1, generator=generator)
            optimizer.step([shard], torch.tensor(1e-3), shard.grad.norm().clamp(min=1), torch.tensor(False))
        return value, optimizer.moments["w"][1].dtype

    (narrow, dtype), (wide, _) = moved("bf16"), moved("fp32")
    assert dtype == torch.bfloat16
    assert 0 < relative_error(narrow, wide) < 2**-7


def test_the_norm_of_a_large_gradient_is_exact():
    grad = torch.full((30_000_000,), 0.1)
    shard = Shard("w", Placement.whole((len(grad),)), 0, grad, grad, True, True)
    assert sum_of_squares([shard]).item() == pytest.approx(300_000, rel=1e-6)


def test_micro_batches_are_weighted_by_their_targets():
    config = small_config(
        "train.global_batch_size=4",
        "train.micro_batch_size=1",
        "train.balance_weight=0",
        "model.num_nextn_predict_layers=0",
    )
    samples = samples_of(config)
    samples[0, 2:], samples[1] = EOS, EOS  # a sequence with two targets, and one with none
    counts = (samples[:, :-1] != EOS).sum(1)
    assert counts[1] == 0 and len(set(counts.tolist())) > 2
    alone = [gradients(config, sample[None]) for sample in samples]
    for name, grad in gradients(config, samples).items():
        assert alone[1][name].count_nonzero() == 0
        assert (
            relative_error(grad, sum(n * one[name] for n, one in zip(counts, alone, strict=True)) / counts.sum()) < 1e-5
        )


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("recompute", ["projections", "blocks"])
@pytest.mark.parametrize("parts", ["", FRONTIER], ids=["v3", "frontier"])
def test_recomputation_gives_identical_gradients(recipe, recompute, parts):
    want = gradients(small_config(*parts.split(), f"precision.recipe={recipe}"))
    got = gradients(small_config(*parts.split(), f"precision.recipe={recipe}", f"train.recompute={recompute}"))
    assert all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_step_after_an_update_uses_the_new_weights(recipe):
    config = small_config(f"precision.recipe={recipe}", "optimizer.lr=0.1")
    trained, fresh = new_trainer(config), new_trainer(config)
    trained.step(batch(config))
    fresh.model.load_state_dict(trained.model.state_dict())
    assert torch.equal(
        trained.forward_backward(batch(config, 2)).tally.all, fresh.forward_backward(batch(config, 2)).tally.all
    )


def test_recomputing_projections_after_a_frozen_trunk_changes_no_gradient():
    want, got = (
        gradients(small_config("train.freeze_trunk=true", f"train.recompute={r}")) for r in ("none", "projections")
    )
    assert want and all(torch.equal(got[name], want[name]) for name in want)


def test_a_frozen_trunk_keeps_its_weights_and_biases():
    trainer = new_trainer(small_config("train.freeze_trunk=true"))
    before = assemble(snapshot(trainer))
    trainer.step(batch(trainer.config))
    for name, tensor in assemble(snapshot(trainer)).items():
        assert torch.equal(tensor, before[name]) != name.startswith(("layers.3.", "layers.4.")), name


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_a_step_on_the_triton_path_never_reads_a_value(recipe, monkeypatch):
    """Tensors on the meta device have no values, so any host sync raises."""
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *_, **__: None)  # one launch, which the meta device lacks
    config = small_config(f"precision.recipe={recipe}", "precision.backend=triton", "data.mask_documents=false")
    trainer = Trainer(config, World(0, 1, torch.device("meta")))
    for step in (1, 2):
        trainer.schedule(step)
        outcome = trainer.step(as_batch(config, samples_of(config).to("meta")))
    with pytest.raises(RuntimeError, match="meta"):
        outcome.grad_norm.item()


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_blocks_compile_without_a_graph_break(recipe):
    config = small_config(f"precision.recipe={recipe}", "model.num_hidden_layers=1", "model.num_nextn_predict_layers=1")
    trainer = new_trainer(config)
    torch.compiler.reset()
    for _, block in trainer.model.blocks():
        block.compute = torch.compile(block.compute, fullgraph=True, backend="aot_eager")
    trainer.forward_backward(batch(config))
    got = assemble(snapshot(trainer, grads=True))
    for name, want in gradients(config).items():
        assert relative_error(got[name], want) < 2**-7, name
