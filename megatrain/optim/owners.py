"""Gives each of Muon's matrices one owner, which orthogonalises it, and works out what must travel to and from there.

Sharding cuts matrices anywhere, and orthogonalising the parts by themselves would make the result depend on the layout.
So a matrix that no rank holds whole is sent to its owner, and the result is sent back to all who hold a part of it. A
matrix that some rank does hold whole, such as an expert's, is owned there.

Every rank of a pipeline stage works out the same assignment from the same list of who holds what. No torch is involved.
"""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megatrain.spec.muon import newton_schulz_flops


class Holding(NamedTuple):
    """A rectangle of a whole tensor that lies row by row in a rank's flat shard of it, from `offset` on."""

    name: str
    rows: range
    columns: range
    offset: int


class Fragment(NamedTuple):
    """The part of one matrix that lies in one holding."""

    rank: int
    name: str
    flat: slice
    """Its place in that rank's shard."""
    rows: slice
    columns: slice
    """Its place in the matrix."""

    @property
    def size(self) -> int:
        return self.flat.stop - self.flat.start


@dataclass
class OwnedMatrix:
    """A matrix that is orthogonalised as one."""

    shape: tuple[int, int]
    fragments: list[Fragment] = field(default_factory=list)
    """On all ranks, with every copy. Each gets its part of the result."""
    owner: int = -1

    @property
    def cost(self) -> int:
        return newton_schulz_flops(*self.shape, steps=1)

    def sources(self) -> list[Fragment]:
        """The fragments that the owner puts the matrix together from: one copy of each, its own where it has one."""
        copies = defaultdict(list)
        for fragment in self.fragments:
            copies[fragment.rows.start, fragment.columns.start].append(fragment)
        return [min(same, key=lambda fragment: abs(fragment.rank - self.owner)) for same in copies.values()]


def assign_owners(
    matrices: Mapping[str, tuple[Sequence[range], int]], holdings: Sequence[Sequence[Holding]]
) -> list[OwnedMatrix]:
    """Returns every matrix with its owner, so that the ranks' FLOPs are as even as the greedy rule makes them.

    `matrices` has, by the name of a tensor, the rows of each of its matrices in order, and its number of columns.
    `holdings` has a list for each rank.
    """
    found = list(_find_fragments(matrices, holdings))
    loads = [0] * len(holdings)
    split = []
    for matrix in sorted(found, key=lambda matrix: -matrix.cost):
        whole_size = matrix.shape[0] * matrix.shape[1]
        if holders := [fragment.rank for fragment in matrix.fragments if fragment.size == whole_size]:
            matrix.owner = min(holders, key=loads.__getitem__)
            loads[matrix.owner] += matrix.cost
        else:
            split.append(matrix)
    # The split ones can go anywhere. Dearest first, each goes to the rank with the least work so far.
    by_load = [(load, rank) for rank, load in enumerate(loads)]
    heapq.heapify(by_load)
    for matrix in split:
        load, matrix.owner = by_load[0]
        heapq.heapreplace(by_load, (load + matrix.cost, matrix.owner))
    return found


def _find_fragments(
    matrices: Mapping[str, tuple[Sequence[range], int]], holdings: Sequence[Sequence[Holding]]
) -> Iterator[OwnedMatrix]:
    by_tensor = {name: [OwnedMatrix((len(rows), width)) for rows in spans] for name, (spans, width) in matrices.items()}
    for rank, held in enumerate(holdings):
        for name, rows, columns, offset in held:
            spans = matrices[name][0]
            for index in range(bisect_right(spans, rows.start, key=lambda span: span.stop), len(spans)):
                top, bottom = max(rows.start, spans[index].start), min(rows.stop, spans[index].stop)
                if top >= bottom:
                    break
                start = offset + (top - rows.start) * len(columns)
                flat = slice(start, start + (bottom - top) * len(columns))
                within = slice(top - spans[index].start, bottom - spans[index].start)
                fragment = Fragment(rank, name, flat, within, slice(columns.start, columns.stop))
                by_tensor[name][index].fragments.append(fragment)
    for tensor in by_tensor.values():
        yield from tensor
