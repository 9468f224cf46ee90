"""Loss and accuracy at each depth. Ranks share the sequences out, and a model too large for one shares its layers."""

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
    loss: float
    """Nats for each next token."""
    perplexity: float
    bits_per_byte: float | None
    mtp_loss: list[float | None]
    """For depths 1 and up. A depth without targets has None."""
    accuracy: list[float | None]
    """For the trunk, then each depth."""
    tokens: int
    bytes: int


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
    """`sequences` have up to seq_len + 1 tokens. Every rank is given all of them, and gets the totals."""
    if world.size % stages:
        raise UserError(f"--stages {stages} does not divide the job's {world.size} ranks; start {stages} with torchrun")
    (copy, stage), depths = divmod(world.rank, stages), saved.model.num_nextn_predict_layers
    span = split_units(saved.model, stages)[stage]
    masks = saved.trained_on.get("mask_documents", False)
    model = load_frozen(saved, world.device, recipe or saved.precision.recipe, span, masks)
    tally, counts = Tally(saved.model, world.device), torch.zeros(depths + 2, dtype=torch.int64, device=world.device)
    transport = StageTransport(model, world.device, None, max_pending=0)
    mine = islice(sequences, copy, None, world.size // stages)
    for samples, lengths in _batches(mine, max(1, TOKENS_PER_PASS[world.device.type] // seq_len), depths + 2):
        separator = tokenizer.eos_id if masks else None
        batch = Batch.from_samples(samples.to(world.device), depths, separator, lengths.to(world.device))
        hidden = transport.receive(batch.ids.numel(), world.rank - 1)() if stage else None
        unweighted = MicroBatch(batch, torch.zeros(depths + 1, device=world.device), 0.0, tally)
        hidden, targets = Objective(model)(unweighted, span, hidden)[0], batch.targets
        if stage < stages - 1:
            transport.send(hidden, world.rank + 1)
            continue
        counts[:-1] += (targets != IGNORE).sum((1, 2))
        counts[-1] += tokenizer.count_bytes(targets[0][targets[0] != IGNORE].cpu().numpy())
    world.sum(tally.all)
    return _scores(tally.loss.tolist(), tally.correct.tolist(), world.sum(counts).tolist())


def _batches(sequences: Iterator[np.ndarray], size: int, shortest: int) -> Iterator[tuple[Tensor, Tensor]]:
    while rows := list(islice(sequences, size)):
        width = max(shortest, *map(len, rows))
        padded = np.stack([np.pad(row.astype(np.int64), (0, width - len(row))) for row in rows])
        yield torch.from_numpy(padded), torch.tensor([len(row) for row in rows])


def _scores(nats: list[float], correct: list[float], counts: list[int]) -> Scores:
    *targets, size = counts
    if not targets[0]:
        raise UserError("the data has no token to predict; give --data some text")
    if not math.isfinite(sum(nats)):
        raise UserError("the loss is not finite, so the model's weights are damaged; try an earlier checkpoint")
    losses, accuracy = ([x / n if n else None for x, n in zip(sums, targets, strict=True)] for sums in (nats, correct))
    loss = nats[0] / targets[0]
    perplexity = math.exp(min(loss, math.log(sys.float_info.max)))
    bits_per_byte = nats[0] / math.log(2) / size if size else None
    return Scores(loss, perplexity, bits_per_byte, losses[1:], accuracy, targets[0], size)
