"""Checks of the ranks against each other: copies of weights that differ, and ranks that are always slow."""

import socket
import statistics
import time
from collections import Counter, defaultdict, deque
from typing import Any

import torch
from torch import Tensor

from megatrain.parallel.shards import Shard
from megatrain.train.trainer import Trainer
from megatrain.train.watchdog import Fault

SLOWER, IN_A_ROW = 1.25, 8


class RankChecks:
    """All ranks call each method together. Unless a check fails, they exchange only small tensors."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.world = trainer, trainer.world
        self.strikes: Counter[tuple[int, str]] = Counter()
        self.own_work = OwnWork(trainer)
        self.hosts = self.world.gather(socket.gethostname())
        copied = self.world.collect({shard.name for shard in trainer.engine.shards() if not shard.primary})
        self.copied: list[str] = self.world.share(sorted(set().union(*copied)))
        """The names of the tensors that are kept on several ranks."""

    def compare_copies(self, step: int) -> None:
        """Raises a Fault if ranks that should keep the same weights do not.

        A shard's checksum is the sum of its bits as integers, which any one flipped bit changes. If a tensor has n
        equal copies, the checksums of all its shards add up to n times those of its primary shards.
        """
        if not self.copied:
            return
        rows, device = {name: row for row, name in enumerate(self.copied)}, self.world.device
        shards = [shard for shard in self.trainer.engine.shards() if shard.name in rows and len(shard.value)]
        totals = torch.zeros(len(rows), 2, 2, dtype=torch.int64, device=device)  # [tensor, is primary, (sum, length)]
        if shards:
            lengths = torch.tensor([len(shard.value) for shard in shards], device=device)
            own = torch.stack([torch.stack([_checksum(shard) for shard in shards]), lengths], 1)
            places = torch.tensor([2 * rows[shard.name] + shard.primary for shard in shards], device=device)
            totals.view(-1, 2).index_add_(0, places, own)
        for name, (others, primaries) in zip(self.copied, self.world.sum(totals).tolist(), strict=True):
            (other_sum, other_length), (primary_sum, primary_length) = others, primaries
            if other_sum * primary_length != primary_sum * other_length:
                self._find_odd_copy(name, [shard for shard in shards if shard.name == name], step)

    def _find_odd_copy(self, name: str, shards: list[Shard], step: int) -> None:
        own = {(s.placement.rows, s.placement.columns, s.start): int(_checksum(s)) for s in shards}
        holders: dict[Any, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, checksums in enumerate(self.world.gather(own)):
            for part, checksum in checksums.items():
                holders[part][checksum].append(rank)
        for versions in holders.values():
            if len(versions) > 1:
                odd, *_, most = sorted(versions.values(), key=len)
                raise Fault(
                    f"silent corruption by step {step}: {name} on {self._name(odd[0])} differs from its copy on "
                    f"{self._name(most[0])}{f' and {len(most) - 1} more' if len(most) > 1 else ''}. Nothing of it is "
                    "saved. Restart to resume from the last checkpoint; if it recurs, take that device out"
                )

    def slow_ranks(self, waited: float, elapsed: float) -> list[tuple[int, str]]:
        """The ranks that have now been slow IN_A_ROW times, given the time that this one waited for data.

        Collectives make every rank's step equally long, so only work that involves no other rank can tell.
        """
        if self.world.size == 1:
            return []
        # A wait of a tenth of the time then counts as SLOWER.
        own = [self.own_work.seconds(), waited + 0.1 * elapsed / (SLOWER - 1)]
        costs = self.world.stack(torch.tensor(own, dtype=torch.float64, device=self.world.device)).T.tolist()
        slow = []
        for kind, times in zip(("computing", "reading data"), costs, strict=True):
            usual = statistics.median_low([*filter(None, times)] or [0])
            slow += [(rank, kind) for rank, seconds in enumerate(times) if seconds > SLOWER * usual]
        self.strikes = Counter({culprit: self.strikes[culprit] + 1 for culprit in slow})
        return [
            (rank, f"{self._name(rank)} is always slow at {kind}, and holds up the rest")
            for (rank, kind), strikes in self.strikes.items()
            if strikes == IN_A_ROW
        ]

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self.hosts[rank]})"


def _checksum(shard: Shard) -> Tensor:
    return shard.value.view(torch.int32).sum(dtype=torch.int32)


class OwnWork:
    """Times work that is the same on all ranks: attention, or if that is mixed, split or compiled, a product."""

    def __init__(self, trainer: Trainer) -> None:
        config, self.device = trainer.config, trainer.world.device
        alike = len({config.model.attention_of(block) for block in range(config.model.n_blocks)}) == 1
        self.times_attention = trainer.world.size > 1 and alike and config.parallel.tp == 1 and not config.train.compile
        self.spans: deque[tuple[Any, Any]] = deque(maxlen=512)
        for _, block in trainer.model.blocks() if self.times_attention else ():
            block.self_attn.register_forward_pre_hook(self._start)
            block.self_attn.register_forward_hook(self._stop)

    def seconds(self) -> float:
        """The mean since the last call, or 0 if this rank has no block."""
        if not self.times_attention:
            size, dtype = (4096, torch.bfloat16) if self.device.type == "cuda" else (128, torch.float32)
            square = torch.ones(size, size, dtype=dtype, device=self.device)
            for _ in range(8):
                self._start()
                square @ square
                self._stop()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        spans = [b - a if isinstance(a, float) else a.elapsed_time(b) / 1e3 for a, b in self.spans]
        self.spans.clear()
        return statistics.fmean(spans or [0])

    def _now(self) -> Any:
        if self.device.type == "cuda":
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()

    def _start(self, *_: Any) -> None:
        self.started = self._now()

    def _stop(self, *_: Any) -> None:
        self.spans.append((self.started, self._now()))
