import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.data import tokenize_documents
from megatrain.data.inputs import csv_reader, readers
from megatrain.data.inputs.find import find_inputs
from megatrain.data.inputs.readers import read_texts
from megatrain.data.prepare import tokenizer_training
from megatrain.errors import UserError
from tests.data.corpora import documents, jsonl, small_tokenizer, write

TEXTS = ['Café, "quoted";\n\nsecond\tline', "日本語 \u2028 🙂", "NA", "  007 "]
CLEAN = jsonl(TEXTS)
TABLE = pa.table({"id": range(4), "text": TEXTS})


def read(*paths, **options):
    return list(read_texts(find_inputs([str(path) for path in paths], **options).parts))


def table(header=("id", "text"), **options):
    csv.writer(out := io.StringIO(), lineterminator="\n", **options).writerows([header, *enumerate(TEXTS)])
    return out.getvalue().encode()


def arrow(new):
    with new(out := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE, 3)
    return out.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def with_long_window(content):
    """A Zstandard frame of one stored block, whose header asks for the 2 GiB window of `zstd --long=31`."""
    return b"\x28\xb5\x2f\xfd\0" + bytes([(31 - 10) << 3]) + (len(content) << 3 | 1).to_bytes(3, "little") + content


def archive(kind):
    out = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(out, "w") as file:
            file.writestr("a.txt", "words")
    else:
        with tarfile.open(fileobj=out, mode="w:gz") as file:
            file.addfile(tarfile.TarInfo("a.txt"))
    return out.getvalue()


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
FILES = {
    "long.jsonl.zst": with_long_window(CLEAN),
    "joined.jsonl.xz": lzma.compress(CLEAN[:20]) + lzma.compress(CLEAN[20:]),
    "stated.csv": b"sep=,\r\n" + table(),
    "colons.csv": codecs.BOM_UTF8 + b'"sep=:"\n' + table(delimiter=":"),
    "joined.csv": table().replace(b"\n2,", b"\nid,text\n2,"),
    "clean.jsonl": CLEAN,
    "With Spaces [1].JSONL": CLEAN,
    "windows.jsonl": codecs.BOM_UTF8 + CLEAN.replace(b"\n", b"\r\n"),
    "blank.ndjson": b"\n" + CLEAN.replace(b"\n", b"\n\n  \n"),
    "unterminated.json": CLEAN[:-1],
    "metadata.jsonl": "\n".join(
        json.dumps({"meta": meta, "text": text})
        for meta, text in zip([{"a": 1}, float("nan"), 10**400, ["\ud800"]], TEXTS, strict=True)
    ),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "a.jsonl.GZ": gzip.compress(CLEAN),
    "a.jsonl.bz2": bz2.compress(CLEAN),
    "frames.jsonl.zst": zstd(CLEAN[:20]) + zstd(CLEAN[20:]),
    "a.csv": table(),
    "excel.CSV": codecs.BOM_UTF8 + table(("ID", "Text"), delimiter=";").replace(b"\n", b"\r\n") + b"\r\n;\r\n",
    "a.tsv.gz": gzip.compress(table(delimiter="\t")),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "a.parquet": arrow(pa.parquet.ParquetWriter),
    "pandas.parquet.gzip": arrow(pa.parquet.ParquetWriter),
}
BAD = {
    "RC_2020-01.zst": (zstd(jsonl(TEXTS, "body")), r"JSON records.* end in .jsonl.zst, and name one of body with"),
    "list.txt": ('[\n  {"body": "a"}\n]', "holds a JSON list"),
    "table.txt": ("id\ttext\n1\twords\n", "holds a table.* end in .tsv"),
    "crawl.wet.gz": (gzip.compress(b"WARC/1.0\r\nWARC-Type: warcinfo\r\n"), "is a web archive"),
    "pointer.txt": (LFS, "git lfs pull"),
    "pointer.parquet": (LFS, "git lfs pull"),
    "packed.jsonl": (gzip.compress(CLEAN), "is a gzip file; its name must end in .gz"),
    "books.zip": (archive("zip"), "is a zip archive"),
    "books.tar.gz": (archive("tar"), "unpacks to an archive; unpack it"),
    "stories.txt": ("a\n<|endoftext|>\n" + "b\n" * 3000, r"add --split-on '<\|endoftext\|>'"),
    "inline.txt": ("One.<|endoftext|>Two.<|endoftext|>Three.", r"add --split-on '<\|endoftext\|>'"),
    "literal.tsv": ('id\ttext\n1\tplain\n2\t"Stop\n3\tnow"\n', "line 3: it is unclear whether quotes"),
    "column.tsv": ('text\n"Stop\nnow"\n', "line 2: it is unclear whether quotes"),
    "whole.tsv": ('id\ttext\n1\t"Stop"\n2\tsay "no"\n', "line 3: it is unclear whether quotes"),
    "speech.tsv": ('id\ttext\n1\t"Stop," she said\n', "line 2: .* add --quoting none"),
    "cut.jsonl.xz": (lzma.compress(CLEAN)[:-4], "cannot read .*cut.jsonl.xz"),
    "second.jsonl.xz": (lzma.compress(CLEAN) + bytes(range(256)) * 99, "follows its first archive is damaged"),
    "records.jsonl.1": (b'{"text": "a"}\n{"text": "b"}\n', "rename it to end in .jsonl"),
    "unmarked.txt": ("plain words".encode("utf-16-le"), "starts with NUL bytes"),
    "broken.jsonl": (CLEAN + b'\n{"text": "cut', r"broken.jsonl, line 6: broken JSON"),
    "broken.jsonl.gz": (gzip.compress(CLEAN * 30 + b"{\n"), r"line 121: broken JSON"),
    "broken.json": (b'[\n{"text": "a"},\n{]', r"line 3: broken JSON"),
    "latin.jsonl": (CLEAN + '{"text": "é"}'.encode("latin-1"), r"latin.jsonl, line 5 is not UTF-8"),
    "latin.txt": (b"ok\r\n" * 100 + "é".encode("latin-1"), r"latin.txt, line 101 is not UTF-8"),
    "wide.csv": ("text\na".encode("utf-16"), r"wide.csv, line 1 is not UTF-8"),
    "other.jsonl": (CLEAN + b'{"id": 1, "body": "a"}', r"line 5 has no field 'text'; its fields are: id, body"),
    "other.csv": (b"id,body\n1,a", "its fields are: id, body"),
    "number.jsonl": (b'{"text": 5}', "line 1: the text field holds int"),
    "string.jsonl": (b'"text"', "line 1 is not a record"),
    "surrogate.jsonl": (b'{"text": "\\ud83d"}', "line 1: the text holds half a surrogate"),
    "surrogate.json": (b'[{"text": "\\ud83d"}]', "record 1: the text holds half a surrogate"),
    "commas.csv": (b"id,text\n1,a\n2,b, c", "line 3: the row has 3 fields"),
    "quote.csv": (b'id,text\n1,"a\n2,b', "check its quotes"),
    "cut.jsonl.gz": (gzip.compress(CLEAN)[:-4], "cannot read .*cut.jsonl.gz"),
    "cut.jsonl.zst": (zstd(CLEAN)[:-4], "cannot read .*cut.jsonl.zst"),
    "cut.parquet": (FILES["a.parquet"][:-4], "cannot read .*cut.parquet"),
    "cut.arrow": (FILES["stream.arrow"][:-40], "cannot read .*cut.arrow"),
    "long.jsonl": (CLEAN + jsonl(["a" * 3000]), "line 5: a document may have at most"),
    "long.txt": (b"a\n" * 3000, "--split-on"),
    "long.txt.gz": (gzip.compress(b"a\n" * 3000), "--split-on"),
    "long.csv": (b'text\n"' + b"a\n" * 3000 + b'"', "limit"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_a_file_gives_the_same_texts(tmp_path, name):
    assert read(write(tmp_path / name, FILES[name])) == read(tmp_path) == TEXTS


@pytest.mark.parametrize("name", BAD)
def test_bad_input_names_its_place_and_cause(tmp_path, monkeypatch, name):
    for module in (readers, csv_reader):
        monkeypatch.setattr(module, "MAX_DOCUMENT_BYTES", 2000)
    monkeypatch.setattr(readers, "BATCH_BYTES", 100)
    content, message = BAD[name]
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / name, content))


