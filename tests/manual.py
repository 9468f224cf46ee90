"""The manual's code blocks, and what they expect to find in the working folder."""

import json
import re
from pathlib import Path

from tests.data.chats import conversations, write_chats
from tests.data.corpora import documents

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(<!-- Not run by the tests: .+ -->\n)?```(sh|python)\n((?s:.*?))```")


def steps_of(page):
    """(language, code) in order: each shell command and each Python block, but for those that are marked."""
    for mark, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if not mark:
            commands = re.findall(r"^[^#\n].*", code.replace("\\\n", ""), re.MULTILINE)
            yield from [(language, code)] if language == "python" else (("sh", line) for line in commands)


def shortened(command, **keys):
    """A training command with these keys in place of its own. Any other stays as it is."""
    command = command.partition("  #")[0]
    if "megatrain train" not in command:
        return command
    command = re.sub(r" train\.tokens=\S+", "", command)
    for key, value in keys.items():
        key = key.replace("__", ".")
        command = re.sub(rf" {re.escape(key)}=\S+", "", command) + f" {key}={value}"
    return command


def write_texts(folder):
    texts = documents(400)
    for name in ("my-texts", "notes"):
        (folder / name).mkdir()
        for number in range(20):
            (folder / name / f"{number}.txt").write_text("\n\n".join(texts[number::20]), encoding="utf-8")
    for name, field in (("held_out", "text"), ("test", "text"), ("prompts", "prompt")):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({field: text}) + "\n" for text in texts[:3]))
    write_chats(folder / "chats.jsonl", conversations(300))
    return texts
