"""AdamW on flat FP32 shards, through torch's fused kernel (private API). It never syncs with the host."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from megatrain.model.pieces import Piece
from megatrain.parallel.shards import Shard
from megatrain.schema.training import OptimizerConfig

WIDENED_AT_ONCE = 1 << 25


def sum_of_squares(shards: Sequence[Shard]) -> Tensor | float:
    """This rank's part of the squared gradient norm."""
    grads = [shard.grad for shard in shards if shard.primary and shard.grad is not None and len(shard.grad)]
    if grads and grads[0].is_cuda:
        return torch.stack(torch._foreach_norm(grads)).double().square().sum()
    # The CPU's norm adds in one long FP32 chain, which is off by a percent at 10⁸ elements.
    return torch.stack([(c * c).sum() for g in grads for c in g.split(1 << 18)]).double().sum() if grads else 0.0


class AdamW:
    def __init__(self, config: OptimizerConfig, shards: Sequence[Shard], device: torch.device) -> None:
        self.config, self.steps = config, torch.zeros((), device=device)
        dtype = torch.bfloat16 if config.moments == "bf16" else torch.float32
        self.moments = {
            shard.name: [torch.zeros_like(shard.value, dtype=dtype) for _ in range(2)]
            for shard in shards
            if shard.trainable
        }

    def pieces(self, shard: Shard) -> Iterator[Piece]:
        for kind, moment in zip(("exp_avg", "exp_avg_sq"), self.moments.get(shard.name, ()), strict=False):
            yield from shard.pieces(moment, f"optimizer.{kind}.")

    def step(self, shards: Sequence[Shard], lr: Tensor, grad_norm: Tensor, skip: Tensor) -> None:
        """Clips and updates. If the boolean `skip` is set, nothing changes."""
        self.steps += ~skip
        clip = self.config.clip_norm
        divisor = (grad_norm / clip).clamp(min=1).float() if clip else None
        update = partial(self._update, divisor=divisor, skip=skip)
        groups: dict[bool, list[list[Tensor]]] = {True: [], False: []}  # by whether they decay
        for shard in shards:
            if not (shard.trainable and len(shard.value)):
                continue
            assert shard.grad is not None, f"{shard.name} got no gradient"
            state, decays = [shard.value, *self.moments[shard.name]], len(shard.placement.shape) > 1
            if shard.rows is not None:  # rows that were not read keep their values and moments
                tables = [tensor.view(-1, len(shard.placement.columns)) for tensor in state]
                # A repeated row takes its first copy's gradient, so that all copies write back the same values.
                grad = shard.grad.view(-1, tables[0].shape[1])[torch.searchsorted(shard.rows, shard.rows)]
                taken = [table[shard.rows].float() for table in tables]
                update([[grad, *taken]], lr * self.config.engram_lr_factor, False)
                for table, rows in zip(tables, taken, strict=True):
                    table[shard.rows] = rows.to(table.dtype)
            elif self.config.moments == "fp32":
                groups[decays].append([shard.grad, *state])
            else:
                for grad, value, *narrow in zip(*(x.split(WIDENED_AT_ONCE) for x in (shard.grad, *state)), strict=True):
                    wide = [moment.float() for moment in narrow]
                    update([[grad, value, *wide]], lr, decays)
                    torch._foreach_copy_(narrow, wide)
        for decays, group in groups.items():
            update(group, lr, decays)

    def _update(
        self, rows: Sequence[Sequence[Tensor]], lr: Tensor, decays: bool, divisor: Tensor | None, skip: Tensor
    ) -> None:
        if rows:
            grads, values, firsts, seconds = map(list, zip(*rows, strict=True))
            config = self.config
            torch._fused_adamw_(
                values, grads, firsts, seconds, [], [self.steps] * len(rows),
                lr=lr, beta1=config.betas[0], beta2=config.betas[1], eps=config.eps,
                weight_decay=config.weight_decay * decays, amsgrad=False, maximize=False,
                grad_scale=divisor, found_inf=skip.float(),
            )  # fmt: skip
