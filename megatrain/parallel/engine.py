"""What the trainer asks of an engine, which is FSDP2 (`torch_engine.py`) or DeepSpeed (`deepspeed_engine.py`).

An engine only shards, gathers and reduces. Clipping, the optimizer and checkpoints work on the shards that it hands
out, so they are the same for both.
"""

from collections.abc import Sequence
from typing import Protocol

from megatrain.model import Model
from megatrain.model.objective import MicroBatch
from megatrain.parallel.shards import Shard
from megatrain.parallel.tables import lookup_tables, with_table_gradient


class Engine(Protocol):
    def run(self, batches: Sequence[MicroBatch]) -> None:
        """Runs forward. With gradients enabled it also runs backward, and sums the gradients over the global batch."""

    def shards(self) -> list[Shard]:
        """This rank's shard of every parameter and buffer. They are views, valid until another method is called."""

    def weights_changed(self) -> None:
        """Call this after writing to the shards. It drops the gradients, and all that came from the old weights."""


class WithTables:
    """An engine for a model with lookup tables, which keep their gradients themselves."""

    def __init__(self, engine: Engine, model: Model) -> None:
        self.engine, self.tables = engine, lookup_tables(model)

    def run(self, batches: Sequence[MicroBatch]) -> None:
        self.engine.run(batches)

    def shards(self) -> list[Shard]:
        return [
            with_table_gradient(shard, self.tables[shard.name]) if shard.name in self.tables else shard
            for shard in self.engine.shards()
        ]

    def weights_changed(self) -> None:
        for table in self.tables.values():
            table.drop_gradient()
        self.engine.weights_changed()
