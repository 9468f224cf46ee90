"""What each rule of the FP8 recipe is worth, at the last checkpoint of the `fp8` runs and on their next batches.

The rules are mixed precision, fine-grained scales, promotion every 128, E4M3 everywhere and online scales.

The first table is of single GEMMs. It takes the input, weight and output gradient of every linear layer but the
routed experts, for 4096 tokens. An error is relative, in the Frobenius norm, against FP64; it is averaged over the
layers. The accumulator's rows take a random 128 x 128 of each GEMM's results. Delayed scales look back over the 8
batches before.

The 14-bit accumulator is a model, not a GPU: 32 products and the sum so far are aligned to the largest of them, and
cut towards zero at 14 bits. Only the weight gradient has a long sum in so narrow a model.

The second table is of the whole model, against FP32: the recipe's linear layers, and then one protected part more.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from runs import Study, spread, table
from torch import Tensor

import megatrain
from megatrain.config import load_config
from megatrain.data import open_corpus
from megatrain.kernels.definitions import routing
from megatrain.model import Model
from megatrain.model.batch import Batch
from megatrain.model.layers import moe
from megatrain.precision import Linear, Precision, RMSNorm
from megatrain.precision.fused import FusedLayers
from megatrain.quant.blocks import Quantized
from megatrain.quant.formats import encode

TOKENS, HISTORY, SAMPLE = 4096, 8, 128
TILE, BLOCK, WHOLE = (1, 128), (128, 128), (1 << 30, 1 << 30)
PROTECTED = ("embedding", "head", "router", "norms", "attention core")


@dataclass(frozen=True)
class Scheme:
    format: str | torch.dtype = "e4m3"
    per_tensor: bool = False
    delayed: bool = False
    gradient_format: str | None = None
    loss_scale: float = 1.0
    accumulator_span: int | None = None
    """Terms that the 14-bit accumulator adds before its sum goes to FP32. None is an exact sum."""

    def round(self, history: list[Tensor], kind: str) -> Tensor:
        """The last of a tensor's values over the steps. It is summed along its last dimension."""
        x, block = history[-1], WHOLE if self.per_tensor else BLOCK if kind == "weight" else TILE
        format = self.gradient_format if kind == "gradient" and self.gradient_format else self.format
        if isinstance(format, torch.dtype):
            factor = self.loss_scale if kind == "gradient" else 1.0
            return (x * factor).to(format).float() / factor
        if not self.delayed:
            return megatrain.quantize(x, format, block).dequantize()
        scale = torch.stack([megatrain.quantize(old, format, block).scale for old in history[:-1]]).amax(0)
        each = Quantized(torch.ones_like(x).to(torch.int8), scale, "int8", block).dequantize()
        return encode(x / each, format).float() * each


SCHEMES = {
    "All five rules, with exact sums": Scheme(),
    "One scale per tensor": Scheme(per_tensor=True),
    "14-bit accumulator, promoted every 128": Scheme(accumulator_span=128),
    "14-bit accumulator, never promoted": Scheme(accumulator_span=TOKENS),
    "E5M2 gradients": Scheme(gradient_format="e5m2"),
    "E5M2 everywhere": Scheme("e5m2"),
    "Delayed scales, per tile": Scheme(delayed=True),
    "Delayed scales, per tensor": Scheme(per_tensor=True, delayed=True),
    "INT8, per tile": Scheme("int8"),
    "INT8, per tensor": Scheme("int8", per_tensor=True),
    "FP16": Scheme(torch.float16),
    "FP16, with a loss scale of 2¹⁶": Scheme(torch.float16, loss_scale=2.0**16),
    "BF16": Scheme(torch.bfloat16),
}


def accumulate(a: Tensor, b: Tensor, span: int) -> Tensor:
    """a @ b.T, through the 14-bit accumulator."""
    total = a.new_zeros(len(a), len(b))
    for run in zip(a.split(span, 1), b.split(span, 1), strict=True):
        partial = torch.zeros_like(total)
        for left, right in zip(run[0].split(32, 1), run[1].split(32, 1), strict=True):
            terms = torch.cat([left[:, None] * right[None], partial[..., None]], 2)
            partial = _cut(_cut(terms, terms.abs().amax(2, keepdim=True)).sum(2), None)
        total += partial
    return total


