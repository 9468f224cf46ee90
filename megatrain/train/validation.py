"""Validation during training: loss and accuracy on the first sequences of the held-out split, whatever the layout.

The overall figures are those of the sources as step 1 mixes them. Each source is also scored by itself.
"""

from collections.abc import Sequence

import torch

from megatrain.data import Corpus
from megatrain.data.loader.corpus import HeldOut
from megatrain.model.objective import Tally
from megatrain.model.source_tally import SourceTally
from megatrain.train.batches import batch_on
from megatrain.train.metrics import Row, loss_metrics
from megatrain.train.trainer import Outcome, Trainer


@torch.no_grad()
def validate(trainer: Trainer, corpus: Corpus) -> Row:
    """Returns the `val_` metrics. All ranks call this together."""
    by_source = SourceTally(corpus.names, corpus.tokenizer.count_bytes)
    mixed, rest = corpus.validation_plan(trainer.config.train.validation_sequences)
    overall = _score(trainer, corpus, mixed, by_source)
    _score(trainer, corpus, rest, by_source)
    world = trainer.world
    means = by_source.means(world.sum(by_source.sums.to(world.device)), world.size // trainer.layout.dp)
    return loss_metrics(overall, "val_") | {f"val_{key}": value for key, value in means.items()}


def _score(trainer: Trainer, corpus: Corpus, chosen: Sequence[HeldOut], by_source: SourceTally) -> Outcome:
    """Totals these samples, and adds them to `by_source`. The last batch is filled up with ones that do not count."""
    config, device = trainer.config, trainer.world.device
    size = config.train.batch_sizes[0]  # one that the layout is known to take
    tally = Tally(config.model, device)
    targets = torch.zeros_like(tally.loss, dtype=torch.int64)
    for start in range(0, len(chosen), size):
        indices = trainer.share(range(start, start + size))
        sources = [chosen[index].source for index in indices if index < len(chosen)]
        samples = corpus.stack([corpus.validation_sample(chosen[index % len(chosen)]) for index in indices])
        samples.lengths[len(sources) :] = 0
        batch = batch_on(device, config, samples, corpus.tokenizer.eos_id)
        losses = tally.loss.new_zeros(len(batch))
        outcome = trainer.forward_backward(batch, losses)
        by_source.add(sources, batch, losses)
        tally.all += outcome.tally.all
        targets += outcome.targets
    return Outcome(tally, targets)
