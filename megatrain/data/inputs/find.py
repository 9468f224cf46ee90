"""Resolves what a user types (files, folders, globs and dataset names) to an ordered list of parts to read.

Each name is tried as a path, then as a glob, and then as a Hugging Face dataset. No document is read yet.
"""

import glob
import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megatrain.data.file_formats import KINDS, format_of, stamp
from megatrain.data.inputs.file_selection import (
    COPY,
    OUTPUT,
    TOKENS,
    FileSelection,
    LeftOut,
    describe_left_out,
    matching_paths,
)
from megatrain.data.inputs.hf_datasets import PinnedDataset, dataset_name, find_dataset
from megatrain.data.inputs.parts import InputPart, parts_key, place_of
from megatrain.data.inputs.split_names import find_held_out
from megatrain.data.shards.manifest import Manifest
from megatrain.errors import UserError, did_you_mean

# A dataset does not say how large its shards are, so each counts as this large.
DATASET_SHARD_BYTES = 256 << 20


@dataclass(frozen=True)
class Inputs:
    """The parts to read, in order, and each path that was found and is not read, with the reason."""

    parts: list[InputPart]
    left_out: LeftOut = field(default_factory=dict)

    @property
    def key(self) -> str:
        """A quick hash of the parts' paths, dates and options."""
        return parts_key(self.parts)

    @property
    def size(self) -> int:
        """The bytes of all parts."""
        return sum(part.size for part in self.parts)

    def notes(self, manifest: Manifest | None = None) -> list[str]:
        """Lines for the user on what was left out or had no effect.

        The manifest of the prepared inputs adds what only reading them could show, such as copies and empty texts.
        """
        notes = []
        if manifest:
            notes += manifest.notes()
            texts = sum(part.kind == "text" for part in self.parts) - len(manifest.copies)
            if (separator := self.parts[0].split_on) and manifest.documents <= texts:
                notes.append(f"the separator {separator!r} divides no text, so each file is one document")
        notes += describe_left_out(self.all_left_out(manifest))
        files = [Path(part.path) for part in self.parts if part.kind != "dataset"]
        if held_out := find_held_out(files, plain_text=True, doubtful=True):
            notes.append(f"{held_out[0]} is read with the rest, though its name is that of a test or validation split")
        revisions = {part.path: part.revision for part in self.parts if part.revision}
        return notes + [f"{name} is read at revision {revision}" for name, revision in revisions.items()]

    def as_conversations(self, encoder_key: str) -> "Inputs":
        """The same inputs, to be read as `prepare --chat` reads them."""
        if text := next((part for part in self.parts if part.kind == "text"), None):
            raise UserError(f"{text.path} is plain text by its name, and --chat reads records, as of a .jsonl file")
        return replace(self, parts=[replace(part, chat=encoder_key) for part in self.parts])

    def all_left_out(self, manifest: Manifest | None) -> LeftOut:
        """`left_out`, together with the copies that preparing found."""
        return self.left_out | dict.fromkeys(manifest.copies if manifest else (), COPY)


def check_quoting(quoting: str | None, parts: Iterable[InputPart], name: str) -> None:
    """Refuses a quoting option that no input would use. `name` is the option or key as the user typed it."""
    if quoting and not any(part.kind == "csv" for part in parts):
        raise UserError(f"{name} is about .csv and .tsv files, and no input is one; leave it out")


def check_split_on(split_on: str | None, parts: Iterable[InputPart], name: str) -> None:
    """Refuses a separator that no input would use. `name` is the option or key as the user typed it."""
    if split_on and not any(part.kind == "text" for part in parts):
        raise UserError(f"{name} cuts text files into documents, and no input is one; leave it out")


def _indented_reasons(left_out: LeftOut) -> str:
    return "".join(f"\n  {line}" for line in describe_left_out(left_out))


def _file_part(path: Path) -> InputPart:
    if not path.is_file():
        raise UserError(f"{path} is a pipe, a device or a broken link; give a regular file")
    kind, compression = format_of(path)
    # Parquet is compressed inside, even where it is named .parquet.gzip.
    return InputPart(
        str(path), kind or "text", path.stat().st_size, stamp(path), None if kind == "parquet" else compression
    )


