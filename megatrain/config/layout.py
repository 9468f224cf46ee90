"""Which layouts can run a config, and how they cut the ranks, the batch and the model.

A layout is the `parallel` section on a given number of ranks, with all that it leaves open settled. `train` and the
planner share the rules here. What tensor and context parallelism must divide comes from the layers' specs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from megatrain.config.balance import balanced_split, spans_of
from megatrain.errors import UserError
from megatrain.recipes import RECIPES
from megatrain.schema.config import Config
from megatrain.schema.fields import divisors, nearest_divisor, nearest_multiple
from megatrain.schema.model import ModelConfig
from megatrain.schema.parallel import ParallelConfig
from megatrain.spec.layer import LAYER_KINDS, LayerSpec
from megatrain.spec.model import model_spec
from megatrain.spec.parameters import ComputeFormat, Cut, ParameterSpec

DEFAULT_MICRO_BATCH_TOKENS = 4096
MULTIPROCESSORS_FOR_NCCL = 20
"""Of a GPU's, those that persistent GEMMs leave free while collectives run beside them. DeepSeek-V3 left as many."""
FEW_MICRO_BATCHES = 8


@dataclass(frozen=True)
class Layout:
    """How one job divides its ranks, its batch and its model."""

    parallel: ParallelConfig
    dp: int
    """The data-parallel ranks, which read different samples: those that `tp`, `cp` and `pp` leave."""
    micro_batch_size: int
    stages: tuple[range, ...]
    """The units of each pipeline stage; see `megatrain.spec.model`."""

    @property
    def copies(self) -> int:
        """The ranks that compute with the same dense weights on different tokens: data- and context-parallel ones."""
        return self.dp * self.parallel.cp

    @property
    def shard_size(self) -> int:
        """The `copies` over which a weight is sharded: all of them, unless sharding is hybrid."""
        return self.parallel.shard_size or self.copies

    def pipeline_rank(self, stage: int) -> int:
        """The rank that holds a stage. A second round of stages goes down the ranks again, or back up them in a V."""
        pp = self.parallel.pp
        if stage >= pp and self.parallel.splits_backward:
            return 2 * pp - 1 - stage
        return stage % pp

    def units_of(self, pipeline_rank: int) -> list[int]:
        """The units of all of a rank's stages."""
        held = (units for stage, units in enumerate(self.stages) if self.pipeline_rank(stage) == pipeline_rank)
        return [unit for units in held for unit in units]


def reserved_multiprocessors(layout: Layout, micro_batches: int) -> int:
    """How many multiprocessors a rank's persistent GEMMs leave to NCCL, in steps of so many micro-batches.

    Tensor parallelism needs none, as nothing runs beside its collectives. ZeRO 1 communicates only in a step's first
    forward and last backward, so unless a step is short, slowing those costs less than slowing every GEMM.
    """
    parallel = layout.parallel
    # Tensor-parallel ranks have copies of the experts, which FSDP shards too.
    has_copies = layout.copies > 1 or parallel.tp > 1
    shards_throughout = has_copies and (parallel.zero_stage > 1 or micro_batches < FEW_MICRO_BATCHES)
    return MULTIPROCESSORS_FOR_NCCL if parallel.ep > 1 or parallel.pp > 1 or shards_throughout else 0


def resolve_layout(config: Config, ranks: int) -> Layout:
    """The layout that the config asks for on so many ranks, once checked. `model.vocab_size` must be settled."""
    check_layout(config, ranks)
    parallel = config.parallel
    dp = ranks // (parallel.token_shares * parallel.pp)
    stage_sizes = parallel.split or balanced_split(_unit_flops(config.model, config.data.seq_len), parallel.stages)
    return Layout(parallel, dp, _micro_batch_size(config, dp), spans_of(stage_sizes))


@lru_cache(32)
def _unit_flops(model: ModelConfig, seq_len: int) -> tuple[float, ...]:
    return tuple(unit.flops(seq_len) for unit in model_spec(model).units)


def check_layout(config: Config, ranks: int) -> None:
    """Raises UserError if the config cannot run on so many ranks, with the nearest layouts that could."""
    if not (problem := layout_problem(config, ranks)):
        return
    asked = config.parallel
    working = [other.parallel for other in variations(config, ranks) if not layout_problem(other, ranks)]
    keys = ("tp", "ep", "pp", "cp") if asked.cp > 1 else ("tp", "ep", "pp")
    working.sort(key=lambda other: sum(abs(getattr(other, key) - getattr(asked, key)) for key in keys))
    if working:
        problem += f"\nLayouts that would work on {_ranks(ranks)}:"
        for other in working[:4]:
            problem += "\n  " + " ".join(f"parallel.{key}={getattr(other, key)}" for key in keys)
    raise UserError(problem)


def variations(config: Config, ranks: int) -> Iterator[Config]:
    """The config under each tp, pp and ep that divide the ranks; and under each cp, if it asks for one."""
    degrees = divisors(ranks)
    for tp, pp, ep, cp in product(degrees, degrees, degrees, degrees if config.parallel.cp > 1 else [1]):
        if ranks % (tp * pp * cp) == 0 and ranks // pp % ep == 0:
            yield config.with_keys("parallel", tp=tp, pp=pp, ep=ep, cp=cp)


