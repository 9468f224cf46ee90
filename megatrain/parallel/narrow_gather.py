"""Gathers the linear layers' weights in the format that their GEMMs multiply, with the same bits as from FP32.

Each rank casts its own shard. FSDP gathers the results, and the layer takes its working copy from them, so no rank
holds a gathered FP32 weight. A cast to BF16 needs nothing but the value. A quantised value also needs its block's
scale, and a block may have rows on several ranks: see `bands.py`. So at the start of a step,

1. the ranks agree on the amax of each shared block, in one small all-reduce for the whole model;
2. each rank completes its bands, with that amax in place of the rows that it lacks, and quantises them as it would the
   whole weight. Every block has the amax that it has there, and so the same scale and the same codes;
3. it offers FSDP the codes of its own rows and the scales of its bands.

This module has the arithmetic, and `fsdp.py` connects it to FSDP.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatrain.kernels.operands import Operand, QuantizedTensor, block_of, torch_dtype
from megatrain.parallel.bands import Bands, most_bands, shared_bands
from megatrain.parallel.mesh import Axis
from megatrain.precision import Linear
from megatrain.precision.state import count_nonzero
from megatrain.quant.blocks import split
from megatrain.recipes import FP32

ALIGNMENT = 16
"""Small messages are padded to a multiple of so many elements, or they would slow the copies of those after them."""


class NarrowWeight(ABC):
    """One linear layer's weight, from this rank's FP32 `master` [rows, K] to the layer's working copy.

    It is the layer's `GatheredWeight`. `shards` is the axis along which FSDP has cut the weight.
    """

    def __init__(self, layer: Linear, master: Tensor, shards: Axis) -> None:
        self.layer, self.master, self.shards = layer, master, shards
        self.shape = (layer.experts, layer.weight.shape[0] // layer.experts, layer.weight.shape[1])
        self.received: Sequence[Tensor] = ()
        """Each of the `messages`, from all ranks in turn. FSDP frees and refills their storage as it sees fit."""

    @abstractmethod
    def messages(self) -> Sequence[Tensor]:
        """What this rank sends. The sizes are the same on every rank, and at every call."""

    @abstractmethod
    def working_copy(self, backward: bool) -> Operand:
        """What `Linear.cast_weight` would give for the whole FP32 weight."""

    def count_nonzero(self) -> Tensor:
        """How many of the whole weight's FP32 values are not zero. Only a quantised layer is asked."""
        raise NotImplementedError

    def _as_experts(self, gathered: Tensor) -> Tensor:
        """[E, N, K], without the padding of the last shards."""
        experts, rows, _ = self.shape
        return gathered[: experts * rows].view(self.shape)


class UnshardedWeight(NarrowWeight):
    """A weight that has replicas but no other shards. It is cast from the master, of which FSDP would make a copy."""

    def messages(self) -> Sequence[Tensor]:
        return (self.master.new_zeros(ALIGNMENT, dtype=torch.uint8),)  # FSDP needs something

    def working_copy(self, backward: bool) -> Operand:
        return self.layer.kernels.cast_weight(self.master.view(self.shape), backward, self.layer.routed)

    def count_nonzero(self) -> Tensor:
        return count_nonzero(self.master)


