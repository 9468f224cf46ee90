"""Muon on one process: the published update, on each logical matrix, and the faults that others have shipped."""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch

from megatrain.config import load_config
from megatrain.errors import UserError
from megatrain.optim import muon as muon_module
from megatrain.optim.muon import Muon
from megatrain.optim.newton_schulz import orthogonalise
from megatrain.parallel.mesh import Axis
from megatrain.parallel.shards import Placement, Shard
from megatrain.parallel.world import World
from megatrain.spec.muon import ITERATIONS
from megatrain.spec.parameters import MATRICES, Constant, Cut, OptimizerGroup, ParameterSpec, linear_weight
from megatrain.train.trainer import Trainer
from tests.optim import reference
from tests.small import (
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

MUON = "optimizer.name=muon optimizer.schedule=constant optimizer.lr=0.01"


def stepper(outputs, inputs, *keys, dtype=torch.float32, group=MATRICES):
    """A weight of ones under Muon alone, and a function that takes one step at a rate of 0.1."""
    spec = replace(linear_weight("w", inputs, outputs, Constant(1)), group=group)
    weight = torch.ones(spec.shape)
    shard = Shard(spec.name, Placement.whole(spec.shape), 0, weight.view(-1), None, True, True)
    config = load_config(["optimizer.name=muon", *keys]).optimizer
    muon = Muon(config, {spec.name: spec}, [shard], World(0, 1, weight.device), Axis(), dtype)

    def step(grad, divisor=None, skip=False):
        given = replace(shard, grad=torch.as_tensor(grad, dtype=torch.float32).flatten().clone())
        muon.step([given], torch.tensor(0.1), divisor and torch.tensor(divisor), torch.tensor(skip))
        return weight.clone()

    return step, muon.momentum[spec.name]


@pytest.mark.parametrize(
    ("iteration", "diagonal"),
    [
        (ITERATIONS["moonlight"][:1], [1.193269, 0.976482]),
        (ITERATIONS["moonlight"], [0.722876, 1.119204]),
        (ITERATIONS["deepseek_v4"], [1.000109, 1.000456]),
    ],
)
def test_the_iterations_give_the_worked_values(iteration, diagonal):
    x = torch.tensor([[[3.0, 0, 0], [0, 4, 0]]])
    for matrix in (x, x.mT):
        assert orthogonalise(matrix, iteration)[0].diagonal().tolist() == pytest.approx(diagonal, abs=1e-5)


def test_two_steps_give_the_worked_weights():
    step, _ = stepper(2, 3)
    first, second = step([[3, 0, 0], [0, 4, 0]]), step([[4, 0, 0], [0, -3, 0]])
    assert first.flatten().tolist() == pytest.approx([0.964959, 0.99, 0.99, 0.99, 0.951230, 0.99], abs=1e-6)
    assert second.flatten().tolist() == pytest.approx([0.930158, *[0.9801] * 3, 0.965453, 0.9801], abs=1e-6)


def test_a_layers_own_group_keeps_its_rate_and_its_decay():
    step, _ = stepper(2, 3, group=OptimizerGroup("slow", decay=False, lr_factor=lambda _: 0.5, orthogonalised=True))
    grad = [[3, 0, 0], [0, 4, 0]]
    assert relative_error(step(grad) - 1, reference.muon(torch.ones(2, 3), [grad], 0.05, 0) - 1) < 1e-5


@pytest.mark.parametrize(("shape", "cut"), [((4,), Cut.WHOLE), ((4, 4), Cut.LOOKUP_TABLE)])
def test_neither_a_vector_nor_a_lookup_table_can_be_given_to_it(shape, cut):
    with pytest.raises(TypeError, match="Muon cannot update w"):
        ParameterSpec("w", shape, Constant(0), MATRICES, cut)


def test_gate_and_up_are_orthogonalised_apart():
    step, _ = stepper({"gate": 1, "up": 1}, 2, "optimizer.muon_iteration=deepseek_v4", "optimizer.weight_decay=0")
    update = (1 - step([[3, 0], [4, 0]])) / (0.1 * 0.2 * 2**0.5)
    assert update[:, 0].tolist() == pytest.approx([1.000014] * 2, abs=1e-5)  # as one matrix: 0.6 and 0.8


def logical_matrices(record, by_head):
    """(name, initial weight, gradients, final weight) of each matrix, and of each part that is left to AdamW."""
    initial, final, grads = assemble(record["initial"]), assemble(record["final"]), list(map(assemble, record["grads"]))
    matrices, others = [], []
    for name in grads[0]:
        ends = list(accumulate(reference.heights(name, len(initial[name]), by_head), initial=0))
        for found, spans in ((matrices, pairwise(ends)), (others, [(ends[-1], len(initial[name]))])):
            found += [
                (name, initial[name][a:b], [grad[name][a:b] for grad in grads], final[name][a:b])
                for a, b in spans
                if a < b and "table" not in name
            ]
    return matrices, others


@pytest.mark.parametrize(("by_head", "iteration"), [(False, "moonlight"), (True, "deepseek_v4")])
def test_each_logical_matrix_follows_the_fp64_reference_and_the_rest_adamw(by_head, iteration):
    """Five steps multiply a small singular value, and FP32's rounding of 6e-8 with it, by up to 485. With ten, a
    Gaussian matrix's smallest singular value, about 1e-3, sets the limit. So both stay within 1e-4 of the change."""
    keys = f"{FRONTIER} {MUON} optimizer.muon_split_heads={by_head} optimizer.muon_iteration={iteration}"
    record = reference.train_on_given_gradients(small_config(*keys.split(), "optimizer.muon_update_rms=0.18"), 3)
    matrices, others = logical_matrices(record, by_head)
    assert len(matrices) > 150
    for name, initial, grads, final in matrices:
        expected = reference.muon(initial, grads, 0.01, 0.1, rms=0.18, iteration=iteration)
        assert relative_error(final - initial, expected - initial) < 1e-4, name
    assert {"layers.0.self_attn.latent_proj.weight", "lm_head.weight", "norm.weight"} <= {name for name, *_ in others}
    for name, initial, grads, final in others:
        weight, is_scalar = initial.clone().requires_grad_(), name.endswith(("A_log", "bias"))
        adamw = torch.optim.AdamW([weight], 0.01, (0.9, 0.95), weight_decay=0 if is_scalar else 0.1)
        for weight.grad in grads:
            adamw.step()
        assert relative_error(final - initial, weight.detach() - initial) < 1e-4, name


def test_in_bf16_each_logical_matrix_follows_torchs_muon():
    """BF16 leaves either of the two about 2e-2 from FP64, and they round differently. Ours must be no further."""
    record = reference.train_on_given_gradients(small_config(*f"{FRONTIER} {MUON} precision.recipe=bf16".split()), 3)
    ours, theirs = [], []
    for name, initial, grads, final in logical_matrices(record, by_head=False)[0]:
        weight = initial.clone().requires_grad_()
        optimizer = torch.optim.Muon([weight], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        for grad in grads:
            weight.grad = grad.clone()
            optimizer.step()
        exact = reference.muon(initial, grads, 0.01, 0.1) - initial
        ours.append(relative_error(final - initial, exact))
        theirs.append(relative_error(weight.detach() - initial, exact))
        assert relative_error(final - initial, weight.detach() - initial) < 6e-2, name
    assert 0 < sum(ours) < 1.1 * sum(theirs)


def test_the_clip_acts_on_the_gradient_and_the_momentum_stays_fp32():
    first, second = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(0))
    step, _ = stepper(8, 16)
    step(first)
    assert (
        relative_error(
            step(100 * second, divisor=100.0) - 1, reference.muon(torch.ones(8, 16), [first, second], 0.1, 0.1) - 1
        )
        < 1e-5
    )
    step, momentum = stepper(8, 16, dtype=torch.bfloat16)
    step(first)
    assert torch.equal(momentum, first.flatten())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_huge_norm_does_not_stall_the_clipped_matrices(dtype):
    grad = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    usual, clipped = (stepper(8, 16, dtype=dtype)[0](grad, divisor) for divisor in (1.0, 2.0**100))
    assert torch.equal(usual, clipped)


def test_a_matrix_without_a_gradient_takes_no_step_along_its_old_momentum():
    step, momentum = stepper({"busy": 2, "idle": 2}, 3)
    grad = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    before, kept = step(grad), momentum.clone()
    after = step(grad * torch.tensor([1, 1, 0, 0])[:, None])
    torch.testing.assert_close(after[2:], 0.99 * before[2:])
    torch.testing.assert_close(momentum[6:], 0.95 * kept[6:])
    assert (after[:2] - 0.99 * before[:2]).abs().max() > 0.01


def test_a_skipped_step_changes_nothing():
    step, momentum = stepper(2, 3)
    before, kept = step([[3, 0, 0], [0, 4, 0]]), momentum.clone()
    assert torch.equal(step(torch.full((2, 3), torch.nan), divisor=torch.nan, skip=True), before)
    assert torch.equal(momentum, kept)


@pytest.mark.parametrize("micro_batch_size", [1, 8])
def test_the_iteration_runs_once_a_step_on_batches_of_equal_shapes(micro_batch_size, monkeypatch):
    shapes = []
    monkeypatch.setattr(
        muon_module, "orthogonalise", lambda x, steps: shapes.append(x.shape) or orthogonalise(x, steps)
    )
    trainer = new_trainer(small_config(*MUON.split(), f"train.micro_batch_size={micro_batch_size}"))
    trainer.step(batch(trainer.config))
    assert len({shape[1:] for shape in shapes}) == len(shapes)
    assert (4 * 18, 12, 24) in shapes  # gate and up of 8 routed experts and a shared one, in 4 blocks


def test_frozen_weights_stay_as_they_are():
    trainer = new_trainer(small_config(*MUON.split(), "train.freeze_trunk=true", "optimizer.qk_clip=0.01"))
    before = assemble(snapshot(trainer))
    trainer.step(batch(trainer.config))
    for name, tensor in assemble(snapshot(trainer)).items():
        assert torch.equal(tensor, before[name]) != name.startswith(("layers.3.", "layers.4.")), name


def test_a_step_never_reads_a_value(monkeypatch):
    """Tensors on the meta device have no values, so any host sync raises."""
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *_, **__: None)  # one launch, which the meta device lacks
    keys = f"{MUON} optimizer.qk_clip=1 precision.recipe=fp8 precision.backend=triton data.mask_documents=false"
    config = small_config(*keys.split())
    outcome = Trainer(config, World(0, 1, torch.device("meta"))).step(as_batch(config, samples_of(config).to("meta")))
    assert outcome.grad_norm.is_meta


@pytest.mark.parametrize("key", ["muon_momentum=0.9", "muon_split_heads=true"])
def test_its_keys_need_it(key):
    with pytest.raises(UserError, match=r"has no effect without optimizer\.name=muon"):
        load_config([f"optimizer.{key}"])
