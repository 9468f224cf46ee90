"""Which part of the model an operation belongs to, read off the Python stack. Categories change no total."""

import sys
from types import FrameType

OTHER = "residuals, embedding, guard"
UNDERFLOW = "underflow counts"
EXCHANGE = "expert exchange copies"
ROUTING = "routing"
HEAD = "head passes"
LAYERS = "quantise, norm, SwiGLU, permute"
ROPE = "RoPE and head assembly"
CONNECTIONS = "residual connections"
COMPRESSORS = "compressors and lists of rows"
AROUND_RULE = "convolution, decay and gates"
OPTIMIZER = "optimizer and weight casts"

# A part of a file's path; the functions in it, or None for all; and their category. The innermost match decides.
SOURCES: list[tuple[str, tuple[str, ...] | None, str]] = [
    ("precision/state.py", ("count_underflow", "count_nonzero"), UNDERFLOW),
    ("precision/transfer.py", None, EXCHANGE),
    ("parallel/expert.py", None, EXCHANGE),
    ("parallel/routes.py", None, EXCHANGE),
    ("kernels/groups.py", None, ROUTING),
    ("/routing.py", None, ROUTING),
    ("model/router.py", None, ROUTING),
    ("optim/quantile_balance.py", ("count_shortfalls",), ROUTING),
    ("model/objective.py", ("balance",), ROUTING),
    ("precision/head.py", None, HEAD),
    ("model/objective.py", ("cross_entropy",), HEAD),
    ("precision/fused.py", None, LAYERS),
    ("precision/shared_norm.py", None, LAYERS),
    ("model/rope.py", None, ROPE),
    ("precision/heads.py", None, ROPE),
    ("model/layers/latent_attention.py", None, ROPE),
    ("model/layers/grouped_query_attention.py", None, ROPE),
    ("/split_heads.py", None, ROPE),
    ("precision/grouped.py", ("_rotate_forward", "_rotate_backward"), ROPE),
    ("precision/grouped.py", None, LAYERS),
    ("model/layers/compress", None, COMPRESSORS),
    ("model/layers/delta_attention.py", None, AROUND_RULE),
    ("kernels/triton/convolution.py", None, AROUND_RULE),
    ("kernels/triton/gates.py", None, AROUND_RULE),
    ("/streams.py", None, CONNECTIONS),
    ("model/connections/", None, CONNECTIONS),
    ("megatrain/optim/", None, OPTIMIZER),
    ("/fsdp/", None, "FSDP copies"),
    ("model/embedding.py", None, OTHER),
    ("model/layers/moe.py", None, OTHER),
    ("model/block.py", None, OTHER),
    ("model/residual.py", None, OTHER),
    ("train/guard.py", None, OTHER),
]


def running_category() -> str | None:
    """The category of the calling code, or None inside one of autograd's own backward nodes."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        for path, functions, category in SOURCES:
            if path in frame.f_code.co_filename and (functions is None or frame.f_code.co_name in functions):
                return category
        frame = frame.f_back
    return None
