"""The order of a rank's computations and transfers, from torch.distributed.pipelining (private API).

Its orders are used but not its runtime, which keeps a receive buffer for every micro-batch of the step, and
reshards weights while their delayed gradients are still to come.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from megatrain.config.layout import Layout
from megatrain.private_api import require_private_api

_CLASSES = {"interleaved": "Interleaved1F1B", "zero_bubble": "ZBVZeroBubble", "dualpipev": "DualPipeV"}
_KINDS = {"F": "forward", "B": "backward", "I": "backward_input", "W": "backward_weight"}
_KINDS |= {"SEND_F": "send_hidden", "RECV_F": "receive_hidden", "SEND_B": "send_grad", "RECV_B": "receive_grad"}


class Action(NamedTuple):
    kind: str
    stage: int
    batch: int


@cache
def rank_order(layout: Layout, rank: int, batches: int) -> list[Action]:
    """Two ranks meet their transfers in the same order, as NCCL requires."""
    pp, stages = layout.parallel.pp, len(layout.stages)
    if pp == 1:
        return [Action(_KINDS[kind], 0, batch) for kind, batch in _one_forward_one_backward(0, batches)]

    from torch.distributed.pipelining import schedules as pipelining  # a second of imports

    require_private_api("torch", pipelining, "_Action.computation_type", "_Action.sub_actions")
    if stages == pp:
        require_private_api("torch", pipelining, "FORWARD", "FULL_BACKWARD", "_add_send_recv")
        kinds = {"F": pipelining.FORWARD, "B": pipelining.FULL_BACKWARD}
        steps = {stage: _one_forward_one_backward(pp - 1 - stage, batches) for stage in range(pp)}
        orders: Any = {s: [pipelining._Action(s, kinds[kind], batch) for kind, batch in steps[s]] for s in steps}
        order = pipelining._add_send_recv(orders, layout.pipeline_rank, stages)[rank]
    else:
        stand_ins = [
            SimpleNamespace(stage_index=stage, num_stages=stages, group_size=pp, group_rank=rank, submod=None)
            for stage in range(stages)
            if layout.pipeline_rank(stage) == rank
        ]
        name = f"Schedule{_CLASSES[layout.parallel.schedule]}"
        require_private_api("torch", pipelining, name)
        schedule = getattr(pipelining, name)(stand_ins, batches)
        require_private_api("torch", schedule, "pipeline_order_with_comms")
        order = schedule.pipeline_order_with_comms[rank]
    parts: list[Any] = [part for action in order for part in action.sub_actions or [action]]
    named = ((part.computation_type.value, part) for part in parts)
    return [Action(_KINDS[kind], part.stage_index, part.microbatch_index) for kind, part in named if kind in _KINDS]


def _one_forward_one_backward(later_stages: int, batches: int) -> list[tuple[str, int]]:
    steps = (step for n in range(batches + later_stages) for step in (("F", n), ("B", n - later_stages)))
    return [(kind, batch) for kind, batch in steps if 0 <= batch < batches]
