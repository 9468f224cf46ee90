"""Unquantised GEMMs through torch, which are quick in BF16 on any device and round alike eager and compiled.

A CPU has no GEMM from BF16 operands to an FP32 result, so wgrad and the logits widen their operands. On AMD's CPUs,
torch's default FP32 GEMM runs at half the rate of oneDNN's. Large products therefore go to oneDNN, by one of two ways:

- Operands that hold BF16 values use torch's setting `fp32_precision = "bf16"`, which takes any layout and adds in
  place. It permits oneDNN to round the operands to BF16, which cannot change these.
- Other operands use oneDNN's linear layer, which never rounds, but costs a copy of the result.

The setting is global, and holds only during our call. It is left alone on a CPU with AMX, the only kind on which oneDNN
does round, since it would reach the FP32 products of a program's other threads too.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from megatrain.kernels.torch_private import CPU_HAS_AMX, CPU_HAS_BF16, is_traced, onednn_matmul

PREFERS_ONEDNN = CPU_HAS_BF16 and not CPU_HAS_AMX
FEWEST_MULTIPLICATIONS, SHORTEST_SIDE = 1 << 22, 16
"""Of a product that is worth oneDNN's cost for each call, and for each new shape."""
SIDE_AT_ONCE = 1024
ROW_STEP = 16
_SETTING_LOCK = threading.Lock()


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype to multiply x in: its own, but FP32 on a CPU without BF16 instructions, which is many times faster."""
    return torch.float32 if x.is_cpu and x.dtype == torch.bfloat16 and not CPU_HAS_BF16 else x.dtype


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in a's dtype, summed in FP32."""
    dtype = compute_dtype(a)
    return (a.to(dtype) @ b.to(dtype)).to(a.dtype)


def matmul_into(out: Tensor, a: Tensor, b: Tensor, accumulate: bool = False, widened: bool = False) -> Tensor:
    """out = a @ b or out += a @ b, for matrices. An FP32 `out` never passes through BF16.

    `widened` promises that the operands hold BF16 values, whatever their dtype.
    """
    widened = widened or a.dtype == b.dtype == torch.bfloat16
    # Only cuBLAS can write FP32 from BF16 operands.
    takes_operands_as_they_are = a.dtype == b.dtype and (a.is_cuda or a.dtype == out.dtype)
    dtype = compute_dtype(a) if takes_operands_as_they_are else torch.float32
    a, b = a.to(dtype), b.to(dtype)
    if not torch.compiler.is_compiling() and dtype == out.dtype:
        if dtype != torch.float32 or not _suits_onednn(a, b):
            return out.addmm_(a, b, beta=int(accumulate))
        if widened:
            with _bf16_setting():
                return out.addmm_(a, b, beta=int(accumulate))
        return _onednn_matmul_into(out, a, b, accumulate)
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


def batched_matmul_into(
    out: Tensor, a: Tensor, b: Tensor, widened: bool, accumulate: bool = False, factor: float = 1.0
) -> Tensor:
    """Writes or adds factor * a @ b to `out`, for FP32 a [n, M, K] and b [n, K, N]. `widened` is as above."""
    with _bf16_setting() if widened and _suits_onednn(a, b) else nullcontext():
        return out.baddbmm_(a, b, beta=int(accumulate), alpha=factor)


def spare_rows(x: Tensor, count: int) -> int:
    """How many rows to add to an expert's `count` rows of x, so that its GEMMs have one of only a few shapes.

    oneDNN generates code for each new shape, which takes about as long as the GEMM itself.
    """
    return -count % ROW_STEP if PREFERS_ONEDNN and x.is_cpu and count >= 4 * ROW_STEP else 0


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    if not PREFERS_ONEDNN or not a.is_cpu or a.numel() * b.shape[-1] < FEWEST_MULTIPLICATIONS:
        return False
    return min(a.shape[-2], *b.shape[-2:]) >= SHORTEST_SIDE and bool(torch.backends.mkldnn.enabled) and not is_traced(a)


@contextmanager
def _bf16_setting() -> Iterator[None]:
    """Sends FP32 GEMMs to oneDNN. Without the lock, one thread could put back the value that another had set."""
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _SETTING_LOCK:
        before, setting.fp32_precision = setting.fp32_precision, "bf16"
        try:
            yield
        finally:
            setting.fp32_precision = before


def _onednn_matmul_into(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> Tensor:
    """It works along the longer side of `out` in parts, which keeps the copies small."""
    if out.shape[0] >= out.shape[1]:
        parts = [(rows, left, b) for rows, left in zip(out.split(SIDE_AT_ONCE), a.split(SIDE_AT_ONCE), strict=True)]
    else:
        a, pairs = a.contiguous(), zip(out.split(SIDE_AT_ONCE, 1), b.split(SIDE_AT_ONCE, 1), strict=True)
        parts = [(columns, a, right) for columns, right in pairs]
    for part, left, right in parts:
        if accumulate:
            part.add_(onednn_matmul(left, right))
        else:
            part.copy_(onednn_matmul(left, right))
    return out
