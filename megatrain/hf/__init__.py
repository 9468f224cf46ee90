"""Hugging Face folders in DeepSeek's published form. Only `reader`, `writer` and `names` import torch."""

from megatrain.hf.config import is_hf_folder, local_model, read_model_config

__all__ = ["is_hf_folder", "local_model", "read_model_config"]
