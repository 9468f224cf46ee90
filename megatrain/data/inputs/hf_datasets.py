"""Looks up and streams datasets with the `datasets` library, from the Hugging Face hub or from a local folder.

A dataset on the hub is pinned to one commit when it is looked up, so that every task and every resume reads the same
records. `datasets` is slow to import, so it is imported only when a dataset is used.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from megatrain.data.file_formats import format_of, stamp
from megatrain.data.inputs.file_selection import is_arrow_cache, saved_dataset_files
from megatrain.errors import UserError
from megatrain.files import checksum, digest
from megatrain.hub import hub_errors


@dataclass(frozen=True)
class PinnedDataset:
    """A dataset as it was when it was looked up. A run keeps this, and does not ask the hub again."""

    name: str
    """`NAME[:CONFIG[:SPLIT]]`, without a revision."""
    revision: str | None
    """The hub's commit, or None for a folder."""
    shards: int
    """How many shards `datasets` can stream separately."""
    files_stamp: str
    """A hash of the files' contents on the hub, and so equal for any commit that has them; locally, of their stamps."""
    addresses_stamp: str
    """A hash of the files' addresses, which hold the commit. Release 0.2 named its caches after it."""


def dataset_name(text: str) -> str | None:
    """The dataset that a name which matches no file stands for, or None if it looks like a mistyped path."""
    if text.startswith("hf:"):
        return re.sub("^hf:(//datasets/)?", "", text)
    path = Path(re.split("[:@]", text)[0])
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[^:]+)?(:[^:]*){0,2}", text) and format_of(path) == (None, None)
    return text if is_name and not os.path.exists(path.parent) else None


def is_on_hub(name: str) -> bool:
    """Whether a dataset's name is that of a repository, and not of a local folder."""
    return not os.path.isdir(_parse_name(name)[0])


def _parse_name(name: str) -> tuple[str, str | None, str]:
    """Splits `PATH[:CONFIG[:SPLIT]]`."""
    path, config, split = [*name.split(":", 2), "", ""][:3]
    return path, config or None, split or "train"


def _open_stream(name: str, revision: str | None) -> tuple[Any, list[str]]:
    """The stream, and the paths or addresses of its files."""
    import datasets

    path, config, split = _parse_name(name)
    builder = datasets.load_dataset_builder(path, config, revision=revision)
    stream, by_split = builder.as_streaming_dataset(split), builder.config.data_files or {}
    # A split may be several joined, as in "train+validation".
    return stream, [str(file) for file in by_split.get(split) or (f for files in by_split.values() for f in files)]


def find_dataset(name: str, earlier_rules: bool = False) -> PinnedDataset:
    """Looks up `NAME[@REVISION][:CONFIG[:SPLIT]]`, and pins it to its present commit or files."""
    path = _parse_name(name)[0]
    with hub_errors(f"{path} is not a file, and `datasets` cannot load it"):
        if not is_on_hub(name):
            stream, files = _open_stream(name, None)
            saved_files = cache(saved_dataset_files)
            if not earlier_rules and (cached := [file for file in files if is_arrow_cache(Path(file), saved_files)]):
                raise UserError(f"`datasets` would read the cache {cached[0]} as more text; give {path} without hf:")
            version = _local_stamp(files)
            return PinnedDataset(name, None, stream.n_shards, version, version)

        import datasets
        from huggingface_hub import HfApi

        repository, _, wanted = path.partition("@")
        name = repository + name.removeprefix(path)
        api = HfApi(datasets.config.HF_ENDPOINT)
        revision = api.dataset_info(repository, revision=wanted or None, timeout=60).sha
        stream, files = _open_stream(name, revision)
        tree = api.list_repo_tree(repository, recursive=True, revision=revision, repo_type="dataset")
        blobs = {entry.path: getattr(entry, "blob_id", None) for entry in tree}
        contents = [blobs.get(file.partition(f"@{revision}/")[2]) or file for file in files]
        return PinnedDataset(name, revision, stream.n_shards, digest(contents, name.split(":")[1:]), digest(files))


def _local_stamp(files: list[str]) -> str:
    return digest([stamp(file) if os.path.exists(file) else file for file in files])


@lru_cache(maxsize=8)
def _checked_stream(name: str, revision: str | None, version: str) -> tuple[Any, list[str]]:
    """Opens a dataset once for all its shards. A local one must still have the stamp `version`."""
    stream, files = _open_stream(name, revision)
    if revision is None and _local_stamp(files) != version:
        raise UserError(f"the dataset {name} changed while it was being read; run again")
    return stream, files


@lru_cache(maxsize=8)
def dataset_checksum(name: str, revision: str | None, version: str) -> str:
    """A hash of the contents of a dataset's files. For one on the hub, its stamp `version` is that already."""
    if revision:
        return version
    with hub_errors(f"cannot read the dataset {name}"):
        return digest(
            [checksum(file) if os.path.exists(file) else file for file in _checked_stream(name, None, version)[1]]
        )


def dataset_records(name: str, revision: str | None, version: str, shard: int) -> Iterator[Any]:
    """Streams the records of one shard of a pinned dataset."""
    with hub_errors(f"cannot read shard {shard} of the dataset {name}"):
        stream = _checked_stream(name, revision, version)[0]
        yield from stream.shard(stream.n_shards, shard)