def test_a_missing_column_lists_the_others(tmp_path):
    with pytest.raises(UserError, match="its fields are: id, text"):
        read(write(tmp_path / "a.parquet", FILES["a.parquet"]), text_field="body")


def test_a_text_file_is_one_document_unless_it_is_split(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "BATCH_BYTES", 3)
    path = write(tmp_path / "a.txt", codecs.BOM_UTF8 + b"one\r\n two\r\n\r\n\r\n three<end>\r\nfour\r\n")
    assert read(path) == ["one\n two\n\n\n three<end>\nfour\n"]
    assert read(path, split_on="\\r\\n\\r\\n") == read(path, split_on="\\n\\n") == ["one\n two", " three<end>\nfour"]
    assert read(path, split_on="\\n") == ["one", " two", " three<end>", "four"]


@given(st.integers(1, 400))
def test_ranges_of_bytes_hold_each_line_once(tmp_path_factory, size):
    path = write(tmp_path_factory.getbasetemp() / "ranges.jsonl", jsonl(texts := documents(12, words=8)))
    assert list(read_texts(find_inputs([str(path)]).parts[0].cut(size))) == texts


def test_the_user_says_what_the_quotes_of_an_unclear_table_mean(tmp_path):
    path = write(tmp_path / "a.tsv", 'id\ttext\n1\t"Stop\n2\tnow"\n3\t"Go"\n4\ta 5" nail\n')
    assert read(path, quoting="none") == ['"Stop', 'now"', '"Go"', 'a 5" nail']
    assert read(path, quoting="csv") == ["Stop\n2\tnow", "Go", 'a 5" nail']


