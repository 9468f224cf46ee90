"""The warp-specialised GEMMs: their source against a model of Hopper's barriers, and what they compile to."""

import re
from dataclasses import replace

import pytest
import torch

triton = pytest.importorskip("triton")

from megatrain.kernels.emulation import values_of  # noqa: E402
from megatrain.kernels.gemm_variant import EVERY_SHAPE, GemmShape  # noqa: E402
from megatrain.kernels.groups import sort_by_expert  # noqa: E402
from megatrain.kernels.triton import triton_private  # noqa: E402
from megatrain.kernels.triton.backend import TritonKernels  # noqa: E402
from megatrain.kernels.triton.launch import record_launches  # noqa: E402
from megatrain.recipes import RECIPES  # noqa: E402
from tests.kernels.test_triton import DEEPSEEK_V3, compiled  # noqa: E402
from tests.simulator.gluon import emulate  # noqa: E402

FP8 = RECIPES["fp8"]
GLUON = TritonKernels(FP8, variants={EVERY_SHAPE: "gluon"})
NAMES = ["specialised_gemm", "specialised_weight_gradient"]


@pytest.fixture
def emulated(monkeypatch):
    interpret = triton_private.interpret

    def run(kernel, grid, arguments):
        (emulate if kernel.is_gluon() else interpret)(kernel, grid, arguments)

    monkeypatch.setattr(triton_private, "interpret", run)


def operand(kernels, rows, columns, groups):
    """Row and column tiles whose scales differ widely. Those of spare rows are NaN, as unwritten memory may be."""
    x = torch.randn(rows, columns) * torch.randn(rows, 1).exp() * torch.randn(columns).exp()
    if groups is None:
        return kernels.cast(x.bfloat16(), FP8.activations, True, True)
    tiles = kernels.permute(kernels.cast(x.bfloat16(), FP8.activations).rows, groups, True, True)
    end = int(groups.starts[-1])
    tiles.rows.scale[end:] = tiles.columns.scale[end // 128 :] = torch.nan
    return tiles


def assert_close(found, expected, tolerance):
    assert (found.double() - expected).norm() <= tolerance * expected.norm()


# Each program goes round its ring several times, and enters a tile at any stage. No size but the last is whole tiles.
@pytest.mark.parametrize(
    ("tokens", "n", "k", "experts", "programs"),
    [(203, 336, 400, None, 2), (3100, 48, 16, None, 3), (330, 272, 144, 3, 2), (1, 256, 128, None, 132)],
)
def test_the_three_gemms_equal_plain_products(emulated, tokens, n, k, experts, programs):
    torch.manual_seed(0)
    kernels, groups, spans = replace(GLUON, multiprocessors=programs), None, [slice(None)]
    if experts:  # the first has no token, and the others more than one tile
        groups = sort_by_expert(torch.randint(1, experts, (tokens, 1), device="cpu"), experts, tokens, 128)
        spare = torch.full((128,), -1)
        groups = groups._replace(slot_of_row=torch.cat([groups.slot_of_row, spare]))
        spans = [slice(start, stop) for start, stop in zip(groups.starts, groups.starts[1:], strict=False)]
    x, grad = operand(kernels, tokens, k, groups), operand(kernels, tokens, n, groups)
    master = torch.randn(len(spans), n, k) * torch.randn(len(spans), n, 1).mul(2).exp() * torch.randn(k).mul(2).exp()
    weight = kernels.cast_weight(master, True)
    so_far = torch.randn(master.shape) * 100
    written, added = torch.full(master.shape, torch.nan), so_far.clone()

    with record_launches() as launches:
        y, x_grad = kernels.gemm(x.rows, weight.rows, groups), kernels.gemm(grad.rows, weight.columns, groups, True)
        kernels.weight_gradient(written, grad.columns, x.columns, groups, False)
        kernels.weight_gradient(added, grad.columns, x.columns, groups, True)
    assert {job.name for job in launches} == {*NAMES, *["sum_parts"] * (tokens > 3000)}

    for expert, rows in enumerate(spans):
        w = values_of(weight.rows)[expert].double()
        assert_close(y[rows], values_of(x.rows)[rows].double() @ w.T, 2**-8)
        assert_close(x_grad[rows], values_of(grad.rows)[rows].double() @ w, 2**-8)
        expected = values_of(grad.columns)[rows].double().T @ values_of(x.columns)[rows].double()
        assert_close(written[expert], expected, 1e-6)
        assert_close(added[expert], expected + so_far[expert], 1e-6)


def test_they_are_a_candidate_on_hopper_only_and_never_the_default():
    shape = GemmShape("wgrad", True, True, 4096, 7168)
    assert [variant.name for variant in TritonKernels(FP8).candidates(shape) if variant.untried] == ["gluon"]
    assert not TritonKernels(FP8).variant(shape).untried
    assert GLUON.variant(shape).untried
    assert not GLUON.variant(shape._replace(k=7160)).untried
    for capability in (89, 100, 120):
        assert replace(GLUON, capability=capability).variant(shape).name != "gluon"


def main_loops(listing):
    """The instructions of each innermost loop that multiplies."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)]
    for end, text in code:
        jump = re.search(r"^@.*BRA.*0x([0-9a-f]+)", text)
        body = "\n".join(text for at, text in code if int(jump[1], 16) <= at <= end) if jump else ""
        if "QGMMA" in body and not re.search(r"STSM|STG|RED", body):
            yield body


def test_they_compile_without_spills_or_a_block_wide_barrier_in_the_loop(tmp_path):
    results = list(compiled(GLUON, DEEPSEEK_V3, tmp_path, NAMES))
    assert len(results) == 8  # forward, dgrad, and wgrad written and added; each dense and grouped
    for case, launch, stack, listing in results:
        # wgrad leaves 12 registers over, and Triton 3.9's code needs more.
        assert stack == 0 or (launch.name == NAMES[1] and not triton.__version__.startswith(("3.6", "3.7"))), case
        loops = list(main_loops(listing))
        assert len(loops) == 2, case
        for loop in loops:
            assert loop.count("QGMMA.64x128x32.F32.E4M3.E4M3") == 8, case
            assert all(barrier.endswith("0x80") for barrier in re.findall(r"BAR\.SYNC.*\S", loop)), case  # 128 threads
            # All four warps have finished their last product before one of them gives the stage back.
            assert "BAR.SYNC" in loop.rpartition("WARPGROUP.DEPBAR")[2].partition("SYNCS.ARRIVE")[0], case
