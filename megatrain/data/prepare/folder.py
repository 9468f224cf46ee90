"""Builds a prepared folder from inputs, in a way that survives a kill at any point and can be shared by many tasks.

1. `plan_shards` divides the inputs among shards. It looks at the inputs alone, so the output does not depend on
   workers, tasks or interruptions.
2. Each task tokenizes its share of the shards into the work folder, `unfinished/`.
3. The task that finds all shards done moves them into place, and the manifest last.

No file outside the work folder is ever replaced or deleted, so the folder may hold the inputs too. Where a function
takes `tokenizer: Tokenizer | int`, a number is the size of a tokenizer that is to be trained.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock

from megatrain.data.inputs.duplicates import find_copies, without
from megatrain.data.inputs.find import Inputs
from megatrain.data.inputs.parts import InputPart, parts_key
from megatrain.data.inputs.readers import BATCH_BYTES
from megatrain.data.prepare.progress import ProgressCallback
from megatrain.data.prepare.shard_writer import ShardWriter, contents_hash
from megatrain.data.prepare.tokenizer_training import train_tokenizer
from megatrain.data.prepare.workers import cores, encoder
from megatrain.data.shards.manifest import (
    CHAT_FORMAT,
    MANIFEST,
    MARKER,
    OUTPUT_FILE,
    PLAIN_FORMAT,
    UNFINISHED,
    ChatEntry,
    Manifest,
    TokenizerEntry,
    is_prepared,
    read_manifest,
)
from megatrain.data.shards.megatron import token_dtype
from megatrain.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_file
from megatrain.data.tokenizer.chat import ChatEncoder
from megatrain.errors import TemporaryError, UserError
from megatrain.files import digest, read_json, write_json
from megatrain.removal import WORK_MARKER, is_work_folder, make_work_folder, remove_work

SHARD_BYTES = 256 << 20
USUAL_MAX_SHARDS = 4096
# In the work folder: which of its files becomes which of the output's. It is written before the first one is moved.
MOVES = "moves.json"
# What release 0.2 put into its work folder, which it did not mark.
EARLIER_WORK = re.compile(r"\.?(tokenizer-)?[0-9a-f]{16}(\.(state|tokens|lengths|index|done|lock)(\.[0-9a-f]{32})?)?")


def plan_shards(parts: Sequence[InputPart]) -> list[list[InputPart]]:
    """Divides the parts, in order, into groups of about `SHARD_BYTES`, or larger ones for a huge input."""
    limit = max(SHARD_BYTES, sum(part.size for part in parts) // USUAL_MAX_SHARDS)
    shards: list[list[InputPart]] = []
    size = limit
    for piece in (piece for part in parts for piece in part.cut(limit)):
        if size >= limit:
            shards.append([])
            size = 0
        shards[-1].append(piece)
        size += piece.size
    return shards


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turns an OSError, such as a full disk, into a UserError that names the folder. Saved work is kept."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write to {folder}: {error}. Mend that, and the same command goes on from here"
        ) from None


def folder_lock(folder: Path) -> FileLock:
    """Creates the folder, marks it as megatrain's, and returns its lock, which is not acquired yet."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()
    return FileLock(folder / f"{MARKER}.lock")


def _cached_tokenizer(
    parts: Sequence[InputPart], vocab_size: int, cache: Path, progress: ProgressCallback
) -> Tokenizer:
    """Trains a tokenizer on these parts, unless `cache` has it already. The caller holds the lock."""
    folder = cache / f"tokenizer-{digest(parts_key(parts), vocab_size)}"
    if not tokenizer_file(folder):
        progress("training the tokenizer", 0, 0)
        train_tokenizer(parts, vocab_size).save(folder)
    return load_tokenizer(folder)


def _tokenizer_key(tokenizer: Tokenizer | int) -> str | int:
    return tokenizer if isinstance(tokenizer, int) else tokenizer.checksum


def hash_contents(inputs: Inputs, tokenizer: Tokenizer | int, progress: ProgressCallback) -> str:
    """What a manifest of these inputs has as its `contents_hash`. This reads them all, but tokenizes nothing."""
    plan = plan_shards(without(inputs.parts, find_copies(inputs.parts)))
    hashes: list[str] = []
    for parts in plan:
        progress("comparing the inputs with those prepared", len(hashes), len(plan))
        hashes.append(contents_hash(parts))
    return digest(hashes, _tokenizer_key(tokenizer))


