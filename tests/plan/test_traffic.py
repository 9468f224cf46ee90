"""Bytes sent by real steps, against the prediction and against the least possible."""

from functools import cache

import pytest
import torch

from megatrain.config import load_config
from megatrain.config.layout import resolve_layout
from megatrain.model.builder import Builder
from megatrain.model.router import Router
from megatrain.plan.job import Job
from megatrain.plan.traffic import bytes_per_token, unit_traffic
from megatrain.precision import Precision
from megatrain.spec.layers.moe import MoESpec
from megatrain.spec.routing import ranks_visited
from tests.wire import KINDS, count_step, minimum, wide_config

FP8, BF16 = "ep=2", "ep=2 precision.recipe=bf16"
COMBINED = "tp=2 pp=2 ep=2 schedule=dualpipev precision.recipe=fp32 train.micro_batch_size=4"
SHORT = "data.seq_len=8 train.micro_batch_size=2 precision.recipe=fp32"
TWO_HOPS = "ep=4 node_size=2"
LATENT = "model.routed_expert_hidden_size=128 model.num_hash_layers=1"
SHARED = "cp=4 train.global_batch_size=1"
RANKS = {
    SHARED: 4,
    f"{SHORT} cp=2 train.global_batch_size=2 train.recompute=blocks model.index_topk=4 model.index_head_dim=128 "
    "model.engram_layers=[1] model.layer_types=[linear_attention,full_attention]": 2,
    "cp=2 data.seq_len=768 model.max_position_embeddings=768 train.global_batch_size=1 precision.recipe=fp32 "
    "data.mask_documents=true model.engram_layers=[1]": 2,  # three chunks a rank
    TWO_HOPS: 4,
    f"{FP8} {LATENT} train.recompute=blocks": 2,
    FP8: 2,
    BF16: 2,
    COMBINED: 4,
    f"{SHORT} zero_stage=3 shard_size=2": 4,
    f"{SHORT} zero_stage=3 precision.recipe=mxfp8 train.global_batch_size=4": 2,
    f"{SHORT} zero_stage=3 pp=2 schedule=interleaved": 4,
    f"{SHORT} zero_stage=2 tp=2 train.recompute=blocks model.q_lora_rank=null": 4,
    f"{SHORT} tp=2 model.index_topk=4 model.index_head_dim=128 model.engram_layers=[1] "
    "model.layer_types=[linear_attention,full_attention]": 2,
}


@cache
def counted(layout):
    return count_step(wide_config(layout), RANKS[layout])


@pytest.mark.parametrize("layout", RANKS)
def test_prediction_is_within_two_percent(layout):
    config = wide_config(layout)
    predicted = bytes_per_token(Job.of(config, resolve_layout(config, RANKS[layout])))._asdict()
    assert predicted == pytest.approx(counted(layout)[0], rel=0.02)


@pytest.mark.parametrize("layout", [FP8, BF16, COMBINED, SHARED])
def test_traffic_is_within_a_tenth_of_the_minimum(layout):
    sent, _, crossings, _ = counted(layout)
    least = minimum(wide_config(layout), RANKS[layout], crossings)
    for kind in KINDS:
        assert least[kind] <= sent[kind] <= 1.1 * least[kind], kind


def test_the_share_of_two_hops_that_crosses_the_network_is_predicted():
    config = wide_config(TWO_HOPS)
    job = Job.of(config, resolve_layout(config, RANKS[TWO_HOPS]))
    unit = next(unit for unit in job.planned.units if unit.expert_layers)
    sent, _, _, over_network = counted(TWO_HOPS)
    share = over_network / (sent["dispatch"] + sent["combine"])
    assert unit_traffic(unit, job.work, True).network_share == pytest.approx(share, rel=0.02)


def test_fp8_dispatch_is_about_half_of_bf16s():
    assert counted(FP8)[0]["dispatch"] <= 0.55 * counted(BF16)[0]["dispatch"]


def test_a_token_crosses_to_a_rank_once():
    _, rows, crossings, _ = counted(BF16)
    config = wide_config(BF16)
    tokens = config.train.global_batch_size * config.data.seq_len
    for sent, pairs in zip(rows, crossings, strict=True):
        assert sent[: 2 * len(pairs) : 2] == pairs  # forward alternates dispatch and combine
        assert 0 < max(pairs) <= tokens / 2  # of its 4 choices, a token has 2 on the other rank on average


@pytest.mark.parametrize(("preset", "ep"), [("deepseek-v3", 8), ("deepseek-v3", 64), ("deepseek-v2-lite", 8)])
def test_assumed_routing_is_the_routers_on_independent_scores(preset, ep):
    model = load_config([preset]).model
    model = model.model_copy(update={"hidden_size": model.n_routed_experts})
    precision = Precision(load_config([]).precision, torch.device("cpu"))
    router = Router(
        model,
        Builder(
            {each.name: each for each in MoESpec(model, model.first_k_dense_replace).parameters()}, precision, 0
        ).under("gate"),
    ).requires_grad_(False)
    router.weight.copy_(torch.eye(model.hidden_size))
    router.e_score_correction_bias.zero_()
    x = torch.randn(4000, model.hidden_size, generator=torch.Generator().manual_seed(0))
    owners = router(x)[1].expert_ids // (model.n_routed_experts // ep)
    assert ranks_visited(model, ep) == pytest.approx(sum(len(set(row)) for row in owners.tolist()) / len(x), rel=0.01)
