"""Measures what context parallelism is for: each rank's activations, and its share of attention."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import torch

from megatrain.config import load_config
from megatrain.kernels.masked_attention import block_mask
from megatrain.model.context_parallel import ContextGroup, ContextParallel
from megatrain.spec.chunks import chunks_per_rank
from megatrain.spec.model import model_spec
from tests.fake_cluster import fake_rank
from tests.plan.layouts import Case, configure
from tests.ranks import CONTEXT
from tests.small import as_batch

LONG = "model.max_position_embeddings=163840 data.seq_len=131072 ep=64 zero_stage=3 shard_size=256 recompute=blocks"
LONG_STEPS = [
    Case("deepseek-v3", 3840, f"{LONG} cp=8 batch=480", 0),
    Case("deepseek-v3.2", 2048, f"{LONG} cp=32 batch=64", 0),
]
"""Each rank has one micro-batch and every block, so one rank stands for all."""
MEASURED = "model.max_position_embeddings=163840 data.seq_len=32768 batch=3 micro=1"


class Activations(NamedTuple):
    saved: int  # the bytes that a sequence's forward leaves on a rank
    peak: int  # the most that it and its backward add


def one_of(size, rank):
    """A rank that can select its tokens, and has no peers to gather from."""
    group = ContextGroup()
    group.rank, group.size = rank, size
    return group


def attention_blocks(documents, cp, preset="deepseek-v3"):
    """[cp]: the blocks that a GPU's attention runs on each rank, for a micro-batch with these documents [B, S]."""
    length, blocks = documents.shape[1] // cp, []
    chunks = chunks_per_rank(model_spec(load_config([preset]).model).layers, length, masks_documents=True)
    for rank in range(cp):
        ranks = ContextParallel.by_cost(one_of(cp, rank), documents, chunks)
        mask = block_mask(documents, ranks.positions(length, documents.device))
        blocks.append((mask.kv_num_blocks + mask.full_kv_num_blocks).sum())
    return torch.stack(blocks)


def random_documents(sequences, length, mean):
    """[sequences, 1, S]: micro-batches whose documents end at random, so that their lengths are geometric."""
    return (torch.rand(sequences, 1, length, generator=torch.Generator().manual_seed(0)) < 1 / mean).cumsum(2)


def activations(preset, keys, cp):
    """At 32,768 tokens, on the fake back end."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(_activations, configure(preset, f"{MEASURED} {keys} cp={cp}")).result()


class _Measured(Exception):
    """Ends the step early."""


def _activations(config):
    """Of the second micro-batch, by which time the working weights and the gradients exist."""
    with fake_rank(config, config.parallel.cp, 0) as (trainer, memory):
        starts, ends = [], []

        def before(*_):
            if len(starts) == 2:
                raise _Measured
            starts.append(memory.now)
            memory.peak = memory.now

        trainer.engine.part.objective.register_forward_pre_hook(before)
        trainer.engine.part.objective.register_forward_hook(lambda *_: ends.append(memory.now))
        trainer.schedule(1)
        with suppress(_Measured):
            trainer.forward_backward(as_batch(config, torch.zeros(3, config.data.seq_len + 1, dtype=torch.long)))
        return Activations(ends[1] - starts[1], memory.peak - starts[1])
