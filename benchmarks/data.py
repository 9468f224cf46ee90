"""Speed and memory of the data layer: `python benchmarks/data.py [--memory]`.

The text is the Python source of the standard library and the installed packages, as JSONL, with no file twice.

Tokenizing: `prepare` goes from the JSONL file to finished shards. `datasets` goes from the same file to its Arrow
cache, by `load_dataset` and a batched `map` on as many processes. The bare tokenizer is the library's own batch call
on texts already in memory, on as many threads. Each runs once in a new process, and imports are not counted.

Loading: one process reads shuffled batches of the prepared text, which is in the page cache.

Opening: 15T tokens in three weighted sources. The shards are sparse files that share one real index of 1,000-token
documents, so this measures our work and not a disk's. The time is from `open_corpus` to one rank's 8 sequences, at the
slowest of the first, middle and last step, each in a new process. Verifying the shards, once a run, is not counted.

--memory runs `megatrain prepare` on 100 MB and 1 GB (the text repeats), tokenizer training included, and samples
the summed proportional set size of its processes. It needs Linux.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import tokenizers

from megatrain.config import load_config
from megatrain.data import load_tokenizer, open_corpus
from megatrain.data.inputs.find import find_inputs
from megatrain.data.inputs.readers import read_texts
from megatrain.data.prepare.folder import prepare
from megatrain.data.prepare.tokenizer_training import train_tokenizer
from megatrain.data.prepare.workers import cores
from megatrain.data.shards.manifest import MANIFEST, read_manifest
from megatrain.data.shards.megatron import index_bytes


def source_lines() -> Iterator[bytes]:
    for root in dict.fromkeys(map(sysconfig.get_path, ("stdlib", "purelib"))):
        for path in sorted(Path(root).rglob("*.py")):
            if "site-packages" not in path.relative_to(root).parts:
                yield json.dumps({"text": path.read_text("utf-8", "replace") or " "}).encode() + b"\n"


def write_text(path: Path, megabytes: int) -> Path:
    with path.open("wb") as file:
        while True:
            for line in source_lines():
                file.write(line)
                if file.tell() >= megabytes * 1e6:
                    return path


def in_new_process(function: Callable[..., float], *arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def library_encode(model: Any, threads: int, texts: list[str]) -> dict[str, list[list[int]]]:
    if isinstance(model, tokenizers.Tokenizer):
        return {"ids": [encoding.ids for encoding in model.encode_batch_fast(texts, add_special_tokens=False)]}
    return {"ids": model.encode(texts, num_threads=threads)}


def library_model(path: Path) -> Any:
    is_json = path.suffix == ".json"
    return tokenizers.Tokenizer.from_file(str(path)) if is_json else sentencepiece.SentencePieceProcessor(str(path))


def time_prepare(text: Path, tokenizer: Path, out: Path) -> float:
    loaded, start = load_tokenizer(tokenizer), time.perf_counter()
    prepare(find_inputs([str(text)]), out, loaded, cores())
    return time.perf_counter() - start


def time_datasets(text: Path, tokenizer: Path, out: Path) -> float:
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1"}
    import datasets

    datasets.disable_progress_bars()
    encode, start = partial(library_encode, library_model(tokenizer), 1), time.perf_counter()
    dataset = datasets.load_dataset("json", data_files=str(text), split="train", cache_dir=str(out))
    dataset.map(encode, input_columns="text", remove_columns="text", batched=True, num_proc=cores())
    return time.perf_counter() - start


def time_bare(text: Path, tokenizer: Path, out: Path) -> float:
    os.environ |= {"TOKENIZERS_PARALLELISM": "true", "RAYON_NUM_THREADS": str(cores())}
    model, texts = library_model(tokenizer), list(read_texts(find_inputs([str(text)]).parts))
    start = time.perf_counter()
    for first in range(0, len(texts), 1000):
        library_encode(model, cores(), texts[first : first + 1000])
    return time.perf_counter() - start


def tokenizing(text: Path, folder: Path) -> Iterator[tuple[str, str]]:
    parts, byte_level = find_inputs([str(text)]).parts, tokenizers.ByteLevelBPETokenizer()
    train_tokenizer(parts, 16384).save(folder)
    byte_level.train_from_iterator(islice(read_texts(parts), 0, None, 5), 16384, 2, False, ["<|endoftext|>"])
    byte_level.save(str(folder / "bytes.json"))
    for name, tokenizer in (("sentencepiece", "tokenizer.model"), ("tokenizer.json", "bytes.json")):
        ours, mapped, bare = (
            text.stat().st_size / 1e6 / in_new_process(way, text, folder / tokenizer, folder / f"{way.__name__}-{name}")
            for way in (time_prepare, time_datasets, time_bare)
        )
        yield f"`prepare`, {name}", f"{ours:.1f} MB/s"
        yield f"`datasets.map`, {name}", f"{mapped:.1f} MB/s (`prepare` is {ours / mapped:.2f}×)"
        yield f"Bare tokenizer, {name}", f"{bare:.1f} MB/s (`prepare` is {ours / bare:.2f}×)"


def loading(prepared: Path) -> Iterator[tuple[str, str]]:
    for seq_len in (128, 4096):
        settings = [f"data.seq_len={seq_len}", f"model.max_position_embeddings={seq_len}", "train.global_batch_size=8"]
        config = load_config([f"data.path={prepared}", *settings])
        corpus, start = open_corpus(config), time.perf_counter()
        for step in range(1, 5001):
            corpus.train_samples(config.train.samples(step))
        rate = 5000 * 8 * seq_len / (time.perf_counter() - start)
        yield f"Loader, batches of 8 × {seq_len}", f"{rate / 1e6:.0f}M tokens/s"


def simulate(prepared: Path, folder: Path, shards: int, documents: int) -> None:
    load_tokenizer(prepared).save(folder)
    np.full(documents, 1000, "<i4").tofile(folder / "lengths")
    with (folder / "0.idx").open("wb") as index:
        index.writelines(index_bytes(folder / "lengths", np.dtype("<u2")))
    for number in range(shards):
        with (folder / f"{number}.bin").open("wb") as tokens:
            np.array([shards, number], "<u2").tofile(tokens)  # or they would be left out as copies
            tokens.truncate(documents * 2000)
        if number:
            os.link(folder / "0.idx", folder / f"{number}.idx")
    manifest = read_manifest(prepared)
    sizes = {"documents": documents, "tokens": documents * 1000}
    entries = ({"name": str(i), "bin_sha256": f"{shards}.{i}", **sizes} for i in range(shards))
    manifest.shards = [manifest.shards[0].model_copy(update=entry) for entry in entries]
    manifest.documents, manifest.tokens = shards * documents, shards * documents * 1000
    (folder / MANIFEST).write_text(manifest.model_dump_json())


def time_first_batch(sources: list[dict[str, Any]], step: int) -> float:
    config = load_config(["deepseek-v3", f"data.path={json.dumps(sources)}"])
    start = time.perf_counter()
    open_corpus(config, verify=False).train_samples(config.train.samples(step)[:8])
    return time.perf_counter() - start


def opening(prepared: Path, folder: Path) -> Iterator[tuple[str, str]]:
    sources = []
    for shards, weight in ((3000, {1: 0.7, 200_000: 0.4}), (1500, 0.2873), (500, 0.0127)):
        simulate(prepared, folder / str(shards), shards, 3_000_000)
        sources.append({"path": str(folder / str(shards)), "weight": weight})
    for name in ("prepared", "without a manifest"):
        seconds = max(in_new_process(time_first_batch, sources, step) for step in (1, 120_000, 240_480))
        yield f"First batch of 15T tokens in 5,000 shards, {name}", f"{seconds:.2f} s"
        for manifest in folder.glob(f"*/{MANIFEST}"):
            manifest.unlink()


def peak_memory(text: Path, out: Path) -> float:
    process = subprocess.Popen([sys.executable, "-m", "megatrain", "prepare", text, "--out", out], stdout=sys.stderr)
    peak = 0
    while process.poll() is None:
        with suppress(OSError, IndexError):
            family = [process.pid, *Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]
            reports = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in family]
            peak = max(peak, sum(int(report.split("Pss:")[1].split()[0]) for report in reports))
        time.sleep(0.1)
    assert process.returncode == 0
    return peak / 1024


def measure(folder: Path, megabytes: int, memory: bool) -> Iterator[tuple[str, str]]:
    if memory:
        for size in (100, 1000):
            peak = peak_memory(write_text(folder / "text.jsonl", size), folder / str(size))
            yield f"Peak memory of `prepare` on {size} MB", f"{peak:.0f} MiB"
        return
    yield from tokenizing(write_text(folder / "text.jsonl", megabytes), folder)
    yield from loading(folder / "time_prepare-sentencepiece")
    yield from opening(folder / "time_prepare-sentencepiece", folder / "simulated")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=50, help="of text to tokenize")
    parser.add_argument("--memory", action="store_true", help="compare peak memory on 100 MB and 1 GB instead")
    options = parser.parse_args()
    print(f"| Measure ({cores()} cores) | Result |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, result in measure(Path(folder), options.megabytes, options.memory):
            print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