def _inputs_of_name(
    text: str, look_up: Callable[[str, bool], PinnedDataset], earlier_rules: bool, with_held_out: bool
) -> Inputs:
    """The parts behind one path, glob or dataset name."""
    paths = matching_paths(text)
    if not paths and (name := dataset_name(text)):
        dataset = look_up(name, earlier_rules)
        version = dataset.addresses_stamp if earlier_rules else dataset.files_stamp
        part = InputPart(dataset.name, "dataset", DATASET_SHARD_BYTES, version, revision=dataset.revision)
        return Inputs([replace(part, start=shard) for shard in range(dataset.shards)])
    if not paths:
        near = did_you_mean(text, glob.glob(os.path.join(glob.escape(os.path.dirname(text)), "*"))[:1000])
        raise UserError(f"no file matches {text}. {near if near.startswith('Did') else ''}".strip())
    selection = FileSelection(text, paths, earlier_rules, with_held_out)
    files = selection.text_files()
    # The shell's `corpus/*` also names what an earlier `prepare` wrote there, which is no reason to stop.
    is_our_output = not {TOKENS, OUTPUT}.isdisjoint(selection.left_out.values())
    if not files and not is_our_output:
        lines = _indented_reasons(selection.left_out)
        raise UserError(
            f"{text} holds no {', '.join(KINDS)} file; name other text files by a glob: '{text}/**/*.py'{lines}"
        )
    try:
        return Inputs([_file_part(file) for file in files], selection.left_out)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None


def join_inputs(several: Sequence[Inputs]) -> Inputs:
    """Concatenates inputs. A file that is reached twice is read once."""
    parts: dict[object, InputPart] = {}
    left_out = {path: reason for inputs in several for path, reason in inputs.left_out.items()}
    for part in (part for inputs in several for part in inputs.parts):
        identity = part if part.earlier_rules else place_of(part)
        if parts.setdefault(identity, part) is not part:
            left_out[part.path] = COPY
    read = {os.path.abspath(part.path) for part in parts.values()}
    return Inputs(list(parts.values()), {p: reason for p, reason in left_out.items() if os.path.abspath(p) not in read})


def find_inputs(
    names: Sequence[str],
    text_field: str = "text",
    split_on: str | None = None,
    quoting: str | None = None,
    *,
    look_up: Callable[[str, bool], PinnedDataset] = find_dataset,
    earlier_rules: bool = False,
    with_held_out: bool = False,
) -> Inputs:
    """Finds the raw text behind the names, to be read with the given options of `megatrain prepare`.

    `look_up` resolves a dataset's name; a run passes one that remembers the revision. With `earlier_rules`, text is
    found and read as release 0.2 did. `with_held_out` keeps the test and validation splits, for text that is to be
    scored.
    """
    # A shell passes '\n' as two characters, and the readers turn every line end into a newline.
    split_on = re.sub(r"(\\r|\r)?(\\n|\n)", "\n", split_on) if split_on else None
    options: dict[str, Any] = {"field": text_field, "split_on": split_on, "quoting": quoting}
    found = [_inputs_of_name(str(name), look_up, earlier_rules, with_held_out) for name in names]
    if found and not any(inputs.parts for inputs in found):
        raise UserError(f"{names[0]} holds no text to tokenize{_indented_reasons(found[0].left_out)}")
    return join_inputs(
        [Inputs([replace(p, **options, earlier_rules=earlier_rules) for p in i.parts], i.left_out) for i in found]
    )


def embedded_inputs() -> Inputs:
    """The corpus of a run without `data.path`: the running Python's standard library, without tests and tables."""
    left_out = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "pydoc_data"}
    files: list[Path] = []
    for folder, children, names in os.walk(sysconfig.get_path("stdlib")):
        children[:] = set(children) - left_out
        files += [Path(folder, name) for name in names if name.endswith(".py") and not name.startswith("_sysconfig")]
    # Every release must make the same tokens of it, so no file is checked or left out as a copy.
    if not (parts := [replace(_file_part(file), earlier_rules=True) for file in sorted(files) if file.is_file()]):
        raise UserError("this Python has no source for its standard library, the embedded corpus; set data.path")
    return Inputs(parts)
