"""How many micro-batches share one wgrad GEMM of the routed experts. The engine and the planner both ask here.

Each wgrad reads and writes its weights' FP32 gradients, 8 bytes a weight, however few rows it sums over. Below about
1,350 rows an expert, that takes an H100 longer than the FP8 arithmetic does. Holding the operands of a few
micro-batches back, and adding their wgrads in one GEMM, saves those passes.
"""

from megatrain.config.layout import Layout
from megatrain.recipes import BF16, FP8_BLOCKS
from megatrain.schema.config import Config

MERGED_FORMATS = (BF16, FP8_BLOCKS)
"""The formats of weights for which there is a kernel that merges."""
ENOUGH_ROWS = 2048
"""For one expert in one wgrad. No more than these are held back, which bounds the memory that it costs."""


def merged_wgrads(config: Config, layout: Layout, recompute: str) -> int:
    """The number for this layout, on kernels that can merge. 1 means that each backward runs its own wgrad."""
    model, parallel = config.model, layout.parallel
    experts_have_copies = layout.copies * parallel.tp > parallel.ep
    if parallel.engine != "torch" or (parallel.zero_stage > 1 and experts_have_copies):
        return 1  # the gradient is reduced after each backward
    if layout.copies * parallel.tp * parallel.pp == 1:
        return 1  # CUDA graphs replay each micro-batch by itself, and an eager step must give the same bits
    if recompute == "blocks":
        return 1  # the operands would take more memory than all that the blocks still save
    if config.train.compile and parallel.tp * parallel.ep == 1:
        return 1  # the experts are inside a compiled graph
    own_tokens = layout.micro_batch_size * config.data.seq_len // parallel.token_shares
    assignments, experts = own_tokens * model.num_experts_per_tok, model.n_routed_experts // parallel.ep
    return max(1, min(config.parallel.max_merged_wgrads, ENOUGH_ROWS * experts // assignments))
