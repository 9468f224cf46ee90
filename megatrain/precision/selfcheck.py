"""The self-check: compares a back end with the plain torch definitions, on this hardware and at a model's shapes.

There are three sets of checks. `torch_checks` tests what every back end leaves to torch, against textbook formulas.
`layer_checks` trains each shape of layer briefly on both sides. `kernel_checks` adds each kernel by itself.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain.config import Config, ModelConfig
from megatrain.kernels import attention, document_mask
from megatrain.kernels.cases import USUAL_MLPS, Case, MlpOptions, cases
from megatrain.kernels.cases.heads import DEEPSEEK_HEADS, HeadShape
from megatrain.kernels.cases.routing import SMALL_RULE
from megatrain.kernels.definitions.routing import RoutingRule
from megatrain.kernels.torch_private import is_traced
from megatrain.precision.head import head_loss
from megatrain.precision.layers import Linear, RMSNorm, routed_experts, swiglu_mlp
from megatrain.precision.state import Precision
from megatrain.spec.activation import Activation
from megatrain.spec.heads import head_sizes
from megatrain.spec.layer import LayerCases
from megatrain.spec.layers.moe import MoESpec
from megatrain.spec.model import model_spec
from megatrain.spec.parameters import ComputeFormat, Cut, ParameterSpec

# More experts, heads or tokens than these would only repeat the same work.
MOST_EXPERTS = 8
MOST_HEADS = 16
MOST_TOKENS = 4096
MOST_TOKENS_INTERPRETED = 150
LONGEST_SEQUENCE = 1024


@dataclass(frozen=True)
class Shapes:
    """The sizes that one rank computes with."""

    tokens: int
    hidden: int
    expert_width: int
    experts: int
    top_k: int
    linears: tuple[tuple[int, int], ...]  # (in, out) of each linear layer that is not part of an MLP
    mlp_widths: tuple[int, ...]  # of each dense SwiGLU MLP, shared experts included
    attention: tuple[int, int, int]  # length, and a head's size for queries and for values
    masks_documents: bool = False
    heads: HeadShape = DEEPSEEK_HEADS
    router: RoutingRule = SMALL_RULE
    exchanges_tokens: bool = True
    vocabulary: int | None = None  # of this rank's part of the head, if it is known
    mlps: MlpOptions = USUAL_MLPS
    group_size: int = 1  # the query heads that share a head of keys and values
    shares_queries: bool = False  # whether attention has only some of a sequence's queries
    layers: tuple[LayerCases, ...] = ()  # of the layers and connections that have kernels of their own

    @classmethod
    def of(cls, config: Config, micro_batch_size: int, device: torch.device) -> "Shapes":
        """Those of a training run."""
        data, parallel = config.data, config.parallel
        shapes = cls.of_model(config.model, device, micro_batch_size, data.seq_len, parallel.tp, parallel.ep)
        return replace(shapes, masks_documents=data.mask_documents, shares_queries=parallel.cp > 1)

    @classmethod
    def of_model(
        cls, model: ModelConfig, device: torch.device, sequences: int, seq_len: int, tp: int = 1, ep: int = 1
    ) -> "Shapes":
        """Those of a model in a layout. Its linear layers and MLPs are read off the parameter specs."""
        linears, mlp_widths = _dense_layers(model, tp)
        sizes = head_sizes(model)
        most_tokens = MOST_TOKENS if device.type == "cuda" else MOST_TOKENS_INTERPRETED
        return cls(
            tokens=min(sequences * seq_len, most_tokens),
            hidden=model.hidden_size,
            expert_width=model.moe_intermediate_size,
            experts=min(model.n_routed_experts // ep, MOST_EXPERTS),
            top_k=model.num_experts_per_tok,
            linears=tuple(dict.fromkeys(linears)),
            mlp_widths=tuple(dict.fromkeys(mlp_widths)),
            attention=(min(seq_len, LONGEST_SEQUENCE), sizes.qk_dim, sizes.v_dim),
            heads=HeadShape(
                heads=min(model.num_attention_heads // tp, MOST_HEADS),
                nope_dim=model.qk_nope_head_dim,
                rope_dim=model.qk_rope_head_dim,
                v_dim=model.v_head_dim,
                interleaved=model.rope_interleave,
                latent_width=(model.q_lora_rank or 0) + model.kv_lora_rank + model.qk_rope_head_dim,
            ),
            router=RoutingRule.of(model),
            exchanges_tokens=ep > 1,
            vocabulary=model.vocab_size and math.ceil(model.vocab_size / tp),
            mlps=_mlp_options(model),
            group_size=min(sizes.queries // sizes.keys, MOST_HEADS // 2),
            layers=model_spec(model).kernel_cases(tp),
        )

    def cases(self, precision: Precision, ragged: bool = True) -> Iterator[Case]:
        """Each kernel's case, at the experts' shape."""
        sizes = self.tokens, self.hidden, self.expert_width, self.experts, self.top_k
        others = self.heads, self.router, self.exchanges_tokens, self.vocabulary, self.mlps
        yield from cases(precision.kernels, precision.device, *sizes, ragged, *others)
        yield from self.layer_cases(precision)

    def layer_cases(self, precision: Precision) -> Iterator[Case]:
        """Those of the kernels that only some kind of layer or connection runs."""
        for function, sizes in self.layers:
            yield from resolve_name(function)(precision.kernels, precision.device, self.tokens, sizes)


def _mlp_options(model: ModelConfig) -> MlpOptions:
    layers = [layer for layer in model_spec(model).layers if isinstance(layer, MoESpec)]
    latent = next((layer.routed_width for layer in layers if layer.is_latent), None)
    return MlpOptions(Activation.of(model), latent)


def quantised_weights(model: ModelConfig, tp: int) -> Iterator[tuple[ParameterSpec, int, int]]:
    """Each weight that a recipe may quantise, with the (in, out) of a rank's part of it, or of one expert."""
    # Only the blocks have any, and they need no vocabulary, which `doctor` may not know.
    weights = (weight.under(str(block.index)) for block in model_spec(model).blocks for weight in block.parameters)
    for weight in weights:
        if weight.compute is ComputeFormat.QUANTISED:
            inputs = weight.columns // tp if weight.cut is Cut.ROW_PARALLEL else weight.columns
            outputs = weight.rows // tp if weight.cut is Cut.COLUMN_PARALLEL else weight.rows
            yield weight, inputs, outputs // (weight.experts or 1)


