"""Defines `Callback`, with which a user's Python takes part in a training run, and what its methods are given.

docs/python.md has an example of each method. `train/callback_runner.py` calls them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from megatrain.config import Config


@dataclass(frozen=True)
class Tokens:
    """The T tokens of a micro-batch that this rank has at the model's end. Which those are depends on the layout."""

    step: int
    ids: "Tensor"
    """[T]"""
    targets: "Tensor"
    """[T]: each one's next token. Where that is no target, as in padding or a user's turn, it is 0."""
    hidden: "Tensor"
    """[T, hidden_size]: the trunk's output after the final norm, with a gradient."""
    logits: Callable[[], "Tensor"]
    """Computes the logits [T, vocabulary], with a gradient. They are large, and the usual loss never holds them."""


@dataclass(frozen=True)
class RunState:
    """A run, just after one of its steps."""

    config: "Config"
    step: int
    rank: int
    metrics: Mapping[str, Any]
    """The step's row of metrics so far."""


@dataclass(frozen=True)
class ValidatedRun(RunState):
    """A run that has just been validated."""

    checkpoint: Path
    """This step's checkpoint, which is whole, and which `megatrain.load` and every command can open."""


class Callback:
    """Subclass this, and define any of its methods. Every rank has its own copy."""

    def token_loss(self, tokens: Tokens) -> "Tensor":
        """Returns [T]: a further loss for each token, already weighted. Its mean over the step's targets is minimised.

        A token's value must depend on that token's row alone. The gradient is then the same in every layout.
        """
        raise NotImplementedError

    def metrics(self, run: RunState) -> Mapping[str, float]:
        """Returns numbers for each row of metrics. All ranks call this together, and rank 0's numbers are logged."""
        raise NotImplementedError

    def evaluate(self, run: ValidatedRun) -> Mapping[str, float]:
        """Returns numbers for each row that has a validation. Only rank 0 calls this, while the others wait."""
        raise NotImplementedError
