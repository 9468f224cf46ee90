"""Finding the layouts that fit, fastest first. `config.layout` says which are valid."""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count, islice, product
from typing import Any, get_args

from megatrain.config import Config
from megatrain.config.layout import layout_problem, resolve_layout
from megatrain.errors import UserError
from megatrain.plan.devices import GB, known_devices
from megatrain.plan.job import Job, Shape, last_batch_size
from megatrain.plan.memory import fits, fullest_rank
from megatrain.plan.speed import Rates, assumed_rates, pass_seconds, step_time
from megatrain.schema.fields import divisors
from megatrain.schema.parallel import ParallelConfig

SEARCHED = (
    *("parallel.tp", "parallel.ep", "parallel.pp", "parallel.schedule", "parallel.split"),
    *("parallel.zero_stage", "parallel.shard_size", "train.micro_batch_size", "train.recompute"),
)
SCHEDULES = get_args(ParallelConfig.model_fields["schedule"].annotation)
RECOMPUTE = ("none", "projections", "blocks")  # each is slower than the last, and holds less
MOST_GPUS, MOST_LAYERS, MOST_STAGES, MOST_TOKENS = 1 << 17, 512, 64, 1 << 15
MODEL_ERROR = 0.15


def settings(job: Job) -> dict[str, Any]:
    """The value of each searched key."""
    chosen = {"micro_batch_size": job.layout.micro_batch_size, "recompute": job.recompute, **vars(job.layout.parallel)}
    return {key: chosen[key.partition(".")[2]] for key in SEARCHED}


def overrides(job: Job) -> list[str]:
    """What turns the config into this job."""
    config = job.shape.config
    return [
        f"{key}={'null' if value is None else value}"
        for key, value in settings(job).items()
        if value != getattr(getattr(config, key.partition(".")[0]), key.partition(".")[2])
    ]


