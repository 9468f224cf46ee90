"""Saves in the background. A checkpoint takes its name only when every rank's file is safely on disk."""

import json
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatrain.checkpoint import folder
from megatrain.checkpoint.retention import Retention
from megatrain.checkpoint.staging import host_buffers
from megatrain.checkpoint.tensors import outline, tabulate, write_pieces
from megatrain.files import sync
from megatrain.host_group import HostGroup
from megatrain.model.pieces import Piece
from megatrain.removal import remove_recorded


@dataclass(frozen=True)
class Save:
    step: int
    state: dict[str, Any]
    keep: int
    """How many of the newest checkpoints stay once this one is whole. `retention` has the other rules."""
    spare: Collection[int] = ()
    """The steps that a rollback may return to."""
    milestone: bool = False
    val_loss: float | None = None


class Writer:
    """All ranks make one together, and save the same pieces each time."""

    def __init__(
        self,
        run_dir: Path,
        describe: Callable[[Path], None],
        committed: Callable[[int], None],
        run_ids: Sequence[str] = ("",),
    ) -> None:
        """On rank 0, `describe` adds the config and tokenizer to a folder. Each rank is told of a step's commit."""
        self.run_dir, self.describe, self.committed = run_dir, describe, committed
        self.retention = Retention(run_dir, run_ids)
        self.ranks = HostGroup()
        self.rank = self.ranks.rank
        # Stray ranks of an earlier job may still be writing, so each job has a folder of its own.
        self.partial = run_dir / folder.CHECKPOINTS / self.ranks.share(folder.new_partial(run_dir).name)
        self.staged: list[Piece] = []
        self.tables: dict[str, Any] | None = None
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None
        self.idle_since = time.monotonic()

    def save(self, pieces: Iterable[Piece], save: Save) -> None:
        """Returns once the pieces are copied, or on a GPU once the copies are queued."""
        self.wait()
        pieces = list(pieces)
        self.staged = self.staged or host_buffers(pieces)
        for staged, piece in zip(self.staged, pieces, strict=True):
            staged.data.copy_(piece.data, non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if pieces and pieces[0].data.is_cuda else None
        self.pending = self.thread.submit(self._write, save, copied)

    def wait(self) -> None:
        if pending := self.pending:
            self.pending = None
            pending.result()

    def idle_seconds(self) -> float:
        """Since the last save ended, or 0 during one. If that save failed, this raises its error."""
        if self.pending and not self.pending.done():
            return 0.0
        self.wait()
        return time.monotonic() - self.idle_since

    def _write(self, save: Save, copied: Any) -> None:
        if copied:
            copied.synchronize()
        if self.tables is None:
            self.tables = tabulate(self.ranks.collect([outline(piece) for piece in self.staged]))
        file = self.partial / folder.rank_file(self.rank)
        try:
            self.partial.mkdir(parents=True, exist_ok=True)
            headers = self.ranks.collect(write_pieces(file, self.staged))
            if self.rank == 0:
                self._commit(save, self.tables | {"headers": headers})
        except OSError as error:
            with suppress(OSError):  # only its own, or the others would fail too and might be heard first
                remove_recorded(self.partial, [file.name])
            raise OSError(
                error.errno,
                f"cannot save step {save.step} in {self.partial.parent}: {error.strerror or error}. Earlier "
                "checkpoints are untouched; once the disk has room and works, run the same command to resume",
            ) from None
        self.ranks.share(None)  # no rank goes on before rank 0 has committed
        self.committed(save.step)
        if self.rank == 0:
            self.retention.prune(save.keep, save.spare)
        self.idle_since = time.monotonic()

    def _commit(self, save: Save, tables: dict[str, Any]) -> None:
        self.describe(self.partial)
        about = {"run_id": self.retention.run_id, "val_loss": save.val_loss}
        write_index(self.partial, save.step, save.state, about | tables)
        if save.milestone:
            (self.partial / folder.MILESTONE).touch()
        sync(self.partial)
        self.partial.rename(folder.checkpoint_path(self.run_dir, save.step))
        sync(self.partial.parent, self.run_dir)


def write_index(path: Path, step: int, state: dict[str, Any], tables: dict[str, Any]) -> None:
    """Completes a folder that has all its other files."""
    index = {"format_version": folder.FORMAT_VERSION, "step": step, "state": state} | tables
    (path / folder.INDEX).write_text(json.dumps(index, separators=(",", ":")))
    small = sorted(file for file in path.iterdir() if file.suffix != ".safetensors" and file.name[0] != ".")
    (path / folder.CHECKSUMS).write_text(json.dumps({file.name: zlib.crc32(file.read_bytes()) for file in small}))
    sync(*small, path / folder.CHECKSUMS)
