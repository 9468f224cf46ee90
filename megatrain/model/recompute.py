"""`train.recompute=projections`: attention's queries, keys and values are made again in backward, and it runs once.

Context parallelism treats the keys and values of all tokens in this way, whatever `train.recompute` is.

torch's selective checkpoints cannot do this. They do not see inside a compiled kernel such as masked attention, so
they run it twice, and they send every other operation through Python.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

Result = TypeVar("Result")


def attend_recomputing_inputs(
    attend: Callable[..., Result], project: Callable[..., Sequence[Tensor]], *latents: Tensor
) -> Result:
    """attend(*project(*latents)), keeping for backward nothing that `project` makes. Calls may be nested."""
    if torch.compiler.is_compiling():  # the compiler recomputes a checkpoint's outputs wherever backward needs them
        return attend(*checkpoint(project, *latents, use_reentrant=False, preserve_rng_state=False))
    inputs = checkpoint(
        lambda *x: _SaveForBackward.apply(*project(*x)), *latents, use_reentrant=False, preserve_rng_state=False
    )
    node = inputs[0].grad_fn
    if node is None:  # all that comes before is frozen
        return attend(*inputs)
    places = {id(x.untyped_storage()): place for place, x in enumerate(inputs)}
    recomputed = cache(lambda: node.saved_tensors)  # reading these makes the checkpoint run `project` again

    others: list[Tensor] = []

    def pack(x: Tensor) -> Any:
        """Of an input, or of a view of one, only the place and the layout are kept."""
        if (place := places.get(id(x.untyped_storage()))) is not None:
            return place, x.shape, x.stride(), x.storage_offset()
        others.append(x.detach())
        return len(others) - 1

    def unpack(kept: Any) -> Tensor:
        return saved()[kept] if isinstance(kept, int) else recomputed()[kept[0]].as_strided(*kept[1:])

    with saved_tensors_hooks(pack, unpack):
        out = attend(*inputs)
    # The others are saved in the usual way after all, so that a checkpoint around this call can drop them.
    holder = _SaveForBackward.apply(latents[0].new_empty(0).requires_grad_(), *others)[0]
    saved = cache(lambda: holder.grad_fn.saved_tensors[1:])
    others.clear()
    return out


class _SaveForBackward(torch.autograd.Function):
    """Passes tensors on, and saves them, so that the checkpoint around it can give them back."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        return tuple(x.view_as(x) for x in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads
