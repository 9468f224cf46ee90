"""The training job, from the command line to the last step.

| Stage | Modules |
|---|---|
| Resolve the command, without torch | `resolve`, `continuation`, `changes`, `init_from`, `notices`, `plugins` |
| Set up: check the config, and open the data | `setup` |
| Join the ranks, and load or initialise the weights | `job`, `initial_weights` |
| Loop | `loop`, with `batches`, `step_report`, `validation` and `callback_runner` |
| Step | `trainer`, `guard` |
| Log | `metrics`, `hardware`, `metrics_log`, `wandb_log`, `display` |

`api` is the way in from Python, and `planning` resolves a command in the same way for `megatrain plan`. Checkpoints,
stops and faults are in `recovery`.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    """`megatrain.train` is a function to the user, but Python binds that name to this package once it is imported."""

    def __call__(self, *config: Any, **options: Any) -> Any:
        return import_module("megatrain.train.api").train(*config, **options)


sys.modules[__name__].__class__ = _CallablePackage
