"""Finds, opens, renames and deletes the checkpoint folders of a run. docs/recovery.md has the format.

A checkpoint is written as `RUN/checkpoints/partial-*` and renamed to `step-NNNNNNNN` once it is whole. It is renamed
back before it is deleted, so a folder with a checkpoint's name is never half there. Opening one reads only its small
files and imports no torch; `tensors.TensorReader` reads the rest.
"""

import json
import re
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatrain.config import Config
from megatrain.config.loading import known_keys, validate
from megatrain.config.text import parse_yaml
from megatrain.errors import UserError
from megatrain.removal import remove_if_empty, remove_recorded

FORMAT_VERSION = 1

# In a run folder:
CHECKPOINTS = "checkpoints"
JOURNAL = "journal.jsonl"
METRICS = "metrics.jsonl"
CONFIG = "config.yaml"  # each checkpoint has one too
# In a checkpoint:
INDEX = "index.json"
CHECKSUMS = "checksums.json"
MILESTONE = "KEEP"
# Before the names of checkpoints that were set aside:
DAMAGED = "damaged-"
ROLLED_BACK = "rolled-back-"


class DamagedCheckpoint(UserError):
    """A file of a checkpoint is missing, cut short or changed. `problem` says so without any advice."""

    def __init__(self, file: Path, symptom: str = "does not match its checksum") -> None:
        self.problem = f"the checkpoint {file.parent} is damaged: {file.name} {symptom}"
        super().__init__(f"{self.problem}; use an earlier checkpoint")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose small files have been read and verified."""

    path: Path
    step: int
    config: Config
    state: dict[str, Any]
    """The training state that is not in tensors: counters, and the place in the data."""
    index: dict[str, Any] = field(repr=False)
    """All of `index.json`."""
    files: frozenset[str] = field(repr=False)
    """The names of the files that were saved as this checkpoint."""


def checkpoint_path(run_dir: Path, step: int) -> Path:
    """Returns where a run keeps the checkpoint of a step."""
    return run_dir / CHECKPOINTS / f"step-{step:08d}"


def run_folder_of(checkpoint: Path) -> Path | None:
    """Returns the run folder that holds a checkpoint, unless the checkpoint has been taken out of it."""
    for path in (checkpoint.absolute(), checkpoint.resolve()):
        if path.parent.name == CHECKPOINTS:
            return path.parent.parent
    return None


def step_of(path: Path) -> int:
    """Returns the step in the name of one of `list_checkpoints`."""
    return int(path.name.removeprefix("step-"))


def list_checkpoints(run_dir: Path) -> list[Path]:
    """Returns the checkpoints from which a run can resume, oldest first."""
    found = (run_dir / CHECKPOINTS).glob("step-*")
    return sorted((path for path in found if re.fullmatch(r"step-\d+", path.name)), key=step_of)


def list_rolled_back(run_dir: Path) -> list[Path]:
    """Returns the checkpoints that rollbacks have set aside, in order of their steps."""
    return sorted((run_dir / CHECKPOINTS).glob(f"{ROLLED_BACK}step-*"))


def find_checkpoint(path: Path) -> Path | None:
    """Returns the path itself if it is a checkpoint, the newest checkpoint if it is a run folder, or None."""
    if is_checkpoint(path):
        return path
    checkpoints = list_checkpoints(path)
    return checkpoints[-1] if checkpoints else None


def is_checkpoint(path: Path) -> bool:
    """Whether this folder is a checkpoint. One that has lost a file still counts, so that the damage is named."""
    return (path / rank_file(0)).is_file() or ((path / INDEX).is_file() and (path / CHECKSUMS).is_file())


def is_run_folder(path: Path) -> bool:
    """Whether training has started in this folder."""
    return (path / JOURNAL).is_file() or bool(list_checkpoints(path))


def rank_file(rank: int) -> str:
    """Returns the name of the file with the tensors that a rank saved."""
    return f"rank-{rank:05d}.safetensors"


def read_bytes(file: Path, start: int = 0, size: int = -1, checksum: int | None = None) -> bytes:
    """Reads part of a checkpoint's file, or all of it. Raises DamagedCheckpoint unless it has the given CRC-32."""
    try:
        with file.open("rb") as stream:
            stream.seek(start)
            data = stream.read(size)
    except PermissionError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    except OSError as error:
        raise DamagedCheckpoint(file, f"cannot be read ({error.strerror})") from None
    if len(data) < size:
        raise DamagedCheckpoint(file, "is cut short")
    if checksum is not None and zlib.crc32(data) != checksum:
        raise DamagedCheckpoint(file)
    return data


