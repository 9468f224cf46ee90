"""Keeps FSDP from confusing a forward and a backward that take turns on the same modules. It uses FSDP's private API.

FSDP notes on each module which pass is under way. It takes a forward that enters a module during a backward for a
recomputation, and adds no hooks to it, so that micro-batch's gradients would not be reduced block by block. Each pass
of a pair therefore has its own copy of those notes, which is put back whenever its turn comes.

The gathered weights and their gradients stay shared. Under ZeRO 1 and 2 no paired pass frees the weights, and only the
backward touches the gradients.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from megatrain.private_api import require_private_api


class FsdpPassState:
    """FSDP's notes on the pass that is under way in `root`, a module that it has sharded."""

    def __init__(self, root: nn.Module) -> None:
        self._states: list[Any] = [
            module._get_fsdp_state() for module in root.modules() if isinstance(module, FSDPModule)
        ]
        self._noted_on = [*self._states, *(group for state in self._states for group in _parameter_groups(state))]
        require_private_api("torch", self._states[0], "_state_ctx.iter_forward_root")
        for owner in self._noted_on:
            require_private_api("torch", owner, "_training_state")

    def save(self) -> Callable[[], None]:
        """Returns the function that puts the notes back as they are now."""
        shared = self._states[0]._state_ctx
        forward_root = shared.iter_forward_root
        training_states = [owner._training_state for owner in self._noted_on]

        def restore() -> None:
            shared.iter_forward_root = forward_root
            for owner, training_state in zip(self._noted_on, training_states, strict=True):
                owner._training_state = training_state

        return restore


def _parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    require_private_api("torch", state, "_fsdp_param_group")  # torch 2.11 has one at most
    return [state._fsdp_param_group] if state._fsdp_param_group else []
