"""What every block needs to know about the tokens in hand. Hidden states themselves are flat: [B·S, width]."""

from dataclasses import dataclass

from torch import Tensor

from megatrain.kernels.attention import DocumentMask
from megatrain.model.cache import Window
from megatrain.model.rope import Rotation


@dataclass(frozen=True)
class Context:
    shape: tuple[int, int]  # B, S
    rotate: Rotation
    documents: Tensor | None = None  # [B, S] ids; attention stays inside a document
    recompute: str = "none"
    mask: "DocumentMask | None" = None  # `documents`, in the form that dense attention takes
    window: Window | None = None  # in generation, where attention finds the earlier tokens
