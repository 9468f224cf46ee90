"""A run's checkpoints over time: resuming from one, adding one, and rolling back to one."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from megatrain.checkpoint import folder
from megatrain.checkpoint.folder import METRICS, Checkpoint
from megatrain.checkpoint.identity import Identity, new_identity, settle_identity, write_identity
from megatrain.checkpoint.retention import best
from megatrain.checkpoint.writer import Save, Writer
from megatrain.config.loading import to_yaml
from megatrain.errors import UserError
from megatrain.files import write_atomically
from megatrain.parallel.launchers import read_launch
from megatrain.train.changes import none_loads, review_branch
from megatrain.train.init_from import load_weights
from megatrain.train.journal import Journal
from megatrain.train.ownership import run_of, starter_of
from megatrain.train.past_reading import reading_of
from megatrain.train.setup import Setup
from megatrain.train.space import check_space
from megatrain.train.trainer import Trainer
from megatrain.train.watchdog import LONG, Watchdog


@dataclass
class Progress:
    """The part of a run's state that lives on the host."""

    step: int = 0
    next_sample: int = 0
    passed_samples: int = 0  # by rollbacks
    skipped_steps: int = 0
    streak: int = 0  # of skipped steps, up to now
    rollbacks: int = 0
    spike_rollbacks: int = 0  # those of them for which all values were finite
    best_loss: float | None = None  # of validation
    best_step: int = 0
    anchors: Sequence[int] = ()
    """Steps that a rollback can return to; it takes the first. Step 0 needs no checkpoint, as the seed gives it.

    They follow from the config alone, never from the clock or a signal, so that those cannot change the result.
    """


def _progress_of(checkpoint: Checkpoint) -> Progress:
    known = {field.name for field in fields(Progress)}
    return Progress(**{key: value for key, value in checkpoint.state.items() if key in known})


