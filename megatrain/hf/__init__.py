"""Reads and writes Hugging Face folders: a config.json, and the weights in safetensors files.

All that depends on the model comes from its specs and from its family in `megatrain.spec.families`. This package adds
the files and the number formats. Of its modules, only `config` can be imported without torch.
"""

from megatrain.hf.config import is_hf_folder, local_model, read_model_config

__all__ = ["is_hf_folder", "local_model", "read_model_config"]
