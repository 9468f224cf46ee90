"""Changing any key of the model, the optimizer or the loss changes the weights that training gives."""

from functools import cache

import pytest
import torch
from pydantic import BaseModel

from megatrain.config import Config, with_overrides
from tests.deepseek_v4 import COMPRESSED
from tests.model.moe_keys import K3_EXPERTS, QUANTILES
from tests.small import FRONTIER, GROUPED, batch, new_trainer, small_config

BASE = """
    model.num_hidden_layers=2 model.num_nextn_predict_layers=1 model.qk_rope_head_dim=16 train.global_batch_size=2
    model.rope_parameters.rope_type=yarn model.rope_parameters.factor=8 model.rope_parameters.mscale=1
    model.rope_parameters.mscale_all_dim=0.5 optimizer.schedule=wsd optimizer.decay_steps=2
"""
LLAMA3 = """
    model.rope_parameters.rope_type=llama3 model.rope_parameters.factor=8
    model.rope_parameters.original_max_position_embeddings=16
"""
CHANGES = """
    run.seed=1 data.seq_len=13 data.mask_documents=false precision.recipe=bf16
    model.vocab_size=68 model.hidden_size=25 model.num_hidden_layers=3 model.first_k_dense_replace=0
    model.intermediate_size=41 model.moe_intermediate_size=13 model.n_routed_experts=12 model.n_shared_experts=2
    model.num_experts_per_tok=2 model.n_group=8 model.topk_group=2 model.scoring_func=softmax model.norm_topk_prob=false
    model.routed_scaling_factor=1 model.num_attention_heads=3 model.q_lora_rank=null model.kv_lora_rank=9
    model.qk_nope_head_dim=5 model.qk_rope_head_dim=6 model.v_head_dim=7 model.rope_interleave=false
    model.rms_norm_eps=1e-3 model.num_nextn_predict_layers=2 model.tie_word_embeddings=true model.initializer_range=0.1
    model.rope_parameters.rope_theta=500 model.rope_parameters.factor=2 model.rope_parameters.beta_fast=200
    model.rope_parameters.beta_slow=8 model.rope_parameters.original_max_position_embeddings=256
    model.rope_parameters.mscale=2 model.rope_parameters.mscale_all_dim=2
    train.steps=4 train.global_batch_size=3 train.mtp_weight=0.1 train.balance_weight=0.5 train.bias_update_speed=0.02
    train.freeze_trunk=true optimizer.lr=2e-3 optimizer.min_lr_ratio=0.5 optimizer.warmup_steps=2
    optimizer.decay_steps=1 optimizer.decay_end=5 optimizer.lr_from_step.2=5e-3 optimizer.betas=[0.5,0.95]
    optimizer.eps=1e-3 optimizer.weight_decay=0 optimizer.clip_norm=0 optimizer.moments=bf16 model.mtp_style=parallel
    model.hidden_act=situ model.swiglu_limit=1
    train.z_loss_weight=0.1 model.hc_mult=2 model.attn_res_block_size=1
""".split()  # noqa: SIM905
FRONTIER_CHANGES = """
    model.mla_use_nope=true model.index_topk=4 model.index_n_heads=2 model.index_head_dim=16 train.indexer_stage=warmup
    model.layer_types=[linear_attention] model.linear_num_heads=2 model.linear_head_dim=4 model.linear_conv_kernel_dim=3
    model.engram_layers=[1] model.engram_max_ngram=2 model.engram_heads=1 model.engram_head_dim=2
    model.engram_table_size=50 optimizer.engram_lr_factor=1 model.indexer_rope_interleave=true
    model.mla_use_output_gate=true model.linear_lower_bound=-5 model.linear_full_rank_gate=true
""".split()  # noqa: SIM905
MUON_CHANGES = """
    optimizer.name=adamw optimizer.muon_momentum=0.5 optimizer.muon_update_rms=0.18 optimizer.muon_iteration=deepseek_v4
    optimizer.muon_split_heads=true optimizer.decay_norm_weights=false optimizer.qk_clip=0.1
""".split()  # noqa: SIM905
MOE_CHANGES = """
    model.activation_situ_beta=3 model.activation_situ_linear_beta=null model.latent_moe_use_norm=false
    model.routed_expert_hidden_size=null model.num_hash_layers=1 model.scoring_func=sqrtsoftplus
    train.bias_update_rule=sign
""".split()  # noqa: SIM905
HYPER_CHANGES = ["model.hc_sinkhorn_iters=1", "model.hc_eps=1e-3"]
COMPRESSED_CHANGES = """
    model.sliding_window=3 model.compress_rate_csa=3 model.compress_rate_hca=2 model.compress_rope_theta=50
    model.o_groups=4 model.o_lora_rank=4
""".split()  # noqa: SIM905
GROUPED_CHANGES = """
    model.num_key_value_heads=1 model.head_dim=12 model.partial_rotary_factor=0.5 model.attention_bias=true
    model.qk_norm=per_head model.rope_parameters.low_freq_factor=2 model.rope_parameters.high_freq_factor=8
""".split()  # noqa: SIM905
# These refuse input, make the keys above legal, or name an export; tests/config and tests/hf have their effects.
ELSEWHERE = {
    "model.export_as",
    "model.attention_type",
    "model.max_position_embeddings",
    "model.rope_parameters.rope_type",
    "optimizer.schedule",
}


