"""Reads every shard once before a run uses it, so that damage shows at the start and not weeks into training.

A prepared shard is compared with its checksums, and any other is searched for a hole of zeros. The ranks share the
work, and `data/verified.json` in the run's folder remembers it. Nothing is written beside the data, which may be
read-only.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatrain.data.file_formats import stamp
from megatrain.data.loader.token_source import TokenSource
from megatrain.data.shards.megatron import TokenShard
from megatrain.errors import UserError
from megatrain.files import digest, read_json, write_json

RECORD = Path("data", "verified.json")
# A source of up to this size is checked as soon as it is opened, by every rank for itself.
SMALL_SOURCE_TOKENS = 1 << 25
HOLE_BYTES = 1 << 18
REPORT_SECONDS = 30.0


def _record_key(shard: TokenShard) -> str:
    """How the record names a shard. It changes when the shard's files, or their expected checksums, may have."""
    try:
        return digest([stamp(file) for file in shard.files], os.path.basename(shard.path), shard.checksums)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None


def _remembered(run_dir: Path) -> set[str]:
    """The keys of the shards that the run has verified. A lost or damaged record only costs verifying again."""
    with suppress(UserError, KeyError, TypeError):
        return set(read_json(run_dir / RECORD)["shards"])
    return set()


def _check_no_hole(shard: TokenShard) -> None:
    """Refuses a long run of zeros, as a copy that was cut short leaves. No text has so many of one token."""
    hole = bytes(HOLE_BYTES)
    with open(shard.path, "rb") as file:
        while block := file.read(HOLE_BYTES):
            if block == hole:
                raise UserError(f"{shard.path} has only zeros from byte {file.tell() - HOLE_BYTES:,} on; copy it again")


def _find_damage(shard: TokenShard) -> str | None:
    """Reads the shard, and returns what is wrong with it, if anything."""
    try:
        shard.check_size()
        if shard.checksums:
            shard.check_checksums()
        else:
            _check_no_hole(shard)
    except (UserError, OSError) as error:
        return str(error)
    return None


def recall_verified(sources: Sequence[TokenSource], run_dir: Path) -> None:
    """Marks the shards that this run has verified before, and checks the small sources right away."""
    remembered = _remembered(run_dir)
    for source in sources:
        is_small = sum(shard.tokens for shard in source.shards) <= SMALL_SOURCE_TOKENS
        for shard in source.shards:
            if remembered and _record_key(shard) in remembered:
                shard.verified = True
            elif is_small:
                shard.check_checksums()


def verify_shards(
    sources: Sequence[TokenSource],
    run_dir: Path,
    rank: int = 0,
    ranks: int = 1,
    gather: Callable[[Any], list[Any]] = lambda value: [value],
    say: Callable[[str], None] = lambda line: None,
) -> None:
    """Verifies the shards that this run has not verified before. All ranks call it, and all raise the same error.

    `gather` gives every rank's value to every rank. It is called after each shard, so no rank waits long for another.
    """
    shards = [shard for source in sources for shard in source.shards]
    # Rank 0 decides, since nodes may for a moment see different dates on a network file system.
    keys = [_record_key(shard) for shard in shards] if rank == 0 else []
    remembered = _remembered(run_dir) if rank == 0 else set()
    due: list[int] = gather([number for number, key in enumerate(keys) if key not in remembered])[0]
    # Shards of like size are read at the same time, so that few ranks idle.
    due.sort(key=lambda number: -shards[number].tokens)
    reported = time.monotonic()
    for start in range(0, len(due), ranks):
        turn = due[start : start + ranks]
        damage = gather(_find_damage(shards[turn[rank]]) if rank < len(turn) else None)
        is_slow = time.monotonic() - reported >= REPORT_SECONDS
        if rank == 0:
            remembered |= {keys[number] for number, problem in zip(turn, damage, strict=False) if not problem}
            if is_slow or any(damage) or start + ranks >= len(due):
                with suppress(OSError):  # the run will soon tell of a full disk, and more clearly
                    (run_dir / RECORD).parent.mkdir(parents=True, exist_ok=True)
                    write_json(run_dir / RECORD, {"shards": sorted(remembered)})
        if any(damage):
            raise UserError("\n".join([problem for problem in damage if problem][:8]))
        if is_slow:
            say(f"verified {start + len(turn):,} of {len(due):,} shards")
            reported = time.monotonic()
    for shard in shards:
        shard.verified = True
