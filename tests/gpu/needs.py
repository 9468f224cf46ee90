"""Skips a test that the GPUs at hand cannot run."""

import pytest
import torch


def skip_unless_native(recipe):
    least = {"fp32": (0, 0), "bf16": (8, 0)}.get(recipe, (8, 9))
    if torch.cuda.get_device_capability() < least:
        pytest.skip(f"this GPU has no {recipe}")


def skip_unless_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
