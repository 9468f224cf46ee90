"""Muon and QK-clip on GPUs, where the foreach operations have other kernels and the matrices travel over NCCL."""

import pytest
import torch

from megatrain.kernels.definitions import TorchKernels
from megatrain.recipes import RECIPES
from tests.gpu.needs import skip_unless_gpus, skip_unless_native
from tests.gpu.test_ranks import unchecked
from tests.optim import reference
from tests.ranks import run_ranks
from tests.small import assemble, relative_error, small_config

pytestmark = pytest.mark.gpu

KEYS = """
    optimizer.name=muon optimizer.schedule=constant optimizer.lr=0.01 optimizer.qk_clip=0.1 parallel.ep=2
    precision.recipe=bf16 precision.backend=torch data.mask_documents=false train.global_batch_size=2
    model.num_hidden_layers=1 model.first_k_dense_replace=0 model.num_nextn_predict_layers=0
"""
CLIPPED = "q_proj.weight", "kv_b_proj.weight"


def test_on_two_gpus_each_matrix_follows_the_fp64_reference_and_the_heads_are_clipped():
    """The experts are whole on their ranks, and the rest travels. BF16 leaves an update about 2e-2 from FP64's."""
    skip_unless_gpus(2)
    skip_unless_native("bf16")
    ranks = run_ranks(2, unchecked, reference.train_on_given_gradients, small_config(*KEYS.split()))
    initial, final = (assemble(*(rank[when] for rank in ranks)) for when in ("initial", "final"))
    grads = [assemble(*parts) for parts in zip(*(rank["grads"] for rank in ranks), strict=True)]
    checked = 0
    for name in grads[0]:
        if name.endswith(CLIPPED):
            assert final[name].norm() < 0.9 * initial[name].norm(), name
        elif heights := reference.heights(name.replace("layers.0.", "layers.1."), len(initial[name]), by_head=False):
            for before, after, *given in zip(*(x[name].split(heights) for x in (initial, final, *grads)), strict=True):
                assert relative_error(after - before, reference.muon(before, given, 0.01, 0.1) - before) < 6e-2, name
                checked += 1
    assert checked == 3 + 2 + 3 * 9  # the latents; attention's output and the router; the experts


def test_the_kernel_finds_the_largest_logits():
    skip_unless_native("bf16")
    backend = pytest.importorskip("megatrain.kernels.triton.backend")
    torch.manual_seed(0)
    q, k = torch.randn(2, 2, 2, 130, 96, device="cuda").bfloat16()
    documents = (torch.rand(2, 130, device="cuda") < 0.02).cumsum(1)
    found, want = (
        each(RECIPES["bf16"]).largest_logits(q, k, documents) for each in (backend.TritonKernels, TorchKernels)
    )
    assert relative_error(found, want) < 1e-4
