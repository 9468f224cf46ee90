"""Bytes sent for each token beside the arithmetic minimum and the plan: `python -m benchmarks.communication`.

Each layout takes one real step on Gloo ranks, and every collective is intercepted. An all-to-all counts its rows for
other ranks; gathers and reductions count as rings. `tests/wire.py` derives the minimum: for experts, one row each way
for each pair of a token and another rank that the router really chose, without ids or weights.
"""

from megatrain.config.layout import resolve_layout
from megatrain.plan.job import Job
from megatrain.plan.traffic import bytes_per_token
from tests.wire import KINDS, count_step, minimum, wide_config

FP8, BF16 = "ep=4", "ep=4 precision.recipe=bf16"
RANKS = {FP8: 4, BF16: 4, "tp=2 pp=2 ep=2 schedule=dualpipev": 8, "cp=2": 2, "cp=4": 4}


def main() -> None:
    print("| Ranks | Layout | Kind | Bytes a token | Over the minimum | Plan |\n|--:|---|---|--:|--:|--:|")
    dispatch = {}
    for layout, ranks in RANKS.items():
        config = wide_config(f"{layout} train.global_batch_size=32")
        sent, _, crossings, _ = count_step(config, ranks)
        least, dispatch[layout] = minimum(config, ranks, crossings), sent["dispatch"]
        planned = bytes_per_token(Job.of(config, resolve_layout(config, ranks)))._asdict()
        for kind in filter(sent.get, KINDS):
            errors = f"{sent[kind] / least[kind] - 1:+.1%} | {planned[kind] / sent[kind] - 1:+.1%}"
            print(f"| {ranks} | {layout} | {kind} | {sent[kind]:,.0f} | {errors} |", flush=True)
    print(f"\nFP8 dispatch is {dispatch[FP8] / dispatch[BF16]:.3f} of BF16's.")


if __name__ == "__main__":
    main()
