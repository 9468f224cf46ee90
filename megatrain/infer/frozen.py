"""Loads a model that only runs forward, for `eval` and `generate`.

It is the model of training, on the same layers and kernels, but without master weights: each linear layer holds only
its working copy, in the format that its GEMM multiplies. Routed experts that were trained in FP4 stay packed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from megatrain.errors import UserError
from megatrain.infer.saved import SavedModel
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.emulation import values_of
from megatrain.kernels.operands import Operand, QuantizedTensor
from megatrain.kernels.torch_private import allocate
from megatrain.model import Model
from megatrain.model.pieces import Piece
from megatrain.precision import Linear, Precision
from megatrain.precision.backends import hands_over_scales, triton_obstacle
from megatrain.precision.choice import checked_backend
from megatrain.precision.decoding import BlockedWeight, DecodingLayers, PlainWeight
from megatrain.precision.interfaces import LinearLayer
from megatrain.quant import pack_mxfp4
from megatrain.recipes import MXFP4
from megatrain.schema.precision import PrecisionConfig
from megatrain.spec.model import EMBEDDING, model_spec

CHUNK_VALUES = 1 << 26
"""The most values of a layer's experts that are read in FP32 at once, unless a single expert has more."""


class _FrozenPrecision(Precision):
    """The working copies are all that there is of the weights, and nothing is counted."""

    def working_copy(self, layer: LinearLayer, backward: bool) -> Operand:
        if layer.pinned is None:  # a layer wants the values of a blocked weight, so they take its place
            blocked = layer.for_decoding
            assert isinstance(layer, Linear) and isinstance(blocked, BlockedWeight)
            _hold(layer, _cast(layer.kernels, blocked.to_dense()))
        assert layer.pinned is not None
        return layer.pinned

    def watches(self, layer: LinearLayer, backward: bool) -> bool:
        return False


@torch.no_grad()
def load_frozen(
    saved: SavedModel,
    device: torch.device,
    recipe: str | None,
    held: Iterable[int] | None = None,
    masks_documents: bool = False,
    generates: bool = False,
) -> Model:
    """Reads the `held` units of a saved model (by default all of them), one tensor at a time.

    Without a `recipe`, the weights have the values that training's GEMMs saw, whichever recipe then runs.
    `masks_documents` adds masked attention to the self-check. `generates` readies it for passes of a few tokens.
    """
    settings = _settings(saved, device, recipe, masks_documents)
    precision = _FrozenPrecision(settings, device)
    trained = None
    if recipe is None and settings.formats != saved.precision.formats:
        trained = Precision(saved.precision.replace(backend="torch"), device)
        if trained.recipe.qat:  # every recipe's kernels can multiply by packed weights
            precision.recipe = replace(precision.recipe, expert_weights=trained.recipe.expert_weights)
    if generates and device.type == "cpu" and settings.backend != "triton" and precision.dtype == torch.float32:
        precision.layers = DecodingLayers(precision.plain_kernels)
    with torch.device("meta"):
        model = Model(saved.model, precision, held).requires_grad_(False)
    for prefix, module in model.named_modules():
        if isinstance(module, Linear):
            _load_linear(saved, module, trained, model.holds_head and module is model.head)
            continue
        allocate(module, device, recurse=False)
        for name, tensor in chain(module.named_parameters(prefix, False), module.named_buffers(prefix, False)):
            saved.tensors.fill(Piece(name, tuple(tensor.shape), 0, 0, tensor.view(len(tensor), -1)))
            _check_finite(saved, name, tensor)
    if generates:  # a module finds its children and tensors by a Python call, unless they are plain attributes too
        for module in model.modules():
            vars(module).update(chain(module.named_children(), module.named_parameters(recurse=False)))
    return model.eval()


