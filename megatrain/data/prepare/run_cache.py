"""Manages the `data` folder of a run, which holds what one rank has prepared or fetched for all ranks and resumes.

Every rank calls the same methods. Whichever first finds an entry missing takes the folder's lock and makes it, while
the others wait. This needs only a shared file system, and no process group.

| Entry | Holds |
|---|---|
| `KEY/` | A prepared folder. KEY hashes the inputs' paths and dates, and the tokenizer |
| `inputs-KEY.json` | Which prepared folder those inputs have. Inputs that were only touched or moved share one |
| `hub-*.json` | The revision at which a dataset on the hub is read |
| `tokenizer-*/` | A tokenizer that was trained or downloaded |
| `preparing/` | Work in progress |
| `last-failure.json` | Why the last attempt failed, for the ranks that waited for it |
"""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megatrain.data.inputs.duplicates import find_copies, without
from megatrain.data.inputs.find import Inputs
from megatrain.data.inputs.hf_datasets import PinnedDataset, find_dataset, is_on_hub
from megatrain.data.inputs.parts import InputPart, parts_key
from megatrain.data.prepare.folder import folder_lock, hash_contents, prepare, writing_to
from megatrain.data.prepare.progress import ProgressCallback, show_progress
from megatrain.data.prepare.tokenizer_training import train_tokenizer
from megatrain.data.shards.manifest import MANIFEST, Manifest, read_manifest
from megatrain.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_file
from megatrain.errors import TemporaryError, UserError
from megatrain.files import digest, read_json, write_json
from megatrain.hub import hub_name
from megatrain.removal import WORK_MARKER, make_work_folder, remove_work

FAILURE, PREPARING = "last-failure.json", "preparing"


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without links
        shutil.copy2(source, target)


