"""Requests, and the MTP chain's drafts for them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatrain.infer.request import Request
from megatrain.infer.sampling import Sampling
from megatrain.infer.stage import InferenceStage, Row
from megatrain.model.model import StageOutput


def _chain(stage: InferenceStage, windows: list[Row], sequences: list[list[int]], depth: int) -> Iterator[Tensor]:
    """Each depth's states [B·S, d] over windows of positions. Depth k at position i reads token i + k."""
    context = stage.context(windows)
    assert context.window is not None
    out = StageOutput(stage.outputs[context.window.write])
    for k in range(1, depth + 1):
        rows = [
            Row(slot, start, first, tokens[first + k : first + k + len(ids)])
            for (slot, start, first, ids), tokens in zip(windows, sequences, strict=True)
        ]
        stage.model.run_depth(k, stage.ids(rows), context, out)
        yield out.head_inputs[k]


def _window(request: Request, depth: int, count: int) -> Row:
    first = request.cached - request.mtp_lag(depth)
    return Row(request.slot, request.start, first, request.tokens[first : first + count])


def catch_up(stage: InferenceStage, requests: list[Request], depth: int, chunk: int) -> None:
    """Brings the chain near the end of each sequence that it is far behind on, after a prompt or plain decoding."""
    while behind := [request for request in requests if request.mtp_lag(depth) > 3 * depth + 1]:
        behind.sort(key=lambda request: -request.mtp_lag(depth))
        group = behind[: max(1, chunk // behind[0].mtp_lag(depth))]
        windows = [_window(request, depth, min(chunk, request.mtp_lag(depth) - depth)) for request in group]
        list(_chain(stage, windows, [request.tokens for request in group], depth))
        for request, window in zip(group, windows, strict=True):
            request.settled[:depth] = [window.cached + len(window.ids)] * depth


def draft(
    stage: InferenceStage, requests: list[Request], depth: int, sampling: Sampling, vocab: int
) -> tuple[list[list[int]], Tensor]:
    """Each request's next `depth` tokens, and the weights [B, depth, V] that they were drawn from."""
    windows = [_window(request, depth, request.mtp_lag(depth)) for request in requests]
    width = max(len(window.ids) for window in windows)
    last = [i * width + len(window.ids) - 1 for i, window in enumerate(windows)]
    sequences, weights = [request.tokens for request in requests], []
    for k, hidden in enumerate(_chain(stage, windows, sequences, depth)):
        weights.append(sampling.distribution(stage.logits(hidden, last, vocab)))
        picks = sampling.draw(weights[-1], [(request.number, len(request.tokens)) for request in requests])
        for request, token in zip(requests, picks.tolist(), strict=True):
            request.tokens.append(token)  # for the next depth to read
            request.settled[k] = max(0, request.cached - k)
    drafts = [tokens[-depth:] for tokens in sequences]
    for tokens in sequences:
        del tokens[-depth:]
    return drafts, torch.stack(weights, 1)
