"""A checkpoint's folder, and the folders of a run. docs/recovery.md has the format. Opening one imports no torch."""

import json
import re
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatrain.config import Config
from megatrain.config.loading import known_keys, validate
from megatrain.config.text import parse_yaml
from megatrain.errors import UserError
from megatrain.removal import remove_if_empty, remove_recorded

if TYPE_CHECKING:
    from megatrain.checkpoint.tensors import TensorReader

FORMAT_VERSION = 1
INDEX, CHECKSUMS, CONFIG, MILESTONE = "index.json", "checksums.json", "config.yaml", "KEEP"
CHECKPOINTS, JOURNAL, METRICS = "checkpoints", "journal.jsonl", "metrics.jsonl"
DAMAGED, ROLLED_BACK = "damaged-", "rolled-back-"  # before the names of checkpoints that were set aside
USE_ANOTHER = "; use an earlier checkpoint"


class DamagedCheckpoint(UserError):
    def __init__(self, file: Path, problem: str = "does not match its checksum") -> None:
        super().__init__(f"the checkpoint {file.parent} is damaged: {file.name} {problem}{USE_ANOTHER}")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    config: Config
    state: dict[str, Any]
    """The trainer's progress, beyond the tensors."""
    index: dict[str, Any] = field(repr=False)
    files: frozenset[str] = field(repr=False)
    """The names of the files that were saved as this checkpoint."""

    @cached_property
    def tensors(self) -> "TensorReader":
        """Weights under their names in the model. All other names start with `optimizer.`."""
        from megatrain.checkpoint.tensors import TensorReader

        return TensorReader(self.path, self.index)


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / CHECKPOINTS / f"step-{step:08d}"


def run_folder_of(checkpoint: Path) -> Path | None:
    """The run folder that holds a checkpoint, unless the checkpoint has been taken out of it."""
    for path in (checkpoint.absolute(), checkpoint.resolve()):
        if path.parent.name == CHECKPOINTS:
            return path.parent.parent
    return None


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def list_checkpoints(run_dir: Path) -> list[Path]:
    """Oldest first. A folder gets such a name only once it is whole."""
    found = (run_dir / CHECKPOINTS).glob("step-*")
    return sorted((path for path in found if re.fullmatch(r"step-\d+", path.name)), key=step_of)


def list_rolled_back(run_dir: Path) -> list[Path]:
    return sorted((run_dir / CHECKPOINTS).glob(f"{ROLLED_BACK}step-*"))


def find_checkpoint(path: Path) -> Path | None:
    """The path itself if it is a checkpoint, a run folder's newest, or None."""
    return path if is_checkpoint(path) else next(reversed(list_checkpoints(path)), None)


def is_checkpoint(path: Path) -> bool:
    return (path / rank_file(0)).is_file() or ((path / INDEX).is_file() and (path / CHECKSUMS).is_file())


def is_run_folder(path: Path) -> bool:
    return (path / JOURNAL).is_file() or bool(list_checkpoints(path))


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def read_bytes(file: Path, start: int = 0, size: int = -1, checksum: int | None = None) -> bytes:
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
    """Verifies the small files. Tensors are verified as they are read."""
    index = _read_json(path / INDEX)
    if isinstance(version := index.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; upgrade megatrain to open it")
    checksums = _read_json(path / CHECKSUMS)
    if not {INDEX, CONFIG} <= checksums.keys():
        raise DamagedCheckpoint(path / CHECKSUMS, "is incomplete")
    for name, checksum in checksums.items():
        read_bytes(path / Path(name).name, checksum=checksum)
    files = frozenset({CHECKSUMS, *checksums, *map(rank_file, range(len(index["headers"])))})
    return Checkpoint(path, index["step"], read_saved_config(path / CONFIG), index["state"], index, files)


def read_saved_config(file: Path) -> Config:
    """Any release may have written it. Keys that this one has dropped are left out, unless they shape the model."""
    tree, known = parse_yaml(read_bytes(file), str(file)), set(known_keys(Config))
    if not isinstance(tree, dict):
        raise UserError(f"{file} is not the config of a run; choose another run.dir")
    kept = {
        name: {key: value for key, value in section.items() if name == "model" or f"{name}.{key}" in known}
        for name, section in tree.items()
        if name in known and isinstance(section, dict)
    }
    return validate(Config, kept)


def new_partial(run_dir: Path) -> Path:
    """A name for a checkpoint that is being written or deleted. Such a name marks all files in it as unfinished."""
    return run_dir / CHECKPOINTS / f"partial-{uuid.uuid4().hex}"


def remove(checkpoint: Path, files: Iterable[str]) -> None:
    """Renames first, so that a folder with a checkpoint's name is never half gone."""
    _empty(checkpoint.rename(new_partial(checkpoint.parent.parent)), files)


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
    """Takes a checkpoint out of the run's line, so that nothing resumes from it."""
    return path.rename(path.with_name(f"{prefix}{path.name}-{uuid.uuid4().hex[:6]}"))
