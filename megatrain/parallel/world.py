"""Joins the ranks that a launcher started into one job.

The default process group, and so every group made from it, has the device's back end alone: NCCL on GPUs, and Gloo on
CPUs. Python objects and other messages between hosts go through a `HostGroup`.

torch is imported only inside functions, so that a command can check its input before it pays for that import.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from megatrain.errors import UserError
from megatrain.parallel.kernel_cache import use_local_kernel_cache
from megatrain.parallel.launchers import Launch, find_master, read_launch
from megatrain.parallel.network import choose_gloo_interface, raise_open_file_limit
from megatrain.private_api import require_private_api

if TYPE_CHECKING:
    import torch

    from megatrain.host_group import HostGroup

DEFAULT_TIME_LIMIT = timedelta(minutes=30)
LONGEST_TIME_LIMIT = timedelta(days=24)  # sockets count their waits in milliseconds, in 32 bits

_joined_other_ranks = False


def host_memory() -> int:
    """Returns this node's physical memory in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True)
class World:
    """This rank's view of the whole job. All ranks call each method together, and with one rank nothing is sent.

    `sum` and `stack` are collectives on the device. `share`, `collect` and `gather` pickle Python objects, and send
    them between the hosts.
    """

    rank: int
    size: int
    device: "torch.device"
    hosts: "HostGroup | None" = None

    def sum(self, tensor: "torch.Tensor") -> "torch.Tensor":
        """All-reduces a tensor on `device` over all ranks, in place, and returns it."""
        import torch.distributed as dist

        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def stack(self, tensor: "torch.Tensor") -> "torch.Tensor":
        """Returns every rank's copy of a small tensor on `device`, stacked in rank order."""
        rows = tensor.new_zeros(self.size, *tensor.shape)
        rows[self.rank] = tensor
        return self.sum(rows)

    def share(self, value: Any) -> Any:
        """Returns rank 0's value on every rank."""
        return self.hosts.share(value) if self.hosts else value

    def collect(self, value: Any) -> list[Any]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        return self.hosts.collect(value) if self.hosts else [value] * self.size

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value on every rank, and so is also a barrier.

        Every rank unpickles every value, which is slow in a large job. On each step, use `sum` or `stack`.
        """
        return self.share(self.collect(value))


@contextmanager
def join(time_limit: timedelta = DEFAULT_TIME_LIMIT) -> Iterator[World]:
    """Yields the `World`. It uses the process group that exists, or starts the launcher's and ends it afterwards.

    `time_limit` is the longest that a rank waits for another, in any group that is created inside.
    """
    import torch.distributed as dist

    from megatrain.host_group import HostGroup

    launch = read_launch()
    use_local_kernel_cache()
    device = _choose_device(launch)
    starts_group = launch.size > 1 and not dist.is_initialized()
    with _default_time_limit(time_limit):
        if starts_group:
            _start_process_group(launch, device, time_limit)
        hosts = HostGroup()
        yield World(hosts.rank, hosts.size, device, hosts)
    if starts_group:  # not after an error, when it would wait for the other ranks
        dist.destroy_process_group()


def started_process_groups() -> bool:
    """Returns whether this process has started a process group. DeepSpeed starts one even for a single rank."""
    return _joined_other_ranks or "deepspeed" in sys.modules


def _choose_device(launch: Launch) -> "torch.device":
    """Returns the local rank's GPU, after making it the current one, or the CPU if there is no GPU."""
    import torch

    if not torch.cuda.is_available():
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    # srun, or a wrapper under mpirun, can show each rank only its own GPU.
    one_bound_to_each_rank = visible == 1 and launch.launcher != "torchrun"
    if launch.local_rank >= visible and not one_bound_to_each_rank:
        raise UserError(f"this node has {visible} GPUs, but more ranks than that; start at most {visible} on it")
    device = torch.device("cuda", launch.local_rank % visible)
    torch.cuda.set_device(device)
    return device


def _start_process_group(launch: Launch, device: "torch.device", time_limit: timedelta) -> None:
    import torch.distributed as dist

    from megatrain.parallel.rendezvous import meet

    global _joined_other_ranks
    _joined_other_ranks = True
    raise_open_file_limit(launch, device.type)
    master = find_master(launch)
    store = meet(launch, master, time_limit)
    choose_gloo_interface(launch, master, store)
    # With `device_id`, NCCL would put all of a group's sends and receives on one stream, which stalls the pipeline.
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=launch.rank, world_size=launch.size, timeout=time_limit)


@contextmanager
def _default_time_limit(time_limit: timedelta) -> Iterator[None]:
    """Replaces torch's default timeouts for new groups, which are 10 minutes for NCCL and 30 for Gloo.

    A group does not inherit the default group's limit, and DeviceMesh and DeepSpeed create theirs without giving one.
    """
    from torch.distributed import distributed_c10d as c10d

    require_private_api("torch", c10d, "default_pg_timeout", "default_pg_nccl_timeout")
    before = c10d.default_pg_timeout, c10d.default_pg_nccl_timeout
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = time_limit
    try:
        yield
    finally:
        c10d.default_pg_timeout, c10d.default_pg_nccl_timeout = before