@pytest.mark.parametrize(
    "text",
    [
        'EOS = "<|endoftext|>"\nPAD = "<|endoftext|>"\n',
        "Documents end in `<|endoftext|>` here, and <|endoftext|> is one token.",
        '{"title": "Front matter"}\nThe story itself.',
        "Title, text, and more\nare fields, or columns, of it.",
        "<s>old</s>\n<s>older</s>\n",
        "def f():\n    >>> generate()\n    One, two.<|endoftext|>\n    >>> generate()\n    Three.<|endoftext|>\n",
    ],
)
def test_prose_and_code_that_resemble_another_format_are_read(tmp_path, text):
    assert read(write(tmp_path / "a.txt", text)) == [text]


def test_a_file_is_split_at_its_spelt_separators(tmp_path):
    path = write(tmp_path / "a.txt", "one\n<|endoftext|>\ntwo\n\nmore\n<|endoftext|>\n")
    assert read(path, split_on="<|endoftext|>") == ["one", "two\n\nmore"]
    with pytest.raises(UserError, match="add --split-on"):
        read(path, split_on="\\n\\n")


def test_documents_can_be_tokenized_as_a_stream(tmp_path):
    tokenizer, path = small_tokenizer(), write(tmp_path / "a.jsonl", jsonl([None, *TEXTS, ""], "body"))
    assert [tokenizer.spell(ids) for ids in tokenize_documents([path], tokenizer, "body")] == [
        f"{t}</s>" for t in TEXTS
    ]


@pytest.mark.parametrize("scan_bytes", [10**9, 200_000])
def test_the_tokenizers_sample_follows_the_shares_of_the_input(tmp_path, monkeypatch, scan_bytes):
    monkeypatch.setattr(tokenizer_training, "SCAN_BYTES", scan_bytes)
    for module in (tokenizer_training, readers):
        monkeypatch.setattr(module, "BATCH_BYTES", 1000)
    write(tmp_path / "0.jsonl", jsonl(["a" * 200] * 3000 + ["b" * 200] * 1000))
    for number in range(100):
        write(tmp_path / f"1-{number}.jsonl", jsonl(["c" * 200] * 10))
    sample = "".join(tokenizer_training.sample_texts(find_inputs([str(tmp_path)]).parts, 50_000))
    assert [sample.count(letter) / 50_000 for letter in "abc"] == pytest.approx([0.6, 0.2, 0.2], abs=0.03)
