"""The GEMMs that hand their scales to Blackwell's tensor cores: values, choice, and what they compile to."""

import pytest
import torch

triton = pytest.importorskip("triton")

from megatrain.kernels.cases import cases  # noqa: E402
from megatrain.kernels.gemm_variant import GemmShape  # noqa: E402
from megatrain.kernels.triton.backend import TritonKernels  # noqa: E402
from megatrain.kernels.triton.launch import KERNELS, record_launches  # noqa: E402
from megatrain.kernels.triton.triton_private import compile_for  # noqa: E402
from megatrain.recipes import RECIPES  # noqa: E402
from tests.kernels.names import MICROSCALING, SCALED  # noqa: E402
from tests.kernels.test_triton import DEEPSEEK_V3, compiled, unwritten_memory_is_nan  # noqa: E402, F401
from tests.precision.recipe_oracle import Recipe  # noqa: E402
from tests.small import relative_error  # noqa: E402

FP8, MXFP8 = RECIPES["fp8"], RECIPES["mxfp8"]
CPU = torch.device("cpu")


# With two multiprocessors each program takes several tiles, and wide ones where it can.
@pytest.mark.parametrize(
    ("kernels", "shape", "every_case", "launched"),
    [
        (TritonKernels(FP8, capability=100, multiprocessors=2), (140, 272, 144, 3, 1), False, SCALED),
        (TritonKernels(MXFP8, capability=100, multiprocessors=2), (140, 272, 144, 3, 1), False, SCALED),
        (TritonKernels(MXFP8, capability=120), (1, 1168, 16, 2, 1), False, SCALED),
        (TritonKernels(MXFP8), (70, 150, 73, 3, 2), True, {"decode_operand"}),
    ],
    ids=["fp8", "mxfp8", "sm_120, one token, a long sum", "emulated, odd sizes"],
)
@pytest.mark.usefixtures("unwritten_memory_is_nan")
def test_each_kernel_matches_its_definition(kernels, shape, every_case, launched):
    with record_launches() as launches:
        wanted = (
            case for case in cases(kernels, CPU, *shape) if every_case or (case.flops and "packed" not in case.name)
        )
        errors = {case.name: (case.error(), case.tolerance) for case in wanted}
    assert {name: error for name, (error, tolerance) in errors.items() if not error <= tolerance} == {}
    assert {launch.name for launch in launches} & MICROSCALING == launched


def test_fp8s_three_gemms_follow_the_recipe_and_keep_a_nan():
    kernels = TritonKernels(FP8, capability=100, multiprocessors=8)
    generator = torch.Generator().manual_seed(0)
    x, weight, grad = (
        torch.randn(size, generator=generator).mul(4).exp() for size in [(2100, 16), (16, 16), (2100, 16)]
    )
    x, grad = x.bfloat16(), grad.bfloat16() * 2.0**-40
    xs, grads = (kernels.cast(matrix, FP8.activations, True, True) for matrix in (x, grad))
    weights, weight_grad = kernels.cast_weight(weight[None], True), torch.empty(1, 16, 16)
    with record_launches() as launches:
        kernels.weight_gradient(weight_grad, grads.columns, xs.columns, None, False)
    assert launches[-1].name == "sum_parts"  # so many tokens are split
    found = (
        kernels.gemm(xs.rows, weights.rows, None),
        kernels.gemm(grads.rows, weights.columns, None, True),
        weight_grad[0],
    )
    for got, want in zip(found, Recipe().linear(x, weight, grad), strict=True):
        assert relative_error(got, want) < 2e-4

    x[1, 3] = torch.inf
    y = kernels.gemm(kernels.cast(x[:3], FP8.activations).rows, weights.rows, None)
    assert y.isnan().sum(1).tolist() == [0, 16, 0]


