"""Decoding speed beside transformers, and what speculation gains: `python benchmarks/generate.py [MODEL]`.

MODEL is a trained run folder, of which `megatrain train` makes the default, or a Hugging Face model. Prompts are the
first 24 tokens of the run's validation sequences, or else random, and each gets 96 new tokens whatever it writes. A
rate is new tokens over wall time, prompts included and loading not. Contenders take turns on each batch, and each keeps
its quickest of --repeats turns.

transformers runs in BF16, and on a CPU also in FP32. For each row it first tries every implementation of experts and
attention, its own MTP drafting, and its compiled decoding with a static cache, each on one thread and on all, and the
quickest competes. megatrain runs with its defaults, and on a CPU also with `--compile --no-speculative`. Neither side's
compiling is timed. Acceptance and tokens a pass are those of drafting at full depth in every pass. `speculation.py`
describes the second table, which is left out for a Hugging Face model.

--pipeline measures instead how busy two pipeline stages are. It runs `megatrain generate` under torchrun with 192
requests; a stage is busy while it computes or samples, and not while it sends or waits. Stages hold whole layers, so a
model of few layers cannot be cut evenly. The last row is the tiny preset with 16 layers after one step of training.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from speculation import speculation

from megatrain.infer.export import export
from megatrain.infer.generation import GenerationReport, Generator, Options
from megatrain.infer.request import make_requests
from megatrain.infer.sampling import Sampling
from megatrain.infer.saved import SavedModel, open_model
from megatrain.infer.sequences import open_trained_corpus
from megatrain.parallel.world import World

PROMPT, NEW, REQUESTS, DEEP = 24, 96, 192, 16
DEVICE, THREADS = torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.get_num_threads()
Prompts = list[list[int]]


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def ours(
    generator: Generator, saved: SavedModel, vocab: int, temperature: float, prompts: Prompts
) -> GenerationReport | None:
    requests = make_requests(prompts, NEW, saved.model.max_position_embeddings)
    return generator.run(requests, Sampling(temperature), vocab, None)


@torch.inference_mode()
def theirs(model: Any, threads: int, settings: dict[str, Any], prompts: Prompts, new: int = NEW) -> None:
    torch.set_num_threads(threads)
    ids = torch.tensor(prompts, device=DEVICE)
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **settings).tolist()
    torch.set_num_threads(THREADS)
    assert len(out[0]) >= PROMPT + new


def peer_models(folder: Path, saved: SavedModel, dtype: str) -> dict[str, tuple[Any, dict[str, Any]]]:
    def load(experts: str, attention: str) -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, experts_implementation=experts, attn_implementation=attention
        )
        model.generation_config.eos_token_id = None
        blocks = range(saved.model.num_hidden_layers, saved.model.n_blocks)
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{block}\..*" for block in blocks]
        return model.to(DEVICE)

    has_experts = saved.model.is_moe(saved.model.num_hidden_layers - 1)
    experts = ["eager", "grouped_mm", "batched_mm"] if has_experts else ["eager"]
    pairs = itertools.product(experts, ("sdpa", "eager"))
    models: dict[str, tuple[Any, dict[str, Any]]] = {f"{e}, {a}": (load(e, a), {}) for e, a in pairs}
    if saved.model.num_nextn_predict_layers:
        models["MTP"] = load("grouped_mm", "sdpa"), {"use_mtp": True}
    compiling = transformers.CompileConfig(dynamic=False)
    compiling._compile_all_devices = True  # by itself it compiles only on an accelerator
    static = {"cache_implementation": "static", "max_cache_len": PROMPT + NEW, "compile_config": compiling}
    models["compiled"] = load(experts[-1], "sdpa"), static
    return {f"{dtype}, {name}": each for name, each in models.items()}


def quickest_peer(
    models: dict[str, Any], temperature: float, prompts: Prompts
) -> tuple[str, Callable[[Prompts], None]]:
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    calls = {
        f"{name}, threads {threads}": partial(theirs, model, threads, sampling | settings)
        for (name, (model, settings)), threads in itertools.product(models.items(), {1, THREADS})
        if len(prompts) == 1 or "use_mtp" not in settings
    }
    name = min(calls, key=lambda name: min(timed(partial(calls[name], prompts, 16))[0] for _ in range(2)))
    return name, calls[name]


def compare(saved: SavedModel, peers: dict[str, Any], prompts: Prompts, repeats: int) -> None:
    depths, vocab, world = saved.model.num_nextn_predict_layers, saved.tokenizer().vocab_size, World(0, 1, DEVICE)
    compiled = Options(speculative=False, compile=DEVICE.type == "cpu")
    options = [compiled, Options(speculative=False), Options(), Options(draft_depth=depths or None)]
    generators = [Generator(saved, world, each) for each in options]
    print(
        "| Batch, temperature | transformers, tokens/s | Its settings | Compiled, tokens/s | Over transformers "
        "| Default, tokens/s | Over transformers | Default over plain | Always drafting over plain | Acceptance "
        "| Tokens a pass |\n" + "|---" * 11 + "|"
    )
    compile_seconds = []
    for size, temperature, count in ((1, 0.0, 5), (1, 1.0, 3), (16, 0.0, 16)):
        batches = [prompts[start : start + size] for start in range(0, count, size)]
        name, peer = quickest_peer(peers, temperature, batches[0])
        calls: list[Callable[[Prompts], Any]] = [peer]
        calls += [partial(ours, generator, saved, vocab, temperature) for generator in generators]
        first_run, report = timed(partial(calls[1], batches[0]))
        assert report.replays, "our decode passes ran eagerly"
        seconds, reports = [0.0] * len(calls), []
        compile_seconds.append(first_run)
        for batch in batches:
            turns = [[timed(partial(call, batch)) for call in calls] for _ in range(repeats)]
            seconds = [total + min(turn[i][0] for turn in turns) for i, total in enumerate(seconds)]
            reports += [turn[-1][1] for turn in turns]
        stock, quickest, plain, default, drafting = (count * NEW / total for total in seconds)
        kept = [
            sum(r.acceptance[k] * r.drafts[k] for r in reports) / sum(r.drafts[k] for r in reports)
            for k in range(depths)
        ]
        print(
            f"| {size}, {temperature:g} | {stock:,.0f} | {name} | {quickest:,.0f} | {quickest / stock:.2f}× "
            f"| {default:,.0f} | {default / stock:.2f}× "
            f"| {default / plain:.2f}× | {drafting / plain:.2f}× | {', '.join(f'{share:.0%}' for share in kept)} "
            f"| {len(reports) / sum(1 / r.tokens_per_pass for r in reports):.2f} |",
            flush=True,
        )
    print(f"\nOur first compiled run of each row took {', '.join(f'{s:.0f}' for s in compile_seconds)} s.\n")


def pipeline(saved: SavedModel, prompts: Prompts, scratch: Path) -> None:
    def run(*arguments: str | Path, threads: int = max(1, THREADS // 2)) -> bytes:
        env = os.environ | {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.run([sys.executable, "-m", *arguments], stdout=subprocess.PIPE, env=env, check=True).stdout

    file, decode, deep = scratch / "prompts.jsonl", saved.tokenizer().decode, scratch / "deep"
    file.write_text("".join(json.dumps({"prompt": decode(ids) or "."}) + "\n" for ids in prompts))
    training = f"model.num_hidden_layers={DEEP} train.steps=1 train.validate_every=0 precision.recipe=bf16".split()
    run("megatrain", "train", *training, f"data.tokenizer={saved.path}", f"run.dir={deep}", threads=THREADS)
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher += ["--local-addr=127.0.0.1", "-m", "megatrain", "generate", "--prompts", str(file), "--ignore-eos"]
    layers, depths = saved.model.num_hidden_layers, saved.model.num_nextn_predict_layers
    cases = [(saved.path, layers, ""), (saved.path, layers, "--temperature 1"), (deep, DEEP, "")]
    cases[2:2] = [(saved.path, layers, f"--draft-depth {depths}")] * (depths > 0)
    print("| Layers | Options | Tokens/s | First stage busy | Second stage busy |\n|---|---|---|---|---|")
    for path, count, more in cases:
        out = json.loads(run(*launcher, path, "--max-new-tokens", str(NEW), "--json", *more.split()))
        print(f"| {count} | {more} | {out['tokens_per_s']:,.0f} | {out['busy'][0]:.0%} | {out['busy'][1]:.0%} |")


def prompts_for(saved: SavedModel) -> Prompts:
    if saved.run is None:
        seeded = torch.Generator().manual_seed(0)
        return torch.randint(saved.tokenizer().vocab_size, (REQUESTS, PROMPT), generator=seeded).tolist()
    with open_trained_corpus(saved, saved.trained_on["seq_len"]) as corpus:
        sequences = corpus.validation(range(min(REQUESTS, corpus.validation_samples)))
    return [sequence[:PROMPT].tolist() for sequence in itertools.islice(itertools.cycle(sequences), REQUESTS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="runs/tiny")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--pipeline", action="store_true")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch._dynamo.config.recompile_limit = 64  # past its limit, a peer would silently run eagerly
    saved = open_model(args.model)
    with tempfile.TemporaryDirectory() as scratch:
        if args.pipeline:
            pipeline(saved, prompts_for(saved), Path(scratch))
            return
        export(saved, folder := Path(scratch) / "export", "fp32", 5 * 10**9)
        peers = peer_models(folder, saved, "bfloat16")
        if DEVICE.type == "cpu":
            peers |= peer_models(folder, saved, "float32")
        compare(saved, peers, prompts_for(saved), args.repeats)
    if saved.run:
        speculation(DEVICE, args.repeats)


if __name__ == "__main__":
    main()
