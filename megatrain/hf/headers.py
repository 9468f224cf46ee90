"""Lists the arrays of a Hugging Face folder from the headers of its safetensors files, without reading any values."""

from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from megatrain.errors import UserError
from megatrain.export_formats import EXPORT_FORMATS, SCALE_SUFFIX
from megatrain.files import read_json
from megatrain.hf.config import INDEX
from megatrain.hf.storage import DTYPE_OF, E8M0
from megatrain.recipes import MXFP4
from megatrain.spec.family import Family

SINGLE_FILE = "model.safetensors"
# Tables that some releases carry, such as Moonlight and Kimi-K2. Every loader computes them from the config instead.
_ROTARY_TABLES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


class ArrayHeader(NamedTuple):
    """Where one array lies, and what its file says of it."""

    file: Path
    key: str
    """Its name in that file, which need not be the usual one."""
    dtype: str
    shape: tuple[int, ...]


def open_safetensors(path: Path) -> Any:
    """The file, mapped into memory. Raises UserError if it cannot be."""
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is missing, truncated or not a safetensors file: {error}") from None


def read_headers(folder: Path, family: Family) -> dict[str, ArrayHeader]:
    """Every array of the folder but those that are never read, with the family's usual name and shape."""
    headers: dict[str, ArrayHeader] = {}
    for path in _weight_files(folder):
        with open_safetensors(path) as file:
            for name in file.keys():  # noqa: SIM118
                if name.endswith(_ROTARY_TABLES) or name.startswith(family.unread_prefixes):
                    continue
                if name in headers:
                    raise UserError(f"{name} is in both {headers[name].file} and {path}")
                array = file.get_slice(name)
                headers[name] = ArrayHeader(path, name, array.get_dtype(), tuple(array.get_shape()))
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