def test_the_scales_are_in_the_order_of_torchaos_to_blocked():
    to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    kernels = TritonKernels(MXFP8, capability=100)
    x, weight = torch.randn(130, 160).mul(9).exp(), torch.randn(1, 144, 160).mul(9).exp()
    rows, weights = kernels.cast(x, MXFP8.activations).rows, kernels.cast_weight(weight, False).rows
    with record_launches() as launches:
        kernels.gemm(rows, weights, None)
    assert torch.equal(launches[-1].reads["A_SCALES"].flatten(), to_blocked(rows.scale.contiguous()))
    assert torch.equal(launches[-1].reads["B_SCALES"].flatten(), to_blocked(weights.scale[0]))


@pytest.mark.parametrize(
    ("kernels", "width", "default", "fallback"),
    [
        (TritonKernels(FP8, capability=100), 256, "triton-scaled", "triton"),
        (TritonKernels(FP8, capability=120), 256, "triton-scaled", "triton"),
        (TritonKernels(FP8, capability=100), 200, "triton", None),
        (TritonKernels(FP8, False, capability=100), 256, "triton", None),
        (TritonKernels(FP8, capability=90), 256, "triton", None),
        (TritonKernels(MXFP8, capability=103), 256, "triton-scaled", "triton-decoded"),
        (TritonKernels(MXFP8, capability=100), 200, "triton-decoded", None),
        (TritonKernels(MXFP8, capability=90), 256, "triton-decoded", None),
    ],
)
def test_the_tensor_cores_get_the_scales_wherever_they_can_take_them(kernels, width, default, fallback):
    shape = GemmShape("wgrad", True, True, 256, width)
    names = [variant.name for variant in kernels.candidates(shape)]
    assert kernels.variant(shape).name == default
    assert fallback in names if fallback else not any("scaled" in name for name in names)
    assert ("triton" in names) == (kernels.recipe == FP8)
    is_emulated = kernels.recipe == MXFP8 and kernels.capability < 100
    assert ("emulated" in kernels.describe(torch.device("cuda"))) == is_emulated


@pytest.mark.parametrize(
    ("capability", "shared_memory", "recipe", "variant", "instruction"),
    [
        (100, 232_448, FP8, "triton-scaled", "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale"),
        (100, 232_448, MXFP8, "triton-scaled-specialized", "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale"),
        (120, 101_376, MXFP8, "triton-scaled", "mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale"),
    ],
    ids=["sm_100", "sm_100, specialized", "sm_120"],
)
def test_the_gemms_compile_to_block_scaled_instructions_without_spills(
    capability, shared_memory, recipe, variant, instruction, tmp_path
):
    kernels = TritonKernels(recipe, shared_memory=shared_memory, capability=capability, variants={"*": variant})
    names = set()
    # Triton 3.6's assembler makes sm_120's TMA loads into calls, and puts one argument on the stack.
    arguments = 8 if capability == 120 and triton.__version__.startswith("3.6.") else 0
    for case, launch, stack, _ in compiled(kernels, DEEPSEEK_V3, tmp_path, SCALED):
        names.add(launch.name)
        assert stack <= arguments, case
        if launch.name != "order_scales":
            binary = compile_for(capability, KERNELS[launch.name], launch.arguments())
            assert instruction in binary.asm["ptx"], case
            assert binary.metadata.tmem_size <= 512, case  # beyond that, Triton compiles a trap
            assert ("tcgen05.cp" in binary.asm["ptx"]) == (capability == 100), case  # the scales bypass the registers
            assert ("ttg.warp_specialize" in binary.asm["ttgir"]) == variant.endswith("specialized"), case
    assert names == SCALED


def test_mxfp8s_largest_quantisers_and_its_emulation_compile_without_spills(tmp_path):
    wanted = {"cast_weight", "gather", "swiglu_backward", "decode_operand"}
    results = list(compiled(TritonKernels(MXFP8, capability=100, hardware_scales=False), DEEPSEEK_V3, tmp_path, wanted))
    assert {launch.name for _, launch, _, _ in results} == wanted
    assert [case for case, _, stack, _ in results if stack] == []
