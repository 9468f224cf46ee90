"""Memory traffic of the FP8 expert layer outside its GEMMs, forward and backward, counted from the launches.

The layer runs on the meta device, so nothing is timed and any shape fits. Each launch is charged for all of every
tensor that it reads or writes, scales, indices and worst-case padding included. A gather is charged for a row of its
source for each row that it fills, as if no cache existed. Within one launch, a block counts once. The torch operations
that sort the slots and finish the routing weights' gradient are charged in the same way. Quantising the weights is
left out: it happens once a step, and not once a micro-batch.

The minimum, for T tokens, A = T * K slots, model width d and expert width I: a GEMM takes FP8 operands from memory
and leaves a BF16 result there, so each operand must be written once and each result read once.

    the layer's own x, y and their gradients, in BF16         4 * 2 T d
    x and y's gradient, sorted, in both tilings               4 A d
    the second GEMM's result and x's gradient, read back   2 * 2 A d
    [gate, up] read, kept in FP8 and read again               (4 + 2 + 2) A I
    SwiGLU's output in both tilings, and its gradient read    (2 + 2) A I
    the gradient of [gate, up] in both tilings                4 A I

That is 8 T d + 8 A d + 16 A I bytes, with no scale, index or padding.
"""

from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatrain.kernels.triton.launch import KernelLaunch, record_launches
from megatrain.precision import Linear, Precision, routed_experts
from megatrain.schema.precision import PrecisionConfig

# Tokens, model width, expert width, experts on this GPU, choices for each token.
SHAPES = {
    "DeepSeek-V3, 8 experts on the GPU": (8192, 7168, 2048, 8, 8),
    "DeepSeek-V3, 32 experts on the GPU": (16384, 7168, 2048, 32, 8),
    "DeepSeek-V2-Lite": (16384, 2048, 1408, 64, 6),
}


class TorchTraffic(TorchDispatchMode):
    moved = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        if not op.is_view and "empty" not in str(op):
            self.moved += sum(x.nbytes for x in tree_leaves((args, out)) if isinstance(x, torch.Tensor))
        return out


def moved_by(launch: KernelLaunch) -> float:
    repeats = launch.numbers["M"] / len(launch.reads["X"]) if launch.name == "gather" else 1
    tensors = launch.reads | launch.writes
    return sum(x.nbytes * (repeats if name in ("X", "X_SCALES") else 1) for name, x in tensors.items())


def traffic(tokens: int, d: int, inner: int, experts: int, top_k: int) -> Counter[str]:
    """Bytes by kernel."""
    with torch.device("meta"):
        precision = Precision(PrecisionConfig(recipe="fp8", backend="triton"), torch.device("meta"))
        precision.accumulate_in_place = True
        layers = torch.nn.ModuleList([Linear(d, 2 * inner, precision, experts), Linear(inner, d, precision, experts)])
        x = torch.empty(tokens, d, dtype=precision.dtype, requires_grad=True)
        ids, weights = torch.empty(tokens, top_k, dtype=torch.int64), torch.empty(tokens, top_k, requires_grad=True)
    precision.pin(layers)
    with record_launches() as launches, TorchTraffic() as others:
        torch.autograd.grad(routed_experts(x, ids, weights, *layers), (x, weights), torch.empty_like(x))
    moved = Counter({"torch": others.moved})
    for launch in launches:
        if launch.name not in ("gemm", "weight_gradient"):
            moved[launch.name] += round(moved_by(launch))
    return moved


def minimum(tokens: int, d: int, inner: int, experts: int, top_k: int) -> int:
    return 8 * tokens * d + tokens * top_k * (8 * d + 16 * inner)


def main() -> None:
    names = ["cast", "scatter", "gather", "swiglu", "swiglu_backward", "combine", "torch"]
    print(f"| MB | {' | '.join(names)} | Total | Minimum | Ratio |\n|---|{'--:|' * (len(names) + 3)}")
    for title, shape in SHAPES.items():
        moved, least = traffic(*shape), minimum(*shape)
        cells = " | ".join(f"{size / 1e6:.0f}" for size in [*(moved[name] for name in names), moved.total(), least])
        print(f"| {title}, {shape[0]} tokens | {cells} | {moved.total() / least:.3f} |")


if __name__ == "__main__":
    main()
