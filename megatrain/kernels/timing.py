"""Times a call by the host's clock, which counts both the device's work and the cost of launching it."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch


def now(device: torch.device) -> float:
    """The time in seconds, once the device has finished all that is queued."""
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def best_seconds(call: Callable[[], Any], device: torch.device) -> float:
    """A call's best time in three rounds. A short one is repeated, so that a GPU does not wait for the host."""
    best = math.inf
    for _ in range(3):
        calls = 10 if device.type == "cuda" and best < 0.005 else 1
        start = now(device)
        for _ in range(calls):
            call()
        best = min(best, (now(device) - start) / calls)
    return best
