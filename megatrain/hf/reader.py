"""Reads any rectangle of our tensors out of a Hugging Face folder, so that each rank reads only its own share.

One of our tensors stacks several published ones. The reader finds those that a rectangle touches, reads those rows and
columns of each, and dequantises them to FP32.
"""

from pathlib import Path

import torch
from torch import Tensor

from megatrain.errors import UserError
from megatrain.export_formats import SCALE_SUFFIX
from megatrain.files import expand_home
from megatrain.hf.config import read_family, read_model_config, read_quantization
from megatrain.hf.headers import ArrayHeader, read_headers
from megatrain.hf.storage import DTYPE_OF, E8M0, file_entries
from megatrain.model.pieces import Piece, PieceReader
from megatrain.quant import unpack_mxfp4
from megatrain.quant.formats import decode
from megatrain.recipes import BF16, FP8_BLOCKS, FP32, INT64, MXFP4, RECIPES, Format
from megatrain.schema.precision import PrecisionConfig
from megatrain.spec.family import Family, PublishedTensor, Settings
from megatrain.spec.layer import LAYER_KINDS
from megatrain.spec.parameters import DistinctIds
from megatrain.spec.sizes import TILE

PLAIN_DTYPES = ("F32", "BF16", "F16")
ID_DTYPES = ("I64", "I32")


