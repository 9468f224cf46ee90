"""Checks megatrain on this machine's GPUs, then times it, and writes one JSON file that can be attached to a report.

Correctness comes first:
  doctor    each back end against its definition on every GPU, and the collectives between them
  training  `small` on the embedded text, with MTP and document masking, in `fp8` and `bf16`; on all GPUs together
  tests     the GPU tests, which include each engine and kind of parallelism if there are several GPUs
Then speed:
  kernels   each Triton kernel, and each candidate for the GEMMs and attention (kernel_speed.py)
  step      a whole step, beside TorchTitan if that is installed (step.py)

It needs only megatrain and pytest. It ends within 8 minutes, and goes on past a part that fails or overruns; either
makes it exit 1. A second run is much quicker, since it compiles nothing. To keep to that time, only
`kernels` times the candidates and the other parts run the default ones, unless you add --tune and more --minutes.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil
import torch

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("megatrain", "torch", "triton", "deepspeed", "transformer_engine", "fla-core", "torchtitan")
SMALL = "small train.steps=200 optimizer.warmup_steps=40 train.validate_every=100 train.validation_sequences=16"
TOY = """tiny model.num_hidden_layers=1 model.first_k_dense_replace=0 model.n_routed_experts=4 data.seq_len=16
    data.vocab_size=512 model.max_position_embeddings=16"""
TOY_TRAINING = "train.steps=2 optimizer.warmup_steps=1 train.validation_sequences=1"
LARGEST_GAP = 0.02  # between the recipes' last validation losses, as a share
STEP_TARGET = 1.6


class Failure(Exception):
    pass


class Part:
    """Runs one part's commands, each in processes of its own, since a bad kernel spoils the process that ran it."""

    def __init__(self, seconds: float, scratch: Path, toy: bool) -> None:
        self.deadline, self.scratch, self.toy = time.monotonic() + seconds, scratch, toy
        self.output = ""
        self.results: dict[str, Any] = {}

    def python(self, *arguments: Any) -> str:
        """Shows the output when the command has ended, and gives it. Raises if it fails or the time is up."""
        command, log = [sys.executable, "-u", *map(str, arguments)], self.scratch / "output"
        with log.open("w") as file:
            process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            if code := process.wait(max(0, self.deadline - time.monotonic())):
                raise Failure(f"exit code {code}")
        finally:
            _end(process)
            self.output = log.read_text(errors="replace")
            print(self.output, end="", flush=True)
        return self.output

    def megatrain(self, *arguments: Any) -> str:
        """With a rank on each GPU."""
        gpus = torch.cuda.device_count()
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={gpus}"]
        return self.python(*(launcher if gpus > 1 else []), "-m", "megatrain", *arguments)

    def benchmark(self, script: str, *arguments: str) -> None:
        """Keeps what it had measured, even if it then fails."""
        file = self.scratch / f"{script}.json"
        try:
            self.python(f"benchmarks/{script}", "--json", file, *arguments)
        finally:
            with suppress(OSError, ValueError):
                self.results["measured"] = json.loads(file.read_text())


def _end(process: subprocess.Popen) -> None:
    """Kills a command and all that it started. torchrun's ranks are in sessions of their own."""
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def doctor(part: Part) -> None:
    try:
        part.megatrain("doctor", "--json", *(f"{TOY} train.global_batch_size=1".split() if part.toy else []))
    finally:
        for line in part.output.splitlines():
            if line.startswith('{"ok"'):
                part.results |= json.loads(line)


def training(part: Part) -> None:
    """Each recipe must learn with no back end passed over, and both must end at nearly the same loss."""
    gpus, gpu = torch.cuda.device_count(), torch.cuda.get_device_properties(0)
    sequences = 1 if part.toy else 8 if gpu.total_memory > 30e9 else 4
    keys = (f"{TOY} {TOY_TRAINING}" if part.toy else SMALL).split()
    keys += [f"train.micro_batch_size={sequences}", f"train.global_batch_size={sequences * gpus}"]
    keys += ["data.mask_documents=true", f"parallel.ep={2 - gpus % 2}"]
    keys += ["checkpoint.every=0", "checkpoint.keep=1"]
    keys += ["checkpoint.keep_best=false", "checkpoint.keep_before_decay=false"]
    losses = []
    for recipe in ["fp8", "bf16"] if (gpu.major, gpu.minor) >= (8, 9) else ["bf16"]:
        with tempfile.TemporaryDirectory(dir=part.scratch) as run:  # a checkpoint of `small` has 9 GB
            try:
                output = part.megatrain("train", *keys, f"precision.recipe={recipe}", f"run.dir={run}")
            finally:
                rows = part.results[recipe] = _metrics(Path(run))
        if "WARNING" in output or "no sample" in output:
            raise Failure(f"{recipe} gave a warning")
        if rows[-1]["skipped_steps"] or not rows[-1]["val_loss"] < rows[0]["val_loss"]:
            raise Failure(f"{recipe} skipped a step, or did not learn")
        losses.append(rows[-1]["val_loss"])
    if not abs(losses[0] / losses[-1] - 1) < LARGEST_GAP:
        raise Failure(f"fp8 and bf16 end at validation losses of {losses[0]:.3f} and {losses[-1]:.3f}")


