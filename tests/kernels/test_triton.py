"""Every Triton kernel against its definition, under the interpreter and on a GPU; and what it compiles to."""

import os
import re
import subprocess

import pytest
import torch

triton = pytest.importorskip("triton")

from megatrain.kernels.cases import cases  # noqa: E402
from megatrain.kernels.triton.backend import TritonKernels  # noqa: E402
from megatrain.kernels.triton.launch import KERNELS, find_kernel, record_launches  # noqa: E402
from megatrain.kernels.triton.triton_private import compile_for  # noqa: E402
from megatrain.recipes import RECIPES  # noqa: E402
from tests.kernels.names import MICROSCALING  # noqa: E402

FP32, BF16, FP8 = (RECIPES[name] for name in ("fp32", "bf16", "fp8"))
DEEPSEEK_V3 = (4096, 7168, 2048, 8, 8)


# With two multiprocessors each program takes several tiles, and wide ones where it can.
@pytest.mark.parametrize(
    ("kernels", "shape"),
    [
        pytest.param(TritonKernels(FP8, multiprocessors=2), (140, 272, 256, 3, 2), id="fp8, TMA, wide"),
        pytest.param(TritonKernels(FP8, False, multiprocessors=2), (70, 150, 73, 3, 3), id="fp8, odd sizes"),
        pytest.param(TritonKernels(BF16, multiprocessors=2), (70, 272, 136, 3, 3), id="bf16, TMA, wide"),
        pytest.param(TritonKernels(FP32), (9, 37, 130, 3, 2), id="fp32"),
        pytest.param(TritonKernels(FP8), (1, 128, 128, 2, 1), id="one token"),
    ],
)
def test_each_kernel_matches_its_definition(kernels, shape, unwritten_memory_is_nan):
    with record_launches() as launches:
        errors = {case.name: (case.error(), case.tolerance) for case in cases(kernels, torch.device("cpu"), *shape)}
    assert {name: error for name, (error, tolerance) in errors.items() if not error <= tolerance} == {}
    if kernels.quantized:
        assert {launch.name for launch in launches} == set(KERNELS) - MICROSCALING


@pytest.fixture
def unwritten_memory_is_nan():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(before)


def test_a_case_notices_a_wrong_scale():
    class Wrong(TritonKernels):
        def gemm(self, x, weight, groups, transposed=False):
            return super().gemm(x._replace(scale=x.scale.roll(1, 0)), weight, groups, transposed)

    case = next(case for case in cases(Wrong(FP8), torch.device("cpu"), 8, 16, 16, 2, 1) if case.flops)
    assert case.error() > 10 * case.tolerance


def test_long_rows_and_tall_results():
    """More than one step of the softmax's loop, and more than one band of tiles in a GEMM."""
    kernels, cpu = TritonKernels(FP32), torch.device("cpu")
    case = next(case for case in cases(kernels, cpu, 3, 9000, 1, 2, 1) if "softmax_stats" in case.name)
    assert case.error() <= case.tolerance
    kernels = TritonKernels(FP8, multiprocessors=3)
    case = next(case for case in cases(kernels, cpu, 1200, 16, 80, 2, 1) if case.flops)
    assert case.error() <= case.tolerance


def compiled(kernels, shape, folder, wanted=KERNELS, cases=cases):
    """Each distinct launch at this shape, with its binary, stack size and machine code."""
    return compiled_cases(kernels, cases(kernels, torch.device("meta"), *shape), folder, wanted)


def compiled_cases(kernels, some_cases, folder, wanted):
    seen = set()
    for case in some_cases:
        with record_launches() as launches:
            case.run()
        for launch in (launch for launch in launches if launch.name in wanted):
            binary = compile_for(kernels.capability, find_kernel(launch.name), launch.arguments())
            if binary.hash not in seen:
                seen.add(binary.hash)
                (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
                tools = triton.knobs.nvidia
                flags = ["-res-usage", *(["-sass"] if case.flops else [])]
                listing = subprocess.run(
                    [tools.cuobjdump.path, *flags, folder / "kernel.cubin"],
                    env={**os.environ, "NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)},
                    capture_output=True,
                    text=True,
                    check=True,
                ).stdout
                assert binary.metadata.shared <= kernels.shared_memory, case.name
                yield case.name, launch, int(re.search(r"STACK:(\d+)", listing)[1]), listing


@pytest.mark.parametrize("fp8", [True, False])
def test_compiles_for_hopper_without_spills_and_on_tensor_cores(fp8, tmp_path):
    names = set()
    for case, launch, stack, listing in compiled(TritonKernels(FP8 if fp8 else BF16), DEEPSEEK_V3, tmp_path):
        names.add(launch.name)
        # A limit on registers was fitted to Triton 3.6 and 3.7. Under 3.9 it costs one spilled word.
        limited = "maxnreg" in launch.numbers and not triton.__version__.startswith(("3.6", "3.7"))
        assert stack <= (8 if limited else 0), case
        if fp8 and case == "swiglu_backward (experts)" and launch.name == "swiglu_backward":
            assert int(re.search(r"REG:(\d+)", listing)[1]) <= 128  # two programs on a multiprocessor
        if "STAGES" in launch.numbers:
            assert ("QGMMA.64x128x32.F32.E4M3.E4M3" if fp8 else "HGMMA.64x128x16.F32.BF16") in listing, case
            assert "UTMALDG" in listing, case
    only_in_fp8 = {"cast_weight", "gather", "transpose_codes", "sum_parts"}
    assert names == set(KERNELS) - MICROSCALING - (set() if fp8 else only_in_fp8)


@pytest.mark.parametrize(("capability", "shared_memory", "fp8"), [(80, 166_912, False), (89, 101_376, True)])
def test_gemms_compile_for_older_gpus(capability, shared_memory, fp8, tmp_path):
    kernels = TritonKernels(FP8 if fp8 else BF16, shared_memory=shared_memory, capability=capability)
    results = list(compiled(kernels, DEEPSEEK_V3, tmp_path, ["gemm", "weight_gradient", "merged_weight_gradient"]))
    assert results
    for case, _, stack, listing in results:
        assert stack == 0 and "MMA.168" in listing and "LDGSTS" in listing, case


def test_the_expert_layer_moves_little_more_than_it_must():
    from benchmarks.expert_traffic import SHAPES, minimum, traffic

    for shape in SHAPES.values():
        assert 1 < traffic(*shape).total() / minimum(*shape) <= 1.25
