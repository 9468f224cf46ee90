import os
import sys
import threading

import pytest
import torch

from megatrain.checkpoint.folder import list_checkpoints, step_of
from megatrain.checkpoint.writer import CheckpointWriter, SaveRequest
from megatrain.model.pieces import Piece
from tests.checkpoint.saving import describe, read_all

FILE_OPERATIONS = {"open", "write", "writelines", "flush", "close", "fsync", "mkdir", "rename", "unlink", "rmdir"}


def save(writer, step, device="cpu", keep=1, **options):
    value = torch.full((3, 2), float(step), device=device)
    writer.save([Piece("w", (3, 2), 0, 0, value)], SaveRequest(step, {}, keep, **options))
    return value


def steps(run_dir):
    """Of the checkpoints, which must all be whole."""
    found = list_checkpoints(run_dir)
    assert all((read_all(path)["w"] == step_of(path)).all() for path in found)
    return [step_of(path) for path in found]


def test_a_kill_at_any_file_operation_leaves_a_whole_checkpoint(tmp_path):
    """What lies in the folder before and after each operation is what a kill there would leave."""
    writer, seen = CheckpointWriter(tmp_path, describe, lambda _: None), []
    save(writer, 1)

    def look(_, event, function):
        if event.startswith("c_") and function.__name__ in FILE_OPERATIONS:
            seen.append(steps(tmp_path))

    writer.thread.submit(sys.setprofile, look)
    save(writer, 2)
    writer.wait()
    assert len(seen) > 50 and all(seen)
    assert list(dict.fromkeys(map(tuple, seen))) == [(1,), (1, 2), (2,)]
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1


def test_all_is_synced_before_the_rename_and_that_before_the_pruning(tmp_path, monkeypatch):
    writer, synced = CheckpointWriter(tmp_path, describe, lambda _: None), {}
    save(writer, 1)
    writer.wait()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.update({os.fstat(descriptor).st_ino: steps(tmp_path)}))
    save(writer, 2)
    writer.wait()
    [folder] = list_checkpoints(tmp_path)
    assert all(synced[path.stat().st_ino] == [1] for path in (folder, *folder.iterdir()))
    assert synced[folder.parent.stat().st_ino] == [1, 2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_goes_on_during_a_save_and_the_buffers_are_reused(tmp_path, device):
    writer, release = CheckpointWriter(tmp_path, describe, lambda _: None), threading.Event()
    writer.thread.submit(release.wait)
    save(writer, 1, device).fill_(-1)
    buffer = writer.staged[0].data
    assert steps(tmp_path) == [] and writer.idle_seconds() == 0 and (device == "cpu" or buffer.is_pinned())
    release.set()
    save(writer, 2, device, keep=2).fill_(-1)
    writer.wait()
    assert steps(tmp_path) == [1, 2] and writer.staged[0].data is buffer


def test_milestones_and_anchors_outlive_the_newest(tmp_path):
    committed = []
    writer = CheckpointWriter(tmp_path, describe, committed.append)
    for step in range(1, 8):
        save(writer, step, keep=2, milestone=step == 2, anchors=[4])
    writer.wait()
    assert steps(tmp_path) == [2, 4, 6, 7] and committed == list(range(1, 8))
