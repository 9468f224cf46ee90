"""The embedding's kernels on what the random case seldom has: long runs of one id, and ids outside the table."""

import pytest
import torch

from tests.precision.layers import new_precision


def test_long_runs_are_added_whole_and_other_rows_are_left_alone():
    ids = torch.tensor([3] * 8 + [0] * 17 + [4, 2, 4])[torch.randperm(28)]
    table = torch.ones(5, 520)
    new_precision("bf16", "triton").kernels.add_rows(table, ids, torch.ones(28, 520).bfloat16())
    assert torch.equal(table, torch.tensor([18.0, 1, 2, 9, 3])[:, None].expand(5, 520))


def test_an_id_outside_the_table_reads_nan_and_writes_nothing():
    kernels, memory, ids = new_precision("fp32", "triton").kernels, torch.zeros(4, 3), torch.tensor([-1, 1, 2])
    assert kernels.look_up(memory[1:3], ids).isnan().all(1).tolist() == [True, False, True]
    kernels.add_rows(memory[1:3], ids, torch.ones(3, 3))
    assert memory[:, 0].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("count", [5, 40], ids=["a program for each row", "a program for each id"])
def test_rows_are_added_where_their_ids_say_and_nowhere_for_a_negative_one(count):
    ids, rows, table = torch.tensor([6, -1, 1, 4, 1] * (count // 5)), torch.randn(count, 3), torch.ones(8, 3)
    new_precision("fp32", "triton").kernels.add_rows(table, ids, rows)
    torch.testing.assert_close(table, 1 + (ids == torch.arange(8)[:, None]).float() @ rows)
