"""The terms in which a layer's spec tells the planner its memory and traffic.

The planner hands a layer a `Workload`, which is one micro-batch on one rank, and gets back a `Footprint` in bytes.
`Workload` has building blocks for the usual tensors, and `Footprint.then` joins parts that run one after the other.

A GPU's kernels write their results straight in the recipe's format. A CPU emulates: it saves the same tensors for
backward, but holds quantised operands as BF16, and widens whatever it multiplies or rounds to FP32.
"""

from typing import NamedTuple

from megatrain.recipes import FP32, Recipe
from megatrain.spec.routing import relays_in_node
from megatrain.spec.sizes import ELEMENTS_AT_ONCE, TILE

FP32_BYTES = 4


class Footprint(NamedTuple):
    """The bytes of activations that one micro-batch makes a part of the model hold on one rank."""

    saved: float
    """Held from its forward until its backward."""
    peak: float
    """The most at any time in its forward or backward, with whatever of `saved` is held then."""
    delayed: float
    """The operands of its wgrad GEMMs, held from backward until those run, if the schedule puts them off."""

    def then(self, later: "Footprint") -> "Footprint":
        """The footprint of this part followed by another, which runs while this one's saved tensors are held."""
        peak = max(self.peak, self.saved + later.peak)
        return Footprint(self.saved + later.saved, peak, self.delayed + later.delayed)


NO_FOOTPRINT = Footprint(0, 0, 0)


class ExpertTraffic(NamedTuple):
    """The bytes that one rank sends in a layer's all-to-alls for one micro-batch."""

    tokens: float
    """Forward's dispatch: the tokens, with their routing weights and expert ids."""
    outputs: float
    """Forward's combine. The tokens' gradients, which come back in backward, are as large."""
    output_gradients: float
    """Backward's dispatch."""
    routing_gradients: float
    """The gradients of the routing weights, which come back with those of the tokens."""
    overlapped_flops: float
    """Not bytes, but the FLOPs that the rank computes while the tokens' gradients come back."""
    network_share: float = 1
    """The share of all these bytes that leaves the node. The rest goes to other ranks inside it."""
    saves_outputs: bool = False
    """Whether backward needs what comes back, so that a recomputed block must fetch it again."""


