"""`megatrain batch`: prints the text that a step trains on, by resolving the command as `train` would."""

import json
import sys
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from megatrain.cli.output import printable
from megatrain.errors import UserError

if TYPE_CHECKING:
    from megatrain.data import Tokenizer
    from megatrain.data.loader.samples import Sample


def batch(
    step: Annotated[int, Option(min=1, help="The step, from 1 as in metrics.jsonl.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[CONFIG|RUN] [section.key=value]...")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with the token ids too.")] = False,
) -> None:
    """Print the decoded batch of any step, and where each sequence comes from."""
    from megatrain.config.loading import flatten
    from megatrain.data.tokenizer import load_tokenizer, tokenizer_file
    from megatrain.train.resolve import read_command, resolve_to_look_at
    from megatrain.train.setup import open_data

    def say(line: str) -> None:
        print(line, file=sys.stderr)

    # Asking what a change would read does no harm, so it needs no permission.
    resolved = resolve_to_look_at(read_command(arguments or []), say, allow_changes=True)
    if step > (last := resolved.config.train.steps):
        raise UserError(f"--step {step} is past the run's last step, {last}; add train.steps={step}")
    # A run without a checkpoint has its tokenizer in its folder, unless that is a default folder of another run.
    is_own_folder = resolved.earlier or "run.dir" in flatten(resolved.request.given)
    tokenizer = load_tokenizer(resolved.run_dir) if is_own_folder and tokenizer_file(resolved.run_dir) else None
    corpus = open_data(resolved, say, tokenizer, verify=False)
    indices = corpus.reading.samples(step)
    samples = [
        {"sample": index, **corpus.origin(index), **_content(corpus.train_sample(index), corpus.tokenizer)}
        for index in indices
    ]
    if as_json:
        print(json.dumps({"step": step, "samples": samples}))
        return
    for sample in samples:
        print("=== sample {sample}: {source}, epoch {epoch}, token {offset:,} of {file}".format(**sample))
        print(printable(sample.get("marked_text", sample["text"])))


def _content(sample: "Sample", tokenizer: "Tokenizer") -> dict[str, Any]:
    """A sample's text and ids. Conversations also get their masks, and a text with the targets in ⟦brackets⟧."""
    content = {"text": tokenizer.spell(sample.tokens), "tokens": sample.tokens.tolist()}
    if sample.documents is None or sample.is_target is None:
        return content
    runs = groupby(zip(sample.tokens, sample.is_target, strict=True), key=lambda pair: pair[1])
    marked = [("⟦{}⟧" if counts else "{}").format(tokenizer.spell(i for i, _ in run)) for counts, run in runs]
    masks = {"loss_mask": sample.is_target.astype(int).tolist(), "documents": sample.documents.tolist()}
    return content | masks | {"marked_text": "".join(marked)}
