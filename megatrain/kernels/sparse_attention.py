"""The operations of DeepSeek Sparse Attention (DSA), with their definitions in plain torch.

The lightning indexer scores the keys that each query sees (`index_scores`), and keeps the k best (`select`).
Attention then reads only those (`attend`). The indexer learns to predict attention's probabilities (`indexer_kl`).

Queries are [T, H, W] and keys [N, W], for all sequences of a micro-batch; all heads share the keys. A selection [T, k]
holds the keys' row numbers, and -1 in any slot that is empty. Everything goes a *run* of queries at a time, so nothing
here is as large as S × S.

On the Triton back end, each operation hands its runs to `triton/sparse_attention.py`. `cases` compares the two.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, random_inputs, tolerance_of
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.gemm_variant import Gpu
from megatrain.kernels.matmul import compute_dtype
from megatrain.kernels.rows import add_rows
from megatrain.quant import mxfp4, quantize
from megatrain.spec.layers.sparse_attention import SPARSE_RUN_ON_CPU, SPARSE_RUN_ON_GPU


class KeyRanges(NamedTuple):
    """Query t sees the keys first[t] ≤ s < stop[t], which may be none. They are all of its own sequence."""

    first: Tensor
    stop: Tensor
    sequences: int
    """The queries are this many equal runs, and so are the keys."""
    reach: Sequence[int] | None = None
    """What the host knows, which saves work: a sequence's i-th query sees only among its first reach[i] keys."""


class Attended(NamedTuple):
    """What `attend` gives. Only the output has a gradient."""

    out: Tensor
    """[T, H, width]. Backward reads it, so it must not be changed in place."""
    probabilities: Tensor
    """[T, k] in FP32: each slot's, summed over the heads."""
    largest_logits: Tensor
    """[H] in FP32: each head's largest scaled q·k, for QK-clip."""


Target = tuple[slice, slice | Tensor, Tensor, Tensor]
"""What the indexer learns from in one run: the queries, their keys, which of those are masked, their probabilities."""


def causal_ranges(
    positions: Tensor, latest: Sequence[int], shape: tuple[int, int], documents: Tensor | None
) -> KeyRanges:
    """For keys that are whole sequences [B, S], as `documents` is, and queries at these positions [L] of each.

    `latest` is the host's upper bound on each position.
    """
    sequences, length = shape
    origins = torch.arange(sequences, device=positions.device)[:, None] * length
    first = origins.expand(-1, len(positions))
    if documents is not None:
        first = first + torch.searchsorted(documents.contiguous(), documents[:, positions].contiguous())
    reach = [position + 1 for position in latest]
    return KeyRanges(first.flatten(), (origins + positions + 1).flatten(), sequences, reach)


def _launches() -> Any:
    """The Triton back end's module. Only its use imports Triton, which may be missing."""
    from megatrain.kernels.triton import sparse_attention

    return sparse_attention