class CheckpointManager:
    """All ranks call each method together."""

    def __init__(self, setup: Setup, trainer: Trainer, journal: Journal, watchdog: Watchdog) -> None:
        self.setup, self.config, self.corpus, self.run_dir = setup, setup.config, setup.corpus, setup.run_dir
        self.trainer, self.world, self.journal, self.watchdog = trainer, trainer.world, journal, watchdog
        if self.world.rank == 0:
            folder.remove_partial(self.run_dir)
        self.identity: Identity = self.world.share(self._identity() if self.world.rank == 0 else None)
        self.writer = Writer(self.run_dir, self._describe_checkpoint, self._committed, self.identity.ids)

    def describe_run(self) -> None:
        """Writes the run's identity, config and tokenizer into its folder."""
        if self.world.rank == 0:
            write_identity(self.run_dir, self.identity)
            self._describe(self.run_dir)

    def start(self) -> Progress:
        """Sets the trainer's state from the newest checkpoint that loads, or else from the source or the seed."""
        if steps := self._steps():
            return self._go_on_from(self._load(steps[::-1]))
        if not self.identity.source:
            self.trainer.initialise()
            return Progress(anchors=[0])
        source = Path(self.identity.source["path"])  # as rank 0 found it: a run that is training gets newer checkpoints
        if self.config.train.resume_from:
            self._fill(checkpoint := folder.open_checkpoint(source))
            self.trainer.restore(checkpoint.state)
            progress = replace(self._go_on_from(checkpoint), anchors=[checkpoint.step])
            # A branch that goes another way has a best checkpoint of its own, whatever its source reached.
            return replace(progress, best_loss=None) if review_branch(checkpoint, self.config) else progress
        # The source may not last, so the first step that is applied will be saved as the anchor.
        load_weights(self.trainer, source, self.journal.say)
        return Progress()

    def is_due(self, progress: Progress) -> bool:
        step, plan = progress.step, self.config.checkpoint
        if step == self.config.train.steps or (plan.keep_before_decay and step == self.config.last_step_before_decay):
            return True
        return any(n and step % n == 0 for n in (plan.every, plan.milestone_every))

    def save(self, progress: Progress, val_loss: float | None = None) -> None:
        step, plan, train = progress.step, self.config.checkpoint, self.config.train
        self.watchdog.expect(f"saving step {step}", LONG)
        is_anchor = not progress.streak and (self.is_due(progress) or not progress.anchors or not plan.every)
        if is_anchor and step not in progress.anchors:
            # The update just made may be the one that did harm, so the last anchor stays until the next is applied.
            stays = plan.keep > 1 and step < train.steps
            progress.anchors = [*(progress.anchors[-1:] if stays else ()), step]
        data = {"data": self.corpus.identity(train.samples_before(step + 1)), "reading": self.corpus.reading.to_json()}
        state = asdict(progress) | self.trainer.counters() | data
        milestone = step == train.steps or (bool(plan.milestone_every) and step % plan.milestone_every == 0)
        val_loss = val_loss if val_loss is not None and math.isfinite(val_loss) else None
        pieces = self.trainer.pieces(primary_only=True)
        self.writer.save(pieces, Save(step, state, plan.keep, tuple(progress.anchors), milestone, val_loss))

    def where_best_is(self) -> str:
        """A sentence that names the best checkpoint, on rank 0 and if there is one."""
        self.writer.wait()
        found = best(self.writer.retention.own()) if self.world.rank == 0 and self.config.checkpoint.keep_best else []
        return f". The best checkpoint is kept: {found[-1].path}" if found else ""

    def roll_back(self, now: Progress, cause: str, for_spikes: bool = False) -> Progress:
        """Spends one of the run's rollbacks. `now` is as of the last skipped step.

        Those for spikes are counted apart, so that they never use up the ones without which the run would end.
        """
        self.watchdog.expect("rolling back", LONG)
        self.writer.wait()
        used = now.spike_rollbacks if for_spikes else now.rollbacks - now.spike_rollbacks
        if used >= self.config.recovery.max_rollbacks:
            message = (
                f"{cause} at step {now.step}, and recovery.max_rollbacks="
                f"{self.config.recovery.max_rollbacks} are used up; {self.journal.path} has the causes. Try a lower "
                "optimizer.lr with run.allow_changes=true, other data, or a higher recovery.max_rollbacks"
            )
            self.journal.record("gave_up", now.step, reason=message)
            self.world.gather(None)
            raise UserError(message)
        now = replace(now, rollbacks=now.rollbacks + 1, spike_rollbacks=now.spike_rollbacks + for_spikes)
        return self.return_to_anchor(now, f"{cause} (rollback {used + 1} of {self.config.recovery.max_rollbacks})")

    def return_to_anchor(self, now: Progress, cause: str) -> Progress:
        """Passes over every sample read since. Later checkpoints are set aside, and stay as long as any other."""
        steps = self._steps()
        if not now.anchors:  # no step has been applied, so the weights are still the first
            then = Progress()
        elif now.anchors[0] == 0:
            self.trainer.reset()
            then = Progress(anchors=[0])
        else:
            nearest_first = sorted(steps, key=lambda step: (step > now.anchors[0], abs(step - now.anchors[0])))
            then = _progress_of(self._load(nearest_first))
            then.anchors = [then.step]
        trained = then.next_sample - then.passed_samples
        message = f"{cause}: rolling back to step {then.step}, and on from sample {now.next_sample}"
        self.journal.record("rollback", now.step, message, to_step=then.step, next_sample=now.next_sample)
        for path in reversed(folder.list_checkpoints(self.run_dir)) if self.world.rank == 0 else ():
            if folder.step_of(path) > then.step:
                self.journal.say(f"{path} is now {folder.set_aside(path, folder.ROLLED_BACK).name}")
        self.corpus.continue_from(self.corpus.reading, then.step + 1, now.next_sample)
        passed = now.next_sample - trained
        return replace(now, step=then.step, passed_samples=passed, streak=0, anchors=then.anchors)

    def check_space(self, done: int) -> None:
        """Refuses a run whose checkpoints would fill the disk."""
        sizes = self.world.collect(sum(piece.data.nbytes for piece in self.trainer.pieces(primary_only=True)))
        if self.world.rank == 0:
            check_space(self.config, self.run_dir, done, sum(sizes), self.writer.retention.own(), self.journal.say)

    def _identity(self) -> Identity:
        resolved = self.setup.resolved
        request, earlier = resolved.request, resolved.earlier
        identity = settle_identity(self.run_dir, earlier.checkpoint) if earlier else new_identity(self.run_dir)
        names_a_config = request.preset or (request.file and not run_of(request.file))
        starters = (
            [starter_of(request, self.run_dir)] if names_a_config or not (earlier or resolved.is_branching) else []
        )
        return replace(
            identity,
            starters=tuple(dict.fromkeys([*identity.starters, *starters])),
            preset=resolved.preset,
            source=resolved.source.record() if resolved.source else identity.source,
        )

    def _steps(self) -> list[int]:
        """Of the checkpoints, as rank 0 sees them."""
        paths = folder.list_checkpoints(self.run_dir) if self.world.rank == 0 else []
        return self.world.share([folder.step_of(path) for path in paths])

    def _go_on_from(self, checkpoint: Checkpoint) -> Progress:
        progress, was, now = _progress_of(checkpoint), checkpoint.config, self.config
        self.corpus.continue_from(reading_of(checkpoint), progress.step + 1, progress.next_sample)
        if was.train.validation_sequences != now.train.validation_sequences:
            progress.best_loss = None  # losses on other text cannot be compared
        return progress

    def _load(self, steps: Sequence[int]) -> Checkpoint:
        """From the first that every rank can read. Those before it are set aside; if there is none, all stay put."""
        damaged: dict[Path, str] = {}
        for path in (folder.checkpoint_path(self.run_dir, step) for step in steps):
            problem = None
            try:
                self._fill(checkpoint := folder.open_checkpoint(path))
            except folder.DamagedCheckpoint as error:
                problem = str(error).removesuffix(folder.USE_ANOTHER)
            if not (problem := self.world.share(next(filter(None, self.world.collect(problem)), None))):
                break
            damaged[path] = problem
        else:
            raise none_loads(self.run_dir, damaged.values())
        for path, problem in damaged.items() if self.world.rank == 0 else ():
            moved = folder.set_aside(path, folder.DAMAGED)
            self.journal.record("damaged", folder.step_of(path), f"{problem}; moved to {moved.name}")
        self.trainer.restore(checkpoint.state)
        return checkpoint

    def _fill(self, checkpoint: Checkpoint) -> None:
        for piece in self.trainer.pieces():
            checkpoint.tensors.fill(piece)
            self.watchdog.expect(f"loading {checkpoint.path}", LONG)

    def _describe(self, path: Path) -> None:
        """Writes the config and the tokenizer. Permission to change things holds for one start only."""
        write_atomically(path / folder.CONFIG, [to_yaml(self.config.with_keys("run", allow_changes=False)).encode()])
        self.corpus.tokenizer.save(path)

    def _describe_checkpoint(self, path: Path) -> None:
        with (self.run_dir / METRICS).open("ab") as metrics:  # its rows up to here will not be written again
            os.fsync(metrics.fileno())
        self._describe(path)

    def _committed(self, step: int) -> None:
        self.journal.record("saved", step, run_id=self.identity.id)
        if (file := os.environ.get("MEGATRAIN_PROGRESS_FILE")) and read_launch().local_rank == 0:
            Path(file).write_text(f"{step}\n")
