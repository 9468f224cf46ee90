"""Tensors on `cuda:N` over host memory. Each operation runs its CPU kernel, after the checks that CUDA would make."""

import ctypes
import warnings
import weakref
from functools import cache, partial

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.simulator import graphs

CPU, aten = torch.device("cpu"), torch.ops.aten
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to", "set_"}
COPIES = {"copy_", "_to_copy", "_foreach_copy_"}  # which alone may mix devices
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # whose indices may be on the host
READ_BY_HOST = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}

unwritten_byte = 0xFF  # NaN in every float format, as unwritten GPU memory may be
sync_debug_mode = "default"
generator_devices = {}
storages = weakref.WeakSet()
"""Those that are alive on the GPUs."""
_libraries = []

_capsule_pointer = ctypes.pythonapi.PyCapsule_GetPointer
_capsule_pointer.restype, _capsule_pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]


def relabel(x, device):
    """The same memory, as a tensor on another device. DLPack lets us rewrite what the device is said to be."""
    size = x.untyped_storage().nbytes() // x.element_size()
    with torch._C._AutoDispatchBelowADInplaceOrView(), no_dispatch():
        capsule = torch._C._to_dlpack(aten.as_strided.default.redispatch(CPU_KERNELS, x, [size], [1], 0))
        kind_and_index = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
        kind_and_index[:] = (2, device.index) if device.type == "cuda" else (1, 0)
        whole = torch._C._from_dlpack(capsule)
        return aten.as_strided.default.redispatch(CPU_KERNELS, whole, x.shape, x.stride(), x.storage_offset())


def on_host(x):
    """A CPU tensor that shares a GPU tensor's memory. Anything else is given back as it is."""
    if not (isinstance(x, torch.Tensor) and x.is_cuda):
        return x
    if not x.numel():  # an `out` of no size must be resizable
        return torch.empty(x.shape, dtype=x.dtype, device=CPU)
    if not x.untyped_storage().nbytes():
        raise RuntimeError("CUDA error: an illegal memory access was encountered (this tensor's memory was freed)")
    return relabel(x, CPU)


def host_waits():
    if graphs.capture is not None:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    if sync_debug_mode == "error":
        raise RuntimeError("called a synchronizing CUDA operation")
    if sync_debug_mode == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=4)


def _check(op, name, args, kwargs, leaves):
    """Refuses what CUDA refuses, and gives the device of the result."""
    operands = tree_leaves([args[0], args[2:]]) if name in INDEXING else leaves
    devices = {x.device for x in operands if torch.is_tensor(x) and (x.is_cuda or x.dim())}
    result = kwargs.get("device") or next((device for device in devices if device.type == "cuda"), None)
    if result is None:
        raise RuntimeError(f"{op}: indices should be either on cpu or on the same device as the indexed tensor")
    if name not in COPIES and len(devices) > 1:
        raise RuntimeError(f"{op}: expected all tensors to be on the same device, but found {devices}")
    if any(isinstance(x, torch._C.Generator) and generator_devices.get(x._cdata) != "cuda" for x in leaves):
        raise RuntimeError(f"{op}: expected a 'cuda' device type for generator but found 'cpu'")
    if name in ("mm", "addmm", "bmm") and not args[0].dtype.is_floating_point:
        raise RuntimeError(f"{op}: not implemented for {args[0].dtype} on CUDA")
    crosses = name in COPIES and any(device.type == "cpu" for device in (*devices, result))
    if name in READ_BY_HOST or (crosses and not (kwargs.get("non_blocking") or args[2:] == (True,))):
        host_waits()
    return torch.device("cuda", torch.cuda.current_device()) if result == torch.device("cuda") else result


def _run(op, *args, **kwargs):
    name = op._schema.name.partition("::")[2]
    if name in VIEWS:
        return op.redispatch(CPU_KERNELS, *args, **kwargs)
    leaves = tree_leaves((args, kwargs))
    device = _check(op, name, args, kwargs, leaves)
    kwargs |= {key: value for key, value in (("device", CPU), ("pin_memory", False)) if kwargs.get(key)}
    twins = {id(x): (x, on_host(x)) for x in leaves if torch.is_tensor(x)}
    args, kwargs = tree_map(lambda x: twins[id(x)][1] if torch.is_tensor(x) else x, (args, kwargs))
    with torch._C._AutoDispatchBelowADInplaceOrView():
        result = (_compute if graphs.capture is None else _capture)(op, name, args, kwargs)
    for x, twin in twins.values():
        if x.shape != twin.shape:
            aten.set_.source_Tensor.redispatch(CPU_KERNELS, x, relabel(twin, x.device))
    given = {id(twin): x for x, twin in twins.values()}

    def on_device(y):
        if id(y) in given:
            return given[id(y)]
        if torch.is_tensor(y) and device.type == "cuda":
            y = relabel(y, device)
            storages.add(y.untyped_storage())
        return y

    return tree_map(on_device, result)


