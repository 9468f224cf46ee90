"""Validation during training: loss and accuracy on the first sequences of the held-out split, whatever the layout."""

import torch

from megatrain.data import Corpus
from megatrain.model.objective import Tally
from megatrain.train.batches import build_batch
from megatrain.train.trainer import Outcome, Trainer


@torch.no_grad()
def validate(trainer: Trainer, corpus: Corpus) -> Outcome:
    """All ranks call this together. The last batch is filled up with samples that count for nothing."""
    config, device = trainer.config, trainer.world.device
    count = min(config.train.validation_sequences, corpus.validation_samples)
    size = config.train.batch_sizes[0]  # one that the layout is known to take
    tally = Tally(config.model, device)
    targets = torch.zeros_like(tally.loss, dtype=torch.int64)
    for start in range(0, count, size):
        indices = trainer.share(range(start, start + size))
        samples = torch.from_numpy(corpus.validation([index % count for index in indices])).to(device)
        lengths = samples.new_tensor([samples.shape[1] if index < count else 0 for index in indices])
        outcome = trainer.forward_backward(build_batch(config, samples, corpus.tokenizer.eos_id, lengths))
        tally.all += outcome.tally.all
        targets += outcome.targets
    return Outcome(tally, targets)
