"""Every private API of torch that the kernels and the model use or work around, so an upgrade has one file to check."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils import _python_dispatch

MOST_GRAPHS = 256
CPU_HAS_BF16 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
CPU_HAS_AMX = torch.cpu._is_amx_tile_supported()


def is_traced(x: Tensor) -> bool:
    """Whether x has a shape but no values to read, as under torch.compile or FakeTensorMode."""
    return torch.compiler.is_compiling() or isinstance(x, FakeTensor) or x.is_meta


def function_output(y: Tensor) -> Tensor:
    """Compiled by torch 2.11, a Function gets zero gradients if its output was last touched in place or by a no-op."""
    return y.clone() if torch.compiler.is_compiling() else y


def onednn_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for FP32 matrices on a CPU, by oneDNN and in full precision. It first makes `a` contiguous."""
    return torch.ops.mkldnn._linear_pointwise.default(a, b.T, None, "none", [], "")


def onednn_blocks(weight: Tensor) -> Tensor:
    """An FP32 weight [N, K] in the blocked layout that oneDNN's GEMM reads. `to_dense` gives it back."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 2)


def onednn_linear(x: Tensor, blocked: Tensor) -> Tensor:
    """x @ weight.T in full precision, for a weight from `onednn_blocks`."""
    return torch.ops.mkldnn._linear_pointwise.default(x, blocked, None, "none", [], "")


def has_fbgemm() -> bool:
    """Whether torch still has its quantised operations, which it means to drop, and sends them to FBGEMM."""
    return hasattr(torch.ops.quantized, "linear_dynamic_fp16") and torch.backends.quantized.engine in ("x86", "fbgemm")


def fbgemm_pack(weight: Tensor) -> Any:
    """An FP32 weight [N, K], rounded to FP16, in the layout that FBGEMM's GEMM reads."""
    return torch.ops.quantized.linear_prepack_fp16(weight, None)


def fbgemm_unpack(packed: Any) -> Tensor:
    """The values of a weight from `fbgemm_pack`, in FP32."""
    return torch.ops.quantized.linear_unpack_fp16(packed)[0].float()


def fbgemm_linear(x: Tensor, packed: Any) -> Tensor:
    """x @ weight.T in FP32, for a weight from `fbgemm_pack`. `_op` skips a search of the arguments in Python."""
    return torch.ops.quantized.linear_dynamic_fp16.default._op(x, packed)


def allocate(module: nn.Module, device: torch.device, recurse: bool = True) -> None:
    """Gives a module's tensors unwritten memory on `device`.

    It is `to_empty`, which for a plain meta tensor would spend a third of a second importing sympy.
    """

    def empty(x: Tensor) -> Tensor:
        plain = type(x) in (Tensor, nn.Parameter)
        return torch.empty(x.shape, dtype=x.dtype, device=device) if plain else torch.empty_like(x, device=device)

    module._apply(empty, recurse)


def version(x: Tensor) -> int:
    """A counter that grows with each in-place edit of x."""
    return 0 if x.is_inference() else x._version


def dispatch_modes() -> list[Any]:
    """The `TorchDispatchMode`s that this thread is under, such as a FLOP counter or FakeTensorMode, outermost first."""
    return _python_dispatch._get_current_dispatch_mode_stack()


@contextmanager
def under_dispatch_modes(modes: Sequence[Any]) -> Iterator[None]:
    """Puts this thread under modes that another thread has entered, as autograd does with its own threads."""
    for mode in modes:
        _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        for _ in modes:
            _python_dispatch._pop_mode()


def profile_of_all_threads() -> Any:
    """The `experimental_config` with which torch's profiler also records threads that autograd did not start."""
    return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)


def let_length_vary(x: Tensor) -> None:
    """Asks `torch.compile` for code that takes any length of x's first dimension, unless it is 0 or 1."""
    import_module("torch._dynamo").maybe_mark_dynamic(x, 0)


def computed_once(x: Tensor) -> Tensor:
    """In compiled code: has Inductor store x, where it would compute it anew in the inner loop of each reader."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def is_known(condition: bool) -> bool:
    """In traced code: whether a condition on sizes holds for all that it will take. Asking compiles no second form."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def compile_each_shape(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`torch.compile` with a graph for each shape, since Inductor fails on FlexAttention at a symbolic length.

    Past its limit of 8 graphs for one function, torch would run any further shape uncompiled.
    """
    config = import_module("torch._dynamo").config
    config.recompile_limit = max(config.recompile_limit, MOST_GRAPHS)
    return torch.compile(function, dynamic=False, **settings)
