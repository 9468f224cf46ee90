"""Hugging Face folders in DeepSeek's published form. Of its modules, only `config` needs no torch."""

from megatrain.hf.config import is_hf_folder, local_model, read_model_config

__all__ = ["is_hf_folder", "local_model", "read_model_config"]
