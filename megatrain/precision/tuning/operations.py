"""The operations whose kernels a run chooses, at the sizes of one rank's micro-batch.

They are each GEMM of each shape of weight, attention, and each shape of dense layer. The last is a choice between our
kernels and Transformer Engine, which runs only whole layers.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from megatrain.config import Config
from megatrain.kernels.attention import attention, attention_kernels
from megatrain.kernels.blocked_attention import blocked_attention
from megatrain.kernels.cases.case import random_inputs
from megatrain.kernels.cublaslt import CUBLASLT
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.gemm_variant import GemmShape
from megatrain.kernels.groups import Groups, sort_by_expert
from megatrain.precision.layers import Linear, swiglu_mlp
from megatrain.precision.selfcheck import Shapes, distance, quantised_weights, with_gradients
from megatrain.precision.state import Precision
from megatrain.precision.tuning.checks import Operation, Trial
from megatrain.precision.tuning.table import ATTENTION, GEMM, LAYER, WGRAD, layer_name
from megatrain.schema.model import FULL_ATTENTION
from megatrain.spec.heads import head_sizes
from megatrain.spec.model import model_spec
from megatrain.spec.parameters import Cut
from megatrain.spec.sizes import TILE

MOST_ELEMENTS = 1 << 28
"""Of one operand. A larger GEMM is tried on fewer rows or experts, so that a check's FP32 copies take a few GB."""
GEMM_TOLERANCE, ATTENTION_TOLERANCE = 2e-2, 3e-2


