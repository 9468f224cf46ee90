"""The only module that deletes files. It deletes nothing that megatrain has not recorded as its own.

There are two kinds of record. A work folder holds unfinished output, and carries a marker from the moment that
megatrain makes it. Finished output is listed by name in a file that was written with it, such as a checkpoint's
checksums, a data manifest or an export's index. Nothing here takes a pattern, and no link is followed.
"""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatrain.errors import UserError

WORK_MARKER = ".megatrain-work"


def is_work_folder(folder: Path) -> bool:
    """Whether `make_work_folder` has marked this folder as megatrain's own."""
    return not folder.is_symlink() and (folder / WORK_MARKER).is_file()


def make_work_folder(folder: Path) -> Path:
    """Creates a folder for unfinished output, or takes up the one that an earlier attempt left.

    Several processes may call this at once. A folder that already holds someone else's files is refused.
    """
    if folder.is_symlink() or folder.is_file():
        raise UserError(f"megatrain needs {folder} for its unfinished work, and something else has that name; move it")
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not is_work_folder(folder):
        raise UserError(f"megatrain needs {folder} for its unfinished work, and it holds other files; move them")
    (folder / WORK_MARKER).touch()
    return folder


def remove_work(path: Path) -> None:
    """Deletes a work folder, or a file or folder inside one. It does nothing if the path does not exist."""
    if not os.path.lexists(path):
        return
    if is_work_folder(path):
        # The marker goes last, so that whatever a crash leaves is still known to be ours.
        for entry in list(path.iterdir()):
            if entry.name != WORK_MARKER:
                _remove_tree(entry)
        (path / WORK_MARKER).unlink(missing_ok=True)
        remove_if_empty(path)
    elif _is_inside_work_folder(path):
        _remove_tree(path)
    else:
        raise UserError(f"{path} is in the way, and megatrain has no record of having made it; move it elsewhere")


def remove_recorded(folder: Path, names: Iterable[str]) -> None:
    """Deletes the files of `folder` that one of megatrain's records names, in the given order.

    The caller must know that they are superseded. Files that are gone already are passed over. If the record names
    anything but a file directly inside the folder, it is damaged, and nothing is deleted.
    """
    names = list(names)
    for name in names:
        if name != Path(name).name or (folder / name).is_dir():
            raise UserError(f"a record in {folder} names {name!r}, which is not a file there; nothing is deleted")
    for name in names:
        (folder / name).unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    """Deletes a folder if there is nothing in it, and otherwise does nothing."""
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """Yields an unused file name next to `path`, and deletes that file at the end unless it has been renamed."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _is_inside_work_folder(path: Path) -> bool:
    """Links on the way to `path` are resolved, as they may lead out of the folder. `path` itself may be a link."""
    real_path = path.parent.resolve() / path.name
    return path.name != ".." and any(is_work_folder(parent) for parent in real_path.parents)


def _remove_tree(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        # A network file system keeps a file that is still open, such as a lock, until it is closed.
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
