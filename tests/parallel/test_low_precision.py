"""`bf16`, `fp8` and `mxfp8` under each kind of parallelism, with each token choosing 4 of 8 experts.

Where a layout changes no sum inside a layer, gradients match one process as closely as in FP32. Tensor and expert
parallelism round partial sums to BF16 before adding them, which moves some values across a rounding boundary of every
later cast. They are therefore tested twice: tightly with FP64 in place of BF16, and as they really run.
"""

from functools import cache
from unittest import mock

import pytest
import torch

from megatrain.config import with_overrides
from megatrain.parallel.routes import read_sizes
from tests.parallel.fp64 import in_fp64
from tests.parallel.routing import fix_routing
from tests.ranks import run_ranks
from tests.small import assemble, new_trainer, relative_error, share, small_config, snapshot, worst_error

# Tensor parallelism cuts at multiples of 128, and a token has two tiles, so that a misplaced scale shows.
ALIGNED = """
    model.hidden_size=256 model.num_hidden_layers=2 model.intermediate_size=256 model.moe_intermediate_size=32
    model.num_experts_per_tok=4 model.qk_nope_head_dim=32 model.qk_rope_head_dim=32 model.v_head_dim=32
    model.num_attention_heads=8 model.initializer_range=0.02 train.micro_batch_size=1 data.seq_len=16
"""


def gradients(config):
    trainer = new_trainer(config)
    trainer.forward_backward(share(trainer))
    return snapshot(trainer, grads=True)


def gradients_in_fp64(config):
    with in_fp64():
        return gradients(config)


def gradients_with_fixed_routing(config):
    trainer = new_trainer(with_overrides(config, "train.balance_weight=0"))
    fix_routing(trainer)
    trainer.forward_backward(share(trainer))
    return snapshot(trainer, grads=True)


def under(compute, recipe, ranks, layout):
    keys = [f"precision.recipe={recipe}", *(f"parallel.{key}" for key in layout.split())]
    return assemble(*run_ranks(ranks, compute, small_config(*ALIGNED.split(), *keys)))


@cache
def one_process(compute, recipe):
    return under(compute, recipe, 1, "")


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        ("fp8", "zero_stage=1"),
        ("fp8", "zero_stage=3"),
        ("fp8", "pp=2"),
        ("fp8", "pp=2 schedule=interleaved"),
        ("fp8", "pp=2 schedule=zero_bubble"),
        ("fp8", "pp=2 schedule=dualpipev"),
        ("bf16", "pp=2 schedule=dualpipev"),
        ("mxfp8", "pp=2 schedule=zero_bubble"),
    ],
)
def test_data_and_pipeline_parallelism_change_no_rounding(recipe, layout):
    error, name = worst_error(under(gradients, recipe, 2, layout), one_process(gradients, recipe))
    assert error < 1e-5, name


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "tp=2"),
        (2, "ep=2"),
        (4, "ep=4"),
        (4, "ep=4 node_size=2"),
        (4, "ep=2 zero_stage=3"),
        (2, "ep=2 engine=deepspeed zero_stage=2"),
        (8, "tp=2 ep=2 pp=2 schedule=dualpipev"),
    ],
)
def test_tensor_and_expert_parallelism_make_the_same_fp8_operands(ranks, layout):
    """A weight gradient's tiles cover other tokens than in one process, and so may have other scales.

    Scales are powers of two, so that changes only values too small for E4M3's normal range: about 2e-7 of a gradient.
    """
    want = one_process(gradients_in_fp64, "fp8")
    error, name = worst_error(under(gradients_in_fp64, "fp8", ranks, layout), want)
    assert error < 1e-5, name
    assert worst_error(want, one_process(gradients_in_fp64, "fp32"))[0] > 0.05, "nothing was rounded to FP8"


@pytest.mark.parametrize(
    ("ranks", "layout"), [(4, "tp=2 ep=2 zero_stage=3"), (2, "ep=2 engine=deepspeed zero_stage=2")]
)
def test_mixed_layouts_make_the_same_mxfp8_operands(ranks, layout):
    want = one_process(gradients_in_fp64, "mxfp8")
    error, name = worst_error(under(gradients_in_fp64, "mxfp8", ranks, layout), want)
    assert error < 1e-5, name
    assert worst_error(want, one_process(gradients_in_fp64, "fp32"))[0] > 0.05, "nothing was rounded to FP8"


