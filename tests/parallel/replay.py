"""Records what the pipeline's runtime does on each rank, and replays it under the rules by which NCCL orders transfers.

Gloo matches a send with its receive whenever both have been posted. NCCL runs the transfers of one CUDA stream strictly
in turn, so a schedule that ends on Gloo can hang on NCCL. The replay is a model of those rules, not a run on NCCL.
"""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from megatrain.parallel import pipeline, transport
from megatrain.parallel.mesh import Axis


class Call(NamedTuple):
    """A rank posts a "send" or a "receive", or makes its compute stream "wait" for one that it has posted."""

    kind: str
    peer: int
    message: object


class _Identity:
    """Stands in for the objective. Each stage passes on one number."""

    def __init__(self):
        self.model = SimpleNamespace(precision=mock.MagicMock(), empty_residual=lambda *_: torch.zeros(1, 1))

    def __call__(self, batch, units, hidden):
        hidden = torch.zeros(1, 1) if hidden is None else hidden.clone()
        return hidden, hidden.sum()


class _Recorder(pipeline.StageRunner):
    """The real runtime, with `isend` and `irecv` that only take note of their calls."""

    def record(self):
        self.calls = []
        with mock.patch.object(transport, "dist", self):
            self.run()
        return self.calls

    def _carry_out(self, action):
        self.message = getattr(action, "message", None)
        super()._carry_out(action)

    def isend(self, tensor, group, group_dst):
        return self._post(Call("send", group_dst, self.message))

    def irecv(self, tensor, group, group_src):
        return self._post(Call("receive", group_src, self.message))

    def _post(self, call):
        self.calls.append(call)
        return SimpleNamespace(wait=lambda: self.calls.append(call._replace(kind="wait")))


def record(layout, micro_batches):
    """Each pipeline rank's calls in one pass. As in a run, it goes backward only if gradients are enabled."""
    pp, batches = layout.parallel.pp, [SimpleNamespace(batch=SimpleNamespace(ids=torch.zeros(1, 1)))] * micro_batches
    return [_Recorder(_Identity(), layout, Axis(rank, pp), batches).record() for rank in range(pp)]


def messages_match(ranks):
    """NCCL has no tags: the n-th send from one rank to another fills the n-th receive, whatever it was meant for."""
    sent, received = defaultdict(list), defaultdict(list)
    for rank, calls in enumerate(ranks):
        for kind, peer, message in calls:
            if kind == "send":
                sent[rank, peer].append(message)
            elif kind == "receive":
                received[peer, rank].append(message)
    return sent == received


# For each rule, the queue on which a rank puts a transfer. A send and its receive run together, and only when each is
# at the head of its queue.
RULES = {
    "independent transfers": lambda call: call.message,  # Gloo
    "a stream for each peer": lambda call: call.peer,  # NCCL, as megatrain starts it
    "one stream for the group": lambda call: "group",  # NCCL, if the group were made with `device_id`
    "transfers block compute": lambda call: "compute",  # NCCL, while it connects two ranks or loads a kernel
}


def deadlocks(ranks, rule):
    """Whether some calls wait for each other in a circle. The messages must match."""
    graph = TopologicalSorter()
    for rank, calls in enumerate(ranks):
        queues = defaultdict(list)
        for position, call in enumerate(calls):
            if call.kind == "wait":
                graph.add((rank, position), call.message)
                queues["compute"].append((rank, position))
            else:
                graph.add(call.message, *queues["compute"][-1:])  # a transfer follows the compute queued before it
                queues[RULES[rule](call)].append(call.message)
        for queue in queues.values():
            for earlier, later in pairwise(queue):
                graph.add(later, earlier)
    try:
        graph.prepare()
    except CycleError:
        return True
    return False
