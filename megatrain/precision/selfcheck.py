"""The self-check: compares a back end with the plain torch definition, on this hardware and a model's shapes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain.config import Config, ModelConfig
from megatrain.kernels import attention, document_mask
from megatrain.kernels.cases import Case, cases
from megatrain.kernels.torch_private import is_traced
from megatrain.precision.head import head_loss
from megatrain.precision.layers import Linear, RMSNorm, routed_experts, swiglu_mlp
from megatrain.precision.state import Precision

MOST_EXPERTS, MOST_TOKENS, MOST_TOKENS_INTERPRETED, LONGEST_SEQUENCE = 8, 4096, 150, 1024


@dataclass(frozen=True)
class Shapes:
    """What one rank computes with. Counts that only repeat the same work are capped."""

    tokens: int
    hidden: int
    expert_width: int
    experts: int
    top_k: int
    linears: tuple[tuple[int, int], ...]  # (in, out)
    mlp_widths: tuple[int, ...]
    attention: tuple[int, int, int]  # length, and a head's size for queries and for values
    masks_documents: bool = False

    @classmethod
    def of(cls, config: Config, micro_batch_size: int, device: torch.device) -> "Shapes":
        """Of a training run."""
        data, parallel = config.data, config.parallel
        shapes = cls.of_model(config.model, device, micro_batch_size, data.seq_len, parallel.tp, parallel.ep)
        return replace(shapes, masks_documents=data.mask_documents)

    @classmethod
    def of_model(
        cls, m: ModelConfig, device: torch.device, sequences: int, seq_len: int, tp: int = 1, ep: int = 1
    ) -> "Shapes":
        d = m.hidden_size
        heads, q_rank = m.num_attention_heads // tp, m.q_lora_rank or 0
        linears = [
            (d, q_rank + m.kv_lora_rank + m.qk_rope_head_dim),
            (q_rank or d, heads * m.qk_head_dim),
            (m.kv_lora_rank, heads * (m.qk_nope_head_dim + m.v_head_dim)),
            (heads * m.v_head_dim, d),
            *([(2 * d, d)] if m.num_nextn_predict_layers else []),
        ]
        widths = m.intermediate_size // tp * bool(m.first_k_dense_replace), m.n_shared_experts * m.moe_intermediate_size
        most_tokens = MOST_TOKENS if device.type == "cuda" else MOST_TOKENS_INTERPRETED
        return cls(
            min(sequences * seq_len, most_tokens),
            d,
            m.moe_intermediate_size,
            min(m.n_routed_experts // ep, MOST_EXPERTS),
            m.num_experts_per_tok,
            tuple(dict.fromkeys(linears)),
            tuple(filter(None, dict.fromkeys(widths))),
            (min(seq_len, LONGEST_SEQUENCE), m.qk_head_dim, m.v_head_dim),
        )

    def cases(self, precision: Precision, ragged: bool = True) -> Iterator[Case]:
        sizes = self.tokens, self.hidden, self.expert_width, self.experts, self.top_k
        return cases(precision.kernels, precision.device, *sizes, ragged)


class Check(NamedTuple):
    name: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def has_values(device: torch.device) -> bool:
    """Not on the meta device, nor in a dry run on fake tensors."""
    return not is_traced(torch.empty(0, device=device))


def first_problem(checks: Callable[[], Iterator[Check]]) -> str | None:
    try:
        failed = next((check for check in checks() if not check.passed), None)
    except Exception as error:  # a missing library, a compiler's error, an unsupported GPU: all disqualify it
        return f"{type(error).__name__}: {error}".strip()
    return failed and f"{failed.name} is off by {failed.error:.2g}, where at most {failed.tolerance:.2g} is expected"


def kernel_checks(precision: Precision, shapes: Shapes) -> Iterator[Check]:
    for case in shapes.cases(precision):
        yield Check(case.name, case.error(), case.tolerance)
    yield _head_check(precision, shapes)
    yield from layer_checks(precision, shapes)


def layer_checks(precision: Precision, shapes: Shapes) -> Iterator[Check]:
    """Whole layers. In an FP8 MLP each rounding that tips moves the next; a misplaced scale gives errors near 1."""
    d, tight = shapes.hidden, 1e-4 if precision.dtype == torch.float32 else 2e-2
    loose = 8e-2 if precision.recipe.quantized else tight
    definition = Precision(precision.config.replace(backend="torch"), precision.device)

    def check(name: str, tolerance: float, sizes: list[tuple[int, int]], experts: int = 0) -> Check:
        found, expected = (_train_briefly(p, shapes, sizes, experts) for p in (precision, definition))
        return Check(name, _distance(found, expected), tolerance)

    for inputs, outputs in shapes.linears:
        yield check(f"linear {inputs} → {outputs}", tight, [(inputs, outputs)])
    for width in shapes.mlp_widths:
        yield check(f"MLP {d} → {width}", loose, [(d, 2 * width), (width, d)])
    width = shapes.expert_width
    yield check(f"experts {d} → {width}", loose, [(d, 2 * width), (width, d)], shapes.experts)


def _train_briefly(precision: Precision, shapes: Shapes, sizes: list[tuple[int, int]], experts: int) -> list[Tensor]:
    """Results and gradients of what a run does: a validation, a change of weights, and two micro-batches."""
    random, tokens = _random(precision.device), shapes.tokens
    with precision.device:
        layers = [Linear(*size, precision, experts or None) for size in sizes]
        norm = RMSNorm(sizes[0][0], 1e-6, precision)
    x = random(tokens, sizes[0][0]).to(precision.dtype).requires_grad_()
    weights = random(tokens, shapes.top_k).sigmoid().requires_grad_()
    # The first expert gets no token, and some slots belong to another rank.
    ids = (random(tokens, shapes.top_k).sigmoid() * (experts + 1)).long().clamp_max(experts - 1)
    ids = ids.where((ids > 0) | (experts == 1), -1)

    def forward() -> Tensor:
        if experts:
            return routed_experts(x, ids, weights, layers[0], layers[1])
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
    leaves = [x, weights if experts else norm.weight, *(layer.weight for layer in layers)]
    return [*results, y.detach(), *(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves)]


def torch_checks(precision: Precision, shapes: Shapes) -> Iterator[Check]:
    """What every back end leaves to torch's own fused kernels, against the textbook formulas in FP64."""
    random, (length, qk_size, v_size) = _random(precision.device), shapes.attention
    inputs = [random(2, 2, length, size).to(precision.dtype) for size in (qk_size, qk_size, v_size)]
    documents = (random(2, length) > 2).cumsum(1) * shapes.masks_documents
    unseen = ~(documents[:, None, :, None] == documents[:, None, None]).tril()

    def textbook(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.mT / math.sqrt(qk_size)).masked_fill(unseen, -math.inf).softmax(-1) @ v

    mask = document_mask(documents) if shapes.masks_documents else None
    fused = partial(attention, scale=1 / math.sqrt(qk_size), mask=mask)
    grad = random(*inputs[2].shape).to(precision.dtype)
    found, expected = _with_gradients(fused, inputs, grad), _with_gradients(textbook, map(Tensor.double, inputs), grad)
    yield Check("attention", _distance(found, expected), _tolerance_of_dtype(precision.dtype))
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
    expected = _with_gradients(textbook, [x.double(), head.weight.double()], x.new_ones(()))
    return Check("cross-entropy", _distance(found, expected), _tolerance_of_dtype(precision.dtype))


def _tolerance_of_dtype(dtype: torch.dtype) -> float:
    """That of FP32 is tight enough to notice TF32."""
    return 1e-4 if dtype == torch.float32 else 3e-2


def _random(device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device, generator=generator)


@torch.enable_grad()
def _with_gradients(function: Callable[..., Tensor], inputs: Any, grad: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, grad.to(y.dtype))]


def _distance(found: list[Tensor], expected: list[Tensor]) -> float:
    """The largest relative one, or NaN. The floor spares results that are zero but for rounding."""
    pairs = ((a.float(), b.float()) for a, b in zip(found, expected, strict=True))
    return float(torch.stack([(a - b).norm() / b.norm().clamp_min(1.0) for a, b in pairs]).max())
