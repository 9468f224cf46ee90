"""The planner's closed forms for the bubble, against the trainer's schedules played through."""

import pytest

from megatrain.config.schedules import unpaired
from megatrain.parallel.actions import all_actions, input_of, output_of
from megatrain.plan.bubble import bubble_time, unpaired_micro_batches
from megatrain.plan.search import SCHEDULES
from tests.parallel.orders import bare_layout, without_transfers


def simulate(layout, batches, forward, dgrad, wgrad, hidden):
    """When the last rank finishes, if each action waits for its inputs. A pair's results both come at its end."""
    stages, orders = len(layout.stages), list(map(without_transfers, all_actions(layout, batches)))
    cost = {"F": forward, "B": dgrad + wgrad, "I": dgrad, "W": wgrad}
    clocks, made = [0.0] * len(orders), {None: 0}
    while any(orders):
        for rank, actions in enumerate(orders):
            while actions and all(input_of(work, stages) in made for work in unpaired(actions[:1])):
                parts = unpaired([actions.pop(0)])
                start = max(clocks[rank], *(made[input_of(work, stages)] for work in parts))
                seconds = sum(cost[work.kind] for work in parts) - hidden * (len(parts) - 1)
                clocks[rank] = start + seconds * len(orders) / stages
                made |= {message: clocks[rank] for work in parts if (message := output_of(work, stages))}
    return max(clocks)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("ep", [1, 2])
@pytest.mark.parametrize(("pp", "batches"), [(2, 1), (2, 4), (3, 2), (3, 6), (4, 5), (4, 10), (5, 15), (6, 6), (8, 14)])
def test_bubble_time(schedule, ep, pp, batches):
    layout = bare_layout(schedule, pp, ep)
    hidden = 0.75 if layout.parallel.overlaps else 0
    for parts in [(1, 1, 1), (1, 1.5, 0.5)]:
        estimate = batches * sum(parts) + bubble_time(schedule, pp, batches, *parts)
        estimate -= hidden * (batches - unpaired_micro_batches(schedule, pp, batches))
        exact = schedule in ("1f1b", "interleaved")
        assert estimate == pytest.approx(simulate(layout, batches, *parts, hidden), rel=1e-9 if exact else 0.05)
