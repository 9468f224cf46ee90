"""Manages a run's checkpoints over time: it resumes from one, saves new ones, and rolls back after bad steps.

The `checkpoint` package knows the files. This module decides when a checkpoint is due, which one to load if some are
damaged, and which one a rollback returns to. Such a checkpoint is called an anchor: one that the config scheduled, and
that a good step has followed.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatrain.checkpoint import folder
from megatrain.checkpoint.folder import METRICS, Checkpoint
from megatrain.checkpoint.identity import Identity, write_identity
from megatrain.checkpoint.retention import best_validated
from megatrain.checkpoint.tensors import TensorReader
from megatrain.checkpoint.writer import CheckpointWriter, SaveRequest
from megatrain.config import Config
from megatrain.config.loading import to_yaml
from megatrain.data import Corpus
from megatrain.errors import UserError
from megatrain.files import expand_home, write_atomically
from megatrain.parallel.launchers import read_launch
from megatrain.parallel.world import World
from megatrain.recovery.disk_space import check_space
from megatrain.recovery.journal import Journal
from megatrain.recovery.past_reading import reading_of
from megatrain.recovery.progress import Progress
from megatrain.recovery.run_folder import no_checkpoint_loads
from megatrain.recovery.trainable import Trainable
from megatrain.recovery.watchdog import LONG, Watchdog


class CheckpointManager:
    """Saves and restores the state of `trainer`, and the place of `corpus` in the data.

    All ranks create one together and call each method together. Rank 0 must hold the run's lock.
    """

    def __init__(
        self,
        config: Config,
        identity: Identity,
        trainer: Trainable,
        corpus: Corpus,
        world: World,
        journal: Journal,
        watchdog: Watchdog,
    ) -> None:
        self.config = config
        self.run_dir = expand_home(config.run.dir)
        self.identity = identity
        self.trainer = trainer
        self.corpus = corpus
        self.world = world
        self.journal = journal
        self.watchdog = watchdog
        self.further_state: dict[str, Any] = {}
        """What else each checkpoint records."""
        if world.rank == 0:
            folder.remove_partial(self.run_dir)
        self.writer = CheckpointWriter(self.run_dir, self._describe_checkpoint, self._committed, identity.ids)

    def describe_run(self) -> None:
        """Writes the run's identity, config and tokenizer into its folder."""
        if self.world.rank == 0:
            write_identity(self.run_dir, self.identity)
            self._write_config_and_tokenizer(self.run_dir)

    def resume(self) -> Progress | None:
        """Loads the run's newest checkpoint that is not damaged. Returns None if the run has no checkpoint."""
        steps = self._saved_steps()
        if not steps:
            return None
        return self._continue_from(self._load_first_intact(steps[::-1]))

    def branch_from(self, checkpoint: Checkpoint) -> Progress:
        """Loads a checkpoint of another run. No rollback will go behind its step."""
        self._read_tensors(checkpoint)
        self.trainer.restore(checkpoint.state)
        return replace(self._continue_from(checkpoint), anchors=[checkpoint.step])

    def is_due(self, progress: Progress) -> bool:
        """Whether the config schedules a checkpoint at this step. The clock and signals may ask for others."""
        step, settings = progress.step, self.config.checkpoint
        if settings.keep_before_decay and step == self.config.last_step_before_decay:
            return True
        return self._is_milestone(step) or (settings.every > 0 and step % settings.every == 0)

    def save(self, progress: Progress, val_loss: float | None = None) -> None:
        """Starts to save this step in the background, and adds it to `progress.anchors` if it qualifies."""
        step = progress.step
        self.watchdog.expect(f"saving step {step}", LONG)
        self._update_anchors(progress)
        state = asdict(progress) | self.trainer.counters() | self.further_state
        state["data"] = self.corpus.identity(self.config.train.samples_before(step + 1))
        state["reading"] = self.corpus.reading.to_json()
        request = SaveRequest(
            step,
            state,
            keep=self.config.checkpoint.keep,
            anchors=tuple(progress.anchors),
            milestone=self._is_milestone(step),
            val_loss=val_loss if val_loss is not None and math.isfinite(val_loss) else None,
        )
        self.writer.save(self.trainer.pieces(primary_only=True), request)

    def best_checkpoint(self) -> Path | None:
        """Returns, on rank 0, the checkpoint that is kept for its validation loss, if there is one."""
        self.writer.wait()
        if self.world.rank != 0 or not self.config.checkpoint.keep_best:
            return None
        best = best_validated(self.writer.retention.own_checkpoints())
        return best[-1].path if best else None

    def roll_back(self, now: Progress, cause: str, for_spikes: bool = False) -> Progress:
        """Spends one of the run's rollbacks, or raises UserError if none is left. `now` is as of the last bad step.

        Rollbacks for spikes are counted apart, so that they never use up the ones without which the run would end.
        """
        self.watchdog.expect("rolling back", LONG)
        self.writer.wait()
        allowed = self.config.recovery.max_rollbacks
        used = now.spike_rollbacks if for_spikes else now.rollbacks - now.spike_rollbacks
        if used >= allowed:
            message = (
                f"{cause} at step {now.step}, and recovery.max_rollbacks={allowed} are used up; {self.journal.path} "
                "has the causes. Try a lower optimizer.lr with run.allow_changes=true, other data, or a higher "
                "recovery.max_rollbacks"
            )
            self.journal.record("gave_up", now.step, reason=message)
            self.world.gather(None)  # no rank may end the job before rank 0 has written that row
            raise UserError(message)
        now = replace(now, rollbacks=now.rollbacks + 1)
        if for_spikes:
            now.spike_rollbacks += 1
        return self.return_to_anchor(now, f"{cause} (rollback {used + 1} of {allowed})")

    def return_to_anchor(self, now: Progress, cause: str) -> Progress:
        """Restores the weights of the oldest anchor, and returns the progress from which the run goes on.

        The data does not go back: the samples that were read since are passed over, as they may be the cause. Later
        checkpoints are set aside, and stay as long as any other.
        """
        anchor = self._load_anchor(now.anchors)
        message = f"{cause}: rolling back to step {anchor.step}, and on from sample {now.next_sample}"
        self.journal.record("rollback", now.step, message, to_step=anchor.step, next_sample=now.next_sample)
        if self.world.rank == 0:
            for path in reversed(folder.list_checkpoints(self.run_dir)):
                if folder.step_of(path) > anchor.step:
                    moved = folder.set_aside(path, folder.ROLLED_BACK)
                    self.journal.say(f"{path} is now {moved.name}")
        self.corpus.continue_from(self.corpus.reading, anchor.step + 1, now.next_sample)
        passed = now.next_sample - anchor.trained_samples
        return replace(now, step=anchor.step, passed_samples=passed, streak=0, anchors=anchor.anchors)

    def check_space(self, steps_done: int) -> None:
        """Raises UserError on rank 0 if the checkpoints that the run will keep would fill the disk."""
        own_bytes = sum(piece.data.nbytes for piece in self.trainer.pieces(primary_only=True))
        size = sum(self.world.collect(own_bytes))
        if self.world.rank == 0:
            existing = self.writer.retention.own_checkpoints()
            check_space(self.config, self.run_dir, steps_done, size, existing, self.journal.say)

    def _is_milestone(self, step: int) -> bool:
        every = self.config.checkpoint.milestone_every
        return step == self.config.train.steps or (every > 0 and step % every == 0)

    def _update_anchors(self, progress: Progress) -> None:
        step, settings = progress.step, self.config.checkpoint
        if progress.streak or step in progress.anchors:
            return
        # A save that the clock or a signal caused becomes an anchor only where the run would otherwise have none.
        if not (self.is_due(progress) or not progress.anchors or not settings.every):
            return
        if settings.keep > 1 and step < self.config.train.steps:
            # The update just made may be the one that did harm, so the last anchor stays until the next is applied.
            progress.anchors = [*progress.anchors[-1:], step]
        else:
            progress.anchors = [step]

    def _load_anchor(self, anchors: Sequence[int]) -> Progress:
        """Restores the trainer to the first anchor. If that is damaged, earlier checkpoints come before later ones."""
        steps = self._saved_steps()
        if not anchors:  # no step has been applied, so the weights are still the first
            return Progress()
        target = anchors[0]
        if target == 0:
            self.trainer.reset()
            return Progress(anchors=[0])
        nearest_first = sorted(steps, key=lambda step: (step > target, abs(step - target)))
        loaded = Progress.of(self._load_first_intact(nearest_first))
        return replace(loaded, anchors=[loaded.step])

    def _saved_steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, oldest first, as rank 0 sees the folder."""
        paths = folder.list_checkpoints(self.run_dir) if self.world.rank == 0 else []
        return self.world.share([folder.step_of(path) for path in paths])

    def _continue_from(self, checkpoint: Checkpoint) -> Progress:
        """Moves the corpus to the checkpoint's place in the data, and returns the checkpoint's progress."""
        progress = Progress.of(checkpoint)
        self.corpus.continue_from(reading_of(checkpoint), progress.step + 1, progress.next_sample)
        if checkpoint.config.train.validation_sequences != self.config.train.validation_sequences:
            progress.best_loss = None  # losses on other text cannot be compared
        return progress

    def _load_first_intact(self, steps: Sequence[int]) -> Checkpoint:
        """Restores the trainer from the first of these checkpoints that every rank can read.

        The damaged ones before it are set aside. If none loads, this raises UserError and all stay where they are.
        """
        damaged: dict[Path, str] = {}
        for step in steps:
            path = folder.checkpoint_path(self.run_dir, step)
            problem = None
            try:
                checkpoint = folder.open_checkpoint(path)
                self._read_tensors(checkpoint)
            except folder.DamagedCheckpoint as error:
                problem = error.problem
            # Each rank reads other parts, so the damage may show on any one of them.
            problems = [found for found in self.world.collect(problem) if found]
            problem = self.world.share(problems[0] if problems else None)
            if problem is None:
                self._set_aside_damaged(damaged)
                self.trainer.restore(checkpoint.state)
                return checkpoint
            damaged[path] = problem
        raise no_checkpoint_loads(self.run_dir, damaged.values())

    def _set_aside_damaged(self, problems: dict[Path, str]) -> None:
        if self.world.rank == 0:
            for path, problem in problems.items():
                moved = folder.set_aside(path, folder.DAMAGED)
                self.journal.record("damaged", folder.step_of(path), f"{problem}; moved to {moved.name}")

    def _read_tensors(self, checkpoint: Checkpoint) -> None:
        reader = TensorReader(checkpoint)
        for piece in self.trainer.pieces():
            reader.fill(piece)
            self.watchdog.expect(f"loading {checkpoint.path}", LONG)

    def _write_config_and_tokenizer(self, path: Path) -> None:
        config = self.config.with_keys("run", allow_changes=False)  # that permission holds for one start only
        write_atomically(path / folder.CONFIG, [to_yaml(config).encode()])
        self.corpus.tokenizer.save(path)

    def _describe_checkpoint(self, path: Path) -> None:
        """Runs in rank 0's writing thread, just before a checkpoint is committed."""
        with (self.run_dir / METRICS).open("ab") as metrics:  # its rows up to here will not be written again
            os.fsync(metrics.fileno())
        self._write_config_and_tokenizer(path)

    def _committed(self, step: int) -> None:
        """Runs in every rank's writing thread, once a checkpoint is whole."""
        self.journal.record("saved", step, run_id=self.identity.id)
        progress_file = os.environ.get("MEGATRAIN_PROGRESS_FILE")  # tells the launch scripts that the job gets on
        if progress_file and read_launch().local_rank == 0:
            Path(progress_file).write_text(f"{step}\n")