class HfReader(PieceReader):
    """An open Hugging Face folder.

    Opening checks that it holds exactly the tensors of its config, less any MTP modules that are wholly absent.
    `config` and `shapes` cover what is there, and `precision` is the recipe that runs the weights as they are stored.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = expand_home(folder)
        stated = read_family(self.folder)(read_model_config(self.folder))
        quantization = read_quantization(self.folder)
        self._headers = read_headers(self.folder, stated)
        self.config = stated.model.replace(num_nextn_predict_layers=self._count_mtp_modules(stated))
        self._family = type(stated)(self.config)
        self.shapes = {name: parameter.shape for name, parameter in self._family.spec.parameters.items()}
        self._check_tensors()
        self.precision = self._stored_precision(quantization)

    def fill(self, piece: Piece) -> None:
        """Sets the piece's values, reading just the bytes that it needs. A tensor that the family lacks is zero."""
        self.check(piece)
        stack = self._family.published_tensors[piece.name]
        if not stack:
            piece.data.zero_()
        piece_end = piece.row + len(piece.data)
        columns = slice(piece.column, piece.column + piece.data.shape[1])
        for tensor in stack:
            top, bottom = max(piece.row, tensor.first_row), min(piece_end, tensor.rows.stop)
            if top >= bottom:
                continue
            values = self._read_values(tensor, slice(top - tensor.first_row, bottom - tensor.first_row), columns)
            piece.data[top - piece.row : bottom - piece.row] = values

    def _read_values(self, tensor: PublishedTensor, rows: slice, columns: slice) -> Tensor:
        """These rows and columns of a published tensor, dequantised. A vector counts as a single column."""
        header = self._headers[tensor.name]
        stored = header.mapped().view(tensor.shape[0], -1)
        if header.dtype in PLAIN_DTYPES + ID_DTYPES:
            return stored[rows, columns]
        scales = self._headers[tensor.name + SCALE_SUFFIX].mapped()
        if header.dtype == DTYPE_OF[MXFP4]:
            return unpack_mxfp4(stored[rows], scales[rows])[:, columns]
        # Blocks start at multiples of 128, however partial the last one is.
        scale_of_value = scales.float()[torch.arange(rows.start, rows.stop) // TILE].repeat_interleave(TILE, 1)
        return decode(stored[rows, columns], "e4m3").mul_(scale_of_value[:, columns])

    def _count_mtp_modules(self, stated: Family) -> int:
        """How many of the MTP modules that the config states have any tensor in the folder."""
        blocks = range(stated.model.num_hidden_layers, stated.model.n_blocks)
        prefixes = [stated.published_name(f"layers.{block}") + "." for block in blocks]
        return sum(any(name.startswith(prefix) for name in self._headers) for prefix in prefixes)

    def _stored_precision(self, quantization: Settings) -> PrecisionConfig:
        """The recipe of the folder's narrowest tensors. FP16 runs as FP32."""
        dtypes = {header.dtype for header in self._headers.values()}
        narrowest = next((format for format, dtype in DTYPE_OF.items() if dtype in dtypes), FP32)
        if narrowest == MXFP4 and not quantization:  # the rest was never FP8, and BF16 holds FP4's values exactly
            narrowest = BF16
        recipe = next(recipe for recipe in RECIPES.values() if recipe.expert_weights == narrowest)
        # With the folder's own kind of scale, quantising its values again gives its codes.
        power_of_two_scales = narrowest != FP8_BLOCKS or quantization.get("scale_fmt") == "ue8m0"
        layer_keys: Settings = {}
        for kind in LAYER_KINDS:
            layer_keys |= kind.read_quantization_config(quantization)
        return PrecisionConfig(recipe=recipe.name, power_of_two_scales=power_of_two_scales, **layer_keys)

    def _check_tensors(self) -> None:
        """Raises UserError unless each tensor of the model is in the folder, and each array there has a place."""
        family, unclaimed = self._family, dict(self._headers)
        for name, stack in family.published_tensors.items():
            parameter = family.spec.parameters[name]
            quantised = (FP8_BLOCKS, MXFP4) if parameter.experts else (FP8_BLOCKS,)
            for tensor in stack:
                if isinstance(parameter.init, DistinctIds):
                    self._claim(tensor, unclaimed, plain=INT64)
                    self._check_ids(tensor, parameter.init.below)
                else:
                    self._claim(tensor, unclaimed, quantised if tensor.is_stored_as_matrix else ())
        # A folder may leave out the empty tensors and the copies.
        for tensor in family.empty_tensors():
            if tensor.name in unclaimed:
                self._claim(tensor, unclaimed)
        for copy, name in family.repeated_tensors():
            if copy.name in unclaimed:
                self._claim(copy, unclaimed)
                self._check_copy(copy, name)
        if unclaimed:
            raise UserError(
                f"{self.folder} has {len(unclaimed)} tensors that its config.json has no place for, "
                f"such as {', '.join(sorted(unclaimed)[:3])}"
            )

    def _claim(
        self,
        tensor: PublishedTensor,
        unclaimed: dict[str, ArrayHeader],
        quantised: tuple[Format, ...] = (),
        plain: Format = FP32,
    ) -> None:
        """Checks the tensor's arrays, and takes them out of `unclaimed`. Its format is `plain` or `quantised`."""
        found = unclaimed[tensor.name].dtype if tensor.name in unclaimed else None
        format = next((format for format in quantised if DTYPE_OF[format] == found), plain)
        for entry in file_entries(tensor, format):
            header = unclaimed.pop(entry.name, None)
            if header is None:
                raise UserError(f"{self.folder} lacks the tensor {entry.name}, which its config.json calls for")
            dtypes: tuple[str, ...] = ID_DTYPES if format == INT64 else (entry.dtype,)
            if entry.dtype == DTYPE_OF[FP32]:  # narrower floats serve too, and for scales, bare powers of two
                dtypes = (*PLAIN_DTYPES, E8M0) if format.quantized else PLAIN_DTYPES
            if header.shape != entry.shape or header.dtype not in dtypes:
                raise UserError(
                    f"{entry.name} in {header.file} is {header.dtype} {list(header.shape)}, "
                    f"but config.json calls for {list(entry.shape)} in {' or '.join(dtypes)}"
                )

    def _check_ids(self, table: PublishedTensor, below: int) -> None:
        """Refuses a table with an id that is out of range. A row may repeat an id, as transformers allows."""
        least, most = map(int, self._read_values(table, slice(None), slice(None)).aminmax())
        if least < 0 or most >= below:
            raise UserError(
                f"{table.name} in {self.folder} has ids from {least} to {most}, but config.json allows 0 to {below - 1}"
            )

    def _check_copy(self, copy: PublishedTensor, name: str) -> None:
        """Refuses a copy of our tensor `name` that was trained apart from it. Its first rows are enough to tell."""
        rows = min(copy.shape[0], TILE)
        values = self._read_values(copy, slice(0, rows), slice(0, copy.shape[1])).float()
        if not torch.allclose(values, self.read(name, range(rows)), rtol=0, atol=0, equal_nan=True):
            raise UserError(f"{copy.name} in {self.folder} differs from {name}, but the model shares the two")
