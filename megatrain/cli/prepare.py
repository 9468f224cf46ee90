"""`megatrain prepare`: tokenizes raw text into a folder of shards.

This file checks the options and prints the result. The work is in `data/prepare/folder.py`.
"""

import json
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from megatrain.cli.options import AsJson, SplitOn
from megatrain.cli.output import printable
from megatrain.errors import UserError
from megatrain.files import expand_home

if TYPE_CHECKING:
    from megatrain.data import Tokenizer
    from megatrain.data.tokenizer.chat import ChatEncoder


def prepare(
    inputs: Annotated[list[str], Argument(help="Files, folders, globs, or hf:NAME[@REVISION][:CONFIG[:SPLIT]].")],
    out: Annotated[Path, Option(help="The folder to write. Run the same command again to go on after a stop.")],
    tokenizer: Annotated[str | None, Option(help="A .model, a tokenizer.json, a folder or a hub name.")] = None,
    vocab_size: Annotated[int | None, Option(help="Size of the tokenizer to train.  [default: 32768]")] = None,
    chat: Annotated[
        bool, Option("--chat", help="The records are conversations, and only the assistant's turns are targets.")
    ] = False,
    chat_template: Annotated[
        str | None, Option(help="A Jinja file, another tokenizer, or `plain`.  [default: the tokenizer's]")
    ] = None,
    text_field: Annotated[str, Option(help="The field or column that holds the text, or the messages.")] = "text",
    split_on: SplitOn = None,
    quoting: Annotated[
        Literal["csv", "none"] | None,
        Option(case_sensitive=False, help="Whether quotes in a table enclose cells (csv) or are text (none)."),
    ] = None,
    workers: Annotated[int | None, Option(min=1, max=1024, help="Processes.  [default: one a core]")] = None,
    task: Annotated[int, Option(min=0, help="This task's number in an array, from 0.")] = 0,
    tasks: Annotated[int, Option(min=1, help="Tasks in the array.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Tokenize text, JSONL, Parquet, Arrow, CSV or Hugging Face datasets into shards for training."""
    from megatrain.data import load_tokenizer
    from megatrain.data.inputs.find import check_quoting, check_split_on, find_inputs
    from megatrain.data.prepare.folder import prepare as prepare_folder
    from megatrain.data.prepare.folder import repeats_earlier_release
    from megatrain.data.prepare.progress import show_progress
    from megatrain.data.tokenizer.sentencepiece_backend import check_vocab_size

    if tokenizer is not None and vocab_size is not None:
        raise UserError("--tokenizer uses a tokenizer and --vocab-size trains one; give only one of them")
    if chat_template is not None and not chat:
        raise UserError("--chat-template is for conversations; add --chat, or leave it out")
    if chat_template == "":
        raise UserError("--chat-template is empty; give a Jinja file, another tokenizer, or `plain`")
    if chat and tokenizer is None:
        raise UserError("--chat needs the tokenizer of the model that is to be fine-tuned; add --tokenizer MODEL")
    if task >= tasks:
        raise UserError(f"--task {task} is not among --tasks {tasks}, which are numbered from 0 to {tasks - 1}")
    size = 32768 if vocab_size is None else vocab_size
    check_vocab_size(size, "--vocab-size")
    find = partial(find_inputs, inputs, text_field, split_on, quoting)
    found = find()
    out = expand_home(out)
    check_split_on(split_on, found.parts, "--split-on")
    check_quoting(quoting, found.parts, "--quoting")
    tokenizer_or_size = size if tokenizer is None else load_tokenizer(tokenizer)
    chat_encoder = None
    if chat and not isinstance(tokenizer_or_size, int):
        tokenizer_or_size, chat_encoder = _with_template(tokenizer_or_size, chat_template)
    found, tokenizer_or_size = repeats_earlier_release(out, partial(find, earlier_rules=True), tokenizer_or_size) or (
        found,
        tokenizer_or_size,
    )
    was_prepared = os.path.exists(out / "manifest.json") and tasks == 1
    with show_progress() as progress:
        manifest = prepare_folder(found, out, tokenizer_or_size, workers, task, tasks, progress, chat_encoder)
    if manifest is None:
        waiting = f"task {task} of {tasks} is done; the last task to finish completes {out}"
        print(json.dumps({"out": str(out), "complete": False}) if as_json else printable(waiting))
        return
    notes = found.notes(manifest)
    pieces = manifest.tokenizer.vocab_size
    if tokenizer is None and pieces < size:
        notes.append(f"the text fills only {pieces:,} of the {size:,} pieces asked for")
    if was_prepared:
        for shard in manifest.open_shards(out):
            shard.check_checksums()
        notes.append("it was already prepared, and its checksums match")
    if as_json:
        report = {**manifest.model_dump(), "left_out": found.all_left_out(manifest), "notes": notes}
        print(json.dumps({"out": str(out), "complete": True, **report}))
    else:
        counts = f"{manifest.documents:,} documents, {manifest.tokens:,} tokens, vocabulary of {pieces:,}"
        if totals := manifest.chat:
            counts = (
                f"{manifest.documents:,} conversations, {manifest.tokens:,} tokens, of which {totals.targets:,} are "
                f"targets; the longest has {totals.longest[0]:,}"
            )
        print(printable("\n".join([f"{out}: {counts}", *notes])))


def _with_template(tokenizer: "Tokenizer", name: str | None) -> tuple["Tokenizer", "ChatEncoder"]:
    """The tokenizer with the chat template that is named, or else with its own, and its encoder of conversations."""
    from megatrain.data.tokenizer.chat import ChatEncoder, read_chat_template

    if not (template := read_chat_template(name) if name else tokenizer.chat_template):
        raise UserError(
            "the tokenizer has no chat template; add --chat-template plain, which suits any tokenizer, "
            "or name a Jinja file or another tokenizer there"
        )
    encoder = ChatEncoder(tokenizer.with_chat_template(template))
    try:
        return tokenizer.with_chat_template(template, encoder.end_of_turn), encoder
    except ValueError as error:
        raise UserError(f"{error}; give another with --chat-template") from None