def _cut(x: Tensor, largest: Tensor | None) -> Tensor:
    unit = (torch.frexp(x if largest is None else largest).exponent - 14).to(x.dtype).exp2()
    return (x / unit).trunc() * unit


def operands(x: Tensor, weight: Tensor, grad: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Of the three GEMMs, each a @ b.T."""
    return [(x, weight), (grad, weight.mT), (grad.mT, x.mT)]


KINDS = [("input", "weight"), ("gradient", "weight"), ("gradient", "input")]


def distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def gemm_errors(scheme: Scheme, steps: list[tuple[Tensor, Tensor, Tensor]]) -> list[float]:
    """For one layer: of each GEMM; of the weight gradient's sum alone; and the gradient's share that is flushed."""
    errors = []

    def sample(size: int) -> Tensor:
        order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
        return order[:SAMPLE] if scheme.accumulator_span else order

    for gemm, kinds in enumerate(KINDS):
        histories = [[operands(*step)[gemm][side] for step in steps] for side in (0, 1)]
        rounded = [scheme.round(history, kind) for history, kind in zip(histories, kinds, strict=True)]
        a, b, exact_a, exact_b = (x[sample(len(x))].double() for x in (*rounded, histories[0][-1], histories[1][-1]))
        result = accumulate(a, b, scheme.accumulator_span) if scheme.accumulator_span else a @ b.T
        errors.append(distance(result, exact_a @ exact_b.T))
    flushed = 1 - rounded[0].count_nonzero() / histories[0][-1].count_nonzero()
    return [*errors, distance(result, a @ b.T), float(flushed)]


class Fp8Gemm(torch.autograd.Function):
    """x @ weight.T, with the three GEMMs in the recipe's FP8. `kind` says how the second operand is scaled."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, kind: str = "weight") -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.kind = kind
        return Scheme().round([x], "input") @ Scheme().round([weight], kind).mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(operands(*ctx.saved_tensors, grad)[1:], (ctx.kind, "input"), strict=True)
        grads = [Scheme().round([a], "gradient") @ Scheme().round([b], kind).mT for (a, b), kind in pairs]
        return (*grads, None)[: len(ctx.needs_input_grad)]


@torch.enable_grad()
def fp8_gemm_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    return torch.autograd.grad(Fp8Gemm.apply(*leaves), leaves, grad)


def through_fp8(x: Tensor) -> Tensor:
    """Rounds a tensor, and its gradient."""
    y = x + (Scheme().round([x], "input") - x).detach()
    y.register_hook(lambda grad: Scheme().round([grad], "gradient"))
    return y


def fp8_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, *_: None) -> Tensor:
    scores = Fp8Gemm.apply(q, k, "input") * scale
    return Fp8Gemm.apply((scores + torch.full_like(scores[0, 0], -torch.inf).triu(1)).softmax(-1), v.mT, "input")


class PlainLayers(FusedLayers):
    """The layers in FP32 under autograd, around any GEMM."""

    def __init__(self, gemm: Callable[[Tensor, Tensor, Linear], Tensor]) -> None:
        self.gemm = gemm

    def linear(self, x: Tensor, layer: Linear, norm: RMSNorm | None) -> Tensor:
        return self.gemm(x if norm is None else norm(x), layer.weight, layer)

    def mlp(self, x: Tensor, gate_up: Linear, down: Linear, norm: RMSNorm | None, *_: Any) -> Tensor:
        return self._swiglu(x if norm is None else norm(x), gate_up, down, 0)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Linear, down: Linear, *_: Any) -> Tensor:
        total = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            tokens, choice = (ids == expert).nonzero().T
            y = self._swiglu(x[tokens], gate_up, down, expert)
            total = total.index_add(0, tokens, y * weights[tokens, choice, None])
        return total

    def _swiglu(self, x: Tensor, gate_up: Linear, down: Linear, expert: int) -> Tensor:
        gate, up = self.gemm(x, gate_up.by_expert(gate_up.weight)[expert], gate_up).chunk(2, 1)
        return self.gemm(F.silu(gate) * up, down.by_expert(down.weight)[expert], down)


