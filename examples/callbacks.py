"""Three callbacks: one adds a loss term, one a metric, and one evaluates the model during training.

As a script, this file trains with them: `python examples/callbacks.py tiny`. As a plugin, it does the same under any
launcher: `megatrain train tiny run.plugins=examples/callbacks.py`. docs/python.md explains each part.
"""

import math
import sys

import torch
from torch import Tensor

import megatrain
from megatrain.callbacks import RunState, Tokens, ValidatedRun


class ConfidencePenalty(megatrain.Callback):
    """Rewards the entropy of each prediction. The term is logged as `confidence_penalty_loss`."""

    def token_loss(self, tokens: Tokens) -> Tensor:
        log_probabilities = tokens.logits().log_softmax(-1)
        return 0.1 * (log_probabilities.exp() * log_probabilities).sum(-1)


class Perplexity(megatrain.Callback):
    def metrics(self, run: RunState) -> dict[str, float]:
        return {"perplexity": math.exp(min(run.metrics["loss"], 50))}


class Copying(megatrain.Callback):
    """How often the model predicts the next token of a random sequence that it has just seen once."""

    @torch.no_grad()
    def evaluate(self, run: ValidatedRun) -> dict[str, float]:
        model = megatrain.load(run.checkpoint)
        ids = torch.randint(model.config.vocab, (4, 16), generator=torch.Generator().manual_seed(0))
        predicted = model(torch.cat([ids, ids], 1)).logits[:, 16:-1].argmax(-1)
        return {"copy_accuracy": (predicted == ids[:, 1:]).float().mean().item()}


callbacks = [ConfidencePenalty(), Perplexity(), Copying()]

if __name__ == "__main__":
    megatrain.train(*sys.argv[1:], callbacks=callbacks)
