"""AdamW on flat FP32 shards, through torch's fused kernel (private API).

Clipping and skipping are part of that kernel, and are decided on the device, so the host never waits for a step.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.model.pieces import Piece
from megatrain.optim.groups import group_shards
from megatrain.parallel.shards import Shard
from megatrain.schema.training import OptimizerConfig
from megatrain.spec.parameters import ParameterSpec

WIDENED_AT_ONCE = 1 << 25
"""Values of BF16 moments that are held in FP32 at one time."""


class _Operands(NamedTuple):
    """Four FP32 tensors of one shape. The update writes to the last three."""

    grad: Tensor
    value: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


@dataclass(frozen=True)
class _Update:
    """The fused kernel, with one step's settings for one kind of group."""

    config: OptimizerConfig
    steps: Tensor
    lr: Tensor
    weight_decay: float
    grad_divisor: Tensor | None
    skip: Tensor

    def __call__(self, operands: Sequence[_Operands]) -> None:
        grads, values, exp_avgs, exp_avg_sqs = map(list, zip(*operands, strict=True))
        torch._fused_adamw_(
            values, grads, exp_avgs, exp_avg_sqs, [], [self.steps] * len(operands),
            lr=self.lr, beta1=self.config.betas[0], beta2=self.config.betas[1], eps=self.config.eps,
            weight_decay=self.weight_decay, amsgrad=False, maximize=False,
            grad_scale=self.grad_divisor, found_inf=self.skip,
        )  # fmt: skip


class AdamW:
    """Holds the two moments of each of this rank's trainable shards."""

    def __init__(
        self,
        config: OptimizerConfig,
        parameters: Mapping[str, ParameterSpec],
        shards: Sequence[Shard],
        device: torch.device,
    ) -> None:
        self.config, self.parameters = config, parameters
        self.steps = torch.zeros((), device=device)
        """Updates so far. Skipped steps do not count."""
        dtype = torch.bfloat16 if config.moments == "bf16" else torch.float32
        self.moments = {
            shard.name: [torch.zeros_like(shard.value, dtype=dtype) for _ in range(2)]
            for group in group_shards(shards, parameters).values()
            for shard in group
        }

    def pieces(self, shard: Shard) -> Iterator[Piece]:
        """Views of a shard's moments, under their names in a checkpoint."""
        for kind, moment in zip(("exp_avg", "exp_avg_sq"), self.moments.get(shard.name, ()), strict=False):
            yield from shard.pieces(moment, f"optimizer.{kind}.")

    def step(self, shards: Sequence[Shard], lr: Tensor, grad_divisor: Tensor | None, skip: Tensor) -> None:
        """Updates the shards by their gradients over `grad_divisor`. If the boolean `skip` is set, nothing changes."""
        config = self.config
        self.steps += ~skip
        alike: dict[tuple[float, float], list[Shard]] = defaultdict(list)  # groups with equal settings share a launch
        for group, members in group_shards(shards, self.parameters).items():
            alike[group.relative_lr(config), group.weight_decay(config)] += members
        for (lr_factor, weight_decay), members in alike.items():
            rate = lr if lr_factor == 1 else lr * lr_factor
            self._update_shards(members, _Update(config, self.steps, rate, weight_decay, grad_divisor, skip.float()))

    def _update_shards(self, shards: Sequence[Shard], update: _Update) -> None:
        together = []
        for shard in (shard for shard in shards if len(shard.value)):
            assert shard.grad is not None, f"{shard.name} got no gradient"
            operands = _Operands(shard.grad, shard.value, *self.moments[shard.name])
            if shard.rows is not None:
                _update_rows(operands, shard.rows, len(shard.placement.columns), update)
            elif self.config.moments == "bf16":
                _update_with_narrow_moments(operands, update)
            else:
                together.append(operands)
        if together:
            update(together)


def _update_rows(operands: _Operands, rows: Tensor, width: int, update: _Update) -> None:
    """Updates the rows of a lookup table that were read. The others keep their values and their moments."""
    grad, *tables = (tensor.view(-1, width) for tensor in operands)
    # A repeated row takes its first copy's gradient, so that all copies write back the same values.
    taken = _Operands(grad[torch.searchsorted(rows, rows)], *(table[rows].float() for table in tables))
    update([taken])
    for table, updated in zip(tables, taken[1:], strict=True):
        table[rows] = updated.to(table.dtype)


def _update_with_narrow_moments(operands: _Operands, update: _Update) -> None:
    for grad, value, *narrow in zip(*(tensor.split(WIDENED_AT_ONCE) for tensor in operands), strict=True):
        wide = [moment.float() for moment in narrow]
        update([_Operands(grad, value, *wide)])
        torch._foreach_copy_(narrow, wide)
