"""Triton without a GPU: running a kernel on the CPU, and compiling one for a named GPU. Both need private APIs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.experimental.gluon.language  # or the interpreter would import it, and it would keep the patched language
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter, jit

_NARROW = {"fp8e4nv": (torch.float8_e4m3fn, torch.uint8), "bf16": (torch.bfloat16, torch.uint16)}


def _widen(handle: Any) -> Any:
    if handle.dtype.scalar.name not in _NARROW:
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(_NARROW[handle.dtype.scalar.name][0])
    return interpreter.TensorHandle(values.float().numpy(), tl.float32)


def _narrow(handle: Any, to: Any) -> Any:
    dtype, storage = _NARROW[to.name]
    values = torch.from_numpy(np.array(handle.data, dtype=np.float32))
    values = values.clamp(-448, 448) if dtype.itemsize == 1 else values  # as the GPU's conversion saturates
    return interpreter.TensorHandle(values.to(dtype).view(storage).numpy(), to)


def _dot_scaled(
    builder: Any, a: Any, a_scales: Any, a_format: Any, b: Any, b_scales: Any, b_format: Any, *options: Any
) -> Any:
    """`tl.dot_scaled` by the microscaling standard: a [M, K] @ b [K, N], with E8M0 bytes [M, K/32] and [N, K/32]."""
    assert a_format.name == b_format.name == "E4M3" and a_scales.data.dtype == b_scales.data.dtype == np.uint8

    def values(codes: Any, scales: Any) -> Any:
        factors = np.where(scales == 255, np.nan, np.exp2(scales.astype(np.float64) - 127))
        return codes * factors.repeat(32, axis=1)

    product = values(_widen(a).data, a_scales.data) @ values(_widen(b).data.T, b_scales.data).T
    return interpreter.TensorHandle((options[-1].data + product).astype(np.float32), tl.float32)


@cache
def _interpreted(kernel: Any) -> Any:
    return interpreter.InterpretedFunction(kernel)


@contextmanager
def _exact_interpreter() -> Iterator[None]:
    """The stock interpreter rounds FP8 and BF16 wrongly, and has to be chosen before Triton is imported.

    This mends both for one launch. Our kernels do no arithmetic in BF16, so conversions and `dot` are enough. It also
    adds `dot_scaled`, which older interpreters lack.
    """
    builder = interpreter.InterpreterBuilder
    stock_cast, stock_dot, stock_tensor = builder.cast_impl, builder.create_dot, interpreter._patch_lang_tensor
    stock_splat = builder.create_splat

    def cast(self: Any, x: Any, to: Any, *_: Any) -> Any:
        return _narrow(_widen(x), to.scalar) if to.scalar.name in _NARROW else stock_cast(self, _widen(x), to)

    def dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        return stock_dot(self, _widen(a), _widen(b), *rest)

    def splat(self: Any, shape: Any, x: Any) -> Any:  # it would spread a comparison's result in its operands' type
        return stock_splat(self, shape, interpreter.TensorHandle(x.data, tl.int1) if x.data.dtype == bool else x)

    def patch_tensor(tensor: Any, scope: Any) -> None:  # Triton 3.6 cannot loop to a loaded bound under NumPy 2.4
        stock_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(builder, cast_impl=cast, create_fp_to_fp=cast, create_dot=dot))
        stack.enter_context(patch.object(builder, "create_splat", splat))
        stack.enter_context(patch.object(builder, "create_dot_scaled", _dot_scaled, create=True))
        stack.enter_context(patch.object(interpreter, "_patch_lang_tensor", patch_tensor))
        stack.enter_context(patch.object(jit.JITFunction, "__call__", call))
        unchecked = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)  # a third of the time
        stack.enter_context(patch.object(interpreter.interpreter_builder, "options", unchecked))
        stack.enter_context(np.errstate(all="ignore"))
        stack.callback(interpreter._patch_lang(tl.zeros.fn).restore)  # for the library's own jitted functions
        yield


def interpret(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    """Runs a kernel on CPU tensors, with the roundings of a GPU."""
    with _exact_interpreter():
        _interpreted(kernel.fn)[grid](**arguments)


def compile_for(capability: int, kernel: Any, arguments: dict[str, Any]) -> Any:
    """The binary that a launch with these arguments would build on a GPU of this capability (90 is Hopper)."""
    target = GPUTarget("cuda", capability, 32)
    backend = triton.compiler.make_backend(target)
    bound, specialization, rest = jit.create_function_from_signature(kernel.signature, kernel.params, backend)(
        **arguments
    )
    options, signature, constants, attributes = kernel._pack_args(backend, rest, bound, specialization, rest)
    source_type = triton.compiler.ASTSource
    if kernel.is_gluon():
        source_type = import_module("triton.experimental.gluon._runtime").GluonASTSource
    source = source_type(kernel, signature, constants, attributes)
    return triton.compile(source, target=target, options=options.__dict__)
