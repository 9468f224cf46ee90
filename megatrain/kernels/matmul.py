"""Unquantised GEMMs through torch, which are quick in BF16 on any device and round alike eager and compiled."""

import torch
from torch import Tensor

from megatrain.kernels.torch_private import CPU_HAS_BF16


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype to multiply x in: its own, but FP32 on a CPU without BF16 instructions, which is many times faster."""
    return torch.float32 if x.is_cpu and x.dtype == torch.bfloat16 and not CPU_HAS_BF16 else x.dtype


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in a's dtype, summed in FP32."""
    dtype = compute_dtype(a)
    return (a.to(dtype) @ b.to(dtype)).to(a.dtype)


def matmul_into(out: Tensor, a: Tensor, b: Tensor, accumulate: bool = False) -> Tensor:
    """out = a @ b or out += a @ b, for matrices. An FP32 `out` never passes through BF16."""
    # Only cuBLAS can write FP32 from BF16 operands.
    takes_operands_as_they_are = a.dtype == b.dtype and (a.is_cuda or a.dtype == out.dtype)
    dtype = compute_dtype(a) if takes_operands_as_they_are else torch.float32
    a, b = a.to(dtype), b.to(dtype)
    if not torch.compiler.is_compiling() and dtype == out.dtype:
        return out.addmm_(a, b, beta=int(accumulate))
    if dtype == torch.float32:
        result = a @ b
    elif dtype == out.dtype:
        # Inductor may rewrite `out.addmm_` as beta * out + a @ b, which keeps a NaN of unwritten memory. And it would
        # merge a plain GEMM with the residual's sum, which skips a rounding that eager code makes.
        result = torch.addmm(a.new_zeros(b.shape[1]), a, b, beta=0)
    elif torch.compiler.is_compiling():
        result = torch.mm(a, b, out_dtype=out.dtype)
    else:
        return torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(accumulate), out=out)
    return out.add_(result) if accumulate else out.copy_(result)