def _settings(saved: SavedModel, device: torch.device, recipe: str | None, masks_documents: bool) -> PrecisionConfig:
    """The settings to run with, on a back end that has passed its self-check.

    Without a `recipe`, they have the nearest to the model's own that need not be emulated, which would only cost time.
    """
    settings = saved.precision.replace(recipe=recipe or saved.precision.recipe)
    if recipe is not None and settings.formats.qat:  # as in an export, other layers keep the formats of their training
        for layer in model_spec(saved.model).layers:
            settings = settings.replace(
                **layer.read_quantization_config(layer.write_quantization_config(saved.precision))
            )
    if recipe is not None or settings.backend == "triton":
        return checked_backend(settings, saved.model, device, masks_documents)
    if device.type != "cuda":
        return settings.replace(recipe="fp32")
    unquantized = settings.formats.unquantized.name
    is_emulated = settings.formats.microscaled and not hands_over_scales(settings, device)
    if is_emulated or triton_obstacle(device, settings.formats):
        settings = settings.replace(recipe=unquantized)
    settings = checked_backend(settings, saved.model, device, masks_documents)
    return settings if settings.backend == "triton" else settings.replace(recipe=unquantized)


def _load_linear(saved: SavedModel, layer: Linear, trained: Precision | None, is_head: bool) -> None:
    parts, size = _read_parts(saved, layer, trained), layer.by_expert(layer.weight).shape[1:]
    is_blocked = _needs_decoding_weight(layer) and BlockedWeight.suits(*size)
    if is_blocked and layer.name != EMBEDDING.removesuffix(".weight"):
        layer.for_decoding = BlockedWeight(part.data for part in parts)
        layer.weight = nn.Parameter(torch.tensor(torch.nan).expand(layer.weight.shape), requires_grad=False)
        return
    _hold(layer, weight := _joined(parts, layer.experts))
    if is_blocked and is_head:  # a tied head is held twice, since the embedding cannot look up a packed matrix's rows
        layer.for_decoding = BlockedWeight([weight.data])


def _hold(layer: Linear, weight: QuantizedTensor) -> None:
    layer.pinned = Operand(layer.kernels.for_decoding(weight), None)
    layer.weight = nn.Parameter(weight.data.flatten(0, 1), requires_grad=False)
    if _needs_decoding_weight(layer):
        layer.for_decoding = PlainWeight(weight.data)


def _read_parts(saved: SavedModel, layer: Linear, trained: Precision | None) -> Iterator[QuantizedTensor]:
    """The layer's working copy, first rounded as `trained` does. Only a few experts are ever in FP32 at once."""
    experts, rows, columns = layer.by_expert(layer.weight).shape
    step = max(1, CHUNK_VALUES // (rows * columns))
    for start in range(0, experts, step):
        master = saved.tensors.read(f"{layer.name}.weight", range(start * rows, min(start + step, experts) * rows))
        master = master.view(-1, rows, columns).to(layer.precision.device)
        _check_finite(saved, layer.name, master)
        yield _working_copy(layer, master, trained)


def _joined(parts: Iterable[QuantizedTensor], experts: int) -> QuantizedTensor:
    whole, start = None, 0
    for part in parts:
        stop = start + len(part.data)
        if whole is None:
            scale = None if part.scale is None else part.scale.new_empty(experts, *part.scale.shape[1:])
            whole = part._replace(data=part.data.new_empty(experts, *part.data.shape[1:]), scale=scale)
        whole.data[start:stop] = part.data
        if whole.scale is not None and part.scale is not None:
            whole.scale[start:stop] = part.scale
        start = stop
    assert whole is not None
    return whole


def _stays_packed(layer: Linear) -> bool:
    return layer.routed and layer.precision.recipe.expert_weights == MXFP4


def _needs_decoding_weight(layer: Linear) -> bool:
    return isinstance(layer.precision.layers, DecodingLayers) and not _stays_packed(layer)


def _working_copy(layer: Linear, master: Tensor, trained: Precision | None) -> QuantizedTensor:
    if _stays_packed(layer):
        return QuantizedTensor(*pack_mxfp4(master), MXFP4)
    if trained:
        master = values_of(_cast(trained.plain_kernels if layer.protected else trained.kernels, master)).float()
    return _cast(layer.kernels, master)


def _cast(kernels: TorchKernels, master: Tensor) -> QuantizedTensor:
    rows = kernels.cast_weight(master, backward=False).rows
    assert rows is not None
    return rows


def _check_finite(saved: SavedModel, name: str, values: Tensor) -> None:
    if not values.sum().isfinite():
        raise UserError(f"{name} in {saved.path} is not finite, so the weights are damaged; try an earlier checkpoint")
