"""Reorders the rows of a model's weights, so that its rotary embedding pairs adjacent channels.

With `rope_interleave: false`, channel i of the n rotary ones turns with channel i + n/2. vLLM always turns 2i with
2i + 1. Moving the rows that make queries and keys in the same way leaves every attention score as it was.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from megatrain.spec.parameters import ParameterSpec, RotaryRows

ReadRows = Callable[[str, range], Tensor]
"""Gives these rows of our tensor of this name, in FP32."""


def interleaved_order(rows: int, rotary: RotaryRows) -> Tensor:
    """For each row of the interleaved weight, the row that it was: [rows]."""
    groups = torch.arange(rows).view(-1, rotary.of_every)
    unrotated, halves = groups[:, : -rotary.last], groups[:, -rotary.last :].unflatten(1, (2, -1))
    pairs = halves.transpose(1, 2).flatten(1)
    return torch.cat([unrotated, pairs], 1).flatten()


def read_interleaved(read: ReadRows, parameters: Mapping[str, ParameterSpec]) -> ReadRows:
    """From a reader of a model with `rope_interleave: false`, makes one of the equal model with `true`."""

    def read_reordered(name: str, rows: range) -> Tensor:
        parameter = parameters[name]
        if parameter.rotary is None:
            return read(name, rows)
        wanted = interleaved_order(parameter.rows, parameter.rotary)[rows.start : rows.stop]
        first, last = int(wanted.min()), int(wanted.max())
        return read(name, range(first, last + 1))[wanted - first]

    return read_reordered
