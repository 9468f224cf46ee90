"""Lookup tables, whose rows are shared out among all ranks of a pipeline stage.

A lookup is two all-to-alls: row numbers go to the ranks that hold them, and values come back. Backward sends the
gradients to the holders, so a table needs none of the engine's gathering and reducing.
"""

from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.model import Model
from megatrain.model.lookup_table import Lookup, LookupTable
from megatrain.parallel.mesh import Axis
from megatrain.parallel.shards import Shard, table_rows_per_rank


def lookup_tables(model: Model) -> dict[str, LookupTable]:
    """The model's tables, by the names of their weights."""
    return {f"{name}.weight": table for name, table in model.named_modules() if isinstance(table, LookupTable)}


def insert_table_exchange(model: Model, stage: Axis) -> None:
    """Has each table fetch its rows from the ranks of the stage."""
    for name, table in lookup_tables(model).items():
        table.exchange = partial(_exchange, stage, table_rows_per_rank(model.spec.parameters[name], stage))


def with_table_gradient(shard: Shard, table: LookupTable) -> Shard:
    """Completes the shard of a table, which an engine sees only as a buffer without a gradient."""
    rows, grad = table.gradient() or (None, None)
    flat = None if grad is None else grad.view(-1)
    return replace(shard, grad=flat, rows=rows, trainable=table.trainable, primary=True)


def _exchange(stage: Axis, rows_per_rank: int, rows: Tensor) -> Lookup:
    holders, order = (rows // rows_per_rank).sort(stable=True)
    counts = torch.searchsorted(holders, torch.arange(stage.size + 1, device=rows.device)).diff()
    incoming = torch.empty_like(counts)
    dist.all_to_all_single(incoming, counts, group=stage.group)
    sent, received = torch.stack([counts, incoming]).tolist()

    def to_holders(x: Tensor) -> Tensor:
        inbox = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(inbox, x[order], received, sent, stage.group)
        return inbox

    def to_askers(x: Tensor) -> Tensor:
        inbox = x.new_empty(len(rows), *x.shape[1:])
        dist.all_to_all_single(inbox, x, sent, received, stage.group)
        return torch.empty_like(inbox).index_copy_(0, order, inbox)

    return Lookup(to_holders(rows % rows_per_rank), deliver=to_askers, collect=to_holders)
