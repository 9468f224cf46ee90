"""The way that one MoE layer's tokens take to their experts' ranks, and that their sums take back.

With one hop, a token goes straight to each rank on which it chose experts. With two, it crosses the network once for
each such node, to the rank that has the same place there as its own rank has here. That rank, the *relay*, passes it
on inside the node. On the way back the relay adds up its node's results, so one sum crosses the network:

    rank (node 0, place 2) ──network──► relay (node 5, place 2) ──in the node──► ranks (node 5, places 0, 3 and 7)

Both hops are all-to-alls of the whole expert group, with no rows for the ranks that a hop leaves out. So they need no
process groups of their own, and every rank runs them in one order. One all-to-all of counts gives the sizes of both.
"""

from collections.abc import Generator, Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.exchange import CHOICES, NODE_VISITS, RANK_VISITS
from megatrain.kernels.messages import empty_message
from megatrain.parallel.mesh import Axis
from megatrain.parallel.overlap import give_way

Steps = Generator[None, None, Sequence[Tensor]]
"""The work of a transfer. It pauses once, while its rows cross the network, and returns what has arrived."""


class ExpertGroup(NamedTuple):
    """The ranks among which a layer's experts are shared out."""

    ep: Axis
    relays: int
    """The group's ranks in each node if tokens take two hops, and 1 if they take one."""
    experts_per_rank: int

    @property
    def network_peers(self) -> slice:
        """The ranks with this one's place in their nodes, which the first hop joins. With one hop, all ranks."""
        return slice(self.ep.rank % self.relays, None, self.relays)

    @property
    def node_peers(self) -> slice:
        """The ranks of this one's node, which the second hop joins."""
        first = self.ep.rank - self.ep.rank % self.relays
        return slice(first, first + self.relays)


class Hop(NamedTuple):
    """The rows that one hop sends to each rank of the group, and receives from each, on the way to the experts."""

    sent: list[int]
    received: list[int]

    @classmethod
    def among(cls, peers: slice, ranks: int, sent: list[int], received: list[int]) -> "Hop":
        """A hop that has these rows for its `peers`, and none for the rest of so many ranks."""
        hop = cls([0] * ranks, [0] * ranks)
        hop.sent[peers], hop.received[peers] = sent, received
        return hop


class Sizes(NamedTuple):
    """All that the host must know of a layer's routing."""

    hops: list[Hop]
    assignments: int
    """The choices that fall on this rank's experts."""


def read_sizes(group: ExpertGroup, counts: Tensor) -> Sizes:
    """From `counts` [2, ranks, columns] on the host: this rank's `count_visits`, and the row that each rank sent."""
    ranks, peers, place = group.ep.size, group.network_peers, group.ep.rank % group.relays
    outgoing, incoming = counts.numpy()
    hops = [Hop.among(peers, ranks, outgoing[peers, NODE_VISITS].tolist(), incoming[peers, NODE_VISITS].tolist())]
    if group.relays > 1:
        # A relay passes on the tokens of all ranks that have its place.
        sent = incoming[peers, RANK_VISITS:].sum(0)
        received = incoming[:, RANK_VISITS + place].reshape(-1, group.relays).sum(0)
        hops.append(Hop.among(group.node_peers, ranks, sent.tolist(), received.tolist()))
    return Sizes(hops, int(incoming[:, CHOICES].sum()))


