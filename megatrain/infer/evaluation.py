"""Scores a model on token sequences: loss, perplexity, bits per byte, and accuracy at each MTP depth.

Under a launcher, the ranks form copies of the model, which take the sequences in turn. A copy is one rank, or for a
model too large for that, a pipeline of neighbouring ranks. Each rank adds up sums over its own targets, and the sums
are all-reduced once, at the end.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import torch

from megatrain.data import Tokenizer
from megatrain.data.loader.samples import stack_samples
from megatrain.errors import UserError
from megatrain.infer.frozen import load_frozen
from megatrain.infer.saved import SavedModel
from megatrain.infer.sequences import EvalData, EvalSample
from megatrain.model.batch import IGNORE, Batch
from megatrain.model.objective import MicroBatch, Objective, Tally
from megatrain.model.source_tally import SourceTally
from megatrain.parallel.transport import StageTransport
from megatrain.parallel.world import World
from megatrain.plan import split_units

TOKENS_PER_PASS = {"cpu": 1024, "cuda": 16384}


@dataclass(frozen=True)
class Scores:
    """What `megatrain eval` prints. The fields' names are the keys of its JSON."""

    loss: float
    """The cross-entropy of the next token, in nats."""
    perplexity: float
    bits_per_byte: float | None
    """None if the targets stand for no text."""
    mtp_loss: list[float | None]
    """The loss at depths 1 and up. A depth without targets has None."""
    accuracy: list[float | None]
    """The share of targets that are the likeliest token: for the trunk, and then for each depth."""
    tokens: int
    """The number of the trunk's targets."""
    bytes: int
    """The size of their text."""
    loss_by_source: dict[str, float | None]
    bits_per_byte_by_source: dict[str, float | None]


@torch.no_grad()
def evaluate(
    saved: SavedModel,
    tokenizer: Tokenizer,
    data: EvalData,
    world: World,
    stages: int = 1,
    recipe: str | None = None,
) -> Scores:
    """Scores the data. Every rank is given all of it, and gets the same scores.

    Each copy of the model is split over `stages` ranks. It runs in `recipe`, or in the one that it was trained in.
    """
    if world.size % stages:
        raise UserError(f"--stages {stages} does not divide the job's {world.size} ranks; start {stages} with torchrun")
    copies = world.size // stages
    copy, stage = divmod(world.rank, stages)
    span = split_units(saved.model, stages)[stage]
    mask_documents = saved.trained_on.get("mask_documents", False)
    separator = tokenizer.eos_id if mask_documents else None
    model = load_frozen(saved, world.device, recipe or saved.precision.recipe, span, mask_documents or data.is_chat)
    objective = Objective(model)
    transport = StageTransport(model, world.device, group=None, max_pending=0)

    depths = saved.model.num_nextn_predict_layers
    tally = Tally(saved.model, world.device)
    target_counts = torch.zeros(depths + 1, dtype=torch.int64, device=world.device)
    target_bytes = torch.zeros(1, dtype=torch.int64, device=world.device)
    no_weights = torch.zeros(depths + 1, device=world.device)  # only the tally is wanted, and not the weighted loss
    by_source = SourceTally(data.sources, tokenizer.count_bytes)
    unused_tally = Tally(saved.model, world.device)

    batch_size = max(1, TOKENS_PER_PASS[world.device.type] // data.seq_len)
    for in_total, rows in _batches(islice(data.samples, copy, None, copies), batch_size):
        width = max(depths + 2, *(len(row.sample.tokens) for row in rows))
        samples = stack_samples([row.sample for row in rows], width, data.is_chat, separator)
        masks = [None if array is None else torch.from_numpy(array).to(world.device) for array in samples[1:]]
        batch = Batch.from_samples(torch.from_numpy(samples.tokens).to(world.device), depths, separator, *masks)
        losses = tally.loss.new_zeros(len(batch))
        hidden = None
        if stage > 0:
            wait = transport.receive(batch.ids.numel(), world.rank - 1, span.start)
            hidden = wait()
        micro = MicroBatch(batch, no_weights, 0.0, tally if in_total else unused_tally, losses)
        hidden, _ = objective(micro, span, hidden)
        if stage < stages - 1:
            transport.send(hidden, world.rank + 1)
        elif in_total:  # one stage counts for the whole copy
            is_target = batch.targets != IGNORE
            target_counts += is_target.sum((1, 2))
            target_bytes += tokenizer.count_bytes(batch.targets[0][is_target[0]].cpu().numpy())
        by_source.add([row.source for row in rows], batch, losses)

    for sums in (tally.all, target_counts, target_bytes):
        world.sum(sums)
    means = by_source.means(world.sum(by_source.sums.to(world.device)), stages)
    return _scores(tally.loss.tolist(), tally.correct.tolist(), target_counts.tolist(), int(target_bytes), means)


def _batches(samples: Iterable[EvalSample], size: int) -> Iterator[tuple[bool, list[EvalSample]]]:
    """Yields up to `size` samples at a time, with whether they count toward the overall scores."""
    for in_total, group in groupby(samples, lambda sample: sample.in_total):
        while rows := list(islice(group, size)):
            yield in_total, rows


def _scores(
    nats: list[float], correct: list[float], targets: list[int], target_bytes: int, by_source: dict[str, Any]
) -> Scores:
    """Turns the sums into means. The three lists are by depth, with the trunk first."""
    if not targets[0]:
        raise UserError("the data has no token to predict; give --data some text")
    if not math.isfinite(sum(nats)):
        raise UserError("the loss is not finite, so the model's weights are damaged; try an earlier checkpoint")

    def means(sums: list[float]) -> list[float | None]:
        return [total / count if count else None for total, count in zip(sums, targets, strict=True)]

    loss = nats[0] / targets[0]
    return Scores(
        loss=loss,
        perplexity=math.exp(min(loss, math.log(sys.float_info.max))),  # exp raises an error on overflow
        bits_per_byte=nats[0] / math.log(2) / target_bytes if target_bytes else None,
        mtp_loss=means(nats)[1:],
        accuracy=means(correct),
        tokens=targets[0],
        bytes=target_bytes,
        **by_source,
    )
