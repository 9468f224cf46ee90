"""How the ranks talk while they save in the background, apart from training's collectives."""

from typing import Any

import torch.distributed as dist


class SavingRanks:
    """All ranks make one together, and call each method together."""

    def __init__(self) -> None:
        several = dist.is_initialized() and dist.get_world_size() > 1
        self.rank = dist.get_rank() if several else 0
        self.group = dist.new_group(backend="gloo") if several else None

    def share(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        values = [value]
        if self.group:
            dist.broadcast_object_list(values, group=self.group, src=0)
        return values[0]

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and nothing on the others."""
        if not self.group:
            return [value]
        values = [value] * self.group.size() if self.rank == 0 else []
        dist.gather_object(value, values or None, group=self.group, dst=0)
        return values

    def wait_for_first(self) -> None:
        """Returns on no rank before rank 0 has called it."""
        if self.group:
            dist.barrier(self.group)
