"""For layers that look a few tokens back, but never past the start of a document: a shift, and a short convolution."""

from megatrain.kernels.convolution import earlier, short_convolution

__all__ = ["earlier", "short_convolution"]
