"""Continuous batching: admits requests, forms passes, keeps several in flight, and samples at the last stage."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from megatrain.infer.drafting import Request, catch_up, draft
from megatrain.infer.pacing import Pacer
from megatrain.infer.ring import Ring
from megatrain.infer.sampling import Sampling
from megatrain.infer.stage import Row


@dataclass(frozen=True)
class Policy:
    sampling: Sampling
    vocab: int
    """Ids from here on are never drawn."""
    eos_id: int | None
    depths: int
    adaptive: bool
    """Draft less than `depths` when that is quicker."""
    chunk: int
    """Most tokens of prompts in one pass."""


@dataclass
class Counts:
    drafted: list[int]
    accepted: list[int]
    decoded: int = 0
    """Tokens from passes after the prompt's."""
    sequence_passes: int = 0
    """Those passes, counted once for each sequence in them."""
    most_running: int = 0


@dataclass
class _Flight:
    requests: list[Request]
    rows: list[Row]
    drafts: list[list[int]]
    weights: Tensor | None = None
    decoding: bool = False
    seconds: float = 0.0
    catch_up: float = 0.0
    compilations: int = 0  # before it began
    arrive: Callable[[], Tensor | None] = field(init=False)


class Scheduler:
    def __init__(self, ring: Ring, policy: Policy, requests: list[Request]) -> None:
        self.ring, self.stage, self.policy = ring, ring.stage, policy
        self.waiting, self.ready = deque(requests), list[Request]()
        self.running: list[Request] = []  # in the order of their rows of the cache
        self.free_slots = list(range(self.stage.storage.slots))
        self.counts = Counts([0] * policy.depths, [0] * policy.depths)
        passes = max(request.max_length - request.prompt_length for request in requests)
        self.pacer = Pacer(policy.depths, passes) if policy.adaptive and policy.depths else None

    def run(self) -> Iterator[Request]:
        """Yields a request each time that it has grown."""
        flights = deque[_Flight]()
        while self.waiting or self.running:
            self._admit()
            while self.ready and len(flights) < self.ring.max_in_flight:
                with self.stage.working():
                    flights.append(flight := self._prefill() or self._decode())
                flight.arrive = self.ring.submit(flight.rows)
            flight, start = flights.popleft(), time.perf_counter()
            hidden = flight.arrive()
            with self.stage.working():
                grown = self._finish(flight, self.stage.run(flight.rows, hidden), start)
            yield from grown

    def _admit(self) -> None:
        """First come, first served, into the first gap of the cache that holds the request at its longest."""
        while self.waiting and self.free_slots:
            request, depths = self.waiting[0], self.policy.depths
            starts = [0, *(other.start + other.max_length + depths for other in self.running)]
            ends = [*(other.start for other in self.running), self.stage.spare]
            gap = next((i for i, end in enumerate(ends) if end - starts[i] >= request.max_length + depths), None)
            if gap is None:
                return
            request.slot, request.start, request.settled = self.free_slots.pop(), starts[gap], [0] * depths
            self.running.insert(gap, self.waiting.popleft())
            self.ready.append(request)
            self.counts.most_running = max(self.counts.most_running, len(self.running))

    def _prefill(self) -> _Flight | None:
        """The next chunks of as many prompts as fit into one pass, padding included."""
        requests, rows, width, chunk = [], list[Row](), 0, self.policy.chunk
        for request in self.ready:
            if request.cached < request.prompt_length:
                ids = request.tokens[request.cached : request.cached + chunk]
                if (len(rows) + 1) * max(width, len(ids)) <= chunk:
                    requests.append(request)
                    rows.append(Row(request.slot, request.start, request.cached, ids))
                    width = max(width, len(ids))
        if not requests:
            return None
        self.ready = [request for request in self.ready if request not in requests]
        return _Flight(requests, rows, [[] for _ in requests])

    def _decode(self) -> _Flight:
        share = -(-len(self.running) // self.ring.max_in_flight)
        requests, self.ready = self.ready[:share], self.ready[share:]
        flight, policy = _Flight(requests, [], [[] for _ in requests], decoding=True), self.policy
        flight.compilations = self._compilations()
        if depth := self._depth(requests):
            start = time.perf_counter()
            catch_up(self.stage, requests, depth, policy.chunk)
            caught_up = time.perf_counter()
            flight.drafts, flight.weights = draft(self.stage, requests, depth, policy.sampling, policy.vocab)
            flight.catch_up, flight.seconds = caught_up - start, time.perf_counter() - caught_up
        flight.rows = [
            Row(r.slot, r.start, r.cached, r.tokens[-1:] + d) for r, d in zip(requests, flight.drafts, strict=True)
        ]
        return flight

    def _depth(self, requests: list[Request]) -> int:
        left = [request.left for request in requests]
        depth = min(self.pacer.choose() if self.pacer else self.policy.depths, max(left) - 1)
        if self.pacer and depth:
            # The chain must first read what it has not seen, and a short answer cannot repay a long prompt.
            layers = self.stage.model.config.num_hidden_layers
            return depth if sum(request.lag(depth) for request in requests) <= layers * sum(left) else 0
        return depth

    def _finish(self, flight: _Flight, hidden: Tensor, start: float) -> list[Request]:
        """Samples for the requests whose prompts are read, and returns those."""
        width, depth = len(hidden) // len(flight.rows), len(flight.drafts[0])
        grown, wanted, places = [], list[int](), list[tuple[int, int]]()
        for i, (request, row) in enumerate(zip(flight.requests, flight.rows, strict=True)):
            request.cached += len(row.ids)
            if request.cached >= request.prompt_length:
                grown.append(request)
                wanted += range(i * width + len(row.ids) - depth - 1, i * width + len(row.ids))
                places += ((request.number, len(request.tokens) + k) for k in range(depth + 1))
        if grown:
            sampling = self.policy.sampling
            weights = sampling.weigh(self.stage.logits(hidden, wanted, self.policy.vocab))
            results = sampling.verify(weights, flight.weights, flight.drafts[: len(grown)], places)
            if flight.decoding:
                self._count(flight, [len(tokens) - 1 for tokens in results], time.perf_counter() - start)
            for request, tokens in zip(grown, results, strict=True):
                self.counts.decoded += self._extend(request, tokens) * flight.decoding
        self.ready += (request for request in flight.requests if not request.finish_reason)
        return grown

    def _count(self, flight: _Flight, accepted: list[int], seconds: float) -> None:
        depth = len(flight.drafts[0])
        self.counts.sequence_passes += len(accepted)
        for k in range(depth):
            self.counts.drafted[k] += len(accepted)
            self.counts.accepted[k] += sum(count > k for count in accepted)
        if self.pacer and flight.compilations == self._compilations():
            gain = sum(accepted) / len(accepted)
            if not self.waiting:  # then the batch lasts as long as its slowest request
                left = [request.left for request in flight.requests]
                gain = max(left) - max(n - count for n, count in zip(left, accepted, strict=True))
            self.pacer.record(depth, accepted, gain, flight.seconds + seconds, flight.catch_up)

    def _compilations(self) -> int:
        return self.stage.model.precision.kernels.compilations()

    def _extend(self, request: Request, tokens: list[int]) -> int:
        tokens = tokens[: request.left]
        if self.policy.eos_id in tokens:
            tokens, request.finish_reason = tokens[: tokens.index(self.policy.eos_id) + 1], "eos"
        elif len(tokens) == request.left:
            request.finish_reason = "length"
        request.tokens += tokens
        request.cached = len(request.tokens) - 1  # the rows of rejected drafts are simply written again
        if request.finish_reason:
            self.running.remove(request)
            self.free_slots.append(request.slot)
        return len(tokens)