class Search:
    """Varies the `SEARCHED` keys of a config, except those that are pinned."""

    def __init__(
        self, config: Config, memory: float, rates: Rates, pinned: Collection[str] = (), gpu: bool = True
    ) -> None:
        self.shape, self.memory, self.rates = Shape(config, gpu), memory, rates
        self.pinned = {key.partition(".")[2] for key in pinned if key in SEARCHED}
        self.start = self._with(config, {"split": None, "shard_size": None, "zero_stage": 1, "schedule": "1f1b"})
        self.recompute = config.train.recompute if "recompute" in self.pinned else RECOMPUTE[0]
        self.batch_size, self.batch_factor = last_batch_size(config), math.gcd(*config.train.batch_sizes[:2])
        # These only narrow what is tried.
        model, asked = config.model, config.parallel
        self.tps = self._options("tp", asked, [tp for tp in divisors(model.num_attention_heads) if tp <= 256])
        self.pps = self._options("pp", asked, range(1, min(MOST_STAGES, len(self.shape.units)) + 1))
        self.eps = self._options("ep", asked, divisors(model.n_routed_experts))
        each = 4 + (8 if config.optimizer.moments == "bf16" else 12) * self.shape.table_trains
        dense = sum(weight.size for unit in self.shape.units for weight in unit.weights if weight.cut != "table")
        self.too_few = each * dense / memory  # for the weights, their moments and their gradients alone

    def _with(self, config: Config, keys: dict[str, Any], section: str = "parallel") -> Config:
        return config.with_keys(section, **self._free(keys))

    def _free(self, keys: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in keys.items() if key not in self.pinned}

    def _options(self, key: str, section: Any, choices: Collection[Any]) -> Collection[Any]:
        return [getattr(section, key)] if key in self.pinned else choices

    def _job(self, ranks: int, **keys: Any) -> Job | None:
        """At the smallest micro-batch, if that is valid."""
        config = self._with(self.start, keys)
        tp = config.parallel.tp
        config = self._with(config, {"micro_batch_size": tp // math.gcd(tp, config.data.seq_len)}, "train")
        if layout_problem(config, ranks):
            return None
        return Job(self.shape, resolve_layout(config, ranks), self.recompute, self.batch_size)

    def _valid(self, job: Job) -> bool:
        train = self.start.train.replace(micro_batch_size=job.layout.micro_batch_size)
        return not layout_problem(self.start.replace(parallel=job.layout.parallel, train=train), job.ranks)

    def _cuts(self, ranks: int) -> Iterator[dict[str, int]]:
        for tp, pp in product(self.tps, self.pps):
            if ranks % (tp * pp) == 0 and self.batch_factor % (ranks // (tp * pp)) == 0:
                yield from ({"tp": tp, "pp": pp, "ep": ep} for ep in self.eps if ranks // pp % ep == 0)

    def _micro_batch_sizes(self, ranks: int, cut: dict[str, int]) -> Collection[int]:
        each = self.batch_factor * cut["tp"] * cut["pp"] // ranks
        most = min(each, max(MOST_TOKENS // self.start.data.seq_len, cut["tp"]))
        return self._options("micro_batch_size", self.start.train, [n for n in divisors(each) if n <= most])

    def _jobs(self, ranks: int, cut: dict[str, int]) -> Iterator[Job]:
        """Under each schedule and micro-batch size, with as little sharding and recomputation as may be."""
        for schedule in self._options("schedule", self.start.parallel, SCHEDULES if cut["pp"] > 1 else SCHEDULES[:1]):
            if job := self._job(ranks, schedule=schedule, **cut):
                for size in self._micro_batch_sizes(ranks, cut):
                    yield replace(job, layout=replace(job.layout, micro_batch_size=size))

    def _best_possible(self, ranks: int, cut: dict[str, int]) -> float:
        """A step's time if no rank ever waited for the pipeline or for data parallelism."""
        length, tp = self.start.data.seq_len, cut["tp"]
        return min(
            sum(pass_seconds(self.shape, self.rates, size * length, tp, cut["ep"], self.recompute)) / size
            for size in self._micro_batch_sizes(ranks, cut)
        ) * (self.batch_size * tp / ranks)

    def _sharded(self, job: Job, **keys: Any) -> Job:
        return replace(job, layout=replace(job.layout, parallel=job.layout.parallel.replace(**self._free(keys))))

    def _leanest(self, job: Job) -> Job:
        """With everything recomputed and sharded that may be."""
        lean = job if "recompute" in self.pinned else replace(job, recompute=RECOMPUTE[-1])
        return lean if job.layout.parallel.splits_backward or job.layout.dp == 1 else self._sharded(lean, zero_stage=3)

    def _leaner(self, job: Job) -> Iterator[Job]:
        """The next things to try if a job does not fit."""
        p, dp = job.layout.parallel, job.layout.dp
        if "recompute" not in self.pinned and job.recompute != RECOMPUTE[-1]:
            yield replace(job, recompute=RECOMPUTE[RECOMPUTE.index(job.recompute) + 1])
        if p.zero_stage < 3 and dp > 1 and not p.splits_backward:
            # Hybrid sharding keeps the repeated gathers within one node, or a few.
            groups = (nodes * self.rates.per_node for nodes in (1, 4, 16))
            sizes = [size // p.tp for size in groups if size % math.lcm(p.tp, p.ep) == 0 and dp * p.tp % size == 0]
            sizes = [size for size in sizes if 1 < size < dp]
            yield from (self._sharded(job, zero_stage=p.zero_stage + 1, shard_size=size) for size in (None, *sizes))

    def ranked(self, ranks: int, most: int) -> list[Job]:
        """The fastest setting that fits, for each of the fastest combinations of tp, ep, pp and schedule."""
        return sorted(islice(self._best_first(ranks), most), key=lambda job: step_time(job, self.rates).seconds)

    def _best_first(self, ranks: int) -> Iterator[Job]:
        """Each estimate is dearer than the last, and is made only for what might still win: bound, time, memory."""
        tie, cuts = count(), self._cuts(ranks) if ranks >= self.too_few else ()
        heap: list[tuple[float, int, Job | dict[str, int]]]
        heap = sorted((self._best_possible(ranks, cut), next(tie), cut) for cut in cuts)
        seen, closed, hopeless = set(), set(), dict[tuple[Any, ...], bool]()

        def push(jobs: Iterator[Job]) -> None:
            for job in jobs:
                if (key := tuple(settings(job).values())) not in seen:
                    seen.add(key)
                    heapq.heappush(heap, (step_time(job, self.rates).seconds, next(tie), job))

        while heap:
            if isinstance(job := heapq.heappop(heap)[2], dict):
                push(self._jobs(ranks, job))
                continue
            p = job.layout.parallel
            name = p.tp, p.ep, p.pp, p.schedule
            if name in closed:
                continue
            if (sized := (*name, job.layout.micro_batch_size)) not in hopeless:
                hopeless[sized] = not (fits(self._leanest(job), self.memory) and self._valid(job))
            if hopeless[sized]:
                continue
            if fits(job, self.memory) and self._valid(job):
                closed.add(name)
                yield job
            else:
                push(self._leaner(job))

    def leanest(self, ranks: int) -> Job | None:
        """The valid layout that needs least memory, if any is valid."""
        lean = filter(None, (self._lean_job(ranks, tp, pp) for tp, pp in product(self.tps, self.pps)))
        best, least = None, math.inf
        for job in lean:
            if fits(job, least):  # which stops at the first rank that is fuller
                best, least = job, sum(fullest_rank(job)[1])
        return best

    def _lean_job(self, ranks: int, tp: int, pp: int) -> Job | None:
        if ranks % (tp * pp):
            return None
        asked = self.start.parallel
        ep = math.gcd(self.shape.model.n_routed_experts, tp * asked.shard_size if asked.shard_size else ranks // pp)
        job = self._job(ranks, tp=tp, pp=pp, ep=ep if asked.engine == "torch" else 1)  # DeepSpeed's ZeRO 3 excludes it
        return job and self._leanest(job)

    def fewest_ranks(self, multiple_of: int = 1) -> int | None:
        """The smallest job in which the leanest layout fits."""
        dps = [dp for dp in divisors(self.batch_factor) if dp <= MOST_GPUS]
        failures = Counter[tuple[int, int]]()
        for ranks, tp, pp in sorted((tp * pp * dp, tp, pp) for tp, pp, dp in product(self.tps, self.pps, dps)):
            if self.too_few <= ranks <= MOST_GPUS and ranks % multiple_of == 0 and failures[tp, pp] >= 0:
                if (job := self._lean_job(ranks, tp, pp)) and fits(job, self.memory):
                    return ranks
                failures[tp, pp] += 1
                widest = job and failures[tp, pp] == 2 and self._lean_job(tp * pp * dps[-1], tp, pp)
                if widest and not fits(widest, self.memory):  # no amount of data parallelism will help
                    failures[tp, pp] = -1
        return None


def check_memory(config: Config, ranks: int, memory_bytes: float, gpu: bool = True) -> None:
    """Refuses a run that clearly cannot fit in each rank's memory, and says what would."""
    rank, memory = fullest_rank(Job.of(config, resolve_layout(config, ranks), gpu))
    need = sum(memory)
    if config.train.compile or config.precision.backend == "transformer_engine":  # they save other tensors
        need -= memory.activations + memory.temporary
    if need <= memory_bytes * (1 + MODEL_ERROR):
        return
    kinds = ", ".join(f"{kind.replace('_', ' ')} {size / GB:,.1f}" for kind, size in memory._asdict().items())
    where = f" of pipeline stage {rank}" * (config.parallel.pp > 1)
    problem = f"each rank{where} needs about {sum(memory) / GB:,.1f} GB ({kinds}), and has {memory_bytes / GB:,.1f} GB"
    advice = "use a smaller model or data.seq_len, or see what `megatrain plan CONFIG --gpus N` finds"
    if config.model.n_blocks <= MOST_LAYERS:
        # Only the order of the suggestions depends on these rates. The rest of the memory is left to CUDA and NCCL.
        rates = assumed_rates(known_devices()["h100"], config.precision.recipe)
        search = Search(config, 0.94 * memory_bytes, rates, gpu=gpu)
        if found := [keys for job in search.ranked(ranks, 3) if (keys := overrides(job))]:
            advice = "these would fit:" + "".join(f"\n  {' '.join(keys)}" for keys in found)
        elif gpu and (fewest := search.fewest_ranks()):
            advice = f"no layout fits; it takes {fewest} of these GPUs: see `megatrain plan CONFIG --gpus {fewest}`"
    raise UserError(f"{problem}; {advice}")
