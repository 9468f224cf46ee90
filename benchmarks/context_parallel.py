"""What context parallelism holds, and how evenly it shares attention: `python -m benchmarks.context_parallel`.

Memory is that of live tensors on one rank of torch's fake back end, as in `memory_model.py`. Attention's work is the
blocks of 128 queries by 128 keys that a GPU's mask lists. `--full` adds whole steps of DeepSeek-V3 and V3.2 at 131,072
tokens, which take some minutes.
"""

import argparse

import torch

from tests.parallel.context_costs import LONG_STEPS, activations, attention_blocks

LENGTH = 131072
SHORT = "layers=4 model.first_k_dense_replace=1"
MODELS = [
    ("deepseek-v3", f"{SHORT} recompute=none"),
    ("deepseek-v3", f"{SHORT} recompute=projections"),
    ("deepseek-v3.2", f"{SHORT} recompute=none"),
]


def memory() -> None:
    print(
        "| Model | Keys | Saved on one rank, GB | At cp=4 | Peak on one rank, GB | At cp=4 |\n|---|---|--:|--:|--:|--:|"
    )
    for preset, keys in MODELS:
        alone, shared = (activations(preset, keys, cp) for cp in (1, 4))
        cells = (f"{whole / 1e9:.1f} | {part / whole:.3f}" for whole, part in zip(alone, shared, strict=True))
        print(f"| {preset} | {keys.split()[-1]} | {' | '.join(cells)} |", flush=True)


def balance() -> None:
    """Documents end at random, so their lengths are geometric. Each figure is over 16 sequences."""
    print("\n| Mean document | cp | Blocks run, of causal | Busiest over mean |\n|--:|--:|--:|--:|")
    causal = LENGTH // 128 * (LENGTH // 128 + 1) / 2
    for mean in (None, 32768, 4096):
        ends = torch.rand(16, LENGTH, generator=torch.Generator().manual_seed(0)) < (1 / mean if mean else 0)
        for cp in (4, 8):
            blocks = attention_blocks(ends.cumsum(1), cp).double()
            share, uneven = blocks.sum(0).mean() / causal, blocks.amax(0).sum() / blocks.mean(0).sum()
            print(f"| {mean or 'The sequence'} | {cp} | {share:.3f} | {uneven:.3f} |", flush=True)


def long_steps() -> None:
    print("\n| Step | Allocated GB | Predicted |\n|---|--:|--:|")
    for case in LONG_STEPS:
        predicted, allocated, _ = case.measure()
        print(f"| {case} | {allocated / 1e9:.1f} | {predicted / allocated - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true")
    is_full = parser.parse_args().full
    memory()
    balance()
    if is_full:
        long_steps()
