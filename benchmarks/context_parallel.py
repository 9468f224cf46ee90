"""What context parallelism holds, and how evenly it shares attention: `python -m benchmarks.context_parallel`.

Memory is that of live tensors on one rank of torch's fake back end, as in `memory_model.py`. Attention's work is the
blocks of 128 queries by 128 keys that a GPU's mask lists. `--full` measures the activations of whole models and not of
four blocks, and adds steps of DeepSeek-V3 and V3.2 at 131,072 tokens. That takes some minutes.
"""

import argparse
from itertools import product

import torch

from tests.parallel.context_costs import LONG_STEPS, activations, attention_blocks, random_documents

LENGTH = 131072
SHORT = "layers=4 model.first_k_dense_replace=1"
MODELS = [*(("deepseek-v3", recompute) for recompute in ("none", "projections", "blocks")), ("deepseek-v3.2", "none")]


def memory(keys: str) -> None:
    print("| Model | Recompute | Saved on one rank, GB | At cp=4 | Peak on one rank, GB | At cp=4 |")
    print("|---|---|--:|--:|--:|--:|")
    for preset, recompute in MODELS:
        alone, shared = (activations(preset, f"{keys} recompute={recompute}", cp) for cp in (1, 4))
        cells = (f"{whole / 1e9:.1f} | {part / whole:.3f}" for whole, part in zip(alone, shared, strict=True))
        print(f"| {preset} | {recompute} | {' | '.join(cells)} |", flush=True)


def balance() -> None:
    """Each figure is over 8 micro-batches of one sequence."""
    degrees = (4, 8, 32)
    print(f"\n| Model | Mean document | Blocks run, of causal | Busiest over mean at cp={degrees} |\n|---|--:|--:|--:|")
    causal = LENGTH // 128 * (LENGTH // 128 + 1) / 2
    for preset, mean in product(("deepseek-v3", "kimi-k3"), (32768, 4096, 1024)):
        micro_batches = random_documents(8, LENGTH, mean)
        blocks = [
            torch.stack([attention_blocks(each, cp, preset) for each in micro_batches]).double() for cp in degrees
        ]
        uneven = ", ".join(f"{each.amax(1).sum() / each.mean(1).sum():.3f}" for each in blocks)
        print(f"| {preset} | {mean} | {blocks[0].sum(1).mean() / causal:.3f} | {uneven} |", flush=True)


def long_steps() -> None:
    print("\n| Step | Allocated GB | Predicted |\n|---|--:|--:|")
    for case in LONG_STEPS:
        predicted, allocated, _ = case.measure()
        print(f"| {case} | {allocated / 1e9:.1f} | {predicted / allocated - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true")
    is_full = parser.parse_args().full
    memory("" if is_full else SHORT)
    balance()
    if is_full:
        long_steps()
