"""Generates tokens from prompts of token ids, in one process or pipelined over the ranks of a job.

Every rank makes a `Generator`, which loads that rank's stage of the model. `Generator.run` allocates the KV cache. Then
rank 0 runs the scheduler (`scheduler.py`), and the other ranks run the forward passes that it announces (`ring.py`).
"""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch.nn.attention import sdpa_kernel

from megatrain.config import ModelConfig
from megatrain.errors import UserError
from megatrain.infer.cache_size import CacheSize, choose_cache_size
from megatrain.infer.frozen import load_frozen
from megatrain.infer.replay import CompiledReplayer, GraphReplayer, Replayer
from megatrain.infer.request import Request
from megatrain.infer.ring import Ring
from megatrain.infer.sampling import Sampling
from megatrain.infer.saved import SavedModel
from megatrain.infer.scheduler import Policy, Scheduler
from megatrain.infer.stage import InferenceStage
from megatrain.kernels.attention import WITHOUT_CUDNN
from megatrain.model.kv_cache import Storage
from megatrain.parallel.world import World
from megatrain.plan import split_units
from megatrain.recipes import RECIPES
from megatrain.spec.model import model_spec

# Limits on one prefill pass.
MAX_PREFILL_TOKENS = 512
MAX_PREFILL_SCORES = 1 << 27  # attention scores in one layer

FEWEST_TOKENS_CAPTURED = 32  # a shorter answer would not repay the capture of its CUDA graphs


@dataclass(frozen=True)
class Options:
    """The options of `megatrain generate` that say how to run the model. Its `--help` describes each of them."""

    speculative: bool = True
    draft_depth: int | None = None
    precision: str | None = None
    cache: str | None = None
    cache_gib: float | None = None
    batch_size: int = 32
    layers: Sequence[int] | None = None
    compile: bool = False
    cuda_graphs: bool = True


@dataclass(frozen=True)
class GenerationReport:
    """The finished requests, and how their generation went."""

    requests: list[Request]
    seconds: float
    """The time from the first prefill to the last token."""
    acceptance: list[float | None]
    """By MTP depth, the share of its drafts that were kept. None if it never drafted."""
    drafts: list[int]
    """By MTP depth, the number of its drafts."""
    tokens_per_pass: float
    """The tokens that a request gained from one decode pass, on average."""
    replays: int
    """The last stage's passes that ran as a CUDA graph or as compiled code."""
    most_running: int
    """The most requests that were admitted at once."""
    busy: list[float]
    """By stage, the share of the time that it spent computing."""

    @property
    def tokens_per_s(self) -> float:
        """The new tokens of all requests, over `seconds`."""
        return sum(len(request.new_tokens) for request in self.requests) / self.seconds


def held_units(model: ModelConfig, stage: int, stages: int, layers: Sequence[int] | None = None) -> range:
    """Returns the units that one of `stages` pipeline stages holds.

    By default the stages hold about equal weights. `layers` gives each one's number of the trunk's blocks instead. The
    first stage then also holds the embedding, and the last one the head and the MTP modules.
    """
    if layers is None:
        return split_units(model, stages)[stage]
    if len(layers) != stages or sum(layers) != model.num_hidden_layers or min(layers) < 0:
        raise UserError(
            f"--layers {','.join(map(str, layers))} must give one count for each of the {stages} ranks, "
            f"adding up to the model's {model.num_hidden_layers} layers"
        )
    later_starts = [1 + sum(layers[:earlier]) for earlier in range(1, stages)]  # unit 0 is the embedding
    edges = [0, *later_starts, model.n_blocks + 2]
    if any(start == end for start, end in pairwise(edges)):
        raise UserError("--layers leaves a middle stage with nothing; give it a layer, or start fewer ranks")
    return range(edges[stage], edges[stage + 1])


