"""The time of a whole training step in each recipe, on the step benchmark's shapes.

The recipes take turns, step by step, so that a drift in the machine's speed meets all alike. Each time is the median
after one step to warm up. A step has a single micro-batch, which is the worst case for `fp8` and `fp4_qat`: they
quantise every weight once a step, however many tokens it has.
"""

import argparse
import statistics
import time

import torch
from step import SHAPES

from megatrain.config import load_config
from megatrain.parallel.world import join
from megatrain.train.batches import build_batch
from megatrain.train.trainer import Trainer

RECIPES = ("bf16", "fp8", "fp4_qat")


def step_seconds(words: list[str], steps: int) -> list[float]:
    with join() as world:
        trainers = [Trainer(load_config([*words, f"precision.recipe={recipe}"]), world) for recipe in RECIPES]
        config, times = trainers[0].config, [list[float]() for _ in RECIPES]
        for trainer in trainers:
            trainer.initialise()
            trainer.schedule(1)
        warm_up = 3 if world.device.type == "cuda" else 1  # CUDA graphs are checked in the third step
        for _ in range(warm_up + steps):
            shape = config.train.global_batch_size, config.data.seq_len + 1
            samples = torch.randint(config.model.vocab, shape, device=world.device)
            for trainer, own in zip(trainers, times, strict=True):
                start = time.perf_counter()
                trainer.step(build_batch(config, samples, eos_id=0))
                torch.get_device_module(world.device).synchronize()
                own.append(time.perf_counter() - start)
    return [statistics.median(own[warm_up:]) for own in times]


def main() -> None:
    shapes = SHAPES["cuda" if torch.cuda.is_available() else "cpu"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=["small"] if "small" in shapes else list(shapes))
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    print("| Shape | `bf16`, ms | `fp8`, ms | `fp4_qat`, ms | `fp8` / `bf16` | `fp4_qat` / `fp8` |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in args.shapes:
        words = shapes[name].split()
        bf16, fp8, fp4 = step_seconds([*words, words[-1].replace("global", "micro")], args.steps)
        print(
            f"| {name} | {bf16 * 1e3:.0f} | {fp8 * 1e3:.0f} | {fp4 * 1e3:.0f} | {fp8 / bf16:.2f} | {fp4 / fp8:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