@dataclass(frozen=True)
class GemmOperation(Operation):
    """One of the three GEMMs of a weight, dense or grouped. Its candidates are the Triton back end's variants."""

    kernels: Any  # the Triton back end
    shape: GemmShape
    rows: int
    experts: int
    compiled: bool = False

    @classmethod
    def of(
        cls, kernels: TorchKernels, device: torch.device, shape: GemmShape, rows: int, experts: int, calls: int = 1
    ) -> "GemmOperation":
        """For `rows` in all, which `experts` share. If that is too large, each expert still gets its real share."""
        n, k = shape.n, shape.k
        most_rows = max(TILE, MOST_ELEMENTS // max(n, k) // TILE * TILE)
        tried_experts = max(1, min(experts, MOST_ELEMENTS // (n * k), most_rows * experts // rows))
        tried_rows = max(1, min(most_rows, rows * tried_experts // experts))
        kind, flops = WGRAD if shape.operation == "wgrad" else GEMM, 2 * tried_rows * n * k
        return cls(
            shape.name, kind, flops, calls * rows / tried_rows, device, kernels, shape, tried_rows, tried_experts
        )

    def candidates(self) -> list[str]:
        names = [variant.name for variant in self.kernels.candidates(self.shape)]
        if self.compiled:  # Inductor has rules of its own for `scaled_mm`, which no check here would see
            names = [name for name in names if name != CUBLASLT]
        return list(dict.fromkeys([replace(self.kernels, variants={}).variant(self.shape).name, *names]))

    def is_untried(self, candidate: str) -> bool:
        return self._with(candidate).variant(self.shape).untried

    def describe_size(self) -> list[int]:
        return [self.rows, self.experts]

    def trials(self, candidate: str) -> Iterator[Trial]:
        # Each candidate has inputs of its own. Memory that it fails to write could otherwise hold the right result.
        call, start = self._prepare(zlib.crc32(candidate.encode()), ragged=True)
        kernels, definition = self._with(candidate), TorchKernels(self.kernels.recipe, self.kernels.power_of_two)

        def run(kernels: TorchKernels, accumulate: bool) -> list[Tensor]:
            return [call(kernels, None if start is None else start.clone(), accumulate)]

        def error(found: Sequence[Tensor], accumulate: bool) -> float:
            return _worst_row(found[0], run(definition, accumulate)[0])

        for accumulate in (False,) if start is None else (False, True):
            yield Trial(partial(run, kernels, accumulate), partial(error, accumulate=accumulate), GEMM_TOLERANCE, True)

    def timed_calls(self, candidates: Sequence[str]) -> list[Callable[[], Any]]:
        call, gradient = self._prepare(0, ragged=False)
        return [partial(call, self._with(candidate), gradient, True) for candidate in candidates]

    def _with(self, candidate: str) -> Any:
        return replace(self.kernels, variants={self.shape.name: candidate})

    def _prepare(self, seed: int, ragged: bool) -> tuple[Callable[..., Tensor], Tensor | None]:
        """`call(kernels, out, accumulate)` on random operands; and for wgrad, which alone uses those two, an `out`."""
        kernels, recipe, shape = self.kernels, self.kernels.recipe, self.shape
        random, generator = random_inputs(kernels, self.device)
        assert generator is not None
        groups = self._groups(generator.manual_seed(seed), ragged)
        used_rows = self.rows if groups is None else int(groups.starts[-1])

        def activations(width: int) -> Tensor:
            if groups is None:
                return random(self.rows, width)
            return random(len(groups.slot_of_row), width).masked_fill_(groups.slot_of_row[:, None] < 0, 0)

        master = random(self.experts, shape.n, shape.k, dtype=torch.float32)
        if shape.operation == "wgrad":
            grad = kernels.cast(activations(shape.n), recipe.gradients, True, True).columns
            x = kernels.cast(activations(shape.k), recipe.activations, True, True).columns

            def wgrad(kernels: TorchKernels, out: Tensor, accumulate: bool) -> Tensor:
                kernels.weight_gradient(out, grad, x, groups, accumulate)
                return out

            return wgrad, master.mul_(math.sqrt(self.rows / self.experts))  # as large as what is added to it
        weight, is_dgrad = kernels.cast_weight(master, True), shape.operation == "dgrad"
        if is_dgrad:
            operands = kernels.cast(activations(shape.n), recipe.gradients).rows, weight.columns
        else:
            operands = kernels.cast(activations(shape.k), recipe.activations).rows, weight.rows
        return lambda kernels, *_: kernels.gemm(*operands, groups, is_dgrad)[:used_rows], None

    def _groups(self, generator: torch.Generator, ragged: bool) -> Groups | None:
        """Random routing. If `ragged`, it is skewed and leaves the first expert empty."""
        if not self.shape.grouped:
            return None
        draw = torch.rand(self.rows, 1, device=self.device, generator=generator)
        expert_ids = ((draw.sqrt() if ragged else draw) * self.experts).long().clamp_min(int(ragged))
        return sort_by_expert(expert_ids.clamp_max(self.experts - 1), self.experts, self.rows, TILE)


def _worst_row(found: Tensor, expected: Tensor) -> float:
    """The largest relative error of any row, or NaN. Over a whole large matrix, one wrong tile would hardly show."""
    sizes = expected.float().norm(dim=-1)
    errors = expected.float().sub(found).norm(dim=-1)
    return float((errors / sizes.clamp_min(0.1 * sizes.mean())).max())


@dataclass(frozen=True)
class AttentionOperation(Operation):
    """Causal attention in BF16 without a document mask, forward and backward."""

    size: tuple[int, int, int, int, int]  # sequences, their length, heads, and a head's size for queries and for values
    compiled: bool = False
    group_size: int = 1  # the query heads that share a head of keys and values

    def candidates(self) -> list[str]:
        return attention_kernels(self.device, self.compiled)

    def describe_size(self) -> list[int]:
        return [*self.size, self.group_size] if self.group_size > 1 else list(self.size)

    def trials(self, candidate: str) -> Iterator[Trial]:
        *inputs, grad = self._inputs(zlib.crc32(candidate.encode()))

        def error(found: Sequence[Tensor]) -> float:
            """The definition is slow, so it runs only on the last group of heads, where offsets are largest."""
            *head, head_grad = (self._last_group(x).float() for x in (*inputs, grad))
            expected = with_gradients(partial(blocked_attention, scale=self._scale, documents=None), head, head_grad)
            is_finite = all(x.isfinite().all() for x in found)
            return distance([self._last_group(x) for x in found], expected) if is_finite else math.inf

        repeats = torch.are_deterministic_algorithms_enabled()
        yield Trial(partial(self._run, candidate, inputs, grad), error, ATTENTION_TOLERANCE, repeats)

    def timed_calls(self, candidates: Sequence[str]) -> list[Callable[[], Any]]:
        *inputs, grad = self._inputs(0)
        return [partial(self._run, candidate, inputs, grad) for candidate in candidates]

    @property
    def _scale(self) -> float:
        return 1 / math.sqrt(self.size[3])

    def _last_group(self, x: Tensor) -> Tensor:
        return x[-1:, -self.group_size :] if x.shape[1] == self.size[2] else x[-1:, -1:]

    def _run(self, candidate: str, inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
        return with_gradients(partial(attention, scale=self._scale, kernel=candidate), inputs, grad)

    def _inputs(self, seed: int) -> list[Tensor]:
        """q, k, v and the output's gradient: [B, H, S, d], stored as [B, S, H, d] as in the model."""
        sequences, length, heads, qk_size, v_size = self.size
        groups = heads // self.group_size
        generator = torch.Generator(self.device).manual_seed(seed)
        random = partial(torch.randn, device=self.device, dtype=torch.bfloat16, generator=generator)
        shapes = (heads, qk_size), (groups, qk_size), (groups, v_size), (heads, v_size)
        return [random(sequences, length, *shape).transpose(1, 2) for shape in shapes]


@dataclass(frozen=True)
class LayerOperation(Operation):
    """A dense linear layer or MLP, forward and backward, with its quantisation."""

    weights: tuple[tuple[int, int], ...]  # the (out, in) of the one layer, or of an MLP's two
    rows: int
    builders: dict[str, Callable[[], Precision]]  # for each candidate

    def candidates(self) -> list[str]:
        return list(self.builders)

    def trials(self, candidate: str) -> Iterator[Trial]:
        return iter(())  # the self-check has trained this very layer on each back end

    def timed_calls(self, candidates: Sequence[str]) -> list[Callable[[], Any]]:
        return [self._both_passes(self.builders[candidate]()) for candidate in candidates]

    def _both_passes(self, precision: Precision) -> Callable[[], None]:
        random, _ = random_inputs(precision.kernels, self.device)
        precision.accumulate_in_place = True
        with self.device:
            layers = [Linear(inputs, outputs, precision) for outputs, inputs in self.weights]
        for layer in layers:
            layer.weight.data.copy_(random(*layer.weight.shape)).div_(math.sqrt(layer.weight.shape[1]))
        x, grad = random(self.rows, self.weights[0][1]), random(self.rows, self.weights[-1][0])

        @torch.enable_grad()
        def run() -> None:
            leaf = x.detach().requires_grad_()
            (swiglu_mlp(leaf, layers[0], layers[1]) if len(layers) > 1 else layers[0](leaf)).backward(grad)

        return run


def gemm_operations(config: Config, micro_batch_size: int, precision: Precision) -> Iterator[GemmOperation]:
    """Those of the model's quantisable weights, on a `precision` whose back end is Triton."""
    kernels, experts = precision.kernels, config.model.n_routed_experts // config.parallel.ep
    operation: Literal["forward", "dgrad", "wgrad"]
    for (n, k, grouped), (rows, calls) in _weights(config, micro_batch_size).items():
        for operation in ("forward", "dgrad", "wgrad"):
            shape = GemmShape(operation, grouped, kernels.quantized, n, k)
            found = GemmOperation.of(kernels, precision.device, shape, rows, experts if grouped else 1, calls)
            yield replace(found, compiled=config.train.compile)


def attention_operations(config: Config, micro_batch_size: int, precision: Precision) -> Iterator[AttentionOperation]:
    """One, or none if there is no choice: with a mask, as under `cp`; in FP32; or without a layer of full attention."""
    model, length, tp = config.model, config.data.seq_len, config.parallel.tp
    layers = [layer for layer in model_spec(model).layers if layer.layer_type == FULL_ATTENTION]
    is_masked = config.data.mask_documents or config.parallel.cp > 1
    if layers and precision.dtype == torch.bfloat16 and not is_masked:
        heads = head_sizes(model)
        size = micro_batch_size, length, heads.queries // tp, heads.qk_dim, heads.v_dim
        forward_flops = layers[0].mixing_flops(length) * micro_batch_size * length / tp
        flops = 3.5 * forward_flops  # backward has five GEMMs to forward's two
        options = config.train.compile, heads.queries // heads.keys
        yield AttentionOperation(ATTENTION, ATTENTION, flops, len(layers), precision.device, size, *options)


def layer_operations(
    config: Config, micro_batch_size: int, device: torch.device, builders: dict[str, Callable[[], Precision]]
) -> Iterator[LayerOperation]:
    """The dense layers whose sizes Transformer Engine takes. `builders` makes a `Precision` for each candidate."""
    shapes, uses = Shapes.of(config, micro_batch_size, device), _weights(config, micro_batch_size)
    layers: list[tuple[tuple[int, int], ...]] = [((n, k),) for k, n in shapes.linears]
    layers += [((2 * width, shapes.hidden), (shapes.hidden, width)) for width in shapes.mlp_widths]
    for weights in layers:
        if all(n % TILE == 0 and k % TILE == 0 for n, k in weights):
            rows, calls = uses[*weights[0], False]
            flops = 6 * rows * sum(n * k for n, k in weights)
            yield LayerOperation(layer_name(weights), LAYER, flops, calls, device, weights, rows, builders)


def _weights(config: Config, micro_batch_size: int) -> dict[tuple[int, int, bool], tuple[int, int]]:
    """By (out, in, whether it is routed): the rows that a rank multiplies with such a weight, and their count."""
    tokens, tp = micro_batch_size * config.data.seq_len // config.parallel.cp, config.parallel.tp
    rows, counts = {}, Counter[tuple[int, int, bool]]()
    for weight, inputs, outputs in quantised_weights(config.model, tp):
        key = outputs, inputs, bool(weight.experts)
        own_tokens = tokens if weight.cut in (Cut.COLUMN_PARALLEL, Cut.ROW_PARALLEL) else max(1, tokens // tp)
        rows[key] = own_tokens * config.model.num_experts_per_tok if weight.experts else own_tokens
        counts[key] += 1
    return {key: (rows[key], count) for key, count in counts.items()}
