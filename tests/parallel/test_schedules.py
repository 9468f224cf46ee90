from collections import Counter
from itertools import pairwise
from unittest import mock

import pytest
import torch

from megatrain.config import load_config
from megatrain.config.layout import resolve_layout
from megatrain.config.schedules import (
    BACKWARD,
    DGRAD,
    FORWARD,
    WGRAD,
    Pair,
    computations,
    most_receive_buffers,
    unpaired,
)
from megatrain.errors import UserError
from megatrain.parallel import pipeline
from megatrain.parallel.actions import Receive, StageWork, all_actions, input_of, rank_actions
from tests.parallel.orders import bare_layout, torchs_actions, without_transfers
from tests.parallel.replay import RULES, Call, deadlocks, messages_match, record

SCHEDULES = ["1f1b", "interleaved", "zero_bubble", "dualpipev"]


def layout_of(schedule, pp, batches):
    keys = f"model.vocab_size=9 model.num_hidden_layers=40 parallel.pp={pp} parallel.schedule={schedule}"
    config = load_config([*keys.split(), f"train.global_batch_size={batches}", "train.micro_batch_size=1"])
    return resolve_layout(config, pp)


def orders(schedule, pp, batches):
    layout = layout_of(schedule, pp, batches)
    return layout, [unpaired(without_transfers(actions)) for actions in all_actions(layout, batches)]


def rules_that_deadlock(ranks):
    return [rule for rule in RULES if deadlocks(ranks, rule)]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("pp", "batches"), [(2, 4), (3, 9), (4, 5), (4, 8), (16, 24), (16, 32)])
def test_every_micro_batch_goes_forward_and_backward_through_every_stage(schedule, pp, batches):
    layout, queues = orders(schedule, pp, batches)
    work = Counter(action.kind for queue in queues for action in queue)
    assert work[FORWARD] == work[BACKWARD] + work[DGRAD] == batches * len(layout.stages)
    numbered = {kind: sorted(a[1:] for queue in queues for a in queue if a.kind is kind) for kind in (DGRAD, WGRAD)}
    assert numbered[WGRAD] == numbered[DGRAD]
    assert bool(work[WGRAD]) == (schedule in ("zero_bubble", "dualpipev"))


def test_a_number_of_micro_batches_that_a_schedule_cannot_run_is_refused():
    with pytest.raises(ValueError, match="interleaved cannot run 9 micro-batches"):
        all_actions(bare_layout("interleaved", 4), 9)


def count_receive_buffers(actions, stages):
    """The most messages at a time whose receive has been posted, and which no computation has taken yet."""
    held, most = set(), 0
    for action in unpaired(actions):
        if isinstance(action, Receive):
            held.add(action.message)
        elif isinstance(action, StageWork):
            held.discard(input_of(action, stages))
        most = max(most, len(held))
    return most


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("pp", [2, 3, 4, 5, 8])
def test_the_computations_and_pairs_are_torchs_and_hold_no_more_receive_buffers(schedule, pp):
    layout = bare_layout(schedule, pp)
    stages, compared = len(layout.stages), 0
    for batches in [3, 8, 17, 18] if pp == 8 else [*range(1, 2 * pp + 3), 4 * pp]:
        try:
            expected = torchs_actions(layout, batches)
        except ValueError:  # too few micro-batches, or uneven rounds
            continue
        for rank, (ours, torchs) in enumerate(zip(all_actions(layout, batches), expected, strict=True)):
            assert without_transfers(ours) == without_transfers(torchs), (batches, rank)
            assert count_receive_buffers(ours, stages) <= count_receive_buffers(torchs, stages), (batches, rank)
            planners = [(work.kind, work.stage // pp) for work in unpaired(without_transfers(torchs))]
            assert list(computations(schedule, pp, rank, batches)) == planners
        compared += 1
    assert compared


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("pp", [2, 3, 4, 5, 8, 16])
def test_no_schedule_deadlocks_under_nccls_ordering(schedule, pp):
    """In training and in validation, for each of these numbers of micro-batches that the schedule accepts."""
    replayed = 0
    for batches in [2 * pp] if pp == 16 else [*range(1, 2 * pp + 3), 3 * pp]:
        try:
            layout = layout_of(schedule, pp, batches)
        except UserError:
            continue
        for trains in (True, False):
            with torch.set_grad_enabled(trains):
                ranks = record(layout, batches)
            count = Counter(call.kind for calls in ranks for call in calls)
            assert count["send"] >= (1 + trains) * batches * (pp - 1)
            assert count["wait"] == count["send"] + count["receive"]
            assert messages_match(ranks) and not rules_that_deadlock(ranks), (batches, trains)
            replayed += 1
    assert replayed


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "dualpipev"])
@pytest.mark.parametrize(
    ("pp", "counts"), [(1, [1, 2, 5]), (2, [1, 2, 3, 4, 6]), (3, [2, 5, 6, 9]), (4, [7, 10]), (8, [16])]
)
def test_no_overlapped_schedule_deadlocks_with_its_expert_exchanges(schedule, pp, counts):
    layout = bare_layout(schedule, pp, ep=2)
    for batches in counts:
        ranks = record(layout, batches)
        assert messages_match(ranks) and not rules_that_deadlock(ranks), batches
        exchanges = [call for call in ranks[-1] if call.peer == f"experts {pp - 1}"]
        assert len(exchanges) == 2 * 5 * batches * len(layout.stages) // pp
        two_in_flight = any(call.kind == following.kind == "exchange" for call, following in pairwise(exchanges))
        assert two_in_flight == any(isinstance(action, Pair) for action in rank_actions(layout, pp - 1, batches))
        assert two_in_flight or batches <= (pp if schedule == "dualpipev" else 1)


