"""What the layers need to know of a micro-batch besides its hidden states. It is made once, and all blocks share it."""

from dataclasses import dataclass

from torch import Tensor

from megatrain.kernels.attention import DocumentMask
from megatrain.kernels.rotation import Rotation
from megatrain.model.kv_cache import Window


@dataclass(frozen=True)
class Context:
    """For B whole sequences of length S, or in generation for the next S tokens of each. `Batch` has more on shapes."""

    ids: Tensor
    """[B, S]"""
    rotate: Rotation
    """The rotary embedding at the tokens' positions."""
    future_ids: Tensor | None = None
    padding: Tensor | None = None
    """These two are as in `Batch`. Generation has neither."""
    documents: Tensor | None = None
    """[B, S]. If it is set, no layer may look back past the start of a token's document."""
    mask: "DocumentMask | None" = None
    """`documents`, in the form that the attention kernel takes."""
    recompute: str = "none"
    """`train.recompute`"""
    window: Window | None = None
    """Set in generation, where the earlier tokens are in the KV cache."""

    @property
    def shape(self) -> tuple[int, int]:
        """(B, S)"""
        return self.ids.shape[0], self.ids.shape[1]