class Generator:
    """Holds this rank's stage of a model. Every rank of the job makes one, and calls `run` with the same requests."""

    def __init__(self, saved: SavedModel, world: World, options: Options) -> None:
        if options.compile and world.device.type != "cpu":
            raise UserError("--compile is for a CPU; on a GPU the decode passes are CUDA graphs, so leave it out")
        self.world = world
        self.options = options
        self.depths = _draft_depths(options, saved.model.num_nextn_predict_layers)
        config = saved.model.replace(num_nextn_predict_layers=self.depths)  # deeper MTP modules are not loaded
        stage = (world.rank - 1) % world.size  # rank 0 holds the last one
        held = held_units(config, stage, world.size, options.layers)
        self.model = load_frozen(replace(saved, model=config), world.device, options.precision, held, generates=True)
        self.trunk_units = range(held.start, min(held.stop, config.num_hidden_layers + 2))
        recipe = RECIPES[options.precision or saved.precision.recipe]
        self.cache_format = options.cache or recipe.dtype.element
        # One pass more than there are stages, so that no stage waits for work.
        self.max_in_flight = 1 if world.size == 1 else world.size + 1

    @torch.inference_mode()
    @sdpa_kernel(WITHOUT_CUDNN)  # cuDNN would build a new plan for every length of the keys
    def run(
        self,
        requests: list[Request],
        sampling: Sampling,
        vocab: int,
        eos_id: int | Collection[int] | None,
        on_tokens: Callable[[Request], None] | None = None,
    ) -> GenerationReport | None:
        """Completes the requests, in place, on rank 0. The other ranks only serve it, and return None.

        Only ids below `vocab` are drawn. Rank 0 calls `on_tokens` each time that a request has gained tokens.
        """
        rows_needed = [request.max_length + self.depths for request in requests]  # drafts are cached too
        stage = self._allocate_stage(rows_needed, self._replayer_for(requests))
        prefill_chunk = self._prefill_chunk(max(rows_needed))
        decode_tokens = min(self.options.batch_size, len(requests)) * (self.depths + 1)
        ring = Ring(self.world, stage, max(prefill_chunk, decode_tokens), self.max_in_flight)
        self.world.gather(None)  # a barrier: the clock starts once every stage is ready
        if self.world.rank != 0:
            ring.serve()
            self.world.gather(stage.busy_seconds)
            return None

        adaptive = not self.options.draft_depth
        eos_ids = frozenset([eos_id] if isinstance(eos_id, int) else eos_id or ())
        scheduler = Scheduler(ring, Policy(sampling, vocab, eos_ids, self.depths, adaptive, prefill_chunk), requests)
        start = time.perf_counter()
        for request in scheduler.run():
            if on_tokens:
                on_tokens(request)
        seconds = time.perf_counter() - start
        ring.stop()

        last_stage, *earlier_stages = self.world.gather(stage.busy_seconds)
        counts = scheduler.counts
        return GenerationReport(
            requests,
            seconds,
            acceptance=counts.acceptance,
            drafts=counts.drafted,
            tokens_per_pass=counts.tokens_per_pass,
            replays=stage.replayer.replays if stage.replayer else 0,
            most_running=counts.most_running,
            busy=[busy / seconds for busy in (*earlier_stages, last_stage)],
        )

    def _replayer_for(self, requests: list[Request]) -> type[Replayer] | None:
        if self.world.device.type == "cpu":
            return CompiledReplayer if self.options.compile else None
        repays = max(request.tokens_left for request in requests) >= FEWEST_TOKENS_CAPTURED
        return GraphReplayer if self.options.cuda_graphs and repays else None

    def _allocate_stage(self, rows_needed: list[int], replayer: type[Replayer] | None) -> InferenceStage:
        """Returns this rank's stage with a KV cache for these requests. All ranks call this together."""

        def stage_with(size: CacheSize, longest: int) -> InferenceStage:
            slots = size.slots + (replayer is not None)  # a replay's padding has a slot of its own
            storage = Storage(size.rows, slots, self.depths, self.cache_format, self.world.device)
            return InferenceStage(self.model, self.trunk_units, storage, longest)

        def bytes_of(size: CacheSize) -> int:
            return stage_with(size, longest=1).storage.nbytes

        max_running = self.max_in_flight * self.options.batch_size
        size = choose_cache_size(bytes_of, rows_needed, max_running, self.options.cache_gib, self.world)
        stage = stage_with(size, max(rows_needed))
        if replayer:
            stage.replay_with(replayer)
        return stage

    def _prefill_chunk(self, longest: int) -> int:
        """Returns how many tokens a prefill pass may have, if each of them attends to up to `longest` keys."""
        config = self.model.config
        layers = [layer for block in model_spec(config).blocks for layer in block.layers]
        heads = max(config.num_attention_heads, *(layer.score_heads for layer in layers))
        return min(MAX_PREFILL_TOKENS, max(1, MAX_PREFILL_SCORES // (heads * longest)))


def _draft_depths(options: Options, available: int) -> int:
    """Returns how many of the model's `available` MTP modules may draft."""
    if options.draft_depth and not options.speculative:
        raise UserError("--draft-depth drafts and --no-speculative does not; give only one of them")
    if (options.draft_depth or 0) > available:
        raise UserError(f"--draft-depth {options.draft_depth} is more than the model's {available} MTP modules")
    return (options.draft_depth or available) if options.speculative else 0
