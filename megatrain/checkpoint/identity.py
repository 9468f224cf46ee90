"""Which run a folder or a checkpoint belongs to.

A run gets a random id at its first start. The id is kept in the run folder's `run.json` and in every checkpoint, so it
survives moving the folder. A copy of a folder is another run from its first start on, and gets an id of its own.
"""

import json
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megatrain.checkpoint.folder import CHECKSUMS, JOURNAL, METRICS, Checkpoint, list_checkpoints, run_folder_of
from megatrain.errors import UserError
from megatrain.files import checksum, digest, read_json, write_json

IDENTITY = "run.json"


@dataclass(frozen=True)
class Identity:
    ids: tuple[str, ...]
    """The run's id comes last. Those before it are of the folders that this one was copied from."""
    folder: str
    """Where the run was last started, as an absolute path."""

    @property
    def id(self) -> str:
        return self.ids[-1]


def run_id(checkpoint: Checkpoint) -> str:
    """The id of the run that saved this checkpoint. It is the same for all checkpoints of a run, and for no others."""
    if saved := checkpoint.index.get("run_id"):
        return str(saved)
    # It was saved before runs had ids, so its run folder answers for it. Without one, it stands for itself.
    run_dir = run_folder_of(checkpoint.path)
    identity = read_identity(run_dir) if run_dir else None
    return identity.ids[0] if identity else digest(checksum(checkpoint.path / CHECKSUMS))


def read_identity(run_dir: Path) -> Identity | None:
    """A run from before there were ids is known by the first rows that it logged, which hold a time and a speed."""
    if (run_dir / IDENTITY).is_file():
        tree = read_json(run_dir / IDENTITY)
        if not (isinstance(ids := tree.get("ids"), list) and ids and isinstance(tree.get("folder"), str)):
            raise UserError(f"{run_dir / IDENTITY} is not the record that megatrain wrote; put that back")
        return Identity(tuple(ids), tree["folder"])
    first_rows = [_first_row(run_dir / name) for name in (JOURNAL, METRICS)]
    return Identity((digest(first_rows),), str(run_dir.resolve())) if any(first_rows) else None


def claim_identity(run_dir: Path, newest: Checkpoint | None) -> Identity:
    """Settles and saves the identity of the run that is starting in this folder. The caller holds the folder's lock."""
    here = str(run_dir.resolve())
    if newest is None:  # there is no model yet that an id could stand for
        ids: tuple[str, ...] = (_new_id(),)
    elif not (run_dir / IDENTITY).is_file():
        # A checkpoint with an id was put here by hand, perhaps from a run that goes on elsewhere.
        ids = (run_id(newest), _new_id()) if "run_id" in newest.index else (run_id(newest),)
    else:
        known = read_identity(run_dir)
        assert known is not None
        is_copy = known.folder != here and _holds_run(Path(known.folder), known.id)
        ids = (*known.ids, _new_id()) if is_copy else known.ids
    write_json(run_dir / IDENTITY, {"ids": ids, "folder": here})
    return Identity(ids, here)


def _new_id() -> str:
    return uuid.uuid4().hex[:16]


def _holds_run(run_dir: Path, wanted: str) -> bool:
    with suppress(UserError, OSError):
        identity = read_identity(run_dir)
        return identity is not None and identity.id == wanted and bool(list_checkpoints(run_dir))
    return False


def _first_row(file: Path) -> object:
    with suppress(OSError, ValueError), file.open("rb") as stream:
        return json.loads(stream.readline())
    return None
