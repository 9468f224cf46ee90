"""The seam through which the model takes part in tensor and sequence parallelism, without knowing of ranks."""

from torch import Tensor


class SequenceParallel:
    """The tensor-parallel ranks, each of which has a slice of the tokens between layers.

    This class is a single rank, for which every operation does nothing. `parallel/tensor.py` puts a subclass with
    collectives in its place.
    """

    def own(self, x: Tensor, dim: int = 0) -> Tensor:
        """This rank's slice of something that every rank has whole, such as its tokens' ids or its heads' biases."""
        return x

    def gather(self, x: Tensor) -> Tensor:
        """An all-gather: from this rank's tokens to all tokens."""
        return x

    def scatter(self, x: Tensor) -> Tensor:
        """A reduce-scatter: from a partial sum for all tokens to the whole sum for this rank's."""
        return x

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's x along a new first dimension, without a gradient."""
        return x[None]
