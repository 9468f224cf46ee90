from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.data.loader.sample_order import Mixture, _schedule, integer_weights, permute
from megatrain.errors import UserError

ratios = st.lists(st.integers(0, 20) | st.integers(0, 400), min_size=2, max_size=9).filter(any).map(tuple)


def mixture_of(phases):
    """Sources are named by their place in each tuple of weights."""
    return Mixture({start: {s: w for s, w in enumerate(weights) if w} for start, weights in phases.items()})


@given(st.integers(1, 700), st.integers(0, 2**63))
def test_a_shuffle_holds_each_sample_once(size, seed):
    assert sorted(permute(i, size, (seed, 0)) for i in range(size)) == list(range(size))


def test_shuffles_are_unrelated_to_position_neighbours_and_each_other():
    size = 20_011
    first, second = (np.array([permute(i, size, (0, epoch)) for i in range(size)]) for epoch in (0, 1))
    for a, b in ((first, np.arange(size)), (first, second), (first[1:], first[:-1])):
        assert abs(np.corrcoef(a, b)[0, 1]) < 4 / size**0.5


@given(ratios)
def test_every_prefix_is_within_one_sample_of_the_weights(weights):
    mixture, counts = mixture_of({0: weights}), Counter()
    for index in range(2200):
        source, number = mixture.locate(index)
        assert number == counts[source]
        counts[source] += 1
        assert all(abs(counts[s] * sum(weights) - (index + 1) * w) < sum(weights) for s, w in enumerate(weights))


@given(ratios, st.integers(0, 5000))
def test_entering_anywhere_equals_running_from_the_start(weights, start):
    _, sources, numbers = _schedule(weights, 0, start + 50)
    assert _schedule(weights, start, start + 50)[1:] == (sources[start:], numbers[start:])


def test_shares_do_not_drift_over_trillions_of_samples():
    weights = [0.6180339887, 0.3141592653, 0.0001234567, 0.0676832893]
    counts = mixture_of({0: integer_weights(weights)}).counts(10**13 + 7).values()
    assert sum(counts) == 10**13 + 7
    assert all(abs(n - Fraction(str(w)) * (10**13 + 7)) < 1 for n, w in zip(counts, weights, strict=True))


def test_sources_go_on_where_they_were_when_weights_change():
    places = [mixture_of({0: (3, 1, 0), 100: (0, 1, 1), 140: (1, 0, 0)}).locate(i) for i in range(150)]
    assert Counter(source for source, _ in places[:100]) == {0: 75, 1: 25}
    assert Counter(source for source, _ in places[100:140]) == {1: 20, 2: 20}
    for source, total in enumerate((85, 45, 20)):
        assert [number for s, number in places if s == source] == list(range(total))


def test_weights_are_read_as_typed():
    assert integer_weights([0.7, 0.3, 0.0]) == integer_weights([70, 30, 0]) == (7, 3, 0)
    with pytest.raises(UserError, match="give it more, or 0"):
        integer_weights([1, 1e-9])


def test_the_order_is_that_of_format_1():
    """Runs resume across releases, so these values may never change."""
    assert [permute(i, 10, (0, 0, 10)) for i in range(10)] == [5, 0, 3, 4, 2, 1, 9, 6, 7, 8]
    assert permute(3_000_000_000, 3_662_109_375, (1234, 2, 3_662_109_375)) == 1048029486
    assert [mixture_of({0: (5, 3, 2)}).locate(10**12 + i)[0] for i in range(10)] == [0, 1, 0, 2, 0, 1, 0, 1, 0, 2]
