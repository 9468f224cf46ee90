"""Trains under faults, and compares the end with an undisturbed run's, bit for bit.

    python benchmarks/chaos.py [--faults 100] [--seed 0] [section.key=value ...]

A very small model trains in FP8 on 4 CPU ranks, with a pipeline and overlapped expert traffic, over several epochs.
Each start of `megatrain train` meets one fault, and is then started again, as a launcher would. The seed picks the
fault, its victim and its moment: during start-up, at some point of a step, or while a checkpoint is being written.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import signal
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import megatrain.cli.train
from megatrain.checkpoint.folder import list_checkpoints, open_checkpoint
from megatrain.checkpoint.tensors import TensorReader
from megatrain.cli import main as command
from megatrain.recovery.watchdog import HUNG

CONTEXT = multiprocessing.get_context("forkserver")
DATA = Path(__file__).parents[1] / "tests" / "fixtures" / "data-v1"
MODEL = """
    data.seq_len=32 model.hidden_size=16 model.num_hidden_layers=2 model.intermediate_size=16
    model.moe_intermediate_size=8 model.n_routed_experts=4 model.num_attention_heads=2 model.q_lora_rank=8
    model.kv_lora_rank=8 model.qk_nope_head_dim=4 model.qk_rope_head_dim=4 model.v_head_dim=4
    train.global_batch_size=4 train.log_every=1 train.validation_sequences=4
"""
# Each stage has a MoE block, and four micro-batches give each rank a pair of passes to overlap.
RUN = """
    precision.recipe=fp8 parallel.pp=2 parallel.ep=2 parallel.split=[3,2] train.global_batch_size=8
    train.validate_every=20 checkpoint.every=2
"""
KEYS = list({key.partition("=")[0]: key for key in f"{MODEL} {RUN}".split()}.values())
SIGNALS = {"kill": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "SIGUSR1": signal.SIGUSR1, "Ctrl-C": signal.SIGINT}
FAULTS = ("kill", "SIGTERM", "kill all", "stop file", "kill, then damage", "SIGUSR1", "freeze", "Ctrl-C", "kill")
MOMENTS = ("a save", "a step", "start-up", "a save", "a step")
TIMINGS = ("tokens_per_s", "mfu", "peak_memory_gb")


def _rank(environment: dict[str, str], arguments: Sequence[str], log: Path, prepare: Callable[[], None] | None) -> None:
    gc.freeze()  # or a collection would copy every page that it shares with the server
    os.environ.update(environment, CUDA_VISIBLE_DEVICES="", MASTER_ADDR="127.0.0.1")
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    torch.set_num_threads(1)
    megatrain.cli.train.LARGEST_SAMPLED_MODEL = 0
    if prepare:
        prepare()
    command(["train", *arguments])


def reserve_port() -> socket.socket:
    """Returns a socket that holds a port for rank 0, which can still listen on it, as torch sets SO_REUSEADDR too.

    A port that is only found free may be handed to another process before rank 0 has started.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


class Job:
    """The ranks of one `megatrain train`, forked from a server that has imported torch."""

    def __init__(
        self, ranks: int, arguments: Sequence[str], log: Path, prepare: Callable[[], None] | None = None
    ) -> None:
        self.reservation = reserve_port()
        shared = {"WORLD_SIZE": str(ranks), "MASTER_PORT": str(self.reservation.getsockname()[1])}
        self.log, self.ranks = log, []
        log.write_text("")
        for rank in map(str, range(ranks)):
            environment = shared | {"RANK": rank, "LOCAL_RANK": rank}
            self.ranks.append(CONTEXT.Process(target=_rank, args=(environment, arguments, log, prepare)))
            self.ranks[-1].start()

    def send(self, number: int, ranks: Sequence[int]) -> None:
        for process in (self.ranks[rank] for rank in ranks):
            if process.is_alive() and process.pid:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def wait_for(self, event: Callable[[], Any], timeout: float = 300) -> bool:
        """False if a rank ends first."""
        deadline = time.monotonic() + timeout
        while not event():
            if not all(process.is_alive() for process in self.ranks):
                return False
            if time.monotonic() > deadline:
                self.end(0)
                raise TimeoutError(self.log.read_text())
            time.sleep(0.003)
        return True

    def end(self, grace: float = 60) -> list[int | None]:
        """Waits for one rank to end, and kills those that have not followed in time. Gives the exit codes."""
        if grace:
            self.wait_for(lambda: False)
        deadline = time.monotonic() + grace
        for process in self.ranks:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
        self.reservation.close()
        return [process.exitcode for process in self.ranks]


def result(run_dir: Path) -> tuple[list[dict[str, Any]], dict[str, bytes], dict[str, Any]]:
    """All that must not depend on faults: every metric but the timings, every weight and moment, and the counters."""
    rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    last = open_checkpoint(list_checkpoints(run_dir)[-1])
    tensors = TensorReader(last)
    values = {name: tensors.read(name) for name in tensors.shapes}
    assert all(value.isfinite().all() for value in values.values()), "two ruined runs would compare equal"
    tensors = {name: value.numpy().tobytes() for name, value in values.items()}
    return [{key: value for key, value in row.items() if key not in TIMINGS} for row in rows], tensors, last.state