def _read_json(file: Path) -> dict[str, Any]:
    data = read_bytes(file)
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError, RecursionError):
        raise DamagedCheckpoint(file, "is not a JSON object") from None


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads and verifies a checkpoint's small files. Its tensors are verified as they are read."""
    index = _read_json(path / INDEX)
    version = index.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; upgrade megatrain to open it")
    checksums = _read_json(path / CHECKSUMS)
    if not {INDEX, CONFIG} <= checksums.keys():
        raise DamagedCheckpoint(path / CHECKSUMS, "is incomplete")
    for name, checksum in checksums.items():
        read_bytes(path / Path(name).name, checksum=checksum)
    rank_files = [rank_file(rank) for rank in range(len(index["headers"]))]
    files = frozenset({CHECKSUMS, *checksums, *rank_files})
    return Checkpoint(path, index["step"], read_saved_config(path / CONFIG), index["state"], index, files)


def read_saved_config(file: Path) -> Config:
    """Reads the config that a run saved, under any release.

    Keys that this release has dropped are left out, except under `model`, where they may shape the weights.
    """
    tree, known = read_saved_keys(file), set(known_keys(Config))
    kept = {
        name: {key: value for key, value in section.items() if name == "model" or f"{name}.{key}" in known}
        for name, section in tree.items()
        if name in known and isinstance(section, dict)
    }
    try:
        return validate(Config, kept)
    except UserError as error:
        if not (plugins := kept.get("run", {}).get("plugins")):
            raise
        raise UserError(
            f"{error}\n{file.parent} was trained with the plugins {plugins}, and plugins are imported only if you name "
            "them. If you trust them, give them to `train` as run.plugins, and to other commands with --plugin"
        ) from None


def read_saved_keys(file: Path) -> dict[str, Any]:
    """Reads the config that a run saved as a tree of text, without checking its keys."""
    tree = parse_yaml(read_bytes(file), str(file))
    if not isinstance(tree, dict):
        raise UserError(f"{file} is not the config of a run; choose another run.dir")
    return tree


def new_partial(run_dir: Path) -> Path:
    """Returns an unused path for a checkpoint that is being written or deleted. It marks all in it as unfinished."""
    return run_dir / CHECKPOINTS / f"partial-{uuid.uuid4().hex}"


def remove(checkpoint: Path, files: Iterable[str]) -> None:
    """Deletes the given files of a checkpoint, and then its folder if that is empty."""
    partial = checkpoint.rename(new_partial(checkpoint.parent.parent))
    _empty(partial, files)


def remove_partial(run_dir: Path) -> None:
    """Deletes what an interrupted save or deletion left. The caller holds the run's lock."""
    for path in (run_dir / CHECKPOINTS).glob("partial-*"):
        if re.fullmatch(r"partial-[0-9a-f]+", path.name) and path.is_dir() and not path.is_symlink():
            _empty(path, [file.name for file in path.iterdir() if file.is_file()])


def _empty(partial: Path, files: Iterable[str]) -> None:
    with suppress(OSError):  # the next start tries again
        remove_recorded(partial, files)
    remove_if_empty(partial)


def set_aside(path: Path, prefix: str) -> Path:
    """Renames a checkpoint so that nothing resumes from it, and returns its new path."""
    return path.rename(path.with_name(f"{prefix}{path.name}-{uuid.uuid4().hex[:6]}"))
