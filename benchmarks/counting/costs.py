"""What one launch costs, and the assumed rates that turn bytes and FLOPs into time."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

PEAK_FLOPS = {"fp8": 1979e12, "bf16": 989e12, "fp32": 67e12}
PEAK_BYTES = 3.0e12  # of a measured copy


@dataclass(frozen=True)
class Rates:
    """Assumptions behind `estimate_ms`: TFLOP/s, TB/s and microseconds. Change one only to a measured value."""

    product: float = 1100  # the FP8 GEMM's main loop alone, on padded tiles, with every multiprocessor busy
    weight_gradient: float = 880
    bf16_triton: float = 700
    tile_us: float = 2  # to fill the pipeline and store the result, for each tile of a GEMM
    multiprocessors: float = 132
    bf16: float = 750  # cuBLAS
    fp32: float = 50  # cuBLAS without TF32
    attention: float = 555  # causal FLOPs; these two are from DeepSeek's published trace
    attention_backward: float = 420
    memory: float = 2.6  # our kernels, and eager ones on dense tensors of one type
    strided: float = 1.5  # eager ones that broadcast, convert, gather or stride
    launch_us: float = 2  # added to every kernel
    host_us: float = 18  # Python and the driver, for each launch; `--host` measures Python's part


@dataclass(frozen=True)
class Cost:
    """The work of one launch."""

    name: str
    category: str
    moved: float
    """Bytes read and written."""
    seconds: float
    """At the assumed rates, without the launch itself."""
    flops: float = 0
    number_type: str = "bf16"
    """Whose peak bounds those FLOPs."""
    triton: bool = False

    def figures(self, rates: Rates) -> dict[str, float]:
        """The columns of the report."""
        floor = max(self.moved / PEAK_BYTES, self.flops / PEAK_FLOPS[self.number_type])
        return {
            "launches": 1,
            "triton_launches": int(self.triton),
            "gb": self.moved / 1e9,
            "tflop": self.flops / 1e12,
            "floor_ms": 1e3 * floor,
            "estimate_ms": 1e3 * max(self.seconds, floor) + rates.launch_us / 1e3,
        }


def bytes_of(x: Tensor) -> int:
    """The bytes that a tensor really covers: a broadcast dimension counts once."""
    sizes = [size for size, stride in zip(x.shape, x.stride(), strict=True) if stride or not size]
    return math.prod(sizes) * x.element_size()


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]
