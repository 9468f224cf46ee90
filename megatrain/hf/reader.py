"""Reads any rectangle of our tensors out of a Hugging Face folder."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatrain.errors import UserError
from megatrain.files import expand_home, read_json
from megatrain.hf.config import INDEX, KIMI, read_architecture, read_model_config, read_quantization
from megatrain.hf.names import (
    FP4,
    FP8,
    SCALES,
    VLLM_FP4_SCALES,
    PublishedTensor,
    copies,
    model_shapes,
    parts,
    placeholders,
    skeleton,
)
from megatrain.model.pieces import Piece, PieceReader
from megatrain.quant import unpack_mxfp4
from megatrain.quant.formats import decode
from megatrain.schema.precision import PrecisionConfig
from megatrain.spec.sizes import TILE

PLAIN = ("F32", "BF16", "F16")
# Tables that some releases carry, such as Moonlight and Kimi-K2. Every loader computes them from the config instead.
DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
MAPPED_BYTES = 1 << 26  # Opening a file parses its whole header, but an open one keeps what was read in memory.


class _Header(NamedTuple):
    file: Path
    key: str
    dtype: str
    shape: tuple[int, ...]


class HfReader(PieceReader):
    """Checks that the folder holds exactly its config's tensors, less any MTP modules that are wholly absent.

    `config` and `shapes` cover what is there, and `precision` is the format that it is stored in.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = expand_home(folder)
        self._open, self._mapped = cache(_open), 0
        stated, quantization = read_model_config(self.folder), read_quantization(self.folder)
        self._kind, self._headers = read_architecture(self.folder), _read_headers(self.folder)
        for name in list(self._headers) if self._kind == KIMI else ():  # transformers saves dense MLPs under this name
            if ".block_sparse_moe." in name and not stated.is_moe(int(name.split(".")[2])):
                self._headers[name.replace(".block_sparse_moe.", ".mlp.")] = self._headers.pop(name)
        blocks = {name.split(".")[2] for name in self._headers if name.startswith("model.layers.")}
        present = [b for b in range(stated.num_hidden_layers, stated.n_blocks) if str(b) in blocks]
        self.config = stated.replace(num_nextn_predict_layers=len(present))
        self.shapes = model_shapes(skeleton(self.config))
        self._check_tensors()
        dtypes = {header.dtype for header in self._headers.values()}
        self.precision = PrecisionConfig(
            recipe="fp4_qat" if FP4 in dtypes else "fp8" if FP8 in dtypes else "bf16" if "BF16" in dtypes else "fp32",
            # With the folder's own kind of scale, quantising its values again gives its codes.
            power_of_two_scales=FP4 in dtypes or FP8 not in dtypes or quantization.get("scale_fmt") == "ue8m0",
            fp4_indexer=quantization.get("indexer_dtype") == "fp4",
        )

    def fill(self, piece: Piece) -> None:
        """Reads just the bytes that the piece needs."""
        self.check(piece)
        whole = parts(piece.name, piece.shape, self.config, self._kind)
        if not whole:
            piece.data.zero_()
        self._fill(piece, whole)

    def _fill(self, piece: Piece, whole: list[PublishedTensor]) -> None:
        end, columns = piece.row + len(piece.data), slice(piece.column, piece.column + piece.data.shape[1])
        touched = [part for part in whole if part.row < end and piece.row < part.row + part.shape[0]]
        for part in touched:
            top, bottom = max(piece.row, part.row), min(end, part.row + part.shape[0])
            values = self._values(part, slice(top - part.row, bottom - part.row), columns)
            piece.data[top - piece.row : bottom - piece.row] = values
            self._mapped += values.nbytes
            if self._mapped > MAPPED_BYTES:
                self._open, self._mapped = cache(_open), 0

    def _values(self, part: PublishedTensor, rows: slice, columns: slice) -> Tensor:
        path, key, dtype, shape = self._headers[part.name]
        file = self._open(path)
        if len(shape) != 2:
            return file.get_tensor(key).reshape(part.shape[0], -1)[rows, columns]
        if dtype in PLAIN:
            return file.get_slice(key)[rows, columns]
        scales = self._headers[part.layout(dtype)[1][0]]
        scale = self._open(scales.file).get_tensor(scales.key)
        if dtype == FP4:
            return unpack_mxfp4(file.get_slice(key)[rows], scale[rows])[:, columns]
        # Blocks start at multiples of 128, however partial the last one is.
        by_row = scale.float()[torch.arange(rows.start, rows.stop) // TILE].repeat_interleave(TILE, 1)
        return decode(file.get_slice(key)[rows, columns], "e4m3").mul_(by_row[:, columns])

    def _check_tensors(self) -> None:
        left = dict(self._headers)

        def take(part: PublishedTensor, quantised: tuple[str, ...] = ()) -> None:
            found = left[part.name].dtype if part.name in left else ""
            for name, dtype, shape in part.layout(found if found in quantised else "F32"):
                if (header := left.pop(name, None)) is None:
                    raise UserError(f"{self.folder} lacks the tensor {name}, which its config.json calls for")
                dtypes = (dtype,) if dtype != "F32" else PLAIN if name == part.name else (*PLAIN, "F8_E8M0")
                if header.shape != shape or header.dtype not in dtypes:
                    raise UserError(
                        f"{name} in {header.file} is {header.dtype} {list(header.shape)}, "
                        f"but config.json calls for {list(shape)} in {' or '.join(dtypes)}"
                    )

        for ours, shape in self.shapes.items():
            for part in parts(ours, shape, self.config, self._kind):
                take(part, (FP8, FP4) if ".experts." in ours else (FP8,) if len(part.stored_shape) == 2 else ())
        for part in placeholders(self.config, self._kind):
            if part.name in left:
                take(part)
        for name, ours in copies(self.config):
            if name in left:  # a copy of a shared tensor; its first rows show whether it was trained apart
                take(part := PublishedTensor(name, 0, self.shapes[ours]))
                shared = self.read(ours, range(min(self.config.vocab, TILE)))
                self._fill(copy := Piece(ours, part.shape, 0, 0, torch.empty_like(shared)), [part])
                if not torch.allclose(copy.data, shared, 0, 0, equal_nan=True):
                    raise UserError(f"{name} in {self.folder} differs from {ours}, but the model shares the two")
        if left:
            raise UserError(
                f"{self.folder} has {len(left)} tensors that its config.json has no place for, "
                f"such as {', '.join(sorted(left)[:3])}"
            )


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is missing, truncated or not a safetensors file: {error}") from None


def _read_headers(folder: Path) -> dict[str, _Header]:
    files = ["model.safetensors"]
    if not (folder / files[0]).exists():  # transformers prefers the single file too
        if not (folder / INDEX).exists():
            raise UserError(f"{folder} has no weights: neither {files[0]} nor {INDEX} is in it")
        if not isinstance(listed := read_json(folder / INDEX).get("weight_map"), dict):
            raise UserError(f"{folder / INDEX} has no weight_map")
        files = sorted({Path(str(name)).name for name in listed.values()})
    headers: dict[str, _Header] = {}
    for path in (folder / name for name in files):
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118
                if name.endswith(DERIVED):
                    continue
                if name in headers:
                    raise UserError(f"{name} is in both {headers[name].file} and {path}")
                stored = file.get_slice(name)
                headers[name] = _Header(path, name, stored.get_dtype(), tuple(stored.get_shape()))
    # FP4 scales also go by vLLM's name for them, and by DeepSeek-V4's.
    for name in [name for name, header in headers.items() if header.dtype == FP4]:
        for other in (name + VLLM_FP4_SCALES, name.removesuffix("weight") + "scale"):
            if other in headers and name + SCALES not in headers:
                headers[name + SCALES] = headers.pop(other)
    return headers
