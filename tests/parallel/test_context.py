"""Context parallelism gives one process's gradients, and none of the faults that other trainers have shipped with it.

Each comparison covers every gradient, the losses, the experts' loads, a validation and the updated weights. Its
sequences have documents that start on a chunk's first token and on its last, and one that spans three chunks. So it
fails on a loss that is off by the number of ranks, on positions that start at 0 on every rank, on targets that are
shifted after sharding, and on a gradient that is wrong on some ranks only.
"""

from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from megatrain.kernels import attention, document_mask
from megatrain.kernels.delta_rule import recurrent, states_before
from megatrain.model.batch import IGNORE, Batch
from megatrain.model.context_parallel import ContextParallel
from megatrain.model.convolution import earlier
from megatrain.model.layers.delta_attention import _delta_rule_across_ranks
from megatrain.parallel.context import ContextProcessGroup
from megatrain.parallel.mesh import Axis
from tests.parallel.context_costs import one_of
from tests.parallel.equivalence import assert_matches_one_process_in_fp64, assert_matches_under_cp
from tests.parallel.fp64 import in_fp64
from tests.parallel.test_frontier import _losses_of_the_preset
from tests.ranks import run_ranks
from tests.small import (
    ENGRAM,
    FRONTIER,
    LINEAR,
    SPARSE,
    assemble,
    new_trainer,
    relative_error,
    share,
    small_config,
    snapshot,
)

MUON = "optimizer.name=muon optimizer.qk_clip=0.5"
TWO_STEPS = "train.steps=2"  # Engram's filters start at zero, so in one step no gradient passes through them


@pytest.mark.parametrize(
    ("cp", "ranks", "layout", "keys"),
    [
        (4, 4, "train.recompute=blocks", f"{MUON} data.mask_documents=false"),
        (2, 4, "pp=2 ep=2 schedule=dualpipev train.micro_batch_size=1", ""),
        (2, 2, "engine=deepspeed zero_stage=2 train.recompute=projections", "model.q_lora_rank=null"),
        (2, 2, "zero_stage=3", f"{SPARSE} train.indexer_stage=warmup"),
    ],
)
def test_it_matches_one_process(cp, ranks, layout, keys):
    assert_matches_under_cp(keys, cp, layout, ranks)


def test_sparse_attention_delta_attention_and_engram_match_one_process():
    assert_matches_under_cp(f"{FRONTIER} {TWO_STEPS} optimizer.qk_clip=0.5", 2, "tp=2 ep=2", 4, fp64=True)


def test_chunks_of_one_token_match_one_process():
    """Convolutions reach over many chunks, and MTP's padding fills some. With one key, the indexer's loss is 0."""
    assert_matches_under_cp(f"{FRONTIER} {TWO_STEPS} data.seq_len=8 model.index_topk=1", 4, "zero_stage=2", fp64=True)


LAYERS = {"latent": "", "sparse": SPARSE, "delta": LINEAR, "engram": f"{ENGRAM} {TWO_STEPS}"}
PARTNERS = {"": 1, "ep=2": 1, "tp=2": 2, "pp=2": 2, "zero_stage=3": 2, "engine=deepspeed zero_stage=3": 1}


@pytest.mark.manual
@pytest.mark.parametrize(("layer", "cp", "partner"), list(product(LAYERS, (2, 4), PARTNERS)))
def test_each_layer_matches_one_process_with_each_other_kind(layer, cp, partner):
    assert_matches_under_cp(LAYERS[layer], cp, partner, cp * PARTNERS[partner])


@pytest.mark.manual
@pytest.mark.parametrize(
    ("ranks", "layout", "keys"),
    [
        (4, "shard_size=1", ""),
        (4, "shard_size=2 ep=2 zero_stage=2", MUON),
        (4, "pp=2 schedule=zero_bubble", "model.tie_word_embeddings=true model.mtp_style=parallel"),
        (4, "engine=deepspeed ep=4", ""),
        (2, "", "train.freeze_trunk=true"),
        (2, "train.compile=true", "model.num_hidden_layers=2 model.num_nextn_predict_layers=0"),
        (8, "tp=2 pp=2 ep=4 node_size=2 schedule=interleaved train.recompute=blocks", MUON),
    ],
)
def test_further_layouts_match_one_process(ranks, layout, keys):
    assert_matches_under_cp(keys, 2, layout, ranks)


