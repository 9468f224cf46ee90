"""A very small model, and ways to train it and look at whole tensors on any layout."""

import math
from dataclasses import replace

import torch

from megatrain.config import load_config, with_overrides
from megatrain.model.batch import Batch
from megatrain.parallel.world import join
from megatrain.train.batches import build_batch
from megatrain.train.trainer import Trainer

EOS = 1
SHAPE = """
    model.vocab_size=67 model.hidden_size=24 model.num_hidden_layers=3 model.intermediate_size=40
    model.moe_intermediate_size=12 model.n_routed_experts=8 model.n_group=4 model.topk_group=3
    model.num_experts_per_tok=3
    model.routed_scaling_factor=2.5 model.num_attention_heads=4 model.q_lora_rank=14 model.kv_lora_rank=10
    model.qk_nope_head_dim=6 model.qk_rope_head_dim=4 model.v_head_dim=8 model.num_nextn_predict_layers=2
    model.initializer_range=0.15 data.seq_len=12 data.mask_documents=true precision.recipe=fp32
    train.steps=3 train.global_batch_size=8 train.balance_weight=0.05 train.bias_update_speed=0.01
    optimizer.lr=1e-3 optimizer.warmup_steps=0
"""
SPARSE = "model.index_topk=5 model.index_n_heads=3 model.index_head_dim=8"
LINEAR = "model.layer_types=[linear_attention,full_attention] model.linear_num_heads=4 model.linear_head_dim=6"
ENGRAM = "model.engram_layers=[0,2] model.engram_heads=2 model.engram_head_dim=3 model.engram_table_size=20"
GROUPED = "model.attention_type=grouped_query model.num_key_value_heads=2 model.head_dim=8"
FRONTIER = f"{SPARSE} {LINEAR} {ENGRAM}"
HYPER = "model.hc_mult=3 model.hc_sinkhorn_iters=3"
K3 = f"""
    {LINEAR} model.attn_res_block_size=2 model.mla_use_nope=true model.mla_use_output_gate=true model.hidden_act=situ
    model.linear_lower_bound=-5 model.linear_full_rank_gate=true model.routed_expert_hidden_size=16
"""


def small_config(*overrides):
    """A later override of a key replaces an earlier one."""
    return with_overrides(load_config(SHAPE.split()), *{text.partition("=")[0]: text for text in overrides}.values())


def samples_of(config, step=1):
    """Random tokens with separators at random places, so that sequences have unequal numbers of targets."""
    generator = torch.Generator().manual_seed(step)
    shape = (len(config.train.samples(step)), config.data.seq_len + 1)
    tokens = torch.randint(2, config.model.vocab, shape, generator=generator)
    return tokens.masked_fill(torch.rand(shape, generator=generator) < 0.15, EOS)


def as_batch(config, samples):
    return build_batch(config, samples, EOS)


def batch(config, step=1):
    return as_batch(config, samples_of(config, step))


def context_of(model, ids, documents=None):
    """For ids [B, S] as they are, with documents [B, S] that need no separators."""
    whole = Batch.from_samples(torch.nn.functional.pad(ids, (0, 1)), model.config.num_nextn_predict_layers)
    return model.context(replace(whole, documents=documents))


def new_trainer(config):
    with join() as world:
        trainer = Trainer(config, world)
    trainer.initialise()
    trainer.schedule(1)
    return trainer


def share(trainer, step=1):
    samples = samples_of(trainer.config, step)
    return as_batch(trainer.config, samples[list(trainer.share(range(len(samples))))].to(trainer.world.device))


def snapshot(trainer, grads=False):
    """(primary, piece) for this rank's weights or gradients."""
    shards = [shard for shard in trainer.engine.shards() if shard.grad is not None or not grads]
    return [
        (s.primary, piece) for s in shards for piece in s.pieces((dense_grad(s) if grads else s.value).cpu().clone())
    ]


def dense_grad(shard):
    if shard.rows is None:
        return shard.grad
    width = len(shard.placement.columns)
    return torch.zeros_like(shard.value).view(-1, width).index_add_(0, shard.rows, shard.grad.view(-1, width)).view(-1)


def assemble(*snapshots):
    """Whole tensors on the CPU, by name, from the snapshots of all ranks.

    Every value must be finite. Primary pieces must cover each tensor exactly once, and every other copy must equal
    them bit for bit.
    """
    whole, seen = {}, {}
    for primary, piece in sorted((item for items in snapshots for item in items), key=lambda item: not item[0]):
        assert piece.data.isfinite().all(), f"{piece.name} is not finite"
        size = (piece.shape[0], math.prod(piece.shape[1:]))
        tensor = whole.setdefault(piece.name, piece.data.new_zeros(piece.shape)).view(size)
        area = (slice(piece.row, piece.row + len(piece.data)), slice(piece.column, piece.column + piece.data.shape[1]))
        if primary:
            tensor[area] = piece.data
            seen.setdefault(piece.name, torch.zeros(size))[area] += 1
        else:
            assert torch.equal(tensor[area], piece.data), f"copies of {piece.name} differ"
    assert all((seen[name] == 1).all() for name in whole)
    return whole


def record_training(config):
    """On each rank: the initial weights, each step's outcome and gradients, a validation, and the final weights."""
    trainer = new_trainer(config)
    record = {"initial": snapshot(trainer), "grads": [], "tallies": []}
    for step in range(1, config.train.steps + 1):
        trainer.schedule(step)
        outcome = trainer.forward_backward(share(trainer, step))
        record["grads"].append(snapshot(trainer, grads=True))
        record["tallies"].append(outcome)
        trainer.update(outcome, skip=torch.tensor(False, device=trainer.world.device))
        if step == 1:
            with torch.no_grad():
                record["validation"] = trainer.forward_backward(share(trainer, 99)).losses
    return record | {"final": snapshot(trainer)}


def relative_error(got, want):
    """The norm of the difference over the norm of `want`. Fails the test if either has a NaN or an infinity.

    It never returns NaN, because Python's `max` and `min` drop a NaN, and `not error > bound` accepts one.
    """
    assert got.shape == want.shape, "the shapes differ"
    assert got.isfinite().all() and want.isfinite().all(), "a compared value is not finite"
    return ((got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-300)).item()


def worst_error(got, want):
    """The largest relative error between two dictionaries of tensors, and the name of the tensor that has it."""
    assert got.keys() == want.keys()
    return max((relative_error(got[name], want[name]), name) for name in want)
