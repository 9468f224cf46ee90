"""Writes an export's tensors into safetensors files, a few rows at a time, so memory does not grow with the model.

A file's header is known before any value is read. Each run of rows is then read, rounded, and written at its place,
with its scales at theirs.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatrain.files import safetensors_header
from megatrain.hf.formats import StoredTensor
from megatrain.hf.rotary import ReadRows
from megatrain.hf.storage import DTYPE_OF, TORCH_DTYPES
from megatrain.quant import pack_mxfp4, quantize, unpack_mxfp4
from megatrain.recipes import FP8_BLOCKS, MXFP4
from megatrain.spec.parameters import ParameterSpec
from megatrain.spec.sizes import TILE

CHUNK_VALUES = 1 << 18
"""About how many values are read at once. A chunk is at least one row of blocks."""


def write_shards(
    folder: Path, tensors: Sequence[StoredTensor], read: ReadRows, shard_bytes: int, power_of_two_scales: bool
) -> dict[str, str]:
    """Writes the tensors, and returns the index's `weight_map`: the name of the file that has each entry."""
    shards = _fill_shards(tensors, shard_bytes)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_shard(folder / file_name, shard, read, power_of_two_scales)
        weight_map |= {entry.name: file_name for tensor in shard for entry in tensor.entries}
    return weight_map


def _fill_shards(tensors: Sequence[StoredTensor], shard_bytes: int) -> list[list[StoredTensor]]:
    """Divides the tensors, in order. One that is larger than `shard_bytes` gets a shard to itself."""
    shards: list[list[StoredTensor]] = []
    room = 0
    for tensor in tensors:
        if not shards or tensor.nbytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(tensor)
        room -= tensor.nbytes
    return shards


def _write_shard(path: Path, tensors: Sequence[StoredTensor], read: ReadRows, power_of_two_scales: bool) -> None:
    # With the widest dtypes first, every entry is aligned to its own.
    entries = sorted((entry for tensor in tensors for entry in tensor.entries), key=lambda entry: -entry.item_size)
    header, offsets = safetensors_header([(*entry, entry.nbytes) for entry in entries], {"format": "pt"})
    with path.open("wb") as file:
        file.write(header)
        for tensor in tensors:
            for arrays in _chunks(tensor, read, power_of_two_scales):
                for entry, array in zip(tensor.entries, arrays, strict=True):
                    file.seek(offsets[entry.name])
                    offsets[entry.name] += file.write(array.flatten().view(torch.uint8).numpy().data)


def _chunks(tensor: StoredTensor, read: ReadRows, power_of_two_scales: bool) -> Iterator[tuple[Tensor, ...]]:
    """For each run of rows from top to bottom, the arrays to store: one for each of the tensor's `entries`."""
    source, rows = tensor.source, tensor.published.rows
    if source is None:
        return
    if tensor.rounded_to_fp4:
        codes, scales = _expert_in_fp4(source, rows, read)
        if tensor.format == MXFP4:
            yield codes, scales
        else:
            yield _encode(unpack_mxfp4(codes, scales)[:, : source.columns], tensor, power_of_two_scales)
        return
    step = max(1, CHUNK_VALUES // (TILE * source.columns)) * TILE
    for start in range(0, len(rows), step):
        yield _encode(read(source.name, rows[start : start + step]), tensor, power_of_two_scales)


def _expert_in_fp4(source: ParameterSpec, rows: range, read: ReadRows) -> tuple[Tensor, Tensor]:
    """The MXFP4 codes and scales of these rows, which are one matrix of one expert.

    The whole expert is rounded, as in training: a scale depends on its 128 × 128 block, which may span gate and up.
    """
    expert_rows = source.rows // source.experts
    offset = rows.start % expert_rows
    top = rows.start - offset
    codes, scales = pack_mxfp4(read(source.name, range(top, top + expert_rows)))
    own = slice(offset, offset + len(rows))
    return codes[own], scales[own]


def _encode(values: Tensor, tensor: StoredTensor, power_of_two_scales: bool) -> tuple[Tensor, ...]:
    """FP32 rows in the tensor's format: FP8 codes and their scales, or the plain values."""
    if tensor.rounded_to_fp8:
        blocks = quantize(values, "e4m3", (TILE, TILE), power_of_two_scales)
        if tensor.format == FP8_BLOCKS:
            return blocks.codes, blocks.scale
        values = blocks.dequantize()
    return (values.to(TORCH_DTYPES[DTYPE_OF[tensor.format]]),)
