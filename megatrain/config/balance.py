"""Cutting a row of costs into consecutive runs that are as even as can be, as for the stages of a pipeline.

Dynamic programming does it in two passes. The first finds how cheap the dearest run can be made. The second takes,
among the splits that stay within that cost, the one with the least sum of squared costs.
"""

import math
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, pairwise


@cache
def balanced_split(costs: tuple[float, ...], parts: int) -> tuple[int, ...]:
    """The lengths of `parts` consecutive runs that make the dearest run cheapest, and are the most even among those."""
    if parts == 1:
        return (len(costs),)
    totals = list(accumulate(costs, initial=0.0))
    return _most_even_split(totals, parts, limit=_least_peak(totals, parts))


def spans_of(lengths: Iterable[int]) -> tuple[range, ...]:
    """The positions in each of some consecutive runs, from their lengths."""
    return tuple(range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0)))


def _least_peak(totals: list[float], parts: int) -> float:
    """The least that the dearest run can cost. `totals[n]` is the cost of the first n items."""
    peaks = [0.0] + [math.inf] * (len(totals) - 1)  # at n: for the first n items, in as many runs as so far
    for _ in range(parts):
        before, peaks = peaks, [math.inf] * len(totals)
        for stop in range(1, len(totals)):
            for start in range(stop - 1, -1, -1):
                cost = totals[stop] - totals[start]
                if cost > peaks[stop]:  # a longer last run only costs more
                    break
                if before[start] < peaks[stop]:
                    peaks[stop] = max(before[start], cost)
    return peaks[-1]


def _most_even_split(totals: list[float], parts: int, limit: float) -> tuple[int, ...]:
    """The lengths of the runs with the least sum of squared costs, if none may cost more than `limit`."""
    impossible: tuple[float, tuple[int, ...]] = math.inf, ()
    best = [impossible] * len(totals)  # at n: the sum and the lengths for the first n items
    best[0] = 0.0, ()
    for _ in range(parts):
        before, best = best, [impossible] * len(totals)
        for stop in range(1, len(totals)):
            for start in range(stop - 1, -1, -1):
                cost = totals[stop] - totals[start]
                if cost > limit:
                    break
                squares, lengths = before[start]
                if squares + cost**2 < best[stop][0]:
                    best[stop] = squares + cost**2, (*lengths, stop - start)
    return best[-1][1]