class ContextTraffic(NamedTuple):
    """The bytes that one rank sends to the others that share its sequences, in one layer for one micro-batch."""

    forward: float
    backward: float
    repeated_flops: float = 0
    """Not bytes, but the GEMMs' FLOPs that the rank spends in forward on other ranks' tokens."""
    repeated_bytes: float = 0
    """What it reads and writes in its own memory for those."""
    all_to_all: float = 0
    """The bytes of `forward`, and as many of `backward`, that go by all-to-all. The others go round a ring."""

    def plus(self, other: "ContextTraffic") -> "ContextTraffic":
        return ContextTraffic(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


NO_CONTEXT_TRAFFIC = ContextTraffic(0, 0)


class Workload:
    """One micro-batch on one rank: its tokens, how the ranks share it, and the bytes of a value in each role."""

    def __init__(
        self,
        tokens: int,
        seq_len: int,
        recipe: Recipe,
        tp: int,
        ep: int,
        recompute: str,
        gpu: bool = True,
        node_size: int = 1,
        cp: int = 1,
        chunks: int = 2,
    ) -> None:
        self.tokens = tokens
        """The micro-batch, or a context-parallel rank's part of it. A GEMM that `tp` cuts runs on this many."""
        self.own_tokens = tokens // tp
        """The slice that a tensor-parallel rank has between layers."""
        self.seq_len = seq_len
        self.sequences = tokens * cp // seq_len
        self.recipe = recipe
        self.tp, self.ep, self.cp = tp, ep, cp
        self.chunks = chunks
        """Under context parallelism, how many chunks of each sequence a rank has."""
        self.recompute = recompute
        """The value of `train.recompute`. The planner allows for `blocks`, so a layer minds only `projections`."""
        self.gpu = gpu
        """False for a run on CPUs."""
        self.node_size = node_size
        """The ranks in a node."""
        self.two_hops = relays_in_node(ep, node_size) > 1
        """Whether tokens cross the network to a node first, and are then spread inside it."""

        self.quantized = recipe.quantized
        self.value_bytes = recipe.dtype.bits // 8
        """Of an activation that is not quantised."""
        self.saved_bytes = recipe.activations.nbytes(1, TILE) / TILE
        """Of a GEMM's input that is saved for backward, with its share of a scale."""
        self.operand_bytes = 2 if self.quantized and not gpu else self.saved_bytes
        """Of an operand that is about to be multiplied."""
        self.gradient_bytes = 2 * self.operand_bytes if self.quantized else self.value_bytes
        """Of a gradient that enters dgrad and wgrad. A quantised one is tiled twice: by rows, and by columns."""
        self.widened_bytes = 0 if gpu or recipe.dtype == FP32 else FP32_BYTES
        """Of the FP32 copy that a CPU multiplies, or 0 if there is none."""

    def activations(self, rows: float, width: float) -> Footprint:
        """An unquantised tensor [rows, width] that is saved for backward, where a gradient as large joins it."""
        size = rows * width * self.value_bytes
        return Footprint(size, 2 * size, 0)

    def linear(self, rows: float, inputs: float, outputs: float) -> Footprint:
        """A linear layer from [rows, inputs] to [rows, outputs]. It saves its input in the recipe's format."""
        saved = rows * inputs * self.saved_bytes
        gradients = rows * (outputs * self.gradient_bytes + inputs * self.value_bytes)
        peak = saved + gradients + self.widened(rows, inputs, outputs)
        return Footprint(saved, peak, rows * (inputs + outputs) * self.operand_bytes)

    def swiglu_mlp(self, rows: float, width: int, inner: int, experts: int = 0) -> Footprint:
        """A fused SwiGLU MLP on [rows, width], apart from its input. With `experts`, they share the rows evenly."""
        saved = rows * 2 * inner * self.saved_bytes  # gate and up, from which backward forms their product again
        gate_up_gradient = rows * 2 * inner * self.gradient_bytes

        # The output's gradient is copied only to be quantised, or to be sorted by expert.
        output_gradient = width * self.gradient_bytes if experts or self.quantized else 0
        product_and_its_gradient = inner * (self.value_bytes + self.operand_bytes)
        in_down_backward = rows * (output_gradient + product_and_its_gradient) + gate_up_gradient
        if not self.gpu:  # SwiGLU's backward works in FP32 on a chunk at a time, and then joins the chunks
            chunk = min(rows * 2 * inner, ELEMENTS_AT_ONCE)
            temporaries = 4.5 if self.quantized else 3
            in_down_backward += max(FP32_BYTES * chunk * temporaries, gate_up_gradient * 1.25)
        elif self.quantized and inner % TILE:  # then gate, up, their gradients and their product are FP32
            in_down_backward += rows * 5 * inner * FP32_BYTES

        input_gradient = rows * width * self.value_bytes
        widened = self.widened(rows / max(1, experts), 2 * inner, width)
        in_gate_up_backward = gate_up_gradient + input_gradient + widened

        wgrad_operands = rows * (2 * width + 3 * inner) * self.operand_bytes  # each GEMM's input and output gradient
        return Footprint(saved, saved + max(in_down_backward, in_gate_up_backward), wgrad_operands)

    def context_gather(self, values: float) -> ContextTraffic:
        """`ContextParallel.gather` of so many values from each rank. Their gradients come back in FP32."""
        sent = (self.cp - 1) * values
        return ContextTraffic(sent * self.value_bytes, sent * FP32_BYTES)

    def context_look_back(self, rows: int, width: float) -> ContextTraffic:
        """`Context.look_back` over so many rows of this width."""
        return self.context_gather(min(self.chunks * rows * self.sequences, self.tokens) * width)

    def widened(self, rows: float, inputs: float, outputs: float) -> float:
        """The bytes of a CPU's FP32 copies of a GEMM's input, output and weight. They are 0 on a GPU."""
        return self.widened_bytes * (rows * (inputs + outputs) + inputs * outputs)


def share_sent(ranks: int) -> float:
    """The share of a tensor that each rank sends in an all-gather or a reduce-scatter over a ring, or an all-to-all."""
    return (ranks - 1) / ranks
