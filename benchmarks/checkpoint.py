"""What checkpoints cost, what a restart costs, and the useful time that follows.

    python benchmarks/checkpoint.py [--folder ON_THE_DISK_TO_TEST] [CONFIG] [section.key=value ...]

On one device. The stall is how long the loop's own call to save keeps the device from training; the synchronous save
is that call and the wait until the checkpoint is committed. Both are medians, after a first save that allocates the
buffers. The restart is `megatrain train` on that run, from starting the process to the end of its first step.

The useful time is an estimate for one crash in three hours. A crash loses the work since the copy that was last
committed (on average half a period between saves, and one write), and a restart. A launcher's delay is not counted.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from megatrain.parallel.world import join, read_launch
from megatrain.recovery.stops import StopRequests
from megatrain.recovery.watchdog import Watchdog
from megatrain.train.display import Display
from megatrain.train.job import TrainingJob
from megatrain.train.setup import set_up

DATA = Path(__file__).parents[1] / "tests" / "fixtures" / "data-v1"
DEFAULT = ["model.hidden_size=512", "model.n_routed_experts=32", "train.global_batch_size=1", f"data.path={DATA}"]
SAVES, SECONDS_BETWEEN_FAULTS = 6, 3 * 3600


def time_saves(arguments: list[str]) -> tuple[float, float, float]:
    """The seconds of a stall and of a whole save, and the config's minutes between saves."""
    setup = set_up(arguments, 1, print)
    setup.run_dir.mkdir(exist_ok=True)
    with join() as world:
        job = TrainingJob(setup, world, Watchdog(read_launch(), setup.run_dir, 0), StopRequests(), Display(active=True))
        progress, stalls, wholes = job.load_state(), [], []
        for progress.step in range(1, SAVES + 1):
            start = time.perf_counter()
            job.checkpoints.save(progress)
            if world.device.type == "cuda":
                torch.cuda.synchronize()
            stalls.append(time.perf_counter() - start)
            job.checkpoints.writer.wait()
            wholes.append(time.perf_counter() - start)
    return statistics.median(stalls[1:]), statistics.median(wholes[1:]), setup.config.checkpoint.every_minutes


def time_restart(arguments: list[str]) -> float:
    command = [sys.executable, "-m", "megatrain", "train", *arguments, "train.log_every=1", "train.validate_every=0"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout and any(line.startswith(f"step {SAVES + 1} ") for line in job.stdout), "it did not resume"
        job.kill()
        return time.perf_counter() - start


def useful_time(stall: float, write: float, restart: float, minutes: float) -> float:
    period = 60 * minutes + write
    return 1 - stall / period - (period / 2 + write + restart) / SECONDS_BETWEEN_FAULTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", default=".")
    parser.add_argument("arguments", nargs="*", default=DEFAULT)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        arguments = [*args.arguments, f"run.dir={folder}"]
        stall, whole, minutes = time_saves(arguments)
        size = sum(file.stat().st_size for file in Path(folder).glob(f"checkpoints/step-{SAVES:08d}/*"))
        torch.cuda.empty_cache()
        restart = time_restart(arguments)
    print("| Measure | Value | Target |\n|---|---:|---:|")
    print(f"| Checkpoint | {size / 1e6:,.0f} MB | |")
    print(f"| Synchronous save | {whole:.3f} s | |")
    print(f"| Stall per save | {stall:.3f} s | |")
    print(f"| Stall / synchronous save | {stall / whole:.2f} | 0.20 or less |")
    print(f"| Restart to the end of the first step | {restart:.1f} s | |")
    for every in dict.fromkeys((minutes or 2, 10)):
        estimate, target = useful_time(stall, whole, restart, every), "99%" if every == minutes else ""
        print(f"| Useful time, saving every {every:g} minutes (estimate) | {estimate:.2%} | {target} |")


if __name__ == "__main__":
    main()
