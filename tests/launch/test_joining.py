"""How the ranks meet and part: their sockets, interfaces, limits and exit."""

import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from megatrain.host_group import HostGroup, tree_neighbours
from megatrain.train.loop import Loop
from megatrain.train.trainer import Trainer
from tests.launch.jobs import environment, free_port, started
from tests.ranks import run_ranks
from tests.recovery.runs import arguments, before, events, saved, start, train_on

HERE = Path(__file__).parent
OWN_NETWORK = ["unshare", "--user", "--map-root-user", "--net", "--uts"]
OPEN_MPI = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo"


@given(st.integers(1, 2100))
def test_the_tree_reaches_every_rank_once_in_order_over_few_links(size):
    def walk(rank, parent):
        found, children = tree_neighbours(rank, size)
        assert found == parent and len(children) + (parent is not None) <= (size - 1).bit_length()
        return [rank, *(below for child in children for below in walk(child, rank))]

    assert walk(0, None) == list(range(size))


def _exchange():
    def sockets():
        return sum(link.status == psutil.CONN_ESTABLISHED for link in psutil.Process().net_connections())

    already, hosts = sockets(), HostGroup()
    return hosts.collect({"rank": hosts.rank}), hosts.share([hosts.rank, "first"]), sockets() - already


def test_hosts_exchange_objects_over_the_links_of_a_tree_only():
    collected, shared, sockets = zip(*run_ranks(6, _exchange), strict=True)
    assert collected == ([{"rank": rank} for rank in range(6)], *[[]] * 5) and shared == ([0, "first"],) * 6
    assert sockets == (3, 1, 2, 1, 2, 1)


def _forbid_objects(patch):
    """Once the loop runs, only the saving thread may send objects, and the final barrier."""
    run = Loop.run

    def without_the_host_group(loop, **arguments):
        group, loop.world.hosts.group = loop.world.hosts.group, "no objects on a step"
        stop = run(loop, **arguments)
        loop.world.hosts.group = group
        return stop

    patch(Loop, "run", without_the_host_group)


def test_steps_that_log_and_compare_copies_exchange_only_tensors(tmp_path):
    settings = "precision.recipe=fp8 train.steps=2 checkpoint.every=1 recovery.compare_every=1"
    train_on(2, tmp_path / "run", settings, _forbid_objects)
    assert saved(tmp_path / "run")[-1] == 2


def _check_time_limits(want, *_):
    groups = list(dist.distributed_c10d._world.pg_map)
    limits = {group._get_backend(torch.device("cpu")).options._timeout for group in groups}
    seconds = {round(limit.total_seconds()) for limit in limits}  # torch 2.16 reports them through a 32-bit float
    assert len(groups) > 5 and seconds == {want.total_seconds()}, limits
    assert dist.group.WORLD.get_group_store().timeout == want


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ("recovery.hang_minutes=60 parallel.engine=deepspeed parallel.ep=2", timedelta(hours=6, minutes=1)),
        ("recovery.hang_minutes=0 parallel.pp=2", timedelta(days=24)),
    ],
)
def test_every_groups_time_limit_follows_hang_minutes(tmp_path, settings, limit):
    check = before(Trainer, "schedule", partial(_check_time_limits, limit))
    train_on(2, tmp_path / "run", f"train.steps=1 {settings}", check)


def _limit_open_files(soft, hard, _):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def _check_open_files(*_):
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (1000, 1000)


def test_the_soft_limit_on_open_files_is_raised(tmp_path):
    check = before(Trainer, "schedule", _check_open_files)
    train_on(2, tmp_path / "run", "train.steps=1", partial(_limit_open_files, 100, 1000), check)


def _choose_a_missing_interface(_):
    os.environ["GLOO_SOCKET_IFNAME"] = "ib7"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (partial(_limit_open_files, 100, 100), "needs at least 140 open files, and the hard limit (ulimit -Hn)"),
        (_choose_a_missing_interface, "GLOO_SOCKET_IFNAME=ib7, but the interfaces of"),
    ],
)
def test_a_node_that_cannot_join_says_why(tmp_path, fault, message):
    job = start(2, tmp_path / "run", "", fault)
    assert job.end() == [2, 2]
    assert message in job.log.read_text() and "Traceback" not in job.log.read_text()


