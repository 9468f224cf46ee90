"""Tells which run a folder or a checkpoint belongs to.

A run gets a random id at its first start. The id is kept in the run folder's `run.json` and in every checkpoint, so it
survives moving the folder. A copy of a folder is another run from its first start on, and gets an id of its own.
"""

import os
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from megatrain.checkpoint.folder import CHECKSUMS, JOURNAL, METRICS, Checkpoint, run_folder_of
from megatrain.checkpoint.logs import read_rows
from megatrain.errors import UserError
from megatrain.files import checksum, digest, read_json, write_json

IDENTITY = "run.json"


class Starter(NamedTuple):
    """A config that has started the run."""

    config: str  # a file's absolute path, or a preset's name
    relative: str | None  # the file's path from the run's folder


@dataclass(frozen=True)
class Identity:
    """The contents of `run.json`."""

    ids: tuple[str, ...]
    """The run's id comes last. Those before it are of the folders that this one was copied from."""
    folder: str
    """Where the run was last started, as an absolute path."""
    starters: tuple[Starter, ...] = ()
    preset: str | None = None
    """The preset that the run was built on, if that is known."""
    source: dict[str, Any] | None = None
    """The path of the model that the run started from, with its step and run id if it was a checkpoint."""

    @property
    def id(self) -> str:
        """The run's own id."""
        return self.ids[-1]


def run_id(checkpoint: Checkpoint) -> str:
    """Returns the id of the run that saved this checkpoint. All checkpoints of a run share it, and no others do."""
    if saved := checkpoint.index.get("run_id"):
        return str(saved)
    # It was saved before runs had ids, so its run folder answers for it. Without one, it stands for itself.
    run_dir = run_folder_of(checkpoint.path)
    identity = read_identity(run_dir) if run_dir else None
    return identity.ids[0] if identity else digest(checksum(checkpoint.path / CHECKSUMS))


def read_identity(run_dir: Path) -> Identity | None:
    """Returns the identity that a run folder records, or None if no run has started there.

    A run from before there were ids is known by the first rows that it logged, which hold a time and a speed.
    """
    if (run_dir / IDENTITY).is_file():
        tree = read_json(run_dir / IDENTITY)
        try:
            starters = tuple(Starter(*starter) for starter in tree.get("starters", ()))
            ids = (*tree["ids"][:-1], tree["ids"][-1])  # fails if there is none
            return Identity(ids, tree["folder"], starters, tree.get("preset"), tree.get("source"))
        except (LookupError, TypeError):
            raise UserError(f"{run_dir / IDENTITY} is not the record that megatrain wrote; put that back") from None
    first_rows = [next(read_rows(run_dir / name), None) for name in (JOURNAL, METRICS)]
    return Identity((digest(first_rows),), str(run_dir.resolve())) if any(first_rows) else None


def new_identity(run_dir: Path) -> Identity:
    """Returns an identity for a run that begins in this folder."""
    return Identity((_new_id(),), str(run_dir.resolve()))


def settle_identity(run_dir: Path, newest: Checkpoint | None) -> Identity:
    """Returns the identity of the run that is resumed in this folder, given its newest checkpoint if it has one.

    If the folder where the run last started still holds it, this one is a copy and gets a new id.
    """
    here = str(run_dir.resolve())
    known = read_identity(run_dir)
    if not (run_dir / IDENTITY).is_file():
        # A checkpoint that has an id was put here by hand, and belongs to a run that may go on elsewhere.
        if newest is None or "run_id" in newest.index:
            return new_identity(run_dir)
        known = Identity((run_id(newest),), os.path.realpath(os.path.expanduser(newest.config.run.dir)))
    assert known is not None
    is_copy = known.folder != here and _holds_run(Path(known.folder), known.id)
    return replace(known, ids=(*known.ids, _new_id()) if is_copy else known.ids, folder=here)


def write_identity(run_dir: Path, identity: Identity) -> None:
    """Replaces the run's `run.json`."""
    write_json(run_dir / IDENTITY, asdict(identity))


def _new_id() -> str:
    return uuid.uuid4().hex[:16]


def _holds_run(run_dir: Path, wanted: str) -> bool:
    with suppress(UserError, OSError):
        identity = read_identity(run_dir)
        return identity is not None and identity.id == wanted
    return False
