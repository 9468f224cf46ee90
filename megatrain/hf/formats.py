"""Chooses the number format of each tensor of an export.

`--format` says what the user wants. A matrix still stays in BF16 where its spec says so, or where transformers, vLLM or
SGLang would misread it in FP8. In a quantised export it then holds the rounded values that training saw. The rules for
the engines are read from the source of vLLM 0.36 and SGLang 1.0; neither engine has been run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from megatrain.export_formats import SCALE_SUFFIX, ExportFormat
from megatrain.hf.storage import FileEntry, file_entries
from megatrain.recipes import FP8_BLOCKS, FP32, INT64, MXFP4, Format, Recipe
from megatrain.spec.family import Family, PublishedTensor
from megatrain.spec.parameters import ComputeFormat, DistinctIds, Exported, ParameterSpec
from megatrain.spec.sizes import TILE


@dataclass(frozen=True)
class StoredTensor:
    """A published tensor, with all that the writer needs to make its bytes."""

    published: PublishedTensor
    source: ParameterSpec | None
    """Our tensor that has its rows. An empty tensor has none."""
    format: Format
    """In the file."""
    rounded_to_fp4: bool = False
    """Whether its values are first rounded to MXFP4, whichever format then holds them."""
    rounded_to_fp8: bool = False
    """The same for FP8. With both, this rounding comes second."""
    scale_suffix: str = SCALE_SUFFIX

    @property
    def entries(self) -> list[FileEntry]:
        """Its values in the file, and its scales if it has any."""
        return file_entries(self.published, self.format, self.scale_suffix)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)


class FormatChoice:
    """The format of every tensor in the export of one model, which was trained in `recipe`."""

    def __init__(self, family: Family, format: ExportFormat, recipe: Recipe) -> None:
        self._family, self._format, self._recipe = family, format, recipe
        self._misread_in_fp8 = family.misread_in_fp8()
        self.tensors = list(self._all_tensors())
        """In the order in which they are written."""

    def _all_tensors(self) -> Iterator[StoredTensor]:
        parameters = self._family.spec.parameters
        for name, stack in self._family.published_tensors.items():
            yield from self._store(parameters[name], stack)
        for copy, name in self._family.repeated_tensors():
            yield StoredTensor(copy, parameters[name], self._format.dtype)
        for empty in self._family.empty_tensors():
            yield StoredTensor(empty, None, self._format.dtype)

    def _store(self, parameter: ParameterSpec, stack: Sequence[PublishedTensor]) -> list[StoredTensor]:
        """Serving engines stack the same matrices that we do, so all of one stack get the same format."""
        format = self._wanted_format(parameter)
        if format == FP8_BLOCKS and not self._loads_in_fp8(parameter, stack):
            format = self._format.dtype
        trained_in = self._trained_format(parameter) if self._format.weights.quantized else None
        to_fp4 = MXFP4 in (format, trained_in)
        trained_in_fp8 = trained_in is not None and trained_in.element == FP8_BLOCKS.element
        to_fp8 = format == FP8_BLOCKS or (trained_in_fp8 and not to_fp4)
        scale_suffix = self._format.fp4_scale_suffix if format == MXFP4 else SCALE_SUFFIX
        return [StoredTensor(tensor, parameter, format, to_fp4, to_fp8, scale_suffix) for tensor in stack]

    def _wanted_format(self, parameter: ParameterSpec) -> Format:
        """What `--format` and the tensor's spec ask for, before the loaders' limits."""
        if isinstance(parameter.init, DistinctIds):
            return INT64
        if parameter.exported is Exported.FP32 or not parameter.is_optimized:
            return FP32
        if parameter.exported is Exported.UNQUANTISED or parameter.compute is not ComputeFormat.QUANTISED:
            return self._format.dtype
        return self._format.expert_weights if parameter.experts else self._format.weights

    def _trained_format(self, parameter: ParameterSpec) -> Format | None:
        """What the recipe rounds the tensor to. None if recipes leave it alone."""
        if parameter.compute is not ComputeFormat.QUANTISED:
            return None
        return self._recipe.expert_weights if parameter.experts else self._recipe.weights

    def _loads_in_fp8(self, parameter: ParameterSpec, stack: Sequence[PublishedTensor]) -> bool:
        # transformers takes a block's size to be the matrix's size over the number of scales.
        if any(side > TILE and side % TILE for tensor in stack for side in tensor.shape):
            return False
        if parameter.name in self._misread_in_fp8 or not all(tensor.is_stored_as_matrix for tensor in stack):
            return False
        # If the model's width is not a whole number of blocks, the engines' rules would leave next to nothing in FP8.
        if not self._family.loads_elsewhere or self._family.model.hidden_size % TILE:
            return True
        # The engines quantise the input in whole blocks, and each matrix of a stack has to start at a block. So only
        # the last one may end inside a block, and not even that among experts.
        followed = stack if parameter.experts else stack[:-1]
        return parameter.columns % TILE == 0 and all(tensor.shape[0] % TILE == 0 for tensor in followed)

    def unquantised_modules(self) -> set[str]:
        """The published names of the modules that have a matrix without scales. The head is always among them."""
        plain = (tensor.published for tensor in self.tensors if not tensor.format.quantized)
        return {published.module for published in plain if published.is_stored_as_matrix}

    def notes(self) -> Iterator[str]:
        """What the user should know about these formats, and about who can load them."""
        kept_in_bf16 = [
            tensor.published.name
            for tensor in self.tensors
            if tensor.source and not tensor.format.quantized and self._wanted_format(tensor.source).quantized
        ]
        if kept_in_bf16:
            yield f"{len(kept_in_bf16):,} matrices stay in BF16, as transformers, vLLM or SGLang misreads them in FP8"
        if self._format.has_fp4_experts and self._recipe.expert_weights != MXFP4:
            yield "this model had no FP4 training (precision.recipe=fp4_qat), so FP4 costs it more accuracy"
        if self._format.weights.quantized and self._recipe.quantized and self._recipe.weights != self._format.weights:
            yield (
                f"this model trained in {self._recipe.weights}, and the export has {self._format.weights}, so weights "
                "far below the largest in their block round otherwise than in its training"
            )
        if not self._family.loads_elsewhere:
            return
        formats, width = {tensor.format for tensor in self.tensors}, self._family.model.hidden_size
        if FP8_BLOCKS in formats and width % TILE:
            yield f"vLLM and SGLang cannot run FP8 at hidden_size={width}; for them, export in bf16"
        yield from self._family.fp8_limits(kept_in_bf16)
        if MXFP4 in formats:
            yield self._format.fp4_note
            if self._format.sglang_loads:
                yield from self._family.sglang_fp4_limits()
