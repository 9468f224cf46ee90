"""The search for the layouts that fit, fastest first. `config/layout.py` says which layouts are valid.

It is a best-first search. Each way to cut the ranks into tp, cp, pp and ep enters a heap with a lower bound on its
step's time. At the top of the heap, it gives way to a job for each schedule and micro-batch size, with its estimate.
A job that comes to the top is the fastest left, so only then is its memory worked out. If it does not fit, it gives way
to the next leaner jobs, which go without overlap, recompute more or shard more.
"""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count, islice, product
from typing import Any, NamedTuple, get_args

from megatrain.config import Config
from megatrain.config.layout import MULTIPROCESSORS_FOR_NCCL, context_problem, layout_problem, resolve_layout
from megatrain.plan.job import Job, last_batch_size
from megatrain.plan.memory import fits, fullest_rank
from megatrain.plan.optimizer import least_state_bytes
from megatrain.plan.rates import Rates
from megatrain.plan.speed import least_pass_seconds, rates_beside_nccl, step_time
from megatrain.plan.units import PlannedModel, workload
from megatrain.schema.fields import divisors
from megatrain.schema.parallel import ParallelConfig
from megatrain.spec.costs import FP32_BYTES

SEARCHED = {
    "tp": "parallel",
    "cp": "parallel",
    "ep": "parallel",
    "pp": "parallel",
    "schedule": "parallel",
    "overlap": "parallel",
    "split": "parallel",
    "zero_stage": "parallel",
    "shard_size": "parallel",
    "micro_batch_size": "train",
    "recompute": "train",
}
"""The name of each key that the search varies, and its section."""
SEARCHED_KEYS = tuple(f"{section}.{name}" for name, section in SEARCHED.items())
SCHEDULES = get_args(ParallelConfig.model_fields["schedule"].annotation)
RECOMPUTE = ("none", "projections", "blocks")
"""Each is slower than the one before, and holds less."""

# The limits of the search.
MOST_GPUS = 1 << 17
MOST_LAYERS = 512
MOST_TP = 256
MOST_PP = 64
MOST_MICRO_BATCH_TOKENS = 1 << 15
"""On one context-parallel rank."""
LEAST_TOKENS_UNDER_CP = 4096
"""Of a sequence, on each rank. With fewer, expanding the others' keys costs over a fifth of attention itself."""


def settings(job: Job) -> dict[str, Any]:
    """The job's value for each name in `SEARCHED`."""
    chosen = {"micro_batch_size": job.layout.micro_batch_size, "recompute": job.recompute, **vars(job.layout.parallel)}
    return {name: chosen[name] for name in SEARCHED}


def overrides(job: Job) -> list[str]:
    """The arguments of the command line that turn the config into this job."""
    changed = []
    for name, value in settings(job).items():
        section = SEARCHED[name]
        if value != getattr(getattr(job.planned.config, section), name):
            changed.append(f"{section}.{name}={'null' if value is None else value}")
    return changed


class _Degrees(NamedTuple):
    """One way to cut the ranks. Data parallelism takes those that are left."""

    tp: int
    cp: int
    pp: int
    ep: int


