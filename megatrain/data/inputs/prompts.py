"""Reads the file of `generate --prompts`: a prompt on each line, or records in any format that `prepare` reads."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatrain.data.file_formats import format_of, open_unpacked
from megatrain.data.inputs.chat_records import MESSAGE_FIELDS, conversation_of
from megatrain.data.inputs.parts import InputPart
from megatrain.data.inputs.readers import placed_records
from megatrain.errors import UserError

MAX_BYTES = 256 << 20


def read_prompts(path: Path, chat: bool) -> list[Any]:
    """The file's prompts, as texts. With `chat`, those from records are conversations."""
    if not os.path.exists(path):
        raise UserError(f"the file {path} does not exist; to give the text itself, use --prompt")
    kind, compression = format_of(path)
    with open_unpacked(str(path), None if kind == "parquet" else compression) as (_, stream):
        if kind in (None, "text"):
            prompts: list[Any] = _lines(stream.read(MAX_BYTES + 1), path)
        else:
            _check_size(size := path.stat().st_size, path)
            part = InputPart(str(path), kind, size, "", compression, chat="prompts")
            prompts = [_prompt_of(record, place, chat) for place, record in placed_records(stream, part)]
    if not prompts:
        raise UserError(f"there is no prompt in {path}")
    return prompts


def _check_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB; divide the prompts among several files")


def _lines(content: bytes, path: Path) -> list[str]:
    """The lines that are not blank."""
    _check_size(len(content), path)
    try:
        lines = [text for line in content.splitlines() if (text := line.decode("utf-8-sig")).strip()]
    except UnicodeDecodeError as error:
        raise UserError(f"cannot read prompts from {path}: {error}. Give a UTF-8 file") from None
    if lines and _is_record(lines[0]):
        raise UserError(f"{path} holds JSON records, and its name says plain text; give it a name that ends in .jsonl")
    return lines


def _is_record(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(record := json.loads(line), dict) and not {"prompt", *MESSAGE_FIELDS}.isdisjoint(record)
    return False


def _prompt_of(record: Any, place: str, chat: bool) -> str | dict[str, Any]:
    record = {"prompt": record} if isinstance(record, str) else record
    if chat:
        return _conversation_of(record, place)
    prompt = record.get("prompt") if isinstance(record, dict) else None
    if not isinstance(prompt, str) or not prompt:
        has_messages = isinstance(prompt, list) or (isinstance(record, dict) and any(map(record.get, MESSAGE_FIELDS)))
        advice = "; for conversations, add --chat" if has_messages else ""
        raise UserError(f'{place} is not of the form {{"prompt": "some text"}}{advice}')
    return prompt


def _conversation_of(record: Any, place: str) -> dict[str, Any]:
    try:
        conversation = conversation_of(record, None, with_completion=False)
    except ValueError as error:
        raise UserError(f"{place}: {error}") from None
    messages = conversation["messages"]
    if not messages or messages[-1]["role"] == "assistant" or not messages[-1].get("content", "").strip():
        raise UserError(f"{place} has no turn to reply to; end it with a user's or a tool's turn that is not empty")
    return conversation
