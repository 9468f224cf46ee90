"""From what a user types (files, folders, globs, dataset names) to an ordered list of parts to read."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatrain.errors import UserError, did_you_mean
from megatrain.files import digest

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".parquet": "parquet",
}
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
# What lies beside the records in a dataset's folder.
CARDS = re.compile(
    r"(readme|license)\.(md|txt)|(dataset_infos?|dataset_dict|state|manifest|tokenizer(_config)?)\.json", re.IGNORECASE
)
# What marks a folder as our output.
MARKER, UNFINISHED = ".megatrain", "unfinished"
# A dataset does not say how large its shards are.
DATASET_SHARD_BYTES = 256 << 20


@dataclass(frozen=True)
class Part:
    """A file, the lines of a JSONL file that begin in a range of bytes, or shard `start` of a dataset."""

    path: str
    kind: str
    size: int
    stamp: str
    """Changes when the content may have."""
    compression: str | None = None
    start: int = 0
    field: str = "text"
    split_on: str | None = None

    def cut(self, size: int) -> list["Part"]:
        """Ranges of at most this size, where the format lets a reader start anywhere."""
        if self.kind != "json" or self.compression or self.size <= size:
            return [self]
        return [replace(self, start=start, size=min(size, self.size - start)) for start in range(0, self.size, size)]


@dataclass(frozen=True)
class Inputs:
    parts: list[Part]
    skipped: list[str]
    """Files in the given folders that are not of a known kind."""

    @property
    def key(self) -> str:
        return parts_key(self.parts)

    def notes(self, documents: int, empty: int) -> list[str]:
        """Says what was left out, or had no effect."""
        notes = [f"left out {empty:,} empty or null texts"] if empty else []
        if (separator := self.parts[0].split_on) and documents <= sum(part.kind == "text" for part in self.parts):
            notes.append(f"the separator {separator!r} divides no text, so each file is one document")
        if self.skipped:
            notes.append(f"left out {len(self.skipped):,} files of other kinds, such as {self.skipped[0]}")
        return notes


def check_split_on(split_on: str | None, parts: Iterable[Part], name: str) -> None:
    if split_on and not any(part.kind == "text" for part in parts):
        raise UserError(f"{name} cuts text files into documents, and no input is one; leave it out")


def parts_key(parts: Sequence[Part]) -> str:
    return digest([(os.path.abspath(p.path), p.stamp, p.start, p.size, p.field, p.split_on) for p in parts])


def stamp(path: str | Path) -> str:
    # The change time shows an edit even where a copy has put the old size and date back.
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _format(path: Path) -> tuple[str | None, str | None]:
    compression = COMPRESSIONS.get(path.suffix.lower())
    return KINDS.get(Path(path.stem if compression else path.name).suffix.lower()), compression


def _part(path: Path) -> Part:
    if not path.is_file():
        raise UserError(f"{path} is a pipe, a device or a broken link; give a regular file")
    kind, compression = _format(path)
    # Parquet is compressed inside, even where it is named .parquet.gzip.
    return Part(str(path), kind or "text", path.stat().st_size, stamp(path), None if kind == "parquet" else compression)


def _is_output(names: Sequence[str]) -> bool:
    """Prepared data, or a run."""
    return MARKER in names or ("config.yaml" in names and bool({"metrics.jsonl", "tokenizer_config.json"} & set(names)))


def _walk(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every visible file, by name, without looping through links or reading our own output."""
    names = sorted(os.listdir(folder))
    if folder.resolve() in parents or (parents and _is_output(names)):
        return
    for path in (folder / name for name in names if not name.startswith(".") and name != "__MACOSX"):
        yield from _walk(path, (*parents, folder.resolve())) if path.is_dir() else [path]


def matches(pattern: str) -> list[Path]:
    """A path that exists is never read as a glob."""
    pattern = os.path.expanduser(pattern)
    return [Path(p) for p in ([pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern, recursive=True)))]


def dataset_stream(name: str) -> tuple[Any, str]:
    """`NAME[:CONFIG[:SPLIT]]` as a stream, and a stamp of its files, whose hub addresses hold the revision."""
    path, config, split = [*name.split(":", 2), "", ""][:3]
    try:
        import datasets

        builder = datasets.load_dataset_builder(path, config or None)
        files = (builder.config.data_files or {}).get(split or "train", [])
        stream = builder.as_streaming_dataset(split or "train")
        return stream, digest([stamp(file) if os.path.exists(file) else file for file in files])
    except Exception as error:  # its errors share no base class
        raise UserError(f"{path} is not a file, and `datasets` cannot load it: {error}") from None


def _dataset_name(text: str) -> str | None:
    name = Path(text.partition(":")[0])
    if text.startswith("hf:"):
        return re.sub("^hf:(//datasets/)?", "", text)
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[^:]*){0,2}", text) and _format(name) == (None, None)
    return text if is_name and not name.parent.exists() else None


def _expand(text: str, skipped: list[str]) -> list[Part]:
    paths = matches(text)
    if not paths and (name := _dataset_name(text)):
        stream, version = dataset_stream(name)
        return [Part(name, "dataset", DATASET_SHARD_BYTES, version, start=i) for i in range(stream.n_shards)]
    if not paths:
        near = did_you_mean(text, [str(path) for path in Path(text).parent.glob("*")][:1000])
        raise UserError(f"no file matches {text}. {near if near.startswith('Did') else ''}".strip())
    parts = []
    for path in paths:
        for file in _walk(path) if path.is_dir() else [path]:
            if file == path or (_format(file)[0] and not CARDS.fullmatch(file.name)):
                parts.append(_part(file))
            else:
                skipped.append(str(file))
    if not parts:
        raise UserError(f"{text} holds no {', '.join(KINDS)} file; name other text files by a glob: '{text}/**/*.py'")
    return parts


def find_inputs(names: Sequence[str], text_field: str = "text", split_on: str | None = None) -> Inputs:
    """A file that is named twice is read once."""
    skipped: list[str] = []
    parts: dict[tuple[str, int], Part] = {}
    split_on = re.sub(r"(\\r|\r)?(\\n|\n)", "\n", split_on) if split_on else None
    try:
        for part in (part for name in names for part in _expand(str(name), skipped)):
            place = os.path.abspath(part.path), part.start
            parts.setdefault(place, replace(part, field=text_field, split_on=split_on))
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    return Inputs(list(parts.values()), [path for path in skipped if (os.path.abspath(path), 0) not in parts])


def embedded_inputs() -> Inputs:
    """The running Python's standard library, without tests and generated tables."""
    left_out = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "pydoc_data"}
    files: list[Path] = []
    for folder, children, names in os.walk(sysconfig.get_path("stdlib")):
        children[:] = set(children) - left_out
        files += [Path(folder, name) for name in names if name.endswith(".py") and not name.startswith("_sysconfig")]
    if not (parts := [_part(file) for file in sorted(files) if file.is_file()]):
        raise UserError("this Python has no source for its standard library, the embedded corpus; set data.path")
    return Inputs(parts, [])
