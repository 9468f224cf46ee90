import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers import KimiLinearConfig
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention

from megatrain.kernels.delta_rule import FORGET, chunked, recurrent
from tests.model.reference import random_model
from tests.parallel.fp64 import in_fp64
from tests.ranks import run_ranks
from tests.small import LINEAR, context_of, new_trainer, relative_error, small_config


def inputs(length, rate, size=5):
    generator = torch.Generator().manual_seed(length)
    q, k, v, g = torch.randn(4, 2, length, 3, size, generator=generator)
    g = (-rate * g.abs()).masked_fill(torch.rand(2, length, 1, 1, generator=generator) < 0.02, FORGET)
    beta, state = torch.rand(2, length, 3, generator=generator), torch.randn(2, 3, size, size, generator=generator)
    return [x.requires_grad_() for x in (q, F.normalize(k, dim=-1), v, g, beta, state)]


@given(st.integers(1, 150), st.sampled_from([0.0, 0.01, 1.0, 5.0]))
def test_chunked_and_recurrent_forms_agree_with_their_gradients(length, rate):
    given = inputs(length, rate)
    (out, state), (wanted, states) = chunked(*given), recurrent(*given)
    got, want = (
        [o, s, *torch.autograd.grad(o.sin().sum() + s.sin().sum(), given)]
        for o, s in ((out, state), (wanted, states[-1]))
    )
    for a, b in zip(got, want, strict=True):
        assert (a - b).norm() <= 1e-5 * b.norm() + 1e-30


def test_the_layer_and_its_gradients_match_transformers():
    """In FP64, because in FP32 the rounding of the sum over tokens in `A_log`'s gradient is itself about 1e-5."""
    run_ranks(1, _compare_with_transformers)


@in_fp64()
def _compare_with_transformers():
    config = small_config(*LINEAR.split())
    block = (model := random_model(config)).layers["0"]
    ours, size = block.self_attn, config.model.linear_head_dim
    shape = {"hidden_size": 24, "linear_num_heads": 4, "linear_head_dim": size, "rms_norm_eps": 1e-6}
    theirs = KimiLinearDeltaAttention(KimiLinearConfig(**shape), 0)

    def renamed(pick):
        w = {name.removesuffix(".weight"): pick(p) for name, p in ours.named_parameters()}
        parts = [*w["qkv_proj"].chunk(3), *w["latent_proj"].split([size, size, 4]), w["conv_weight"][:, None]]
        names = "q_proj k_proj v_proj forget_gate.f_a_proj g_a_proj b_proj conv1d "
        names += "forget_gate.f_b_proj g_b_proj o_norm o_proj"
        parts += [w["f_b_proj"], w["g_b_proj"], w["o_norm"], w["o_proj"]]
        rates = {"forget_gate.dt_bias": w["dt_bias"], "forget_gate.A_log": w["A_log"].view(1, 1, -1, 1)}
        return {f"{name}.weight": part for name, part in zip(names.split(), parts, strict=True)} | rates

    theirs.load_state_dict(renamed(lambda p: p.detach()))
    x = torch.randn(2, 300, 24)  # more than one segment
    got = ours(x.flatten(0, 1), block.input_layernorm, context_of(model, torch.zeros(2, 300).long())).update
    want = theirs(block.input_layernorm(x))
    assert relative_error(got.view_as(want), want) < 1e-10
    (got.sin().sum() + want.sin().sum()).backward()
    grads = renamed(lambda p: p.grad)
    for name, weight in theirs.named_parameters():
        assert relative_error(grads[name], weight.grad) < 1e-10, name


def test_initial_decays_lie_in_kimis_ranges():
    layer = new_trainer(small_config(*LINEAR.split(), "model.linear_num_heads=64")).model.layers["0"].self_attn
    assert 1 < layer.A_log.exp().min() < 2 and 15 < layer.A_log.exp().max() < 16
    assert 1e-3 < F.softplus(layer.dt_bias).min() < 2e-3 and 0.08 < F.softplus(layer.dt_bias).max() < 0.1
