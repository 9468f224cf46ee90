import pytest
import torch

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.routing import RoutingRule
from megatrain.model.router import balance_loss, own_segments
from megatrain.model.sequence_parallel import SequenceParallel
from megatrain.recipes import RECIPES
from tests.small import batch, new_trainer, relative_error, small_config


def test_two_experts_give_the_worked_answer():
    logits, padding = torch.tensor([[0.75, 0.25]] * 4).logit(), torch.zeros(1, 4, dtype=torch.bool)
    out = TorchKernels(RECIPES["fp32"]).route(logits, torch.eye(2), torch.zeros(2), RoutingRule(2, 1), padding)
    loss = balance_loss(out.shares[None], out.counts[None, :, 0, 1], 1, 1, SequenceParallel())
    assert 0.01 * loss.item() == pytest.approx(0.015)


@pytest.mark.parametrize(("sequences", "tp"), [(1, 2), (3, 2), (2, 3), (4, 2)])
def test_ranks_that_hold_parts_of_sequences_add_up_to_the_formula(sequences, tp):
    class Rank(SequenceParallel):
        def __init__(self, rank):
            self.rank = rank

        def own(self, x, dim=0):
            return x.chunk(tp, dim)[self.rank]

        def stack(self, x):
            return torch.stack(counts).float()

    logits = torch.randn(sequences * 6, 4, generator=torch.Generator().manual_seed(0))
    padding, want = (torch.arange(6) == 5).repeat(sequences, 1), 0
    for scores in logits.sigmoid().view(sequences, 6, 4)[:, :5]:
        f = torch.bincount(scores.topk(2).indices.flatten(), minlength=4) * 4 / (2 * 5)
        want += (f * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()

    kernels, ranks = TorchKernels(RECIPES["fp32"]), [Rank(rank) for rank in range(tp)]
    router = torch.eye(4), torch.arange(4.0), RoutingRule(4, 2)
    routed = [kernels.route(rank.own(logits), *router, own_segments(padding, rank)) for rank in ranks]
    counts = [out.counts[None, :, 0, 1] for out in routed]
    parts = [balance_loss(routed[r].shares[None], counts[r], sequences, 2, ranks[r]) for r in range(tp)]
    assert relative_error(sum(parts), want) < 1e-6


def test_router_gradients_follow_the_formula_however_the_batch_is_cut():
    def router_grads(*overrides):
        trainer = new_trainer(small_config(*overrides))
        trainer.forward_backward(batch(trainer.config))
        return torch.stack([router.weight.grad for _, router in trainer.model.routers()])

    config = small_config()
    model, total = new_trainer(config).model, 0
    inputs = {}
    for block, router in model.routers():
        router.register_forward_pre_hook(lambda _, args, block=block: inputs.update({block: args[0]}))
    model.run(model.context(batch(small_config("data.mask_documents=false"))))
    for block, router in model.routers():
        length = 12 - max(0, block - 2)
        for scores in (inputs[block] @ router.weight.T).sigmoid().view(8, 12, 8)[:, :length]:
            f = torch.bincount(scores.topk(3).indices.flatten(), minlength=8) * 8 / (3 * length)
            total = total + (f * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
    want = torch.stack(torch.autograd.grad(total / 8, [router.weight for _, router in model.routers()]))
    without = router_grads("train.balance_weight=0", "data.mask_documents=false")
    for size in (1, 8):
        got = router_grads("train.balance_weight=1", "data.mask_documents=false", f"train.micro_batch_size={size}")
        assert relative_error(got - without, want) < 1e-5


@pytest.mark.parametrize("recompute", ["none", "projections", "blocks"])
def test_each_training_token_is_counted_once(recompute):
    keys = [
        "data.seq_len=8",
        "train.global_batch_size=2",
        "model.num_experts_per_tok=2",
        f"train.recompute={recompute}",
    ]
    trainer = new_trainer(small_config(*keys))
    samples = batch(trainer.config)
    assert trainer.forward_backward(samples).tally.load.sum(1).tolist() == [0, 32, 32, 28, 24]
    with torch.no_grad():
        assert trainer.forward_backward(samples).tally.load.sum() == 0


def test_the_bias_keeps_small_updates():
    router = next(new_trainer(small_config()).model.routers())[1]
    router.e_score_correction_bias.fill_(0.5)
    for _ in range(100):
        router.rebalance(torch.tensor([0.0, 8, 4, 4, 4, 4, 4, 4]), 0.001)
    assert router.e_score_correction_bias.tolist() == pytest.approx([0.6, 0.4] + [0.5] * 6, abs=1e-5)


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_a_step_moves_fp32_biases_against_the_load(recipe):
    trainer = new_trainer(small_config(f"precision.recipe={recipe}"))
    load = trainer.step(batch(trainer.config)).tally.load
    for block, router in trainer.model.routers():
        assert torch.equal(router.e_score_correction_bias, 0.01 * (load[block].mean() - load[block]).sign().float())
