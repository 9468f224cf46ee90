import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain.model.initialisation import fill
from megatrain.model.pieces import Piece
from megatrain.spec.parameters import Normal


def drawn(rows, columns, name="w", seed=0, shape=None, row=0, column=0):
    piece = Piece(name, shape or (rows, columns), row, column, torch.full((rows, columns), torch.nan))
    fill(piece, Normal(1.0), seed)
    assert piece.data.isfinite().all()
    return piece.data


@given(st.integers(0, 39), st.integers(1, 40), st.integers(0, 29), st.integers(1, 30))
def test_any_rectangle_equals_that_part_of_the_whole(row, rows, column, columns):
    want = drawn(40, 30)[row : row + rows, column : column + columns]
    assert torch.equal(drawn(*want.shape, shape=(40, 30), row=row, column=column), want)


def test_weights_are_independent_normals():
    x = drawn(1000, 512)
    assert [x.mean(), x.std(), (x**4).mean()] == pytest.approx([0, 1, 3], abs=0.03)
    for other in (x.roll(1, 0), x.roll(1, 1), drawn(1000, 512, name="v"), drawn(1000, 512, seed=1)):
        assert abs((x * other).mean()) < 0.01
    assert torch.linalg.svdvals(x)[0] < 1.02 * (1000**0.5 + 512**0.5)


def test_indices_past_32_bits_do_not_repeat():
    shape = (2**20, 2**13)
    assert not torch.equal(drawn(1, 64, shape=shape), drawn(1, 64, shape=shape, row=2**19))
