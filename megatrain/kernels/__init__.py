"""A few operations, each with a definition in plain torch and a fast back end."""

from megatrain.kernels.attention import attention, document_mask
from megatrain.kernels.matmul import matmul

__all__ = ["attention", "document_mask", "matmul"]
