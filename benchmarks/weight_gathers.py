"""What one rank of DeepSeek-V3 gathers and holds of its weights: `python -m benchmarks.weight_gathers [key=value ...]`.

It counts a step of the real trainer on torch's fake back end, under even routing. The first column turns off both the
gathers in the recipe's format and the merging of the experts' wgrads.
"""

import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from megatrain.config import Config, load_config, with_overrides
from megatrain.kernels.triton.launch import KernelLaunch
from megatrain.parallel.fsdp import DataParallel
from megatrain.precision import Linear
from tests.fake_cluster import fake_rank
from tests.ranks import CONTEXT
from tests.small import as_batch

LAYOUT = "parallel.tp=2 parallel.ep=8 parallel.pp=32 parallel.schedule=zero_bubble train.micro_batch_size=1"
TWELVE_MICRO_BATCHES = "train.global_batch_size=384 train.batch_ramp=null"


class GatherCounts(NamedTuple):
    gathered: int
    """The bytes that FSDP's all-gathers yield in the step."""
    linear_fp32: int
    """The bytes behind the linear layers' `weight` when the last backward has run."""
    other_fp32: int
    """Those behind all other parameters: norms and routers."""
    peak: int
    wgrad_rows: dict[int, int]
    """How many launches of the experts' wgrads had each number of rows for an expert."""


def _count(config: Config, ranks: int, rank: int, in_fp32: bool) -> GatherCounts:
    gathered, held, parts = [], Counter[bool](), Counter[int]()
    all_gather, finish = _fsdp_param_group.foreach_all_gather, DataParallel.finish

    def counted_gather(*args: Any) -> Any:
        result: Any = all_gather(*args)
        gathered.append(result.all_gather_output.nbytes)
        return result

    def counted_finish(data_parallel: DataParallel) -> None:
        for module in trainer.model.modules():
            for parameter in module.parameters(recurse=False):
                held[isinstance(module, Linear)] += parameter.untyped_storage().nbytes()
        finish(data_parallel)

    class Launches:  # a list of them would keep their tensors alive
        def append(self, job: KernelLaunch) -> None:
            if job.name.endswith("weight_gradient") and ("STARTS" in job.reads or "STARTS0" in job.reads):
                parts[int(job.numbers.get("parts", 1))] += 1

    with ExitStack() as stack:
        if in_fp32:
            config = with_overrides(config, "parallel.max_merged_wgrads=1")
            stack.enter_context(patch("megatrain.parallel.fsdp.narrow_weight", lambda *_: None))
        trainer, memory = stack.enter_context(fake_rank(config, ranks, rank))
        stack.enter_context(patch.object(_fsdp_param_group, "foreach_all_gather", counted_gather))
        stack.enter_context(patch.object(DataParallel, "finish", counted_finish))
        stack.enter_context(patch("megatrain.kernels.triton.launch._records", [Launches()]))
        trainer.schedule(1)
        sequences = len(trainer.share(config.train.samples(1)))
        trainer.step(as_batch(config, torch.zeros(sequences, config.data.seq_len + 1, dtype=torch.long)))
    model, parallel = config.model, config.parallel
    tokens = trainer.layout.micro_batch_size * config.data.seq_len // parallel.tp
    rows = tokens * model.num_experts_per_tok * parallel.ep // model.n_routed_experts
    by_rows = {count * rows: launches for count, launches in sorted(parts.items())}
    return GatherCounts(sum(gathered), held[True], held[False], memory.peak, by_rows)


def count_gathers(config: Config, ranks: int, rank: int, in_fp32: bool = False) -> GatherCounts:
    """Counts the first step, in a process of its own."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(_count, config, ranks, rank, in_fp32).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", metavar="key=value")
    parser.add_argument("--ranks", type=int, default=2048)
    parser.add_argument("--rank", type=int, default=1024)
    arguments = parser.parse_args()
    config = with_overrides(
        load_config(["deepseek-v3", *LAYOUT.split(), *TWELVE_MICRO_BATCHES.split()]), *arguments.keys
    )
    columns = [count_gathers(config, arguments.ranks, arguments.rank, in_fp32) for in_fp32 in (True, False)]
    print("| | FP32 gathers, no merging | Default |\n|---|--:|--:|")
    titles = ("Gathered in a step", "FP32 held, linear layers", "FP32 held, norms and routers", "Peak memory")
    for index, title in enumerate(titles):
        print(f"| {title}, GB |", " | ".join(f"{column[index] / 1e9:.3f}" for column in columns), "|")
    print("| Expert wgrad launches, by rows an expert |", " | ".join(str(column.wgrad_rows) for column in columns), "|")


if __name__ == "__main__":
    main()
