"""Loss and accuracy on the first sequences of the validation split, whatever the layout."""

import torch

from megatrain.data import Corpus
from megatrain.model.objective import Tally
from megatrain.train.trainer import Outcome, Trainer


@torch.no_grad()
def validate(trainer: Trainer, corpus: Corpus) -> Outcome:
    config, device = trainer.config, trainer.world.device
    count = min(config.train.validation_sequences, corpus.validation_samples)
    size = config.train.batch_sizes[0]  # one that the layout is known to take
    total = Outcome(tally := Tally(config.model, device), torch.zeros_like(tally.loss, dtype=torch.int64))
    for start in range(0, count, size):
        mine = trainer.share(range(start, start + size))
        samples = torch.from_numpy(corpus.validation([index % count for index in mine])).to(device)
        outcome = trainer.forward_backward(samples, real=sum(index < count for index in mine))
        total.tally.all.add_(outcome.tally.all)
        total.targets.add_(outcome.targets)
    return total
