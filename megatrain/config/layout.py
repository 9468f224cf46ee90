"""Which layouts can run a config, and how they cut the ranks, the batch and the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise, product

from megatrain.config.account import units
from megatrain.errors import UserError
from megatrain.schema.config import Config
from megatrain.schema.fields import divisors, nearest_divisor, nearest_multiple
from megatrain.schema.parallel import ParallelConfig
from megatrain.spec.sizes import TILE

DEFAULT_MICRO_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Layout:
    parallel: ParallelConfig
    dp: int
    micro_batch_size: int
    stages: tuple[range, ...]
    """The units of each pipeline stage; see `megatrain.config.account`."""

    @property
    def shard_size(self) -> int:
        return self.parallel.shard_size or self.dp

    def pipeline_rank(self, stage: int) -> int:
        pp = self.parallel.pp
        return 2 * pp - 1 - stage if stage >= pp and self.parallel.splits_backward else stage % pp

    def units_of(self, pipeline_rank: int) -> list[int]:
        return [u for stage, held in enumerate(self.stages) if self.pipeline_rank(stage) == pipeline_rank for u in held]


def resolve_layout(config: Config, ranks: int) -> Layout:
    """The layout that the config asks for. `model.vocab_size` must be settled."""
    check_layout(config, ranks)
    parallel = config.parallel
    dp = ranks // (parallel.tp * parallel.pp)
    costs = tuple(unit.flops for unit in units(config.model, config.data.seq_len))
    sizes = parallel.split or balanced_split(costs, parallel.stages)
    stages = tuple(range(*ends) for ends in pairwise(accumulate(sizes, initial=0)))
    return Layout(parallel, dp, config.train.micro_batch_size or _default_micro_batch(config, dp), stages)


def check_layout(config: Config, ranks: int) -> None:
    if problem := layout_problem(config, ranks):
        asked = config.parallel
        working = sorted(
            (other.parallel for other in variations(config, ranks) if not layout_problem(other, ranks)),
            key=lambda p: abs(p.tp - asked.tp) + abs(p.pp - asked.pp) + abs(p.ep - asked.ep),
        )
        lines = "".join(f"\n  parallel.tp={p.tp} parallel.ep={p.ep} parallel.pp={p.pp}" for p in working[:4])
        raise UserError(problem + (f"\nLayouts that would work on {_ranks(ranks)}:{lines}" if lines else ""))


def variations(config: Config, ranks: int) -> Iterator[Config]:
    """The config under each tp, pp and ep that divide the ranks."""
    for tp, pp, ep in product(divisors(ranks), repeat=3):
        if ranks % (tp * pp) == 0 and ranks // pp % ep == 0:
            yield config.with_keys("parallel", tp=tp, pp=pp, ep=ep)


def layout_problem(config: Config, ranks: int) -> str | None:
    return next(_problems(config, ranks), None)


def _ranks(count: int) -> str:
    return f"{count} rank{'s' * (count != 1)}"


def _problems(config: Config, ranks: int) -> Iterator[str]:
    p = config.parallel
    yield from _engine_problems(p)
    if config.train.compile and p.zero_stage == 3:
        yield "train.compile keeps every block's weights until backward, unlike ZeRO 3; try parallel.zero_stage=2"
    if ranks % (p.tp * p.pp):
        yield (
            f"parallel.tp={p.tp} × parallel.pp={p.pp} does not divide the {_ranks(ranks)} of this job; "
            f"launch a multiple of {p.tp * p.pp}"
        )
    dp = ranks // (p.tp * p.pp)
    if p.shard_size and dp % p.shard_size:
        yield (
            f"parallel.shard_size={p.shard_size} does not divide the {_ranks(dp)} of data parallelism; "
            f"try parallel.shard_size={nearest_divisor(dp, p.shard_size)}"
        )
    if (sharing := (p.shard_size or dp) * p.tp) % p.ep:
        yield f"parallel.ep={p.ep} does not divide the {_ranks(sharing)} that share one stage's weights"
    if config.model.n_routed_experts % p.ep:
        yield f"parallel.ep={p.ep} does not divide model.n_routed_experts={config.model.n_routed_experts}"
    yield from _tensor_problems(config)
    yield from _stage_problems(config)
    yield from _batch_problems(config, dp, config.train.micro_batch_size or _default_micro_batch(config, dp))


def _engine_problems(p: ParallelConfig) -> Iterator[str]:
    if p.engine == "deepspeed":
        for key, used in {"tp": p.tp > 1, "pp": p.pp > 1, "shard_size": p.shard_size}.items():
            if used:
                yield f"parallel.engine=deepspeed cannot do parallel.{key}={getattr(p, key)}; try parallel.engine=torch"
        if p.ep > 1 and p.zero_stage == 3:
            yield "parallel.engine=deepspeed cannot do parallel.ep under ZeRO 3; try parallel.zero_stage=2"
    if p.splits_backward and p.zero_stage > 1:
        yield (
            f"parallel.schedule={p.schedule} delays weight gradients, so parallel.zero_stage={p.zero_stage} cannot "
            "reduce them as it goes; try parallel.zero_stage=1 or parallel.schedule=interleaved"
        )


def _tensor_problems(config: Config) -> Iterator[str]:
    model, tp = config.model, config.parallel.tp
    heads = model.num_attention_heads
    if heads % tp:
        yield f"parallel.tp={tp} does not divide model.num_attention_heads={heads}"
    if (linear_heads := model.linear_num_heads * ("linear_attention" in model.layer_types)) % tp:
        yield f"parallel.tp={tp} does not divide model.linear_num_heads={linear_heads}"
    if model.vocab_size and model.vocab_size < tp:
        yield f"parallel.tp={tp} is more than model.vocab_size={model.vocab_size}"
    kv_width = heads * (model.qk_nope_head_dim + model.v_head_dim)
    widths = {
        "the queries (num_attention_heads × (qk_nope_head_dim + qk_rope_head_dim))": heads * model.qk_head_dim,
        "the keys and values (num_attention_heads × (qk_nope_head_dim + v_head_dim))": kv_width,
        "the attention output (num_attention_heads × v_head_dim)": heads * model.v_head_dim,
        "linear attention (linear_num_heads × linear_head_dim)": linear_heads * model.linear_head_dim,
        "model.intermediate_size": model.intermediate_size if model.first_k_dense_replace else 0,
    }
    for name, width in widths.items():
        if width % tp:
            yield f"parallel.tp={tp} does not divide {name}, {width}"
        if tp > 1 and config.precision.recipe not in ("fp32", "bf16") and width % (tp * TILE):
            yield (
                f"parallel.tp={tp} cuts through an FP8 block: the width of {name} is {width}, not a multiple of "
                f"{tp} × {TILE} such as {nearest_multiple(tp * TILE, width)}; or try precision.recipe=bf16"
            )


def _stage_problems(config: Config) -> Iterator[str]:
    p, model = config.parallel, config.model
    count = model.n_blocks + 2
    parts = (
        f"{count} units (the embedding, model.num_hidden_layers={model.num_hidden_layers} layers, the head, "
        f"{model.num_nextn_predict_layers} of MTP)"
    )
    if p.stages > count:
        yield f"parallel.pp={p.pp} with parallel.schedule={p.schedule} makes {p.stages} stages, but there are {parts}"
    if p.split and (len(p.split) != p.stages or sum(p.split) != count):
        even = [len(range(stage, count, p.stages)) for stage in range(p.stages)]
        yield f"parallel.split={list(p.split)} must share {parts} over {p.stages} stages, as in parallel.split={even}"


def _batch_problems(config: Config, dp: int, micro: int) -> Iterator[str]:
    p = config.parallel
    if micro * config.data.seq_len % p.tp:
        yield (
            f"parallel.tp={p.tp} does not divide a micro-batch of {micro} × data.seq_len={config.data.seq_len} tokens; "
            f"try data.seq_len={nearest_multiple(p.tp, config.data.seq_len)}"
        )
    # A ramp rises evenly, so if any of its sizes breaks one of these rules, one of its first sizes does.
    for size in config.train.batch_sizes[: p.pp**2 + p.pp + 2]:
        key = f"train.{'global_batch_size=' if size == config.train.global_batch_size else 'batch_ramp size '}{size}"
        count, each = size // (dp * micro), f"{_ranks(dp)} of data parallelism × train.micro_batch_size={micro}"
        if size % (dp * micro):
            yield f"{key} is not a multiple of {each}; try {nearest_multiple(dp * micro, size)}"
        if p.pp > 1 and p.schedule == "dualpipev" and count < p.stages:
            yield f"dualpipev needs {p.stages} micro-batches of {each}, more than {key}; try {p.stages * dp * micro}"
        if p.pp > 1 and p.schedule == "interleaved" and count % max(1, count // p.pp):
            yield (
                f"interleaved cannot deal {count} micro-batches ({key}, {each}) into even rounds; "
                f"try {nearest_multiple(p.pp * dp * micro, size)}"
            )


def _default_micro_batch(config: Config, dp: int) -> int:
    largest = max(1, DEFAULT_MICRO_BATCH_TOKENS // config.data.seq_len)
    if config.parallel.pp > 1:  # many small micro-batches keep the bubble short
        largest = min(largest, max(1, config.train.batch_sizes[0] // (dp * 4 * config.parallel.pp)))
    candidates = [*range(largest, 0, -1), *range(largest + 1, config.parallel.tp + 1)]
    return next((size for size in candidates if not next(_batch_problems(config, dp, size), None)), 1)


@cache
def balanced_split(costs: tuple[float, ...], parts: int) -> tuple[int, ...]:
    """Sizes of the consecutive runs that make the dearest run cheapest, and are the most even among those."""
    total, count = list(accumulate(costs, initial=0.0)), len(costs)

    def cheapest(limit: float) -> list[tuple[float, tuple[int, ...]]]:
        """The least peak if `limit` is 0; otherwise the least sum of squares of runs within the limit."""
        best = [(0.0 if end == 0 else float("inf"), tuple[int, ...]()) for end in range(count + 1)]
        for _ in range(parts):
            before, best = best, [(float("inf"), ())] * (count + 1)
            for end in range(1, count + 1):
                for start in range(end - 1, -1, -1):
                    cost = total[end] - total[start]
                    if cost > (limit or best[end][0]):
                        break
                    score = before[start][0] + cost**2 if limit else max(before[start][0], cost)
                    if score < best[end][0]:
                        best[end] = (score, (*before[start][1], end - start))
        return best

    return (count,) if parts == 1 else cheapest(cheapest(0)[count][0])[count][1]
