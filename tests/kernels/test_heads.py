"""The assembly of latent attention's heads, on both back ends, against complex multiplication and autograd in FP64."""

import pytest
import torch
import torch.nn.functional as F

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.emulation import values_of
from megatrain.kernels.rotation import Rotation
from megatrain.precision.heads import assemble_heads
from megatrain.recipes import RECIPES


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    if request.param == "torch":
        return TorchKernels(RECIPES["fp32"])
    return pytest.importorskip("megatrain.kernels.triton.backend").TritonKernels(RECIPES["fp32"])


def by_complex_numbers(q, kv, k_rope, angle, interleaved, v_width):
    nope_dim = q.shape[2] - k_rope.shape[1]

    def rotate(x):
        real, imaginary = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        turned = torch.complex(real, imaginary) * torch.exp(1j * angle)
        return torch.cat([turned.real, turned.imag], -1)

    key, v = rotate(k_rope[:, None]).expand(-1, q.shape[1], -1), kv[..., nope_dim:]
    q = torch.cat([q[..., :nope_dim], rotate(q[..., nope_dim:])], -1)
    return q, torch.cat([kv[..., :nope_dim], key], -1), F.pad(v, (0, v_width - v.shape[2]))


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("heads", "nope_dim", "rope_dim", "v_dim", "v_width"),
    [(11, 20, 6, 9, 26), (1, 3, 2, 40, 40), (8, 128, 64, 128, 128)],
)
def test_heads_and_their_gradients(kernels, interleaved, heads, nope_dim, rope_dim, v_dim, v_width):
    torch.manual_seed(0)
    tokens = 7
    shapes = (tokens, heads, nope_dim + rope_dim), (tokens, heads, nope_dim + v_dim), (tokens, 5 + rope_dim)
    q, kv, latents = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    angle = torch.randn(tokens, 1, rope_dim // 2) * 3
    expected = by_complex_numbers(
        q.double(), kv.double(), latents[:, 5:].double(), angle.double(), interleaved, v_width
    )
    rotation = Rotation(angle.cos(), angle.sin(), interleaved)
    found = assemble_heads(kernels, q.clone(), kv, latents[:, 5:], rotation, v_width)
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=0, atol=1e-5)

    grads = [torch.randn(heads, tokens, x.shape[2]).transpose(0, 1) for x in found]  # as attention may lay them out
    expected_grads = torch.autograd.grad(expected, leaves, [grad.double() for grad in grads])
    torch.testing.assert_close(torch.autograd.grad(found, leaves, grads), expected_grads, rtol=0, atol=1e-5)


def test_a_traced_graph_gives_the_same_heads_and_gradients(kernels):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((5, 2, 12), (5, 2, 11), (5, 7))]
    angle = torch.randn(5, 1, 2)
    rotation = Rotation(angle.cos(), angle.sin(), True)

    def loss(q, kv, latents):
        q, k, v = assemble_heads(kernels, q * 2, kv, latents[:, 3:], rotation, 3)
        return (q * k).sum(2).square().sum() + v.sin().sum()

    traced = torch.compile(loss, backend="aot_eager", fullgraph=True)
    found, expected = ([y := run(*leaves), *torch.autograd.grad(y, leaves)] for run in (traced, loss))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("width", [128, 37])
def test_a_latents_norm_reads_it_where_the_projection_left_it(width):
    triton = pytest.importorskip("megatrain.kernels.triton.backend").TritonKernels(RECIPES["fp8"])
    from megatrain.kernels.triton.launch import record_launches

    torch.manual_seed(0)
    latent = torch.randn(18, 3 + width + 8).bfloat16()[:, 3:-8]
    gain, wider_grad = torch.randn(width), torch.randn(18, 2 * width).bfloat16()
    grad = wider_grad[:, width:]

    def passes(x, grad):
        rows, rstd = triton.norm(x, gain, 1e-6)
        return (
            values_of(rows),
            values_of(triton.norm_columns(x, gain, rstd)),
            *triton.norm_backward(grad, x, gain, rstd),
        )

    with record_launches() as launches:
        found = passes(latent, grad)
    assert [job.reads["X"].data_ptr() for job in launches if "X" in job.reads] == [latent.data_ptr()] * 3
    assert launches[-1].reads["GRAD"].data_ptr() == grad.data_ptr()
    assert all(map(torch.equal, found, passes(latent.contiguous(), grad.contiguous())))
