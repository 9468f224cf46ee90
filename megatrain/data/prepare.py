"""Inputs to a prepared folder.

The inputs alone decide which documents each shard holds. Work in progress lies in `unfinished/` under names that
hash its inputs and tokenizer, so a rerun takes up exactly what is still valid, and tasks of an array need no talk.
"""

import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from filelock import FileLock

from megatrain.data.inputs import MARKER, UNFINISHED, Inputs, Part, parts_key, stamp
from megatrain.data.manifest import FORMAT_VERSION, MANIFEST, Manifest, ShardEntry, TokenizerEntry, read_manifest
from megatrain.data.progress import Progress
from megatrain.data.readers import BATCH_BYTES, Batch, read_part
from megatrain.data.sampling import train_tokenizer
from megatrain.data.shards import index_bytes, token_dtype
from megatrain.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_file
from megatrain.data.workers import Encoder, cores, encoder
from megatrain.errors import UserError
from megatrain.files import checksum, digest, read_json, write_atomically, write_json

SHARD_BYTES = 256 << 20
USUAL_MAX_SHARDS = 4096
SAVE_SECONDS = 10.0


@dataclass
class _Written:
    batches: int = 0
    documents: int = 0
    tokens: int = 0
    empty: int = 0


def _size(parts: Sequence[Part]) -> int:
    return sum(part.size for part in parts)


def plan_shards(parts: Sequence[Part]) -> list[list[Part]]:
    limit = max(SHARD_BYTES, _size(parts) // USUAL_MAX_SHARDS)
    shards: list[list[Part]] = []
    size = limit
    for piece in (piece for part in parts for piece in part.cut(limit)):
        if size >= limit:
            shards.append([])
            size = 0
        shards[-1].append(piece)
        size += piece.size
    return shards


def _batches(parts: Sequence[Part]) -> Iterator[tuple[Batch, int]]:
    """With positions that count from the start of the shard, and the size of each one's part."""
    before = 0
    for part in parts:
        yield from ((replace(batch, position=before + batch.position), part.size) for batch in read_part(part))
        if part.kind != "dataset" and stamp(part.path) != part.stamp:
            raise UserError(f"{part.path} changed while it was being read; run again once it is complete")
        before += part.size


def _jobs(batches: Iterable[tuple[Batch, int]]) -> Iterator[list[Batch]]:
    """Small files go to a worker together."""
    job: list[Batch] = []
    size = 0
    for batch, part_size in batches:
        job.append(batch)
        if (size := size + part_size) > BATCH_BYTES // 4:
            yield job
            job, size = [], 0
    if job:
        yield job


def _write_shard(parts: Sequence[Part], stem: Path, encode: Encoder, dtype: np.dtype) -> Iterator[int]:
    """Yields the bytes of input done. The shard is whole once its .done file exists."""
    state, data, sizes, index = (stem.with_suffix(s) for s in (".state", ".tokens", ".lengths", ".index"))
    written = _Written(**read_json(state)) if state.exists() and data.exists() else _Written()
    saved = time.monotonic()
    stem.with_suffix(".done").unlink(missing_ok=True)
    if not written.batches:
        state.unlink(missing_ok=True)
    with data.open("ab") as tokens, sizes.open("ab") as lengths:

        def save() -> None:
            for file in (tokens, lengths):
                file.flush()
                os.fsync(file.fileno())
            write_json(state, asdict(written))

        tokens.truncate(written.tokens * dtype.itemsize)
        lengths.truncate(written.documents * 4)
        for result in encode(_jobs(islice(_batches(parts), written.batches, None))):
            tokens.write(result.tokens.data)
            lengths.write(result.lengths.data)
            written.batches += result.batches
            written.documents += len(result.lengths)
            written.tokens += len(result.tokens)
            written.empty += result.empty
            if time.monotonic() - saved >= SAVE_SECONDS:
                save()
                saved = time.monotonic()
            yield result.position
        save()
    write_atomically(index, index_bytes(sizes, dtype))
    entry = ShardEntry(
        name="",
        documents=written.documents,
        tokens=written.tokens,
        empty_documents=written.empty,
        bin_sha256=checksum(data),
        idx_sha256=checksum(index),
    )
    write_json(stem.with_suffix(".done"), entry.model_dump())


def _is_done(stem: Path) -> bool:
    return all(stem.with_suffix(suffix).exists() for suffix in (".done", ".tokens", ".index"))


def _publish(stems: Sequence[Path], out: Path, tokenizer: Tokenizer, key: str) -> Manifest:
    entries = {stem: ShardEntry(**read_json(stem.with_suffix(".done"))) for stem in stems}
    empty = sum(entry.empty_documents for entry in entries.values())
    if not (entries := {stem: entry for stem, entry in entries.items() if entry.documents}):
        raise UserError(f"there is no text in the input: {empty:,} empty documents and no other")
    for stale in out.glob("shard-*"):
        stale.unlink()
    for number, (stem, entry) in enumerate(entries.items()):
        entry.name = f"shard-{number:05}"
        stem.with_suffix(".tokens").replace(out / f"{entry.name}.bin")
        stem.with_suffix(".index").replace(out / f"{entry.name}.idx")
    tokenizer.save(out)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        documents=sum(entry.documents for entry in entries.values()),
        tokens=sum(entry.tokens for entry in entries.values()),
        empty_documents=empty,
        dtype=token_dtype(tokenizer.vocab_size).name,
        tokenizer=TokenizerEntry(
            hash=tokenizer.fingerprint,
            vocab_size=tokenizer.vocab_size,
            eos_id=tokenizer.eos_id,
            bos_id=tokenizer.bos_id,
        ),
        inputs_hash=key,
        shards=list(entries.values()),
    )
    write_json(out / MANIFEST, manifest.model_dump())
    shutil.rmtree(out / UNFINISHED, ignore_errors=True)
    return manifest