@cache
def trained(*changes, base=BASE):
    config = with_overrides(small_config(*base.split()), *changes)
    trainer = new_trainer(config)
    for step in (1, 2, 3):
        trainer.schedule(step)
        trainer.step(batch(config, step))
    return torch.cat([tensor.flatten() for tensor in trainer.model.state_dict().values()])


@pytest.mark.parametrize("change", CHANGES)
def test_the_key_changes_the_result(change):
    assert trained(change).isfinite().all()
    assert not torch.equal(trained(change), trained())


@pytest.mark.parametrize("change", FRONTIER_CHANGES)
def test_the_key_of_an_optional_part_changes_the_result(change):
    base = f"{FRONTIER} model.num_nextn_predict_layers=1 train.global_batch_size=2"
    assert trained(change, base=base).isfinite().all()
    assert not torch.equal(trained(change, base=base), trained(base=base))


@pytest.mark.parametrize("change", MUON_CHANGES)
def test_the_key_of_muon_changes_the_result(change):
    base = f"{BASE} optimizer.name=muon"
    assert trained(change, base=base).isfinite().all()
    assert not torch.equal(trained(change, base=base), trained(base=base))


@pytest.mark.parametrize("change", HYPER_CHANGES)
def test_the_key_of_hyper_connections_changes_the_result(change):
    assert not torch.equal(trained("model.hc_mult=2", change), trained("model.hc_mult=2"))


@pytest.mark.parametrize("change", COMPRESSED_CHANGES)
def test_the_key_of_compressed_attention_changes_the_result(change):
    base = f"{COMPRESSED} model.num_nextn_predict_layers=0 model.first_k_dense_replace=3 train.global_batch_size=2"
    assert not torch.equal(trained(change, base=base), trained(base=base))


@pytest.mark.parametrize("change", GROUPED_CHANGES)
def test_the_key_of_grouped_query_attention_changes_the_result(change):
    base = f"{GROUPED} {LLAMA3} model.num_hidden_layers=1 model.num_nextn_predict_layers=0 train.global_batch_size=2"
    assert not torch.equal(trained(change, base=base), trained(base=base))


@pytest.mark.parametrize("change", MOE_CHANGES)
def test_the_key_of_an_expert_layer_changes_the_result(change):
    base = f"{BASE} {K3_EXPERTS} {QUANTILES}"
    assert trained(change, base=base).isfinite().all()
    assert not torch.equal(trained(change, base=base), trained(base=base))


def test_the_same_keys_give_the_same_result():
    assert torch.equal(trained("run.seed=0"), trained())


def test_no_key_is_left_out():
    def keys(section, prefix):
        for name, value in section:
            yield from keys(value, f"{prefix}{name}.") if isinstance(value, BaseModel) else [prefix + name]

    config, changes = (
        Config(),
        CHANGES + FRONTIER_CHANGES + MOE_CHANGES + MUON_CHANGES + HYPER_CHANGES + GROUPED_CHANGES + COMPRESSED_CHANGES,
    )
    for key in {*keys(config.model, "model."), *keys(config.optimizer, "optimizer.")} - ELSEWHERE:
        assert any(change.startswith((f"{key}=", f"{key}.")) for change in changes), key
