"""Joining the job that a launcher started: torchrun, deepspeed, srun, or none."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megatrain.errors import UserError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Launch:
    """What the environment says. It is known before torch is imported, so that a bad layout is refused at once."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0


def read_launch() -> Launch:
    env = os.environ
    if "WORLD_SIZE" in env and "RANK" in env:
        return Launch(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
    # Set by srun, and not in a batch script's own shell. What is typed into the shell of `srun --pty` runs only once.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PTY_PORT" not in env:
        return Launch(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]))
    return Launch()


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _slurm_rendezvous() -> None:
    def scontrol(*arguments: str) -> list[str]:
        return subprocess.check_output(["scontrol", "show", *arguments], text=True).split()

    if "MASTER_ADDR" not in os.environ:
        if not shutil.which("scontrol"):
            raise UserError("scontrol is not here to look up the job's first node; set MASTER_ADDR to its address")
        # A node's name need not resolve, but its NodeAddr does.
        fields = scontrol("node", scontrol("hostnames", os.environ["SLURM_STEP_NODELIST"])[0])
        os.environ["MASTER_ADDR"] = next(field.removeprefix("NodeAddr=") for field in fields if "NodeAddr=" in field)
    step = 100 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
    os.environ.setdefault("MASTER_PORT", str(20000 + step % 10000))


@dataclass(frozen=True)
class World:
    """All ranks of the job. With one rank there is no process group, and the collectives do nothing."""

    rank: int
    size: int
    device: "torch.device"

    def sum(self, tensor: "torch.Tensor") -> "torch.Tensor":
        """In place."""
        import torch.distributed as dist

        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank. It is also a barrier."""
        import torch.distributed as dist

        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


@contextmanager
def join() -> Iterator[World]:
    """Uses the process group that exists, or starts the launcher's and ends it afterwards."""
    import torch
    import torch.distributed as dist

    launch, device = read_launch(), torch.device("cpu")
    if torch.cuda.is_available():
        visible = torch.cuda.device_count()
        if launch.local_rank >= visible and not (visible == 1 and "RANK" not in os.environ):  # srun may bind one each
            raise UserError(f"this node has {visible} GPUs, but more ranks than that; start at most {visible} on it")
        device = torch.device("cuda", launch.local_rank % visible)
        torch.cuda.set_device(device)
    starts = launch.size > 1 and not dist.is_initialized()
    if starts:
        if "RANK" not in os.environ:
            _slurm_rendezvous()
        backend = "cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, rank=launch.rank, world_size=launch.size)
    yield World(dist.get_rank(), dist.get_world_size(), device) if dist.is_initialized() else World(0, 1, device)
    if starts:  # not after an error, when it would wait for the other ranks
        dist.destroy_process_group()
