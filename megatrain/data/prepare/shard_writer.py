"""Tokenizes the parts of one shard into the work folder, and saves its place so that a rerun goes on from there.

Tokens, document lengths and the masks of conversations are appended to a file each. Every `SAVE_SECONDS` these are
synced, and a state file records how many batches they hold. A rerun cuts the files back to that state and skips those
batches. The index and the checksums are written last.
"""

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
from megatrain.data.shards.manifest import MaskEntry, ShardEntry
from megatrain.data.shards.megatron import index_bytes, token_dtype
from megatrain.data.tokenizer import Tokenizer
from megatrain.errors import UserError
from megatrain.files import checksum, digest, read_json, write_atomically, write_json

SAVE_SECONDS = 10.0


class ShardState(BaseModel):
    """How much of a shard is safely on disk, and of which inputs."""

    inputs_hash: str = ""
    """The parts' `parts_key`, which changes when a file is touched."""
    contents_hash: str = ""
    batches: int = 0
    """How many batches of input are in the files."""
    entry: ShardEntry = ShardEntry(name="", documents=0, tokens=0, empty_documents=0, bin_sha256="", idx_sha256="")
    """Its checksums are filled in last."""


def contents_hash(parts: Sequence[InputPart]) -> str:
    """A hash of the contents of one shard's parts. It reads them all."""
    return digest([part.checksum() for part in parts])


def _batches(parts: Sequence[InputPart]) -> Iterator[tuple[TextBatch, int]]:
    """Yields each batch, with its position counted from the start of the shard's input, and the size of its part."""
    before = 0
    for part in parts:
        yield from ((replace(batch, position=before + batch.position), part.size) for batch in read_part(part))
        if part.kind != "dataset" and stamp(part.path) != part.stamp:
            raise UserError(f"{part.path} changed while it was being read; run again once it is complete")
        before += part.size


def _jobs(batches: Iterable[tuple[TextBatch, int]]) -> Iterator[list[TextBatch]]:
    """Groups batches into jobs for the workers: small files go together, and each batch of a large one alone."""
    job: list[TextBatch] = []
    size = 0
    for batch, part_size in batches:
        job.append(batch)
        size += part_size
        if size > BATCH_BYTES // 4:
            yield job
            job, size = [], 0
    if job:
        yield job


class ShardWriter:
    """Writes one shard into the work folder. Hold the lock file `lock` while calling `write`.

    Its files are named after the parts and the tokenizer, so the tasks of a job array find them without talking to each
    other. `tokens`, `index` and, for conversations, `mask` become the shard's .bin, .idx and .mask files.
    """

    def __init__(self, parts: Sequence[InputPart], tokenizer: Tokenizer, work: Path) -> None:
        self.parts = parts
        self.size = sum(part.size for part in parts)
        self._dtype = token_dtype(tokenizer.vocab_size)
        places = [(os.path.abspath(part.path), part.selection, part.earlier_rules) for part in parts]
        name = digest(places, tokenizer.checksum, BATCH_BYTES)
        self.tokens = work / f"{name}.tokens"
        self.index = work / f"{name}.index"
        self.mask = work / f"{name}.mask"
        self.lock = work / f"{name}.lock"
        self._lengths = work / f"{name}.lengths"
        self._state = work / f"{name}.state"

    def state(self) -> ShardState:
        """The state that was last saved, by any process, or an empty one."""
        is_begun = all(file.exists() for file in (self._state, self.tokens, self._lengths))
        return ShardState.model_validate(read_json(self._state) if is_begun else {})

    def is_done(self) -> bool:
        """Whether the shard is complete, and its inputs have not been touched since."""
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
        """Writes what is missing of the shard as it is iterated, and yields the bytes of input done so far."""
        state = self._resume()
        last_saved = time.monotonic()
        if self.is_done():
            return
        entry = state.entry
        if self.parts[0].chat:
            entry.chat = entry.chat or MaskEntry()
        with self.tokens.open("ab") as tokens, self._lengths.open("ab") as lengths, self.mask.open("ab") as mask:

            def save() -> None:
                for file in (tokens, lengths, mask):
                    file.flush()
                    os.fsync(file.fileno())
                write_json(self._state, state.model_dump())

            tokens.truncate(entry.tokens * self._dtype.itemsize)
            lengths.truncate(entry.documents * 4)
            mask.truncate(entry.tokens if entry.chat else 0)
            remaining = islice(_batches(self.parts), state.batches, None)
            for result in encode(_jobs(remaining)):
                tokens.write(result.tokens.data)
                lengths.write(result.lengths.data)
                if entry.chat and result.chat:
                    mask.write(result.mask)
                    entry.chat.add(result.chat)
                state.batches += result.batches
                entry.documents += len(result.lengths)
                entry.tokens += len(result.tokens)
                entry.empty_documents += result.empty
                entry.unknown_tokens += result.unknown
                if time.monotonic() - last_saved >= SAVE_SECONDS:
                    save()
                    last_saved = time.monotonic()
                yield result.position
            save()
        write_atomically(self.index, index_bytes(self._lengths, self._dtype))
        entry.bin_sha256, entry.idx_sha256 = checksum(self.tokens), checksum(self.index)
        if entry.chat:
            entry.chat.mask_sha256 = checksum(self.mask)
        write_json(self._state, state.model_dump())
