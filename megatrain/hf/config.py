"""Finds a Hugging Face folder, on this machine or on the hub, and reads its config.json without importing torch.

The architecture that the file names selects a family, and the family translates the rest into our model config.
"""

import json
from pathlib import Path

from megatrain import hub
from megatrain.config import ModelConfig
from megatrain.config.loading import validate
from megatrain.errors import UserError
from megatrain.files import expand_home, read_json
from megatrain.spec.families import FAMILIES
from megatrain.spec.family import AllowedValues, Family, Settings, check_allowed
from megatrain.spec.sizes import TILE

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"

FP8_SETTINGS: Settings = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [TILE, TILE],
}
"""The one kind of `quantization_config` that megatrain reads and writes. FP4 experts add keys to it."""


def local_model(given: str | Path, weights: bool = True) -> Path:
    """Where a model lies on this machine. A path is returned whether or not it exists, and a hub name is downloaded.

    The config comes first, so that a model which megatrain cannot read is refused before its weights are fetched.
    Without `weights`, only the config is fetched.
    """
    name = hub.hub_name(given)
    if name is None:
        return expand_home(given)
    folder = hub.download(name, hub.CONFIG_FILES)
    if not is_hf_folder(folder):
        raise UserError(f"{name} on the Hugging Face hub has no {CONFIG}")
    read_model_config(folder)
    if not weights:
        return folder
    read_quantization(folder)
    return hub.download(name, (*hub.CONFIG_FILES, *hub.TOKENIZER_FILES, *hub.WEIGHT_FILES))


def is_hf_folder(path: str | Path) -> bool:
    """Whether `path` is a folder with a config.json, whatever that holds."""
    return (expand_home(path) / CONFIG).is_file()


def _config_file(path: str | Path) -> Path:
    """`path` is a folder, or the JSON file itself under any name."""
    path = expand_home(path)
    return path if path.is_file() else path / CONFIG


def read_family(path: str | Path) -> type[Family]:
    """The family that a config.json, or its folder, names in `architectures`, or failing that in `model_type`."""
    file = _config_file(path)
    published = read_json(file)
    architectures, model_type = published.get("architectures"), published.get("model_type")
    for family in FAMILIES:
        if family.recognises(published):
            return family
    for family in FAMILIES:
        if architectures == [family.architecture]:
            return family
        if not architectures and model_type in (family.model_type, family.architecture):
            return family
    raise UserError(
        f"{file} has the unsupported architecture {architectures or [model_type]} (model_type {model_type}); "
        f"megatrain reads {', '.join(family.architecture for family in FAMILIES)}"
    )


def read_model_config(path: str | Path) -> ModelConfig:
    """The model that a config.json, or its folder, describes. It has the MTP depth stated there, weights or not."""
    family, file = read_family(path), _config_file(path)
    published = read_json(file)
    try:
        return validate(ModelConfig, family.read_config(published))
    except (ValueError, TypeError, AttributeError) as error:  # the file may hold a value of any type under any key
        raise UserError(f"cannot use {file}: {error}") from None


def read_quantization(folder: Path) -> Settings:
    """The folder's `quantization_config`, which is empty if it is not quantised. Any kind but ours is refused.

    The MXFP4 of compressed-tensors, in which Kimi K3 is released, needs no settings, so it too gives none.
    """
    settings = read_json(folder / CONFIG).get("quantization_config") or {}
    allowed: AllowedValues = {key: (value,) for key, value in FP8_SETTINGS.items()} | {"fmt": ("e4m3", "float8_e4m3fn")}
    try:
        if not isinstance(settings, dict):
            raise UserError(f"it must be an object with a quant_method, and is {json.dumps(settings)[:60]}")
        if (settings.get("quant_method"), settings.get("format")) == ("compressed-tensors", "mxfp4-pack-quantized"):
            return {}
        check_allowed(settings, allowed)
    except UserError as error:
        raise UserError(f"cannot use the quantization_config of {folder / CONFIG}: {error}") from None
    return settings
