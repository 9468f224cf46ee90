"""Grouped-query attention with each feature that it has to work with. tests/hf compares it with transformers."""

from unittest import mock

import pytest
import torch

import megatrain
from megatrain.config.layout import layout_problem, resolve_layout
from megatrain.errors import UserError
from megatrain.infer.frozen import load_frozen
from megatrain.infer.saved import open_model
from megatrain.model.layers import grouped_query_attention
from megatrain.plan.job import Job
from megatrain.plan.traffic import bytes_per_token
from tests.hf.oracle import IDS, worst_error
from tests.infer.models import result, save_model
from tests.infer.test_cache import stepwise_logits
from tests.kernels.attention_oracle import check
from tests.parallel.equivalence import assert_matches_one_process
from tests.parallel.routing import fix_routing
from tests.parallel.stirred import assert_stirred_model_matches
from tests.parallel.test_compiled import traced
from tests.plan.layouts import Case
from tests.recovery.runs import arguments, command
from tests.small import (
    GROUPED,
    SPARSE,
    assemble,
    batch,
    context_of,
    new_trainer,
    relative_error,
    small_config,
    snapshot,
)
from tests.wire import count_step, wide_config

SHORT = f"{GROUPED} model.num_hidden_layers=2 model.num_nextn_predict_layers=1"
BIASED = f"{SHORT} model.attention_bias=true model.partial_rotary_factor=0.5"
PER_HEAD, ALL_HEADS = f"{BIASED} model.qk_norm=per_head", f"{BIASED} model.qk_norm=all_heads"
MUON = "optimizer.name=muon optimizer.muon_split_heads=true optimizer.qk_clip=0.5"
manual = pytest.mark.manual


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3)])
def test_the_kernel_shares_each_head_of_keys_within_its_group(dtype, tolerance):
    check((2, 2, 70), (12, 8), True, dtype, tolerance, group=3)


@torch.no_grad()
def test_a_masked_document_is_computed_as_if_it_were_alone(tmp_path):
    model = save_model(tmp_path / "run", *ALL_HEADS.split())
    documents = (torch.arange(24) >= 9).long().expand(2, -1)
    hidden = model.run(context_of(model, IDS, documents)).head_inputs[0].view(2, 24, -1)
    assert worst_error(model.head(hidden[:, 9:]), model(IDS[:, 9:]).logits) < 1e-5


@pytest.mark.parametrize(
    ("ranks", "layout", "keys"),
    [
        (2, "tp=2 train.recompute=projections", ALL_HEADS),
        pytest.param(2, "tp=2 train.recompute=blocks", PER_HEAD, marks=manual),
        pytest.param(8, "pp=2 tp=2 ep=2 schedule=dualpipev", ALL_HEADS, marks=manual),
        pytest.param(4, "tp=2 ep=2 zero_stage=3 train.micro_batch_size=1", ALL_HEADS, marks=manual),
        pytest.param(2, "engine=deepspeed zero_stage=3", PER_HEAD, marks=manual),
        pytest.param(
            2, "pp=2", f"{PER_HEAD} model.first_k_dense_replace=9 model.tie_word_embeddings=true", marks=manual
        ),
    ],
)
def test_a_layout_gives_one_processs_gradients(ranks, layout, keys):
    assert_matches_one_process(ranks, layout, f"{keys} train.steps=1")


def test_context_and_tensor_parallelism_give_one_processs_update_under_muon_and_qk_clip():
    assert_stirred_model_matches(4, "cp=2 tp=2 train.recompute=projections", f"{BIASED} {MUON}")


@manual
@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (2, "tp=2")])
def test_compiled_blocks_match_eager_ones(ranks, layout):
    keys = f"{ALL_HEADS} model.num_hidden_layers=1 model.num_nextn_predict_layers=0 train.steps=1"
    assert_matches_one_process(ranks, f"{layout} train.compile=true train.recompute=projections", keys, traced)


