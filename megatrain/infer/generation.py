"""Generation from token ids, in one process or pipelined over the ranks of a job."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch.nn.attention import sdpa_kernel

from megatrain.config import ModelConfig
from megatrain.errors import UserError
from megatrain.infer.drafting import Request
from megatrain.infer.frozen import load_frozen
from megatrain.infer.ring import Ring
from megatrain.infer.sampling import Sampling
from megatrain.infer.saved import Saved
from megatrain.infer.scheduler import Policy, Scheduler
from megatrain.infer.stage import InferenceStage
from megatrain.kernels.attention import WITHOUT_CUDNN
from megatrain.model.cache import Storage
from megatrain.parallel.world import World
from megatrain.plan import split_units

DEFAULT_NEW_TOKENS = 128
CHUNK, MOST_SCORES = 512, 1 << 27  # of a pass over prompts: its tokens, and its attention scores in one layer
CPU_CACHE_BYTES, GPU_CACHE_SHARE = 4 << 30, 0.6


@dataclass(frozen=True)
class Options:
    """As `megatrain generate --help` describes them."""

    speculative: bool = True
    draft_depth: int | None = None
    precision: str | None = None
    cache: str | None = None
    cache_gib: float | None = None
    batch_size: int = 32
    layers: Sequence[int] | None = None


@dataclass(frozen=True)
class GenerationReport:
    requests: list[Request]
    seconds: float
    acceptance: list[float | None]
    """By depth, the share of its drafts that were kept. None if it never drafted."""
    drafts: list[int]
    tokens_per_pass: float
    most_running: int
    busy: list[float]
    """By stage, the share of the time that it spent computing."""

    @property
    def tokens_per_s(self) -> float:
        return sum(len(request.new_tokens) for request in self.requests) / self.seconds


def make_requests(prompts: Sequence[Sequence[int]], max_new_tokens: int | None, context: int) -> list[Request]:
    """Without `max_new_tokens`, each gets the default or what is left of the context."""
    requests = []
    for number, ids in enumerate(prompts):
        name, room = f"prompt {number + 1}" if len(prompts) > 1 else "the prompt", context - len(ids)
        if room < (max_new_tokens or 1):
            raise UserError(
                f"{name} is too long: it has {len(ids):,} tokens, and with {max_new_tokens or 1:,} new ones it must "
                f"fit into max_position_embeddings={context:,}; "
                + (f"try --max-new-tokens {room}" if room > 0 else "shorten it")
            )
        new = min(max_new_tokens or DEFAULT_NEW_TOKENS, room)
        requests.append(Request(number, list(ids), len(ids), len(ids) + new))
    return requests


def held_units(model: ModelConfig, stage: int, stages: int, layers: Sequence[int] | None = None) -> range:
    """By default the stages hold equal weights. `layers` gives each one's blocks of the trunk instead."""
    if layers is None:
        return split_units(model, stages)[stage]
    if len(layers) != stages or sum(layers) != model.num_hidden_layers or min(layers) < 0:
        raise UserError(
            f"--layers {','.join(map(str, layers))} must give one count for each of the {stages} ranks, "
            f"adding up to the model's {model.num_hidden_layers} layers"
        )
    edges = [0, *(1 + sum(layers[:end]) for end in range(1, stages)), model.n_blocks + 2]
    if any(start == end for start, end in pairwise(edges)):
        raise UserError("--layers leaves a middle stage with nothing; give it a layer, or start fewer ranks")
    return range(edges[stage], edges[stage + 1])


