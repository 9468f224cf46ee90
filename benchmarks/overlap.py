"""Times a step with and without `parallel.overlap`, over a link so slow that traffic takes as long as computation.

    python -m benchmarks.overlap [--micro-batches 16] [--traffic 1.0] [section.key=value ...]

Two CPU ranks train four MoE blocks in FP8, in which attention takes about half of the time, as in DeepSeek-V3. Steps
on a link without delay give the time of the computation and the bytes sent, and those set the slow link's rate.
Give it two idle cores.
"""

import argparse
import time

import torch.distributed as dist

from megatrain.config import Config, with_overrides
from megatrain.train.trainer import Trainer
from tests.ranks import run_ranks
from tests.slow_link import Link, count_hidden_exchanges
from tests.small import new_trainer, share, small_config

RANKS = 2
MODEL = """
    model.vocab_size=128 model.hidden_size=256 model.num_hidden_layers=4 model.first_k_dense_replace=0
    model.num_nextn_predict_layers=0 model.moe_intermediate_size=128 model.n_routed_experts=8
    model.num_experts_per_tok=4 model.n_group=1 model.topk_group=1 model.num_attention_heads=8 model.q_lora_rank=128
    model.kv_lora_rank=128 model.qk_nope_head_dim=32 model.qk_rope_head_dim=32 model.v_head_dim=64
    model.initializer_range=0.02 data.seq_len=192 data.mask_documents=false precision.recipe=fp8
    train.micro_batch_size=1 parallel.ep=2
"""


def step_seconds(trainer: Trainer, link: Link, repeats: int) -> float:
    """The best time of some steps over this link."""
    batch, times = share(trainer), []
    for _ in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        with link.installed():
            trainer.step(batch)
        times.append(time.perf_counter() - start)
    return min(times)


def measure(config: Config, traffic: float, repeats: int) -> dict[str, float]:
    """Runs on each rank. `traffic` is the time that the link is busy, over the time of the computation."""
    trainers = {on: new_trainer(with_overrides(config, f"parallel.overlap={on}")) for on in ("false", "true")}
    found = {}
    for on, trainer in trainers.items():  # these steps also warm up
        hidden, exchanges = count_hidden_exchanges(trainer, share(trainer))
        found[f"hidden {on}"] = hidden / exchanges
    fast = Link()
    found["computation"] = step_seconds(trainers["false"], fast, repeats)
    rates = trainers["false"].world.gather(fast.bytes_sent / repeats / (traffic * found["computation"]))
    found["rate"] = sum(rates) / len(rates)
    for on, trainer in trainers.items():
        found[f"seconds {on}"] = step_seconds(trainer, Link(found["rate"]), repeats)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--micro-batches", type=int, default=16)
    parser.add_argument("--traffic", type=float, default=1.0, help="the link's time, over the computation's")
    parser.add_argument("--repeats", type=int, default=2, help="steps, of which the fastest counts")
    parser.add_argument("keys", nargs="*")
    args = parser.parse_args()
    config = small_config(*MODEL.split(), f"train.global_batch_size={RANKS * args.micro_batches}", *args.keys)
    found = run_ranks(RANKS, measure, config, args.traffic, args.repeats)[0]
    print(
        f"Without delay a step takes {found['computation']:.2f} s. The link carries {found['rate'] / 1e6:.1f} MB/s.\n"
    )
    print("| `parallel.overlap` | Exchanges in flight during another pass's GEMMs | Seconds a step |\n|---|--:|--:|")
    for on in ("false", "true"):
        print(f"| {on} | {found[f'hidden {on}']:.1%} | {found[f'seconds {on}']:.2f} |")
    print(f"\nWith overlap the step is {found['seconds false'] / found['seconds true']:.2f}× as fast.")


if __name__ == "__main__":
    main()
