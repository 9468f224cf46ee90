import shutil

import pytest


@pytest.fixture(scope="session")
def calm(tmp_path_factory):
    """An undisturbed run of 12 steps, with checkpoints at 4, 8 and 12. Read it only."""
    from tests.recovery.runs import events, rows, train

    folder = tmp_path_factory.mktemp("calm")
    train(folder, "checkpoint.every=4 checkpoint.keep=3")
    assert all(None not in (row["loss"], row["grad_norm"]) for row in rows(folder)) and not events(folder, "skipped")
    return folder


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def finished(calm, run):
    return shutil.copytree(calm, run)


@pytest.fixture
def killed(finished):
    """As if killed while it saved its last step."""
    (finished / "checkpoints" / "step-00000012").rename(finished / "checkpoints" / "partial-0")
    return finished
