"""Reads a process's rank, and the address at which the ranks meet, from the launcher's environment variables.

The launcher may be torchrun, deepspeed, mpirun or srun. With none, the process is a job of one rank. This file imports
no torch, so that a bad layout is refused at once.
"""

import os
import re
import shutil
import subprocess
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from megatrain.errors import UserError

TORCHRUN_PORT = 29500


class RankVariables(NamedTuple):
    """The names of the variables in which an MPI launcher describes a rank."""

    rank: str
    size: str
    local_rank: str
    local_size: str


MPI_LAUNCHERS = {
    "Open MPI": RankVariables(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    "MVAPICH": RankVariables(*(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    "MPICH or Intel MPI": RankVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "Cray PALS": RankVariables("PMI_RANK", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
}


@dataclass(frozen=True)
class Launch:
    """This process's place in the job."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    """Its rank among the ranks of its node, which chooses its GPU."""
    launcher: str | None = None
    """`torchrun` (or any other that sets RANK and WORLD_SIZE), `srun`, or a key of MPI_LAUNCHERS."""


def read_launch() -> Launch:
    """Returns this process's place in the job.

    Launchers nest, and the innermost counts: mpirun can start torchrun, and srun can start either.
    """
    env = os.environ
    if "WORLD_SIZE" in env and "RANK" in env:
        return _launch_from("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK")
    # Set by srun, and not in a batch script's own shell.
    under_srun = "SLURM_STEP_NUM_TASKS" in env
    for launcher, names in MPI_LAUNCHERS.items():
        imitated = under_srun and launcher == "Cray PALS"  # on a Cray, srun sets those variables too
        if {names.rank, names.size, names.local_rank} <= env.keys() and not imitated:
            return _launch_from(launcher, names.rank, names.size, names.local_rank)
    if under_srun and "SLURM_PTY_PORT" not in env:  # what is typed into the shell of `srun --pty` runs only once
        return _launch_from("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    return Launch()


def _launch_from(launcher: str, rank: str, size: str, local_rank: str) -> Launch:
    """Reads the environment variables that have these names."""
    launch = Launch(_number_in(rank), _number_in(size), _number_in(local_rank), launcher)
    if launch.rank >= launch.size:
        raise UserError(f"the environment has {rank}={launch.rank}, which must be below {size}={launch.size}")
    return launch


def _number_in(variable: str) -> int:
    """Returns the whole number in an environment variable, or 0 if it is not set."""
    text = os.environ.get(variable, "0").strip()
    if not (text.isdecimal() and len(text) < 10):
        raise UserError(f"the environment has {variable}={text!r}, which must be a whole number")
    return int(text)


def common_node_size(local_ranks: Sequence[int]) -> int:
    """Returns the ranks in a node, given every rank's `local_rank`, which is all that every launcher tells of nodes.

    Returns 1 unless all nodes have equally many ranks, and each has consecutive ones.
    """
    size = max(local_ranks) + 1
    return size if list(local_ranks) == list(range(size)) * (len(local_ranks) // size) else 1


def find_master(launch: Launch) -> tuple[str, int]:
    """Returns the address and port at which the ranks meet: MASTER_ADDR and MASTER_PORT, or else rank 0's node."""
    port = _number_in("MASTER_PORT") if os.environ.get("MASTER_PORT") else _default_port(launch)
    if not 0 < port < 2**16:
        raise UserError(f"the environment has MASTER_PORT={port}, which must be from 1 to 65535")
    return os.environ.get("MASTER_ADDR") or _default_address(launch), port


def _default_address(launch: Launch) -> str:
    """Returns the address of rank 0's node, where SLURM knows it or all ranks are on one node."""
    if launch.launcher == "srun":
        return _slurm_address(launch)
    names = MPI_LAUNCHERS.get(launch.launcher or "")
    ranks_on_this_node = _number_in(names.local_size if names else "LOCAL_WORLD_SIZE")
    if ranks_on_this_node == launch.size:
        return "127.0.0.1"
    raise UserError(
        f"this is one of {launch.size} ranks, and the launcher does not say where the others are; set MASTER_ADDR on "
        "every rank to the address of rank 0's node (Open MPI: -x MASTER_ADDR=HOST; MPICH: -genv MASTER_ADDR HOST)"
    )


def _default_port(launch: Launch) -> int:
    """Returns a port that all ranks derive alike. Jobs that share a node differ, if the launcher names its jobs."""
    if launch.launcher == "srun":
        job = 100 * _number_in("SLURM_JOB_ID") + _number_in("SLURM_STEP_ID")
    elif name := os.environ.get("PMIX_NAMESPACE") or os.environ.get("PALS_APID"):
        job = zlib.crc32(os.fsencode(name))
    else:
        return TORCHRUN_PORT
    return 20000 + job % 10000


def _slurm_address(launch: Launch) -> str:
    """Returns the address of the node that runs task 0. launch/slurm.sbatch looks it up in the same way."""
    if not shutil.which("scontrol"):
        raise UserError("scontrol is not here to look up the node of rank 0; set MASTER_ADDR to its address")
    node = _scontrol_show("hostnames", _slurm_nodes_in_task_order())[0]
    own = os.environ.get("SLURMD_NODENAME", node)
    if launch.rank == 0 and own != node:
        raise UserError(
            f"rank 0 runs on {own}, but the other ranks will look for it on {node}; set MASTER_ADDR to the address of "
            f"{own}, or give the order of the nodes in SLURM_HOSTFILE"
        )
    # A node's name need not resolve, but its NodeAddr does.
    return next(field.removeprefix("NodeAddr=") for field in _scontrol_show("node", node) if "NodeAddr=" in field)


def _slurm_nodes_in_task_order() -> str:
    """Returns a SLURM host list that begins with the node of task 0. The step's own list is always sorted."""
    hostfile = os.environ.get("SLURM_HOSTFILE")
    if not (hostfile and os.environ.get("SLURM_DISTRIBUTION", "").startswith("arbitrary")):
        return os.environ["SLURM_STEP_NODELIST"]
    try:
        text = Path(hostfile).read_text()
    except OSError as error:
        raise UserError(
            f"cannot read SLURM_HOSTFILE on this node ({error}); set MASTER_ADDR to rank 0's node"
        ) from None
    return re.sub(r"#.*|\*\d+", "", text).split()[0]  # without comments and repeat counts


def _scontrol_show(*arguments: str) -> list[str]:
    return subprocess.check_output(["scontrol", "show", *arguments], text=True).split()
