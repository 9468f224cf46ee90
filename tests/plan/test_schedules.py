"""The planner's schedules against the trainer's."""

import pytest

from megatrain.config.layout import Layout
from megatrain.parallel.schedules import rank_order
from megatrain.plan.schedules import idle_time, order
from megatrain.plan.search import SCHEDULES
from megatrain.schema.parallel import ParallelConfig

LETTERS = {"forward": "F", "backward": "B", "backward_input": "I", "backward_weight": "W"}


def trainers_orders(schedule, pp, batches):
    parallel = ParallelConfig(pp=pp, schedule=schedule)
    layout = Layout(parallel, 1, 1, tuple(range(stage, stage + 1) for stage in range(parallel.stages)))
    orders = [rank_order(layout, rank, batches) for rank in range(pp)]
    return [[(LETTERS[a.kind], a.stage, a.batch) for a in actions if a.kind in LETTERS] for actions in orders]


def simulate(orders, forward, to_input, to_weight):
    """When the last rank finishes, if each action waits for its neighbour's."""
    stages = 1 + max(stage for actions in orders for _, stage, _ in actions)
    cost = {"F": forward, "B": to_input + to_weight, "I": to_input, "W": to_weight}
    clocks, ended = [0.0] * len(orders), {}
    while any(orders):
        for rank, actions in enumerate(orders):
            while actions:
                kind, stage, batch = actions[0]
                way = kind.replace("I", "B")
                source = stage - 1 if way == "F" else stage + 1
                if way != "W" and 0 <= source < stages and (way, source, batch) not in ended:
                    break
                ready = 0 if way == "W" else ended.get((way, source, batch), 0)
                clocks[rank] = ended[way, stage, batch] = max(clocks[rank], ready) + cost[kind] * len(orders) / stages
                actions.pop(0)
    return max(clocks)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("pp", "batches"), [(2, 1), (2, 4), (3, 2), (3, 6), (4, 5), (4, 10), (5, 15)])
def test_orders_and_idle_time(schedule, pp, batches):
    batches = max(batches, 2 * pp) if schedule == "dualpipev" else batches
    orders = trainers_orders(schedule, pp, batches)
    for rank, actions in enumerate(orders):
        assert order(schedule, pp, rank, batches) == tuple((kind, stage >= pp) for kind, stage, _ in actions)
    for parts in [(1, 1, 1), (1, 1.5, 0.5)]:
        estimate = batches * sum(parts) + idle_time(schedule, pp, batches, *parts)
        exact = schedule in ("1f1b", "interleaved")
        assert estimate == pytest.approx(simulate(list(map(list, orders)), *parts), rel=1e-9 if exact else 0.05)
