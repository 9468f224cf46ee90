"""Decides which of the files behind a path or a glob are read. Every other file is left out with a reason.

`FileSelection` walks the folders, gives each file a role by its name and its neighbours, and then chooses either the
raw text or the tokens among them. A file that is named exactly is treated more leniently than one that is merely found
in a folder, so a user can read almost anything by naming it.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from megatrain.data.file_formats import format_of
from megatrain.data.inputs.split_names import find_held_out
from megatrain.data.shards.manifest import MANIFEST, MARKER, OUTPUT_FILE, UNFINISHED, is_prepared
from megatrain.data.shards.megatron import is_megatron_index
from megatrain.errors import UserError
from megatrain.files import read_json
from megatrain.removal import WORK_MARKER, is_work_folder

FLAT_SUFFIXES = (".bin", ".npy", ".ds")
# What lies beside the records in a dataset's folder.
METADATA_NAMES = re.compile(
    r"(readme|license)\.(md|txt)|(dataset_infos?|dataset_dict|state|manifest|tokenizer(_config)?)\.json", re.IGNORECASE
)
ARROW_CACHE = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
NAMES_IN_A_NOTE = 8

# The reasons for leaving a file out. Each completes "left out as ...".
HIDDEN = "hidden"
OUTPUT = "a run or unfinished data"
LOOP = "a link back to a folder above it"
METADATA = "a dataset's card or metadata"
UNKNOWN = "of no known format (a glob reads such files as text)"
CACHE = "a cache that `datasets` made of the files beside it"
HELD_OUT = "a test or validation split (give it by name to read it)"
COPY = "a copy of another input"
TOKENS = "tokens already (give them to data.path by name)"
BESIDE_TOKENS = "not part of the tokens beside it (list it in data.path to read it)"

LeftOut = dict[str, str]
"""Each path that is not read, and why."""


def describe_left_out(left_out: Mapping[str, str]) -> list[str]:
    """Lines for the user: one for each reason, with the first few paths that it applies to."""
    by_reason = defaultdict(list)
    for path, reason in left_out.items():
        by_reason[reason].append(path)
    lines = []
    for reason, paths in by_reason.items():
        more = f" and {len(paths) - NAMES_IN_A_NOTE:,} more" if len(paths) > NAMES_IN_A_NOTE else ""
        # A file's name need not be UTF-8, and the log is.
        names = ", ".join(paths[:NAMES_IN_A_NOTE]).encode(errors="backslashreplace").decode()
        lines.append(f"left out as {reason}: {names}{more}")
    return lines


def matching_paths(pattern: str) -> list[Path]:
    """The path itself if it exists, and otherwise what it matches as a glob, in name order."""
    pattern = os.path.expanduser(pattern)
    return [Path(p) for p in ([pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern, recursive=True)))]


def is_arrow_cache(path: Path, saved_files: Callable[[Path], set[str] | None]) -> bool:
    """Whether the file is one that `Dataset.map` wrote beside a dataset, and not a part of the dataset.

    `saved_files` is `saved_dataset_files`, usually cached. Where it knows the folder's real files, it decides;
    otherwise the file's name does.
    """
    if path.suffix != ".arrow":
        return False
    listed = saved_files(path.parent)
    return bool(ARROW_CACHE.fullmatch(path.name)) if listed is None else path.name not in listed


def saved_dataset_files(folder: Path) -> set[str] | None:
    """The names of the files of a folder that `save_to_disk` wrote, or None for any other folder."""
    state = folder / "state.json"
    if not state.is_file() or not (files := read_json(state).get("_data_files")):
        return None
    names = {file["filename"] for file in files}
    if missing := sorted(name for name in names if not (folder / name).exists()):
        raise UserError(f"{folder / missing[0]} is missing, though {state} lists it; copy the dataset again")
    return names


@dataclass(frozen=True)
class _FoundFile:
    path: Path
    depth: int
    """0 for what the name or glob matched itself, 1 for what lies directly in a matched folder, and so on."""
    role: str
    """Tokens are `prepared` (a folder), `indexed` (a Megatron shard) or `flat`. Other files are `text` (of a known
    format), `card` (a dataset's card or metadata) or `unknown`."""


class FileSelection:
    """The files behind one name. Call either `text_files` or `token_files`, and then read `left_out`.

    `paths` are what the name matches. With `earlier_rules`, files are chosen as release 0.2 chose them, for the runs
    that it began. With `with_held_out`, test and validation splits are chosen too.
    """

    def __init__(self, name: str, paths: Sequence[Path], earlier_rules: bool, with_held_out: bool) -> None:
        self.left_out: LeftOut = {}
        self.is_exact = len(paths) == 1 and paths[0] == Path(os.path.expanduser(name)) and not paths[0].is_dir()
        self._earlier_rules = earlier_rules
        self._with_held_out = with_held_out or earlier_rules
        self._prepared_below: set[Path] = set()
        try:
            files = [found for path in paths for found in self._walk(path, ())]
        except OSError as error:
            raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
        self._found = self._classify(files)

    def _walk(self, path: Path, parents: tuple[Path, ...]) -> Iterator[tuple[Path, int]]:
        """Yields every visible file and every prepared folder, in name order, with its depth.

        `parents` are the real paths of the folders that the walk has come through.
        """
        if not parents and UNFINISHED in path.parts and any(map(is_work_folder, (path, *path.parents))):
            self.left_out[str(path)] = OUTPUT
            return
        if not path.is_dir():
            yield path, len(parents)
            return
        names, real = sorted(os.listdir(path)), path.resolve()
        if real in parents:
            self.left_out[str(path)] = LOOP
            return
        if prepared := MANIFEST in names and is_prepared(path):
            yield path, len(parents)
        is_run = "config.yaml" in names and bool({"metrics.jsonl", "tokenizer_config.json"} & set(names))
        # megatrain's own output is not searched for text, unless the user named that very folder.
        if parents and (MARKER in names or WORK_MARKER in names or is_run):
            if not prepared:
                self.left_out[str(path)] = OUTPUT
            if not prepared or is_run or self._earlier_rules:
                return
            self._prepared_below.add(path)
        for name in names:
            if name.startswith(MARKER) or (prepared and OUTPUT_FILE.fullmatch(name)):
                continue
            if name.startswith(".") or name == "__MACOSX":
                self.left_out[str(path / name)] = HIDDEN
            else:
                yield from self._walk(path / name, (*parents, real))

    def _classify(self, files: Sequence[tuple[Path, int]]) -> list[_FoundFile]:
        """Gives each file its role. A manifest stands for its folder, and a Megatron index for its .bin file."""
        # OLMo lists the documents of x.npy in x.csv.gz.
        olmo_lists = {path.with_suffix(".csv.gz") for path, _ in files if path.suffix == ".npy"}
        indexes = {path for path, _ in files if path.suffix == ".idx" and is_megatron_index(path)}
        folders_of_indexes = {path.parent for path in indexes}
        found: dict[Path, _FoundFile] = {}
        for path, depth in files:
            kind, compression = format_of(path)
            if path.name == MANIFEST and is_prepared(path.parent):
                path, role = path.parent, "prepared"
            elif not kind and path.is_dir():
                role = "prepared"
            elif path in indexes:
                path, role = path.with_suffix(".bin"), "indexed"
            elif path.suffix == ".bin" and (path.parent in folders_of_indexes or path.with_suffix(".idx").exists()):
                role = "indexed"
            elif path.suffix in FLAT_SUFFIXES:
                role = "flat"
            elif METADATA_NAMES.fullmatch(path.name) or path in olmo_lists:
                role = "card"
            else:
                role = "text" if kind and not (self._earlier_rules and compression == "xz") else "unknown"
            if path not in found or depth < found[path].depth:
                found[path] = _FoundFile(path, depth, role)
        return list(found.values())

    def text_files(self) -> list[Path]:
        """The files of raw text to tokenize, in order."""
        has_records = any(found.role == "text" and format_of(found.path)[0] != "text" for found in self._found)
        by_name = self.is_exact or self._earlier_rules
        saved_files = cache(saved_dataset_files)
        chosen = []
        for found in self._found:
            # A glob over documents means its READMEs too, but one over a dataset's records does not.
            is_document = by_name or (not has_records and found.path.suffix != ".json")
            is_ours = OUTPUT_FILE.fullmatch(found.path.name) and is_prepared(found.path.parent)
            if is_ours or found.role in ("prepared", "indexed", "flat"):
                self.left_out[str(found.path)] = TOKENS
            elif found.role == "card" and (found.depth or not is_document):
                self.left_out[str(found.path)] = METADATA
            elif found.role == "unknown" and found.depth:
                self.left_out[str(found.path)] = UNKNOWN
            elif not by_name and is_arrow_cache(found.path, saved_files):
                self.left_out[str(found.path)] = CACHE
            else:
                chosen.append(found.path)
        return self._without_held_out(chosen, plain_text=True)

    def _choose_tokens(self) -> list[_FoundFile]:
        """The tokens that the name stands for, or none if it stands for text.

        Text is often the source of the tokens beside it, so one name never stands for both. Indexed tokens that lie
        directly in what is named come first, then text, and then any other tokens.
        """
        # What was left in a prepared folder, such as its inputs or a note, does not turn the folder above into text.
        below = self._prepared_below
        outside = [f for f in self._found if not (below and f.depth) or below.isdisjoint(f.path.parents)]
        indexed = [found for found in outside if found.role in ("prepared", "indexed")]
        # Named directly are a prepared folder that was matched itself, and shards in a matched folder too.
        direct_depth = {"prepared": 0, "indexed": 1}
        chosen = [found for found in indexed if found.depth <= direct_depth[found.role]]
        if not chosen and not any(found.role == "text" for found in outside):
            chosen = indexed or [found for found in outside if found.role == "flat"]
            # A glob's own matches are text whatever their names, unless it matches tokens as well.
            if all(found.depth for found in chosen) and any(f.role == "unknown" and not f.depth for f in self._found):
                chosen = []
        return chosen

    def token_files(self) -> list[Path]:
        """The prepared folders and files of tokens to read in place. It is empty if the name is one of text."""
        if not (chosen := self._choose_tokens()):
            return []
        # Of a prepared folder, only what its manifest lists is read.
        folders = {found.path for found in chosen if found.role == "prepared"}
        paths = dict.fromkeys(
            found.path for found in chosen if found.role == "prepared" or found.path.parent not in folders
        )
        for found in self._found:
            is_own = found.path.parent in folders and OUTPUT_FILE.fullmatch(found.path.name)
            if found.path not in paths and not is_own:
                is_metadata = found.role == "card" or found.path.name.endswith((".ds.index", ".ds.metadata"))
                self.left_out[str(found.path)] = METADATA if is_metadata else BESIDE_TOKENS
        return self._without_held_out(list(paths), plain_text=False)

    def _without_held_out(self, paths: list[Path], plain_text: bool) -> list[Path]:
        held_out = dict.fromkeys([] if self._with_held_out else find_held_out(paths, plain_text))
        self.left_out |= {str(path): HELD_OUT for path in held_out}
        return [path for path in paths if path not in held_out]
