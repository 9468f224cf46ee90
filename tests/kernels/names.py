"""Which kernels a test of one recipe on one GPU cannot expect to be launched."""

SCALED = {"order_scales", "scaled_gemm", "scaled_weight_gradient"}
"""Those of Blackwell."""
MICROSCALING = SCALED | {"decode_operand"}
"""With the emulation of MXFP8. `test_scaled_gemm.py` tests them all."""
