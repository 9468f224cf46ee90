"""The linear layers of generation on a CPU, whose GEMMs multiply a few FP32 rows by weights that never change.

It is the arithmetic of `fused.py` with nothing to quantise or to keep for backward, in far fewer calls. What differs is
the GEMM, which for so few rows takes as long as reading the weight:

- A large weight is packed (`kernels/packed_matrix.py`). Several rows then cost little more than one, which is what
  makes speculation pay. torch's default GEMM instead rearranges the weight at each call.
- Compiled code multiplies by a small weight element by element, which Inductor fuses with the operations around it. So
  each token reads its experts where they lie, and the host need not sort the tokens.
"""

from collections.abc import Iterable
from functools import cache
from itertools import count
from typing import ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from megatrain.kernels.activations import gate_factor, up_factor
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.groups import HostGroups, sort_on_host
from megatrain.kernels.operands import Operand
from megatrain.kernels.packed_matrix import pack_matrix
from megatrain.kernels.torch_private import computed_once, is_known
from megatrain.precision.fused import FusedLayers
from megatrain.precision.interfaces import DecodingWeight, LinearLayer, NormLayer
from megatrain.precision.transfer import Handover

FEWEST_BLOCKED_VALUES = 1 << 17
"""In one expert's matrix. Below this, a packed matrix's cost for each call outweighs its quicker GEMM."""
MOST_FUSED_ROWS = 4


class PlainWeight:
    """The FP32 weights [E, N, K] of one linear layer, as they are."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.matrices = values, values.mT.unbind()

    def times(self, x: Tensor, expert: int = 0) -> Tensor:
        """x @ W.T, for one expert."""
        return torch.mm(x, self.matrices[expert])

    def traced_times(self, x: Tensor, experts: Tensor | None) -> Tensor:
        """The same for compiled code, where `experts` has each row's, if the layer has any."""
        if experts is None and not is_known(x.shape[0] <= MOST_FUSED_ROWS):
            return x @ self.values[0].T
        return (computed_once(x)[:, None] * (self.values if experts is None else self.values[experts])).sum(2)


class BlockedWeight:
    """The same as packed matrices, which Inductor cannot take as an input. It calls an operation that has a number."""

    by_number: ClassVar[WeakValueDictionary[int, "BlockedWeight"]] = WeakValueDictionary()
    _numbers = count()

    def __init__(self, parts: Iterable[Tensor]) -> None:
        """Packs the weights, which come a few experts [·, N, K] at a time."""
        self.matrices = [pack_matrix(values) for part in parts for values in part]
        self.number = next(self._numbers)
        self.by_number[self.number] = self

    @staticmethod
    def suits(rows: int, columns: int) -> bool:
        """Whether experts of this size are better held so, on this CPU."""
        is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        return rows * columns >= FEWEST_BLOCKED_VALUES and is_x86 and torch.backends.mkldnn.is_available()

    def to_dense(self) -> Tensor:
        """A copy of the weights, [E, N, K]."""
        return torch.stack([matrix.to_dense() for matrix in self.matrices])

    def times(self, x: Tensor, expert: int = 0) -> Tensor:
        return self.matrices[expert].times(x)

    def traced_times(self, x: Tensor, experts: Tensor | None) -> Tensor:
        return torch.ops.megatrain.blocked_gemm(x, experts, self.number)


def _grouped_times(x: Tensor, weight: DecodingWeight, groups: HostGroups) -> Tensor:
    """Multiplies rows that are sorted by expert."""
    return torch.cat(list(map(weight.times, x.split_with_sizes(groups.counts), groups.experts)))


def _unsorted(y: Tensor, groups: HostGroups) -> Tensor:
    return y if groups.slot_of_row is None else torch.empty_like(y).index_copy_(0, groups.slot_of_row, y)


def _blocked_gemm(x: Tensor, experts: Tensor | None, number: int) -> Tensor:
    weight = BlockedWeight.by_number[number]
    if experts is None:
        return weight.times(x)
    groups = sort_on_host(experts[:, None])
    assert groups is not None
    rows = x if groups.slot_of_row is None else x.index_select(0, groups.slot_of_row)
    return _unsorted(_grouped_times(rows, weight, groups), groups)


