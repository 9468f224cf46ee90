"""Counts what one training step would ask of an H100, without a GPU, and prints JSON.

    python benchmarks/count_step.py small
    python benchmarks/count_step.py deepseek-v2-lite parallel.ep=8 --ranks 8
    python benchmarks/count_step.py small --host        # time the host's side instead

The real Trainer runs as one rank of torch's `fake` process group, on tensors that hold no data but take a GPU's
branches. A few micro-batches are traced, and the second stands for all that were left out. Routing is even, and
every slot of sparse attention holds a key. The delta rule counts as fla-core's kernels. Engram has no category.

Launches, bytes and FLOPs are COUNTS. An eager operation is one launch (a sort or an attention backward is really
several) that reads each input and writes each output once; L2 is ignored. `floor_ms` is a roofline at the peaks.
`estimate_ms` is an ESTIMATE from the assumed rates, which `--rate name=value` changes. Neither includes waiting for the
host, which `micro_batch_ms_with_host` adds, or for other ranks; `sent_mb` has the bytes that collectives send.

`--host` runs the same code on real tensors of toy size, through Triton's real launch path up to the driver. It leaves
out the driver's own time for each launch, so it is a lower bound for a CPU like this one.
"""

import argparse
import json
from dataclasses import fields

from counting.costs import Rates
from counting.host import time_host
from counting.report import report
from counting.trace import trace_step

from megatrain.config import load_config, with_overrides


def parse_rate(text: str) -> tuple[str, float]:
    """Reads NAME=VALUE."""
    name, _, value = text.partition("=")
    known = [field.name for field in fields(Rates)]
    if name not in known:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
    return name, float(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", nargs="+", help="a preset or a file, then section.key=value overrides")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--logged", action="store_true", help="a step that also counts underflow")
    parser.add_argument("--host", action="store_true", help="time the host's side of a micro-batch")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--rate", action="append", default=[], type=parse_rate, metavar="NAME=VALUE")
    parser.add_argument("--top", type=int, default=25, help="operations to list")
    options = parser.parse_intermixed_args()
    config = load_config(options.config)
    if config.train.compile or config.data.mask_documents or config.parallel.engine != "torch":
        parser.error("train.compile, data.mask_documents and the deepspeed engine cannot be counted")
    if config.model.vocab_size is None:
        config = with_overrides(config, f"model.vocab_size={config.data.vocab_size}")
    if options.host:
        result = time_host(config, options.ranks, options.rank, options.repeats)
    else:
        trace = trace_step(config, options.ranks, options.rank, Rates(**dict(options.rate)), options.logged)
        result = report(trace, options.top)
    print(json.dumps({"config": options.config, "ranks": options.ranks, **result}, indent=1))


if __name__ == "__main__":
    main()
