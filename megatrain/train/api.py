"""`megatrain.train`: does from Python what `megatrain train` does, with callbacks."""

import json
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatrain.callbacks import Callback
from megatrain.config import Config
from megatrain.config.loading import flatten
from megatrain.errors import UserError
from megatrain.parallel.launchers import read_launch
from megatrain.recovery.refusal import refuse_once
from megatrain.recovery.stops import INTERRUPT, SIGNALS, catch_signals
from megatrain.train.display import Display
from megatrain.train.setup import set_up

Settings = str | os.PathLike[str] | Mapping[str, Any] | Config


def train(*config: Settings, callbacks: Sequence[Callback] = ()) -> Path:
    """Trains or resumes a run, and returns its folder once it is finished. Under a launcher, all ranks call this.

    The arguments are the command's: a preset, a YAML file or a run, and then overrides. An override is
    `"section.key=value"`, or a dict of dotted or nested keys. Bad input raises a ValueError. A run that is stopped
    early is saved, and then raises SystemExit with the command's exit code, or KeyboardInterrupt after Ctrl-C.
    """
    if not isinstance(callbacks, Sequence):
        raise UserError(f"callbacks must be a list, as in callbacks=[{type(callbacks).__name__}()]")
    launch = read_launch()
    display = Display(active=launch.rank == 0)
    with refuse_once(launch):
        setup = set_up([word for part in config for word in _arguments(part)], launch.size, display.say)

    from megatrain.train.job import run

    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        with catch_signals() as stop_requests:
            stop = run(setup, stop_requests, display, callbacks)
    except SystemExit as end:
        raise end.__cause__ or end from None  # a lone process's own error, which a command turns into an exit code
    if stop is INTERRUPT and launch.launcher is None:  # a notebook lives on, and must not ignore signals from now on
        for number, handler in handlers.items():
            signal.signal(number, handler)
        raise KeyboardInterrupt
    if stop:
        raise SystemExit(stop.exit_code)
    return setup.run_dir


def _arguments(settings: Settings) -> list[str]:
    """Returns one argument of `train` as the words of a command line."""
    if isinstance(settings, Config):
        settings = settings.model_dump(mode="json", exclude={"train": {"steps"}} if settings.train.tokens else None)
    if isinstance(settings, Mapping):
        return [
            f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in flatten(settings).items()
        ]
    if not isinstance(settings, str | os.PathLike):
        raise UserError(f"megatrain.train takes a preset, a path, overrides or dicts, and not {settings!r:.80}")
    return [os.fspath(settings)]
