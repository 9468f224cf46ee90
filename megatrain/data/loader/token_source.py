"""Opens data that is tokens already, in place: prepared folders, Megatron's shards and flat files.

The result is a `TokenSource`: the shards behind one name, in a fixed order and without copies. Its fingerprint follows
the tokens and not their paths, so that a resumed run knows its data after a move.
"""

import hashlib
import os
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from megatrain.data.inputs.duplicates import group_duplicates
from megatrain.data.inputs.file_selection import (
    BESIDE_TOKENS,
    COPY,
    FileSelection,
    LeftOut,
    describe_left_out,
    matching_paths,
)
from megatrain.data.shards.conversations import ChatShard
from megatrain.data.shards.flat import open_flat
from megatrain.data.shards.manifest import (
    MANIFEST,
    MARKER,
    OUTPUT_FILE,
    UNFINISHED,
    ChatEntry,
    Manifest,
    is_prepared,
    read_manifest,
)
from megatrain.data.shards.megatron import TokenShard
from megatrain.errors import UserError

EARLIER_RULES_NOTE = "all of its files are read as when this run began, test splits and copies too"


@dataclass(frozen=True)
class TokenSource:
    """The shards behind one entry of `data.path`, which are read as one stream of tokens."""

    name: str
    """What the user typed."""
    folder: Path
    """The first folder that has shards, where a tokenizer may lie too."""
    shards: list[TokenShard]
    fingerprint: str
    tokenizer_hash: str | None
    """The fingerprint of the tokenizer, or None for tokens that another program wrote."""
    notes: list[str] = field(default_factory=list)
    """What the user should know, such as the files that were left out."""
    chat: ChatEntry | None = None
    """Set if it holds conversations."""


