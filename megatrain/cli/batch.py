"""`megatrain batch`: the text that a step trains on."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megatrain.cli.output import printable
from megatrain.errors import UserError


def batch(
    step: Annotated[int, Option(min=1, help="The step, from 1 as in metrics.jsonl.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[CONFIG|RUN] [section.key=value]...")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with the token ids too.")] = False,
) -> None:
    """Print the decoded batch of any step, and where each sequence comes from."""
    from megatrain.config import load_config, with_overrides
    from megatrain.data import load_tokenizer, open_corpus
    from megatrain.data.tokenizer import tokenizer_file
    from megatrain.train.journal import samples_of

    arguments = arguments or []
    if arguments and ((run := Path(arguments[0]).expanduser()) / "config.yaml").is_file():
        # The folder may have moved since it was written.
        config = with_overrides(load_config([str(run / "config.yaml"), *arguments[1:]]), f"run.dir={run}")
    else:
        config = load_config(arguments)
    if step > config.train.steps:
        raise UserError(f"--step {step} is past the run's last step, {config.train.steps}; add train.steps={step}")
    run = Path(config.run.dir).expanduser()
    model = run if tokenizer_file(run) else config.train.init_from
    corpus = open_corpus(config, load_tokenizer(model) if model else None)
    indices = samples_of(step, config.train, run)
    samples = [
        {"sample": index, **corpus.origin(index), "text": corpus.tokenizer.spell(ids), "tokens": ids}
        for index, ids in zip(indices, corpus.train(indices).tolist(), strict=True)
    ]
    if as_json:
        print(json.dumps({"step": step, "samples": samples}))
        return
    for sample in samples:
        print("=== sample {sample}: {source}, epoch {epoch}, token {offset:,} of {shard}.bin".format(**sample))
        print(printable(sample["text"]))
