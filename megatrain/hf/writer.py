"""Writes a model's weights and config.json in the published form, a few rows at a time."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from megatrain.config import ModelConfig
from megatrain.config.precision import PrecisionConfig
from megatrain.config.sizes import TILE
from megatrain.files import safetensors_header
from megatrain.hf.config import ARCHITECTURES, CONFIG, INDEX, KIMI, OWN, V2, V3, nearest_architecture, published_config
from megatrain.hf.engines import engine_limits, engines_take_blocks, misread_in_fp8, with_engine_names
from megatrain.hf.names import (
    BIAS,
    FP4,
    FP4_BLOCK,
    FP8,
    SCALES,
    VLLM_FP4_SCALES,
    Part,
    copies,
    model_shapes,
    parts,
    placeholders,
    skeleton,
)
from megatrain.hf.rotary import Read, read_interleaved
from megatrain.precision import Linear
from megatrain.quant import pack_mxfp4, quantize, unpack_mxfp4

CHUNK_VALUES = 1 << 22
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, FP8: torch.float8_e4m3fn, FP4: torch.int8}
DTYPES["F8_E8M0"] = torch.float8_e8m0fnu
ALWAYS_FP32 = ("mlp.gate.weight", BIAS, "A_log", "dt_bias", "merged_ids")
MXFP4, MXFP4_VLLM = "mxfp4", "mxfp4-vllm"
FP4_FORMATS, QUANTISED_FORMATS = (MXFP4, MXFP4_VLLM), ("fp8", MXFP4, MXFP4_VLLM)


@dataclass(frozen=True)
class _Item:
    """A published tensor, and its scales if it has any."""

    part: Part
    source: str  # our tensor
    dtype: str
    rounded: bool = False  # to FP8's values, whatever holds them
    expert_rows: int = 0  # if it is rounded to FP4, which goes by whole experts
    fp4_scales: str = SCALES

    def entries(self) -> Iterator[tuple[str, str, tuple[int, ...], int]]:
        """(name, dtype, shape, bytes)"""
        for name, dtype, shape in self.part.layout(self.dtype, self.fp4_scales):
            yield name, dtype, shape, math.prod(shape) * DTYPES[dtype].itemsize


@dataclass(frozen=True)
class Written:
    tensors: int
    bytes: int
    shards: int
    architecture: str
    notes: list[str]


def _has_whole_blocks(part: Part) -> bool:
    """transformers takes a block's size to be the matrix's size over the number of scales."""
    return all(size <= TILE or size % TILE == 0 for size in part.shape)


def _choose_architecture(config: ModelConfig, read: Read, format: str) -> tuple[str, list[str]]:
    kind, obstacles = nearest_architecture(config.replace(rope_interleave=True))
    blocks, experts = range(config.first_k_dense_replace, config.n_blocks), range(config.n_routed_experts)
    if kind == V2 and any(read(f"layers.{block}.mlp.gate.{BIAS}", experts).any() for block in blocks):
        obstacles.append("a router bias (see train.bias_update_speed) under model.scoring_func=softmax")
    if (
        format in FP4_FORMATS
        and blocks
        and (config.hidden_size % FP4_BLOCK or config.moe_intermediate_size % FP4_BLOCK)
    ):
        obstacles.append("FP4 experts whose sides are not multiples of 32")
    if not obstacles:
        return kind, []
    return OWN, [
        f"only megatrain can load this folder: transformers' {ARCHITECTURES[kind]} lacks {', '.join(obstacles)}"
    ]


def _plan(config: ModelConfig, kind: str, format: str, recipe: str) -> tuple[list[_Item], list[str]]:
    """What to write, and what the user should know about the formats."""
    plain, model, quantises = "F32" if format == "fp32" else "BF16", skeleton(config), format in QUANTISED_FORMATS
    layers = {f"{m.name}.weight": m for m in model.modules() if isinstance(m, Linear) and quantises and not m.protected}
    shapes, items, fp4_scales = model_shapes(model), list[_Item](), VLLM_FP4_SCALES if format == MXFP4_VLLM else SCALES
    # If the model's width is not a whole number of blocks, the engines' rules would leave next to nothing in FP8.
    for_engines, engines_refuse, kept = kind != OWN and config.hidden_size % TILE == 0, False, list[str]()
    for name, shape in shapes.items():
        whole, dtype = parts(name, shape, config, kind), "F32" if name.endswith(ALWAYS_FP32) else plain
        fp4 = name in layers and layers[name].routed and (format in FP4_FORMATS or recipe == "fp4_qat")
        if fp4 and format in FP4_FORMATS:
            dtype = FP4
        elif name in layers and not name.endswith("eh_proj.weight"):
            # Serving engines stack the same parts that we do, so these share a format; and they never quantise eh_proj.
            served = engines_take_blocks(whole)
            readable = all(map(_has_whole_blocks, whole)) and not misread_in_fp8(name, config, kind)
            if readable and (served or not for_engines):
                dtype, engines_refuse = FP8, engines_refuse or not served
            else:
                kept += [part.name for part in whole]
        rounded = dtype == FP8 or (name in layers and recipe in ("fp8", "fp4_qat") and not fp4)
        expert_rows = fp4 * shape[0] // config.n_routed_experts
        items += (_Item(part, name, dtype, rounded, expert_rows, fp4_scales) for part in whole)
    items += (_Item(Part(name, 0, shapes[ours]), ours, plain) for name, ours in copies(config))
    items += (_Item(part, "", plain) for part in placeholders(config, kind))
    notes = (
        [f"{len(kept):,} matrices stay in BF16, as transformers, vLLM or SGLang misreads them in FP8"] if kept else []
    )
    if format in FP4_FORMATS and recipe != "fp4_qat":
        notes.append("this model had no FP4 training (precision.recipe=fp4_qat), so FP4 costs it more accuracy")
    if kind != OWN and engines_refuse:
        notes.append(f"vLLM and SGLang cannot run FP8 at hidden_size={config.hidden_size}; for them, export in bf16")
    if kind == KIMI and any(".shared_experts." in name for name in kept):
        notes.append("SGLang takes Kimi-Linear's shared experts for FP8, and these are not; for it, export in bf16")
    if kind != OWN and any(item.dtype == FP4 for item in items):
        notes.append(
            f"these FP4 experts are named for vLLM; transformers and SGLang load only --format {MXFP4}"
            if format == MXFP4_VLLM
            else f"these FP4 experts are named for transformers and SGLang; vLLM loads only --format {MXFP4_VLLM}"
        )
        if format == MXFP4 and kind == V3 and (config.n_routed_experts, config.n_shared_experts) == (256, 1):
            notes.append("give SGLang --disable-shared-experts-fusion, or it stacks the FP8 shared expert onto them")
    return items, notes


def write_model(
    folder: Path,
    config: ModelConfig,
    precision: PrecisionConfig,
    read: Read,
    format: str,
    shard_bytes: int,
    settings: dict[str, Any],
) -> Written:
    """`read` gives rows of our tensors. `settings` are added to config.json."""
    kind, notes = _choose_architecture(config, read, format)
    if permuted := kind != OWN and not config.rope_interleave:
        read = read_interleaved(read, model_shapes(skeleton(config)), config)
        config = config.replace(rope_interleave=True)
    items, more_notes = _plan(config, kind, format, precision.recipe)
    tree, power_of_two = (
        published_config(config, kind) | settings,
        precision.power_of_two_scales or format in FP4_FORMATS,
    )
    shards, room, total, weight_map = list[list[_Item]](), -1, 0, dict[str, str]()
    for item in items:
        size = sum(entry[3] for entry in item.entries())
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(item)
        room, total = room - size, total + size
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        with (folder / name).open("wb") as file:
            weight_map |= dict.fromkeys(_write_shard(file, shard, read, power_of_two), name)
    tree["torch_dtype"] = "float32" if format == "fp32" else "bfloat16"
    if format in QUANTISED_FORMATS:
        tree["quantization_config"] = _quantization_config(items, config, format, power_of_two)
        if config.index_topk and precision.rounds_indexer:
            tree["quantization_config"]["indexer_dtype"] = "fp4"
    recut = any(item.rounded and (power_of_two or permuted or item.part.row % TILE) for item in items)
    if recut and not precision.power_of_two_scales:
        notes.append("this run's scales are not powers of two, so some weights round otherwise than in its training")
    if format == MXFP4:
        tree["expert_dtype"] = "fp4"
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    for name, content in ((INDEX, index), (CONFIG, tree)):
        (folder / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
    limits = engine_limits(config, kind) if kind != OWN else []
    return Written(len(weight_map), total, len(shards), ARCHITECTURES[kind], notes + more_notes + limits)


def _quantization_config(items: list[_Item], config: ModelConfig, format: str, power_of_two: bool) -> dict[str, Any]:
    left = {item.part.name for item in items if len(item.part.stored_shape) == 2 and item.dtype not in (FP8, FP4)}
    # In transformers, a layer's routed experts are one module.
    modules = {"".join(name.removesuffix(".weight").partition(".experts")[:2]) for name in left} | {"lm_head"}
    tree = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [TILE, TILE],
        "modules_to_not_convert": sorted(with_engine_names(modules, config)),
    }
    # transformers, SGLang and vLLM each have a key of their own for FP4 experts.
    fp4 = {MXFP4: {"expert_dtype": "fp4", "routed_experts_quant_method": "mxfp4"}, MXFP4_VLLM: {"store_dtype": "mxfp4"}}
    return tree | fp4.get(format, {}) | ({"scale_fmt": "ue8m0"} if power_of_two else {})


def _write_shard(file: BinaryIO, items: list[_Item], read: Read, power_of_two: bool) -> list[str]:
    """Returns the names."""
    entries = (entry for item in items for entry in item.entries())
    head, cursors = safetensors_header(sorted(entries, key=lambda entry: -DTYPES[entry[1]].itemsize), {"format": "pt"})
    file.write(head)
    for item in items:
        for name, chunk in _chunks(item, read, power_of_two):
            file.seek(cursors[name])
            cursors[name] += file.write(chunk.flatten().view(torch.uint8).numpy().data)
    return list(cursors)


def _chunks(item: _Item, read: Read, power_of_two: bool) -> Iterator[tuple[str, Tensor]]:
    (_, first, shape), names = item.part, [entry[0] for entry in item.entries()]
    if not math.prod(shape):
        return
    step = item.expert_rows or max(1, CHUNK_VALUES // (TILE * math.prod(shape[1:]))) * TILE
    for start in range(first, first + shape[0], step):
        if item.expert_rows:
            top = start - start % step
            packed = [x[start - top :][: shape[0]] for x in pack_mxfp4(read(item.source, range(top, top + step)))]
            if item.dtype == FP4:
                yield from zip(names, packed, strict=True)
                continue
            values = unpack_mxfp4(*packed)[:, : shape[1]]
        else:
            values = read(item.source, range(start, min(start + step, first + shape[0])))
        blocks = quantize(values, "e4m3", (TILE, TILE), power_of_two) if item.rounded else None
        if blocks and item.dtype == FP8:
            yield from zip(names, (blocks.codes, blocks.scale), strict=True)
        else:
            yield names[0], (blocks.dequantize() if blocks else values).to(DTYPES[item.dtype])