def _sampled_hash(shards: Sequence[TokenShard], blocks: int = 1024) -> str:
    """Hashes about `blocks` blocks spread over the shards' files, which may hold terabytes and have no checksum."""
    total = hashlib.sha256()
    blocks_per_file = max(1, blocks // len(shards))
    for path in (path for shard in shards for path in shard.files):
        try:
            with open(path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                total.update(f"{size} ".encode())
                for offset in range(0, size, max(4096, size // blocks_per_file + 1)):
                    total.update(os.pread(file.fileno(), 4096, offset))
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
    return total.hexdigest()[:16]


def same_shards(shards: Sequence[TokenShard]) -> list[list[TokenShard]]:
    """The groups of shards that hold the same tokens, going by their checksums or else by samples of them."""

    def start(shard: TokenShard) -> Hashable:
        return shard.checksums or _sampled_hash([shard], 1)

    def spread(shard: TokenShard) -> Hashable:
        return shard.checksums or _sampled_hash([shard])

    return group_duplicates(shards, lambda shard: shard.tokens, start, spread)


def _open_shards(paths: Sequence[Path], manifests: dict[Path, Manifest], left_out: LeftOut) -> list[TokenShard]:
    """Opens folders and files of tokens, and adds to `left_out` any shard that its folder's manifest does not list.

    A shard of a prepared folder gets its checksums from the manifest, even if it is named by itself.
    """
    listed = {folder: {s.path: s for s in manifest.open_shards(folder)} for folder, manifest in manifests.items()}
    shards: list[TokenShard] = []
    for path in paths:
        if path in listed:
            shards += listed[path].values()
            strays = (f"{path}/{file.name}" for file in sorted(path.glob("shard-*.bin")))
            left_out |= {stray: BESIDE_TOKENS for stray in strays if stray not in listed[path]}
        elif shard := listed.get(path.parent, {}).get(f"{path.parent}/{path.name}"):
            shards.append(shard)
        elif path.with_suffix(".mask").exists() and OUTPUT_FILE.fullmatch(path.name):
            raise UserError(
                f"{path} holds conversations, and needs the {MANIFEST} that was prepared with it; copy that"
            )
        elif path.suffix == ".bin" and path.with_suffix(".idx").exists():
            shards.append(TokenShard.open(str(path.with_suffix(""))))
        else:
            shards.append(open_flat(path))
    if len({isinstance(shard, ChatShard) for shard in shards}) > 1:
        chats = next(shard.path for shard in shards if isinstance(shard, ChatShard))
        raise UserError(f"{chats} holds conversations, and other shards under the same name do not; list them apart")
    # A .bin file that looks flat among indexed ones has lost its index.
    if len({type(shard) for shard in shards}) > 1:
        raise UserError(f"{next(s.prefix for s in shards if len(s.files) == 1)}.idx is missing; copy it again")
    for shard in shards:
        shard.check_size()
    return shards


def joined_chat(entries: Sequence[ChatEntry | None], name: str) -> ChatEntry | None:
    """The totals of those entries that are set. They must have one template, since a model learns one."""
    if not (chats := [entry for entry in entries if entry]):
        return None
    if any(chat.template != chats[0].template for chat in chats):
        raise UserError(f"the conversations in {name} have different chat templates; prepare them with the same one")
    total = chats[0].model_copy(deep=True)
    for chat in chats[1:]:
        total.add(chat)
    return total


def _check_none_unfinished(paths: Sequence[Path]) -> None:
    for folder in {path if path.is_dir() else path.parent for path in paths if path.is_dir() or path.suffix == ".bin"}:
        if (folder / UNFINISHED).exists() and (folder / MARKER).exists() and not (folder / MANIFEST).exists():
            raise UserError(f"{folder} is not completely prepared; run the same `megatrain prepare` again")


def _open_source(name: str, earlier_rules: bool, with_held_out: bool = False) -> TokenSource | None:
    # Megatron names a shard by its prefix.
    paths = matching_paths(name) or matching_paths(f"{name}.idx") or matching_paths(f"{name}.bin")
    _check_none_unfinished(paths)
    selection = FileSelection(name, paths, earlier_rules, with_held_out)
    if not (chosen := selection.token_files()):
        return None
    folders = sorted({path if path.is_dir() else path.parent for path in chosen})
    manifests = {folder: read_manifest(folder) for folder in folders if is_prepared(folder)}
    if len(hashes := {manifest.tokenizer.hash for manifest in manifests.values()}) > 1:
        raise UserError(f"the folders in {name} were prepared with different tokenizers; give them one --tokenizer")
    shards = _open_shards(chosen, manifests, selection.left_out)
    # A glob would silently pass over a shard that is missing, so look for all that the manifests list.
    if not earlier_rules and any(mark in name for mark in "*?["):
        for folder in manifests.keys() - chosen:
            for shard in manifests[folder].open_shards(folder):
                shard.check_size()

    is_one_folder = len(paths) == 1 and chosen == [paths[0] if paths[0].is_dir() else paths[0].parent]
    if not is_one_folder:
        shards.sort(key=lambda shard: shard.prefix)
        copies = dict.fromkeys(() if earlier_rules else (copy for group in same_shards(shards) for copy in group[1:]))
        selection.left_out |= {copy.path: COPY for copy in copies}
        shards = [shard for shard in shards if shard not in copies]
    fingerprint = manifests[chosen[0]].fingerprint if is_one_folder else _sampled_hash(shards)
    notes = [
        note for manifest in manifests.values() for note in manifest.notes() if manifest.unknown_tokens or manifest.chat
    ]
    notes += describe_left_out(selection.left_out)
    if earlier_rules:
        notes.append(EARLIER_RULES_NOTE)
    chat = joined_chat([manifest.chat for manifest in manifests.values()], name)
    return TokenSource(name, folders[0], shards, fingerprint, hashes.pop() if hashes else None, notes, chat)


def open_token_source(name: str, trained_on: Collection[str] = (), with_held_out: bool = False) -> TokenSource | None:
    """The tokens behind a path, prefix or glob, or None if the name is one of text.

    `trained_on` has the fingerprints of the sources that a run has read. If release 0.2 began that run, and chose other
    files for this name, the run keeps those. `with_held_out` keeps test and validation splits, to score them.
    """
    source = _open_source(name, earlier_rules=False, with_held_out=with_held_out)
    if source and trained_on and source.fingerprint not in trained_on:
        with suppress(UserError):
            if (earlier := _open_source(name, earlier_rules=True)) and earlier.fingerprint in trained_on:
                return earlier
    return source
