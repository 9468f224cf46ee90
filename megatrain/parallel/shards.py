"""A rank's part of each tensor, and where that part lies in the whole.

A tensor is divided twice. Tensor or expert parallelism leaves a rank the smaller matrix that it computes with, which a
`Placement` describes. Data parallelism then shards that matrix: between steps a rank keeps and updates only a `Shard`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from torch import Tensor

from megatrain.model.pieces import Piece
from megatrain.parallel.mesh import Axis
from megatrain.spec.parameters import Cut, ParameterSpec


@dataclass(frozen=True)
class Placement:
    """The matrix that a rank computes with: these row ranges of the whole tensor, stacked, at these columns."""

    shape: tuple[int, ...]
    """Of the whole tensor."""
    rows: tuple[range, ...]
    columns: range
    cut_by: Literal["tp", "ep", "table"] | None = None
    """The ranks that hold its other parts: the tensor-parallel ones, the expert-parallel ones, or the whole stage."""

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Self:
        return cls(shape, (range(shape[0]),), range(math.prod(shape[1:])))

    @classmethod
    def of(cls, parameter: ParameterSpec, tp: Axis, ep: Axis, stage: Axis) -> Self:
        """What the parameter's cut leaves the rank that has these places on the three axes."""
        shape, rows, columns = parameter.shape, range(parameter.rows), range(parameter.columns)
        if parameter.cut is Cut.COLUMN_PARALLEL and tp.size > 1:
            return cls(shape, tuple(_share(matrix, tp) for _, matrix in parameter.logical_matrices()), columns, "tp")
        if parameter.cut is Cut.ROW_PARALLEL and tp.size > 1:
            return cls(shape, (rows,), _share(columns, tp), "tp")
        if parameter.cut is Cut.EXPERT_PARALLEL:
            return cls(shape, (_share(rows, ep),), columns, "ep")
        if parameter.cut is Cut.LOOKUP_TABLE:
            each = table_rows_per_rank(parameter, stage)
            return cls(shape, (rows[stage.rank * each : (stage.rank + 1) * each],), columns, "table")
        return cls.whole(shape)

    @property
    def local_shape(self) -> tuple[int, ...]:
        """Of the rank's own matrix or vector."""
        return (sum(map(len, self.rows)), len(self.columns))[: len(self.shape)]


def _share(whole: range, axis: Axis) -> range:
    return whole[len(whole) * axis.rank // axis.size : len(whole) * (axis.rank + 1) // axis.size]


def table_rows_per_rank(table: ParameterSpec, stage: Axis) -> int:
    """Every rank has this many rows of a lookup table, until they run out. So one division finds a row's holder."""
    return math.ceil(table.rows / stage.size)


@dataclass(frozen=True)
class Shard:
    """The part of a placement that a rank keeps and updates: a run of its values, read row by row from `start`.

    FSDP cuts between rows, and so between experts wherever their number divides among the ranks. DeepSpeed cuts a flat
    buffer, so its shards may start and end in the middle of a row.
    """

    name: str
    placement: Placement
    start: int
    value: Tensor
    """The FP32 master weights, flat."""
    grad: Tensor | None
    trainable: bool
    primary: bool
    """Of the ranks that keep the same run, one is primary: it alone counts in the gradient norm, and saves."""
    rows: Tensor | None = None
    """If set, `grad` is for these rows alone, as `LookupTable.gradient` gives them."""

    def split_at(self, row: int) -> tuple[Self, Self]:
        """Its parts above this row of the whole tensor, and from that row on, as views. Either may be empty."""
        rows_above = sum(len(range(rows.start, min(rows.stop, row))) for rows in self.placement.rows)
        count = min(max(rows_above * len(self.placement.columns) - self.start, 0), len(self.value))
        above, below = (None, None) if self.grad is None else (self.grad[:count], self.grad[count:])
        return (
            replace(self, value=self.value[:count], grad=above),
            replace(self, start=self.start + count, value=self.value[count:], grad=below),
        )

    def pieces(self, flat: Tensor | None = None, prefix: str = "") -> Iterator[Piece]:
        """The shard as rectangles of the whole tensor: views of `value`, or of another tensor laid out like it.

        Within each row range there are at most three: the end of a row, some whole rows, and the start of a row.
        """
        flat = self.value if flat is None else flat
        placement, width = self.placement, len(self.placement.columns)
        range_start = 0  # like `at` and `end`, an offset in the rank's matrix
        for rows in placement.rows:
            range_end = range_start + len(rows) * width
            at, end = max(self.start, range_start), min(self.start + len(flat), range_end)
            while at < end:
                row, column = divmod(at - range_start, width)
                whole_rows = 0 if column else (end - at) // width
                count = whole_rows * width or min(width - column, end - at)
                data = flat[at - self.start : at - self.start + count].view(whole_rows or 1, -1)
                yield Piece(prefix + self.name, placement.shape, rows[row], placement.columns[column], data)
                at += count
            range_start = range_end
