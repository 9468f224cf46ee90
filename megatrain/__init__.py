"""Pretrain DeepSeek-style models in fine-grained FP8."""

from importlib import import_module
from typing import Any

# Imported on first use, so that commands that need no torch start at once.
_PUBLIC = {
    "Callback": "megatrain.callbacks",
    "load": "megatrain.infer.loading",
    "quantize": "megatrain.quant",
    "save": "megatrain.infer.saving",
    "train": "megatrain.train.api",
}
__all__ = ["Callback", "load", "quantize", "save", "train"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _PUBLIC:
        raise AttributeError(f"module 'megatrain' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