def _needs_namespaces():
    probe = [*OWN_NETWORK, "ip", "link", "add", "name", "a", "type", "veth", "peer", "name", "b"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs user and network namespaces, and `ip`")


def test_nodes_whose_names_do_not_resolve_meet_on_the_interface_that_joins_them(tmp_path):
    """On the master itself MASTER_ADDR leads to loopback, as a node's own name does on Debian."""
    _needs_namespaces()
    rank = """
import json, os, torch
from datetime import timedelta
from megatrain.parallel.world import join
with join(timedelta(minutes=2)) as world:
    found = world.gather([os.environ["GLOO_SOCKET_IFNAME"], world.sum(torch.ones(1)).item()])
    open(f"rank-{world.rank}", "w").write(json.dumps(found))
"""
    command = [*OWN_NETWORK, "bash", HERE / "two_nodes.sh", "127.0.1.1", sys.executable, "-c", rank]
    with started(command, tmp_path, environment(tmp_path)) as job:
        assert job.wait(600) == 0
    assert json.loads((tmp_path / "rank-0").read_text()) == [["fabric0", 2], ["fabric1", 2]]


def test_ranks_that_torchrun_restarts_do_not_look_for_the_dead_ones(tmp_path):
    """Rank 1 comes back only after rank 0 has had the chance to read what rank 1 left in torchrun's store."""
    rank = """
import os, pathlib, time, torch
from datetime import timedelta
from megatrain.parallel.world import join
restarted, marker = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0", pathlib.Path("rank 0 is back")
if restarted and os.environ["RANK"] == "0":
    marker.touch()
elif restarted:
    while not marker.exists():
        time.sleep(0.1)
    time.sleep(1)
with join(timedelta(minutes=2)) as world:
    assert world.gather(world.sum(torch.ones(1)).item()) == [2, 2]
    os._exit(0 if restarted else 1)
"""
    launcher = ["torchrun", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"]
    command = [*launcher, "--max-restarts=1", "--no-python", sys.executable, "-c", rank]
    with started(command, tmp_path, environment(tmp_path)) as job:
        assert job.wait(600) == 0
    assert (tmp_path / "rank 0 is back").exists()


def test_late_threads_do_not_abort_a_rank_that_exits(tmp_path):
    """The ranks have Open MPI's variables on one node, and so no MASTER_ADDR."""
    command = [sys.executable, HERE / "late_threads.py", "train", *arguments(tmp_path / "run", "train.steps=1")]
    shared = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2, "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        ranks = []
        for rank in (0, 1):
            own = {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": rank}
            ranks.append(stack.enter_context(started(command, tmp_path, environment(tmp_path, **shared, **own))))
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    log = (tmp_path / "log").read_text()
    assert log.count("threads at exit: MainThread") == 2 and "listen" not in log
    assert events(tmp_path / "run", "start")[0]["ranks"] == 2


@pytest.mark.manual
@pytest.mark.parametrize("launcher", [OPEN_MPI, "mpiexec.hydra"])
def test_a_real_mpi_launcher_starts_one_job(tmp_path, launcher):
    """On Debian: apt-get install openmpi-bin mpich."""
    _needs_namespaces()
    keys = arguments(tmp_path / "run", "train.steps=2 parallel.engine=deepspeed")
    loopback = ["bash", "-c", 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"', "-"]
    command = [*OWN_NETWORK, *loopback, *launcher.split(), "-n", "2", "megatrain", "train", *keys]
    with started(command, tmp_path, environment(tmp_path)) as job:
        assert job.wait(600) == 0
    assert events(tmp_path / "run", "start")[0]["ranks"] == 2 and saved(tmp_path / "run")[-1] == 2