def _empty_result(x: Tensor, _experts: Tensor | None, number: int) -> Tensor:
    return x.new_empty(x.shape[0], BlockedWeight.by_number[number].matrices[0].rows)


# `torch.library.custom_op` would add as much time to each call as a small GEMM takes.
_library = torch.library.Library("megatrain", "FRAGMENT")
_library.define("blocked_gemm(Tensor x, Tensor? experts, int number) -> Tensor")
_library.impl("blocked_gemm", _blocked_gemm, "CPU")
_library.impl("blocked_gemm", _empty_result, "Meta")


class DecodingLayers(FusedLayers):
    """Runs layers by their `for_decoding`, which only experts that are packed as FP4 may lack."""

    def __init__(self, kernels: TorchKernels) -> None:
        self.kernels = kernels

    def norm(self, kernels: TorchKernels, x: Tensor, norm: NormLayer) -> Tensor:
        """x / √(mean x² + ε) is √d · x / hypot(‖x‖, √(d·ε)), which takes fewer operations than the definition."""
        if is_dynamo_compiling():
            return super().norm(kernels, x, norm)
        zero, floor, root = _norm_terms(x.shape[1], norm.eps)
        return zero.addcdiv(x, torch.linalg.vector_norm(x, 2, 1, True).hypot_(floor), value=root).mul_(norm.weight)

    def linear(self, x: Tensor, layer: LinearLayer, norm: NormLayer | None) -> Tensor:
        if norm is not None:
            x = self.norm(self.kernels, x, norm)
        weight = layer.for_decoding
        assert weight is not None
        return weight.traced_times(x, None) if is_dynamo_compiling() else weight.times(x)

    def quantize_once(self, x: Tensor, layer: LinearLayer) -> None:
        return None

    def mlp(
        self, x: Tensor, gate_up: LinearLayer, down: LinearLayer, norm: NormLayer | None, tiles: Operand | None = None
    ) -> Tensor:
        return self.linear(_activated(self.linear(x, gate_up, norm), gate_up), down, None)

    def experts(
        self,
        x: Tensor | Handover,
        expert_ids: Tensor,
        routing_weights: Tensor,
        gate_up: LinearLayer,
        down: LinearLayer,
        assignments: int,
        tiles: Operand | None = None,
    ) -> Tensor:
        first, second = gate_up.for_decoding, down.for_decoding
        if first is None or second is None:
            return super().experts(x, expert_ids, routing_weights, gate_up, down, assignments, tiles)
        assert isinstance(x, Tensor)
        tokens, top_k = expert_ids.shape
        if is_dynamo_compiling():
            h = first.traced_times(x.repeat_interleave(top_k, 0), expert_ids.flatten())
            y = second.traced_times(_activated(h, gate_up), expert_ids.flatten())
            return (routing_weights[..., None] * y.view(tokens, top_k, -1)).sum(1)
        groups = sort_on_host(expert_ids)
        assert groups is not None
        if groups.slot_of_row is None:  # one token
            h = torch.cat([first.times(x, expert) for expert in groups.experts])
            return torch.mm(routing_weights, _grouped_times(_activated(h, gate_up), second, groups))
        h = _grouped_times(x.index_select(0, groups.slot_of_row.floor_divide(top_k)), first, groups)
        y = _unsorted(_grouped_times(_activated(h, gate_up), second, groups), groups)
        return torch.bmm(routing_weights.unsqueeze(1), y.view(tokens, top_k, -1)).squeeze(1)


def _activated(h: Tensor, gate_up: LinearLayer) -> Tensor:
    gate, up = h.chunk(2, 1)
    return gate_factor(gate, gate_up.activation).mul_(up_factor(up, gate_up.activation))


@cache
def _norm_terms(width: int, eps: float) -> tuple[Tensor, Tensor, float]:
    return torch.tensor(0.0), torch.tensor((width * eps) ** 0.5), width**0.5
