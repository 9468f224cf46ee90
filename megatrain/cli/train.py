"""`megatrain train`: trains a model or resumes one, and then prints a sample of what it writes.

The imports are staged. Signals are caught first, a bad config is refused next, and only then is torch loaded.
"""

import typer

from megatrain.cli.options import Settings
from megatrain.cli.output import printable
from megatrain.recovery.stops import catch_signals

LARGEST_SAMPLED_MODEL = 10**9  # parameters
PROMPT_TOKENS = 8  # from the start of the validation split
SAMPLE_TOKENS = 48


def train(arguments: Settings = None) -> None:
    """Train a model, or resume run.dir. CONFIG is a YAML file, a preset (by default tiny) or a run."""
    with catch_signals() as stop_requests:
        from megatrain.parallel.launchers import read_launch
        from megatrain.recovery.refusal import refuse_once
        from megatrain.spec.model import count_parameters
        from megatrain.train.display import Display
        from megatrain.train.setup import set_up

        launch = read_launch()
        display = Display(active=launch.rank == 0)
        with refuse_once(launch):
            setup = set_up(arguments or [], launch.size, display.say)

        from megatrain.train.job import run

        if stop := run(setup, stop_requests, display):
            raise typer.Exit(stop.exit_code)
    if setup.corpus.has_conversations:
        display.say(f"to talk to it: megatrain generate {setup.run_dir} --chat --prompt TEXT")
    elif launch.rank == 0 and count_parameters(setup.config.model, mtp=True) <= LARGEST_SAMPLED_MODEL:
        from megatrain.infer.text import sample

        prompt = setup.corpus.tokenizer.decode(setup.corpus.validation([0])[0, :PROMPT_TOKENS].tolist())
        try:
            display.say(f"sample:\n{printable(sample(setup.run_dir, prompt, SAMPLE_TOKENS))}")
        except Exception as error:  # whatever it is, the run itself has succeeded
            display.say(f"no sample: {error}")