def test_qk_clip_brings_each_heads_largest_logit_to_the_threshold():
    """In one block, whose input no clip changes. The keys are shared, so a clip of one head must spare the others."""
    keys = f"{BIASED} model.num_hidden_layers=1 model.num_nextn_predict_layers=0 optimizer.lr=0 optimizer.qk_clip=2"
    trainer, seen = new_trainer(small_config(*keys.split())), []
    with torch.no_grad():
        trainer.model.layers["0"].self_attn.qkv_bias.copy_(torch.linspace(-1, 1, 64))
    attention = grouped_query_attention.attention

    def watched(q, k, v, scale, mask, kernel):
        visible = (mask.documents[:, None, :, None] == mask.documents[:, None, None]).tril()
        scores = scale * q.detach() @ k.detach()[:, [0, 0, 1, 1]].mT
        seen.append(scores.masked_fill(~visible, -torch.inf).amax((0, 2, 3)))
        return attention(q, k, v, scale, mask, kernel)

    before = assemble(snapshot(trainer))["layers.0.self_attn.qkv_proj.weight"]
    with mock.patch.object(grouped_query_attention, "attention", watched):
        trainer.step(batch(trainer.config))
        trainer.forward_backward(batch(trainer.config))
    assert seen[0].min() < 2 < seen[0].max()
    torch.testing.assert_close(seen[1], seen[0].clamp(max=2))
    assert torch.equal(assemble(snapshot(trainer))["layers.0.self_attn.qkv_proj.weight"][32:], before[32:])


@pytest.mark.parametrize(("format", "head_bytes", "most"), [("fp32", 64, 1e-5), ("bf16", 32, 2e-2), ("fp8", 20, 0.2)])
@torch.no_grad()
def test_the_cache_holds_each_groups_key_and_value_once(format, head_bytes, most, tmp_path):
    model = save_model(
        tmp_path / "run", *ALL_HEADS.split(), "model.num_hidden_layers=1", "model.num_nextn_predict_layers=0"
    )
    stage, got = stepwise_logits(load_frozen(open_model(tmp_path / "run"), torch.device("cpu"), None), format)
    assert stage.storage.nbytes == 49 * 2 * head_bytes
    assert worst_error(got, model(IDS).logits) < most


@torch.no_grad()
def test_generation_with_drafts_gives_the_models_own_tokens(tmp_path, capsys):
    model = save_model(tmp_path / "run", *PER_HEAD.split(), "model.initializer_range=0.5")
    asked = ["--prompt", "the sea", "--max-new-tokens", 12, "--ignore-eos", "--draft-depth", 1]
    generated = result(capsys, "generate", tmp_path / "run", *asked)["token_ids"]
    ids = open_model(tmp_path / "run").tokenizer().encode_prompt("the sea")
    for _ in range(12):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1, :60].argmax()))
    assert generated == ids[-12:] and len(set(generated)) > 3


def test_a_resumed_run_ends_with_the_same_weights_and_is_scored_and_placed(tmp_path):
    def printed(*words):
        ended = command(*words)
        assert ended.code == 0, ended.text
        return ended.text

    keys = f"{PER_HEAD} optimizer.name=muon train.steps=4 optimizer.decay_end=4"
    printed("train", *arguments(tmp_path / "whole", keys))
    printed("train", *arguments(tmp_path / "resumed", f"{keys} train.steps=2"))
    assert "at step 2" in printed("train", *arguments(tmp_path / "resumed", keys))
    whole, resumed = (megatrain.load(tmp_path / name).state_dict() for name in ("whole", "resumed"))
    assert all(torch.equal(resumed[name], tensor) for name, tensor in whole.items())
    assert "loss" in printed("eval", tmp_path / "resumed")
    printed("place", tmp_path / "resumed" / "config.yaml")


