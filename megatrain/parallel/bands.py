"""Where FSDP's shards of a weight lie among the blocks that share a scale.

FSDP gives each rank the same number of rows, which keeps memory and traffic even over any number of ranks. A *band* is
a run of one expert's rows that is as tall as a block, or shorter at the expert's end. Where the rows do not divide into
whole bands, as 2,112 rows over 128 ranks do not, several ranks share a band.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import TypeVar

from torch import Tensor

Row = TypeVar("Row", int, Tensor)


@dataclass(frozen=True)
class Bands:
    """The bands of a weight [experts * rows, columns], which are numbered through all experts."""

    experts: int
    rows: int
    """Of one expert."""
    height: int
    shards: int

    @property
    def shard_rows(self) -> int:
        """The rows of each rank, until they run out."""
        return -(-self.experts * self.rows // self.shards)

    @property
    def per_expert(self) -> int:
        return -(-self.rows // self.height)

    def padded(self, row: Row) -> Row:
        """The number that a row would have if each expert were padded to whole bands."""
        return row // self.rows * (self.per_expert * self.height) + row % self.rows

    def rows_of_rank(self, rank: int) -> range:
        return range(self.experts * self.rows)[rank * self.shard_rows : (rank + 1) * self.shard_rows]

    def rows_of_band(self, band: int) -> range:
        expert, within = divmod(band, self.per_expert)
        return range(expert * self.rows, (expert + 1) * self.rows)[within * self.height : (within + 1) * self.height]

    def of_rank(self, rank: int) -> range:
        """The bands in which a rank has rows."""
        rows = self.rows_of_rank(rank)
        if not rows:
            return range(0)
        return range(self.padded(rows[0]) // self.height, self.padded(rows[-1]) // self.height + 1)


@cache
def most_bands(bands: Bands) -> int:
    """The most bands in which any one rank has rows."""
    return max(len(bands.of_rank(rank)) for rank in range(bands.shards))


@cache
def shared_bands(bands: Bands) -> tuple[int, ...]:
    """The bands in which several ranks have rows, in order."""
    neighbours = pairwise(bands.of_rank(rank) for rank in range(bands.shards))
    return tuple(dict.fromkeys(after[0] for before, after in neighbours if after and after[0] == before[-1]))
