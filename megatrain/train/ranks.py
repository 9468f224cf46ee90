"""Checks of the ranks against each other: copies of weights that differ, and ranks that are always slow."""

import socket
import statistics
import time
from collections import Counter, defaultdict, deque
from typing import Any

import torch

from megatrain.train.trainer import Trainer
from megatrain.train.watchdog import Fault

SLOWER, IN_A_ROW = 1.25, 8


class RankChecks:
    """All ranks call each method together."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.world = trainer, trainer.world
        self.strikes: Counter[tuple[int, str]] = Counter()
        self.own_work = OwnWork(trainer)
        self.hosts = self.world.gather(socket.gethostname())
        # The tensors of which some part is on several ranks.
        self.copied = set().union(*self.world.gather({s.name for s in trainer.engine.shards() if not s.primary}))

    def compare_copies(self, step: int) -> None:
        """Sums each copy's bits as integers, which any one flipped bit changes."""
        if not self.copied:
            return
        sums = {
            (s.name, s.placement.rows, s.placement.columns, s.start): s.value.view(torch.int32).sum(dtype=torch.int32)
            for s in self.trainer.engine.shards()
            if s.name in self.copied and len(s.value)
        }
        mine = dict(zip(sums, torch.stack([*sums.values()]).tolist() if sums else [], strict=True))
        holders: dict[Any, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, checksums in enumerate(self.world.gather(mine)):
            for part, checksum in checksums.items():
                holders[part][checksum].append(rank)
        for (name, *_), versions in holders.items():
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
        costs = self.world.gather((self.own_work.seconds(), waited + 0.1 * elapsed / (SLOWER - 1)))
        found = []
        for kind, times in zip(("computing", "reading data"), zip(*costs, strict=True), strict=True):
            usual = statistics.median_low([*filter(None, times)] or [0])
            for rank, seconds in enumerate(times):
                self.strikes[rank, kind] = self.strikes[rank, kind] + 1 if seconds > SLOWER * usual else 0
                if self.strikes[rank, kind] == IN_A_ROW:
                    found.append((rank, f"{self._name(rank)} is always slow at {kind}, and holds up the rest"))
        return found

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self.hosts[rank]})"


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