def _finished_manifest(
    inputs: Inputs, out: Path, tokenizer: Tokenizer | int, progress: ProgressCallback
) -> Manifest | None:
    """The folder's manifest, or None if it has none yet. One of other inputs or settings is refused."""
    if not is_prepared(out):
        return None
    manifest = read_manifest(out)
    if manifest.inputs_hash == digest(inputs.key, _tokenizer_key(tokenizer)):
        return manifest
    if manifest.input_bytes == inputs.size and manifest.contents_hash == hash_contents(inputs, tokenizer, progress):
        return manifest
    if manifest.contents_hash is None:
        raise UserError(
            f"{out} holds data from an earlier release, which kept no checksums of its inputs, and their list, dates "
            "or settings differ now. Train on it as it is, or choose another --out"
        )
    raise UserError(f"{out} holds data from other inputs or settings; choose another --out")


def repeats_earlier_release(
    out: Path, find_with_earlier_rules: Callable[[], Inputs], tokenizer: Tokenizer | int
) -> tuple[Inputs, Tokenizer | int] | None:
    """If release 0.2 prepared `out` by this very command, the inputs and the tokenizer as it understood them.

    It chose other files and read some tokenizers otherwise, and a script that repeats the command must go on working.
    """
    with suppress(UserError, OSError):
        if is_prepared(out) and (manifest := read_manifest(out)).contents_hash is None:
            if not isinstance(tokenizer, int) and (own := load_tokenizer(out)).same_vocabulary(tokenizer):
                tokenizer = own
            if manifest.inputs_hash == digest((inputs := find_with_earlier_rules()).key, _tokenizer_key(tokenizer)):
                return inputs, tokenizer
    return None


def _check_free(out: Path, names: Iterable[str]) -> None:
    """Refuses to go on if `out` has a file of any of these names."""
    for name in names:
        if os.path.lexists(out / name):
            raise UserError(f"{out / name} would be overwritten, or taken for prepared data; choose another --out")


def _output_names_in(out: Path) -> list[str]:
    return sorted(filter(OUTPUT_FILE.fullmatch, os.listdir(out))) if out.is_dir() else []


def _resume_work_folder(out: Path) -> Path:
    """Returns the work folder, with all that an earlier attempt had done. The caller holds the lock."""
    work = out / UNFINISHED
    if work.is_dir() and not is_work_folder(work) and all(map(EARLIER_WORK.fullmatch, os.listdir(work))):
        (work / WORK_MARKER).touch()
    make_work_folder(work)
    if (work / MOVES).exists():
        # The last attempt stopped while publishing, so take back what it had moved.
        for name, published in read_json(work / MOVES).items():
            if not (work / name).exists() and (out / published).exists():
                (out / published).replace(work / name)
        remove_work(work / MOVES)
    _check_free(out, _output_names_in(out))
    return work


def _cached_copies(inputs: Inputs, work: Path) -> list[int]:
    """The indices of the parts that are copies. The first task finds them for all. The caller holds the lock."""
    if not (record := work / f"copies-{inputs.key}.json").exists():
        write_json(record, {"copies": find_copies(inputs.parts)})
    return read_json(record)["copies"]


def _build_manifest(
    inputs: Inputs,
    copies: list[int],
    writers: Sequence[ShardWriter],
    tokenizer: Tokenizer,
    asked: Tokenizer | int,
    chat: ChatEncoder | None,
) -> Manifest:
    """The manifest of the written shards. `asked` is the tokenizer as the caller gave it, which may be just a size."""
    states = [writer.state() for writer in writers]
    empty = sum(state.entry.empty_documents for state in states)
    totals = ChatEntry(template=tokenizer.chat_template, end_of_turn=chat.end_of_turn) if chat else None
    for state in states:
        if totals and state.entry.chat:
            totals.add(state.entry.chat)
    if not (entries := [state.entry for state in states if state.entry.documents]):
        if totals:
            raise UserError(": ".join(["there is no conversation to train on", *totals.notes()]))
        raise UserError(f"there is no text in the input: {empty:,} empty documents and no other")
    for number, entry in enumerate(entries):
        entry.name = f"shard-{number:05}"
    return Manifest(
        format_version=CHAT_FORMAT if chat else PLAIN_FORMAT,
        documents=sum(entry.documents for entry in entries),
        tokens=sum(entry.tokens for entry in entries),
        empty_documents=empty,
        unknown_tokens=sum(entry.unknown_tokens for entry in entries),
        dtype=token_dtype(tokenizer.vocab_size).name,
        tokenizer=TokenizerEntry(
            hash=tokenizer.fingerprint,
            vocab_size=tokenizer.vocab_size,
            eos_id=tokenizer.eos_id,
            bos_id=tokenizer.bos_id,
        ),
        inputs_hash=digest(inputs.key, _tokenizer_key(asked)),
        contents_hash=digest([state.contents_hash for state in states], _tokenizer_key(asked)),
        input_bytes=inputs.size,
        copies=[inputs.parts[number].path.encode(errors="backslashreplace").decode() for number in copies],
        revisions={part.path: part.revision for part in inputs.parts if part.revision},
        shards=entries,
        chat=totals,
    )


