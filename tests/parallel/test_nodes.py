"""The two hops of the expert exchange: when they are taken, what they carry, and that they change no result."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatrain.config.layout import resolve_layout
from megatrain.kernels.definitions import TorchKernels
from megatrain.parallel.launchers import common_node_size
from megatrain.parallel.mesh import Axis, Mesh
from megatrain.parallel.routes import ExpertGroup, TokenRoute
from megatrain.parallel.world import join
from megatrain.recipes import RECIPES
from megatrain.spec.routing import relays_in_node
from tests.parallel.equivalence import assert_matches_one_process
from tests.ranks import run_ranks
from tests.small import assemble, new_trainer, share, small_config, snapshot
from tests.streams import RaceDetector, Stream, fsdp_streams

RANKS, EXPERTS_PER_RANK, TOP_K = 6, 2, 3


@pytest.mark.parametrize(
    ("local_ranks", "ep", "relays"),
    [
        ("0123 0123", 8, 4),
        ("01 01 01 01", 4, 2),
        ("0123 0123", 4, 1),  # each group lies in one node
        ("0 0 0 0", 4, 1),  # one rank in each node
        ("012345 012345", 4, 1),  # only the middle group straddles two nodes
        ("0123 0123 0123", 6, 1),  # each group straddles two nodes unevenly
        ("0123 01 01", 8, 1),  # unequal nodes
        ("01 0123 01", 8, 1),
        ("0123 0123 01", 10, 1),
        ("0 0 1 1", 4, 1),  # ranks dealt to the nodes in turn
    ],
)
def test_two_hops_need_groups_of_whole_and_equal_nodes(local_ranks, ep, relays):
    assert relays_in_node(ep, common_node_size([int(digit) for digit in local_ranks.replace(" ", "")])) == relays


def _relays_under_launchers():
    found = []
    with join() as world:
        for local_ranks, keys in (("0101", []), ("0100", []), ("0123", ["parallel.node_size=2"])):
            os.environ["LOCAL_RANK"] = local_ranks[world.rank]
            found.append(Mesh(resolve_layout(small_config("parallel.ep=4", *keys), 4), world).relays)
    return found


def test_all_ranks_agree_on_the_launchers_nodes_unless_the_config_gives_them():
    assert run_ranks(4, _relays_under_launchers) == [[2, 1, 2]] * 4


def _tokens(rank, experts):
    """A rank's tokens, each of which holds its own number, and their choices among these experts. Rank 1 has none."""
    count, generator = 0 if rank == 1 else 20 + rank, torch.Generator().manual_seed(rank)
    choices = torch.rand(count, len(experts), generator=generator).topk(TOP_K).indices
    return 100.0 * rank + torch.arange(count)[:, None].expand(-1, 5), torch.tensor(experts)[choices]


def _there_and_back(backend, cases):
    """For each case: the rows and ids that came here, the sums that came back, and the rows sent to each rank."""
    kernels = TorchKernels(RECIPES["fp32"])
    if backend == "triton":
        from megatrain.kernels.triton.backend import TritonKernels

        kernels = TritonKernels(RECIPES["fp32"])
    rank, found = dist.get_rank(), []
    for relays, experts in cases:
        x, expert_ids = _tokens(rank, experts)
        group = ExpertGroup(Axis(rank, RANKS, dist.group.WORLD), relays, EXPERTS_PER_RANK)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all:
            route = TokenRoute(group, kernels, expert_ids)
            route.wait_for_sizes()
            route.start_outward([x, expert_ids])
            rows, ids = route.finish()
            route.start_back([rows * 2**rank])
            (sums,) = route.finish()
        sent = torch.tensor([call.args[3] for call in all_to_all.call_args_list[1:]]).sum(0)
        found.append((rows.clone(), ids.long(), route.assignments, sums, sent))
    return found


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_each_token_reaches_its_ranks_and_crosses_to_each_node_once(backend):
    everywhere, on_two_ranks = list(range(12)), [6, 7, 10, 11]  # then a node, and a rank of another, receive nothing
    cases = [(3, everywhere), (2, on_two_ranks), (3, on_two_ranks), (1, everywhere)]
    by_case = zip(*run_ranks(RANKS, _there_and_back, backend, cases), strict=True)
    for (relays, experts), ranks in zip(cases, by_case, strict=True):
        tokens = [_tokens(rank, experts) for rank in range(RANKS)]
        every_x, every_id = (torch.cat(parts) for parts in zip(*tokens, strict=True))
        crossings = expected_crossings = 0
        for rank, (rows, ids, assignments, sums, sent) in enumerate(ranks):
            is_here = every_id // EXPERTS_PER_RANK == rank
            order = rows[:, 0].argsort()
            assert torch.equal(rows[order], every_x[is_here.any(1)])
            assert torch.equal(ids[order], every_id[is_here.any(1)])
            assert assignments == is_here.sum()

            x, expert_ids = tokens[rank]
            owners = [set(row) for row in (expert_ids // EXPERTS_PER_RANK).tolist()]
            assert torch.equal(sums, x * torch.tensor([sum(2**owner for owner in each) for each in owners])[:, None])
            crossings += sent[torch.arange(RANKS) // relays != rank // relays].sum()
            expected_crossings += sum(len({owner // relays for owner in each} - {rank // relays}) for each in owners)
        assert crossings == 2 * expected_crossings > 0  # there and back


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, "ep=4 node_size=2 train.recompute=blocks"),
        (4, "ep=4 node_size=2 engine=deepspeed zero_stage=2"),
        (8, "ep=4 node_size=2 tp=2 pp=2 schedule=dualpipev"),
    ],
)
def test_two_hops_match_one_process(ranks, layout):
    assert_matches_one_process(ranks, layout)


def _with_and_without_a_relay_stream(config):
    """The races, whether the relay's stream had work, and the gradients of both runs."""
    detector, stream, gradients = RaceDetector(), Stream(), []
    with fsdp_streams(detector), detector:
        for relay_stream in (stream, None):
            with mock.patch("megatrain.parallel.routes._relay_stream", return_value=relay_stream):
                trainer = new_trainer(config)
                trainer.forward_backward(share(trainer))
                gradients.append(snapshot(trainer, grads=True))
    return detector.races, stream in detector.streams, *gradients


def test_a_gpus_relay_stream_races_with_no_other_and_changes_no_bit():
    keys = "parallel.ep=4 parallel.node_size=2 precision.recipe=mxfp8 train.micro_batch_size=1"
    config = small_config(*keys.split(), "model.num_hidden_layers=2", "model.num_nextn_predict_layers=0")
    races, used, with_stream, without = zip(*run_ranks(4, _with_and_without_a_relay_stream, config), strict=True)
    assert not any(races), [list(each) for each in races]
    assert all(used)
    torch.testing.assert_close(assemble(*with_stream), assemble(*without), rtol=0, atol=0)
