"""Records what megatrain computes, so that a change of structure can be shown to change no result.

    python benchmarks/fingerprint.py before.json            # on the old code
    python benchmarks/fingerprint.py after.json --against before.json

It trains `tiny` and `tiny-frontier` for a few steps in each recipe, on one process and on 8 ranks with every kind of
parallelism. It keeps each step's metrics, and digests of the final weights, the moments and the exports. It also keeps
the answers of `plan` and `place`. It uses only the command line, so the same file runs on any version.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

RECIPES = ("fp32", "bf16", "fp8", "fp4_qat")
EXPORT_FORMATS = ("fp32", "bf16", "fp8", "mxfp4")
SHORT_RUN = "train.steps=3 train.log_every=1 train.validation_sequences=8 optimizer.warmup_steps=1 data.seq_len=64"
MIXED_LAYOUT = "parallel.tp=2 parallel.pp=2 parallel.ep=2 data.mask_documents=true"
# Paths that the presets do not take by themselves: (ranks, arguments).
OTHER_RUNS = {
    "deepspeed": (2, "tiny-frontier parallel.engine=deepspeed parallel.zero_stage=2 parallel.ep=2"),
    "dualpipev": (2, "tiny parallel.pp=2 parallel.schedule=dualpipev train.recompute=projections"),
    "zero-3": (2, "tiny-frontier parallel.zero_stage=3 train.recompute=blocks optimizer.moments=bf16"),
    "indexer-warmup": (1, "tiny-frontier train.indexer_stage=warmup"),
    "frozen-trunk": (1, "tiny train.freeze_trunk=true model.tie_word_embeddings=true model.rope_interleave=false"),
    "deepseek-v2": (1, "tiny model.scoring_func=softmax model.norm_topk_prob=false train.bias_update_speed=0"),
    "deepseek-v3.2": (1, "tiny model.index_topk=32 precision.recipe=fp4_qat precision.fp4_from_step=2"),
    "kimi": (1, "tiny model.layer_types=[linear_attention,full_attention] model.num_nextn_predict_layers=0 "
                "model.mla_use_nope=true model.q_lora_rank=null"),
}  # fmt: skip
QUESTIONS = (
    "plan deepseek-v3 --gpus 2048",
    "plan deepseek-v3.2 --gpus 1024 --device h800",
    "plan kimi-linear-48b --gpus 64 precision.recipe=bf16",
    "plan deepseek-v2-lite --gpus 16 parallel.tp=2 train.recompute=projections",
    "plan small --gpus 1 precision.recipe=fp32",
    f"plan tiny-frontier --gpus 8 {MIXED_LAYOUT}",
    "plan tiny-frontier --gpus 4 train.recompute=blocks parallel.tp=2 parallel.zero_stage=3",
    "plan tiny-frontier --gpus 2 train.indexer_stage=warmup",
    "place deepseek-v3 --device wse-3t",
    "place deepseek-v3.2",
    "place kimi-linear-48b",
    "place tiny-frontier",
)
TIMINGS = ("tokens_per_s", "mfu", "peak_memory_gb")


def megatrain(folder: Path, arguments: str, ranks: int = 1) -> str:
    launcher = f"-m torch.distributed.run --standalone --nproc-per-node {ranks} " if ranks > 1 else ""
    command = [sys.executable, *f"{launcher}-m megatrain {arguments}".split()]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # the order of a sum may depend on the number of threads
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"megatrain {arguments} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done.stdout


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def checkpoint_digests(checkpoint: Path) -> dict[str, str]:
    """One for each whole tensor, however the ranks had cut it."""
    shapes = {
        name: entry["shape"] for name, entry in json.loads((checkpoint / "index.json").read_text())["tensors"].items()
    }
    whole = {name: np.zeros(shape, np.uint32).reshape(shape[0], -1) for name, shape in shapes.items()}
    for file in checkpoint.glob("rank-*.safetensors"):
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for key, entry in json.loads(data[8:start]).items():
            if key != "__metadata__":
                name, row, column = re.split("[@,]", key)
                (rows, columns), (first, last) = entry["shape"], entry["data_offsets"]
                bits = np.frombuffer(data[start + first : start + last], "u4" if entry["dtype"] == "F32" else "u2")
                whole[name][int(row) :, int(column) :][:rows, :columns] = bits.reshape(rows, columns)
    return {name: digest(tensor.tobytes()) for name, tensor in whole.items()}


def export_digests(folder: Path, format: str) -> dict[str, Any]:
    out = folder / f"export-{format}"
    said = json.loads(megatrain(folder, f"export run --out {out.name} --format {format} --json"))
    index = json.loads((out / "model.safetensors.index.json").read_text())  # it also names the run, which is random
    files = {file.name: digest(file.read_bytes()) for file in out.iterdir() if not file.name.endswith("index.json")}
    return files | {"weight_map": digest(json.dumps(index["weight_map"]).encode()), "notes": said["notes"]}


def training(arguments: str, ranks: int, formats: tuple[str, ...], folder: Path) -> dict[str, Any]:
    megatrain(folder, f"train {arguments} {SHORT_RUN} run.dir=run", ranks)
    rows = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return {
        "metrics": {f"step {row['step']}": {key: row[key] for key in row if key not in TIMINGS} for row in rows},
        "tensors": checkpoint_digests(max((folder / "run" / "checkpoints").glob("step-*"))),
        "exports": {format: export_digests(folder, format) for format in formats},
    }


def answer(question: str, folder: Path) -> Any:
    return json.loads(megatrain(folder, f"{question} --json"))


def cases() -> Iterator[tuple[str, Callable[[Path], Any]]]:
    for question in QUESTIONS:
        yield question, partial(answer, question)
    for preset, (recipe, format) in product(("tiny", "tiny-frontier"), zip(RECIPES, EXPORT_FORMATS, strict=True)):
        arguments = f"{preset} precision.recipe={recipe}"
        yield f"one {preset} {recipe}", partial(training, arguments, 1, (format,))
        yield f"mixed {preset} {recipe}", partial(training, f"{arguments} {MIXED_LAYOUT}", 8, ())
    for name, (ranks, arguments) in OTHER_RUNS.items():
        yield f"other {name}", partial(training, arguments, ranks, ("fp8", "mxfp4-vllm") if ranks == 1 else ())


def differences(before: Any, after: Any, path: str = "") -> Iterator[str]:
    if isinstance(before, list) and isinstance(after, list):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from differences(before.get(key, "absent"), after.get(key, "absent"), f"{path}/{key}")
    elif before != after:
        yield f"{path}: {before} before, {after} after"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--against", type=Path, help="an earlier record, which every result must equal")
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases to run")
    options, record, changed = parser.parse_args(), {}, False
    before = json.loads(options.against.read_text()) if options.against else None
    for name, run in cases():
        if re.search(options.only, name):
            with tempfile.TemporaryDirectory() as folder:
                record[name] = run(Path(folder))
            options.out.write_text(json.dumps(record, indent=1))
            found = [] if before is None else list(differences(before.get(name, "absent"), record[name]))
            verdict = "recorded" if before is None else f"{len(found)} differences" if found else "equal"
            print(f"{name}: {verdict}", *(f"    {line[:300]}" for line in found[:5]), sep="\n", flush=True)
            changed |= bool(found)
    if not record:
        sys.exit(f"no case matches {options.only!r}")
    sys.exit(changed)


if __name__ == "__main__":
    main()
