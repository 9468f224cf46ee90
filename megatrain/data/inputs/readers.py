"""Reads the documents of one `InputPart`, in any input format, in batches of about a megabyte.

`read_part` picks the reader for the part's kind. JSONL, the usual format of a large corpus, is only cut into blocks of
whole lines here; a block is parsed when its batch is loaded, which `prepare` does in a worker process. The other
formats are parsed here, and their batches hold finished strings. So do batches of conversations, each as JSON.

All text is decoded strictly as UTF-8, with or without a byte-order mark. An error names the file and the line or
record.
"""

import codecs
import io
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from megatrain.data.file_formats import open_unpacked
from megatrain.data.inputs.chat_records import conversation_of
from megatrain.data.inputs.csv_reader import refuse_missing_field, table_documents
from megatrain.data.inputs.format_checks import check_downloaded, check_plain_text, refuse_encoding
from megatrain.data.inputs.hf_datasets import dataset_records
from megatrain.data.inputs.parts import MAX_DOCUMENT_BYTES, InputPart
from megatrain.errors import UserError

BATCH_BYTES = 1 << 20
Texts = list[str | None]
Loader = Callable[[], Texts]


@dataclass(frozen=True)
class TextBatch:
    """Consecutive documents of one part, which may not be parsed yet."""

    load: Loader
    """Returns the texts, with None or "" for a record that has none. It can be pickled, to run in a worker."""
    position: int
    """How many bytes of the part have been read, up to the end of this batch."""
    places: Sequence[str] = ()
    """For conversations, the file and the line or record of each."""


def _refuse_too_large(where: str, advice: str = "cut it into smaller documents") -> NoReturn:
    raise UserError(f"{where}: a document may have at most {MAX_DOCUMENT_BYTES >> 20} MiB; {advice}")


def _checked_text(value: Any) -> str | None:
    """Returns a record's value if it is usable text or None. Otherwise raises ValueError; the caller adds the place."""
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
                _refuse_too_large(part.path)
            yield block
    except UnicodeDecodeError:
        refuse_encoding(part)
    finally:
        if not stream.closed:  # The wrapper would close the stream, which the caller still needs.
            text.detach()


def _trim_documents(texts: list[str]) -> list[str]:
    """Drops the blank lines on either side of a separator, and the documents that are blank throughout."""
    return [re.sub(r"\A\s*\n", "", text).rstrip("\n") for text in texts if text.strip()]


def _text_documents(stream: Any, part: InputPart) -> Iterator[str]:
    """A plain text file as one document, or cut at each `part.split_on`."""
    advice = "say what separates its documents, as in --split-on '\\n\\n' (data.split_on when training)"
    pending: list[str] = []
    size = 0
    for number, block in enumerate(_decoded(stream, part)):
        if not number:
            check_plain_text(block, part)
            if not (part.split_on or part.compression) and part.size > MAX_DOCUMENT_BYTES:
                _refuse_too_large(part.path, advice)
        pending.append(block)
        size += len(block.encode())
        # A separator may straddle two blocks.
        if part.split_on and part.split_on in "".join(pending[-2:]):
            *whole, rest = "".join(pending).split(part.split_on)
            yield from _trim_documents(whole)
            pending, size = [rest], len(rest.encode())
        if size > MAX_DOCUMENT_BYTES:
            _refuse_too_large(part.path, advice)
    yield from _trim_documents(["".join(pending)]) if part.split_on else ["".join(pending)]


def _arrow_documents(file: Any, part: InputPart) -> Iterator[Any]:
    """The text column of a Parquet file, or of an Arrow file in either its file or its stream format.

    Conversations come as whole records.
    """
    import pyarrow as pa
    import pyarrow.parquet

    try:
        if part.kind == "parquet":
            table = pa.parquet.ParquetFile(file, buffer_size=BATCH_BYTES, pre_buffer=False)
            columns = None if part.chat else [part.field]
            names, batches = table.schema_arrow.names, table.iter_batches(256, columns=columns, use_threads=False)
        elif file.peek(6).startswith(b"ARROW1"):
            table = pa.ipc.open_file(file)
            names, batches = table.schema.names, map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
            names = batches.schema.names
        if part.field not in names and not part.chat:
            refuse_missing_field(part.path, part.field, names)
        for batch in batches:
            for start in range(0, len(batch), 256):
                yield from (batch if part.chat else batch.column(part.field)).slice(start, 256).to_pylist()
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {part.path} as {part.kind}: {error}") from None


