"""Tells the user when a valid command does something other than they are likely to expect. Nothing here refuses."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from megatrain.checkpoint import folder
from megatrain.config import Config
from megatrain.config.loading import ConfigRequest
from megatrain.errors import UserError
from megatrain.recovery.run_folder import EarlierRun
from megatrain.train import changes
from megatrain.train.continuation import PER_START, given_keys


def explain_newest(request: ConfigRequest, earlier: EarlierRun, say: Callable[[str], None]) -> None:
    """Says that naming an older checkpoint as CONFIG does not go back to that checkpoint."""
    named = request.file.parent if request.file else None
    if named and earlier.checkpoint and folder.is_checkpoint(named) and not named.samefile(earlier.checkpoint.path):
        say(f"a run resumes its newest checkpoint; to go on from {named}, give it as train.resume_from")


def explain_unused_start(request: ConfigRequest, config: Config, run_dir: Path, say: Callable[[str], None]) -> None:
    """Lists the values of an earlier start that are lost, because it ended before its first step.

    Such a start may have failed over a key, so its config is not kept. But it may as well have been killed, and then
    the user takes this start for a resume.
    """
    if not (folder.is_run_folder(run_dir) and (run_dir / folder.CONFIG).is_file()):
        return
    with suppress(UserError):
        changed = changes.between(folder.read_saved_config(run_dir / folder.CONFIG), config)
        meant = {*given_keys(request), *PER_START}
        lost = [changes.as_override(key, was) for key, (was, _) in changed.items() if key not in meant]
        if lost:
            say(
                f"warning: the last start in {run_dir} ended before its first step, so this is a new run and not a "
                f"resume. It does not keep {' '.join(lost)}"
            )


def explain_random_weights(request: ConfigRequest, say: Callable[[str], None]) -> None:
    """Says that a config file does not bring along the weights that lie beside it."""
    if not request.file:
        return
    beside = request.file.parent
    if request.file.name == folder.CONFIG and folder.find_checkpoint(beside):
        say(f"this run starts from random weights; to go on from those in {beside}, add train.resume_from={beside}")
    elif request.file.suffix == ".json" and any(beside.glob("*.safetensors")):
        say(f"this run starts from random weights; to start from those in {beside}, add train.init_from={beside}")