def test_a_rank_has_an_early_chunk_and_a_late_one():
    shares = [ContextParallel.zigzag(one_of(2, rank), "cpu") for rank in (0, 1)]
    assert [share.positions(4, "cpu").tolist() for share in shares] == [[0, 1, 6, 7], [2, 3, 4, 5]]


def test_chunks_are_dealt_by_their_keys_in_their_documents():
    """Documents of 6 and 2 tokens make chunks of 3, 7, 11 and 3 pairs. Zigzag would give the ranks 6 and 18."""
    shares = [ContextParallel.by_cost(one_of(2, rank), torch.tensor([[0] * 6 + [1] * 2]), 2) for rank in (0, 1)]
    assert [share.positions(4, "cpu").tolist() for share in shares] == [[4, 5, 6, 7], [0, 1, 2, 3]]


@pytest.mark.parametrize("seed", range(20))
def test_any_deal_gives_each_token_to_one_rank_in_order_and_within_the_hosts_bound(seed):
    torch.manual_seed(seed)
    size, chunks, chunk, sequences = (int(torch.randint(low, 7, ())) for low in (2, 2, 1, 1))
    length = chunks * chunk
    documents = (torch.rand(sequences, size * length) < torch.rand(()) / 2).cumsum(1)
    shares = [ContextParallel.by_cost(one_of(size, rank), documents, chunks) for rank in range(size)]
    positions = torch.stack([share.positions(length, "cpu") for share in shares])
    assert positions.flatten().sort().values.tolist() == list(range(size * length))
    assert (positions.diff() > 0).all()
    assert (positions <= torch.tensor([share.latest_positions(length) for share in shares])).all()


def test_sequences_long_enough_for_many_chunks_match_one_process():
    """In FP64: among so many tokens, some lie where the root in Engram's gate is steep, and magnifies any rounding."""
    keys = f"{ENGRAM} {LINEAR} {TWO_STEPS} train.global_batch_size=2"
    keys += " data.seq_len=768 model.max_position_embeddings=768"
    assert_matches_one_process_in_fp64(2, "cp=2", keys)


@pytest.mark.parametrize("runs", [2, 3, 5, 8, 12])
def test_the_scan_in_pairs_gives_the_states_of_one_run_after_another(runs):
    maps = torch.randn(3, runs, 4, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(runs))
    states = [torch.zeros(3, 4, 4, dtype=torch.float64)]
    for each in maps.unbind(1)[:-1]:
        states.append(each[..., :4] + each[..., 4:] @ states[-1])
    assert relative_error(states_before(maps), torch.stack(states, 1)) < 1e-13


def _rule_over_dealt_chunks():
    """The errors of this rank's outputs and gradients. Two sequences of two heads do not divide among three ranks."""
    group = ContextProcessGroup(Axis(dist.get_rank(), 3, dist.group.WORLD))
    ranks = ContextParallel(group, torch.tensor([[0, 4, 5], [2, 3, 8], [1, 6, 7]]), is_zigzag=False)
    q, k, v, g, grad = torch.randn(5, 2, 18, 2, 4, generator=torch.Generator().manual_seed(0))
    whole = [x.requires_grad_() for x in (q, F.normalize(k, dim=-1), v, -0.05 * g.abs(), 0.3 * g[..., 0].sigmoid())]
    own = [ranks.by_chunk(ranks.own(x.detach())).requires_grad_() for x in whole]
    want, got = recurrent(*whole, torch.zeros(2, 2, 4, 4))[0], _delta_rule_across_ranks(tuple(own), ranks)
    wanted = want, *torch.autograd.grad(want, whole, grad)
    found = got, *torch.autograd.grad(got, own, ranks.by_chunk(ranks.own(grad)))
    return [relative_error(a, ranks.by_chunk(ranks.own(b))) for a, b in zip(found, wanted, strict=True)]


def test_delta_attentions_memory_passes_through_chunks_in_any_deal():
    assert max(map(max, run_ranks(3, _rule_over_dealt_chunks))) < 1e-5


