"""The planner's closed forms for the bubble, against the trainer's schedules played through."""

import pytest

from megatrain.config.schedules import unpaired
from megatrain.parallel.actions import all_actions
from megatrain.plan.bubble import bubble_time
from megatrain.plan.search import SCHEDULES
from tests.parallel.orders import bare_layout, without_transfers


def simulate(orders, forward, dgrad, wgrad):
    """When the last rank finishes, if each action waits for its neighbour's."""
    stages = 1 + max(stage for actions in orders for _, stage, _ in actions)
    cost = {"F": forward, "B": dgrad + wgrad, "I": dgrad, "W": wgrad}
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
def test_bubble_time(schedule, pp, batches):
    batches = max(batches, 2 * pp) if schedule == "dualpipev" else batches
    orders = [unpaired(without_transfers(order)) for order in all_actions(bare_layout(schedule, pp), batches)]
    for parts in [(1, 1, 1), (1, 1.5, 0.5)]:
        estimate = batches * sum(parts) + bubble_time(schedule, pp, batches, *parts)
        exact = schedule in ("1f1b", "interleaved")
        assert estimate == pytest.approx(simulate(list(map(list, orders)), *parts), rel=1e-9 if exact else 0.05)
