"""What a rank makes of each launcher's variables, and of the machine that it starts on."""

import os
import subprocess
import sys

import pytest

from megatrain.errors import UserError
from megatrain.parallel import kernel_cache
from megatrain.parallel.launchers import Launch, find_master, read_launch
from tests.launch.jobs import LAUNCH, write_program

OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4"
SRUN = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 SLURM_JOB_ID=7 SLURM_STEP_ID=0"
SCONTROL = """#!/bin/bash
case "$2 $3" in
"hostnames n[08-09]") echo n08 n09 | tr " " "\\n" ;;
hostnames*) tr , "\\n" <<<"$3" ;;
node*) echo "NodeName=$3 NodeAddr=127.0.0.${3#n0} Port=1" ;;
esac
"""


@pytest.fixture
def variables(monkeypatch):
    """Sets an environment that has nothing else but PATH."""

    def set_to(text):
        monkeypatch.setattr(os, "environ", {"PATH": path} | dict(item.split("=") for item in text.split()))

    path = os.environ["PATH"]
    return set_to


@pytest.mark.parametrize(
    ("text", "launch"),
    [
        ("", Launch()),
        (OPEN_MPI, Launch(5, 8, 1, "Open MPI")),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1", Launch(5, 8, 1, "MPICH or Intel MPI")),
        ("PMI_RANK=5 PMI_SIZE=8 PALS_LOCAL_RANKID=1", Launch(5, 8, 1, "Cray PALS")),
        (OPEN_MPI.replace("OMPI", "MV2"), Launch(5, 8, 1, "MVAPICH")),
        (f"{SRUN} {OPEN_MPI}", Launch(5, 8, 1, "Open MPI")),  # mpirun starts its daemons with srun
        (f"{OPEN_MPI} RANK=43 WORLD_SIZE=64 LOCAL_RANK=3", Launch(43, 64, 3, "torchrun")),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=2", Launch(1, 2, 0, "srun")),  # --mpi=pmi2
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=2 PALS_LOCAL_RANKID=0", Launch(1, 2, 0, "srun")),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=2 SLURM_PTY_PORT=1", Launch()),
    ],
)
def test_the_innermost_launcher_numbers_the_ranks(variables, text, launch):
    variables(text)
    assert read_launch() == launch


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("RANK=one WORLD_SIZE=2", "RANK='one', which must be a whole number"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2, which must be below WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=70000", "MASTER_PORT=70000"),
        ("RANK=0 WORLD_SIZE=2", "set MASTER_ADDR"),
        (OPEN_MPI, "-x MASTER_ADDR=HOST"),
    ],
)
def test_an_environment_that_cannot_work_is_refused(variables, text, message):
    variables(text)
    with pytest.raises(UserError, match=message):
        find_master(read_launch())


def test_mpi_jobs_on_one_node_meet_on_loopback_at_ports_of_their_own(variables):
    masters = []
    for job in ("prterun-1", "prterun-2"):
        variables(f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=8 PMIX_NAMESPACE={job}")
        masters.append(find_master(read_launch()))
    assert masters[0][0] == masters[1][0] == "127.0.0.1" and masters[0][1] != masters[1][1]


@pytest.mark.parametrize(("hosts", "master"), [(None, "127.0.0.8"), ("# rank 0\n\n n09*8,n08*8 # all\n", "127.0.0.9")])
def test_under_slurm_the_master_is_the_node_of_rank_0(tmp_path, hosts, master):
    """With stand-ins for SLURM's commands. test_slurm.py has the real ones."""
    write_program(tmp_path / "scontrol", SCONTROL)
    write_program(tmp_path / "srun", '#!/bin/bash\necho "$MASTER_ADDR"; echo 0 >"$(dirname "${@: -1}")/first"')
    env = dict(item.split("=") for item in SRUN.split()) | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env |= {"SLURM_JOB_NODELIST": "n[08-09]", "SLURM_STEP_NODELIST": "n[08-09]", "LAUNCH_DIR": str(LAUNCH)}
    if hosts:
        (tmp_path / "hosts").write_text(hosts)
        env |= {"SLURM_HOSTFILE": str(tmp_path / "hosts"), "SLURM_DISTRIBUTION": "arbitrary"}
    ask = "from megatrain.parallel.launchers import *; print(find_master(read_launch())[0])"
    for command in (["bash", LAUNCH / "slurm.sbatch"], [sys.executable, "-c", ask]):
        assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip() == master


def test_triton_caches_in_a_private_local_folder_unless_the_user_chose_one(tmp_path, monkeypatch, variables):
    name = f"megatrain-triton-{os.getuid()}"
    planted, writable_by_all, good = (tmp_path / folder for folder in ("link", "open", "good"))
    for folder in (planted, writable_by_all / name, good):
        folder.mkdir(parents=True)
    (planted / name).symlink_to(good)
    (writable_by_all / name).chmod(0o777)
    monkeypatch.setattr(kernel_cache, "LOCAL_FOLDERS", (planted, writable_by_all, good))
    for given, cache in [
        (f"TMPDIR={tmp_path / 'missing'}", str(good / name)),
        (f"TMPDIR={tmp_path}", str(tmp_path / name)),
        ("TRITON_CACHE_DIR=mine", "mine"),
        ("TRITON_HOME=mine", None),
    ]:
        variables(given)
        kernel_cache.use_local_kernel_cache()
        assert os.environ.get("TRITON_CACHE_DIR") == cache