class Search:
    """Varies the `SEARCHED` keys of a config to fit in `memory` bytes, but not the dotted keys that are `pinned`."""

    def __init__(
        self, config: Config, memory: float, rates: Rates, pinned: Collection[str] = (), gpu: bool = True
    ) -> None:
        self.planned = PlannedModel(config, gpu, rates.per_node)
        self.memory, self.rates = memory, rates
        self.pinned = {name for name, section in SEARCHED.items() if f"{section}.{name}" in pinned}
        self.start = self._with(
            config, "parallel", split=None, shard_size=None, zero_stage=1, schedule="1f1b", overlap=True
        )
        self.recompute = config.train.recompute if "recompute" in self.pinned else RECOMPUTE[0]
        """The least that may be tried."""
        self.batch_size = last_batch_size(config)
        self.batch_divisor = math.gcd(*config.train.batch_sizes[:2])
        """The largest number that divides every batch size of the run."""

        # These only narrow what is tried. `layout_problem` has the last word.
        layers = [layer for unit in self.planned.counts for layer in unit.layers]
        heads = [heads for layer in layers for heads in layer.tensor_parallel_heads().values()]
        tps = [tp for tp in divisors(math.gcd(*heads) or config.model.hidden_size) if tp <= MOST_TP]
        self.tps = self._choices("tp", tps)
        seq_len = config.data.seq_len
        cps = self._choices("cp", [cp for cp in divisors(seq_len) if cp == 1 or seq_len // cp >= LEAST_TOKENS_UNDER_CP])
        self.cps = [cp for cp in cps if cp == 1 or not context_problem(config.model, seq_len, cp)]
        self.pps = self._choices("pp", range(1, min(MOST_PP, len(self.planned.units)) + 1))
        self.experts = config.model.n_routed_experts if config.model.is_moe(config.model.n_blocks - 1) else 1
        """Of a layer, for expert parallelism to divide. A dense model leaves it nothing."""
        self.eps = self._choices("ep", divisors(self.experts))
        self.fewest_possible = self._state_bytes() / memory
        """Fewer ranks than this cannot even hold the weights."""

    def ranked(self, ranks: int, most: int) -> list[Job]:
        """The fastest setting that fits, for each of the `most` fastest choices of tp, cp, ep, pp and schedule."""
        return sorted(islice(self._best_first(ranks), most), key=lambda job: step_time(job, self.rates).seconds)

    def leanest(self, ranks: int) -> Job | None:
        """The valid layout that needs least memory, if any is valid."""
        best, least = None, math.inf
        for cut in product(self.tps, self.cps, self.pps):
            job = self._leanest_job(ranks, *cut)
            if job and fits(job, least):  # which stops at the first rank that is fuller
                best, least = job, sum(fullest_rank(job)[1])
        return best

    def fewest_ranks(self, multiple_of: int = 1) -> int | None:
        """The smallest number of ranks on which the leanest layout fits, or None if it fits on none."""
        dps = [dp for dp in divisors(self.batch_divisor) if dp <= MOST_GPUS]
        failures = Counter[tuple[int, int, int]]()
        hopeless = set()
        cuts = product(self.tps, self.cps, self.pps)
        for ranks, cut in sorted((math.prod(cut) * dp, cut) for cut, dp in product(cuts, dps)):
            if not self.fewest_possible <= ranks <= MOST_GPUS or ranks % multiple_of or cut in hopeless:
                continue
            if (job := self._leanest_job(ranks, *cut)) and fits(job, self.memory):
                return ranks
            failures[cut] += 1
            if job and failures[cut] == 2:  # see whether any amount of data parallelism would help
                widest = self._leanest_job(math.prod(cut) * dps[-1], *cut)
                if widest and not fits(widest, self.memory):
                    hopeless.add(cut)
        return None

    def _best_first(self, ranks: int) -> Iterator[Job]:
        """Yields the jobs that fit, in the order that the top of this file describes."""
        if ranks < self.fewest_possible:
            return
        arrival = count()  # breaks ties in the heap
        heap: list[tuple[float, int, Job | _Degrees]]
        heap = sorted((self._lower_bound(ranks, degrees), next(arrival), degrees) for degrees in self._degrees(ranks))
        pushed = set()
        answered = set()
        leanest_fits: dict[tuple[Any, ...], bool] = {}

        def push(jobs: Iterator[Job]) -> None:
            for job in jobs:
                if (key := tuple(settings(job).values())) not in pushed:
                    pushed.add(key)
                    heapq.heappush(heap, (step_time(job, self.rates).seconds, next(arrival), job))

        while heap:
            _, _, job = heapq.heappop(heap)
            if isinstance(job, _Degrees):
                push(self._first_jobs(ranks, job))
                continue
            parallel = job.layout.parallel
            row = parallel.tp, parallel.cp, parallel.ep, parallel.pp, parallel.schedule
            if row in answered:
                continue
            family = *row, job.layout.micro_batch_size  # which `_leaner` never leaves
            if family not in leanest_fits:
                leanest_fits[family] = fits(self._leanest(job), self.memory) and self._is_valid(job)
            if not leanest_fits[family]:
                continue
            if fits(job, self.memory) and self._is_valid(job):
                answered.add(row)
                yield job
            else:
                push(self._leaner(job))

    def _degrees(self, ranks: int) -> Iterator[_Degrees]:
        """Those that divide the ranks, and leave a number of data-parallel ranks that divides the batch."""
        for tp, cp, pp in product(self.tps, self.cps, self.pps):
            if ranks % (tp * cp * pp) == 0 and self.batch_divisor % (ranks // (tp * cp * pp)) == 0:
                yield from (_Degrees(tp, cp, pp, ep) for ep in self.eps if ranks // pp % ep == 0)

    def _micro_batch_sizes(self, ranks: int, degrees: _Degrees) -> Collection[int]:
        per_rank = self.batch_divisor * degrees.tp * degrees.cp * degrees.pp // ranks
        most = max(MOST_MICRO_BATCH_TOKENS * degrees.cp // self.start.data.seq_len, degrees.tp)
        return self._choices("micro_batch_size", [size for size in divisors(per_rank) if size <= most])

    def _lower_bound(self, ranks: int, degrees: _Degrees) -> float:
        """A step's time if no rank ever waited for the pipeline or for data parallelism."""
        rates = rates_beside_nccl(self.rates, MULTIPROCESSORS_FOR_NCCL if degrees.ep > 1 or degrees.pp > 1 else 0)

        def seconds_per_sequence(size: int) -> float:
            tokens = size * self.start.data.seq_len
            work = workload(self.planned, tokens, degrees.tp, degrees.ep, degrees.cp, self.recompute)
            return least_pass_seconds(self.planned, work, rates) / size

        best = min(map(seconds_per_sequence, self._micro_batch_sizes(ranks, degrees)))
        return best * (self.batch_size * degrees.tp * degrees.cp / ranks)

    def _first_jobs(self, ranks: int, degrees: _Degrees) -> Iterator[Job]:
        """One for each schedule and micro-batch size, with as little sharding and recomputation as may be."""
        for schedule in self._choices("schedule", SCHEDULES if degrees.pp > 1 else SCHEDULES[:1]):
            if job := self._job(ranks, schedule=schedule, **degrees._asdict()):
                for size in self._micro_batch_sizes(ranks, degrees):
                    yield replace(job, layout=replace(job.layout, micro_batch_size=size))

    def _leaner(self, job: Job) -> Iterator[Job]:
        """The next things to try if a job does not fit."""
        parallel, copies = job.layout.parallel, job.layout.copies
        if "recompute" not in self.pinned and job.recompute != RECOMPUTE[-1]:
            yield replace(job, recompute=RECOMPUTE[RECOMPUTE.index(job.recompute) + 1])
        if parallel.overlaps:
            yield self._resharded(job, overlap=False)
        if parallel.zero_stage == 3 or copies == 1 or parallel.splits_backward:
            return
        zero_stage = parallel.zero_stage + 1
        if zero_stage == 3 and "zero_stage" not in self.pinned:  # it never overlaps, so its command need not say so
            job = self._resharded(job, overlap=True)
        yield self._resharded(job, zero_stage=zero_stage, shard_size=None)
        for nodes in (1, 4, 16):  # hybrid sharding keeps the repeated gathers within one node, or a few
            group = nodes * self.rates.per_node
            divides = group % math.lcm(parallel.tp, parallel.ep) == 0 and copies * parallel.tp % group == 0
            if divides and 1 < group // parallel.tp < copies:
                yield self._resharded(job, zero_stage=zero_stage, shard_size=group // parallel.tp)

    def _leanest(self, job: Job) -> Job:
        """The job with everything recomputed and sharded that may be, and without overlap."""
        if "recompute" not in self.pinned:
            job = replace(job, recompute=RECOMPUTE[-1])
        if not job.layout.parallel.splits_backward and job.layout.copies > 1:
            job = self._resharded(job, zero_stage=3)
        return self._resharded(job, overlap=False) if job.layout.parallel.overlaps else job

    def _leanest_job(self, ranks: int, tp: int, cp: int, pp: int) -> Job | None:
        """With this tp, cp and pp, and as much expert parallelism as may be; or None if that is not valid."""
        if ranks % (tp * cp * pp):
            return None
        asked = self.start.parallel
        sharing_ranks = tp * asked.shard_size if asked.shard_size else ranks // pp
        ep = math.gcd(self.experts, sharing_ranks)
        ep = ep if asked.engine == "torch" else 1  # DeepSpeed's ZeRO 3 excludes it
        job = self._job(ranks, tp=tp, cp=cp, pp=pp, ep=ep)
        return job and self._leanest(job)

    def _job(self, ranks: int, **parallel_keys: Any) -> Job | None:
        """The job at the smallest micro-batch whose tokens tp divides, or None if that is not valid."""
        config = self._with(self.start, "parallel", **parallel_keys)
        tp, cp = config.parallel.tp, config.parallel.cp
        config = self._with(config, "train", micro_batch_size=tp // math.gcd(tp, config.data.seq_len // cp))
        if layout_problem(config, ranks):
            return None
        return Job(self.planned, resolve_layout(config, ranks), self.recompute, self.batch_size)

    def _is_valid(self, job: Job) -> bool:
        train = self.start.train.replace(micro_batch_size=job.layout.micro_batch_size)
        return not layout_problem(self.start.replace(parallel=job.layout.parallel, train=train), job.ranks)

    def _resharded(self, job: Job, **parallel_keys: Any) -> Job:
        parallel = job.layout.parallel.replace(**self._unpinned(parallel_keys))
        return replace(job, layout=replace(job.layout, parallel=parallel))

    def _with(self, config: Config, section: str, **keys: Any) -> Config:
        return config.with_keys(section, **self._unpinned(keys))

    def _unpinned(self, keys: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in keys.items() if name not in self.pinned}

    def _choices(self, name: str, if_free: Collection[Any]) -> Collection[Any]:
        """The values to try for a key: the config's own, if it is pinned."""
        if name in self.pinned:
            return [getattr(getattr(self.start, SEARCHED[name]), name)]
        return if_free

    def _state_bytes(self) -> int:
        """A lower bound on all ranks' memory together: the blocks' weights, and their gradients and moments."""
        per_value = FP32_BYTES
        if self.planned.trains_everything:
            per_value += FP32_BYTES + least_state_bytes(self.planned)
        counts = self.planned.counts.items()
        return per_value * sum(repeats * weight.size for unit, repeats in counts for weight in unit.weights)
