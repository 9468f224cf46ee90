"""The gated delta rule of Kimi's linear attention, with one decay for each key channel.

    S ← diag(e^g)·S;   S ← S + β·k·(v − Sᵀk)ᵀ;   o = Sᵀq

q, k, v and the log-decay g are [B, S, H, D], β is [B, S, H], and the state is [B, H, D, D]. `recurrent` is the rule as
written, and serves decoding. `chunked` gives the same in GEMMs. Training calls `delta_rule`, which takes fla-core's
fused kernel where that passes a check, and otherwise `chunked`. All but fla's kernel work in FP32. Each channel of the
values is independent of the others, so v and the state may be wider than D.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = 64
FORGET = -100.0
"""A log-decay that empties the state: e^FORGET times any value is below FP32's resolution of the next."""


def recurrent(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The definition, a token at a time. Gives the output, and the state after each token."""
    outputs, states = [], []
    for qt, kt, vt, gt, bt in zip(*(x.float().unbind(1) for x in (q, k, v, g, beta)), strict=True):
        state = state * gt.exp()[..., None]
        state = state + kt[..., None] * (bt[..., None, None] * (vt[..., None, :] - kt[..., None, :] @ state))
        outputs.append((qt[..., None, :] @ state).squeeze(-2))
        states.append(state)
    return torch.stack(outputs, 1).to(v.dtype), states


def chunked(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The same in GEMMs, a chunk at a time. Gives the output and the last state."""
    length, dtype = q.shape[1], v.dtype
    size = min(CHUNK, 1 << (length - 1).bit_length())  # a power of two
    # Padding has β = 0 and g = 0, so it leaves the state alone. Each becomes [B, H, chunks, size, ·].
    q, k, v, g, beta = (
        F.pad(x.float().transpose(1, 2), (0, 0, 0, -length % size)).unflatten(2, (-1, size))
        for x in (q, k, v, g, beta[..., None])
    )
    (qk, kk), (q_in, k_in), k_out, decay = _within_chunks(q, k, g.exp().where(g > FORGET, 0))
    # Each token's correction u solves (I + β·kk)·u = β·(v − k_in·S), where S is the state before the chunk.
    solved = torch.linalg.solve_triangular(beta * kk, beta * torch.cat([v, k_in], -1), upper=False, unitriangular=True)
    outputs, solved_parts = [], solved.split([v.shape[-1], k.shape[-1]], -1)
    for parts in zip(*(x.unbind(2) for x in (*solved_parts, q_in, qk, k_out, decay)), strict=True):
        from_values, from_state, queries, scores, keys, kept = parts
        u = from_values - from_state @ state
        outputs.append(queries @ state + scores @ u)
        state = state * kept.mT + keys.mT @ u
    return torch.cat(outputs, 2)[:, :, :length].transpose(1, 2).to(dtype), state


def _within_chunks(q: Tensor, k: Tensor, decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The terms that do not depend on the state, from q, k and each token's decay, all [B, H, chunks, size, D].

    They are: the decayed q·k and k·k between a chunk's tokens, stacked; q and k decayed from the chunk's start,
    stacked; k decayed to its end; and the decay over the whole chunk.

    Runs of tokens are merged in pairs. Across a pair, the decay is that to the boundary times that from it, so only
    factors up to 1 are ever multiplied, and nothing overflows however fast a channel forgets.
    """
    pairs = torch.stack([(q * k).sum(-1), torch.zeros_like(q[..., 0])])[..., None, None]
    inward, outward, decay = (x.unsqueeze(-2) for x in (torch.stack([q, k]) * decay, k, decay))  # [.., runs, length, D]
    while decay.shape[-3] > 1:
        (p0, p1), (i0, i1), (o0, o1), (d0, d1) = (
            x.unflatten(-3, (-1, 2)).unbind(-3) for x in (pairs, inward, outward, decay)
        )
        pairs = torch.cat([F.pad(p0, (0, p0.shape[-1])), torch.cat([i1 @ o0.mT, p1], -1)], -2)
        inward, outward, decay = torch.cat([i0, i1 * d0], -2), torch.cat([o0 * d1, o1], -2), d0 * d1
    return pairs.squeeze(-3), inward.squeeze(-3), outward.squeeze(-3), decay.squeeze(-3)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """For training, from an empty state: through fla-core for BF16 on a GPU that has it, and otherwise `chunked`."""
    return _train(q, k, v, g, beta, None)[0]


def delta_rule_from_any_state(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
    """`delta_rule` before the first state S is known. The output is then o + R·S, and the last state Z + M·S.

    Gives [o, R] side by side, [B, S, H, 2·D], and [Z, M], [B, H, D, 2·D] in FP32. R and M are what D more channels
    give, whose values are zero and whose first state is the identity.
    """
    size, empty = v.shape[-1], _empty_state(q)
    state = torch.cat([empty, empty + torch.eye(size, dtype=empty.dtype, device=v.device)], -1)
    return _train(q, k, F.pad(v, (0, size)), g, beta, state)


def states_before(maps: Tensor) -> Tensor:
    """From [Z, M] of n runs in order, [H, n, D, 2·D], to the state before each run, [H, n, D, D]. The first is empty.

    Two runs in a row act as one, with Z₂ + M₂·Z₁ and M₂·M₁. So half as many runs give the state before each pair, and
    the number of steps grows only as log n.
    """
    heads, runs, size, _ = maps.shape
    if runs == 1:
        return maps.new_zeros(heads, 1, size, size)
    even = F.pad(maps, (0, 0, 0, 0, 0, 1)) if runs % 2 else maps
    z1, m1, z2, m2 = even.reshape(-1, 2, size, 2, size).permute(1, 3, 0, 2, 4).flatten(0, 1).unbind()
    pairs = torch.cat([z2.baddbmm(m2, z1), m2 @ m1], -1).unflatten(0, (heads, -1))
    before_pairs = states_before(pairs).flatten(0, 1)
    return torch.stack([before_pairs, z1.baddbmm(m1, before_pairs)], 1).view(heads, -1, size, size)[:, :runs]


def _train(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> tuple[Tensor, Any]:
    """The output; and if there is a first state, the last."""
    if v.is_cuda and v.dtype == torch.bfloat16 and (kernel := _checked_fla(v.device, (k.shape[-1], v.shape[-1]))):
        return kernel(q, k, v, g, beta, state)
    # Its steps hold many times the memory of its inputs, so backward recomputes them, a segment at a time.
    recomputed = partial(checkpoint, chunked, use_reentrant=False, preserve_rng_state=False)
    run: Any = recomputed if torch.is_grad_enabled() else chunked
    segment_length = CHUNK * (4 if q.is_cpu else 64)
    state, outputs = _empty_state(q) if state is None else state, []
    for segment in zip(*(x.split(segment_length, 1) for x in (q, k, v, g, beta)), strict=True):
        out, state = run(*segment, state)
        outputs.append(out)
    return torch.cat(outputs, 1), state


def _empty_state(q: Tensor) -> Tensor:
    batch, _, heads, size = q.shape
    return q.new_zeros((batch, heads, size, size), dtype=torch.float32)


@cache
def _checked_fla(device: torch.device, sizes: tuple[int, int]) -> Callable[..., Any] | None:
    """fla's kernel, if it is installed and works at these widths of keys and values. A warning tells of a failure."""
    if find_spec("fla") is None:
        return None
    try:
        return _fla_if_it_agrees(device, *sizes)
    except Exception as error:  # an import error, a compiler's error or a wrong result: all disqualify it
        cause = f"{type(error).__name__}: {error}"
        print(f"WARNING: delta attention runs in plain torch, because fla-core failed: {cause}", file=sys.stderr)
        return None


def _fla_if_it_agrees(device: torch.device, size: int, v_size: int) -> Callable[..., Any]:
    """Raises unless the kernel's results and gradients match ours to BF16's precision. Wide values get a state."""
    from fla.ops.kda import chunk_kda

    def kernel(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> Any:
        states = {} if state is None else {"initial_state": state, "output_final_state": True}
        return chunk_kda(q.to(v.dtype), k.to(v.dtype), v, g, beta, scale=1.0, **states)

    # The identity hooks keep this graph apart from any recomputation that the caller is in.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
    ):
        generator = torch.Generator().manual_seed(0)
        q, k, g = torch.randn(3, 2, 200, 2, size, generator=generator).to(device)
        v, grad = torch.randn(2, 2, 200, 2, v_size, generator=generator).to(device)
        first, state_grad = torch.randn(2, 2, 2, size, v_size, generator=generator).to(device)
        g = (-0.1 * g.abs()).index_fill(1, torch.tensor([90], device=device), FORGET)
        given = (F.normalize(q, dim=-1), F.normalize(k, dim=-1), v.bfloat16(), g, q[..., 0].sigmoid())
        inputs = [x.requires_grad_() for x in given]
        has_state = v_size > size
        grads = [grad.bfloat16(), state_grad][: 1 + has_state]
        runs = kernel(*inputs, state=first if has_state else None), chunked(*inputs, state=first * has_state)  # type: ignore[misc]
        outputs = (run[: len(grads)] for run in runs)
        got, want = ([*out, *torch.autograd.grad(out, inputs, grads)] for out in outputs)
    if not all((a.float() - b.float()).norm() <= 0.03 * b.float().norm() for a, b in zip(got, want, strict=True)):
        raise RuntimeError("its chunk_kda disagrees with the delta rule")
    return kernel