def _compute(op, name, args, kwargs):
    result = _cpu_kernel(op, name, args)(*args, **kwargs)
    if name.startswith("empty") and result.numel():
        result.untyped_storage().fill_(unwritten_byte)
    return result


def _capture(op, name, args, kwargs):
    """Computes, and adds to the graph the same computation with the same memory for its results."""
    arguments = op._schema.arguments
    given = {argument.name: value for argument, value in zip(arguments, args, strict=False)} | kwargs
    written = [given.get(argument.name) for argument in arguments if argument.is_write]
    graphs.capture.will_write(filter(torch.is_tensor, tree_leaves(written)))
    result = _compute(op, name, args, kwargs)

    def again():
        for fixed, new in zip(tree_leaves(result), tree_leaves(_compute(op, name, args, kwargs)), strict=True):
            if torch.is_tensor(fixed) and fixed is not new:
                fixed.copy_(new)

    graphs.capture.work.append(again)
    return result


def _cpu_kernel(op, name, args):
    if name in ("mm", "addmm", "bmm"):
        return partial(_matmul, "dtype" in op._overloadname)
    if name == "_scaled_mm_v2":
        return _scaled_matmul
    if any(place < len(args) and not torch.is_tensor(args[place]) for place in _tensor_arguments(op)):
        return op.overloadpacket  # a number that the dispatcher had wrapped
    return op


@cache
def _tensor_arguments(op):
    return [place for place, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]


def _matmul(names_dtype, *args, out=None, beta=1, alpha=1):
    """As cuBLAS does it: summed in FP32 or wider, and rounded once. Only CUDA has `out_dtype`."""
    *added, a, b = args[:-1] if names_dtype else args
    dtype, wide = args[-1] if names_dtype else a.dtype, torch.promote_types(a.dtype, torch.float32)
    if a.dtype != b.dtype or dtype not in (a.dtype, torch.float32) or (out is not None and out.dtype != dtype):
        raise RuntimeError(f"cuBLAS cannot multiply {a.dtype} by {b.dtype} into {dtype}")
    if a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        a, b = ((x.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32) for x in (a, b))
    result = (alpha * (a.to(wide) @ b.to(wide)) + (beta * added[0].to(wide) if added and beta else 0)).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _scaled_matmul(a, b, a_scales, a_kinds, a_swizzles, b_scales, b_kinds, b_swizzles, bias, dtype, *_):
    """cuBLASLt's blockwise GEMM on Hopper. torch's own rule for fake tensors checks the scales' layouts."""

    def on_meta(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    torch.ops.aten._scaled_mm_v2(
        *tree_map_only(torch.Tensor, on_meta, (a, b, a_scales, a_kinds, a_swizzles, b_scales, b_kinds, b_swizzles)),
        bias,
        dtype,
    )
    if a.stride(1) != 1 or b.stride(0) != 1 or len(a) % 4:
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")
    (depth, columns), b_scale = b.shape, b_scales[0].T
    if b_kinds == [torch.nn.functional.ScalingType.BlockWise128x128.value]:
        b_scale = b_scales[0].repeat_interleave(128, 1)
    left = a.float() * a_scales[0].repeat_interleave(128, 1)
    return (left @ (b.float() * b_scale.repeat_interleave(128, 0)[:depth, :columns])).to(dtype)


def install(hooks):
    fallback, overrides = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([fallback, overrides])
    fallback.fallback(_run, "CUDA")
    # A fallback does not reach operations that have a composite kernel, and those would call a missing CUDA stub.
    for full_name in torch._C._dispatch_get_all_op_names():
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        wanted = full_name.startswith("aten::") and (has_kernel("CPU") or name in {*COPIES, "_index_put_impl_", "sort"})
        if wanted and not has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA"):
            op = getattr(getattr(aten, name), overload or "default")
            overrides.impl(op, partial(_run, op), "CUDA")

    resize_on_cpu = torch.UntypedStorage.resize_

    def resize(storage, size):
        if storage.device.type != "cuda":
            return resize_on_cpu(storage, size)
        hooks.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    torch.UntypedStorage.resize_ = resize
