"""Engram's tables, cut by rows over the ranks of a stage. Row numbers go to their holders, and values come back."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.model import Model
from megatrain.model.table import Lookup, Table
from megatrain.parallel.expert import exchange_counts
from megatrain.parallel.mesh import Axis
from megatrain.parallel.shards import Placement


def split_tables(model: Model, stage: Axis) -> Iterator[tuple[str, Placement]]:
    for name, table in model.named_modules():
        if isinstance(table, Table):
            rows, columns = table.weight.shape
            each = -(-rows // stage.size)
            kept = range(rows)[stage.rank * each : (stage.rank + 1) * each]
            table.weight = nn.Buffer(torch.empty(len(kept), columns))
            if stage.size > 1:
                table.exchange = partial(_exchange, stage, each)
            yield f"{name}.weight", Placement((rows, columns), (kept,), range(columns), "table")


def _exchange(stage: Axis, each: int, rows: Tensor) -> Lookup:
    holders, order = (rows // each).sort(stable=True)
    counts = torch.searchsorted(holders, torch.arange(stage.size + 1, device=rows.device)).diff()
    sent, received = exchange_counts(counts[:, None], stage)

    def outward(x: Tensor) -> Tensor:
        inbox = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(inbox, x[order], received, sent, stage.group)
        return inbox

    def back(x: Tensor) -> Tensor:
        inbox = x.new_empty(len(rows), *x.shape[1:])
        dist.all_to_all_single(inbox, x, sent, received, stage.group)
        return torch.empty_like(inbox).index_copy_(0, order, inbox)

    return outward(rows % each), back, outward
