"""Records what the pipeline's runtime does on each rank, and replays it under the rules by which NCCL orders transfers.

Gloo matches a send with its receive whenever both have been posted. NCCL runs the transfers of one CUDA stream strictly
in turn, so a schedule that ends on Gloo can hang on NCCL. The replay is a model of those rules, not a run on NCCL.

With expert parallelism, each stage also makes the exchanges of a MoE block with the other ranks of its stage.
"""

from collections import defaultdict
from contextlib import nullcontext
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from megatrain.parallel import pipeline, transport
from megatrain.parallel.mesh import Axis
from megatrain.parallel.overlap import give_way


class Call(NamedTuple):
    """A rank posts a "send", a "receive" or an "exchange", or makes its compute stream "wait" for one of those."""

    kind: str
    peer: object  # a rank, or for an exchange the group
    message: object


class _Identity:
    """Stands in for the objective. Each stage passes on one number, and calls `exchange` as a MoE block would."""

    def __init__(self, exchange):
        self.exchange = exchange
        self.model = SimpleNamespace(
            precision=SimpleNamespace(defer_weight_gradients=lambda **_: nullcontext([])),
            empty_residual=lambda *_: torch.zeros(1, 1),
        )

    def __call__(self, batch, units, hidden):
        hidden = torch.zeros(1, 1, requires_grad=True).clone() if hidden is None else hidden.clone()
        self.exchange((units.start, batch.number, "counts"), gives_way=False)
        for transfer in ("dispatch", "combine"):
            name = units.start, batch.number, transfer
            self.exchange(name)
            if (hidden := hidden.clone()).requires_grad:
                hidden.register_hook(lambda _, name=name: self.exchange((*name, "gradient")))
        return hidden, hidden.sum()


class _Recorder(pipeline.StageRunner):
    """The real runtime, with `isend` and `irecv` that only take note of their calls.

    Ranks are numbered as in a run: the `ep` ranks of a stage are neighbours, and each is in a pipeline of its own.
    """

    def __init__(self, layout, rank, batches):
        pp_rank, self.pipeline = divmod(rank, layout.parallel.ep)
        super().__init__(_Identity(self._exchange), layout, Axis(pp_rank, layout.parallel.pp), batches)

    def record(self):
        self.calls = []
        with mock.patch.object(transport, "dist", self):
            self.run()
        return self.calls

    def _carry_out(self, action):
        self.message = getattr(action, "message", None)
        super()._carry_out(action)

    def isend(self, tensor, group, group_dst):
        return self._post(Call("send", self._rank(group_dst), (self.pipeline, self.message)))

    def irecv(self, tensor, group, group_src):
        return self._post(Call("receive", self._rank(group_src), (self.pipeline, self.message)))

    def _rank(self, pp_rank):
        return pp_rank * self.layout.parallel.ep + self.pipeline

    def _exchange(self, name, gives_way=True):
        if self.layout.parallel.ep > 1:
            work = self._post(Call("exchange", f"experts {self.pp.rank}", name))
            if gives_way:
                give_way()
            work.wait()

    def _post(self, call):
        self.calls.append(call)
        return SimpleNamespace(wait=lambda: self.calls.append(call._replace(kind="wait")))


def record(layout, micro_batches):
    """Each rank's calls in one pass. As in a run, it goes backward only if gradients are enabled."""
    batch = SimpleNamespace(ids=torch.zeros(1, 1))
    batches = [SimpleNamespace(batch=batch, number=number) for number in range(micro_batches)]
    return [_Recorder(layout, rank, batches).record() for rank in range(layout.parallel.pp * layout.parallel.ep)]


def messages_match(ranks):
    """NCCL has no tags: the n-th send from one rank to another fills the n-th receive, whatever it was meant for.

    Likewise, the n-th exchanges of a group's ranks meet.
    """
    sent, received, exchanged = defaultdict(list), defaultdict(list), defaultdict(dict)
    for rank, calls in enumerate(ranks):
        for kind, peer, message in calls:
            if kind == "send":
                sent[rank, peer].append(message)
            elif kind == "receive":
                received[peer, rank].append(message)
            elif kind == "exchange":
                exchanged[peer].setdefault(rank, []).append(message)
    return sent == received and all(len(set(map(tuple, group.values()))) == 1 for group in exchanged.values())


# For each rule, the queue on which a rank puts a transfer. A send and its receive run together, and only when each is
# at the head of its queue. So do all ranks' parts of an exchange.
RULES = {
    "independent transfers": lambda call: call.message,  # Gloo
    "a stream for each peer": lambda call: call.peer,  # NCCL, as megatrain starts it
    "one stream for the group": lambda call: call.kind == "exchange",  # NCCL, if groups were made with `device_id`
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