def layout_problem(config: Config, ranks: int) -> str | None:
    """The first reason why the config cannot run on so many ranks, or None if it can."""
    return next(_problems(config, ranks), None)


def _ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"


def _problems(config: Config, ranks: int) -> Iterator[str]:
    """Only the first is ever taken, so each rule may rely on those before it."""
    parallel = config.parallel
    tp, cp, pp, ep, shard_size = parallel.tp, parallel.cp, parallel.pp, parallel.ep, parallel.shard_size
    yield from _engine_problems(parallel)
    if config.train.compile and parallel.zero_stage == 3:
        yield "train.compile keeps every block's weights until backward, unlike ZeRO 3; try parallel.zero_stage=2"
    times_cp, and_context = (f" × parallel.cp={cp}", " and context") if cp > 1 else ("", "")
    if ranks % (tp * cp * pp):
        yield (
            f"parallel.tp={tp}{times_cp} × parallel.pp={pp} does not divide the {_ranks(ranks)} of this job; "
            f"launch a multiple of {tp * cp * pp}"
        )
    dp, copies = ranks // (tp * cp * pp), ranks // (tp * pp)
    if shard_size and copies % shard_size:
        yield (
            f"parallel.shard_size={shard_size} does not divide the {_ranks(copies)} of data{and_context} parallelism; "
            f"try parallel.shard_size={nearest_divisor(copies, shard_size)}"
        )
    if (sharing := (shard_size or copies) * tp) % ep:
        yield f"parallel.ep={ep} does not divide the {_ranks(sharing)} that share one stage's weights"
    if config.model.n_routed_experts % ep:
        yield f"parallel.ep={ep} does not divide model.n_routed_experts={config.model.n_routed_experts}"
    if tp > 1 and (problem := _first_tensor_problem(config.model, tp, config.precision.recipe)):
        yield problem
    if cp > 1 and (problem := context_problem(config.model, config.data.seq_len, cp, tp)):
        yield problem
    yield from _stage_problems(config)
    yield from _batch_problems(config, dp, _micro_batch_size(config, dp))


def _engine_problems(parallel: ParallelConfig) -> Iterator[str]:
    if parallel.engine == "deepspeed":
        for key, is_used in {"tp": parallel.tp > 1, "pp": parallel.pp > 1, "shard_size": parallel.shard_size}.items():
            if is_used:
                value = getattr(parallel, key)
                yield f"parallel.engine=deepspeed cannot do parallel.{key}={value}; try parallel.engine=torch"
        if parallel.ep > 1 and parallel.zero_stage == 3:
            yield "parallel.engine=deepspeed cannot do parallel.ep under ZeRO 3; try parallel.zero_stage=2"
    if parallel.splits_backward and parallel.zero_stage > 1:
        yield (
            f"parallel.schedule={parallel.schedule} delays weight gradients, so "
            f"parallel.zero_stage={parallel.zero_stage} cannot reduce them as it goes; "
            "try parallel.zero_stage=1 or parallel.schedule=interleaved"
        )


@lru_cache(256)  # the planner asks about the same few in every layout that it tries
def _first_tensor_problem(model: ModelConfig, tp: int, recipe_name: str) -> str | None:
    """Each rank needs whole heads, an equal part of each logical matrix, and whole blocks of a quantised one."""
    recipe = RECIPES[recipe_name]
    heads, sides = _what_tp_cuts(model)
    for key, count in heads:
        if count % tp:
            return f"parallel.tp={tp} does not divide {key}={count}"
    if model.vocab_size and model.vocab_size < tp:  # the vocabulary alone may be cut unevenly
        return f"parallel.tp={tp} is more than model.vocab_size={model.vocab_size}"
    for name, width, is_quantized in sides:
        if width % tp:
            return f"parallel.tp={tp} does not divide {name}, {width}"
        if is_quantized and width % (tp * recipe.block_size):
            return (
                f"parallel.tp={tp} cuts through an {recipe.weights.number_type.upper()} block: the width of {name} is "
                f"{width}, not a multiple of {tp} × {recipe.block_size} such as "
                f"{nearest_multiple(tp * recipe.block_size, width)}; or try precision.recipe={recipe.unquantized.name}"
            )
    return None


@lru_cache(32)
def _what_tp_cuts(model: ModelConfig) -> tuple[list[tuple[str, int]], list[tuple[str, int, bool]]]:
    """The distinct head counts, by key; and the distinct cut sides: name, width, and whether it may be quantised."""
    layers = _layers_by_kind(model)
    heads = [pair for layer in layers for pair in layer.tensor_parallel_heads().items()]
    sides = [
        (
            weight.cut_side or f"the cut side of {layer.path}.{weight.name}",
            width,
            weight.compute is ComputeFormat.QUANTISED,
        )
        for layer in layers
        for weight in layer.parameters()
        for width in _cut_widths(weight)
    ]
    return list(dict.fromkeys(heads)), list(dict.fromkeys(sides))


