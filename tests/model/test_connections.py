"""Hyper-connections and attention residuals, against worked values, transformers' modules and an FP64 reference."""

import math
from unittest import mock

import pytest
import torch
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection, DeepseekV4HyperHead

from megatrain.errors import UserError
from megatrain.kernels import blocked_attention
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.streams import GateRule, gate_forward, pool_forward
from megatrain.recipes import RECIPES
from tests.model import fp64_reference
from tests.model.reference import random_model
from tests.parallel.fp64 import in_fp64
from tests.ranks import run_ranks
from tests.small import ENGRAM, HYPER, K3, relative_error, small_config, worst_error

KERNELS = TorchKernels(RECIPES["fp32"])


def test_the_streams_are_mixed_by_the_transposed_matrix():
    base = torch.tensor([0.0] * 6 + [math.log(x) for x in (1, 2, 1, 1, 1, 2, 2, 1, 1)])
    streams, rule = torch.tensor([[1.0, 2.0, 4.0]]), GateRule(3, 20, 1e-6, 1e-6)
    out = gate_forward(KERNELS, streams, torch.zeros(15, 3), base, torch.ones(3), rule)
    found = torch.cat([out.x, out.post, out.mixed], 1)[0].tolist()
    assert found == pytest.approx([3.5, 1, 1, 1, 2.75, 2, 2.25], abs=1e-5)


def test_attention_residuals_weight_the_sums_as_they_are_and_without_a_scale():
    last, kept, query = torch.tensor([[1.0, 0.0]]), torch.tensor([[3.0, 4.0]]), torch.tensor([1.0, 0.0])
    pooled, statistics = pool_forward(KERNELS, last, kept, query, 1e-5)
    assert statistics[0, 0].softmax(0).tolist() == pytest.approx([0.362236, 0.637764], abs=1e-6)
    assert pooled[0].tolist() == pytest.approx([1.724472, 1.448945], abs=1e-6)


def test_hyper_connections_and_their_gradients_match_transformers():
    """Two rounds leave the matrix far from converged, so the order of the rounds counts too."""
    model = random_model(small_config("model.hc_mult=4", "model.hc_sinkhorn_iters=2", "model.hc_eps=1e-3"))
    ours = torch.nn.ModuleList([model.layers["1"].ffn_hc, model.hc_head])
    config = DeepseekV4Config(hidden_size=24, hc_sinkhorn_iters=2, hc_eps=1e-3)
    theirs = torch.nn.ModuleList([DeepseekV4HyperConnection(config), DeepseekV4HyperHead(config)])
    for weight in ours.parameters():
        weight.data.normal_(std=0.1 if weight.ndim == 2 else 1)
    theirs.load_state_dict(ours.state_dict())
    streams = torch.randn(1, 9, 4, 24, requires_grad=True)

    reading = ours[0](streams.view(9, -1), None)
    got = ours[1](ours[0].write(reading, [reading.input.sin(), reading.input.square()])[0], None).input
    post, matrix, x = theirs[0](streams)
    want = theirs[1](post[..., None] * (x.sin() + x.square())[..., None, :] + matrix.mT @ streams)[0]
    found, expected = (
        dict(enumerate([y, *torch.autograd.grad(y.sin().sum(), [streams, *modules.parameters()])]))
        for y, modules in ((got, ours), (want, theirs))
    )
    assert worst_error(found, expected)[0] < 1e-5


@pytest.mark.parametrize("keys", [HYPER, K3], ids=["hyper-connections", "Kimi K3"])
def test_logits_and_every_gradient_match_the_fp64_reference_at_every_depth(keys):
    assert run_ranks(1, _errors_in_fp64, keys)[0] < (1e-10, "")
    assert _errors(keys, gradients=False) < (1e-5, "")


@in_fp64()
@mock.patch.object(blocked_attention._gather, "__defaults__", (torch.float64,))  # attention's sums too
def _errors_in_fp64(keys):
    return _errors(keys, gradients=True)


def _errors(keys, gradients):
    config = small_config(*keys.split(), "model.num_hidden_layers=5", "model.mla_use_nope=true", "model.topk_group=4")
    model = random_model(config)
    for weight in model.parameters():
        if weight.ndim == 1:  # so that no query is 0, and the gates depend on the token
            weight.data.add_(torch.randn_like(weight), alpha=0.3)
    weights = {name: x.detach().double().requires_grad_() for name, x in model.state_dict().items()}
    ids = torch.randint(config.model.vocab, (2, 11))
    out = model(ids)
    got = [out.logits, *out.mtp_logits]
    want = list(map(torch.stack, zip(*(fp64_reference.logits(row, weights, config.model) for row in ids), strict=True)))
    errors = [(relative_error(a, b), f"depth {depth}") for depth, (a, b) in enumerate(zip(got, want, strict=True))]
    if gradients:
        sum(x.sin().sum() for x in (*got, *want)).backward()
        errors += [(relative_error(x.grad, weights[name].grad), name) for name, x in model.named_parameters()]
    return max(errors)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model.hc_mult=4 model.attn_res_block_size=2", "hc_mult=4 and attn_res_block_size=2 ask for different"),
        (f"model.hc_mult=4 {ENGRAM}", "`engram` reads the one residual stream .* with hc_mult=4"),
        ("model.hc_eps=1e-3", "hc_eps has no effect without model.hc_mult"),
        ("model.hc_mult=1", "hc_mult"),
    ],
)
def test_what_makes_no_sense_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        small_config(*keys.split())
