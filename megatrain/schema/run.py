"""The `run`, `checkpoint` and `recovery` sections: the run's folder, what it saves, and how it meets faults."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from megatrain.schema.fields import Amount, Count, Section, Size


def _as_list(names: object) -> object:
    return [names] if isinstance(names, str) else [] if names is None else names


class RunConfig(Section):
    dir: Annotated[str, Field(min_length=1)] = "runs/tiny"
    """The run's folder. The default is `runs/` and the config's name."""
    seed: Count = 0
    """Seeds the initial weights and the order of the data."""
    time_limit_minutes: Amount = 0
    """Save and exit this long after each launch; 0 is no limit. Leave room for two steps and a save."""
    allow_changes: bool = False
    """Let this one resume change `optimizer` keys, the batch size, loss weights or recipe, or make the rate jump."""
    wandb_project: Annotated[str | None, Field(pattern=r"^[^/\\#?%:]{1,128}$")] = None
    """Also log the metrics to this Weights & Biases project. It needs the `wandb` install extra."""
    plugins: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = Field(default=[])
    """[Modules or `.py` files](python.md#plugins) that every rank imports first, for their layers and callbacks."""


class CheckpointConfig(Section):
    every: Count = 100
    """Steps between checkpoints; 0 turns these saves off. The last step is always saved."""
    every_minutes: Amount = 2
    """Also save once this many minutes have passed since the last save ended; 0 turns these saves off."""
    keep: Size = 2
    """How many of the newest checkpoints stay, besides those below and the one that a rollback would need."""
    keep_best: bool = True
    """Save whenever the validation loss is the lowest so far, and keep that checkpoint."""
    keep_before_decay: bool = True
    """Under `wsd`, save the last step at the peak rate, and keep that checkpoint."""
    milestone_every: Count = 0
    """Steps between checkpoints that are never deleted; 0 turns these off. The last step is always one."""


def _off_or_above_one(factor: float) -> float:
    if 0 < factor <= 1:
        raise ValueError(f"{factor} would make ordinary steps spikes; try 10, or 0 to skip none")
    return factor


class RecoveryConfig(Section):
    spike_factor: Annotated[Amount, AfterValidator(_off_or_above_one)] = 10
    """Skip a step whose gradient norm is this many times the recent mean, and above `optimizer.clip_norm`; 0 is off."""
    patience: Size = 5
    """Skipped steps in a row after which the run rolls back, or takes them for a lasting shift in the data."""
    max_rollbacks: Count = 5
    """The run stops after this many rollbacks for NaN or infinity. After as many for spikes, it trains through them."""
    compare_every: Count = 100
    """Steps between comparisons of replicated weights across ranks, made before each save too; 0 turns them all off."""
    hang_minutes: Amount = 5
    """The longest that a step may take. Starting, saving and validating get six times this; 0 is no limit."""