def _dense_layers(model: ModelConfig, tp: int) -> tuple[list[tuple[int, int]], list[int]]:
    """A rank's part of each quantised weight but the experts': the linear layers' (in, out), and the MLPs' widths."""
    weights = quantised_weights(model, tp)
    sizes = {weight.name: (inputs, outputs) for weight, inputs, outputs in weights if not weight.experts}
    mlp_widths = []
    for gate_up in [name for name in sizes if name.endswith(".gate_up_proj.weight")]:
        down = gate_up.replace(".gate_up_proj.", ".down_proj.")
        inputs, outputs = sizes[gate_up]
        if inputs == model.hidden_size and sizes.get(down) == (outputs // 2, inputs):
            mlp_widths.append(outputs // 2)
            del sizes[gate_up], sizes[down]
    return list(sizes.values()), mlp_widths


class Check(NamedTuple):
    """One comparison: its relative error, and the largest that rounding explains."""

    name: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def turn_off_tf32() -> None:
    """Keeps FP32 GEMMs, such as the router's, in FP32. NVIDIA's containers turn on TF32, which has only 10 bits."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # Inductor's advice to turn it on


def has_values(device: torch.device) -> bool:
    """Whether tensors here can be compared: not on the meta device, nor in a dry run on fake tensors."""
    return not is_traced(torch.empty(0, device=device))


def first_problem(checks: Callable[[], Iterator[Check]]) -> str | None:
    """Runs the checks until one fails or raises, and says what happened. None if all pass."""
    try:
        failed = next((check for check in checks() if not check.passed), None)
    except Exception as error:  # a missing library, a compiler's error, an unsupported GPU: all disqualify it
        return f"{type(error).__name__}: {error}".strip()
    if failed is None:
        return None
    return f"{failed.name} is off by {failed.error:.2g}, where at most {failed.tolerance:.2g} is expected"


def kernel_checks(precision: Precision, shapes: Shapes) -> Iterator[Check]:
    """Each kernel against its definition, then the head's loss, then whole layers."""
    for case in shapes.cases(precision):
        yield Check(case.name, case.error(), case.tolerance)
    yield _head_check(precision, shapes)
    yield from layer_checks(precision, shapes)


def layer_checks(precision: Precision, shapes: Shapes) -> Iterator[Check]:
    """Whole layers, forward and backward, against the same on the torch back end."""
    d = shapes.hidden
    tight = 1e-4 if precision.dtype == torch.float32 else 2e-2
    # In a quantised MLP each rounding that tips moves the next. A misplaced scale still shows, with errors near 1.
    loose = 8e-2 if precision.recipe.quantized else tight
    definition = Precision(precision.config.replace(backend="torch"), precision.device)

    def check(name: str, tolerance: float, sizes: list[tuple[int, int]], experts: int = 0) -> Check:
        found, expected = (_train_briefly(p, shapes, sizes, experts) for p in (precision, definition))
        return Check(name, distance(found, expected), tolerance)

    for inputs, outputs in shapes.linears:
        yield check(f"linear {inputs} → {outputs}", tight, [(inputs, outputs)])
    for width in shapes.mlp_widths:
        yield check(f"MLP {d} → {width}", loose, [(d, 2 * width), (width, d)])
    d, width = shapes.mlps.latent or d, shapes.expert_width
    yield check(f"experts {d} → {width}", loose, [(d, 2 * width), (width, d)], shapes.experts)


def _train_briefly(precision: Precision, shapes: Shapes, sizes: list[tuple[int, int]], experts: int) -> list[Tensor]:
    """The results and gradients of what a run does: a validation, a change of weights, and two micro-batches.

    `sizes` has the (in, out) of one linear layer or of an MLP's two. With `experts`, the MLP is routed.
    """
    random, tokens = _random(precision.device), shapes.tokens
    with precision.device:
        layers = [Linear(*size, precision, experts or None) for size in sizes]
        norm = RMSNorm(sizes[0][0], 1e-6, precision)
    layers[0].activation = shapes.mlps.activation
    x = random(tokens, sizes[0][0]).to(precision.dtype).requires_grad_()
    routing_weights = random(tokens, shapes.top_k).sigmoid().requires_grad_()
    # The first expert gets no token, and some slots belong to another rank.
    expert_ids = (random(tokens, shapes.top_k).sigmoid() * (experts + 1)).long().clamp_max(experts - 1)
    expert_ids = expert_ids.where((expert_ids > 0) | (experts == 1), -1)

    def forward() -> Tensor:
        if experts:
            return routed_experts(x, expert_ids, routing_weights, layers[0], layers[1])
        return swiglu_mlp(x, layers[0], layers[1], norm) if len(layers) > 1 else layers[0](x, norm)

    def set_weights() -> None:
        for layer in layers:
            layer.weight.data.copy_(random(*layer.weight.shape) / math.sqrt(layer.weight.shape[1]))
        precision.invalidate()

    precision.accumulate_in_place = True
    set_weights()
    with torch.no_grad():
        results = [forward()]
    set_weights()
    with torch.enable_grad():
        for _ in range(2):
            y = forward()
            y.backward(random(*y.shape).to(y.dtype))
    leaves = [x, routing_weights if experts else norm.weight, *(layer.weight for layer in layers)]
    return [*results, y.detach(), *(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves)]


def torch_checks(precision: Precision, shapes: Shapes) -> Iterator[Check]:
    """What every back end leaves to torch's own fused kernels, against the textbook formulas in FP64."""
    random = _random(precision.device)
    length, qk_size, v_size = shapes.attention
    heads_and_sizes = (2 * shapes.group_size, qk_size), (2, qk_size), (2, v_size)
    inputs = [random(2, heads, length, size).to(precision.dtype) for heads, size in heads_and_sizes]
    documents = (random(2, length) > 2).cumsum(1)
    if not shapes.masks_documents:
        documents = torch.zeros_like(documents)
    unseen = ~(documents[:, None, :, None] == documents[:, None, None]).tril()
    positions = None
    if shapes.shares_queries:  # those of the first and the last quarter
        every = torch.arange(length, device=precision.device)
        positions = torch.cat([every[: length // 4], every[-length // 4 :]])
        inputs[0], unseen = inputs[0][:, :, positions], unseen[:, :, positions]

    def textbook(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(shapes.group_size, 1) for x in (k, v))
        return (q @ k.mT / math.sqrt(qk_size)).masked_fill(unseen, -math.inf).softmax(-1) @ v

    mask = document_mask(documents, positions) if shapes.masks_documents or shapes.shares_queries else None
    fused = partial(attention, scale=1 / math.sqrt(qk_size), mask=mask)
    grad = random(*inputs[0].shape[:3], v_size).to(precision.dtype)
    found = with_gradients(fused, inputs, grad)
    expected = with_gradients(textbook, map(Tensor.double, inputs), grad)
    yield Check("attention", distance(found, expected), _tolerance_of_dtype(precision.dtype))
    yield _head_check(precision, shapes)


def _head_check(precision: Precision, shapes: Shapes) -> Check:
    random, vocab = _random(precision.device), 1000
    with precision.device:
        head = Linear(shapes.hidden, vocab, precision, protected=True)
    head.weight.data.copy_(random(vocab, shapes.hidden) / math.sqrt(shapes.hidden))
    x, weights = random(shapes.tokens, shapes.hidden).to(precision.dtype), random(shapes.tokens).abs()
    targets = torch.arange(shapes.tokens, device=x.device) * 7 % vocab

    def textbook(x: Tensor, weight: Tensor) -> Tensor:
        return -(x @ weight.T).log_softmax(1).gather(1, targets[:, None])[:, 0] @ weights.double()

    with torch.enable_grad():
        loss = head_loss(x.requires_grad_(), head, targets, weights)[0]
        found = [loss.detach(), *torch.autograd.grad(loss, [x, head.weight])]
    expected = with_gradients(textbook, [x.double(), head.weight.double()], x.new_ones(()))
    return Check("cross-entropy", distance(found, expected), _tolerance_of_dtype(precision.dtype))


def _tolerance_of_dtype(dtype: torch.dtype) -> float:
    """That of FP32 is tight enough to notice TF32."""
    return 1e-4 if dtype == torch.float32 else 3e-2


def _random(device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device, generator=generator)


@torch.enable_grad()
def with_gradients(function: Callable[..., Tensor], inputs: Any, grad: Tensor) -> list[Tensor]:
    """`function(*inputs)`, and the gradient of each input when that of the result is `grad`."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, grad.to(y.dtype))]


def distance(found: list[Tensor], expected: list[Tensor]) -> float:
    """The largest relative distance in any pair, or NaN. The floor spares results that are zero but for rounding."""
    pairs = ((a.float(), b.float()) for a, b in zip(found, expected, strict=True))
    return float(torch.stack([(a - b).norm() / b.norm().clamp_min(1.0) for a, b in pairs]).max())
