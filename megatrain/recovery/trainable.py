"""What recovery needs of a trainer: a way to read and to replace all of its state."""

from collections.abc import Iterator
from typing import Any, Protocol

from megatrain.model.pieces import Piece


class Trainable(Protocol):
    """One rank's training state: tensors, which are seen as pieces, and a few counters."""

    def pieces(self, moments: bool = True, primary_only: bool = False) -> Iterator[Piece]:
        """Yields writable views of this rank's master weights and, with `moments`, of the optimizer's state.

        With `primary_only`, a value that several ranks keep is yielded by only one of them.
        """

    def counters(self) -> dict[str, Any]:
        """Returns the state that is not in `pieces`, as JSON values."""

    def restore(self, counters: dict[str, Any]) -> None:
        """Sets the counters, and takes up the values that have been written into the pieces."""

    def reset(self) -> None:
        """Returns to the state before step 1, with the initial weights that the seed gives."""
