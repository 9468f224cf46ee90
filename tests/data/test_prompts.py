"""The file of `generate --prompts`."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from megatrain.data.inputs.prompts import read_prompts
from megatrain.errors import UserError
from tests.data.chats import turns
from tests.data.corpora import write

TEXTS = ["Köln, 1", 'Say "hi"']
RECORDS = [{"id": number, "prompt": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record) + "\r\n\r\n" for record in RECORDS)
FILES = {
    "a.txt": '\ufeffKöln, 1\r\n \r\nSay "hi"',
    "a.jsonl": JSONL,
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "records.json": json.dumps(RECORDS, indent=1),
    "texts.json": json.dumps(TEXTS),
    "a.csv": '\ufeffid;Prompt\r\n0;Köln, 1\r\n1;"Say ""hi"""\r\n;\r\n',
}


def test_every_format_gives_the_same_prompts(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), parquet := tmp_path / "a.parquet")
    for file in (parquet, *(write(tmp_path / name, content) for name, content in FILES.items())):
        assert read_prompts(file, chat=False) == TEXTS, file
        wanted = TEXTS if file.suffix == ".txt" else [{"messages": turns(text)} for text in TEXTS]
        assert read_prompts(file, chat=True) == wanted, file


@pytest.mark.parametrize(
    ("name", "content", "chat", "named"),
    [
        ("a.txt", "\n", False, "no prompt in .*a.txt"),
        ("a.txt", JSONL, False, "ends in .jsonl"),
        ("a.txt", "Köln".encode("utf-16"), False, "UTF-8"),
        ("a.jsonl", JSONL + '{"prompt": "a",}', False, "line 5: broken JSON"),
        ("a.jsonl", JSONL + '{"prompt": ""}', False, "line 5 is not of the form"),
        ("a.jsonl", JSONL + '{"prompt": null}', True, "line 5 has no turn to reply to"),
        ("a.jsonl", json.dumps({"messages": turns("a")}), False, "add --chat"),
        ("a.csv", "question\nWhy?\n", True, "its columns are: question"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, chat, named):
    with pytest.raises(UserError, match=named):
        read_prompts(write(tmp_path / name, content), chat)
