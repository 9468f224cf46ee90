"""The layers that run a precision recipe on FP32 master weights: linear, RMSNorm, SwiGLU MLP, experts and the head.

`layers.py` and `head.py` are what a model is built from. `fused.py` has their forward and backward passes, and
`state.py` what they share. `choice.py` picks the back end, with the help of `selfcheck.py`.
"""

from megatrain.precision.head import head_loss
from megatrain.precision.layers import Linear, RMSNorm, routed_experts, swiglu_mlp
from megatrain.precision.state import Precision

__all__ = ["Linear", "Precision", "RMSNorm", "head_loss", "routed_experts", "swiglu_mlp"]