def strike(job: Job, run_dir: Path, fault: str, moment: str, steps: int, rng: random.Random) -> None:
    """Brings the fault about once the job has trained some steps, and sees the job out."""
    victim, delay, saves_before = rng.randrange(4), rng.random(), set(run_dir.glob("checkpoints/partial-*"))
    if moment != "start-up":
        job.wait_for(lambda: "model:" in (text := job.log.read_text()) and text.count("tok/s") >= steps)
    if moment == "a save":
        job.wait_for(lambda: set(run_dir.glob("checkpoints/partial-*")) - saves_before)
    time.sleep(delay * {"start-up": 0.5, "a step": 0.1, "a save": 0.01}[moment])
    # Before a freeze the watchdog is set so short that a busy machine may set it off.
    expected = (None, HUNG) if fault == "freeze" else (None,)
    assert all(process.exitcode in expected for process in job.ranks), f"it ended by itself:\n{job.log.read_text()}"
    if fault == "stop file":
        (run_dir / "STOP").touch()
    else:
        number = signal.SIGSTOP if fault == "freeze" else SIGNALS.get(fault, signal.SIGKILL)
        # Repeated until a rank leaves: a shell has its background jobs ignore SIGINT until they set a handler.
        job.wait_for(lambda: job.send(number, range(4) if fault in ("kill all", "Ctrl-C") else [victim]))
    saves = fault in ("stop file", "SIGTERM", "SIGUSR1", "Ctrl-C") and moment != "start-up"
    codes = job.end(60 if saves else 0.2)
    if saves and codes != [{"stop file": 0, "Ctrl-C": 130}.get(fault, 75)] * 4:
        raise AssertionError(f"after {fault} the ranks left with {codes}:\n{job.log.read_text()}")
    if fault == "kill, then damage" and len(checkpoints := list_checkpoints(run_dir)) > 1:
        file = checkpoints[-1] / f"rank-{victim:05d}.safetensors"
        data = bytearray(file.read_bytes())
        data[int(delay * len(data))] ^= 1
        file.write_bytes(data)


def chaos(folder: Path, faults: int, seed: int, overrides: Sequence[str] = ()) -> tuple[Counter[tuple[str, str]], bool]:
    """How often each fault came at each moment, and whether the two runs end the same."""
    rng, log, run_dir, counts = random.Random(seed), folder / "log", folder / "chaos", Counter[tuple[str, str]]()
    run = [*KEYS, f"data.path={DATA}", f"train.steps={2 * faults + 9}", *overrides]
    run.append("recovery.hang_minutes=5")  # or the starts after a freeze would keep its short limit
    plan = [(FAULTS[i % len(FAULTS)], MOMENTS[i % len(MOMENTS)]) for i in range(faults)]
    rng.shuffle(plan)
    run_dir.mkdir()
    for done, (fault, moment) in enumerate(plan):
        moment = "a step" if (fault, moment) in (("freeze", "start-up"), ("kill, then damage", "start-up")) else moment
        saved = max((int(path.name[5:]) for path in list_checkpoints(run_dir)), default=0)
        steps = rng.randint(1, 2)
        if saved > 2 * done:  # ahead of plan: keep some steps for the faults to come
            steps, moment = 0, "a step" if moment == "a save" else moment
        hang = ["recovery.hang_minutes=0.05"] if fault == "freeze" else []
        job = Job(4, [*run, *hang, f"run.dir={run_dir}"], log)
        try:
            strike(job, run_dir, fault, moment, steps, rng)
        finally:
            job.end(0)
        counts[fault, moment] += 1
    for path in (run_dir, folder / "calm"):
        assert Job(4, [*run, f"run.dir={path}"], log).end() == [0] * 4, log.read_text()
    return counts, result(run_dir) == result(folder / "calm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    CONTEXT.set_forkserver_preload(["__main__", "megatrain.train.job", "megatrain.parallel.fsdp", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        counts, same = chaos(Path(folder), args.faults, args.seed, args.overrides)
        journal = (Path(folder) / "chaos" / "journal.jsonl").read_text()
    moments = sorted(set(MOMENTS))
    print(f"| Fault | {' | '.join(f'During {moment}' for moment in moments)} |\n|---|{'---:|' * len(moments)}")
    for fault in dict.fromkeys(FAULTS):
        print(f"| {fault} | {' | '.join(str(counts[fault, moment]) for moment in moments)} |")
    damaged = journal.count('"event": "damaged"')
    print(f"\n{counts.total()} faults; {damaged} damaged checkpoints set aside.")
    print(
        f"Weights, moments and logged metrics {'equal' if same else 'DIFFER FROM'} the undisturbed run's, bit for bit."
    )
    raise SystemExit(not same)


if __name__ == "__main__":
    main()
