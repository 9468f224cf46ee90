"""Gathering weights in the recipe's format gives the bits that gathering them in FP32 does."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from megatrain.kernels.emulation import values_of
from megatrain.parallel.mesh import Axis
from megatrain.parallel.narrow_gather import QuantizedWeight, narrow_weight
from megatrain.precision import Linear, Precision
from megatrain.recipes import FP32, RECIPES
from megatrain.schema.precision import PrecisionConfig
from tests.parallel.test_compiled import without_inductor
from tests.ranks import run_ranks
from tests.small import FRONTIER, new_trainer, share, small_config, snapshot

NARROW = [name for name, recipe in RECIPES.items() if recipe.weights != FP32]


def gather_by_hand(layer, shards):
    """The weight as rank 0 has it after a gather, with every rank's part played in this process."""
    master, each = layer.weight.detach(), -(-len(layer.weight) // shards)
    ranks = [narrow_weight(layer, master[r * each : (r + 1) * each], Axis(r, shards)) for r in range(shards)]
    if isinstance(ranks[0], QuantizedWeight):
        amax = torch.stack([rank.own_amax() for rank in ranks]).amax(0)
        for rank in ranks:
            rank.quantize(amax)
    assert all(sent.is_contiguous() for rank in ranks for sent in rank.messages()), "FSDP views each as a vector"
    ranks[0].received = [torch.stack(sent).flatten(0, 1) for sent in zip(*(r.messages() for r in ranks), strict=True)]
    return ranks[0]


def assert_gathers_exactly(config, experts, rows, columns, shards):
    layer = Linear(columns, rows, Precision(config, torch.device("cpu")), experts)
    generator = torch.Generator().manual_seed(0)
    # Rows differ widely in size, so that one rank's part of a block has another amax than the block.
    values, sizes = (torch.randn(size, generator=generator) for size in (layer.weight.shape, (len(layer.weight), 1)))
    layer.weight.data = (values * (4 * sizes).exp()).where(values.abs() > 0.1, 0)
    gathered = gather_by_hand(layer, shards)
    for got, want in zip(gathered.working_copy(True), layer.cast_weight(True), strict=True):
        assert torch.equal(values_of(got), values_of(want)) and got.data.stride() == want.data.stride()
        assert want.scale is None or torch.equal(got.scale, want.scale)
    if layer.kernels.quantized:
        assert gathered.count_nonzero() == layer.weight.count_nonzero()


@pytest.mark.parametrize("recipe", NARROW)
@pytest.mark.parametrize(
    ("experts", "rows", "columns", "shards"),
    [
        pytest.param(None, 2112, 130, 128, id="fewer blocks than ranks"),
        pytest.param(None, 576, 40, 2, id="a partial block"),
        pytest.param(4, 256, 256, 4, id="whole blocks"),
        pytest.param(6, 200, 160, 3, id="whole experts with partial blocks"),
        pytest.param(5, 24, 33, 4, id="several experts and parts of experts on a rank"),
        pytest.param(None, 5, 300, 8, id="ranks without rows"),
        pytest.param(2, 130, 40, 1, id="replicas only"),
    ],
)
def test_the_working_copy_is_that_of_the_whole_weight(recipe, experts, rows, columns, shards):
    assert_gathers_exactly(PrecisionConfig(recipe=recipe), experts, rows, columns, shards)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("keys", [{"recipe": "fp8", "power_of_two_scales": False}, {"recipe": "fp4_qat"}], ids=str)
def test_with_unrounded_scales_and_on_the_kernels(backend, keys):
    assert_gathers_exactly(PrecisionConfig(backend=backend, **keys), 2, 136, 144, 3)


@pytest.mark.parametrize("rows", [32, 64], ids=["one band on a rank", "two"])
def test_the_kernels_transposed_mxfp8_codes_are_sent_row_by_row(rows):
    assert_gathers_exactly(PrecisionConfig(recipe="mxfp8", backend="triton"), None, 2 * rows, 64, 2)


def _train(config):
    """All that two steps and a validation between them give, and whether any linear layer saw FP32 values."""
    trainer, results, saw_fp32 = new_trainer(config), [], []
    for _, block in trainer.model.blocks():
        layers = [layer for layer in block.self_attn.modules() if isinstance(layer, Linear)]
        block.register_forward_pre_hook(lambda *_, layer=layers[0]: saw_fp32.append(layer.weight.isfinite().any()))
    for step in (1, 2):
        trainer.schedule(step)
        with trainer.model.precision.watch_underflow() as underflow:
            outcome = trainer.forward_backward(share(trainer, step))
        results += [outcome.tally.all, *underflow.values(), *(piece.data for _, piece in snapshot(trainer, grads=True))]
        trainer.update(outcome, skip=torch.tensor(False))
        if step == 1:
            with torch.no_grad():
                results.append(trainer.forward_backward(share(trainer, 99)).losses)
    return results, any(saw_fp32)


def _narrow_and_in_fp32(config):
    runs = []
    for way in (nullcontext(), mock.patch("megatrain.parallel.fsdp.narrow_weight", lambda *_: None)):
        with way:
            runs.append(_train(config))
    (narrow, narrow_saw_fp32), (wide, wide_saw_fp32) = runs
    assert wide_saw_fp32 and not narrow_saw_fp32
    assert all(result.isfinite().all() for result in narrow)
    torch.testing.assert_close(narrow, wide, rtol=0, atol=0)


SHORT = "model.num_hidden_layers=2 model.num_nextn_predict_layers=1 train.global_batch_size=4 train.micro_batch_size=1"


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, "recipe=bf16 zero_stage=3 model.tie_word_embeddings=true"),
        (2, f"recipe=fp8 zero_stage=3 train.recompute=blocks {FRONTIER} model.engram_layers=[0]"),
        (2, "recipe=fp4_qat precision.fp4_from_step=2 zero_stage=2"),
        (2, "recipe=mxfp8 train.freeze_trunk=true"),
        (4, "recipe=fp8 precision.power_of_two_scales=false ep=2 shard_size=2"),
        (4, "recipe=fp8 pp=2 schedule=zero_bubble"),
        (
            4,
            "recipe=fp8 tp=2 model.intermediate_size=256 model.num_attention_heads=2 model.qk_nope_head_dim=128 "
            "model.qk_rope_head_dim=128 model.v_head_dim=128 train.global_batch_size=2",
        ),
    ],
)
def test_training_is_bit_equal_to_gathering_fp32(ranks, keys):
    keys = [key if "." in key.partition("=")[0] else f"parallel.{key}" for key in keys.split()]
    keys = [key.replace("parallel.recipe", "precision.recipe") for key in keys]
    run_ranks(ranks, _narrow_and_in_fp32, small_config(*SHORT.split(), *keys))


