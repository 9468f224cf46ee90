"""The seam through which tokens and vocabulary can be shared out."""

from torch import Tensor


class SequenceParallel:
    """Between blocks, each of several holders may have a slice of the tokens [T, ...]. This one holds them all."""

    def own(self, x: Tensor, dim: int = 0) -> Tensor:
        """This holder's slice of something that all of them know."""
        return x

    def gather(self, x: Tensor) -> Tensor:
        """From a slice to all tokens."""
        return x

    def scatter(self, x: Tensor) -> Tensor:
        """From a partial result for all tokens to the summed result for a slice."""
        return x

    def stack(self, x: Tensor) -> Tensor:
        """Every holder's x, along a new first dimension, without gradient."""
        return x[None]
