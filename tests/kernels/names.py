"""Which kernels a test of one recipe on one GPU cannot expect to be launched."""

SCALED = {"order_scales", "scaled_gemm", "scaled_weight_gradient"}
"""Those of Blackwell."""
MICROSCALING = SCALED | {"decode_operand"}
"""With the emulation of MXFP8. `test_scaled_gemm.py` tests them all."""
ON_SEVERAL_RANKS = {"count_visits", "place_visits", "pack", "own_choices", "softmax_stats", "softmax_gradient"}
ON_SEVERAL_RANKS |= {"transpose_codes", "merged_weight_gradient"}
FOR_OTHER_RUNS = {"sum_parts", "largest_logits"}
"""These need many tokens, or a setting that is off by default."""