def _metrics(run: Path) -> list[dict[str, Any]]:
    kept = ("step", "loss", "val_loss", "grad_norm", "skipped_steps", "tokens_per_s", "mfu", "peak_memory_gb")
    lines = (run / "metrics.jsonl").read_text().splitlines() if (run / "metrics.jsonl").exists() else []
    return [{key: row[key] for key in kept if key in row} for row in map(json.loads, lines)]


def tests(part: Part) -> None:
    report, chosen = part.scratch / "tests.xml", ["-k", "test_training_goes_on or test_without_gradients"] * part.toy
    try:
        part.python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu", f"--junitxml={report}", *chosen)
    finally:
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            outcomes = [f"{child.tag}: {child.get('message')}" for child in case]
            part.results[f"{case.get('classname')}.{case.get('name')}"] = outcomes[0] if outcomes else "passed"


def kernels(part: Part) -> None:
    part.benchmark("kernel_speed.py", *["--toy"] * part.toy)


def step(part: Part) -> None:
    large = torch.cuda.get_device_properties(0).total_memory > 70e9
    shapes = ["toy", "--steps", "1"] if part.toy else ["small", *["v3"] * large]
    without = ["flex", "transformers", *["compile"] * part.toy]
    part.benchmark("step.py", "--routing", "balanced", "--without", *without, "--shapes", *shapes)
    best: dict[str, dict[str, float]] = {}
    for row in part.results["measured"]["rows"]:
        rates = best.setdefault(row["shape"], {})
        rates[row["trainer"]] = max(rates.get(row["trainer"], 0), row.get("tokens_per_s", 0))
    ratios = {
        shape: rates["megatrain"] / rates["torchtitan"] for shape, rates in best.items() if rates.get("torchtitan")
    }
    part.results["over_torchtitan"] = ratios
    for shape, ratio in ratios.items():
        print(f"{shape}: {ratio:.2f} times TorchTitan's best, where the target on an H100 is {STEP_TARGET}")


# Each part, and its share of the time.
PARTS: dict[str, tuple[Callable[[Part], None], int]] = {
    "doctor": (doctor, 3),
    "training": (training, 5),
    "tests": (tests, 5),
    "kernels": (kernels, 3),
    "step": (step, 2),
}


def run_part(name: str, seconds: float, toy: bool) -> dict[str, Any]:
    print(f"\n## {name}\n", flush=True)
    start, status = time.monotonic(), "passed"
    with tempfile.TemporaryDirectory() as scratch:
        part = Part(seconds, Path(scratch), toy)
        try:
            PARTS[name][0](part)
        except Failure as failure:
            status = f"failed: {failure}"
        except subprocess.TimeoutExpired:
            status = f"cut short after {seconds:.0f} s; run it alone with --parts {name}"
    found = {"status": status, "seconds": round(time.monotonic() - start, 1), "results": part.results}
    return found if status == "passed" else found | {"output": part.output[-20_000:]}


def describe_machine() -> dict[str, Any]:
    versions: dict[str, str | None] = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in PACKAGES:
        versions[name] = next((found.version for found in metadata.distributions(name=name)), None)
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    described = [{"name": g.name, "capability": f"{g.major}.{g.minor}", "bytes": g.total_memory} for g in gpus]
    return {"versions": versions, "gpus": described}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, help="a new file [default: gpu-check-DATE-TIME.json]")
    parser.add_argument("--minutes", type=float, default=7.7, help="for all parts together [default: 7.7]")
    parser.add_argument("--toy", action="store_true", help="tiny shapes and two tests, to check this script")
    parser.add_argument("--tune", action="store_true", help="doctor, training and step choose their kernels by timing")
    args = parser.parse_args()
    if not args.tune:
        os.environ["MEGATRAIN_TUNING_SECONDS"] = "0"
    out = args.out or Path(time.strftime("gpu-check-%Y%m%d-%H%M%S.json"))
    if not torch.cuda.is_available():
        parser.error("no CUDA device was found")
    if out.exists() or not out.parent.is_dir():
        parser.error(f"--out {out} must be a new file, in a folder that exists")
    report, parts, end = describe_machine(), {}, time.monotonic() + 60 * args.minutes
    names = [name for name in PARTS if name in args.parts]
    for index, name in enumerate(names):
        # A part may borrow half of what the later ones would get: speed matters only once the results are right.
        own, *later = (PARTS[other][1] for other in names[index:])
        parts[name] = run_part(name, (end - time.monotonic()) * own / (own + sum(later) / 2), args.toy)
        ok = all(part["status"] == "passed" for part in parts.values())
        out.write_text(json.dumps({"ok": ok, **report, "toy": args.toy, "parts": parts}, indent=1) + "\n")
    print("\n## summary\n", *(f"{name}: {part['status']}" for name, part in parts.items()), f"\nSee {out}", sep="\n")
    sys.exit(0 if ok else 1)


if __name__ == "__main__":
    main()
