"""Lists the arrays of a Hugging Face folder from the headers of its safetensors files, and maps one when it is read."""

import json
import math
import mmap
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatrain.errors import UserError
from megatrain.export_formats import EXPORT_FORMATS, SCALE_SUFFIX
from megatrain.files import read_json
from megatrain.hf.config import INDEX
from megatrain.hf.storage import DTYPE_OF, E8M0, TORCH_DTYPES
from megatrain.recipes import MXFP4
from megatrain.spec.family import Family

SINGLE_FILE = "model.safetensors"
# Tables that some releases carry, such as Moonlight and Kimi-K2. Every loader computes them from the config instead.
_ROTARY_TABLES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


class ArrayHeader(NamedTuple):
    """Where one array lies, and what its file says of it."""

    file: Path
    file_state: tuple[int, int]
    """The `_state_of` the file when its header was read."""
    offset: int
    """Of the array's first byte in the file."""
    dtype: str
    shape: tuple[int, ...]

    def mapped(self) -> Tensor:
        """The array on a memory map of its own. Only the pages in use are read, and they are freed with the tensor.

        The library maps a whole file, and keeps every page that was read until the file is closed. To open the file
        again, it would parse the whole header again.
        """
        dtype, count = TORCH_DTYPES[self.dtype], math.prod(self.shape)
        lead = self.offset % mmap.ALLOCATIONGRANULARITY  # a map has to start at a page
        size = lead + count * dtype.itemsize
        try:
            with self.file.open("rb") as file:
                if _state_of(file) != self.file_state:
                    raise UserError(f"{self.file} has changed while it was being read; run the command again")
                memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=self.offset - lead)
        except OSError as error:
            raise UserError(f"cannot read {self.file}: {error.strerror}") from None
        return torch.frombuffer(memory, dtype=dtype, offset=lead).view(self.shape)


def _state_of(file: BinaryIO) -> tuple[int, int]:
    """Its size and the time of its last change. The same model, exported again, has the same size."""
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _arrays_in(path: Path) -> dict[str, ArrayHeader]:
    """The arrays of one file, by their names there. The library checks the header, but does not give its offsets."""
    try:
        with safe_open(path, "pt") as checked, path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            names, data_start, state = checked.keys(), file.tell(), _state_of(file)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is missing, truncated or not a safetensors file: {error}") from None
    arrays = {}
    for name in names:
        entry = entries[name]
        offset = data_start + entry["data_offsets"][0]
        arrays[name] = ArrayHeader(path, state, offset, entry["dtype"], tuple(entry["shape"]))
    return arrays


def read_headers(folder: Path, family: Family) -> dict[str, ArrayHeader]:
    """Every array of the folder but those that are never read, with the family's usual name and shape."""
    headers: dict[str, ArrayHeader] = {}
    for path in _weight_files(folder):
        for name, header in _arrays_in(path).items():
            if name.endswith(_ROTARY_TABLES) or name.startswith(family.unread_prefixes):
                continue
            if name in headers:
                raise UserError(f"{name} is in both {headers[name].file} and {path}")
            headers[name] = header
    for name in list(headers):
        header = headers.pop(name)
        headers[family.usual_name(name)] = header._replace(shape=family.usual_shape(name, header.shape))
    _rename_packed_weights(headers)
    _rename_fp4_scales(headers)
    return headers


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():  # transformers too prefers it to an index
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).exists():
        raise UserError(f"{folder} has no weights: neither {SINGLE_FILE} nor {INDEX} is in it")
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{folder / INDEX} has no weight_map")
    return [folder / name for name in sorted({Path(str(listed)).name for listed in weight_map.values()})]


def _rename_packed_weights(headers: dict[str, ArrayHeader]) -> None:
    """compressed-tensors has the same bytes for an MXFP4 matrix and its scales as we do, but calls both unsigned."""
    for codes in [name for name, header in headers.items() if name.endswith(".weight_packed") and header.dtype == "U8"]:
        matrix = codes.removesuffix("_packed")
        if matrix not in headers and (scales := headers.get(f"{matrix}_scale")) and scales.dtype == "U8":
            headers[matrix] = headers.pop(codes)._replace(dtype=DTYPE_OF[MXFP4])
            headers[f"{matrix}_scale"] = scales._replace(dtype=E8M0)


def _rename_fp4_scales(headers: dict[str, ArrayHeader]) -> None:
    """Gives the scales of FP4 matrices the usual name. They may have any export format's, or DeepSeek-V4's."""
    suffixes = [format.fp4_scale_suffix for format in EXPORT_FORMATS.values()]
    for matrix in [name for name, header in headers.items() if header.dtype == DTYPE_OF[MXFP4]]:
        candidates = [*(matrix + suffix for suffix in suffixes), matrix.removesuffix("weight") + "scale"]
        for name in candidates:
            if name in headers and matrix + SCALE_SUFFIX not in headers:
                headers[matrix + SCALE_SUFFIX] = headers.pop(name)