class RoundedWeight(NarrowWeight):
    """A weight that is multiplied without scales, as in BF16."""

    def messages(self) -> Sequence[Tensor]:
        rounded = self.master.to(self.layer.kernels.dtype)
        missing_rows = -(-self.shape[0] * self.shape[1] // self.shards.size) - len(rounded)
        return (F.pad(rounded, (0, 0, 0, missing_rows)) if missing_rows else rounded,)

    def working_copy(self, backward: bool) -> Operand:
        weight = QuantizedTensor(self._as_experts(self.received[0]), None, self.layer.kernels.recipe.weights)
        return Operand(weight, weight)


class QuantizedWeight(NarrowWeight):
    """A weight that is multiplied as codes with block scales. A format that is not square has a set for each GEMM."""

    def __init__(self, layer: Linear, master: Tensor, shards: Axis) -> None:
        super().__init__(layer, master, shards)
        self.format = layer.kernels.recipe.weights
        self.directions = (False,) if self.format.is_square else (False, True)
        """The `by_columns` of each set of codes and scales."""
        self.bands = Bands(*self.shape[:2], math.lcm(*block_of(self.format)), shards.size)
        self.amax_width = math.gcd(*block_of(self.format))
        """No block that spans several rows, in either direction, starts inside a run of so many columns."""
        self.prepared: Sequence[Tensor] = ()
        """The messages, from `quantize` until the step ends."""

        own_rows, self.own_bands = self.bands.rows_of_rank(shards.rank), self.bands.of_rank(shards.rank)
        self.own_shared_bands = [item for item in enumerate(shared_bands(self.bands)) if item[1] in self.own_bands]
        """Each with its place among all the shared bands."""
        self.places = None
        """Where each row of the shard lies in the rank's bands, unless it fills them. Padding repeats the first row."""
        if len(own_rows) != most_bands(self.bands) * self.bands.height:
            rows = torch.arange(own_rows.start, own_rows.stop, device=master.device)
            places = self.bands.padded(rows) - self.own_bands.start * self.bands.height
            self.places = F.pad(places, (0, self.bands.shard_rows - len(own_rows)))
        self.scale_places = [self._scale_places(by_columns) for by_columns in self.directions]

    def _scale_places(self, by_columns: bool) -> Tensor:
        """Where each scale of the whole weight lies among the gathered ones. The holder of a block's top row sends it.

        It is a pair of indices for each row of scales: the rank, and the row within that rank's message.
        """
        (experts, rows, _), bands, device = self.shape, self.bands, self.master.device
        block_height, _ = block_of(self.format, by_columns)
        first_rows = torch.arange(experts, device=device)[:, None] * rows
        top_rows = first_rows + torch.arange(0, rows, block_height, device=device)
        ranks = top_rows // bands.shard_rows
        first_bands = bands.padded(ranks * bands.shard_rows) // bands.height
        return torch.stack([ranks, (bands.padded(top_rows) - first_bands * bands.height) // block_height])

    def own_amax(self) -> Tensor:
        """[shared bands, runs of `amax_width` columns]: the largest magnitude in this rank's rows, or 0 without any."""
        amax = self.master.new_zeros(len(shared_bands(self.bands)), -(-self.shape[2] // self.amax_width))
        first_row = self.bands.rows_of_rank(self.shards.rank).start
        for place, band in self.own_shared_bands:
            rows = self.bands.rows_of_band(band)
            own = self.master[max(rows.start - first_row, 0) : rows.stop - first_row]
            amax[place] = split(own.abs().amax(0, keepdim=True), (1, self.amax_width)).amax(-1).view(-1)
        return amax

    def quantize(self, amax: Tensor) -> None:
        """Prepares the messages, given the largest `own_amax` of all ranks."""
        kernels, columns = self.layer.kernels, self.shape[2]
        cast = kernels.cast_weight(self._whole_bands(amax), not self.format.is_square, self.layer.routed)
        messages = []
        for operand in cast[: len(self.directions)]:
            assert operand is not None
            quantized = kernels.keep(operand)
            assert quantized.scale is not None
            codes = quantized.data.view(torch.uint8).contiguous().view(-1, columns)  # dgrad's are stored transposed
            messages += [codes if self.places is None else codes[self.places], _aligned(quantized.scale)]
        self.prepared = [*messages, _aligned(count_nonzero(self.master))]

    def _whole_bands(self, amax: Tensor) -> Tensor:
        """[bands, height, K]: the master's rows, among rows that give each block the amax that it has in the whole."""
        shape = most_bands(self.bands), self.bands.height, self.shape[2]
        if self.places is None:
            return self.master.view(shape)
        bands = self.master.new_zeros(shape)
        for place, band in self.own_shared_bands:
            bands[band - self.own_bands.start] = amax[place].repeat_interleave(self.amax_width)[: shape[2]]
        bands.view(-1, shape[2]).index_copy_(0, self.places[: len(self.master)], self.master)
        return bands

    def messages(self) -> Sequence[Tensor]:
        assert self.prepared, "the step did not start with `quantize_shards`"
        return self.prepared

    def working_copy(self, backward: bool) -> Operand:
        rows = self._gathered(by_columns=False)
        columns = None if self.format.is_square else self._gathered(by_columns=True)
        return self.layer.kernels.weight_from_codes(rows, columns, backward)

    def _gathered(self, by_columns: bool) -> QuantizedTensor:
        """The whole weight's codes [E, N, K] and scales in one direction."""
        codes, scales = self.received[2 * by_columns : 2 * by_columns + 2]
        block_height, block_width = block_of(self.format, by_columns)
        down, across = most_bands(self.bands) * self.bands.height // block_height, -(-self.shape[2] // block_width)
        by_rank = scales.view(self.shards.size, -1)[:, : down * across].unflatten(1, (down, across))
        ranks, rows = self.scale_places[by_columns]
        codes = self._as_experts(codes).view(torch_dtype(self.format.element))
        return QuantizedTensor(codes, by_rank[ranks, rows], self.format, by_columns)

    def count_nonzero(self) -> Tensor:
        return self.received[-1].sum()


def _aligned(small: Tensor) -> Tensor:
    """Flat, and padded with zeros."""
    flat = small.reshape(-1)
    return F.pad(flat, (0, -len(flat) % ALIGNMENT)) if len(flat) % ALIGNMENT else flat


def narrow_weight(layer: Linear, master: Tensor, shards: Axis) -> NarrowWeight | None:
    """The way to gather this layer's weight, or None if the layer needs it in FP32."""
    format = layer.kernels.recipe.weights
    if format == FP32 or layer.precision.reads_masters(layer):
        return None
    if shards.size == 1:
        return UnshardedWeight(layer, master, shards)
    return QuantizedWeight(layer, master, shards) if format.quantized else RoundedWeight(layer, master, shards)


@torch.no_grad()
def quantize_shards(weights: Iterable[QuantizedWeight]) -> None:
    """Prepares each weight's messages for one step. All ranks of a pipeline stage call this together."""
    by_axis: dict[Axis, list[QuantizedWeight]] = defaultdict(list)
    for weight in weights:
        by_axis[weight.shards].append(weight)
    for shards, members in by_axis.items():
        own = [weight.own_amax() for weight in members]
        # A maximum over ranks may drop a NaN. An infinity makes its block's scale NaN just as well.
        amax = torch.cat([part.view(-1) for part in own]).nan_to_num_(nan=torch.inf, posinf=torch.inf)
        if len(amax):
            dist.all_reduce(amax, dist.ReduceOp.MAX, shards.group)
        for weight, part, largest in zip(members, own, amax.split([part.numel() for part in own]), strict=True):
            weight.quantize(largest.view(part.shape))