def cached_tokenizer(parts: Sequence[Part], vocab_size: int, cache: Path, progress: Progress) -> Tokenizer:
    """Trains once for these inputs. The caller holds the lock of `cache`."""
    folder = cache / f"tokenizer-{digest(parts_key(parts), vocab_size)}"
    if not tokenizer_file(folder):
        progress("training the tokenizer", 0, 0)
        train_tokenizer(parts, vocab_size).save(folder)
    return load_tokenizer(folder)


def folder_lock(folder: Path) -> FileLock:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MARKER).touch()
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
    return FileLock(folder / f"{MARKER}.lock")


def _finished(out: Path, key: str) -> Manifest | None:
    if not (out / MANIFEST).exists():
        return None
    if (manifest := read_manifest(out)).inputs_hash != key:
        raise UserError(f"{out} holds data from other inputs or settings; delete it, or choose another --out")
    return manifest


def prepare(
    inputs: Inputs,
    out: Path,
    tokenizer: Tokenizer | int,
    workers: int | None = None,
    task: int = 0,
    tasks: int = 1,
    progress: Progress = lambda *_: None,
) -> Manifest | None:
    """Tokenizes with `tokenizer`, or trains one of that size. Returns None while other tasks have shards to write."""
    key = digest(inputs.key, tokenizer if isinstance(tokenizer, int) else tokenizer.checksum)
    ours = ("shard-*", "tokenizer.json", "tokenizer.model", "tokenizer_config.json", UNFINISHED)
    clashes = [path for pattern in ours for path in out.glob(pattern)]
    if clashes and not ((out / MARKER).exists() or (out / MANIFEST).exists()):
        raise UserError(f"{clashes[0]} would be overwritten; choose another --out")
    if manifest := _finished(out, key):
        return manifest
    lock, work, plan = folder_lock(out), out / UNFINISHED, plan_shards(inputs.parts)
    with lock if tasks == 1 else nullcontext():
        with lock:
            if manifest := _finished(out, key):
                return manifest
            work.mkdir(exist_ok=True)
            if isinstance(tokenizer, int):
                tokenizer = cached_tokenizer(inputs.parts, tokenizer, work, progress)
        stems = [work / digest(parts_key(parts), tokenizer.checksum, BATCH_BYTES) for parts in plan]
        mine = list(zip(plan, stems, strict=True))[task::tasks]
        done, total = 0, sum(_size(parts) for parts, _ in mine)
        # Starting a worker costs about as much as a megabyte of text.
        with encoder(tokenizer, workers or min(cores(), 1 + total // (4 * BATCH_BYTES))) as encode:
            for parts, stem in mine:
                with FileLock(stem.with_suffix(".lock")):
                    if not _is_done(stem):
                        for position in _write_shard(parts, stem, encode, token_dtype(tokenizer.vocab_size)):
                            progress("tokenizing", min(done + position, total - 1), total)
                done += _size(parts)
                progress("tokenizing", done, total)
        with lock:
            if not (manifest := _finished(out, key)) and all(map(_is_done, stems)):
                return _publish(stems, out, tokenizer, key)
            return manifest
