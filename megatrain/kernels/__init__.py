"""The operations that the layers are made of, each with a definition in plain torch and, for most, a Triton kernel.

`definitions/` lists the operations by subject, `operands.py` and `groups.py` what they pass to each other,
and `triton/` has their fast back end. Attention has files of its own, and so do operations that only some models run.
"""

from megatrain.kernels.attention import attention, document_mask
from megatrain.kernels.matmul import matmul

__all__ = ["attention", "document_mask", "matmul"]
