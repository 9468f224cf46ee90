"""Documents out of each input format. A batch is cut cheaply here, and decoded by whoever loads it."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import orjson

from megatrain.data.file_formats import open_unpacked
from megatrain.data.inputs.csv_reader import refuse_missing_field, table_documents
from megatrain.data.inputs.format_checks import check_downloaded, check_plain_text, refuse_encoding
from megatrain.data.inputs.hf_datasets import dataset_records
from megatrain.data.inputs.parts import MAX_DOCUMENT_BYTES, InputPart
from megatrain.errors import UserError

BATCH_BYTES = 1 << 20
Texts = list[str | None]


@dataclass(frozen=True)
class TextBatch:
    load: Callable[[], Texts]
    """Picklable. Gives None or "" for a record without text."""
    position: int
    """Bytes of the part read so far."""


def _too_large(where: str, advice: str = "cut it into smaller documents") -> NoReturn:
    raise UserError(f"{where}: a document may have at most {MAX_DOCUMENT_BYTES >> 20} MiB; {advice}")


def _text(value: Any) -> str | None:
    """Raises ValueError with a reason, to which the caller adds the place."""
    if value is not None and not isinstance(value, str):
        raise ValueError(f"the text field holds {type(value).__name__} {str(value)[:40]}, not text")
    try:
        size = len(value.encode()) if value else 0
    except UnicodeEncodeError:
        raise ValueError("the text holds half a surrogate pair, which is no character") from None
    if size > MAX_DOCUMENT_BYTES:
        raise ValueError(f"a document may have at most {MAX_DOCUMENT_BYTES >> 20} MiB")
    return value


def _decoded(stream: Any, part: InputPart, by_line: bool = False) -> Iterator[str]:
    """The text in blocks or lines, with every kind of line end read as a newline."""
    text = io.TextIOWrapper(stream, "utf-8-sig")
    try:
        while block := text.readline(MAX_DOCUMENT_BYTES + 1) if by_line else text.read(BATCH_BYTES):
            if len(block) > MAX_DOCUMENT_BYTES:
                _too_large(part.path)
            yield block
    except UnicodeDecodeError:
        refuse_encoding(part)
    finally:
        if not stream.closed:
            text.detach()


def _paragraphs(texts: list[str]) -> list[str]:
    """Blank lines around a separator belong to no document."""
    return [re.sub(r"\A\s*\n", "", text).rstrip("\n") for text in texts if text.strip()]


def _text_documents(stream: Any, part: InputPart) -> Iterator[str]:
    advice = "say what separates its documents, as in --split-on '\\n\\n' (data.split_on when training)"
    pending: list[str] = []
    size = 0
    for number, block in enumerate(_decoded(stream, part)):
        if not number:
            check_plain_text(block, part)
            if not (part.split_on or part.compression) and part.size > MAX_DOCUMENT_BYTES:
                _too_large(part.path, advice)
        pending.append(block)
        size += len(block.encode())
        if part.split_on and part.split_on in "".join(pending[-2:]):
            *whole, rest = "".join(pending).split(part.split_on)
            yield from _paragraphs(whole)
            pending, size = [rest], len(rest.encode())
        if size > MAX_DOCUMENT_BYTES:
            _too_large(part.path, advice)
    yield from _paragraphs(["".join(pending)]) if part.split_on else ["".join(pending)]


def _csv_documents(stream: Any, part: InputPart) -> Iterator[str]:
    return table_documents(_decoded(stream, part, by_line=True), part)


def _column_documents(file: Any, part: InputPart) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet

    try:
        if part.kind == "parquet":
            table = pa.parquet.ParquetFile(file, buffer_size=BATCH_BYTES, pre_buffer=False)
            names, batches = table.schema_arrow.names, table.iter_batches(256, columns=[part.field], use_threads=False)
        elif file.peek(6).startswith(b"ARROW1"):
            table = pa.ipc.open_file(file)
            names, batches = table.schema.names, map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
            names = batches.schema.names
        if part.field not in names:
            refuse_missing_field(part.path, part.field, names)
        for batch in batches:
            for start in range(0, len(batch), 256):
                yield from batch.column(part.field).slice(start, 256).to_pylist()
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {part.path} as {part.kind}: {error}") from None


def _field(record: Any, part: InputPart, where: Callable[[], str]) -> Any:
    if not isinstance(record, dict):
        raise UserError(f'{where()} is not a record such as {{"{part.field}": "..."}}')
    if part.field not in record:
        refuse_missing_field(where(), part.field, record)
    return record[part.field]


def _dataset_documents(part: InputPart) -> Iterator[Any]:
    for record in dataset_records(part.path, part.revision, part.stamp, part.start):
        yield _field(record, part, lambda: part.path)


def _array_documents(stream: Any, part: InputPart) -> Iterator[Any]:
    """A JSON file that is one list of records."""
    try:
        if len(content := stream.read(MAX_DOCUMENT_BYTES + 1)) > MAX_DOCUMENT_BYTES:
            _too_large(part.path, "so may a JSON list. Write one record a line, as with `jq -c '.[]'`")
        records = json.loads("".join(_decoded(io.BytesIO(content), part)))
    except json.JSONDecodeError as error:
        raise UserError(f"{part.path}, line {error.lineno}: broken JSON: {error.msg}") from None
    for number, record in enumerate(records, 1):
        yield _field(record, part, partial("{}, record {}".format, part.path, number))


def _line_at(part: InputPart, offset: int, lines_after: int) -> str:
    """Counted only for an error, since a range of bytes does not know on which line it starts."""
    with open_unpacked(part.path, part.compression) as (_, stream):
        blocks = (stream.read(min(BATCH_BYTES, offset - done)) for done in range(0, offset, BATCH_BYTES))
        number = sum(block.count(b"\n") for block in blocks) + lines_after + 1
    return f"{part.path}, line {number}"


def _parse_lines(block: bytes, part: InputPart, offset: int) -> Texts:
    texts: Texts = []
    lines, number = block.splitlines(), 0

    def where() -> str:
        return _line_at(part, offset, number)

    try:
        for number, line in enumerate(lines):  # noqa: B007
            try:
                texts.append(_text(_field(orjson.loads(line), part, where)))
            except orjson.JSONDecodeError:
                # Python writes NaN and huge integers, which orjson refuses, into many a corpus's metadata.
                if line_text := line.decode("utf-8-sig").strip():
                    texts.append(_text(_field(json.loads(line_text), part, where)))
    except UserError:
        raise
    except UnicodeDecodeError:
        refuse_encoding(part)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{where()}: broken JSON at column {error.colno}: {error.msg}. Write one record a line"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where()}: {error}") from None
    return texts


def _line_loaders(stream: Any, part: InputPart) -> Iterator[Callable[[], Texts]]:
    offset, stop = part.start, 1 << 62 if part.compression else part.start + part.size
    if offset:
        stream.seek(offset - 1)
        offset += len(stream.readline(MAX_DOCUMENT_BYTES + 1)) - 1
    while offset < stop and (block := stream.read(min(BATCH_BYTES, stop - offset))):
        last = block.rfind(b"\n") + 1
        if last < len(block):
            block += stream.readline(MAX_DOCUMENT_BYTES + 1)
        if len(block) - last > MAX_DOCUMENT_BYTES:
            _too_large(_line_at(part, offset + last, 0))
        yield partial(_parse_lines, block, part, offset)
        offset += len(block)


def _loaders(values: Iterable[Any], part: InputPart) -> Iterator[Callable[[], Texts]]:
    texts: Texts = []
    size = 0
    for number, value in enumerate(values, 1):
        try:
            texts.append(_text(value))
        except ValueError as error:
            raise UserError(f"{part.path}, record {number}: {error}") from None
        if (size := size + len(value or "") + 1) >= BATCH_BYTES:
            yield partial(list, texts)
            texts, size = [], 0
    if texts:
        yield partial(list, texts)


def read_part(part: InputPart) -> Iterator[TextBatch]:
    if part.kind == "dataset":
        yield from (TextBatch(load, 0) for load in _loaders(_dataset_documents(part), part))
        return
    check_downloaded(part)
    with open_unpacked(part.path, part.compression) as (file, stream):
        if part.kind != "json":
            read = {"text": _text_documents, "csv": _csv_documents}.get(part.kind, _column_documents)
            loaders = _loaders(read(stream, part), part)
        elif stream.peek(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            loaders = _loaders(() if part.start else _array_documents(stream, part), part)
        else:
            loaders = _line_loaders(stream, part)
        for load in loaders:
            yield TextBatch(load, min(max(file.tell() - part.start, 0), part.size))


def read_texts(parts: Sequence[InputPart]) -> Iterator[str]:
    return (text for part in parts for batch in read_part(part) for text in batch.load() if text)
