"""Adds rows into a table at given indices, in the same order on every run, as an embedding's gradient needs."""

from torch import Tensor


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    """total[index] += rows in FP32, in a fixed order. Each of torch's two ways has that on one kind of device only."""
    if total.is_cpu:
        total.index_add_(0, index, rows.float())
    else:
        total.index_put_((index,), rows.float(), accumulate=True)