def open_run(run: Path) -> tuple[Model, list[Tensor]]:
    """The last checkpoint in FP32, and the batches that would come next."""
    config, trained = load_config([str(run / "config.yaml")]), megatrain.load(run)
    model = Model(config.model, Precision(config.precision.replace(recipe="fp32"), torch.device("cpu")))
    model.load_state_dict(trained.state_dict())
    first, size = config.train.samples(config.train.steps).stop, max(1, TOKENS // config.data.seq_len)
    samples = open_corpus(config).train(range(first, first + (HISTORY + 1) * size))
    return model, list(torch.from_numpy(samples).split(size))


def step(model: Model, samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities, the chosen experts, and the whole gradient."""
    model.zero_grad()
    out = model.run(model.context(Batch.from_samples(samples, 0)), range(model.config.num_hidden_layers + 2))
    log_p = model.head(out.hidden).log_softmax(1)
    F.nll_loss(log_p, samples[:, 1:].flatten()).backward()
    chosen = torch.cat([choice.expert_ids.sort().values for choice in out.routings.values()])
    return log_p.detach(), chosen, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def single_gemms(model: Model, batches: list[Tensor]) -> dict[str, list[float]]:
    seen: dict[Linear, list[tuple[Tensor, Tensor, Tensor]]] = defaultdict(list)

    def record(x: Tensor, weight: Tensor, layer: Linear) -> Tensor:
        y = x @ weight.T
        if not (layer.routed or layer.protected):
            y.register_hook(lambda grad: seen[layer].append((x.detach(), weight.detach(), grad)))
        return y

    model.precision.layers = PlainLayers(record)
    for samples in batches:
        step(model, samples)
    return {
        name: torch.tensor([gemm_errors(scheme, steps) for steps in seen.values()]).mean(0).tolist()
        for name, scheme in SCHEMES.items()
    }


def whole_model(model: Model, samples: Tensor) -> Iterator[tuple[str, list[float]]]:
    def run(*parts: str) -> tuple[Tensor, Tensor, Tensor]:
        def gemm(x: Tensor, weight: Tensor, layer: Linear) -> Tensor:
            return Fp8Gemm.apply(x, weight) if ("head" if layer.protected else "linear") in parts else x @ weight.T

        model.precision.layers, embed, norm = PlainLayers(gemm), Model.embed, RMSNorm.forward
        patches = {
            "embedding": patch.object(Model, "embed", lambda self, ids: through_fp8(embed(self, ids))),
            "router": patch.multiple(routing, _logits=Fp8Gemm.apply, _logits_backward=fp8_gemm_backward),
            "norms": patch.object(RMSNorm, "forward", lambda self, x: through_fp8(norm(self, through_fp8(x)))),
            "attention core": patch("megatrain.model.layers.latent_attention.attention", fp8_attention),
        }
        with ExitStack() as stack:
            # An expert layer's norm must go through `RMSNorm.forward` too.
            stack.enter_context(patch.object(moe, "norm_for_readers", lambda norm, x, readers: [norm(x)] * readers))
            for part in patches.keys() & parts:
                stack.enter_context(patches[part])
            return step(model, samples)

    log_p, chosen, gradient = run()
    more = {"Linear layers, as in the recipe": ()} | {f"And the {part}": (part,) for part in PROTECTED}
    for name, parts in (more | {"And all five": PROTECTED}).items():
        log_q, other, found = run("linear", *parts)
        divergence = float((log_p.exp() * (log_p - log_q)).sum(1).mean())
        yield name, [distance(found, gradient), 1e3 * divergence, float((other != chosen).any(1).float().mean())]


def main() -> None:
    torch.set_num_threads(1)
    runs = [open_run(run) for run in Study(__doc__).train({"fp8": "precision.recipe=fp8"})["fp8"]]

    def rows(seeds: list[dict[str, list[float]]], forms: list[str]) -> Iterator[list[str]]:
        for name in seeds[0]:
            yield [name, *map(spread, zip(*(seed[name] for seed in seeds), strict=True), forms)]

    header = ["GEMMs in", "Forward", "Input gradient", "Weight gradient", "Its sum alone", "Gradients flushed"]
    table(header, rows([single_gemms(*run) for run in runs], [".2%"] * 5))
    header = ["FP8 in", "Error of the whole gradient", "KL of the predictions, millinats", "Routings changed"]
    table(header, rows([dict(whole_model(model, batches[-1])) for model, batches in runs], [".1%", ".2f", ".1%"]))


if __name__ == "__main__":
    main()
