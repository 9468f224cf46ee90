"""The pipeline schedules of torch.distributed.pipelining (private API), as the oracle of ours."""

from types import SimpleNamespace

from megatrain.config.layout import Layout
from megatrain.config.schedules import ComputeKind, Pair
from megatrain.parallel.actions import Message, Receive, Send, StageWork
from megatrain.schema.parallel import ParallelConfig

TORCHS_CLASSES = {
    "interleaved": "ScheduleInterleaved1F1B",
    "zero_bubble": "ScheduleZBVZeroBubble",
    "dualpipev": "ScheduleDualPipeV",
}


def bare_layout(schedule, pp, ep=1):
    """A layout with one unit in each stage, and no model. With `ep` > 1, it overlaps if its schedule can."""
    parallel = ParallelConfig(pp=pp, schedule=schedule, ep=ep)
    return Layout(parallel, 1, 1, tuple(range(stage, stage + 1) for stage in range(parallel.stages)))


def without_transfers(actions):
    return [action for action in actions if not isinstance(action, Send | Receive)]


def torchs_actions(layout, micro_batches):
    """Each rank's computations and receives as torch orders them, in our types. Its sends are left out."""
    orders = _torchs_orders(layout, micro_batches)
    translated = ([_translate(action, layout) for action in orders[rank]] for rank in range(layout.parallel.pp))
    return [[action for action in actions if action is not None] for actions in translated]


def _torchs_orders(layout, micro_batches):
    from torch.distributed.pipelining import schedules  # a second of imports

    pp, stages = layout.parallel.pp, len(layout.stages)
    if layout.parallel.schedule == "1f1b":
        # torch runs this one as a loop, with no list. By its definition, a stage's backward trails its forward by the
        # number of later stages.
        orders = {stage: [] for stage in range(pp)}
        for stage, order in orders.items():
            for step in range(micro_batches + pp):
                for kind, batch in [(schedules.FORWARD, step), (schedules.FULL_BACKWARD, step - (pp - 1 - stage))]:
                    if 0 <= batch < micro_batches:
                        order.append(schedules._Action(stage, kind, batch))
        return schedules._add_send_recv(orders, layout.pipeline_rank, stages)
    stand_ins = [
        SimpleNamespace(stage_index=stage, num_stages=stages, group_size=pp, group_rank=0, submod=None)
        for stage in range(stages)
        if layout.pipeline_rank(stage) == 0
    ]
    schedule = getattr(schedules, TORCHS_CLASSES[layout.parallel.schedule])(stand_ins, micro_batches)
    return schedule.pipeline_order_with_comms


def _translate(action, layout):
    if action.sub_actions:
        return Pair(*(_translate(part, layout) for part in action.sub_actions))
    kind, stage, batch = action.computation_type.value, action.stage_index, action.microbatch_index
    if kind in list(ComputeKind):
        return StageWork(ComputeKind(kind), stage, batch)
    if kind == "RECV_F":
        return Receive(Message("residual", stage, batch), layout.pipeline_rank(stage - 1))
    if kind == "RECV_B":
        return Receive(Message("gradient", stage, batch), layout.pipeline_rank(stage + 1))
    return None
