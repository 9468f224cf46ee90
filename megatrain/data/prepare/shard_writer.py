"""Tokenizes the parts of one shard into the work folder, and saves its place so that a rerun goes on from there."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from megatrain.data.file_formats import stamp
from megatrain.data.inputs.parts import InputPart, parts_key
from megatrain.data.inputs.readers import BATCH_BYTES, TextBatch, read_part
from megatrain.data.prepare.workers import Encoder
from megatrain.data.shards.manifest import ShardEntry
from megatrain.data.shards.megatron import index_bytes, token_dtype
from megatrain.data.tokenizer import Tokenizer
from megatrain.errors import UserError
from megatrain.files import checksum, digest, read_json, write_atomically, write_json

SAVE_SECONDS = 10.0


class ShardState(BaseModel):
    """How much of a shard is safely on disk, and of which inputs."""

    inputs_hash: str = ""
    contents_hash: str = ""
    batches: int = 0
    entry: ShardEntry = ShardEntry(name="", documents=0, tokens=0, empty_documents=0, bin_sha256="", idx_sha256="")
    """Its checksums are filled in last."""


def contents_hash(parts: Sequence[InputPart]) -> str:
    return digest([part.checksum() for part in parts])


def _batches(parts: Sequence[InputPart]) -> Iterator[tuple[TextBatch, int]]:
    """With positions that count from the start of the shard, and the size of each one's part."""
    before = 0
    for part in parts:
        yield from ((replace(batch, position=before + batch.position), part.size) for batch in read_part(part))
        if part.kind != "dataset" and stamp(part.path) != part.stamp:
            raise UserError(f"{part.path} changed while it was being read; run again once it is complete")
        before += part.size


def _jobs(batches: Iterable[tuple[TextBatch, int]]) -> Iterator[list[TextBatch]]:
    """Small files go to a worker together."""
    job: list[TextBatch] = []
    size = 0
    for batch, part_size in batches:
        job.append(batch)
        if (size := size + part_size) > BATCH_BYTES // 4:
            yield job
            job, size = [], 0
    if job:
        yield job


class ShardWriter:
    """Its files are named after the parts and the tokenizer, so the tasks of an array find them without talking."""

    def __init__(self, parts: Sequence[InputPart], tokenizer: Tokenizer, work: Path) -> None:
        self.parts, self.size = parts, sum(part.size for part in parts)
        self._dtype = token_dtype(tokenizer.vocab_size)
        places = [(os.path.abspath(part.path), part.selection, part.earlier_rules) for part in parts]
        name = digest(places, tokenizer.checksum, BATCH_BYTES)
        self.tokens, self.index, self.lock = (work / f"{name}.{suffix}" for suffix in ("tokens", "index", "lock"))
        self._lengths, self._state = work / f"{name}.lengths", work / f"{name}.state"

    def state(self) -> ShardState:
        is_begun = all(file.exists() for file in (self._state, self.tokens, self._lengths))
        return ShardState.model_validate(read_json(self._state) if is_begun else {})

    def is_done(self) -> bool:
        state = self.state()
        return state.inputs_hash == parts_key(self.parts) and bool(state.entry.idx_sha256) and self.index.exists()

    def _resume(self) -> ShardState:
        """Keeps the saved work if the inputs have the same content as then, even if they have been touched since."""
        state, key = self.state(), parts_key(self.parts)
        if state.inputs_hash != key:
            if state.contents_hash != (contents := contents_hash(self.parts)):
                state = ShardState(contents_hash=contents)
            state.inputs_hash = key
            write_json(self._state, state.model_dump())
        return state

    def write(self, encode: Encoder) -> Iterator[int]:
        """Yields the bytes of input done."""
        state, saved = self._resume(), time.monotonic()
        if self.is_done():
            return
        entry = state.entry
        with self.tokens.open("ab") as tokens, self._lengths.open("ab") as lengths:

            def save() -> None:
                for file in (tokens, lengths):
                    file.flush()
                    os.fsync(file.fileno())
                write_json(self._state, state.model_dump())

            tokens.truncate(entry.tokens * self._dtype.itemsize)
            lengths.truncate(entry.documents * 4)
            for result in encode(_jobs(islice(_batches(self.parts), state.batches, None))):
                tokens.write(result.tokens.data)
                lengths.write(result.lengths.data)
                state.batches += result.batches
                entry.documents += len(result.lengths)
                entry.tokens += len(result.tokens)
                entry.empty_documents += result.empty
                entry.unknown_tokens += result.unknown
                if time.monotonic() - saved >= SAVE_SECONDS:
                    save()
                    saved = time.monotonic()
                yield result.position
            save()
        write_atomically(self.index, index_bytes(self._lengths, self._dtype))
        entry.bin_sha256, entry.idx_sha256 = checksum(self.tokens), checksum(self.index)
        write_json(self._state, state.model_dump())