def _text_field(record: Any, part: InputPart, where: Callable[[], str]) -> Any:
    """The value of a record's text field, or a conversation's whole record. `where` names it in an error."""
    if part.chat:
        return record
    if not isinstance(record, dict):
        raise UserError(f'{where()} is not a record such as {{"{part.field}": "..."}}')
    if part.field not in record:
        refuse_missing_field(where(), part.field, record)
    return record[part.field]


def _dataset_documents(part: InputPart) -> Iterator[Any]:
    for record in dataset_records(part.path, part.revision, part.stamp, part.start):
        yield _text_field(record, part, lambda: part.path)


def _json_list_documents(stream: Any, part: InputPart) -> Iterator[Any]:
    """The texts of a JSON file that is one list of records."""
    content = stream.read(MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        _refuse_too_large(part.path, "so may a JSON list. Write one record a line, as with `jq -c '.[]'`")
    try:
        records = json.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        refuse_encoding(part)
    except json.JSONDecodeError as error:
        raise UserError(f"{part.path}, line {error.lineno}: broken JSON: {error.msg}") from None
    for number, record in enumerate(records, 1):
        yield _text_field(record, part, partial("{}, record {}".format, part.path, number))


def _describe_line(part: InputPart, offset: int, lines_after: int) -> str:
    """Names the line that comes `lines_after` lines after byte `offset`.

    A range of bytes does not know on which line it starts, so this reads the file from its start. Use it only for
    errors.
    """
    with open_unpacked(part.path, part.compression) as (_, stream):
        blocks = (stream.read(min(BATCH_BYTES, offset - done)) for done in range(0, offset, BATCH_BYTES))
        number = sum(block.count(b"\n") for block in blocks) + lines_after + 1
    return f"{part.path}, line {number}"


def _parse_jsonl(block: bytes, part: InputPart, offset: int) -> Texts:
    """The texts of a block of whole lines, which begins at byte `offset` of the unpacked file."""
    texts: Texts = []
    number = 0

    def where() -> str:
        return _describe_line(part, offset, number)

    try:
        for number, line in enumerate(block.splitlines()):  # noqa: B007
            # Any line may begin with a byte-order mark, where files were joined with `cat`.
            if record := line.decode("utf-8-sig").strip():
                texts.append(_checked_text(_text_field(json.loads(record), part, where)))
    except UserError:
        raise
    except UnicodeDecodeError:
        refuse_encoding(part)
    except (ValueError, RecursionError) as error:
        _refuse_record(where(), error)
    return texts


def _refuse_record(where: str, error: Exception) -> NoReturn:
    if isinstance(error, json.JSONDecodeError):
        raise UserError(f"{where}: broken JSON at column {error.colno}: {error.msg}. Write one record a line") from None
    raise UserError(f"{where}: {error}") from None


def _jsonl_loaders(stream: Any, part: InputPart) -> Iterator[Loader]:
    """Cuts JSONL into blocks of whole lines. A line belongs to the part in whose byte range it begins."""
    offset = part.start
    # The unpacked size of a compressed file is unknown, and such a file is never cut into ranges.
    stop = sys.maxsize if part.compression else part.start + part.size
    if offset:
        # Skip the rest of the line that began in the range before.
        stream.seek(offset - 1)
        offset += len(stream.readline(MAX_DOCUMENT_BYTES + 1)) - 1
    while offset < stop and (block := stream.read(min(BATCH_BYTES, stop - offset))):
        last_line_start = block.rfind(b"\n") + 1
        if last_line_start < len(block):
            block += stream.readline(MAX_DOCUMENT_BYTES + 1)
        if len(block) - last_line_start > MAX_DOCUMENT_BYTES:
            _refuse_too_large(_describe_line(part, offset + last_line_start, 0))
        yield partial(_parse_jsonl, block, part, offset)
        offset += len(block)


def _value_loaders(values: Iterable[Any], part: InputPart) -> Iterator[Loader]:
    """Checks values that are parsed already, and groups them into batches."""
    texts: Texts = []
    size = 0
    for number, value in enumerate(values, 1):
        try:
            texts.append(_checked_text(value))
        except ValueError as error:
            raise UserError(f"{part.path}, record {number}: {error}") from None
        size += len(value or "") + 1
        if size >= BATCH_BYTES:
            yield partial(list, texts)
            texts, size = [], 0
    if texts:
        yield partial(list, texts)


def _is_json_list(stream: Any) -> bool:
    """Datasets use the name .json both for one list of records and for a record on each line."""
    return stream.peek(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def placed_records(stream: Any, part: InputPart) -> Iterator[tuple[str, Any]]:
    """Yields the place and the content of each whole record, in any format. `part.chat` must be set."""
    if part.kind == "json" and not _is_json_list(stream):
        for number, line in enumerate(_decoded(stream, part, by_line=True), 1):
            if record := line.removeprefix("\ufeff").strip():
                try:
                    yield f"{part.path}, line {number}", json.loads(record)
                except (ValueError, RecursionError) as error:
                    _refuse_record(f"{part.path}, line {number}", error)
        return
    if part.kind == "dataset":
        records = _dataset_documents(part)
    elif part.kind == "csv":  # its header is known by one column
        field = "prompt" if part.field == "text" else part.field
        records = table_documents(_decoded(stream, part, by_line=True), replace(part, field=field))
    else:
        records = _json_list_documents(stream, part) if part.kind == "json" else _arrow_documents(stream, part)
    name = f"{part.path}, shard {part.start}" if part.kind == "dataset" else part.path
    yield from ((f"{name}, record {number}", record) for number, record in enumerate(records, 1))


def _chat_batches(stream: Any, part: InputPart, position: Callable[[], int]) -> Iterator[TextBatch]:
    texts: Texts = []
    places: list[str] = []
    size = 0
    for place, record in placed_records(stream, part):
        try:
            conversation = conversation_of(record, None if part.field == "text" else part.field)
            texts.append(_checked_text(text := json.dumps(conversation, ensure_ascii=False, default=str)))
        except (ValueError, RecursionError) as error:
            _refuse_record(place, error)
        places.append(place.encode(errors="backslashreplace").decode())  # a file's name need not be UTF-8
        size += len(text)
        if size >= BATCH_BYTES:
            yield TextBatch(partial(list, texts), position(), places)
            texts, places, size = [], [], 0
    if texts:
        yield TextBatch(partial(list, texts), position(), places)


def _file_loaders(stream: Any, part: InputPart) -> Iterator[Loader]:
    """Chooses the reader for a file's format. `stream` has the file's unpacked bytes."""
    if part.kind == "text":
        return _value_loaders(_text_documents(stream, part), part)
    if part.kind == "csv":
        return _value_loaders(table_documents(_decoded(stream, part, by_line=True), part), part)
    if part.kind != "json":
        return _value_loaders(_arrow_documents(stream, part), part)
    if not _is_json_list(stream):
        return _jsonl_loaders(stream, part)
    # A list cannot be read by ranges, so the file's first range reads all of it.
    return _value_loaders(() if part.start else _json_list_documents(stream, part), part)


def read_part(part: InputPart) -> Iterator[TextBatch]:
    """The part's documents in batches. The same bytes always give the same batches, so a reader can resume by count."""
    if part.kind == "dataset" and part.chat:
        yield from _chat_batches(None, part, lambda: 0)
        return
    if part.kind == "dataset":
        yield from (TextBatch(load, 0) for load in _value_loaders(_dataset_documents(part), part))
        return
    check_downloaded(part)
    with open_unpacked(part.path, part.compression) as (file, stream):

        def position() -> int:
            return min(max(file.tell() - part.start, 0), part.size)

        if part.chat:
            yield from _chat_batches(stream, part, position)
        else:
            yield from (TextBatch(load, position()) for load in _file_loaders(stream, part))


def read_texts(parts: Sequence[InputPart]) -> Iterator[str]:
    """Every document of the parts that is not empty, in order, read in this process."""
    return (text for part in parts for batch in read_part(part) for text in batch.load() if text)
