"""The scripts' own logic. A few lines of shell stand in for torchrun and for the trainer, so each test is quick."""

import os
import signal
import socket

import psutil
import pytest

from tests.launch.jobs import LAUNCH, environment, free_port, started, starts, wait_for, write_program

# Like torchrun: it signals the other ranks when one fails, and hides the exit code.
LAUNCHER = """#!/bin/bash
while [[ $1 != --no-python ]]; do
    [[ $1 != --master-port ]] || echo "$2" >>ports
    shift
done
shift
set -m
for rank in 0 1; do RANK=$rank WORLD_SIZE=2 "$@" & groups+=("-$!"); done
for _ in 0 1; do wait -n || { kill -TERM -- "${groups[@]}"; wait; echo Traceback; exit 1; }; done
"""


def script(folder, *arguments, **variables):
    write_program(folder / "bin" / "torchrun", LAUNCHER)
    return started([LAUNCH / "torchrun.sh", *arguments], folder, environment(folder, actor=True, **variables))


@pytest.mark.parametrize(
    ("plan", "code", "count"),
    [
        ("0", 0, 1),
        ("2 0", 2, 1),
        ("130 0", 130, 1),
        ("1 70 137 0", 0, 4),
        ("1 1 1 1 0", 1, 4),
        ("1 1 1 save 1 1 1 0", 0, 8),
        ("save 1 1 1 1 0", 1, 5),
    ],
)
def test_only_crashes_are_retried_and_only_while_there_is_progress(tmp_path, plan, code, count):
    with script(tmp_path, PLAN=plan) as job:
        assert job.wait(300) == code
    assert starts(tmp_path) == count
    assert ("giving up" in (tmp_path / "log").read_text()) == (code == 1)
    assert ("Traceback" in (tmp_path / "log").read_text()) == (count > 1)


def ports(folder):
    return [int(port) for port in (folder / "ports").read_text().split()]


def test_a_restart_avoids_a_port_that_another_program_has_taken(tmp_path):
    with script(tmp_path, PLAN="wait 0") as job:
        wait_for(lambda: starts(tmp_path, 0) and starts(tmp_path, 1))
        with socket.create_server(("127.0.0.1", ports(tmp_path)[0])):
            next(p for p in psutil.Process(job.pid).children(recursive=True) if "train" in p.cmdline()).kill()
            assert job.wait(300) == 0
    first, second = ports(tmp_path)
    assert first != second and max(first, second) < 32768, "Linux hands out the ports from 32768 unasked"


@pytest.mark.parametrize(
    ("variables", "port"),
    [({"MASTER_PORT": 40000}, 40000), ({"NNODES": 2, "NODE_RANK": 0, "MASTER_ADDR": "127.0.0.1"}, 29500)],
)
def test_a_port_that_is_given_or_that_other_nodes_expect_stays(tmp_path, variables, port):
    with script(tmp_path, PLAN="1 0", **variables) as job:
        assert job.wait(300) == 0
    assert ports(tmp_path) == [port, port]


def test_a_port_chosen_for_a_test_is_handed_to_no_other_socket():
    """Other tests' ranks open sockets all the while, and Linux draws their ports from about 7,000."""
    chosen = {free_port() for _ in range(10)}
    for _ in range(10_000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in chosen


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 75), ("SIGUSR1", 75), ("SIGHUP", 75), ("SIGINT", 130)])
def test_a_signal_lets_every_rank_save_and_nothing_restarts(tmp_path, name, code):
    with script(tmp_path, PLAN="wait 0", SAVING=5) as job:
        wait_for(lambda: starts(tmp_path, 0) and starts(tmp_path, 1))
        os.killpg(job.pid, getattr(signal, name))
        assert job.wait(300) == code
    assert len(list(tmp_path.glob("saved-*"))) == 2 and starts(tmp_path) == 1


@pytest.mark.parametrize("impatient", [False, True])
def test_ranks_that_do_not_leave_are_killed_in_the_end_or_on_a_second_ctrl_c(tmp_path, impatient):
    with script(tmp_path, PLAN="wait 0", SAVING=6000, SAVE_SECONDS=600 if impatient else 1) as job:
        wait_for(lambda: starts(tmp_path, 0) and starts(tmp_path, 1))
        job.send_signal(signal.SIGINT)
        wait_for(lambda: "to save" in (tmp_path / "log").read_text())
        if impatient:
            job.send_signal(signal.SIGINT)
        assert job.wait(300) == 1
    assert not list(tmp_path.glob("saved-*")) and starts(tmp_path) == 1


@pytest.mark.parametrize(
    "arguments", [[], ["my config.yaml", "a='$(touch x)' \"*\"", "", "b=$$\n${local_rank}", "--n"]]
)
def test_arguments_arrive_as_typed(tmp_path, arguments):
    with script(tmp_path, *arguments, PLAN="0") as job:
        assert job.wait(300) == 0
    assert (tmp_path / "arguments-1").read_text().split("\0") == ["train", *arguments, ""]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"NNODES": 2}, "needs NODE_RANK (0 to 1) and MASTER_ADDR"),
        ({"NNODES": 2, "NODE_RANK": 2, "MASTER_ADDR": "127.0.0.1"}, "below NNODES=2"),
        ({"NPROC_PER_NODE": "two"}, "NPROC_PER_NODE must be a whole number"),
        ({"MAX_STARTS": 0}, "MAX_STARTS must be a whole number, 1 or more"),
    ],
)
def test_a_bad_variable_is_named(tmp_path, variables, message):
    with script(tmp_path, PLAN="0", **variables) as job:
        assert job.wait(300) == 2
    assert message in (tmp_path / "log").read_text() and starts(tmp_path) == 0
