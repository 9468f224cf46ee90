"""Starts launch scripts as a user would, and watches what they do."""

import atexit
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.chaos import reserve_port
from tests.small import SHAPE

ROOT = Path(__file__).parents[2]
LAUNCH = ROOT / "launch"
SMALL = [key for key in SHAPE.split() if not key.startswith(("model.vocab_size", "train.steps"))]
SMALL += ["train.log_every=1", "train.validate_every=0", "train.micro_batch_size=2"]

# Stands in for `megatrain` where only the scripts are under test. Rank 0 follows one word of $PLAN on each start:
# a number is an exit code, `save` commits a checkpoint and crashes, and `wait` waits for a signal, as rank 1 does.
ACTOR = """#!/bin/bash
rank=${RANK:-$SLURM_PROCID}
printf '%s\\0' "$@" >"arguments-$rank"
save() { trap "" TERM USR1; for ((i = 0; i < ${SAVING:-0}; i++)); do sleep 0.1; done; touch "saved-$rank"; exit 75; }
trap save TERM USR1
echo >>"starts-$rank"
read -ra plan <<<"$PLAN"
start=$(wc -l <"starts-$rank")
act=${plan[start - 1]}
[[ $rank == 0 || $act =~ ^(0|2|130)$ ]] || act=wait
case $act in
wait) while :; do sleep 0.1; done ;;
save) echo "$start" >"$MEGATRAIN_PROGRESS_FILE" && act=1 ;;
esac
until [[ $(cat starts-* | wc -l) -ge $((start * ${WORLD_SIZE:-$SLURM_NTASKS})) ]]; do sleep 0.1; done
exit "$act"
"""


def environment(folder, actor=False, **variables):
    path = [str(Path(sys.executable).parent), os.environ["PATH"]]
    if actor:
        write_program(folder / "bin" / "megatrain", ACTOR)
        path.insert(0, str(folder / "bin"))
    fixed = {"PATH": ":".join(path), "CUDA_VISIBLE_DEVICES": "", "RESTART_DELAY": "0"}
    return os.environ | fixed | {"NPROC_PER_NODE": "2"} | {name: str(value) for name, value in variables.items()}


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def _heed_signals():
    """A run in the background or under nohup ignores these, and a shell cannot trap what it inherits ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def started(command, folder, env, log="log"):
    """The process, in a group of its own as under a terminal. Whatever it started is gone afterwards."""
    with (folder / log).open("a") as file:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=file, stderr=file, start_new_session=True, preexec_fn=_heed_signals
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for child in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        print((folder / log).read_text())


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


def free_port():
    """A port on which nothing listens, and which stays reserved until the tests end."""
    reservation = reserve_port()
    atexit.register(reservation.close)
    return reservation.getsockname()[1]


def starts(folder, rank=0):
    path = folder / f"starts-{rank}"
    return len(path.read_text()) if path.exists() else 0


def losses(run):
    """By step, of the rows that are whole."""
    path = run / "metrics.jsonl"
    rows = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    found = {row["step"]: row["loss"] for row in rows if "loss" in row}
    assert None not in found.values(), "a loss is not finite"
    return found
