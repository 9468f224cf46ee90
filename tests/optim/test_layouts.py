"""Muon and QK-clip on several ranks."""

from collections import Counter
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from megatrain.optim import muon
from megatrain.optim.owners import Holding, assign_owners
from tests.optim.reference import train_on_given_gradients
from tests.ranks import run_ranks
from tests.small import FRONTIER, assemble, new_trainer, share, small_config, worst_error

KEYS = f"{FRONTIER} optimizer.name=muon optimizer.lr=0.01 optimizer.qk_clip=0.5"
IDLE = "layers.1.mlp.experts.down_proj.weight", "layers.1.self_attn.o_proj.weight"


def _zero_some_gradients(trainer, outcome, step):
    """In the second step two experts have no gradient, and an output projection has one in its last rows alone."""
    for shard in trainer.engine.shards():
        if step == 2 and shard.name in IDLE and shard.grad is not None:
            for piece in shard.pieces(shard.grad):
                piece.data[: max(0, (48 if "experts" in shard.name else 20) - piece.row)] = 0


def _record(keys):
    """Also each batch of matrices that this rank orthogonalised."""
    shapes, orthogonalise = Counter(), muon.orthogonalise

    def counted(x, steps):
        shapes[x.shape[1:]] += len(x)
        return orthogonalise(x, steps)

    with mock.patch.object(muon, "orthogonalise", counted):
        return train_on_given_gradients(small_config(*keys.split()), edit=_zero_some_gradients) | {"shapes": shapes}


@cache
def _one_process(keys):
    return run_ranks(1, _record, keys)[0]


@pytest.mark.parametrize(
    ("ranks", "layout", "shared"),
    [
        (3, "train.global_batch_size=6", "train.global_batch_size=6"),
        (8, "parallel.tp=2 parallel.pp=2 parallel.ep=4 parallel.zero_stage=3", "optimizer.muon_split_heads=true"),
        (4, "parallel.shard_size=2 parallel.ep=2", ""),
        (2, "parallel.engine=deepspeed parallel.zero_stage=2 parallel.ep=2", ""),
        (2, "parallel.engine=deepspeed parallel.zero_stage=3", ""),
        (2, "parallel.pp=2", "train.freeze_trunk=true"),  # the first stage has no matrix to update
    ],
)
def test_on_equal_gradients_every_layout_gives_one_processs_update_and_orthogonalises_once(ranks, layout, shared):
    want, got = _one_process(f"{KEYS} {shared}"), run_ranks(ranks, _record, f"{KEYS} {shared} {layout}")
    initial, final = assemble(want["initial"]), assemble(*(rank["final"] for rank in got))  # copies must be equal
    change, expected = ({name: end[name] - initial[name] for name in end} for end in (final, assemble(want["final"])))
    error, name = worst_error(change, expected)
    assert error < 1e-5, name
    assert sum((rank["shapes"] for rank in got), Counter()) == want["shapes"]


def _bytes_sent(keys):
    trainer, sent, exchange = new_trainer(small_config(*keys.split())), [], dist.all_to_all_single
    outcome = trainer.forward_backward(share(trainer))

    def counted(inbox, outbox, received, sizes, group):
        sent.append((sum(sizes) - sizes[dist.get_rank(group)]) * outbox.itemsize)
        return exchange(inbox, outbox, received, sizes, group)

    def copy_alike(targets, sources):
        """On CUDA, mixed dtypes cost a launch for each pair, and in some releases of torch give wrong values."""
        assert len({(to.dtype, of.dtype) for to, of in zip(targets, sources, strict=True)}) == 1
        return copy(targets, sources)

    copy = torch._foreach_copy_
    with mock.patch.object(dist, "all_to_all_single", counted), mock.patch.object(torch, "_foreach_copy_", copy_alike):
        trainer.update(outcome, torch.tensor(False))
    return sent


def test_the_traffic_is_two_exchanges_in_bf16_of_the_matrices_that_no_rank_holds_whole():
    keys = "optimizer.name=muon precision.recipe=bf16 model.num_nextn_predict_layers=0 model.first_k_dense_replace=0"
    sent = run_ranks(4, _bytes_sent, f"{keys} model.hidden_size=96")
    # For each of 3 blocks: the three latents, queries, keys and values, output, router and shared expert. The routed
    # experts are whole on their ranks. A rank keeps about a quarter of each of the others.
    split = 3 * (28 * 96 + 40 * 14 + 56 * 10 + 96 * 32 + 8 * 96 + 3 * 12 * 96)
    assert all(len(exchanges) == 2 for exchanges in sent)
    assert sum(map(sum, sent)) == pytest.approx(4 * split * 3 / 4, rel=0.1)


@given(st.lists(st.tuples(st.integers(2, 9), st.integers(1, 9)), min_size=1, max_size=30), st.integers(2, 5))
def test_owners_are_balanced_to_within_one_matrix(shapes, ranks):
    matrices = {str(i): ([range(rows * ranks)], columns) for i, (rows, columns) in enumerate(shapes)}
    holdings = [
        [
            Holding(str(i), range(rank * rows, (rank + 1) * rows), range(columns), 0)
            for i, (rows, columns) in enumerate(shapes)
        ]
        for rank in range(ranks)
    ]
    owned, loads = assign_owners(matrices, holdings), [0] * ranks
    for matrix in owned:
        loads[matrix.owner] += matrix.cost
        assert sum(fragment.size for fragment in matrix.sources()) == matrix.shape[0] * matrix.shape[1]
    assert max(loads) - min(loads) <= max(matrix.cost for matrix in owned)