class TokenRoute:
    """The way of one micro-batch through one layer, which all four of its transfers take, one at a time.

    Making it queues the exchange of counts for `expert_ids` [T, K], and on a GPU does not wait for them.
    """

    def __init__(self, group: ExpertGroup, kernels: TorchKernels, expert_ids: Tensor) -> None:
        self.group, self.kernels = group, kernels
        self._counts = expert_ids.new_empty((2, group.ep.size, RANK_VISITS + group.relays), dtype=torch.int32)
        outgoing, incoming = self._counts
        kernels.count_visits(outgoing, expert_ids, group.experts_per_rank)
        dist.all_to_all_single(incoming, outgoing, group=group.ep.group)
        # The event lets the host wait for this copy alone, and not for the kernels that are queued after it.
        self._counts_on_host = self._counts.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if expert_ids.device.type == "cuda" else None

        visits = outgoing[None, group.network_peers, NODE_VISITS]
        self._row_of_slot = [kernels.place_visits(expert_ids, 0, group.relays * group.experts_per_rank, visits)]
        """For each hop, where the rows that it starts from go in its message. The relay's is known once they arrive."""

    def wait_for_sizes(self) -> None:
        """The layer's one host sync, which must come before its first transfer."""
        if self._copied is not None:
            self._copied.synchronize()
        self.hops, self.assignments = read_sizes(self.group, self._counts_on_host)
        del self._counts_on_host

    def start_outward(self, fields: Sequence[Tensor]) -> None:
        """Starts each token's `fields` [T, any] to its experts' ranks. The first call's last field is the ids."""
        self._transfer = Transfer(self._outward(fields), fields, relayed=len(self.hops) > 1)

    def start_back(self, results: Sequence[Tensor]) -> None:
        """Starts `results`, which have a row for each that came here, back to be summed for each token."""
        results = [x.contiguous() for x in results]
        self._transfer = Transfer(self._back(results), results, relayed=len(self.hops) > 1)

    def finish(self) -> Sequence[Tensor]:
        """Waits for the transfer that was started last. Gives the fields that came here, or the tokens' sums."""
        transfer = self._transfer
        del self._transfer
        return transfer.finish()

    def _outward(self, fields: Sequence[Tensor]) -> Steps:
        for number, hop in enumerate(self.hops):
            if number == len(self._row_of_slot):
                self._row_of_slot.append(self._place_in_node(fields[-1]))
            message = self.kernels.pack(fields, self._row_of_slot[number], sum(hop.sent))
            inbox = empty_message(fields, sum(hop.received))
            fields = inbox.fields
            work = self._all_to_all(inbox.data, message.data, hop.received, hop.sent)
            if number == 0:
                yield
            work.wait()
            del message, work
        return fields

    def _place_in_node(self, expert_ids: Tensor) -> Tensor:
        """The relay's `row_of_slot`, for the ids that the first hop brought."""
        group = self.group
        first_expert = group.node_peers.start * group.experts_per_rank
        visits = self._counts[1, group.network_peers, RANK_VISITS:]
        return self.kernels.place_visits(expert_ids, first_expert, group.experts_per_rank, visits)

    def _back(self, results: Sequence[Tensor]) -> Steps:
        """Each result is a message of its own, so that none is copied to lie beside another."""
        for number, hop in reversed(list(enumerate(self.hops))):
            inboxes = [x.new_empty(sum(hop.sent), x.shape[1]) for x in results]
            works = [self._all_to_all(*pair, hop.sent, hop.received) for pair in zip(inboxes, results, strict=True)]
            if number == 0:
                yield
            while works:
                works.pop(0).wait()
            results = [self.kernels.sum_rows(inbox, self._row_of_slot[number]) for inbox in inboxes]
            del inboxes
        return results

    def _all_to_all(self, inbox: Tensor, message: Tensor, received: list[int], sent: list[int]) -> dist.Work:
        return dist.all_to_all_single(inbox, message, received, sent, self.group.ep.group, async_op=True)


class Transfer:
    """Runs a transfer's `steps`, which read `inputs`, so that the rank can compute while the rows travel.

    Making it runs the steps until the rows are on the network, and `finish` runs the rest. A relay on a GPU would then
    hold up the compute stream for the hop inside the node, so there all steps are queued at once, on a stream apart.

    The caching allocator reuses memory in the order of the stream that allocated it. That is safe in both directions:
    the inputs are held here until the compute stream has waited for the transfer, and the other stream waits for the
    compute stream before it allocates anything.
    """

    def __init__(self, steps: Steps, inputs: Sequence[Tensor], relayed: bool) -> None:
        self._steps, self._done = steps, None
        stream = _relay_stream(inputs[0].device) if relayed else None
        if stream is None:
            next(steps)
            return
        self._inputs, self._streams = inputs, torch.get_device_module(inputs[0].device)
        stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(stream):
            self._arrived = _run_to_end(steps)
        self._done = stream.record_event()

    def finish(self) -> Sequence[Tensor]:
        """Lets another micro-batch compute, then waits, and gives what has arrived."""
        give_way()
        if self._done is None:
            return _run_to_end(self._steps)
        self._streams.current_stream().wait_event(self._done)
        return self._arrived


@cache
def _relay_stream(device: torch.device) -> torch.cuda.Stream | None:
    """A GPU's stream for transfers of two hops. It has priority, so that its short kernels do not wait for long."""
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None


def _run_to_end(steps: Steps) -> Sequence[Tensor]:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value
