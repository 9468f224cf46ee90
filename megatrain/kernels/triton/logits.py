"""The kernel that finds attention's largest logit, for QK-clip: attention's first GEMM alone, storing no score."""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _channels(X, tokens, S, STRIDE: tl.constexpr, START: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr):
    """WIDTH channels of one head from START on, for these tokens. It has zeros past the head or the sequence."""
    channels = START + tl.arange(0, WIDTH)[None, :]
    return tl.load(X + tokens[:, None].to(tl.int64) * STRIDE + channels, (tokens[:, None] < S) & (channels < D), 0.0)


@triton.jit(do_not_specialize=["L", "S"])
def largest_logits(
    Q, K, DOCUMENT_STARTS, POSITIONS, OUT, L, S, H: tl.constexpr, D: tl.constexpr,
    FIRST: tl.constexpr, REST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """OUT [B·H, blocks]: the largest q·k of each block of queries over the keys that they see.

    Q is [B, L, H, D] and K [B, S, H, D]. POSITIONS [L] has the queries' places, if L is less than S.
    A dot needs a width that is a power of two, so a head is taken in two parts: 192 channels as 128 and 64.
    """
    blocks = tl.cdiv(L, BLOCK)
    head, block = tl.program_id(0) // blocks, blocks - 1 - tl.program_id(0) % blocks  # the longest rows start first
    sequence = (head // H).to(tl.int64)
    Q += (sequence * L * H + head % H) * D
    K += (sequence * S * H + head % H) * D
    queries = block * BLOCK + tl.arange(0, BLOCK)
    ends = tl.minimum(queries, L - 1)
    if POSITIONS is not None:
        ends = tl.load(POSITIONS + ends).to(tl.int32)
    starts = tl.zeros((BLOCK,), tl.int32)
    if DOCUMENT_STARTS is not None:
        starts = tl.load(DOCUMENT_STARTS + sequence * S + ends).to(tl.int32)
    q_first = _channels(Q, queries, L, H * D, 0, FIRST, D)
    if REST:
        q_rest = _channels(Q, queries, L, H * D, FIRST, REST, D)
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    for key_block in tl.range(tl.min(starts, 0) // BLOCK, tl.max(ends, 0) // BLOCK + 1, num_stages=2):
        keys = key_block * BLOCK + tl.arange(0, BLOCK)
        scores = tl.dot(q_first, tl.trans(_channels(K, keys, S, H * D, 0, FIRST, D)), input_precision="ieee")
        if REST:
            scores = tl.dot(
                q_rest, tl.trans(_channels(K, keys, S, H * D, FIRST, REST, D)), scores, input_precision="ieee"
            )
        seen = (keys[None, :] <= ends[:, None]) & (keys[None, :] >= starts[:, None])
        best = tl.maximum(best, tl.max(tl.where(seen, scores, float("-inf")), 1))
    tl.store(OUT + head * blocks + block, tl.max(tl.where(queries < L, best, float("-inf")), 0))
