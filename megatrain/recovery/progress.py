"""How far a run has got: the part of its state that lives on the host, and is saved in each checkpoint's index."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

from megatrain.checkpoint.folder import Checkpoint


@dataclass
class Progress:
    """The run's counters. The names of the fields are part of the checkpoint format."""

    step: int = 0
    """The last step that was taken, whether it was applied or skipped."""
    next_sample: int = 0
    """The index of the first sample that has not been read."""
    passed_samples: int = 0
    """Samples that were read in steps which a rollback undid, so that the weights have not learnt from them."""
    skipped_steps: int = 0
    streak: int = 0
    """How many of the latest steps were skipped in a row."""
    rollbacks: int = 0
    spike_rollbacks: int = 0
    """Those of the rollbacks that were caused by gradient spikes, with all values finite."""
    best_loss: float | None = None
    """The lowest validation loss so far, which was reached at `best_step`."""
    best_step: int = 0
    anchors: Sequence[int] = ()
    """Steps that a rollback can return to; it takes the first. Step 0 needs no checkpoint, as the seed gives it.

    They follow from the config alone, never from the clock or a signal, so that those cannot change the result.
    """

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        """Returns the progress that a checkpoint recorded."""
        names = {field.name for field in fields(cls)}
        return cls(**{name: value for name, value in checkpoint.state.items() if name in names})

    @property
    def trained_samples(self) -> int:
        """The number of samples in steps 1 to `step`."""
        return self.next_sample - self.passed_samples
