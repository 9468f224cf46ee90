"""Plain matrix products that are quick in BF16 on any device."""

import torch
from torch import Tensor

from megatrain.kernels.torch_private import CPU_HAS_BF16


def compute_dtype(x: Tensor) -> torch.dtype:
    """Without BF16 instructions, a CPU multiplies the same values many times faster in FP32."""
    return torch.float32 if x.is_cpu and x.dtype == torch.bfloat16 and not CPU_HAS_BF16 else x.dtype


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in a's dtype, summed in FP32."""
    dtype = compute_dtype(a)
    return (a.to(dtype) @ b.to(dtype)).to(a.dtype)


def matmul_into(out: Tensor, a: Tensor, b: Tensor, accumulate: bool = False) -> Tensor:
    """out = a @ b or out += a @ b, for matrices. An FP32 `out` never passes through BF16."""
    widens = a.dtype != out.dtype
    dtype = a.dtype if a.dtype == b.dtype and (a.is_cuda or not widens) else torch.float32
    dtype = compute_dtype(a) if dtype == a.dtype else dtype
    a, b = a.to(dtype), b.to(dtype)
    # Inductor may turn an addmm into beta * out + a @ b, and 0 times unwritten memory can be NaN.
    if dtype == out.dtype and not torch.compiler.is_compiling():
        return out.addmm_(a, b, beta=int(accumulate))
    if dtype in (out.dtype, torch.float32):
        result = a @ b
    elif torch.compiler.is_compiling():
        result = torch.mm(a, b, out_dtype=out.dtype)
    else:
        return torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(accumulate), out=out)
    return out.add_(result) if accumulate else out.copy_(result)
