"""The layouts on which predicted memory is compared with the trainer's. The benchmark prints them all."""

from dataclasses import replace
from typing import NamedTuple

from megatrain.config import load_config
from megatrain.config.layout import resolve_layout
from megatrain.plan.job import Job
from megatrain.plan.memory import rank_memory
from tests.fake_cluster import dry_run, real_peaks

SECTIONS = {"micro": "train.micro_batch_size", "batch": "train.global_batch_size", "recompute": "train.recompute"}
SECTIONS |= {"recipe": "precision.recipe", "layers": "model.num_hidden_layers"}


def configure(preset, keys):
    """From keys with short names."""
    pairs = [key.split("=") for key in keys.split()]
    keys = [f"{name if '.' in name else SECTIONS.get(name, f'parallel.{name}')}={value}" for name, value in pairs]
    keys += ["train.batch_ramp=null"] * any(name == "batch" for name, _ in pairs)
    vocabulary = [f"model.vocab_size={load_config([preset]).data.vocab_size}"] * preset.startswith(("tiny", "small"))
    return load_config([preset, *vocabulary, *keys])


class Case(NamedTuple):
    preset: str
    ranks: int
    keys: str
    rank: int | None = None  # on the fake back end; otherwise all ranks really run

    def __str__(self):
        return f"{self.preset} on {self.ranks}, {self.keys}" + ("" if self.rank is None else f", rank {self.rank}")

    def measure(self):
        """For the fullest rank or the chosen one: bytes predicted, bytes allocated, and a dry run's host memory."""
        config = configure(self.preset, self.keys)
        job = Job.of(config, resolve_layout(config, self.ranks), gpu=self.rank is not None)
        job = replace(job, batch_size=len(config.train.samples(1)))
        if self.rank is None:
            predicted = max(sum(rank_memory(job, rank)) for rank in range(config.parallel.pp))
            return predicted, max(real_peaks(config, self.ranks)), None
        predicted = sum(rank_memory(job, self.rank * config.parallel.pp // self.ranks))
        return predicted, *dry_run(config, self.ranks, self.rank)


ON_CPU = [
    Case("tiny", 1, "layers=2 recipe=fp8"),
    Case("tiny", 1, "layers=2 recipe=fp32 micro=4"),
    Case("tiny", 1, "layers=2 recipe=bf16 micro=4 recompute=blocks"),
    Case("tiny", 1, "layers=2 recipe=bf16 train.freeze_trunk=true"),
    Case("tiny", 2, "layers=2 recipe=bf16 micro=2 zero_stage=2"),
    Case("tiny", 2, "layers=2 recipe=fp32 micro=2 zero_stage=3"),
    Case("tiny", 2, "layers=2 recipe=bf16 tp=2 ep=2 recompute=projections"),
    Case("tiny", 2, "layers=3 recipe=bf16 pp=2 schedule=zero_bubble"),
    Case("tiny", 2, "layers=3 recipe=fp32 pp=2 schedule=interleaved model.tie_word_embeddings=true"),
    Case("tiny", 1, "layers=2 recipe=bf16 model.mtp_style=parallel"),
    Case("tiny", 2, "layers=2 recipe=bf16 micro=2 optimizer.name=muon"),
    Case("tiny-frontier", 1, "layers=2 recipe=bf16 micro=4"),
]
ONLY_EXPERTS = "layers=2 model.first_k_dense_replace=0 model.vocab_size=1024"
LATENT = "model.routed_expert_hidden_size=1024 model.scoring_func=sigmoid train.bias_update_rule=quantile"
ONLY_ATTENTION = "model.num_nextn_predict_layers=0 model.vocab_size=1024 model.intermediate_size=2048"
ONLY_ATTENTION += " model.first_k_dense_replace=1"
AS_ON_GPU = [
    Case("deepseek-v2-lite", 16, "layers=5 batch=64 micro=1 ep=2", 0),
    Case("deepseek-v2-lite", 16, "layers=3 batch=32 micro=1 ep=2 zero_stage=3", 0),
    Case("small", 1, "layers=3 batch=16", 0),
    Case("deepseek-v3.2", 1, f"layers=1 batch=1 micro=1 recompute=none data.seq_len=16384 {ONLY_ATTENTION}", 0),
    # The dense MLP, whose width 128 does not divide, sets the first one's peak, and the experts the second one's.
    Case("deepseek-v2-lite", 1, "layers=1 batch=4 micro=4 model.vocab_size=1024", 0),
    Case("deepseek-v2-lite", 32, f"{ONLY_EXPERTS} batch=128 micro=4 ep=32 node_size=8", 0),
    Case("deepseek-v2-lite", 8, f"{ONLY_EXPERTS} {LATENT} batch=32 micro=4 ep=8", 0),
    Case("deepseek-v2-lite", 16, "layers=3 batch=32 zero_stage=3 shard_size=8 recompute=blocks", 0),
    # One micro-batch, whose backward makes each block's transposed FP8 weights and frees them again.
    Case("qwen3-30b-a3b", 64, "layers=3 batch=64 micro=1 ep=8 recompute=blocks model.vocab_size=1024", 0),
    # With no dense block and a small head, the peak lies inside a pair.
    Case("deepseek-v2-lite", 8, "layers=3 batch=24 ep=8 model.vocab_size=1024 model.first_k_dense_replace=0", 0),
    Case("deepseek-v3", 2048, "batch=256 pp=16 ep=32 zero_stage=2", 0),
]
V3_RANKS = [0, 1024, 2047]
V3_SHORT = [Case("deepseek-v3", 2048, "batch=256 pp=16 ep=64", rank) for rank in V3_RANKS]
V3_DUALPIPEV = [Case("deepseek-v3", 2048, "batch=4096 pp=16 ep=64 schedule=dualpipev", rank) for rank in V3_RANKS]
V3_FIRST_STEP = [Case("deepseek-v3", 2048, "pp=16 ep=64", rank) for rank in V3_RANKS]