def _layers_by_kind(model: ModelConfig) -> list[LayerSpec]:
    if model.vocab_size is None:  # a layout is also checked before the tokenizer is known, and no cut here needs it
        model = model.replace(vocab_size=1)
    return sorted(model_spec(model).layers, key=lambda layer: LAYER_KINDS.index(type(layer)))


@lru_cache(256)
def context_problem(model: ModelConfig, seq_len: int, cp: int, tp: int = 1) -> str | None:
    """Why so many ranks cannot share a sequence, if they cannot. The lengths that it suggests suit `tp` too."""
    layers = _layers_by_kind(model)
    for layer in layers:
        if not layer.supports_context_parallelism():
            return (
                f"parallel.cp={cp} would give {type(layer).__name__}'s layer only a part of each sequence, and that "
                "spec does not define `context_traffic` to say that it allows for this; try parallel.cp=1"
            )
    chunk_multiple = math.lcm(*(layer.chunk_multiple for layer in layers))
    if seq_len % (2 * cp * chunk_multiple) == 0:
        return None
    step = cp * math.lcm(2 * chunk_multiple, tp)
    below = seq_len // step * step
    lengths = " or ".join(f"data.seq_len={length}" for length in (below, below + step) if length)
    each = f", each a multiple of {chunk_multiple} tokens" if chunk_multiple > 1 else ""
    return f"parallel.cp={cp} cannot cut data.seq_len={seq_len} into {2 * cp} equal chunks{each}; try {lengths}"


def _cut_widths(weight: ParameterSpec) -> list[int]:
    """The lengths that tensor parallelism cuts in a weight: the rows of each logical matrix, or the columns."""
    if weight.cut is Cut.COLUMN_PARALLEL:
        return [len(rows) for _, rows in weight.logical_matrices()]
    if weight.cut is Cut.ROW_PARALLEL:
        return [weight.columns]
    return []


def _stage_problems(config: Config) -> Iterator[str]:
    parallel, model = config.parallel, config.model
    stages, split = parallel.stages, parallel.split
    units = model.n_blocks + 2
    parts = (
        f"{units} units (the embedding, model.num_hidden_layers={model.num_hidden_layers} layers, the head, "
        f"{model.num_nextn_predict_layers} of MTP)"
    )
    if stages > units:
        keys = f"parallel.pp={parallel.pp} with parallel.schedule={parallel.schedule}"
        yield f"{keys} makes {stages} stages, but there are {parts}"
    if split and (len(split) != stages or sum(split) != units):
        even = [len(range(stage, units, stages)) for stage in range(stages)]
        yield f"parallel.split={list(split)} must share {parts} over {stages} stages, as in parallel.split={even}"


def _batch_problems(config: Config, dp: int, micro_batch_size: int) -> Iterator[str]:
    parallel, seq_len = config.parallel, config.data.seq_len
    tp, cp, pp = parallel.tp, parallel.cp, parallel.pp
    if micro_batch_size * seq_len % (tp * cp):
        times_cp, step = (f" × parallel.cp={cp}", cp * math.lcm(2, tp)) if cp > 1 else ("", tp)
        yield (
            f"parallel.tp={tp}{times_cp} does not divide a micro-batch of {micro_batch_size} × data.seq_len={seq_len} "
            f"tokens; try data.seq_len={nearest_multiple(step, seq_len)}"
        )
    at_once = dp * micro_batch_size  # the sequences in one micro-batch of every data-parallel rank
    each = f"{_ranks(dp)} of data parallelism × train.micro_batch_size={micro_batch_size}"
    # A ramp rises evenly, so if any of its sizes breaks one of these rules, one of its first sizes does.
    for size in config.train.batch_sizes[: pp**2 + pp + 2]:
        is_final = size == config.train.global_batch_size
        key = f"train.global_batch_size={size}" if is_final else f"train.batch_ramp size {size}"
        micro_batches = size // at_once
        if size % at_once:
            yield f"{key} is not a multiple of {each}; try {nearest_multiple(at_once, size)}"
        if pp > 1 and parallel.schedule == "interleaved" and micro_batches % max(1, micro_batches // pp):
            yield (
                f"interleaved cannot deal {micro_batches} micro-batches ({key}, {each}) into even rounds; "
                f"try {nearest_multiple(pp * at_once, size)}"
            )


def _micro_batch_size(config: Config, dp: int) -> int:
    """The config's, or by default the largest that is valid, up to `DEFAULT_MICRO_BATCH_TOKENS` on a rank."""
    if config.train.micro_batch_size:
        return config.train.micro_batch_size
    tp, pp = config.parallel.tp, config.parallel.pp
    largest = max(1, DEFAULT_MICRO_BATCH_TOKENS * config.parallel.cp // config.data.seq_len)
    if pp > 1:  # at least four micro-batches for each pipeline rank keep the bubble short
        largest = min(largest, max(1, config.train.batch_sizes[0] // (dp * 4 * pp)))
    # If none of those is valid, it may take a larger one for tp to divide the tokens.
    for size in (*range(largest, 0, -1), *range(largest + 1, tp + 1)):
        if not next(_batch_problems(config, dp, size), None):
            return size
    return 1
