"""Drafts tokens for speculative decoding, with the model's MTP modules.

At position i, the module of depth k reads the output of the depth before it and token i + k, and predicts token
i + k + 1. So at a request's last cached position, depth 1 reads the newest token and drafts the next, depth 2 reads
that draft and drafts the one after, and so on.

Each module has attention, and so a KV cache of its own. That lags behind the trunk's, because the modules run only when
they draft, and because a position that has read a draft must be read again once the true token is known. The modules
therefore run over all positions from the first that is not settled, and not only over the last.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatrain.infer.addressing import Segment, padded_width
from megatrain.infer.request import Request
from megatrain.infer.sampling import Sampling
from megatrain.infer.stage import InferenceStage


def catch_up(stage: InferenceStage, requests: list[Request], depth: int, chunk: int) -> None:
    """Runs the first `depth` modules over what they have not read of a prompt, or of a stretch of plain decoding.

    It works in passes of at most `chunk` tokens, and leaves a short lag, which `draft` reads as it goes.
    """
    short_lag = stage.widest_replay(depth) if stage.replayer else 3 * depth + 1  # all that drafting leaves, or more
    while behind := [request for request in requests if request.mtp_lag(depth) > short_lag]:
        behind.sort(key=lambda request: -request.mtp_lag(depth))
        group = behind[: max(1, chunk // behind[0].mtp_lag(depth))]
        # These stop `depth` positions early, so that even the deepest module reads only tokens that are known.
        segments = [_unread(request, depth, min(chunk, request.mtp_lag(depth) - depth)) for request in group]
        for _ in _run_modules(stage, group, segments, depth):
            pass  # only their KV caches are wanted
        for request, segment in zip(group, segments, strict=True):
            request.settled[:depth] = [segment.end] * depth


def draft(
    stage: InferenceStage, requests: list[Request], depth: int, sampling: Sampling, vocab: int
) -> tuple[list[list[int]], Tensor]:
    """Returns `depth` drafts for each of B requests, and the distributions [B, depth, vocab] that they came from."""
    segments = [_unread(request, depth, request.mtp_lag(depth)) for request in requests]
    width = padded_width(segments)
    last_rows = [index * width + len(segment.ids) - 1 for index, segment in enumerate(segments)]
    distributions = []
    for k, hidden in enumerate(_run_modules(stage, requests, segments, depth)):
        distributions.append(sampling.distribution(stage.logits(hidden, last_rows, vocab)))
        picks = sampling.draw(distributions[-1], [(request.number, len(request.tokens)) for request in requests])
        for request, token in zip(requests, picks.tolist(), strict=True):
            request.tokens.append(token)  # for the next depth to read; it is taken off again below
            request.settled[k] = max(0, request.cached - k)  # this module's last k positions have read drafts
    drafts = [request.tokens[-depth:] for request in requests]
    for request in requests:
        del request.tokens[-depth:]
    return drafts, torch.stack(distributions, 1)


def _unread(request: Request, depth: int, count: int) -> Segment:
    """Returns the first `count` positions that any of the first `depth` modules has not settled."""
    first = request.cached - request.mtp_lag(depth)
    return Segment(request.slot, request.start, first, request.tokens[first : first + count])


def _run_modules(
    stage: InferenceStage, requests: list[Request], segments: list[Segment], depth: int
) -> Iterator[Tensor]:
    """Runs depths 1 to `depth` over the segments' positions, and yields each one's input to the head [B·S, d].

    A depth looks up its tokens only when it is asked for, so it sees what the caller has appended to the requests.
    """
    hidden = None
    for k in range(1, depth + 1):
        future_ids = [
            request.tokens[segment.position + k : segment.end + k]
            for request, segment in zip(requests, segments, strict=True)
        ]
        head_input, hidden = stage.run_depth(k, segments, future_ids, hidden)
        yield head_input
