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
    if not torch.compiler.is_compiling() and dtype == out.dtype:
        return out.addmm_(a, b, beta=int(accumulate))
    if dtype == torch.float32:
        result = a @ b
    elif dtype == out.dtype:
        # Inductor may rewrite `out.addmm_` as beta * out + a @ b, which keeps a NaN of unwritten memory. And it would
        # merge a plain product with the residual's sum, which skips a rounding that eager code makes.
        result = torch.addmm(a.new_zeros(b.shape[1]), a, b, beta=0)
    elif torch.compiler.is_compiling():
        result = torch.mm(a, b, out_dtype=out.dtype)
    else:
        return torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(accumulate), out=out)
    return out.add_(result) if accumulate else out.copy_(result)