@pytest.mark.parametrize("recipe", ["bf16", "fp8", "mxfp8", "fp4_qat"])
def test_a_recipe_moves_its_gradients_about_as_far_as_latent_attentions(recipe):
    """The routing is fixed, or one token that rounding sends to another expert would outweigh the rest."""

    def gradients(keys):
        trainer = new_trainer(small_config(*keys.split(), "model.num_hidden_layers=2", "train.balance_weight=0"))
        fix_routing(trainer)
        trainer.forward_backward(batch(trainer.config))
        whole = assemble(snapshot(trainer, grads=True))
        return torch.cat([tensor.flatten() for name, tensor in whole.items() if "self_attn" in name])

    ours, latent = (
        relative_error(gradients(f"{keys} precision.recipe={recipe}"), gradients(keys))
        for keys in (PER_HEAD, "model.num_nextn_predict_layers=1")
    )
    assert 0 < ours < 1.2 * latent


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("model.num_key_value_heads=2", "needs model.attention_type=grouped_query"),
        ("model.head_dim=8 model.qk_norm=per_head", "qk_norm=per_head, head_dim=8 is not supported without"),
        ("model.rope_parameters.rope_type=llama3", "llama3 is not supported without"),
        (f"{GROUPED} model.num_key_value_heads=3", "try model.num_key_value_heads=2"),
        (f"{GROUPED} model.partial_rotary_factor=0.4", "rotates 3, but channels turn in pairs"),
        (f"{GROUPED} model.mla_use_output_gate=true", "mla_use_output_gate needs latent attention"),
        (f"{GROUPED} {SPARSE}", "index_topk.* needs latent attention"),
        (f"{GROUPED} model.rope_parameters.rope_type=yarn model.rope_parameters.mscale=1", "for latent attention"),
        (f"{GROUPED} model.rope_parameters.high_freq_factor=2", "without model.rope_parameters.rope_type=llama3"),
        (f"{GROUPED} model.layer_types=[linear_attention] model.num_nextn_predict_layers=0", "has no effect"),
        (f"{PER_HEAD} optimizer.qk_clip=100", "which model.qk_norm undoes"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(keys, said):
    with pytest.raises(UserError, match=said):
        small_config(*keys.split())


def test_tensor_parallelism_needs_whole_groups():
    problem = layout_problem(small_config(*GROUPED.split(), "parallel.tp=4"), 4)
    assert problem == "parallel.tp=4 does not divide model.num_key_value_heads=2"


def test_the_plan_of_a_dense_model_has_no_expert_parallelism(capsys):
    plan = result(capsys, "plan", "tiny", *GROUPED.split(), "model.first_k_dense_replace=9", "--gpus", 2)
    assert {layout["ep"] for layout in plan["layouts"]} == {1}


TINY = "layers=2 model.attention_type=grouped_query model.num_key_value_heads=2 model.head_dim=128"
SHALLOW = "layers=2 batch=16 ep=8 model.vocab_size=1024"
ON_FAKE_GPUS = [
    Case("qwen3-30b-a3b", 64, "batch=128 ep=8", 0),
    Case("glm-4.5-air", 256, "batch=256 pp=4 ep=8", 255),
    Case("glm-4.7-flash", 64, "batch=128 ep=8", 0),
    Case("kimi-k2", 2048, "batch=256 pp=16 ep=64", 2047),
    Case("glm-5", 2048, "batch=256 pp=16 ep=64", 2047),
    Case("qwen3-30b-a3b", 8, f"{SHALLOW} micro=4 tp=2 recompute=projections model.qk_norm=all_heads", 0),
    Case("tiny", 1, f"{TINY} recipe=fp8"),
    Case("tiny", 2, f"{TINY} recipe=bf16 cp=2 model.qk_norm=per_head"),
]


@pytest.mark.parametrize(
    "case",
    [Case("qwen3-30b-a3b", 8, f"{SHALLOW} micro=1", 0), *(pytest.param(case, marks=manual) for case in ON_FAKE_GPUS)],
    ids=str,
)
def test_a_step_completes_in_the_memory_that_is_planned(case):
    predicted, allocated, _ = case.measure()
    assert predicted == pytest.approx(allocated, rel=0.1)


@manual
@pytest.mark.parametrize("recompute", ["none", "projections", "blocks"])
def test_a_step_sends_what_is_planned(recompute):
    """To the byte. The model is dense, since the plan leaves out the counts that the balance loss exchanges."""
    keys = f"{GROUPED} model.num_attention_heads=4 model.qk_norm=all_heads data.seq_len=8 precision.recipe=fp32"
    config = wide_config(f"{keys} model.first_k_dense_replace=9 tp=2 cp=2 train.recompute={recompute}")
    predicted = bytes_per_token(Job.of(config, resolve_layout(config, 4)))._asdict()
    assert predicted == pytest.approx(count_step(config, 4)[0], rel=1e-9)