def test_queries_are_placed_at_their_own_positions_and_not_at_the_first_keys():
    q, k, v = torch.zeros(1, 1, 2, 1), torch.zeros(1, 1, 4, 1), torch.arange(4.0).view(1, 1, 4, 1)
    mask = document_mask(torch.zeros(1, 4).long(), torch.tensor([2, 3]))
    assert attention(q, k, v, 1.0, mask).flatten().tolist() == [1.0, 1.5]
    with pytest.raises(AssertionError, match="only a mask"):
        attention(q, k, v, 1.0)


def _worked_values():
    model = new_trainer(small_config("parallel.cp=2")).model
    whole = Batch.from_samples(torch.arange(10, 19)[None], 1)
    context, x = model.context(whole), torch.arange(1.0, 9).view(1, 8, 1)
    ranks = context.context_parallel

    def four_taps(x, documents):
        return sum(earlier(x, lag, documents) for lag in range(4))

    # Memories of one number, which each token quarters before it adds half of its value.
    values = torch.tensor([4.0, 8, 2, 6, 0, 0, 0, 0]).view(1, 8, 1, 1)
    ones, half = torch.ones_like(values), torch.full((1, 8, 1), 0.5)
    inputs = ones, ones, values, (ones / 2).log(), half
    chunks = tuple(ranks.own(each).view(2, 2, *each.shape[2:]) for each in inputs)
    memories = ranks.gather(_delta_rule_across_ranks(chunks, ranks).reshape(1, 4, 1, 1))
    assert relative_error(memories, recurrent(*inputs, torch.zeros(1, 1, 1, 1))[0]) < 1e-6
    return {
        "future ids": context.future_ids[0, ~context.padding[1]].tolist(),
        "targets": ranks.own(whole.targets, dim=2)[:, 0].tolist(),
        "convolution": ranks.gather(context.look_back(four_taps, ranks.own(x), 3)).flatten().tolist(),
        "memory": memories[0, 3].item(),
    }


def test_two_ranks_give_the_worked_values():
    first, _ = run_ranks(2, _worked_values)
    assert first["future ids"] == [11, 12, 17]  # a shift within the rank's tokens would give 11, 16, 17, 10
    assert first["targets"] == [[11, 12, 17, 18], [12, 13, 18, IGNORE]]
    assert first["convolution"] == [1, 3, 6, 10, 14, 18, 22, 26]
    assert first["memory"] == pytest.approx(3.53125)  # adding the chunks' own memories would give 7.75


RECIPES = ("fp32", "fp8", "mxfp8")


def _each_recipe_in_fp64(*layout):
    """Two heads fill a block of 128 rows of `kv_b_proj`, so the heads run in two groups."""
    sizes = "model.qk_nope_head_dim=32 model.v_head_dim=32 model.hidden_size=32 model.moe_intermediate_size=32"
    keys = f"{sizes} model.num_hidden_layers=2 model.num_nextn_predict_layers=0 train.global_batch_size=4".split()
    results = {}
    with in_fp64():
        for recipe in RECIPES:
            trainer = new_trainer(small_config(*keys, f"precision.recipe={recipe}", *layout))
            results[recipe] = trainer.forward_backward(share(trainer)).losses, snapshot(trainer, grads=True)
    return results


def test_quantised_recipes_give_the_same_loss_and_gradients_within_their_own_noise():
    """Each rank quantises its own queries' part of the keys' gradient, where one process quantises their sum."""
    (want,), got = run_ranks(1, _each_recipe_in_fp64), run_ranks(2, _each_recipe_in_fp64, "parallel.cp=2")
    exact = assemble(want["fp32"][1])
    for recipe in RECIPES[1:]:
        assert relative_error(got[0][recipe][0], want[recipe][0]) < 1e-11
        ours, theirs = assemble(*(rank[recipe][1] for rank in got)), assemble(want[recipe][1])
        for name in exact:
            assert relative_error(ours[name], theirs[name]) < relative_error(theirs[name], exact[name]), (recipe, name)


def test_the_frontier_preset_trains_in_fp4():
    """The bound is BF16's resolution."""
    assert relative_error(run_ranks(2, _losses_of_the_preset, "parallel.cp=2")[0], _losses_of_the_preset()) < 2**-8
