"""Typed configuration, and what follows from it by arithmetic alone. Nothing here imports torch."""

from megatrain.config.loading import load_config, with_overrides
from megatrain.schema.config import Config
from megatrain.schema.model import ModelConfig

__all__ = ["Config", "ModelConfig", "load_config", "with_overrides"]
