"""A run's checkpoints over time: resuming from one, adding one, and rolling back to one."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from megatrain.checkpoint import folder
from megatrain.checkpoint.folder import METRICS
from megatrain.checkpoint.identity import claim_identity
from megatrain.checkpoint.writer import Save, Writer
from megatrain.config.loading import to_yaml
from megatrain.errors import UserError
from megatrain.files import write_atomically
from megatrain.parallel.world import read_launch
from megatrain.train.changes import find_earlier, none_loads
from megatrain.train.journal import Journal
from megatrain.train.origin import load_weights
from megatrain.train.setup import Setup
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
    anchors: Sequence[int] = ()
    """Steps that a rollback can return to; it takes the first. Step 0 needs no checkpoint, as the seed gives it.

    They follow from the config alone, never from the clock or a signal, so that those cannot change the result.
    """


class History:
    """All ranks call each method together."""

    def __init__(self, setup: Setup, trainer: Trainer, journal: Journal, watchdog: Watchdog) -> None:
        self.setup, self.config, self.corpus, self.run_dir = setup, setup.config, setup.corpus, setup.run_dir
        self.trainer, self.world, self.journal, self.watchdog = trainer, trainer.world, journal, watchdog
        if self.world.rank == 0:
            folder.remove_partial(self.run_dir)
            earlier = find_earlier(self.run_dir)
            self.identity = claim_identity(self.run_dir, earlier.checkpoint if earlier else None)
        self.writer = Writer(self.run_dir, self._describe_checkpoint, self._committed)

    def describe(self, path: Path) -> None:
        """Writes the config and the tokenizer. Permission to change things holds for one start only."""
        write_atomically(path / folder.CONFIG, [to_yaml(self.config.with_keys("run", allow_changes=False)).encode()])
        self.corpus.tokenizer.save(path)

    def start(self) -> Progress:
        """Sets the trainer's state from the newest checkpoint that loads, or for a run that has none afresh."""
        if steps := self._steps():
            return self._load(steps[::-1])
        if not self.config.train.init_from:
            self.trainer.initialise()
            return Progress(anchors=[0])
        # The source may not last, so the first step that is applied will be saved as the anchor.
        load_weights(self.trainer, Path(self.config.train.init_from).expanduser(), self.journal.say)
        return Progress()

    def is_due(self, progress: Progress) -> bool:
        step, plan = progress.step, self.config.checkpoint
        return step == self.config.train.steps or any(n and step % n == 0 for n in (plan.every, plan.milestone_every))

    def save(self, progress: Progress) -> None:
        step, plan = progress.step, self.config.checkpoint
        self.watchdog.expect(f"saving step {step}", LONG)
        if not progress.streak and (self.is_due(progress) or not progress.anchors or not plan.every):
            # The update just made may be the one that did harm, so the last anchor stays until the next is applied.
            stays = plan.keep > 1 and step < self.config.train.steps
            progress.anchors = [*(progress.anchors[-1:] if stays else ()), step]
        state = asdict(progress) | self.trainer.counters() | {"data": self.corpus.identity(progress.next_sample)}
        milestone = bool(plan.milestone_every) and step % plan.milestone_every == 0
        pieces, run_id = self.trainer.pieces(primary_only=True), self.identity.id if self.world.rank == 0 else ""
        self.writer.save(pieces, Save(step, state, plan.keep, tuple(progress.anchors), milestone, run_id))

    def roll_back(self, now: Progress, cause: str) -> Progress:
        """Spends one of the run's rollbacks. `now` is as of the last skipped step."""
        self.watchdog.expect("rolling back", LONG)
        self.writer.wait()
        if now.rollbacks >= self.config.recovery.max_rollbacks:
            message = (
                f"{cause} at step {now.step}, and recovery.max_rollbacks="
                f"{self.config.recovery.max_rollbacks} are used up; {self.journal.path} has the causes. Try a lower "
                "optimizer.lr with run.allow_changes=true, other data, or a higher recovery.max_rollbacks"
            )
            self.journal.record("gave_up", now.step, reason=message)
            self.world.gather(None)
            raise UserError(message)
        now = replace(now, rollbacks=now.rollbacks + 1)
        return self.return_to_anchor(now, f"{cause} (rollback {now.rollbacks} of {self.config.recovery.max_rollbacks})")

    def return_to_anchor(self, now: Progress, cause: str) -> Progress:
        """Passes over every sample read since."""
        steps = self._steps()
        if not now.anchors:  # no step has been applied, so the weights are still the first
            then = Progress()
        elif now.anchors[0] == 0:
            self.trainer.reset()
            then = Progress(anchors=[0])
        else:
            then = self._load(sorted(steps, key=lambda step: (step > now.anchors[0], abs(step - now.anchors[0]))))
            then.anchors = [then.step]
        trained = then.next_sample - then.passed_samples
        message = f"{cause}: rolling back to step {then.step}, and on from sample {now.next_sample}"
        self.journal.record("rollback", now.step, message, to_step=then.step, next_sample=now.next_sample)
        if self.world.rank == 0:
            for path in reversed(folder.list_checkpoints(self.run_dir)):
                if folder.step_of(path) > then.step:
                    folder.remove(path)
        passed = now.next_sample - trained
        return replace(now, step=then.step, passed_samples=passed, streak=0, anchors=then.anchors)

    def check_space(self, done: int) -> None:
        """Refuses a run whose checkpoints would fill the disk."""
        size = sum(self.world.gather(sum(piece.data.nbytes for piece in self.trainer.pieces(primary_only=True))))
        if self.world.rank:
            return
        plan, last, free = self.config.checkpoint, self.config.train.steps, shutil.disk_usage(self.run_dir).free
        held = sum(not (path / folder.MILESTONE).exists() for path in folder.list_checkpoints(self.run_dir))
        # A new one is whole before an old one goes, and those saved by the clock do not displace the anchor.
        at_once = min(plan.keep + 1 + bool(plan.every and plan.every_minutes), held + last - done)
        if free < (need := max(at_once - held, 1) * size):
            raise UserError(
                f"{self.run_dir} has {free / 1e9:.3g} GB free, and its checkpoints need {need / 1e9:.3g} GB more: "
                f"{size / 1e9:.3g} GB each, {max(at_once, held + 1)} at once. Make room, choose another run.dir, or "
                "try checkpoint.keep=1 checkpoint.every_minutes=0"
            )
        milestones = last // plan.milestone_every - done // plan.milestone_every if plan.milestone_every else 0
        if free < need + milestones * size:
            self.journal.say(
                f"warning: {self.run_dir} has room for {(free - need) // size} of the {milestones} milestones to come; "
                "move them away as the run goes, or raise checkpoint.milestone_every"
            )

    def _steps(self) -> list[int]:
        """Of the checkpoints, as rank 0 sees them."""
        paths = folder.list_checkpoints(self.run_dir) if self.world.rank == 0 else []
        return self.world.gather([folder.step_of(path) for path in paths])[0]

    def _load(self, steps: Sequence[int]) -> Progress:
        """From the first that every rank can read. Those before it are set aside; if there is none, all stay put."""
        damaged: dict[Path, str] = {}
        for path in (folder.checkpoint_path(self.run_dir, step) for step in steps):
            problem = None
            try:
                checkpoint = folder.open_checkpoint(path)
                for piece in self.trainer.pieces():
                    checkpoint.tensors.fill(piece)
                    self.watchdog.expect(f"loading {path}", LONG)
            except folder.DamagedCheckpoint as error:
                problem = str(error).removesuffix(folder.USE_ANOTHER)
            if not (problem := next(filter(None, self.world.gather(problem)), None)):
                break
            damaged[path] = problem
        else:
            raise none_loads(self.run_dir, damaged.values())
        for path, problem in damaged.items() if self.world.rank == 0 else ():
            self.journal.record("damaged", folder.step_of(path), f"{problem}; moved to {folder.set_aside(path).name}")
        self.trainer.restore(checkpoint.state)
        known = {field.name for field in fields(Progress)}
        return Progress(**{key: value for key, value in checkpoint.state.items() if key in known})

    def _describe_checkpoint(self, path: Path) -> None:
        with (self.run_dir / METRICS).open("ab") as metrics:  # its rows up to here will not be written again
            os.fsync(metrics.fileno())
        self.describe(path)

    def _committed(self, step: int) -> None:
        self.journal.record("saved", step)
        if (file := os.environ.get("MEGATRAIN_PROGRESS_FILE")) and read_launch().local_rank == 0:
            Path(file).write_text(f"{step}\n")