def test_the_replay_finds_exchanges_out_of_order_and_one_that_waits_across_a_pipeline_transfer():
    first, second = Call("exchange", "experts", "a"), Call("exchange", "experts", "b")
    assert not messages_match([[first, second], [second, first]])
    wait = first._replace(kind="wait")
    ranks = [[first, wait, Call("send", 1, "c")], [Call("receive", 0, "c"), Call("wait", 0, "c"), first, wait]]
    assert messages_match(ranks) and rules_that_deadlock(ranks) == list(RULES)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("ep", [1, 2])
@pytest.mark.parametrize(("pp", "batches"), [(2, 8), (4, 10), (8, 24), (16, 24), (16, 32)])
def test_the_planners_bound_on_receive_buffers_is_close(schedule, ep, pp, batches):
    layout = bare_layout(schedule, pp, ep)
    most = max(count_receive_buffers(actions, len(layout.stages)) for actions in all_actions(layout, batches))
    assert 0 <= most_receive_buffers(schedule, pp, batches, layout.parallel.overlaps) - most <= 2


def test_the_replay_finds_the_deadlock_of_two_ranks_that_both_send_first():
    ranks = [
        [Call("send", 1, "a"), Call("receive", 1, "b"), Call("wait", 1, "b")],
        [Call("send", 0, "b"), Call("receive", 0, "a"), Call("wait", 0, "a")],
    ]
    assert messages_match(ranks)
    assert rules_that_deadlock(ranks) == list(RULES)[1:]  # it would end on Gloo


def test_the_replay_finds_the_deadlock_of_waiting_before_sending_under_every_rule():
    ranks = [
        [Call("receive", 1, "b"), Call("wait", 1, "b"), Call("send", 1, "a")],
        [Call("receive", 0, "a"), Call("wait", 0, "a"), Call("send", 0, "b")],
    ]
    assert rules_that_deadlock(ranks) == list(RULES)


def test_the_replay_finds_receives_posted_in_another_order_than_their_sends():
    assert not messages_match(
        [[Call("send", 1, "a"), Call("send", 1, "b")], [Call("receive", 0, "b"), Call("receive", 0, "a")]]
    )


def test_the_replay_finds_the_deadlock_of_the_real_runtime_if_it_posts_all_receives_first():
    def receives_first(*args):
        return sorted(rank_actions(*args), key=lambda action: not isinstance(action, Receive))

    with mock.patch.object(pipeline, "rank_actions", receives_first):
        ranks = record(layout_of("1f1b", 2, 4), 4)
    assert messages_match(ranks)
    assert rules_that_deadlock(ranks) == list(RULES)[1:]


def test_1f1b_holds_no_more_micro_batches_than_stages_remain():
    for rank, queue in enumerate(orders("1f1b", 4, 12)[1]):
        held = peak = 0
        for action in queue:
            held += {FORWARD: 1, BACKWARD: -1}.get(action.kind, 0)
            peak = max(peak, held)
        assert peak == 4 - rank
