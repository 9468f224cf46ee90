"""Computes the metrics that describe what a step has learnt. docs/training.md lists them.

They are read from totals that all ranks share, so every rank gets the same row. `hardware` adds speed and memory.
"""

from typing import Any

from megatrain.config import Config
from megatrain.optim.qk_clip import QKClip
from megatrain.recovery.progress import Progress
from megatrain.spec.model import model_spec
from megatrain.train.trainer import Outcome

Row = dict[str, Any]


def loss_metrics(outcome: Outcome, prefix: str = "") -> Row:
    """Returns the next token's loss and accuracy, and lists of both by MTP depth, with `prefix` on each key."""
    loss, *mtp_loss = outcome.losses.tolist()
    accuracy, *mtp_accuracy = outcome.accuracies.tolist()
    row = {"loss": loss, "mtp_loss": mtp_loss, "accuracy": accuracy, "mtp_accuracy": mtp_accuracy}
    return {prefix + key: value for key, value in row.items()}


def logit_metrics(qk_clip: QKClip | None) -> Row:
    """Returns the last step's largest attention logit before clipping, and how many heads were clipped for it."""
    if qk_clip is None:
        return {}
    clipped = int((qk_clip.largest > qk_clip.threshold).sum())
    return {"max_attention_logit": qk_clip.largest.max().item(), "clipped_heads": clipped}


def training_metrics(config: Config, progress: Progress, outcome: Outcome) -> Row:
    """Returns the row of the step that has just been taken. It waits for the device."""
    step = progress.step
    sequences = len(config.train.samples(step))
    row = {
        "step": step,
        **loss_metrics(outcome),
        "grad_norm": outcome.grad_norm.item(),
        "lr": config.optimizer.lr_at(step, config.train.steps),
        "tokens": progress.trained_samples * config.data.seq_len,
        "batch_size": sequences,
        "skipped_steps": progress.skipped_steps,
        "rollbacks": progress.rollbacks,
    }
    if config.train.z_loss_weight:
        row["z_loss"] = (outcome.tally.z_loss / outcome.targets.clamp(min=1))[0].item()
    load = outcome.tally.load[config.model.first_k_dense_replace :]  # [MoE layers, experts]
    if len(load):
        balanced = sum(name.endswith("e_score_correction_bias") for name in model_spec(config.model).parameters)
        row["balance_loss"] = outcome.tally.balance.item() / sequences / max(1, balanced)
        row["max_expert_load"] = (load.amax(1) / load.mean(1)).max().item()
        row["expert_load"] = load.long().tolist()
    for name, layers in model_spec(config.model).auxiliary_losses.items():
        row[name] = outcome.tally.auxiliary_losses[name].item() / sequences / layers
    return row
