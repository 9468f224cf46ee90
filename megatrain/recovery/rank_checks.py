"""Compares the ranks with each other, to find faulty hardware that raises no error.

`ReplicaCheck` finds silent corruption: ranks that keep the same weights must keep the same bits. `SlowRankCheck` finds
a rank that is always slower than the rest. Unless a check fails, the ranks exchange only small tensors.
"""

import socket
import statistics
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from megatrain.config import Config
from megatrain.model import Model
from megatrain.parallel.shards import Shard
from megatrain.parallel.world import World
from megatrain.recovery.watchdog import MachineFault
from megatrain.spec.model import model_spec

SLOWER = 1.25  # times the median rank's time, above which a rank counts as slow
IN_A_ROW = 8  # logged steps at which a rank must be slow before it is named


def rank_names(world: World) -> list[str]:
    """Returns a name for each rank, such as `rank 3 (node-17)`. All ranks call this together."""
    return [f"rank {rank} ({host})" for rank, host in enumerate(world.gather(socket.gethostname()))]


class ReplicaCheck:
    """Compares the copies of each weight that several ranks keep. All ranks call each method together.

    `shards` returns this rank's shards, and `names` is from `rank_names`.
    """

    def __init__(self, world: World, shards: Callable[[], Iterable[Shard]], names: list[str]) -> None:
        self.world = world
        self.shards = shards
        self.names = names
        by_rank = world.collect({shard.name for shard in shards() if not shard.primary})
        self.replicated: list[str] = world.share(sorted(set().union(*by_rank)))
        """The names of the tensors that are kept on several ranks."""

    def compare(self, step: int) -> None:
        """Raises a MachineFault if ranks that should keep the same weights do not.

        A shard's checksum is the sum of its bits as integers, which any one flipped bit changes. If a tensor has n
        equal copies, the checksums of all its shards add up to n times those of its primary shards. So one all-reduce
        checks every tensor, in any layout.
        """
        if not self.replicated:
            return
        device = self.world.device
        row_of = {name: row for row, name in enumerate(self.replicated)}
        shards = [shard for shard in self.shards() if shard.name in row_of and len(shard.value)]
        # [tensor, (other shards, primary shards), (sum of checksums, sum of lengths)]
        totals = torch.zeros(len(row_of), 2, 2, dtype=torch.int64, device=device)
        if shards:
            checksums = torch.stack([_checksum(shard) for shard in shards])
            lengths = torch.tensor([len(shard.value) for shard in shards], device=device)
            places = torch.tensor([2 * row_of[shard.name] + int(shard.primary) for shard in shards], device=device)
            totals.view(-1, 2).index_add_(0, places, torch.stack([checksums, lengths], 1))
        for name, (others, primaries) in zip(self.replicated, self.world.sum(totals).tolist(), strict=True):
            other_sum, other_length = others
            primary_sum, primary_length = primaries
            if other_sum * primary_length != primary_sum * other_length:
                self._blame_odd_copy(name, [shard for shard in shards if shard.name == name], step)

    def _blame_odd_copy(self, name: str, shards: list[Shard], step: int) -> None:
        """Exchanges each shard's checksum, and names a rank whose copy is in the minority."""
        own = {(shard.placement.rows, shard.placement.columns, shard.start): int(_checksum(shard)) for shard in shards}
        ranks_by_part_and_checksum: dict[Any, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, checksums in enumerate(self.world.gather(own)):
            for part, checksum in checksums.items():
                ranks_by_part_and_checksum[part][checksum].append(rank)
        for ranks_by_checksum in ranks_by_part_and_checksum.values():
            if len(ranks_by_checksum) > 1:
                minority, *_, majority = sorted(ranks_by_checksum.values(), key=len)
                more = f" and {len(majority) - 1} more" if len(majority) > 1 else ""
                raise MachineFault(
                    f"silent corruption by step {step}: {name} on {self.names[minority[0]]} differs from its copy on "
                    f"{self.names[majority[0]]}{more}. Nothing of it is saved. Restart to resume from the last "
                    "checkpoint; if it recurs, take that device out"
                )


def _checksum(shard: Shard) -> Tensor:
    return shard.value.view(torch.int32).sum(dtype=torch.int32)


class SlowRankCheck:
    """Names ranks that are always slow at computing or at reading data. `names` is from `rank_names`.

    Collectives make every rank's step equally long, so only work that involves no other rank can tell.
    """

    def __init__(self, config: Config, model: Model, world: World, names: list[str]) -> None:
        self.world = world
        self.names = names
        self.timer = LocalWorkTimer(config, model, world)
        self.times_slow: Counter[tuple[int, str]] = Counter()  # in a row, by (rank, activity)

    def newly_slow(self, waited: float, elapsed: float) -> list[tuple[int, str]]:
        """Returns each rank that has now been slow IN_A_ROW times, with a message. All ranks call this together.

        Of the `elapsed` seconds since the last call, this rank has `waited` some for data.
        """
        if self.world.size == 1:
            return []
        # Waits are usually near zero, so they get an offset: waiting a tenth of the time more then counts as SLOWER.
        own = [self.timer.mean_seconds(), waited + 0.1 * elapsed / (SLOWER - 1)]
        by_activity = self.world.stack(torch.tensor(own, dtype=torch.float64, device=self.world.device)).T.tolist()
        slow = []
        for activity, by_rank in zip(("computing", "reading data"), by_activity, strict=True):
            timed = [seconds for seconds in by_rank if seconds]  # a pipeline stage may have no block to time
            usual = statistics.median_low(timed or [0])
            slow += [(rank, activity) for rank, seconds in enumerate(by_rank) if seconds > SLOWER * usual]
        self.times_slow = Counter({culprit: self.times_slow[culprit] + 1 for culprit in slow})
        return [
            (rank, f"{self.names[rank]} is always slow at {activity}, and holds up the rest")
            for (rank, activity), count in self.times_slow.items()
            if count == IN_A_ROW
        ]


class LocalWorkTimer:
    """Times work that is the same on every rank and needs no communication.

    That is attention's forward pass, if all blocks have the same kind and it has no collectives and is not compiled.
    Otherwise a square GEMM is run and timed for the purpose.
    """

    def __init__(self, config: Config, model: Model, world: World) -> None:
        self.device = world.device
        alike = len({type(block.attention) for block in model_spec(config.model).blocks}) == 1
        waits_for_others = config.parallel.token_shares > 1
        self.times_attention = world.size > 1 and alike and not waits_for_others and not config.train.compile
        self.spans: deque[tuple[Any, Any]] = deque(maxlen=512)  # (start, end), as CUDA events or as seconds
        if self.times_attention:
            for _, block in model.blocks():
                block.self_attn.register_forward_pre_hook(self._start)
                block.self_attn.register_forward_hook(self._stop)

    def mean_seconds(self) -> float:
        """Returns the mean time of the work since the last call, or 0 if this rank has no block."""
        if not self.times_attention:
            self._time_gemms()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            seconds = [start.elapsed_time(end) / 1e3 for start, end in self.spans]
        else:
            seconds = [end - start for start, end in self.spans]
        self.spans.clear()
        return statistics.fmean(seconds or [0])

    def _time_gemms(self) -> None:
        size, dtype = (4096, torch.bfloat16) if self.device.type == "cuda" else (128, torch.float32)
        square = torch.ones(size, size, dtype=dtype, device=self.device)
        for _ in range(8):
            self._start()
            square @ square
            self._stop()

    def _now(self) -> Any:
        if self.device.type == "cuda":
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()

    def _start(self, *_: Any) -> None:
        self.started = self._now()

    def _stop(self, *_: Any) -> None:
        self.spans.append((self.started, self._now()))
