"""`megatrain eval` scores a model on its validation split, on another run's, or on given text.

This file chooses the sequences and prints the scores, and `infer/evaluation.py` computes them.
"""

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated, Literal

from typer import Option

from megatrain.cli.options import AsJson, Backend, Model, Plugins, SplitOn
from megatrain.cli.output import printable
from megatrain.errors import UserError
from megatrain.files import expand_home
from megatrain.recipes import RecipeName

DEFAULT_SEQ_LEN = 2048  # for a model that does not say what it was trained on


def eval(
    model: Model,
    data: Annotated[
        list[str] | None,
        Option(
            help="An input or output of `prepare` (repeatable), or a run for its validation split.  [default: MODEL]"
        ),
    ] = None,
    text_field: Annotated[str | None, Option(help="The field or column that holds the text.  [default: text]")] = None,
    split_on: SplitOn = None,
    quoting: Annotated[Literal["csv", "none"] | None, Option(case_sensitive=False, help="As for `prepare`.")] = None,
    seq_len: Annotated[int | None, Option(min=1, help="Tokens in a sequence.  [default: as in training]")] = None,
    max_sequences: Annotated[
        int | None, Option(min=1, max=2**62, help="Score only the first, from each --data in turn.")
    ] = None,
    precision: Annotated[RecipeName | None, Option(case_sensitive=False, help="[default: the model's]")] = None,
    stages: Annotated[int, Option(min=1, help="Under torchrun, split the layers over this many ranks.")] = 1,
    backend: Backend = "auto",
    plugin: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Print loss, perplexity, bits per byte, and accuracy at each MTP depth, and the scores of each source."""
    if not data and (text_field or split_on or quoting):
        raise UserError("--text-field, --split-on and --quoting describe --data; give that too, or leave them out")

    from megatrain.checkpoint.folder import find_checkpoint
    from megatrain.infer.evaluation import evaluate
    from megatrain.infer.saved import open_model
    from megatrain.infer.sequences import given_data, held_out_data, open_trained_corpus
    from megatrain.parallel.world import join

    runs = [name for name in data or () if find_checkpoint(expand_home(name))]
    if runs and (len(data or ()) > 1 or text_field or split_on or quoting):
        raise UserError(f"--data {runs[0]} is a run, whose validation split is scored alone and as that run reads it")
    saved = open_model(model, backend)
    tokenizer = saved.tokenizer()
    context = saved.model.max_position_embeddings
    length = seq_len or saved.trained_on.get("seq_len") or min(DEFAULT_SEQ_LEN, context)
    if length > context:
        raise UserError(f"--seq-len {length} is more than the model's max_position_embeddings; try --seq-len {context}")
    with ExitStack() as stack:
        if data and not runs:
            data_name = ", ".join(data)
            chosen = given_data(data, tokenizer, length, max_sequences, (text_field or "text", split_on, quoting))
        else:
            owner = open_model(runs[0]) if runs else saved
            data_name = f"the validation split of {runs[0]}" if runs else "the run's validation split"
            if not owner.run:
                data_name = "the embedded corpus's validation split"
            elif not runs and length != (own := owner.run.data.seq_len):  # it decides what is held out
                raise UserError(f"the validation split is cut for --seq-len {own}; give --data to use another")
            corpus = stack.enter_context(open_trained_corpus(owner, length))
            chosen = held_out_data(corpus, tokenizer, length, max_sequences)
        world = stack.enter_context(join())
        scores = evaluate(saved, tokenizer, chosen, world, stages, precision)
    if world.rank != 0:
        return
    for note in chosen.notes:
        print(note, file=sys.stderr)
    if as_json:
        print(json.dumps({"model": str(saved.path), "data": data_name, "seq_len": length, **asdict(scores)}))
        return
    print(f"{saved.path} on {data_name}: {scores.tokens:,} tokens in sequences of {length:,}")
    print(f"loss {scores.loss:.4f}, perplexity {scores.perplexity:,.2f}, bits per byte {_show(scores.bits_per_byte)}")
    losses = [scores.loss, *scores.mtp_loss]
    for depth, (loss, accuracy) in enumerate(zip(losses, scores.accuracy, strict=True)):
        print(f"depth {depth}: loss {_show(loss)}, accuracy {_show(accuracy, '.2%')}")
    for name, loss in scores.loss_by_source.items() if len(scores.loss_by_source) > 1 else ():
        print(printable(f"{name}: loss {_show(loss)}, bits per byte {_show(scores.bits_per_byte_by_source[name])}"))


def _show(value: float | None, form: str = ".4f") -> str:
    return "none" if value is None else format(value, form)