def hadamard(x: Tensor) -> Tensor:
    """An orthonormal rotation of the last dimension. It keeps every q·k, and spreads outliers over the channels."""
    size = x.shape[-1]
    for level in range(size.bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x * size**-0.5


def rotate_and_round(kernels: TorchKernels, x: Tensor, element: str) -> Tensor:
    """The indexer's queries or keys after `hadamard`, rounded with a straight-through gradient, in x's dtype.

    `e2m1` is MXFP4, and `e4m3` is FP8 with a power of two as each head's scale. BF16 holds either exactly.
    """
    block = mxfp4.BLOCK if element == "e2m1" else (1, x.shape[-1])
    if isinstance(kernels, Gpu):
        return _launches().RotateAndRound.apply(x, block[1], element == "e2m1")
    rotated = hadamard(x.float())
    rounded = quantize(rotated.detach().flatten(0, -2), element, block).dequantize().view(x.shape)
    return (rounded + (rotated - rotated.detach())).to(x.dtype)


def _runs(x: Tensor, length: int, per_query: int) -> Iterator[slice]:
    """Runs of x's rows, each within one sequence of `length`, for temporaries of `per_query` values a row."""
    size = max(1, (SPARSE_RUN_ON_CPU if x.is_cpu else SPARSE_RUN_ON_GPU) // max(1, per_query))
    for first in range(0, len(x), length):
        for start in range(first, first + length, size):
            yield slice(start, min(start + size, first + length))


def _runs_with_keys(q: Tensor, keys: Tensor, visible: KeyRanges, per_pair: int) -> Iterator[tuple[slice, slice]]:
    """Runs of queries, each with its sequence's keys as far as any of them may see."""
    length, count = len(q) // visible.sequences, len(keys) // visible.sequences
    for rows in _runs(q, length, per_pair * count):
        sequence, start = divmod(rows.start, length)
        reach = count if visible.reach is None else max(visible.reach[start : start + rows.stop - rows.start])
        if reach := min(reach, count):
            yield rows, slice(sequence * count, sequence * count + reach)


def _runs_of_sequences(q: Tensor, keys: Tensor, visible: KeyRanges) -> Iterator[tuple[slice, slice, int]]:
    """`_runs_with_keys` for the kernels, with the number of sequences in each run.

    Short sequences share a run, as in decoding, unless a `reach` lets each run leave out some keys.
    """
    length, count = len(q) // visible.sequences, len(keys) // visible.sequences
    together = SPARSE_RUN_ON_GPU // (length * count) if visible.reach is None and length * count else 0
    if not together:
        yield from ((rows, seen, 1) for rows, seen in _runs_with_keys(q, keys, visible, 1))
        return
    for first in range(0, visible.sequences, together):
        stop = min(first + together, visible.sequences)
        yield slice(first * length, stop * length), slice(first * count, stop * count), stop - first


def _masked(visible: KeyRanges, queries: slice, keys: slice) -> Tensor:
    """[queries, keys]: True where the query does not see the key."""
    key = torch.arange(keys.start, keys.stop, device=visible.first.device)
    return (key < visible.first[queries, None]) | (key >= visible.stop[queries, None])


def _widen(q: Tensor, keys: Tensor) -> list[Tensor]:
    return [x.detach().to(compute_dtype(q)).contiguous() for x in (q, keys)]


def _gather_keys(keys: Tensor, selection: Tensor) -> Tensor:
    return keys.index_select(0, selection.flatten().clamp(min=0)).unflatten(0, selection.shape)


def _scatter_add(total: Tensor, selection: Tensor, rows: Tensor) -> None:
    """total[selection] += rows.

    An empty slot's row is zero, and may go anywhere. Those are spread out, as a GPU adds to one row serially.
    """
    index = selection.flatten()
    anywhere = torch.arange(len(index), device=index.device) % len(total)
    add_rows(total, index.where(index >= 0, anywhere), rows.flatten(0, 1))


def _logits(q: Tensor, keys: Tensor, masked: Tensor, scale: float) -> Tensor:
    return (q @ keys.mT).float().mul_(scale).masked_fill_(masked[:, None], -torch.inf)


def _softmax(logits: Tensor, masked: Tensor, sink: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The probabilities [t, H, k], which are 0 for a query without keys; and the sink's, [t, H]."""
    if sink is None:
        return logits.softmax(-1).masked_fill_(masked[:, None], 0), None
    p = torch.cat([logits, sink.detach()[:, None].expand(len(logits), -1, 1)], -1).softmax(-1)
    return p[..., :-1], p[..., -1]


def index_scores(q: Tensor, keys: Tensor, head_weights: Tensor) -> Tensor:
    """Σ_h head_weights[t, h]·ReLU(q[t, h]·key), for q [..., t, H, W] and keys [..., L, W]."""
    dots = (q.flatten(-3, -2) @ keys.mT).relu_().unflatten(-2, q.shape[-3:-1])
    return (head_weights[..., None, :] @ dots.float()).squeeze(-2)


def best_keys(scores: Tensor, masked: Tensor, k: int) -> Tensor:
    """The columns of the k best scores in each row, with -1 in place of a masked one.

    ReLU makes ties common. They go to the latest key, whatever the batch or the KV cache.
    """
    bits = (scores + 0.0).masked_fill(masked, -torch.inf).view(torch.int32).long()  # adding 0 turns -0 into 0
    # One integer for each score, that orders as the floats do in its high half and as the columns in its low half.
    ranks = (bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32 | torch.arange(scores.shape[-1], device=scores.device)
    best = ranks.topk(min(k, scores.shape[-1]), sorted=False).indices
    return best.masked_fill(masked.expand_as(scores).gather(-1, best), -1)


def select(
    kernels: TorchKernels,
    q: Tensor,
    keys: Tensor,
    head_weights: Tensor,
    k: int,
    visible: KeyRanges,
    in_fp8: bool = False,
) -> Tensor:
    """Each query's k best keys by `index_scores`, in no set order. k is cut to the keys of one sequence.

    `in_fp8` promises that q and the keys come from `rotate_and_round`, so that FP8 tensor cores can multiply them.
    """
    selection = torch.full((len(q), min(k, len(keys) // visible.sequences)), -1, dtype=torch.int32, device=q.device)
    if isinstance(kernels, Gpu) and _launches().takes_indexer(q):
        q, keys, head_weights = q.detach(), keys.detach().to(q.dtype).contiguous(), head_weights.detach()
        for rows, seen, sequences in _runs_of_sequences(q, keys, visible):
            ends, count = (visible.first, visible.stop), (seen.stop - seen.start) // sequences
            origins = torch.arange(seen.start, seen.stop, count, device=q.device)[:, None]
            ranges = [(x[rows].view(sequences, -1) - origins).clamp(0, count).int() for x in ends]
            run = q[rows], keys[seen], head_weights[rows]
            _launches().select(kernels, *run, ranges, seen.start, in_fp8, selection[rows])
        return selection
    q, keys = _widen(q, keys)
    for rows, seen in _runs_with_keys(q, keys, visible, q.shape[1]):
        scores = index_scores(q[rows], keys[seen], head_weights[rows].detach())
        best = best_keys(scores, _masked(visible, rows, seen), k)
        selection[rows, : best.shape[1]] = best.where(best < 0, best + seen.start)
    return selection


def attend(
    kernels: TorchKernels,
    q: Tensor,
    keys: Tensor,
    selection: Tensor,
    width: int,
    scale: float,
    sink: Tensor | None = None,
) -> Attended:
    """Attention over the selected keys, whose first `width` channels are also the values, as in absorbed MLA.

    `sink` [H] is one more logit in each head's softmax, which has no value. A query without keys gives zeros. The keys
    are multiplied in q's dtype; if they come in FP32, their gradient is never rounded from that.
    """
    if isinstance(kernels, Gpu):  # which holds half as many bytes for each query
        runs = list(_runs(q, len(q), selection.shape[1] * max(q.shape[2], 2 * q.shape[1]) // 2))
        return Attended(*_launches().AttendByKernels.apply(q, keys, selection, sink, width, scale, kernels, runs))
    return Attended(*_Attend.apply(q, keys, selection, sink, width, scale))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, keys: Tensor, selection: Tensor, sink: Tensor | None, width: int, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        out, largest = q.new_empty(*q.shape[:2], width), q.new_empty(q.shape[:2], dtype=torch.float32)
        probabilities = q.new_empty(selection.shape, dtype=torch.float32)
        ctx.scale, ctx.keys_dtype, keys = scale, keys.dtype, keys.to(q.dtype)
        ctx.save_for_backward(q, keys, selection, sink)
        for rows, _, taken, logits in _selected(q, keys, selection, scale):
            p = _softmax(logits, selection[rows] < 0, sink)[0]
            out[rows] = p.to(taken.dtype) @ taken[..., :width]
            probabilities[rows], largest[rows] = p.sum(1), logits.amax(2)
        largest = largest.amax(0)
        ctx.mark_non_differentiable(probabilities, largest)
        return out, probabilities, largest

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        q, keys, selection, sink = ctx.saved_tensors
        width, sink_grad = grad.shape[-1], None if sink is None else torch.zeros_like(sink)
        q_grad, keys_grad = torch.empty_like(q), torch.zeros_like(keys, dtype=torch.float32)
        for rows, queries, taken, logits in _selected(q, keys, selection, ctx.scale):
            p, sink_p = _softmax(logits, selection[rows] < 0, sink)
            g = grad[rows].to(taken.dtype)
            weighted = p * (g @ taken[..., :width].mT)
            mean = weighted.sum(-1, keepdim=True)
            if sink_grad is not None and sink_p is not None:
                sink_grad -= (sink_p * mean[..., 0]).sum(0)
            score_grad = weighted.addcmul_(p, mean, value=-1).mul_(ctx.scale).to(g.dtype)
            q_grad[rows] = score_grad @ taken
            both = torch.cat([score_grad, p.to(g.dtype)], 1).mT  # as a key and as a value, in one GEMM
            g = torch.nn.functional.pad(g, (0, q.shape[-1] - width))
            _scatter_add(keys_grad, selection[rows], both @ torch.cat([queries, g], 1))
        return q_grad, keys_grad.to(ctx.keys_dtype), None, sink_grad, None, None


def _selected(
    q: Tensor, keys: Tensor, selection: Tensor, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each run: its rows, queries, selected keys [t, k, W] and logits [t, H, k]."""
    keys = keys.to(compute_dtype(q)).contiguous()
    for rows in _runs(q, len(q), selection.shape[1] * max(q.shape[1:])):
        queries, taken = q[rows].to(keys.dtype), _gather_keys(keys, selection[rows])
        yield rows, queries, taken, _logits(queries, taken, selection[rows] < 0, scale)


def dense_targets(q: Tensor, keys: Tensor, scale: float, visible: KeyRanges, heads: int) -> Iterator[Target]:
    """Dense attention's probabilities, summed over its heads, in runs that suit `heads` heads."""
    q, keys = _widen(q, keys)
    for rows, seen in _runs_with_keys(q, keys, visible, heads):
        masked = _masked(visible, rows, seen)
        probabilities = _logits(q[rows], keys[seen], masked, scale).softmax(-1).sum(1)
        yield rows, seen, masked, probabilities.masked_fill_(masked, 0)


def selected_targets(selection: Tensor, probabilities: Tensor, width: int) -> Iterator[Target]:
    """The probabilities that `attend` gave, in runs that suit `width` values for each selected key."""
    if not selection.shape[1]:
        return
    for rows in _runs(probabilities, len(probabilities), selection.shape[1] * width):
        yield rows, selection[rows], selection[rows] < 0, probabilities[rows]


def indexer_kl(
    kernels: TorchKernels, q: Tensor, keys: Tensor, head_weights: Tensor, targets: Iterator[Target], counted: Tensor
) -> Tensor:
    """The indexer's loss: Σ_t counted[t]·KL(target[t] ‖ softmax of the index scores), with each target normalised.

    A query whose target is all zeros adds nothing. The gradients are computed on the way, so no scores are kept.
    """
    return _IndexerKl.apply(q, keys, head_weights, targets, counted, kernels)


class _IndexerKl(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        keys: Tensor,
        head_weights: Tensor,
        targets: Iterator[Target],
        counted: Tensor,
        kernels: TorchKernels,
    ) -> Tensor:
        total, keys_dtype = head_weights.new_zeros(()), keys.dtype
        q_grad, head_weights_grad = q.new_zeros(q.shape), head_weights.new_zeros(head_weights.shape)
        keys_grad = keys.new_zeros(keys.shape, dtype=torch.float32)
        has_kernel = isinstance(kernels, Gpu) and _launches().takes_indexer(q)
        q, keys = (q, keys.to(q.dtype).contiguous()) if has_kernel else _widen(q, keys)
        for rows, seen, masked, probabilities in targets:
            if has_kernel and not isinstance(seen, slice):  # where all queries share their keys, cuBLAS serves
                inputs, grads = (q[rows], keys, head_weights[rows]), (q_grad[rows], keys_grad, head_weights_grad[rows])
                total += _launches().indexer_kl(kernels, inputs, seen, probabilities, counted[rows], grads)
                continue
            taken = keys[seen] if isinstance(seen, slice) else _gather_keys(keys, seen)
            dots = (q[rows] @ taken.mT).relu_().float()  # [t, H, keys]
            scores = (head_weights[rows, None] @ dots)[:, 0]
            mass = probabilities.sum(-1, keepdim=True)
            masked, target = masked | (mass == 0), probabilities / mass.masked_fill(mass == 0, 1)
            log_p = scores.masked_fill_(masked, -torch.inf).log_softmax(-1).masked_fill_(masked, 0)
            total += (target.xlogy(target) - target * log_p).sum(-1) @ counted[rows]
            score_grad = (log_p.exp().masked_fill_(masked, 0) - target) * counted[rows, None]
            head_weights_grad[rows] = (dots @ score_grad[..., None])[..., 0]
            dot_grad = dots.sign_().mul_(head_weights[rows, :, None]).mul_(score_grad[:, None]).to(q.dtype)
            q_grad[rows] = dot_grad @ taken
            if isinstance(seen, slice):
                keys_grad[seen] += dot_grad.flatten(0, 1).T @ q[rows].flatten(0, 1)
            else:
                _scatter_add(keys_grad, seen, dot_grad.mT @ q[rows])
        ctx.save_for_backward(q_grad, keys_grad.to(keys_dtype), head_weights_grad)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(x * grad.to(x.dtype) for x in ctx.saved_tensors), None, None, None


def cases(kernels: TorchKernels, device: torch.device, tokens: int, sizes: Sequence[int]) -> Iterator[Case]:
    """Each operation for the last few queries of a long sequence. The first of them has no key, and the second few.

    `sizes` are attention's heads, key width, value width, slots and whether it has a sink; then the indexer's heads,
    which are 0 without one, its head size and its k.
    """
    heads, key_width, width, slots, has_sink, index_heads, index_width, k = sizes
    queries, count = max(4, tokens // 4), 8 * tokens
    random, generator = random_inputs(kernels, device)
    place = torch.arange(queries, device=device)
    # The definitions round each logit to BF16, and the kernels do not.
    tolerance = 1e-5 if kernels.dtype == torch.float32 else 2e-2

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, device=device, generator=generator)

    def listed(slots: int) -> Tensor:
        """A selection with empty slots anywhere, in which a few keys are frequent."""
        used = torch.arange(slots, device=device) < (place.clamp(max=2) * slots)[:, None] // 2
        return (draw(queries, slots) ** 2 * (count - 1)).int().where(used & (draw(queries, slots) < 0.95), -1)

    def with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in inputs]
            out = function(*leaves)
            return out.detach(), *torch.autograd.grad(out, leaves, grad)

    selection, grad = listed(min(slots, count)), random(queries, heads, width)
    inputs = [random(queries, heads, key_width), random(count, key_width)]
    inputs += [random(heads, dtype=torch.float32)] * has_sink

    def forward(each: TorchKernels, q: Tensor, keys: Tensor, sink: Tensor | None = None) -> Attended:
        return attend(each, q, keys, selection, width, 0.25 * key_width**-0.5, sink)

    def both_passes(each: TorchKernels) -> tuple[Tensor, ...]:
        return with_gradients(lambda *leaves: forward(each, *leaves).out, inputs, grad)

    case, pairs = partial(Case, kernels=kernels, bytes=0, is_gemm=False), 2 * heads * selection.numel()
    flops = pairs * (key_width + width), pairs * (4 * key_width + 3 * width)
    yield case("attend", call=lambda each: forward(each, *inputs), tolerance=tolerance, flops=flops[0])
    yield case("attend, both passes", call=both_passes, tolerance=tolerance, flops=flops[1])
    if not index_heads:
        return

    def whole(*shape: int) -> Tensor:
        """Rows of 0 and ±1, or twice that. All sums are then exact, ties are common, and selections must be equal."""
        return ((3 * draw(*shape)).floor() - 1).mul_((2 * draw(*shape[:-1], 1)).floor() + 1).to(kernels.dtype)

    index = whole(queries, index_heads, index_width), whole(count, index_width), whole(queries, index_heads).float()
    stop = count - queries + 1 + place
    visible = KeyRanges(torch.where(place < 2, (stop - place * (k // 2)).clamp(min=0), place), stop, 1)

    def run_select(each: TorchKernels, in_fp8: bool, in_order: bool) -> Tensor:
        selected = select(each, *index, k, visible, in_fp8)
        return selected.sort().values if in_order else selected

    for in_fp8 in (False, True)[: 1 + kernels.quantized]:
        yield case(
            "select" + " in FP8" * in_fp8,
            call=partial(run_select, in_fp8=in_fp8, in_order=True),
            timed_call=partial(run_select, in_fp8=in_fp8, in_order=False),
            tolerance=0.0,
            flops=2 * index[0].numel() * (count - queries),
        )

    def select_in_decoding(each: TorchKernels) -> Tensor:
        """Four sequences with one query each, which sees fewer of its keys than the one before."""
        first = place[:4] * (count // 4)
        own = KeyRanges(first, first + count // 4 - place[:4] * (count // 16), 4)
        return select(each, index[0][:4], index[1], index[2][:4], k, own, kernels.quantized).sort().values

    yield case("select in decoding", call=select_in_decoding, tolerance=0.0, flops=2 * index[0][0].numel() * count)

    chosen, counted = listed(min(k, count)), draw(queries)
    target = draw(*chosen.shape) ** 4 * (chosen >= 0)
    head_weights = random(queries, index_heads, dtype=torch.float32) / (4 * (index_heads * index_width) ** 0.5)
    learner = random(queries, index_heads, index_width), random(count, index_width), head_weights
    # ReLU's gradient jumps at 0. Sixteenths have exact sums, so no q·k changes its sign with the order of its terms.
    exact = *((16 * x).round() / 16 for x in learner[:2]), head_weights

    def loss(each: TorchKernels) -> tuple[Tensor, ...]:
        targets = selected_targets(chosen, target, max(index_heads, index_width))
        return with_gradients(
            lambda q, keys, w: indexer_kl(each, q, keys, w, targets, counted)[None], exact, counted.new_ones(1)
        )

    yield case("indexer_kl", call=loss, tolerance=tolerance, flops=6 * learner[0].numel() * chosen.shape[1])
    if index_width.bit_count() == 1:
        for element in ("e4m3", "e2m1"):

            def rounded(each: TorchKernels, element: str = element) -> tuple[Tensor, ...]:
                return with_gradients(lambda x: rotate_and_round(each, x, element), learner[:1], index[0])

            yield Case(f"rotate_and_round, {element}", kernels, rounded, tolerance_of(kernels), 0, 4 * index[0].nbytes)