def _publish(manifest: Manifest, writers: Sequence[ShardWriter], tokenizer: Tokenizer, out: Path) -> None:
    """Moves the shards and the tokenizer out of the work folder, the manifest last, and deletes that folder."""
    work = out / UNFINISHED
    moves: dict[str, str] = {}
    filled = [writer for writer in writers if writer.state().entry.documents]
    for writer, entry in zip(filled, manifest.shards, strict=True):
        moves |= {writer.tokens.name: f"{entry.name}.bin", writer.index.name: f"{entry.name}.idx"}
        if entry.chat:
            moves[writer.mask.name] = f"{entry.name}.mask"
    remove_work(work / "output")
    tokenizer.save(work / "output")
    moves |= {f"output/{name}": name for name in sorted(os.listdir(work / "output"))}
    write_json(work / MANIFEST, manifest.model_dump())
    moves[MANIFEST] = MANIFEST
    _check_free(out, moves.values())
    write_json(work / MOVES, moves)
    for name, published in moves.items():
        (work / name).replace(out / published)
    remove_work(work)


def _tokenize(
    writers: Sequence[ShardWriter],
    tokenizer: Tokenizer,
    chat: ChatEncoder | None,
    workers: int | None,
    progress: ProgressCallback,
) -> None:
    """Completes the writers' shards, one after another, with one pool of workers."""
    total = sum(writer.size for writer in writers)
    done = 0
    try:
        # Starting a worker costs about as much as a megabyte of text.
        with encoder(tokenizer, workers or min(cores(), 1 + total // (4 * BATCH_BYTES)), chat) as encode:
            for writer in writers:
                with FileLock(writer.lock):
                    for position in writer.write(encode):
                        progress("tokenizing", min(done + position, total - 1), total)
                done += writer.size
                progress("tokenizing", done, total)
    except BrokenProcessPool:
        raise TemporaryError(
            "a tokenizing process was killed, most likely for lack of memory; "
            "`megatrain prepare` with fewer --workers needs less, and goes on from its saved work"
        ) from None


def prepare(
    inputs: Inputs,
    out: Path,
    tokenizer: Tokenizer | int,
    workers: int | None = None,
    task: int = 0,
    tasks: int = 1,
    progress: ProgressCallback = lambda *_: None,
    chat: ChatEncoder | None = None,
) -> Manifest | None:
    """Tokenizes the inputs into `out` with `tokenizer`, or with a new one of that size, and returns the manifest.

    In a job array, this is number `task` of `tasks`, and the result is None while others still have shards to write.
    Calling it again goes on with unfinished work, and changes nothing in a finished folder.

    With `chat`, which is made of the same tokenizer, the records are conversations.
    """
    if chat:
        inputs = inputs.as_conversations(chat.key)
    with writing_to(out):
        if manifest := _finished_manifest(inputs, out, tokenizer, progress):
            return manifest
        # A folder that is refused is left without a trace. The marker is looked for last, as another task may make it.
        taken = _output_names_in(out)
        if os.path.lexists(out / UNFINISHED):
            taken.append(UNFINISHED)
        if not (out / MARKER).exists():
            _check_free(out, taken)
        lock = folder_lock(out)
        # A lone task holds the lock throughout, so that a second such command waits. An array's tasks work together.
        with lock if tasks == 1 else nullcontext():
            with lock:
                if manifest := _finished_manifest(inputs, out, tokenizer, progress):
                    return manifest
                work = _resume_work_folder(out)
                copies = _cached_copies(inputs, work)
                parts = without(inputs.parts, copies)
                used = _cached_tokenizer(parts, tokenizer, work, progress) if isinstance(tokenizer, int) else tokenizer
                writers = [ShardWriter(shard, used, work) for shard in plan_shards(parts)]
                own_writers = [writer for writer in writers[task::tasks] if not writer.is_done()]
            _tokenize(own_writers, used, chat, workers, progress)
            with lock:
                manifest = _finished_manifest(inputs, out, tokenizer, progress)
                if not manifest and all(writer.is_done() for writer in writers):
                    manifest = _build_manifest(inputs, copies, writers, used, tokenizer, chat)
                    _publish(manifest, writers, used, out)
                return manifest
