"""Writes a model as a Hugging Face folder: its weights, their index, and config.json.

The model is written as the nearest family of transformers if that computes just the same. Otherwise it is written in
megatrain's own form, with a note that says why. `formats.py` then chooses each tensor's format, and `shards.py` writes
the bytes.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatrain.config import ModelConfig
from megatrain.export_formats import ExportFormat
from megatrain.hf.config import CONFIG, FP8_SETTINGS, INDEX
from megatrain.hf.formats import FormatChoice, StoredTensor
from megatrain.hf.rotary import ReadRows, read_interleaved
from megatrain.hf.shards import write_shards
from megatrain.recipes import FP32
from megatrain.schema.precision import PrecisionConfig
from megatrain.spec.families import nearest_family
from megatrain.spec.families.own_form import OwnForm
from megatrain.spec.family import Family, Settings
from megatrain.spec.sizes import TILE

FP4_BLOCK = 32
"""The values under one MXFP4 scale. transformers takes only whole blocks."""


@dataclass(frozen=True)
class Written:
    """What an export holds. `megatrain export --json` prints these fields."""

    tensors: int
    """Entries of the safetensors files, scales included."""
    bytes: int
    shards: int
    architecture: str
    notes: list[str]
    """Sentences for the user, on what was lost and on who can load the folder."""


def write_model(
    folder: Path,
    model: ModelConfig,
    precision: PrecisionConfig,
    read: ReadRows,
    format: ExportFormat,
    shard_bytes: int,
    settings: Settings,
) -> Written:
    """Writes the model that `read` gives the rows of, and that was trained in `precision`, into an existing folder.

    `settings` are added to config.json. No file is larger than `shard_bytes`, unless a single tensor is.
    """
    nearest = nearest_family(model)
    if nearest.always_interleaves:
        nearest = type(nearest)(model.replace(rope_interleave=True))
    family, notes = nearest, []
    if lacks := _what_it_lacks(nearest, read, format):
        family = OwnForm(model)
        notes.append(f"only megatrain can load this folder: transformers' {nearest.architecture} lacks {lacks}")
    reordered = family.model.rope_interleave != model.rope_interleave
    if reordered:
        read = read_interleaved(read, family.spec.parameters)

    # FP4 values fit into FP8 exactly only under scales that are powers of two.
    power_of_two_scales = precision.power_of_two_scales or format.has_fp4_experts
    choice = FormatChoice(family, format, precision.formats)
    weight_map = write_shards(folder, choice.tensors, read, shard_bytes, power_of_two_scales)
    total_bytes = sum(tensor.nbytes for tensor in choice.tensors)
    _write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})

    config = family.write_config() | settings | dict(format.settings)
    config["torch_dtype"] = "float32" if format.dtype == FP32 else "bfloat16"
    if format.weights.quantized:
        unquantised = nearest.engine_names(choice.unquantised_modules())  # our own form has no such names of its own
        quantization = _quantization_config(family, precision, format, unquantised, power_of_two_scales)
        config["quantization_config"] = quantization
    _write_json(folder / CONFIG, config)

    if not precision.power_of_two_scales and _scales_change(choice.tensors, power_of_two_scales or reordered):
        notes.append("this run's scales are not powers of two, so some weights round otherwise than in its training")
    notes += [*choice.notes(), *family.engine_limits()]
    return Written(len(weight_map), total_bytes, len(set(weight_map.values())), family.architecture, notes)


def _what_it_lacks(family: Family, read: ReadRows, format: ExportFormat) -> str:
    """All that keeps transformers from computing this export as a member of the family. Empty if nothing does."""
    lacks, parameters = family.unsupported(), family.spec.parameters
    for name, what in family.absent_tensors().items():
        if what not in lacks and read(name, range(parameters[name].rows)).any():
            lacks.append(what)
    if format.has_fp4_experts:
        routed = [parameter for parameter in parameters.values() if parameter.experts]
        sides = {side for each in routed for matrix in each.stacks for side in (matrix.rows, each.columns)}
        if any(side % FP4_BLOCK for side in sides):
            lacks.append(f"FP4 experts whose sides are not multiples of {FP4_BLOCK}")
    return ", ".join(lacks)


def _quantization_config(
    family: Family, precision: PrecisionConfig, format: ExportFormat, unquantised: set[str], power_of_two_scales: bool
) -> Settings:
    settings = FP8_SETTINGS | dict(format.quantization_settings) | {"modules_to_not_convert": sorted(unquantised)}
    if power_of_two_scales:
        settings["scale_fmt"] = "ue8m0"
    for layer in family.spec.layers:
        settings |= layer.write_quantization_config(precision)
    return settings


def _scales_change(tensors: Sequence[StoredTensor], everywhere: bool) -> bool:
    """Whether some block gets another FP8 scale than in training, as it does when a matrix starts inside a block."""
    return any(tensor.rounded_to_fp8 and (everywhere or tensor.published.first_row % TILE) for tensor in tensors)


def _write_json(path: Path, content: Settings) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
