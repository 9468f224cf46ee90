"""Typed configuration, and what follows from it by arithmetic alone. Nothing here imports torch."""

import megatrain.spec.connections
import megatrain.spec.layers  # noqa: F401  (these two add their keys to the config)
from megatrain.config.loading import load_config, with_overrides
from megatrain.schema.config import Config
from megatrain.schema.model import ModelConfig

__all__ = ["Config", "ModelConfig", "load_config", "with_overrides"]