class RunCache:
    """The cached datasets, tokenizers and prepared folders of the run in `run_dir`.

    `source_run` is the run that this one branches from. Its entries are linked or copied when they are needed, and left
    as they are.
    """

    def __init__(self, run_dir: Path, source_run: Path | None = None) -> None:
        self.folder = run_dir / "data"
        self._folders = [self.folder, *([source_run / "data"] if source_run else [])]
        self._failure_before = self._last_failure()

    def _last_failure(self) -> dict[str, Any] | None:
        with suppress(UserError):
            return read_json(self.folder / FAILURE)
        return None

    @contextmanager
    def _making(self, entry: str) -> Iterator[None]:
        """Lets one rank at a time make an entry. If one fails, those that waited fail alike and do not try again."""
        with writing_to(self.folder), folder_lock(self.folder):
            # A failure from before this process started is tried again.
            if (failure := self._last_failure()) and failure != self._failure_before and failure["entry"] == entry:
                raise (TemporaryError if failure["temporary"] else UserError)(failure["message"])
            try:
                yield
            except (UserError, TemporaryError) as error:
                failure = {"entry": entry, "message": str(error), "temporary": isinstance(error, TemporaryError)}
                with suppress(OSError):
                    write_json(self.folder / FAILURE, failure | {"id": uuid.uuid4().hex})
                raise
            if (work := self.folder / PREPARING).is_dir() and os.listdir(work) == [WORK_MARKER]:
                remove_work(work)

    def _get_or_make(self, name: str, is_whole: Callable[[Path], object], make: Callable[[Path], None]) -> Path:
        """The path of an entry. The first rank to need it takes it from the source run, or else calls `make`."""
        if not is_whole(path := self.folder / name):
            with self._making(name):
                if not is_whole(path) and is_whole(inherited := self._folders[-1] / name):
                    self._copy_from_source(inherited)
                if not is_whole(path):
                    make(path)
        return path

    def _copy_from_source(self, entry: Path) -> None:
        work = make_work_folder(self.folder / PREPARING) / entry.name
        remove_work(work)
        if entry.is_dir():
            shutil.copytree(entry, work, copy_function=_link_or_copy)
        else:
            shutil.copyfile(entry, work)
        work.replace(self.folder / entry.name)

    def dataset(self, name: str, earlier_rules: bool) -> PinnedDataset:
        """Looks up a dataset. For one on the hub, the run asks once and keeps that revision for good."""
        if not is_on_hub(name):
            return find_dataset(name, earlier_rules)
        record = self._get_or_make(
            f"hub-{digest(name)}.json", Path.exists, lambda p: write_json(p, asdict(find_dataset(name)))
        )
        return PinnedDataset(**read_json(record))

    def named_tokenizer(self, name: str) -> Tokenizer:
        """Loads a tokenizer by path or name. One on the hub is downloaded once in a run's life."""
        if not hub_name(name, owner_optional=True):
            return load_tokenizer(name)
        return load_tokenizer(
            self._get_or_make(f"tokenizer-{digest(name)}", tokenizer_file, lambda p: load_tokenizer(name).save(p))
        )

    def trained_tokenizer(self, parts: Sequence[InputPart], vocab_size: int) -> Tokenizer:
        """A tokenizer of this size, trained once on these parts."""

        def train(folder: Path) -> None:
            with show_progress() as progress:
                progress("training the tokenizer", 0, 0)
                train_tokenizer(without(parts, find_copies(parts)), vocab_size).save(folder)

        return load_tokenizer(
            self._get_or_make(f"tokenizer-{digest(parts_key(parts), vocab_size)}", tokenizer_file, train)
        )

    def _manifests(self) -> dict[str, Manifest]:
        """Every prepared folder of this run and its source, by name."""
        files = (file for folder in reversed(self._folders) for file in sorted(folder.glob(f"*/{MANIFEST}")))
        return {file.parent.name: read_manifest(file.parent) for file in files}

    def earlier_fingerprints(self) -> set[str]:
        """The fingerprints of the folders that release 0.2 prepared."""
        return {manifest.fingerprint for manifest in self._manifests().values() if manifest.contents_hash is None}

    def _holds(self, name: str) -> bool:
        return any((folder / name / MANIFEST).exists() for folder in self._folders)

    def _look_up(self, key: str) -> str | None:
        """The name of the prepared folder for this key, in this run or its source."""
        records = (folder / f"inputs-{key}.json" for folder in self._folders)
        names = [key, *(read_json(record)["folder"] for record in records if record.exists())]
        return next(filter(self._holds, names), None)

    def find(self, inputs: Inputs, tokenizer: Tokenizer) -> Path | None:
        """The prepared folder of these inputs, if there is one and nothing has touched them since."""
        name = self._look_up(digest(inputs.key, tokenizer.checksum))
        return self._get_or_make(name, lambda folder: (folder / MANIFEST).exists(), lambda _: None) if name else None

    def prepared(self, inputs: Inputs, tokenizer: Tokenizer) -> Path:
        """The prepared folder of these inputs, which is made if need be."""
        key = digest(inputs.key, tokenizer.checksum)
        if not self._look_up(key):
            with self._making(key), show_progress() as progress:
                if not self._look_up(key):
                    known = self._with_same_contents(inputs, tokenizer, progress)
                    name, contents = known or self._prepare(inputs, tokenizer, key, progress)
                    record = {"folder": name, "input_bytes": inputs.size, "contents_hash": contents}
                    write_json(self.folder / f"inputs-{key}.json", record)
        folder = self.find(inputs, tokenizer)
        assert folder is not None
        return folder

    def _with_same_contents(
        self, inputs: Inputs, tokenizer: Tokenizer, progress: ProgressCallback
    ) -> tuple[str, str | None] | None:
        """The name and contents hash of a folder made from the same bytes, under other paths or dates."""
        records = [read_json(file) for folder in self._folders for file in sorted(folder.glob("inputs-*.json"))]
        records = [r for r in records if r["input_bytes"] == inputs.size and self._holds(r["folder"])]
        contents = hash_contents(inputs, tokenizer, progress) if records else None
        return next(((r["folder"], contents) for r in records if r["contents_hash"] == contents), None)

    def _prepare(
        self, inputs: Inputs, tokenizer: Tokenizer, key: str, progress: ProgressCallback
    ) -> tuple[str, str | None]:
        """Prepares the inputs, and returns the folder's name and contents hash. Equal tokens share one folder."""
        # The work is named after the first input alone, so a rerun finds it even if files were touched or mended.
        work = make_work_folder(self.folder / PREPARING) / digest(os.path.abspath(inputs.parts[0].path))
        if (work / MANIFEST).exists() and read_manifest(work).inputs_hash != key:
            remove_work(work)
        manifest = prepare(inputs, work, tokenizer, progress=progress)
        assert manifest is not None
        for name, other in self._manifests().items():
            if (other.fingerprint, other.tokenizer) == (manifest.fingerprint, manifest.tokenizer):
                remove_work(work)
                return name, manifest.contents_hash
        # A start of release 0.2 that was stopped may have left its unfinished work under the key.
        name = f"{key}-{uuid.uuid4().hex[:8]}" if (self.folder / key).exists() else key
        work.replace(self.folder / name)
        return name, manifest.contents_hash