class Generator:
    """Holds this rank's stage. Every rank of the job makes one, and calls `run` with the same requests."""

    def __init__(self, saved: Saved, world: World, options: Options) -> None:
        self.world, self.options, available = world, options, saved.model.num_nextn_predict_layers
        if options.draft_depth and not options.speculative:
            raise UserError("--draft-depth drafts and --no-speculative does not; give only one of them")
        if (options.draft_depth or 0) > available:
            raise UserError(f"--draft-depth {options.draft_depth} is more than the model's {available} MTP modules")
        self.depths = (options.draft_depth or available) if options.speculative else 0
        config = saved.model.replace(num_nextn_predict_layers=self.depths)
        held = held_units(config, (world.rank - 1) % world.size, world.size, options.layers)
        self.model = load_frozen(replace(saved, model=config), world.device, options.precision, held)
        self.span = range(held.start, min(held.stop, config.num_hidden_layers + 2))
        self.format = options.cache or ("fp32" if (options.precision or saved.precision.recipe) == "fp32" else "bf16")
        self.lanes = 1 if world.size == 1 else world.size + 1  # one more than the stages, so that none waits for work

    @torch.inference_mode()
    @sdpa_kernel(WITHOUT_CUDNN)  # which would build a new plan for every length of the keys
    def run(
        self,
        requests: list[Request],
        sampling: Sampling,
        vocab: int,
        eos_id: int | None,
        on_tokens: Callable[[Request], None] | None = None,
    ) -> GenerationReport | None:
        """Completes the requests on rank 0, which alone calls `on_tokens` and gets the report."""
        options, needs = self.options, [request.max_length + self.depths for request in requests]
        stage = InferenceStage(self.model, self.span, self._storage(needs), max(needs))
        heads = max(self.model.config.num_attention_heads, self.model.config.index_n_heads)
        chunk = min(CHUNK, max(1, MOST_SCORES // (heads * max(needs))))
        batch = min(options.batch_size, len(requests))
        ring = Ring(self.world, stage, max(chunk, batch * (self.depths + 1)), self.lanes)
        policy = Policy(sampling, vocab, eos_id, self.depths, not options.draft_depth, chunk)
        self.world.gather(None)  # the clock starts once every stage is ready
        if self.world.rank:
            ring.serve()
            self.world.gather(stage.busy)
            return None
        scheduler, start = Scheduler(ring, policy, requests), time.perf_counter()
        for request in scheduler.run():
            if on_tokens:
                on_tokens(request)
        seconds, counts = time.perf_counter() - start, scheduler.counts
        ring.stop()
        last, *others = self.world.gather(stage.busy)
        kept = [count / made if made else None for count, made in zip(counts.accepted, counts.drafted, strict=True)]
        per_pass = counts.decoded / counts.sequence_passes if counts.sequence_passes else 1.0
        shares = [busy / seconds for busy in (*others, last)]
        return GenerationReport(requests, seconds, kept, counts.drafted, per_pass, counts.most_running, shares)

    def _storage(self, needs: list[int]) -> Storage:
        """As much as the tightest stage can afford, and no more than the requests can use."""

        def sized(rows: int, slots: int) -> Storage:
            return Storage(rows, slots, self.depths, self.format, self.world.device)

        budget: float = CPU_CACHE_BYTES
        if self.options.cache_gib is not None:
            budget = self.options.cache_gib * 2**30
        elif self.world.device.type == "cuda":
            torch.cuda.empty_cache()
            budget = GPU_CACHE_SHARE * torch.cuda.mem_get_info(self.world.device)[0]
        base, *more = (
            InferenceStage(self.model, self.span, sized(*n), 1).storage.nbytes for n in ((1, 0), (2, 0), (1, 1))
        )
        stages = self.world.gather((budget - base, max(1, more[0] - base), more[1] - base))  # bytes: free, row, slot
        if short := [base + slot + max(needs) * row for free, row, slot in stages if free < slot + max(needs) * row]:
            raise UserError(
                f"the longest request has {max(needs):,} tokens, and its cache does not fit; "
                f"try --cache-gib {max(short) / 2**30 * 1.06:.2g}, or fewer new tokens"
            )
        most = min(len(needs), self.lanes * self.options.batch_size)
        slots = int(min([most, *(free / (slot + max(needs) * row) for free, row, slot in stages if slot)]))
        rows = min((free - slots * slot) / row for free, row, slot in stages)
        # Twice what the running requests fill, so that there is always a gap for the next.
        return sized(1 + int(min(rows, sum(needs), 2 * slots * max(needs))), slots)