@pytest.mark.parametrize(
    ("recipe", "ranks", "layout"),
    [
        ("fp8", 2, "ep=2"),
        ("fp8", 4, "ep=4 node_size=2"),
        ("fp8", 8, "tp=2 ep=2 pp=2 schedule=dualpipev"),
        ("bf16", 8, "tp=2 ep=2 pp=2 schedule=zero_bubble"),
    ],
)
def test_partial_sums_in_bf16_add_no_more_than_the_recipes_own_noise(recipe, ranks, layout):
    """The two runs are two draws of the recipe's rounding noise, each at some distance e from the FP32 gradient.

    Independent draws lie √2·e apart, so the bound is 2e. A fault that raised e too would not raise the ceiling.
    """
    got = under(gradients_with_fixed_routing, recipe, ranks, layout)
    want, exact = (one_process(gradients_with_fixed_routing, name) for name in (recipe, "fp32"))
    ceiling = {"fp8": 0.15, "bf16": 0.02}[recipe]
    for name in want:
        noise = relative_error(want[name], exact[name])
        assert relative_error(got[name], want[name]) < min(2 * noise, ceiling), name


def _with_and_without_the_handover(*keys):
    config = small_config("parallel.ep=2", "model.num_hidden_layers=2", *keys)
    config = with_overrides(config, "model.num_nextn_predict_layers=0", "train.global_batch_size=2")
    with mock.patch("megatrain.parallel.expert.Handover", lambda: None):
        through_bf16 = gradients(config)
    return gradients(config), through_bf16


@pytest.mark.parametrize(
    ("recipe", "backend", "recompute"),
    [("fp8", "torch", "none"), ("fp8", "torch", "blocks"), ("fp8", "triton", "none"), ("mxfp8", "triton", "none")],
)
def test_experts_read_arriving_fp8_rows_as_they_would_their_values(recipe, backend, recompute):
    keys = f"precision.recipe={recipe}", f"precision.backend={backend}", f"train.recompute={recompute}"
    ranks = run_ranks(2, _with_and_without_the_handover, *keys)
    direct, through_bf16 = (assemble(*parts) for parts in zip(*ranks, strict=True))
    torch.testing.assert_close(direct, through_bf16, rtol=0, atol=0)


def _products(config):
    from torch.utils.flop_counter import FlopCounterMode

    trainer = new_trainer(config)
    with FlopCounterMode(display=False) as counter:
        trainer.forward_backward(share(trainer))
    return counter.get_total_flops()


def test_split_backward_computes_no_product_twice():
    counts = {
        schedule: sum(run_ranks(2, _products, small_config("parallel.pp=2", f"parallel.schedule={schedule}")))
        for schedule in ("1f1b", "zero_bubble", "dualpipev")
    }
    assert counts["zero_bubble"] == counts["dualpipev"] == counts["1f1b"] > 0


def _dispatch_events():
    import torch.distributed as dist

    trainer = new_trainer(
        small_config("parallel.ep=2", "model.num_hidden_layers=2", "model.num_nextn_predict_layers=0")
    )
    events, all_to_all, shared = [], dist.all_to_all_single, trainer.model.layers["1"].mlp.shared_experts

    def read(*args):
        events.append("read")
        return read_sizes(*args)

    def recorded(*args, async_op=False, **kwargs):
        work = all_to_all(*args, async_op=async_op, **kwargs)
        events.append("start" if async_op else "counts")
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    shared.register_forward_hook(lambda *_: events.append("shared"))
    shared.register_full_backward_hook(lambda *_: events.append("shared"))
    with (
        mock.patch.object(dist, "all_to_all_single", recorded),
        mock.patch("megatrain.parallel.routes.read_sizes", read),
    ):
        trainer.forward_backward(share(trainer))
    return " ".join(events)


def test_the_shared_expert_is_queued_before_the_counts_are_read_and_runs_while_gradients_return():
    forward, backward = "counts shared read start wait start wait", "start wait start start shared wait wait"
    assert run_ranks(2, _dispatch_events) == [f"{forward} {backward}"] * 2


def _all_tokens_on_the_first_experts(config):
    trainer = new_trainer(config)
    for _, router in trainer.model.routers():
        router.e_score_correction_bias[:3] = 9
    trainer.forward_backward(share(trainer))
    return snapshot(trainer, grads=True)


@pytest.mark.parametrize("recipe", ["fp32", "fp8"])
def test_a_rank_that_receives_no_token_has_zero_gradients(recipe):
    config = small_config(f"precision.recipe={recipe}", "parallel.ep=2", "train.recompute=blocks")
    for name, grad in assemble(*run_ranks(2, _all_tokens_on_the_first_experts, config)).items():
        assert grad.isfinite().all()
        if ".experts." in name:
            assert torch.equal(grad.view(8, -1).count_nonzero(1) > 0, torch.arange(8) < 3)