def _compiled(config):
    with without_inductor():
        _narrow_and_in_fp32(config)


def test_compiled_blocks_read_gathered_weights():
    keys = "precision.recipe=bf16 train.compile=true model.num_hidden_layers=1"
    run_ranks(2, _compiled, small_config(*SHORT.split(), *keys.split(), "model.num_nextn_predict_layers=0"))


def _scale_with_a_nan_on(rank):
    trainer = new_trainer(small_config(*SHORT.split(), "precision.recipe=fp8"))
    shard = next(shard for shard in trainer.engine.shards() if shard.name.endswith("o_proj.weight"))
    if trainer.world.rank == rank:
        shard.value[0] = torch.nan
    trainer.engine.weights_changed()
    return trainer.forward_backward(share(trainer)).losses


def test_a_nan_in_a_shared_block_reaches_the_loss():
    """The scale comes from rank 0, and the emulated GEMM reads a NaN code as a number."""
    assert all(losses.isnan().all() for losses in run_ranks(2, _scale_with_a_nan_on, 1))


def _order_of_gathers(config):
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    trainer, events, all_gather = new_trainer(config), [], _fsdp_param_group.foreach_all_gather

    def recorded(parameters, *args):
        path = parameters[0]._param_fqn.split(".")
        events.append("root" if path[1] != "layers" else f"{'experts' if 'experts' in path else 'dense'}{path[2]}")
        return all_gather(parameters, *args)

    def watch(index):
        def on_forward(module, args, out):
            events.append(f"F{index}")
            out.register_hook(lambda _: events.append(f"B{index}"))

        return on_forward

    for index, block in trainer.model.blocks():
        block.self_attn.o_proj.register_forward_hook(watch(index))
    with mock.patch.object(_fsdp_param_group, "foreach_all_gather", recorded):
        trainer.forward_backward(share(trainer))
    return " ".join(events)


def test_each_gather_starts_a_block_ahead():
    keys = "parallel.zero_stage=3 parallel.ep=2 model.num_nextn_predict_layers=0 train.global_batch_size=4"
    forward = "root dense0 dense1 experts1 F0 dense2 experts2 F1 F2"
    backward = "dense2 experts2 dense1 experts1 B2 dense0 B1 B0"
    assert run_ranks(4, _order_of_gathers, small_config(*keys.split())) == [f"{forward} {backward}"] * 4
