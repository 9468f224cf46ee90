"""Scores a model on token sequences: loss, perplexity, bits per byte, and accuracy at each MTP depth.

Under a launcher, the ranks form copies of the model, which take the sequences in turn. A copy is one rank, or for a
model too large for that, a pipeline of neighbouring ranks. Each rank adds up sums over its own targets, and the sums
are all-reduced once, at the end.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from megatrain.data import Tokenizer
from megatrain.errors import UserError
from megatrain.infer.frozen import load_frozen
from megatrain.infer.saved import SavedModel
from megatrain.model.batch import IGNORE, Batch
from megatrain.model.objective import MicroBatch, Objective, Tally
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


@torch.no_grad()
def evaluate(
    saved: SavedModel,
    tokenizer: Tokenizer,
    sequences: Iterable[np.ndarray],
    seq_len: int,
    world: World,
    stages: int = 1,
    recipe: str | None = None,
) -> Scores:
    """Scores sequences of up to seq_len + 1 tokens. Every rank is given all of them, and gets the same scores.

    Each copy of the model is split over `stages` ranks. It runs in `recipe`, or in the one that it was trained in.
    """
    if world.size % stages:
        raise UserError(f"--stages {stages} does not divide the job's {world.size} ranks; start {stages} with torchrun")
    copies = world.size // stages
    copy, stage = divmod(world.rank, stages)
    span = split_units(saved.model, stages)[stage]
    mask_documents = saved.trained_on.get("mask_documents", False)
    separator = tokenizer.eos_id if mask_documents else None
    model = load_frozen(saved, world.device, recipe or saved.precision.recipe, span, mask_documents)
    objective = Objective(model)
    transport = StageTransport(model, world.device, group=None, max_pending=0)

    depths = saved.model.num_nextn_predict_layers
    tally = Tally(saved.model, world.device)
    target_counts = torch.zeros(depths + 1, dtype=torch.int64, device=world.device)
    target_bytes = torch.zeros(1, dtype=torch.int64, device=world.device)
    no_weights = torch.zeros(depths + 1, device=world.device)  # only the tally is wanted, and not the weighted loss

    own_sequences = islice(sequences, copy, None, copies)
    batch_size = max(1, TOKENS_PER_PASS[world.device.type] // seq_len)
    for samples, lengths in _padded_batches(own_sequences, batch_size, min_width=depths + 2):
        batch = Batch.from_samples(samples.to(world.device), depths, separator, lengths.to(world.device))
        hidden = None
        if stage > 0:
            wait = transport.receive(batch.ids.numel(), world.rank - 1, span.start)
            hidden = wait()
        hidden, _ = objective(MicroBatch(batch, no_weights, 0.0, tally), span, hidden)
        if stage < stages - 1:
            transport.send(hidden, world.rank + 1)
        else:  # one stage counts for the whole copy
            is_target = batch.targets != IGNORE
            target_counts += is_target.sum((1, 2))
            target_bytes += tokenizer.count_bytes(batch.targets[0][is_target[0]].cpu().numpy())

    for sums in (tally.all, target_counts, target_bytes):
        world.sum(sums)
    return _scores(tally.loss.tolist(), tally.correct.tolist(), target_counts.tolist(), int(target_bytes))


def _padded_batches(sequences: Iterator[np.ndarray], size: int, min_width: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields up to `size` sequences at a time as samples [B, width], padded on the right, with their lengths [B]."""
    while rows := list(islice(sequences, size)):
        width = max(min_width, *map(len, rows))
        padded = np.stack([np.pad(row.astype(np.int64), (0, width - len(row))) for row in rows])
        yield torch.from_numpy(padded), torch.tensor([len(row) for row in rows])


def _scores(nats: list[float], correct: list[float], targets: list[int], target_bytes: int) -> Scores:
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
    )
