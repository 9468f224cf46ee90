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
from megatrain.files import safetensors_header
from megatrain.hf.config import ARCHITECTURES, CONFIG, INDEX, OWN, V2, nearest_architecture, published_config
from megatrain.hf.engines import engine_limits
from megatrain.hf.formats import (
    DTYPES,
    FP4_FORMATS,
    MXFP4,
    QUANTISED_FORMATS,
    StoredTensor,
    choose_formats,
    quantization_config,
)
from megatrain.hf.names import BIAS, FP4, FP4_BLOCK, FP8, model_shapes, skeleton
from megatrain.hf.rotary import Read, read_interleaved
from megatrain.quant import pack_mxfp4, quantize, unpack_mxfp4
from megatrain.schema.precision import PrecisionConfig
from megatrain.spec.sizes import TILE

CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class Written:
    tensors: int
    bytes: int
    shards: int
    architecture: str
    notes: list[str]


def _choose_architecture(config: ModelConfig, read: Read, format: str) -> tuple[str, list[str]]:
    kind, obstacles = nearest_architecture(config.replace(rope_interleave=True))
    blocks, experts = range(config.first_k_dense_replace, config.n_blocks), range(config.n_routed_experts)
    if kind == V2 and any(read(f"layers.{block}.mlp.gate.{BIAS}", experts).any() for block in blocks):
        obstacles.append("a router bias (see train.bias_update_speed) under model.scoring_func=softmax")
    has_fp4_experts = format in FP4_FORMATS and blocks
    if has_fp4_experts and (config.hidden_size % FP4_BLOCK or config.moe_intermediate_size % FP4_BLOCK):
        obstacles.append("FP4 experts whose sides are not multiples of 32")
    if not obstacles:
        return kind, []
    return OWN, [
        f"only megatrain can load this folder: transformers' {ARCHITECTURES[kind]} lacks {', '.join(obstacles)}"
    ]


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
    items, more_notes = choose_formats(config, kind, format, precision.recipe)
    tree = published_config(config, kind) | settings
    power_of_two = precision.power_of_two_scales or format in FP4_FORMATS
    shards, room, total, weight_map = list[list[StoredTensor]](), -1, 0, dict[str, str]()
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
        tree["quantization_config"] = quantization_config(items, config, format, power_of_two)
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


def _write_shard(file: BinaryIO, items: list[StoredTensor], read: Read, power_of_two: bool) -> list[str]:
    """Returns the names."""
    entries = (entry for item in items for entry in item.entries())
    head, cursors = safetensors_header(sorted(entries, key=lambda entry: -DTYPES[entry[1]].itemsize), {"format": "pt"})
    file.write(head)
    for item in items:
        for name, chunk in _chunks(item, read, power_of_two):
            file.seek(cursors[name])
            cursors[name] += file.write(chunk.flatten().view(torch.uint8).numpy().data)
    return list(cursors)


def _chunks(item: StoredTensor, read: Read, power_of_two: bool) -> Iterator[tuple[str, Tensor]]:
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
