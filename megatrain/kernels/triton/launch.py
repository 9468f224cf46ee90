"""The one way that a kernel is started: on a GPU, under the interpreter, or as an opaque step in a traced graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megatrain.kernels.torch_private import is_traced
from megatrain.kernels.triton import (
    embedding,
    exchange,
    gemm,
    heads,
    logits,
    loss,
    routing,
    rows,
    scaled_gemm,
    tiles,
    weights,
)

KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        tiles.cast,
        tiles.gather,
        tiles.scatter,
        tiles.cast_weight,
        tiles.norm,
        tiles.swiglu,
        tiles.swiglu_backward,
        exchange.count_visits,
        exchange.place_visits,
        exchange.pack,
        exchange.own_choices,
        rows.norm_backward,
        rows.combine,
        rows.sum_by_slot,
        rows.add_residual,
        embedding.look_up,
        embedding.add_rows,
        loss.cross_entropy,
        loss.softmax_stats,
        loss.softmax_gradient,
        heads.assemble_heads,
        heads.assemble_heads_backward,
        logits.largest_logits,
        routing.split_weight,
        routing.route,
        routing.route_backward,
        routing.count_slots,
        routing.place_slots,
        gemm.gemm,
        gemm.packed_gemm,
        gemm.weight_gradient,
        gemm.sum_parts,
        scaled_gemm.order_scales,
        scaled_gemm.scaled_gemm,
        scaled_gemm.scaled_weight_gradient,
        scaled_gemm.decode_operand,
        weights.transpose_codes,
        weights.merged_weight_gradient,
    )
}
LAYER_KERNELS: dict[str, Any] = {}
"""Those that only an optional kind of layer needs. Their module adds them when such a layer first imports it."""
binaries: set[object] = set()
"""Each compiled kernel that has run on a GPU."""


def add_layer_kernels(*kernels: Any) -> None:
    """Lets `launch` start these kernels by their names."""
    for kernel in kernels:
        if kernel.__name__ in KERNELS or LAYER_KERNELS.setdefault(kernel.__name__, kernel) is not kernel:
            raise TypeError(f"there is already a kernel named {kernel.__name__}")


def find_kernel(name: str) -> Any:
    """A listed kernel, a layer's, or one in Gluon. Gluon's API is experimental, so only their use imports it."""
    if name in KERNELS or name in LAYER_KERNELS:
        return KERNELS.get(name) or LAYER_KERNELS[name]
    from megatrain.kernels.triton import specialised

    return getattr(specialised, name)


@dataclass(frozen=True)
class KernelLaunch:
    """One start of a kernel: its grid, the tensors that it reads and writes, and its other arguments, by name."""

    name: str
    grid: tuple[int, ...]
    reads: dict[str, Tensor]
    writes: dict[str, Tensor]
    numbers: dict[str, float]

    def arguments(self) -> dict[str, Any]:
        """What the kernel is called with. A pointer that was left out is None."""
        given: dict[str, Any] = {**dict.fromkeys(find_kernel(self.name).arg_names), **self.reads, **self.writes}
        if find_kernel(self.name).is_gluon():
            from megatrain.kernels.triton.specialised import BLOCKS_BY_KERNEL, descriptor

            given |= {name: descriptor(given[name], block) for name, block in BLOCKS_BY_KERNEL[self.name].items()}
        elif self.numbers.get("TMA"):  # a GEMM then takes descriptors, each with the shape of the block that it loads
            step = int(self.numbers["STEP"])
            blocks = {name: [step, 128] for name in self.reads if name.rstrip("0123456789") in ("A", "B")}
            if self.name == "gemm":
                flipped = self.numbers["TRANSPOSED"] and "B_SCALES" not in self.reads
                blocks = {"A": [128, step], "B": [step, 128] if flipped else [128, step], "OUT": [128, 128]}
            for name, block in blocks.items():
                given[name] = TensorDescriptor.from_tensor(given[name].flatten(0, -2), block)
        elif self.name in ("scaled_gemm", "scaled_weight_gradient"):
            for name, block in scaled_gemm.descriptor_blocks(self.numbers, self.name == "scaled_gemm").items():
                given[name] = TensorDescriptor.from_tensor(given[name].flatten(0, -len(block)), block)
        return given | self.numbers | {"enable_fp_fusion": True}  # a default that Triton is about to change

    def run(self) -> None:
        """Starts the kernel on a GPU, or on a CPU runs it under the interpreter."""
        kernel, device = find_kernel(self.name), next(iter(self.writes.values())).device
        if device.type == "cuda":
            with torch.cuda.device(device):
                binaries.add(kernel[self.grid](**self.arguments()))
        else:
            from megatrain.kernels.triton.triton_private import interpret

            interpret(kernel, self.grid, self.arguments())


_records: list[list[KernelLaunch]] = []


@contextmanager
def record_launches() -> Iterator[list[KernelLaunch]]:
    """Lists the launches made inside. On the meta device nothing runs, so any shape can be inspected."""
    _records.append([])
    try:
        yield _records[-1]
    finally:
        _records.pop()


def launch(name: str, grid: tuple[int, ...], reads: dict[str, Any], writes: dict[str, Any], **numbers: float) -> None:
    """Starts a kernel on the tensors that are not None.

    Those that it reads are made contiguous, unless it has a parameter NAME_PITCH, which then gets the distance between
    rows. If it also has NAME_STEP, that gets the distance between columns, which otherwise must be 1.
    """
    inputs = {key: _readable(name, key, x) for key, x in reads.items() if x is not None}
    outputs = {key: x for key, x in writes.items() if x is not None}
    tensors = list(inputs.values()), list(outputs.values())
    floats = {key: x for key, x in numbers.items() if isinstance(x, float)}
    integers: dict[str, Any] = {key: n + 0 for key, n in numbers.items() if not isinstance(n, float)}
    # A custom operation takes only flat lists, so the names travel as one string. Adding 0 turns a bool into an int.
    start = _start_op if torch.compiler.is_compiling() else _start
    names = " ".join([*inputs, *outputs, *integers, *floats])
    start(name, list(grid), names, *tensors, list(integers.values()), list(floats.values()))


def _readable(name: str, key: str, x: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or key not in _strided(name):
        return x.contiguous()
    return x if x.stride(-1) == 1 or f"{key}_STEP" in find_kernel(name).arg_names else x.contiguous()


@cache
def _strided(name: str) -> list[str]:
    """The matrices of which a kernel can read some columns where they lie."""
    return [key.removesuffix("_PITCH") for key in find_kernel(name).arg_names if key.endswith("_PITCH")]


def _start(
    name: str,
    grid: list[int],
    names: str,
    inputs: list[Tensor],
    outputs: list[Tensor],
    integers: list[int],
    floats: list[float],
) -> None:
    keys = iter(names.split())
    reads, writes = {next(keys): x for x in inputs}, {next(keys): x for x in outputs}
    numbers: dict[str, float] = dict(zip(keys, [*integers, *floats], strict=True))
    for key in filter(reads.__contains__, _strided(name)):
        x = reads[key]
        # One row of a wider matrix counts as contiguous. It keeps its pitch, and so runs the same binary as several.
        numbers[f"{key}_PITCH"], step = (max(x.shape[1], x.stride(0)), 1) if x.is_contiguous() else x.stride()
        if f"{key}_STEP" in find_kernel(name).arg_names:
            numbers[f"{key}_STEP"] = step
    if 0 in grid:
        return
    job = KernelLaunch(name, tuple(grid), reads, writes, numbers)
    for record in _records:
        record.append(job)
    if not is_traced(outputs[0]):
        job.run()


_start_op = torch.library.custom_op("megatrain::launch", _start, mutates_args=["outputs"])
