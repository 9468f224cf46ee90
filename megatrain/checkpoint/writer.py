"""Saves checkpoints in the background, so that training stalls only for a copy to host memory.

A thread on each rank writes that rank's file into a shared `partial-*` folder. Once every file is safely on disk,
rank 0 commits the checkpoint: it adds the index, and renames the folder. Only then are older checkpoints deleted. The
threads talk over a host group of their own, so they never get between training's collectives.
"""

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
class SaveRequest:
    """All that goes with a checkpoint's tensors."""

    step: int
    state: dict[str, Any]
    """The training state that is not in tensors, as JSON values."""
    keep: int
    """How many of the newest checkpoints stay once this one is whole. `retention` has the other rules."""
    anchors: Collection[int] = ()
    """The steps that a rollback may return to."""
    milestone: bool = False
    val_loss: float | None = None


class CheckpointWriter:
    """Saves one checkpoint at a time. All ranks create one together, and each saves the same pieces every time.

    In the writing thread, rank 0 calls `describe(folder)` to add the config and the tokenizer, and every rank calls
    `committed(step)` once the checkpoint is whole. `run_ids` are those of the run's `Identity`.
    """

    def __init__(
        self,
        run_dir: Path,
        describe: Callable[[Path], None],
        committed: Callable[[int], None],
        run_ids: Sequence[str] = ("",),
    ) -> None:
        self.run_dir = run_dir
        self.describe = describe
        self.committed = committed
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

    def save(self, pieces: Iterable[Piece], request: SaveRequest) -> None:
        """Starts a save, after the last has ended. Returns once the pieces are copied, or on a GPU are queued to be."""
        self.wait()
        pieces = list(pieces)
        self.staged = self.staged or host_buffers(pieces)
        for staged, piece in zip(self.staged, pieces, strict=True):
            staged.data.copy_(piece.data, non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if pieces and pieces[0].data.is_cuda else None
        self.pending = self.thread.submit(self._write, request, copied)

    def wait(self) -> None:
        """Waits until the last save is committed. If it failed, this raises its error."""
        if pending := self.pending:
            self.pending = None
            pending.result()

    def close(self) -> None:
        """Waits for the writing thread to end, without raising its error."""
        self.thread.shutdown()

    def idle_seconds(self) -> float:
        """Returns the time since the last save ended, or 0 during one. If that save failed, this raises its error."""
        if self.pending and not self.pending.done():
            return 0.0
        self.wait()
        return time.monotonic() - self.idle_since

    def _write(self, request: SaveRequest, copied: Any) -> None:
        """Runs in the writing thread. `copied` is the CUDA event that follows the copies to the host, or None."""
        if copied:
            copied.synchronize()
        if self.tables is None:
            self.tables = tabulate(self.ranks.collect([outline(piece) for piece in self.staged]))
        file = self.partial / folder.rank_file(self.rank)
        try:
            self.partial.mkdir(parents=True, exist_ok=True)
            headers = self.ranks.collect(write_pieces(file, self.staged))
            if self.rank == 0:
                self._commit(request, self.tables | {"headers": headers})
        except OSError as error:
            with suppress(OSError):  # only its own, or the others would fail too and might be heard first
                remove_recorded(self.partial, [file.name])
            raise OSError(
                error.errno,
                f"cannot save step {request.step} in {self.partial.parent}: {error.strerror or error}. Earlier "
                "checkpoints are untouched; once the disk has room and works, run the same command to resume",
            ) from None
        self.ranks.share(None)  # no rank goes on before rank 0 has committed
        self.committed(request.step)
        if self.rank == 0:
            self.retention.prune(request.keep, request.anchors)
        self.idle_since = time.monotonic()

    def _commit(self, request: SaveRequest, tables: dict[str, Any]) -> None:
        """Completes the partial folder and gives it its name, with every step synced to disk before the next."""
        self.describe(self.partial)
        about = {"run_id": self.retention.run_id, "val_loss": request.val_loss}
        write_index(self.partial, request.step, request.state, about | tables)
        if request.milestone:
            (self.partial / folder.MILESTONE).touch()
        sync(self.partial)
        self.partial.rename(folder.checkpoint_path(self.run_dir, request.step))
        sync(self.partial.parent, self.run_dir)


def write_index(path: Path, step: int, state: dict[str, Any], tables: dict[str, Any]) -> None:
    """Completes a folder that has all its other files: writes the index, and the checksums of the small files."""
    index = {"format_version": folder.FORMAT_VERSION, "step": step, "state": state} | tables
    (path / folder.INDEX).write_text(json.dumps(index, separators=(",", ":")))
    small = sorted(file for file in path.iterdir() if file.suffix != ".safetensors" and not file.name.startswith("."))
    (path / folder.CHECKSUMS).write_text(json.dumps({file.name: zlib.crc32(file.read_bytes()) for file in small}))
    sync(*small, path / folder.CHECKSUMS)
