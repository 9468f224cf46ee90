"""How long one MoE block takes, forward and backward, alone and when two micro-batches take turns on it.

Alone, a pass waits for each of its transfers, and only the shared expert's backward runs under one. In a pair, the
turns of `parallel/overlap.py` are played through with two clocks: one for the GPU, and one for the link, which carries
one transfer at a time. Some of a transfer stays exposed if it is longer than the turn that covers it.
"""

from typing import NamedTuple

WARMUP_BLOCKS, TIMED_BLOCKS = 2, 4
"""Of a pair that is played through. The first few are left out, as nothing is in flight when they start."""


class PassParts(NamedTuple):
    """The seconds of one pass through a MoE block, in the order in which they come."""

    attention: float
    """All that is computed between two blocks' exchanges, with tensor parallelism's traffic."""
    dispatch: float
    """The transfer to the experts."""
    experts: float
    """What is computed between the two transfers."""
    combine: float
    """The transfer back."""
    during_combine: float = 0
    """What the pass itself computes once it has started that transfer."""

    @property
    def alone(self) -> float:
        """The time of the pass without a partner."""
        return self.attention + self.dispatch + self.experts + max(self.combine, self.during_combine)


def paired_seconds(forward: PassParts, backward: PassParts) -> float:
    """The time of both passes through one block, in a long row of such blocks."""
    # Each turn: its pass, what it computes before it starts a transfer, the transfer, and what it computes after.
    turns = [
        ("backward", backward.attention, backward.dispatch, 0),
        ("forward", forward.attention, forward.dispatch, 0),
        ("backward", backward.experts, backward.combine, backward.during_combine),
        ("forward", forward.experts, forward.combine, forward.during_combine),
    ]
    gpu = link = 0.0
    arrives = {"forward": 0.0, "backward": 0.0}
    block_ends = []
    for _ in range(WARMUP_BLOCKS + TIMED_BLOCKS):
        for name, before, transfer, after in turns:
            gpu = max(gpu, arrives[name]) + before
            link = arrives[name] = max(link, gpu) + transfer
            gpu += after
        block_ends.append(gpu)
    return (block_ends[-1] - block_ends[WARMUP_BLOCKS - 1]) / TIMED_BLOCKS
