"""The guard against bad steps. It skips a step whose loss or gradient is not finite, or whose gradient norm spikes.

It decides on the device, so the host does not wait. A spike is a norm far above the running mean of the norms. The
guard also sums each block's outputs and squared gradients, from which the log can say where a bad step began.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatrain.config import Config
from megatrain.model import Model
from megatrain.model.block import BlockState
from megatrain.optim.gradient_norm import sum_of_squares
from megatrain.parallel.shards import Shard

MEMORY = 50  # updates that the mean gradient norm spans
SETTLING = 10  # updates that pass before the mean is used
RECURRING = 10  # spikes, each within MEMORY updates of the one before, after which they count as part of the data
# The mean gradient norm; the update at which that mean began; the recent spikes; and the update before the last one.
COUNTERS = ("mean_grad_norm", "mean_since", "recent_spikes", "last_spike")


class Guard:
    """Its state is part of a checkpoint, so a resumed run skips the same steps."""

    def __init__(self, config: Config, model: Model, device: torch.device) -> None:
        self.factor, self.floor = config.recovery.spike_factor, config.optimizer.clip_norm
        trunk, blocks = config.model.num_hidden_layers, [f"layers.{block}" for block in range(config.model.n_blocks)]
        self.layers = ["embed_tokens", *blocks[:trunk], "norm", *blocks[trunk:], "lm_head"]
        # For each layer, the sum of its outputs and of its squared gradients: not finite if any one term is not.
        self.sums = torch.zeros(2, len(self.layers), dtype=torch.float64, device=device)
        self.state = torch.zeros(len(COUNTERS), dtype=torch.float64, device=device)
        self.mean_norm, self.mean_since, self.spikes, self.last_spike = self.state
        self.recurred = torch.zeros((), dtype=torch.bool, device=device)  # the last step was a spike, and was applied
        for index, block in model.blocks():
            block.register_forward_hook(partial(self._after_block, self.layers.index(f"layers.{index}")))
        if model.holds_head:
            model.norm.register_forward_hook(partial(self._after_norm, trunk + 1))

    def _after_block(self, layer: int, _: Any, inputs: tuple[Tensor, ...], output: BlockState) -> None:
        if layer == 1:  # the first block's input is the embedding's output
            self._add_output(0, inputs[0])
        summed = next(x for x in (output.head_input, output.partial_sums, output.hidden) if x is not None)
        self._add_output(layer, summed)

    def _after_norm(self, layer: int, _: Any, __: Any, output: Tensor) -> None:
        self._add_output(layer, output)

    def _add_output(self, layer: int, output: Tensor) -> None:
        self.sums[0, layer].add_(output.detach().sum())

    def gradient_squares(self, shards: Sequence[Shard]) -> Tensor:
        """This rank's part of the squared gradient norm."""
        by_layer = defaultdict(list)
        for shard in shards:
            parts = shard.name.split(".")
            layer = ".".join(parts[: 2 if parts[0] == "layers" else 1])
            by_layer[layer if layer in self.layers else "norm"].append(shard)  # with the connection before the norm
        for name, group in by_layer.items():
            self.sums[1, self.layers.index(name)].add_(sum_of_squares(group))
        return self.sums[1].sum()

    def is_spike(self, norm: Tensor) -> Tensor:
        """A norm that clipping would leave alone is never a spike."""
        return norm > (self.factor * self.mean_norm).clamp(min=self.floor)

    def rejects(self, totals: Tensor, norm: Tensor, updates: Tensor) -> Tensor:
        """Whether to skip a step: if one of its totals is not finite, or its gradient norm is a spike.

        `updates` counts the steps that were applied before it. The norm of a step that is applied joins the mean.
        """
        finite, in_mean = totals.isfinite().all(), updates - self.mean_since
        spike = finite & self.is_spike(norm) & (in_mean >= (SETTLING if self.factor else math.inf))
        # Skipping spikes that keep coming would drop a part of the data for good, so they become the new normal.
        # Only the first of a row of them counts: a long row may mean ruined weights, which the host looks into.
        first = spike & (updates > self.last_spike)
        earlier = self.spikes * (updates - self.last_spike <= MEMORY)
        self.recurred.copy_(first & (earlier >= RECURRING))
        self.spikes.copy_((earlier + first) * ~self.recurred)
        self.last_spike.copy_(torch.where(spike, updates, self.last_spike))
        skip = ~finite | (spike & ~self.recurred)
        moved = self.mean_norm + (norm - self.mean_norm) / (in_mean + 1).clamp(max=MEMORY)
        self.mean_norm.copy_(torch.where(skip, self.mean_norm, torch.where(self.recurred, norm, moved)))
        return skip

    def accept(self, norm: float) -> None:
        """Takes this norm as the usual one from now on."""
        self.mean_norm.fill_(norm)
        self.spikes.zero_()

    def forget(self, updates: Tensor) -> None:
        """Begins a new mean, as at the start of a run, because the data is about to change."""
        self.mean_since.copy_(updates)
        self.spikes.zero_()

    def counters(self) -> dict[str, float]:
        """The state to save."""
        return dict(zip(COUNTERS, self.state.tolist(), strict=True))

    def restore(self, counters: dict[str, Any]) -> None:
        self.state.copy_(torch.tensor([counters.get(name, 0.0) for name in COUNTERS], dtype=torch.float64))

    def diagnose(self, sums: Sequence[float], loss: float, mean_norm: float) -> tuple[str, str]:
        """The layer at fault in a skipped step and what is wrong, from `sums` added over all ranks."""
        outputs = dict(zip(self.layers, [*sums[: len(self.layers) - 1], loss], strict=True))
        squares = dict(zip(self.layers, sums[len(self.layers) :], strict=True))
        for kind, values in (("output", outputs.items()), ("gradient", reversed(squares.items()))):
            for layer, value in values:
                if not math.isfinite(value):
                    return layer, f"{layer} is the first layer whose {kind} is not finite"
        layer, norm = max(squares, key=squares.__getitem__), math.sqrt(sum(squares.values()))
        return layer, f"the gradient norm spikes to {norm:.3g} from a mean of {mean_norm:.3g}, mostly in {layer}"
