"""Continuous batching: decides which requests go through the model together, and samples their tokens.

The scheduler runs on rank 0, which holds the last pipeline stage. A request waits until the KV cache has room for it,
and is then running until it finishes. A running request is either ready for a forward pass or in one.

There are two kinds of pass, and prefill goes first. A prefill pass reads chunks of prompts. A decode pass reads each
request's last token, followed by the MTP modules' drafts if there are any, and gains the accepted drafts and one token
more. Several passes are in flight at once, so that every stage of a pipeline has one to work on.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from megatrain.infer.addressing import Segment
from megatrain.infer.drafting import catch_up, draft
from megatrain.infer.pacing import Pacer
from megatrain.infer.request import Request
from megatrain.infer.ring import Ring
from megatrain.infer.sampling import Place, Sampling


@dataclass(frozen=True)
class Policy:
    """How the scheduler samples, drafts and prefills."""

    sampling: Sampling
    vocab: int
    """Ids from here on are never drawn."""
    eos_ids: frozenset[int]
    """A request ends at any of these."""
    depths: int
    """The most tokens to draft for a request in one pass."""
    adaptive: bool
    """Whether to draft fewer than `depths` when that is quicker."""
    prefill_chunk: int
    """The most tokens in a prefill pass, padding included."""


@dataclass
class DecodeCounts:
    """What the scheduler counts for the report. The two lists are by MTP depth."""

    drafted: list[int]
    accepted: list[int]
    decoded: int = 0
    """The tokens that decode passes gained."""
    sequence_passes: int = 0
    """The decode passes, each counted once for every request in it."""
    most_running: int = 0

    @property
    def acceptance(self) -> list[float | None]:
        """By depth, the share of the drafts that were kept, or None if there were no drafts."""
        return [kept / made if made else None for kept, made in zip(self.accepted, self.drafted, strict=True)]

    @property
    def tokens_per_pass(self) -> float:
        """The tokens that a request gained from a decode pass, on average."""
        return self.decoded / self.sequence_passes if self.sequence_passes else 1.0


@dataclass
class _PassInFlight:
    """A forward pass that has been formed and not yet sampled from. Its lists have one entry for each request."""

    requests: list[Request]
    segments: list[Segment]
    drafts: list[list[int]]
    draft_distributions: Tensor | None = None  # [requests, depth, vocab]
    is_decode: bool = False
    draft_seconds: float = 0.0
    catch_up_seconds: float = 0.0
    warm_ups_before: int = 0
    wait_for_input: Callable[[], Tensor | None] = field(init=False)  # of the last stage

    @property
    def depth(self) -> int:
        """How many tokens were drafted for each request."""
        return len(self.drafts[0])


class Scheduler:
    """Takes requests through the model until all have finished."""

    def __init__(self, ring: Ring, policy: Policy, requests: list[Request]) -> None:
        self.ring = ring
        self.stage = ring.stage
        self.policy = policy
        self.waiting = deque(requests)
        self.running: list[Request] = []  # in the order of their rows of the KV cache
        self.ready: list[Request] = []  # running, and in no pass
        self.free_slots = list(range(self.stage.slots))
        self.counts = DecodeCounts([0] * policy.depths, [0] * policy.depths)
        most_new_tokens = max(request.max_length - request.prompt_length for request in requests)
        self.pacer = Pacer(policy.depths, most_new_tokens) if policy.adaptive and policy.depths else None

    def run(self) -> Iterator[Request]:
        """Completes the requests, and yields one each time that it has gained tokens."""
        in_flight = deque[_PassInFlight]()
        while self.waiting or self.running:
            self._admit()
            while self.ready and len(in_flight) < self.ring.max_in_flight:
                with self.stage.working():
                    newest = self._form_prefill() or self._form_decode()
                newest.wait_for_input = self.ring.submit(newest.segments)
                in_flight.append(newest)
            oldest = in_flight.popleft()
            start = time.perf_counter()
            hidden = oldest.wait_for_input()
            with self.stage.working():
                grown = self._finish(oldest, self.stage.run(oldest.segments, hidden), start)
            yield from grown

    def _admit(self) -> None:
        """Admits requests in the order given, each into the first gap of the KV cache that holds it at its longest."""
        depths = self.policy.depths  # a request needs rows for its drafts too
        while self.waiting and self.free_slots:
            request = self.waiting[0]
            # Gap i lies before running request i, and the last gap ends at the spare row.
            starts = [0, *(other.start + other.max_length + depths for other in self.running)]
            ends = [*(other.start for other in self.running), self.stage.storage.rows - 1]
            gap = next((i for i, end in enumerate(ends) if end - starts[i] >= request.max_length + depths), None)
            if gap is None:
                return
            request.slot = self.free_slots.pop()
            request.start = starts[gap]
            request.settled = [0] * depths
            self.running.insert(gap, self.waiting.popleft())
            self.ready.append(request)
            self.counts.most_running = max(self.counts.most_running, len(self.running))

    def _form_prefill(self) -> _PassInFlight | None:
        """Takes the next chunks of as many prompts as fit into one pass, padding included. None if no prompt is due."""
        chunk = self.policy.prefill_chunk
        requests: list[Request] = []
        segments: list[Segment] = []
        width = 0
        for request in self.ready:
            if request.cached < request.prompt_length:
                ids = request.tokens[request.cached : request.cached + chunk]
                if (len(segments) + 1) * max(width, len(ids)) <= chunk:
                    requests.append(request)
                    segments.append(Segment(request.slot, request.start, request.cached, ids))
                    width = max(width, len(ids))
        if not requests:
            return None
        self.ready = [request for request in self.ready if request not in requests]
        return _PassInFlight(requests, segments, drafts=[[] for _ in requests])

    def _form_decode(self) -> _PassInFlight:
        """Takes an even share of the running requests, so that there are some for every pass in flight, and drafts."""
        share = math.ceil(len(self.running) / self.ring.max_in_flight)
        requests, self.ready = self.ready[:share], self.ready[share:]
        batch = _PassInFlight(requests, segments=[], drafts=[[] for _ in requests], is_decode=True)
        batch.warm_ups_before = self.stage.warm_ups()
        if depth := self._draft_depth(requests):
            policy = self.policy
            start = time.perf_counter()
            catch_up(self.stage, requests, depth, policy.prefill_chunk)
            caught_up = time.perf_counter()
            batch.drafts, batch.draft_distributions = draft(self.stage, requests, depth, policy.sampling, policy.vocab)
            batch.catch_up_seconds = caught_up - start
            batch.draft_seconds = time.perf_counter() - caught_up
        for request, drafts in zip(requests, batch.drafts, strict=True):
            batch.segments.append(Segment(request.slot, request.start, request.cached, [request.tokens[-1], *drafts]))
        return batch

    def _draft_depth(self, requests: list[Request]) -> int:
        """Returns how many tokens to draft for each of these requests."""
        left = [request.tokens_left for request in requests]
        depth = self.pacer.choose() if self.pacer else self.policy.depths
        depth = min(depth, max(left) - 1)  # the trunk itself gives one token
        if self.pacer and depth:
            # The MTP modules must first read what they have not seen, and a short answer cannot repay a long prompt.
            unread = sum(request.mtp_lag(depth) for request in requests)
            if unread > self.stage.model.config.num_hidden_layers * sum(left):
                return 0
        return depth

    def _finish(self, batch: _PassInFlight, hidden: Tensor, start: float) -> list[Request]:
        """Samples for each request of a pass whose prompt is now read, and returns those requests.

        `hidden` [requests · width, d] is the trunk's output, and `start` is when rank 0 began to wait for the pass.
        """
        width = len(hidden) // len(batch.segments)
        predictions = batch.depth + 1  # for each request: one to check each draft, and one more
        grown: list[Request] = []
        wanted: list[int] = []  # rows of `hidden`
        places: list[Place] = []
        for index, (request, segment) in enumerate(zip(batch.requests, batch.segments, strict=True)):
            request.cached += len(segment.ids)
            if request.cached >= request.prompt_length:
                grown.append(request)
                end = index * width + len(segment.ids)
                wanted += range(end - predictions, end)
                places += ((request.number, len(request.tokens) + ahead) for ahead in range(predictions))
        if grown:
            sampling = self.policy.sampling
            distributions = sampling.distribution(self.stage.logits(hidden, wanted, self.policy.vocab))
            results = sampling.verify(distributions, batch.draft_distributions, batch.drafts[: len(grown)], places)
            if batch.is_decode:
                self._record_decode(batch, [len(tokens) - 1 for tokens in results], time.perf_counter() - start)
            for request, tokens in zip(grown, results, strict=True):
                gained = self._extend(request, tokens)
                if batch.is_decode:
                    self.counts.decoded += gained
        self.ready += (request for request in batch.requests if not request.finish_reason)
        return grown

    def _record_decode(self, batch: _PassInFlight, accepted: list[int], trunk_seconds: float) -> None:
        """Counts each request's `accepted` drafts, and gives the pacer the pass's time unless it was a warm-up."""
        self.counts.sequence_passes += len(accepted)
        for k in range(batch.depth):
            self.counts.drafted[k] += len(accepted)
            self.counts.accepted[k] += sum(count > k for count in accepted)
        if self.pacer and batch.warm_ups_before == self.stage.warm_ups():
            passes_saved = sum(accepted) / len(accepted)
            if not self.waiting:  # then the batch lasts as long as its slowest request
                left = [request.tokens_left for request in batch.requests]
                passes_saved = max(left) - max(tokens - kept for tokens, kept in zip(left, accepted, strict=True))
            seconds = batch.draft_seconds + trunk_seconds
            self.pacer.record(batch.depth, accepted, passes_saved, seconds, batch.catch_up_seconds)

    def _extend(self, request: Request, tokens: list[int]) -> int:
        """Appends tokens to a request, up to its end, and returns how many. A finished request frees its cache."""
        tokens = tokens[: request.tokens_left]
        if ends := self.policy.eos_ids.intersection(tokens):
            tokens = tokens[: min(map(tokens.index, ends)) + 1]
            request.finish_reason = "eos"
        elif len(tokens) == request.tokens_left:
            request.finish_reason = "length"
        request.tokens += tokens
        request.cached = len(request.tokens) - 1  # the rows of rejected drafts are simply written again
        if request.finish_reason:
            self.running.remove(request)
            self.free_slots.append(request.slot)
        return len(tokens)
