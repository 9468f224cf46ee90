"""Sends a copy of a run's metrics to Weights & Biases, if the user asks. Training goes on whatever becomes of that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from megatrain.checkpoint.logs import read_journal
from megatrain.config import Config
from megatrain.errors import UserError
from megatrain.files import digest

LogScalars = Callable[[dict[str, Any]], None]
TIMEOUT = 60  # seconds, to connect and for the last upload


def check_wandb(config: Config) -> None:
    """Refuses `run.wandb_project` without the package. It does not import it, which is slow."""
    if config.run.wandb_project and not any(metadata.distributions(name="wandb")):
        raise UserError("run.wandb_project needs the wandb package: pip install 'megatrain[wandb]'")


@contextmanager
def wandb_log(config: Config, run_dir: Path, rank: int, say: Callable[[str], None]) -> Iterator[LogScalars]:
    """Yields a function that logs a row's scalars. It does nothing unless this is rank 0 and W&B is asked for.

    All starts in one folder add to one W&B run. Neither the console, which shows text, nor any code is sent.
    """
    if rank or not config.run.wandb_project:
        yield lambda _: None
        return
    import wandb

    folder = run_dir.resolve()
    keys: Any = {
        "id": digest(str(folder), next(read_journal(folder))),  # the journal's first row holds the first start's time
        "name": folder.name,
        "dir": folder,
        "project": config.run.wandb_project,
        "config": config.model_dump(mode="json"),
        "settings": {
            "console": "off",
            "disable_git": True,
            "save_code": False,
            "x_save_requirements": False,
            "quiet": True,
            "init_timeout": TIMEOUT,
            "finish_timeout": TIMEOUT,
        },
    }
    try:
        run = wandb.init(**keys, resume="allow", allow_val_change=True)
    except wandb.Error as error:
        say(f"warning: W&B logs offline, in {run_dir / 'wandb'}; upload that with `wandb sync`. The cause: {error}")
        run = wandb.init(**keys, mode="offline")
    run.define_metric("*", step_metric="step")  # its own step cannot go back, as ours does after a crash or a rollback
    working = True

    def attempt(call: Callable[..., None], *arguments: Any) -> None:
        """Calls W&B until it first fails. A preemption ends its process too, and the run must still be saved."""
        nonlocal working
        try:
            if working:
                call(*arguments)
        except Exception as error:  # its errors share no base class
            working = False
            say(f"warning: W&B has failed, and gets no more from this start: {error}")

    yield partial(attempt, run.log)
    attempt(run.finish)  # not after an error, when the other ranks must hear of it at once
