"""A model that only runs forward: each weight is held once, in the format of its products."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.errors import UserError
from megatrain.infer.saved import SavedModel
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.emulation import values_of
from megatrain.kernels.operands import Operand, QuantizedTensor
from megatrain.kernels.torch_private import allocate
from megatrain.model import Model
from megatrain.model.pieces import Piece
from megatrain.precision import Linear, Precision, RMSNorm
from megatrain.precision.backends import triton_obstacle
from megatrain.precision.choice import checked_backend
from megatrain.precision.fused import FusedLayers
from megatrain.quant import pack_mxfp4
from megatrain.schema.precision import PrecisionConfig

CHUNK_VALUES = 1 << 26


class _FrozenPrecision(Precision):
    def working_copy(self, layer: Linear, backward: bool) -> Operand:
        assert layer.pinned is not None
        return layer.pinned


class _PlainLayers(FusedLayers):
    """FP32 layers in the fewest operations. With a few tokens, calling an operation costs more than its arithmetic."""

    def __init__(self) -> None:
        self.matrices: dict[Linear, tuple[Tensor, ...]] = {}  # [in, out] for each expert

    def linear(self, x: Tensor, layer: Linear, norm: RMSNorm | None) -> Tensor:
        return torch.mm(x if norm is None else norm.forward(x), self.matrices[layer][0])

    def mlp(self, x: Tensor, gate_up: Linear, down: Linear, norm: RMSNorm | None) -> Tensor:
        return torch.mm(_swiglu(self.linear(x, gate_up, norm)), self.matrices[down][0])

    def experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Linear, down: Linear, assignments: int
    ) -> Tensor:
        if gate_up.precision.fp4:  # packed weights need their own product
            return super().experts(x, ids, weights, gate_up, down, assignments)
        if x.shape[0] == 1:  # nothing to sort
            own, first, second = ids.tolist()[0], self.matrices[gate_up], self.matrices[down]
            h = _swiglu(torch.cat([torch.mm(x, first[e]) for e in own])).chunk(len(own))
            return torch.mm(weights, torch.cat([torch.mm(row, second[e]) for row, e in zip(h, own, strict=True)]))
        chosen, order = ids.flatten().sort()
        counts = Counter(chosen.tolist())

        def product(rows: Tensor, layer: Linear) -> Tensor:
            matrices, groups = self.matrices[layer], rows.split_with_sizes(list(counts.values()))
            return torch.cat([torch.mm(group, matrices[e]) for e, group in zip(counts, groups, strict=True)])

        y = product(_swiglu(product(x.index_select(0, order.floor_divide(ids.shape[1])), gate_up)), down)
        unsorted = torch.empty_like(y).index_copy_(0, order, y)
        return torch.bmm(weights.unsqueeze(1), unsorted.view(*ids.shape, -1)).squeeze(1)


def _swiglu(h: Tensor) -> Tensor:
    gate, up = h.chunk(2, 1)
    return F.silu(gate).mul_(up)


def _plain_norm(floor: Tensor, gain: Tensor, x: Tensor) -> Tensor:
    """x / sqrt(mean x² + ε) is √d · x / hypot(‖x‖, √(d·ε)), which takes four operations."""
    return x.div(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor)).mul_(gain)


def _settings(saved: SavedModel, device: torch.device, recipe: str | None, masks_documents: bool) -> PrecisionConfig:
    """With a checked back end. Without a `recipe`, the nearest to the model's own that need not be emulated."""
    settings = saved.precision.replace(recipe=recipe or saved.precision.recipe)
    if recipe == "fp4_qat":  # as in an export, an indexer stays in the format that it trained in
        settings = settings.replace(fp4_indexer=saved.precision.rounds_indexer)
    if recipe is not None or settings.backend == "triton":
        return checked_backend(settings, saved.model, device, masks_documents)
    if device.type != "cuda":
        return settings.replace(recipe="fp32")
    without_fp8 = "fp32" if settings.recipe == "fp32" else "bf16"
    if triton_obstacle(device, fp8=True):
        settings = settings.replace(recipe=without_fp8)
    settings = checked_backend(settings, saved.model, device, masks_documents)
    return settings if settings.backend == "triton" else settings.replace(recipe=without_fp8)


def _finite(saved: SavedModel, name: str, values: Tensor) -> Tensor:
    if not values.sum().isfinite():
        raise UserError(f"{name} in {saved.path} is not finite, so the weights are damaged; try an earlier checkpoint")
    return values


def _cast(kernels: TorchKernels, weight: Tensor) -> QuantizedTensor:
    rows = kernels.cast_weight(weight, backward=False).rows
    assert rows is not None
    return rows


def _read_weight(saved: SavedModel, layer: Linear, trained: Precision | None) -> QuantizedTensor:
    """The working copy, first rounded as `trained` does. Only a few experts are ever in FP32 at once."""
    experts, rows, columns = layer.by_expert(layer.weight).shape
    step, whole = max(1, CHUNK_VALUES // (rows * columns)), list[Tensor]()
    for start in range(0, experts, step):
        weight = saved.tensors.read(f"{layer.name}.weight", range(start * rows, min(start + step, experts) * rows))
        weight = _finite(saved, layer.name, weight.view(-1, rows, columns).to(layer.precision.device))
        packed = layer.routed and layer.precision.fp4
        if trained and not packed:
            weight = values_of(_cast(trained.plain_kernels if layer.protected else trained.kernels, weight)).float()
        parts = pack_mxfp4(weight) if packed else [part for part in _cast(layer.kernels, weight) if part is not None]
        whole = whole or [part.new_empty(experts, *part.shape[1:]) for part in parts]
        for total, part in zip(whole, parts, strict=True):
            total[start : start + step] = part
    return QuantizedTensor(*whole)


@torch.no_grad()
def load_frozen(
    saved: SavedModel,
    device: torch.device,
    recipe: str | None,
    held: Iterable[int] | None = None,
    masks_documents: bool = False,
) -> Model:
    """Reads the held units, one tensor at a time. `masks_documents` adds masked attention to the self-check.

    Without a `recipe`, the weights have the values that training's products saw, whichever recipe then runs.
    """
    settings, trained = _settings(saved, device, recipe, masks_documents), None
    if recipe is None and settings.recipe != saved.precision.recipe:
        trained = Precision(saved.precision.replace(backend="torch"), device)
    precision, plain = _FrozenPrecision(settings, device), _PlainLayers()
    precision.fp4 = (trained or precision).fp4
    if settings.recipe == "fp32" and settings.backend != "triton":
        precision.layers = plain
    with torch.device("meta"):
        model = Model(saved.model, precision, held).requires_grad_(False)
    for prefix, module in model.named_modules():
        if isinstance(module, Linear):
            weight = _read_weight(saved, module, trained)
            module.pinned, module.weight = Operand(weight, None), nn.Parameter(weight.data.flatten(0, 1), False)
            plain.matrices[module] = weight.data.mT.unbind()
            continue
        allocate(module, device, recurse=False)
        for name, tensor in chain(module.named_parameters(prefix, False), module.named_buffers(prefix, False)):
            saved.tensors.fill(Piece(name, tuple(tensor.shape), 0, 0, tensor.view(len(tensor), -1)))
            _finite(saved, name, tensor)
        if isinstance(module, RMSNorm) and precision.layers is plain:
            root = len(module.weight) ** 0.5
            floor = torch.tensor(root * module.eps**0.5, device=device)
            module.forward = partial(_plain_norm, floor, root * module.weight)  # type: ignore[method-assign]
    return model.eval()
