"""Runs a function on several ranks: over NCCL if there are GPUs, and otherwise over Gloo."""

import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks fork from a server that has these imported, and so start in milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["tests.ranks", "megatrain.train.job", "megatrain.parallel.fsdp", "torch._inductor.compile_fx"]
)


def _rank_main(rank, size, on_gpus, folder, function, args):
    try:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        if on_gpus:
            torch.cuda.set_device(rank)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        backend = "nccl" if on_gpus else "gloo"
        dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=size)
        torch.save(function(*args), folder / f"result-{rank}")
        dist.barrier()
    except BaseException:
        (folder / f"error-{rank}").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def run_ranks(size, function, *args, timeout=600):
    """Each rank's result of a module-level function. The first failure ends the others and is raised."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shared = size, torch.cuda.is_available(), folder, function, args
        ranks = [CONTEXT.Process(target=_rank_main, args=(rank, *shared)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            running = {process.sentinel: process for process in ranks}
            while running:
                ended = wait(list(running), timeout)
                assert ended, "the ranks hang"
                for process in map(running.pop, ended):
                    process.join()
                    errors = sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
                    assert process.exitcode == 0, errors[0].read_text() if errors else f"exit code {process.exitcode}"
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
        return [torch.load(folder / f"result-{rank}", "cpu", weights_only=False) for rank in range(size)]
