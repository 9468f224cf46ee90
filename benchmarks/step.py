"""A whole training step of megatrain, transformers and TorchTitan on the same shapes, side by side.

Each setting runs in a process of its own: one step to warm up (on a GPU three, in which megatrain captures and checks
its CUDA graphs), then the median of the timed steps. A step is forward, backward, clipping and AdamW on random tokens,
with MTP off, as the peers do not train it. "Skewed" routing gives the first experts a router bias that draws
several times their share of the tokens.

MFU counts 2 FLOPs for each multiply-add of the active weights and of causal attention, (S + 1) / 2 keys a query, times
3 for forward and backward. Its peak is the GPU's dense BF16 rate, or this CPU's best measured GEMM rate. Memory is
the peak allocated on a GPU, and on a CPU the peak resident size above that after the imports.

A peer that is not installed is skipped and named. The script exits 1 if a step of megatrain's own fails.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from peers import STEPS

from megatrain.config import Config, load_config
from megatrain.precision.backends import triton_obstacle
from megatrain.recipes import RECIPES
from megatrain.spec.model import count_parameters, training_flops
from megatrain.train.hardware import peak_flops_of

SHAPES = {
    "cpu": {
        "narrow": "tiny model.hidden_size=256 model.intermediate_size=768 model.n_routed_experts=16 "
        "model.num_experts_per_tok=4 model.kv_lora_rank=128 model.qk_rope_head_dim=32 model.vocab_size=8192 "
        "data.seq_len=512 train.global_batch_size=4",
        "long": "small model.hidden_size=256 model.num_hidden_layers=3 model.intermediate_size=768 "
        "model.moe_intermediate_size=128 model.num_attention_heads=4 model.q_lora_rank=null model.kv_lora_rank=128 "
        "model.vocab_size=16384 data.seq_len=4096 train.global_batch_size=1",
        "wide": "small model.hidden_size=512 model.num_hidden_layers=4 model.intermediate_size=1536 "
        "model.moe_intermediate_size=256 model.num_attention_heads=4 model.q_lora_rank=256 model.kv_lora_rank=128 "
        "model.vocab_size=32768 data.seq_len=1024 train.global_batch_size=2",
    },
    "cuda": {
        "v2-lite": "moonlight-16b model.num_hidden_layers=4 model.vocab_size=102400 model.intermediate_size=10944 "
        "data.seq_len=4096 optimizer.name=adamw train.global_batch_size=2",
        "v3": "deepseek-v3 model.num_hidden_layers=2 model.first_k_dense_replace=1 model.n_routed_experts=16 "
        "model.n_group=4 model.topk_group=2 model.vocab_size=32768 train.batch_ramp=null train.recompute=none "
        "optimizer.moments=fp32 train.global_batch_size=2",
        "small": "small model.vocab_size=32768 train.global_batch_size=8",
    },
}
TOY = (
    "tiny model.num_hidden_layers=1 model.first_k_dense_replace=0 model.n_routed_experts=4 model.vocab_size=512 "
    "data.seq_len=16 train.global_batch_size=1 train.cuda_graphs=false"
)
OURS = {"cpu": ["bf16", "bf16 compile", "fp8", "fp32"], "cuda": ["fp8", "bf16", "fp8 compile"]}
PEERS = {
    "cpu": {
        "transformers": [
            "fp32",
            "fp32 grouped",
            "bf16",
            "bf16 grouped",
            "fp32 grouped compile",
            "bf16 grouped compile",
        ],
        "torchtitan": ["fp32 grouped", "bf16 grouped", "fp32 grouped compile", "bf16 grouped compile"],
    },
    "cuda": {
        "torchtitan": ["bf16 grouped compile", "bf16 grouped compile flex", "bf16 grouped compile float8"],
        "transformers": ["bf16 grouped", "bf16 grouped compile"],
    },
}


def measure(name: str, setting: str, config: Config, kind: str, skewed: bool, steps: int) -> tuple[float, float]:
    """Tokens a second, and peak bytes."""
    device, experts = torch.device(kind), config.model.n_routed_experts
    import_module(
        {
            "transformers": "transformers.models.deepseek_v3.modeling_deepseek_v3",
            "torchtitan": "torchtitan.models.deepseek_v3",
        }.get(name, name)
    )
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torch.manual_seed(0)
    spread = 0.25 * 0.01 * config.model.hidden_size**0.5  # of the scores
    bias = skewed * 3 * spread * torch.exp(-8 * torch.arange(experts) / experts)
    step, times = STEPS[name](config, set(setting.split()), device, bias), []
    warm_up = 3 if kind == "cuda" and config.train.cuda_graphs else 1
    for _ in range(warm_up + steps):
        samples = torch.randint(
            config.model.vocab, (config.train.global_batch_size, config.data.seq_len + 1), device=device
        )
        start = time.perf_counter()
        loss = step(samples)
        if kind == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        if times[-1] > 15 and "compile" not in setting:  # it crawls, and warming up would not change that
            break
    if not loss.isfinite():
        raise RuntimeError("the loss is not finite")
    resident = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    memory = torch.cuda.max_memory_allocated() if kind == "cuda" else resident
    return samples[:, 1:].numel() / statistics.median(times[warm_up:] or times[-1:]), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=SHAPES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shapes", nargs="+", choices=[*SHAPES["cpu"], *SHAPES["cuda"], "toy"])
    parser.add_argument("--routing", nargs="+", choices=["balanced", "skewed"], default=["balanced", "skewed"])
    parser.add_argument(
        "--without", nargs="+", default=[], metavar="WORD", help="leave out the settings with these words"
    )
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    args = parser.parse_args()
    kind, without = args.device, set(args.without)
    peak = peak_flops_of(torch.device(kind))
    if kind == "cuda" and triton_obstacle(torch.device(kind), RECIPES["fp8"]):
        without |= {"fp8", "float8"}
    missing = [name for name in PEERS[kind] if name not in without and not find_spec(name)]
    runs = [
        (name, setting)
        for name, settings in {"megatrain": OURS[kind], **PEERS[kind]}.items()
        for setting in settings
        if name not in missing and not {name, *setting.split()} & without
    ]
    results: dict[str, list] = {"not_installed": missing, "rows": []}
    for name in missing:
        print(f"{name} is not installed, so it is skipped: pip install '.[benchmarks]'")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "megatrain.train.trainer"])
    print(f"Peak {peak / 1e12:.3f} TFLOP/s. Ratios are those of {' '.join(runs[0])} to the row.\n")
    print("| Shape | Routing | Trainer | Setting | Tokens/s | MFU | Peak MB | Speed ratio | Memory ratio |")
    print("|---|---|---|---|--:|--:|--:|--:|--:|")
    for shape in args.shapes or SHAPES[kind]:
        words = (SHAPES["cpu"] | SHAPES["cuda"] | {"toy": TOY})[shape].split()
        micro = words[-1].replace("global", "micro")
        config = load_config([*words, micro, "model.num_nextn_predict_layers=0"])
        label, flops = (
            f"{shape}, {count_parameters(config.model) / 1e6:.0f}M",
            training_flops(config.model, config.data.seq_len),
        )
        for routing in args.routing:
            ours = None
            for name, setting in runs:
                row = {"shape": label, "routing": routing, "trainer": name, "setting": setting}
                print(f"| {' | '.join(row.values())} |", end=" ", flush=True)
                try:
                    with ProcessPoolExecutor(1, context) as pool:
                        job = pool.submit(measure, name, setting, config, kind, routing == "skewed", args.steps)
                        rate, memory = job.result()
                except Exception as error:
                    print(f"failed: {error!r:.120} |", flush=True)
                    results["rows"].append(row | {"failed": repr(error)})
                else:
                    ours = ours or ((rate, memory) if name == "megatrain" else None)
                    ratios = f"{ours[0] / rate:.2f} | {ours[1] / memory:.2f}" if ours else "|"
                    print(f"{rate:,.0f} | {rate * flops / peak:.0%} | {memory / 1e6:,.0f} | {ratios} |", flush=True)
                    results["rows"].append(row | {"tokens_per_s": rate, "mfu": rate * flops / peak, "bytes": memory})
                if args.json:
                    args.json.write_text(json.dumps(results))
    if any("failed" in row and row["trainer"] == "megatrain" for row in results["rows"]):
        sys.exit("a step of megatrain's own failed")


if __name__ == "__main__":
    main()
