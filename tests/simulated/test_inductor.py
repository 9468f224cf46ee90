"""Inductor's CUDA code for masked attention and for `train.compile`, at real lengths and head sizes."""

import gc
from functools import partial

import pytest
import torch

from megatrain.config import load_config
from megatrain.kernels import attention, document_mask
from megatrain.parallel.world import World
from megatrain.precision.selfcheck import Shapes, torch_checks
from megatrain.train.trainer import Trainer
from tests.precision.layers import new_precision
from tests.simulated.runs import skip_kernel_checks
from tests.simulated.test_other_gpus import each
from tests.small import as_batch, assemble, new_trainer, share, small_config, snapshot, worst_error

HEADS = 5  # so that few other tensors have the size of all heads together
# One block of `small`, with all of its sizes but the counts of experts and heads.
BLOCK = f"""
    small model.num_hidden_layers=1 model.first_k_dense_replace=0 model.num_nextn_predict_layers=0 model.vocab_size=512
    model.n_routed_experts=8 model.num_attention_heads={HEADS} data.mask_documents=true train.global_batch_size=1
    train.micro_batch_size=1
""".split()


def forward_launches():
    from tests.simulator.kernels import launches

    return sum(count for name, count in launches.items() if name.startswith("triton_tem") and "backward" not in name)


def count_heads(counts, *_):
    """Notes how many live tensors have the bytes of BLOCK's queries or keys, and of its values or output."""
    from tests.simulator.tensors import storages

    counts.append([sum(s.nbytes() == 2048 * HEADS * size * 2 for s in storages) for size in (192, 128)])


@each(80, 89, 90, 100, 120)
def test_masked_attention_fits_each_gpus_shared_memory(gpu):
    from tests.simulator.kernels import without_values

    mask = document_mask(torch.arange(4096, device="cuda")[None] // 1000)
    for dtype in (torch.bfloat16, torch.float32):
        q, v = (torch.zeros(1, 2, 4096, size, device="cuda", dtype=dtype, requires_grad=True) for size in (192, 128))
        with without_values():
            attention(q, q.clone(), v, 0.1, mask).sum().backward()
    assert forward_launches() == 2


@pytest.mark.simulated
def test_masked_attention_is_compiled_for_every_new_length():
    """The self-check's length comes first. torch would make the second symbolic, and not compile the ninth."""
    from tests.simulator.kernels import without_values

    shapes = Shapes(8, 16, 8, 2, 1, (), (), (1024, 64, 64), masks_documents=True)
    lengths = [2048, 2047, 333, 1, 64, 4096, 129, 640, 8192]
    with without_values():
        next(torch_checks(new_precision("bf16", "torch", "cuda"), shapes))
        for length in lengths:
            q = torch.zeros(1, 2, length, 64, device="cuda", dtype=torch.bfloat16)
            with torch.no_grad():
                attention(q, q + 1, q + 2, 0.1, document_mask(torch.arange(length, device="cuda")[None] // 700))
    assert forward_launches() == 1 + len(lengths)


@pytest.mark.simulated
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_recomputing_projections_runs_attention_once_and_keeps_none_of_its_inputs(compiled, monkeypatch):
    from tests.simulator.kernels import launches, without_values

    monkeypatch.setattr("megatrain.precision.choice.first_problem", lambda checks: None)
    samples, kept = torch.randint(2, 512, (1, 2049), device="cuda"), {}
    for recompute in ("none", "projections"):
        config = load_config([*BLOCK, f"train.recompute={recompute}", f"train.compile={compiled}"])
        trainer = Trainer(config, World(0, 1, samples.device))
        trainer.initialise()
        with without_values():
            trainer.forward_backward(as_batch(config, samples))  # which compiles
            with torch.no_grad():
                trainer.forward_backward(as_batch(config, samples))  # a validation
            gc.collect()
            launches.clear()
            trainer.model.layers["0"].register_forward_pre_hook(partial(count_heads, counts := []))
            trainer.model.layers["0"].register_forward_hook(partial(count_heads, counts))
            trainer.forward_backward(as_batch(config, samples))
        assert forward_launches() == 1
        kept[recompute] = [after - before for before, after in zip(*counts, strict=True)]
    assert kept == {"none": [2, 2], "projections": [0, 1]}  # of all four, only the output
    assert not torch._dynamo.utils.counters["graph_break"]


@pytest.mark.simulated
@pytest.mark.parametrize(("recipe", "bound"), [("fp32", 1e-5), ("fp8", 2**-7)])
def test_compiled_blocks_give_the_gradients_of_eager_ones(recipe, bound, monkeypatch):
    """Sums in another order can tip a rounding to BF16, so FP8 is held to that, a twentieth of its own noise."""
    skip_kernel_checks(monkeypatch)
    keys = [f"precision.recipe={recipe}", "train.recompute=projections", "train.global_batch_size=2"]
    keys += ["model.num_hidden_layers=1", "model.num_nextn_predict_layers=1", "model.initializer_range=0.02"]
    keys += ["model.topk_group=4", "model.num_experts_per_tok=8"] * (recipe == "fp8")  # no choice that noise can tip
    found = []
    for compiled in (True, False):
        trainer = new_trainer(small_config(*keys, f"train.compile={compiled}"))
        trainer.forward_backward(share(trainer))
        found.append(assemble(snapshot(trainer, grads=True)))
    error, name = worst_error(*found)
    assert error < bound, name
