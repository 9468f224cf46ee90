"""`megatrain eval` scores a model on its validation split or on given text.

This file chooses the sequences and prints the scores, and `infer/evaluation.py` computes them.
"""

import json
import sys
from dataclasses import asdict
from itertools import islice
from typing import Annotated, Literal

from typer import Option

from megatrain.cli.options import AsJson, Backend, Model, SplitOn
from megatrain.errors import UserError
from megatrain.recipes import RecipeName

DEFAULT_SEQ_LEN = 2048  # for a model that does not say what it was trained on


def eval(
    model: Model,
    data: Annotated[
        list[str] | None, Option(help="An input or output of `prepare`; repeatable.  [default: the validation split]")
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
    as_json: AsJson = False,
) -> None:
    """Print loss, perplexity, bits per byte, and accuracy at each MTP depth."""
    if not data and (text_field or split_on or quoting):
        raise UserError("--text-field, --split-on and --quoting describe --data; give that too, or leave them out")

    from megatrain.infer.evaluation import evaluate
    from megatrain.infer.saved import open_model
    from megatrain.infer.sequences import check_inputs, first_of_each, given_sequences, validation_sequences
    from megatrain.parallel.world import join

    saved = open_model(model, backend)
    tokenizer = saved.tokenizer()
    context = saved.model.max_position_embeddings
    length = seq_len or saved.trained_on.get("seq_len") or min(DEFAULT_SEQ_LEN, context)
    if length > context:
        raise UserError(f"--seq-len {length} is more than the model's max_position_embeddings; try --seq-len {context}")
    if data:
        data_name = ", ".join(data)
        reading = (text_field or "text", split_on, quoting)
        notes = check_inputs(data, *reading)
        if max_sequences:
            streams = [given_sequences([one], tokenizer, length, *reading) for one in data]
            sequences = first_of_each(streams, max_sequences)
        else:
            sequences = given_sequences(data, tokenizer, length, *reading)
    else:
        data_name = "the run's validation split" if saved.run else "the embedded corpus's validation split"
        notes = []
        sequences = validation_sequences(saved, tokenizer, length)
    with join() as world:
        scores = evaluate(saved, tokenizer, islice(sequences, max_sequences), length, world, stages, precision)
    if world.rank != 0:
        return
    for note in notes:
        print(note, file=sys.stderr)
    if as_json:
        print(json.dumps({"model": str(saved.path), "data": data_name, "seq_len": length, **asdict(scores)}))
        return
    print(f"{saved.path} on {data_name}: {scores.tokens:,} tokens in sequences of {length:,}")
    print(f"loss {scores.loss:.4f}, perplexity {scores.perplexity:,.2f}, bits per byte {_show(scores.bits_per_byte)}")
    losses = [scores.loss, *scores.mtp_loss]
    for depth, (loss, accuracy) in enumerate(zip(losses, scores.accuracy, strict=True)):
        print(f"depth {depth}: loss {_show(loss)}, accuracy {_show(accuracy, '.2%')}")


def _show(value: float | None, form: str = ".4f") -> str:
    return "none" if value is None else format(value, form)
