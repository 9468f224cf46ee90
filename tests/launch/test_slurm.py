"""Two nodes of a real SLURM, in a network namespace that has only loopback.

As root on Debian: apt-get install slurm-wlm munge iproute2, then pytest -m manual tests/launch/test_slurm.py
"""

import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.launch.jobs import LAUNCH, SMALL, environment, losses, started, starts, wait_for, write_program

pytestmark = pytest.mark.manual
ONE_RANK_A_NODE = ["--nodes=2", "--ntasks-per-node=1", "--gres=none"]


class Slurm:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder

    def __call__(self, *command, check=True, **variables):
        pid, conf = self.cluster
        env = environment(self.folder, SLURM_CONF=conf, **variables)
        command = ["nsenter", f"--net=/proc/{pid}/ns/net", *command]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, **variables):
        return self("sbatch", "--parsable", *ONE_RANK_A_NODE, LAUNCH / "slurm.sbatch", *arguments, **variables)

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self("scontrol", "show", "job", job))[1]

    def outcome(self, job):
        """Waits for the end. SLURM holds a requeued job for two minutes, which this cuts short."""

        def ended():
            state = self.field(job, "JobState")
            if state == "PENDING":
                time.sleep(2)  # a node refuses a job in the second in which it killed it
                self("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)
            return state not in ("PENDING", "RUNNING", "COMPLETING") and state

        state = wait_for(ended, 900)
        print(self.log(job))
        return state, int(self.field(job, "Restarts"))

    def log(self, job):
        return (self.folder / f"megatrain-{job}.log").read_text()


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory() as name:  # a short path, for the sockets in it
        folder = Path(name)
        command = ["unshare", "--net", "bash", Path(__file__).with_name("cluster.sh"), folder]
        with started(command, folder, environment(folder)) as process:
            wait_for(lambda: (folder / "ready").exists() or process.poll() is not None, 120)
            assert process.poll() is None, (folder / "log").read_text()
            yield process.pid, folder / "slurm.conf"


@pytest.fixture
def slurm(cluster, tmp_path):
    slurm = Slurm(cluster, tmp_path)
    yield slurm
    slurm("scancel", "--me")
    wait_for(lambda: not slurm("squeue", "--noheader"))


def test_a_requeued_batch_job_trains_as_plain_srun_does(slurm, tmp_path):
    keys = [*SMALL, "train.steps=60", "checkpoint.every=0", "parallel.ep=2"]
    job = slurm.submit(*keys, "run.dir=batch run")
    wait_for(lambda: losses(tmp_path / "batch run") or slurm.field(job, "JobState") == "FAILED")
    slurm("scancel", "--batch", "--signal=USR1", job)  # what SLURM sends before the time limit
    assert slurm.outcome(job) == ("COMPLETED", 1)
    assert "the job failed" not in slurm.log(job) and not list(tmp_path.glob(".megatrain-job-*"))

    slurm("srun", *ONE_RANK_A_NODE, "megatrain", "train", *keys, "run.dir=plain")
    assert losses(tmp_path / "batch run") == losses(tmp_path / "plain") and len(losses(tmp_path / "plain")) == 60


def test_the_master_is_the_node_of_rank_0_whatever_the_order(slurm, tmp_path):
    (tmp_path / "hosts").write_text("# rank 0 is on the second node\n\nn2*1\nn1\n")
    write_program(
        tmp_path / "bin" / "megatrain", '#!/bin/bash\necho "$SLURMD_NODENAME $MASTER_ADDR" >"rank-$SLURM_PROCID"'
    )
    job = slurm.submit(SLURM_HOSTFILE="hosts", PATH=f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    assert slurm.outcome(job) == ("COMPLETED", 0)
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)] == ["n2 127.0.0.2\n", "n1 127.0.0.2\n"]

    ask = ["python", "-c", "from megatrain.parallel.launchers import *; print(find_master(read_launch())[0])"]
    assert slurm("srun", "-n2", *ask, SLURM_HOSTFILE="hosts").split() == ["127.0.0.2"] * 2
    with pytest.raises(AssertionError, match="rank 0 runs on n2, but"):
        slurm("srun", "-n2", "--distribution=arbitrary", "--nodelist=n2,n1", *ask)


@pytest.mark.parametrize(
    ("plan", "state", "count"), [("2 0", "FAILED", 1), ("1 save 70 0", "COMPLETED", 4), ("1 1 0", "FAILED", 2)]
)
def test_crashes_are_retried_in_place_and_mistakes_never(slurm, tmp_path, plan, state, count):
    assert slurm.outcome(slurm.submit(actor=True, PLAN=plan, MAX_STARTS=2)) == (state, 0)
    assert starts(tmp_path) == count


def test_requeueing_without_progress_ends(slurm, tmp_path):
    """The time limit is within the notice period, so SLURM's own signal comes soon after the start."""
    job = slurm.submit(actor=True, PLAN="wait wait wait", MAX_STARTS=1, SBATCH_TIMELIMIT=4)
    assert slurm.outcome(job) == ("FAILED", 1)
    assert "giving up" in slurm.log(job) and len(list(tmp_path.glob("saved-*"))) == 2


def test_a_cancelled_job_may_save_and_stays_down(slurm, tmp_path):
    job = slurm.submit(actor=True, PLAN="wait 0", SAVING=30)
    wait_for(lambda: starts(tmp_path, 0) and starts(tmp_path, 1))
    slurm("scancel", job)
    assert slurm.outcome(job) == ("CANCELLED", 0)
    assert starts(tmp_path) == 1 and len(list(tmp_path.glob("saved-*"))) == 2


def test_each_rank_runs_inside_the_container_command(slurm, tmp_path):
    """Neither Apptainer nor Pyxis is installed here: this checks only the command that the script builds."""
    write_program(tmp_path / "bin" / "apptainer", '#!/bin/bash\necho "${@:1:7}" >>apptainer\nexec "${@:8}"')
    job = slurm.submit(actor=True, PLAN="0", APPTAINER_IMAGE="my.sif", MOUNTS="/data:/data")
    assert slurm.outcome(job) == ("COMPLETED", 0)
    command = f"exec --nv --bind {tmp_path}:{tmp_path},/data:/data --pwd {tmp_path} my.sif"
    assert (tmp_path / "apptainer").read_text().splitlines() == [command] * 2


def test_an_array_prepares_what_one_process_does(slurm, tmp_path):
    for part in range(3):
        rows = (json.dumps({"text": f"document {n} of part {part}, {n * n} squared"}) for n in range(200))
        (tmp_path / f"part {part}.jsonl").write_text("\n".join(rows))
    slurm("megatrain", "prepare", "part*.jsonl", "--out", "one", "--vocab-size", "300")
    options = ["--wait", "--array=0-1", "--cpus-per-task=1", "--mem=0"]
    slurm("sbatch", *options, LAUNCH / "prepare.sbatch", "part*.jsonl", "--out", "array", "--tokenizer", "one")
    one, array = (b"".join(map(Path.read_bytes, sorted(tmp_path.glob(f"{n}/*.bin")))) for n in ("one", "array"))
    assert one and array == one and (tmp_path / "array" / "manifest.json").exists()
