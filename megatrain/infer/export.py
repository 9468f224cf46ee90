"""Exports a saved model as a Hugging Face folder, which appears whole and replaces only the same run's last export.

The files are written into a work folder inside `out`, under a lock, and are then moved into place. The index of an
export records which model it came from and the checksums of its small files. So a later export can tell that all in
the folder is its own and unedited, and it refuses any folder of which that is not true.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from megatrain.checkpoint.identity import run_id
from megatrain.errors import UserError
from megatrain.export_formats import EXPORT_FORMATS
from megatrain.files import checksum, digest, read_json, sync, write_json
from megatrain.hf.config import CONFIG, INDEX
from megatrain.hf.writer import Written, write_model
from megatrain.infer.saved import SavedModel
from megatrain.removal import make_work_folder, remove_if_empty, remove_recorded, remove_work

SHARD_BYTES = 5 * 10**9
STAGING = ".unfinished-export"  # the work folder, which holds these two:
LOCK = "lock"
NEW = "new"
# Keys of the index's metadata:
ORIGIN = "megatrain_origin"  # which model this is
SMALL_FILES = "megatrain_files"  # the checksum of each file that is neither a shard nor the index


def export(saved: SavedModel, out: Path, format: str, shard_bytes: int = SHARD_BYTES, origin: str = "") -> Written:
    """Writes the model into `out`, in shards of at most `shard_bytes`. If writing fails, the last export stays.

    It replaces only an export of the same `origin`, which by default is the run or the folder that `saved` came from.
    """
    origin = origin or origin_of(saved)
    staging = out / STAGING
    created = not out.exists()
    try:
        _replaceable_files(out, origin)  # refuses now, and not after hours of writing
        with FileLock(make_work_folder(staging) / LOCK, blocking=False):
            try:
                remove_work(staging / NEW)
                written = _write(saved, staging / NEW, format, shard_bytes, origin)
                _move_in(staging / NEW, out, _replaceable_files(out, origin))
            finally:
                remove_work(staging)
                if created:
                    remove_if_empty(out)
    except Timeout:
        raise UserError(f"another export is writing to {out}; wait for it, or choose another folder") from None
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error}") from None
    return written


def _write(saved: SavedModel, folder: Path, format: str, shard_bytes: int, origin: str) -> Written:
    """Writes the tokenizer, the configs and the weights into a new folder, and records them in its index."""
    tokenizer = saved.tokenizer()
    notes = tokenizer.save_huggingface(folder, saved.trained_on.get("seq_len", 0))
    generation = tokenizer.generation_config(saved.model.vocab)
    write_json(folder / "generation_config.json", generation)
    settings = {"bos_token_id": generation["bos_token_id"], "eos_token_id": tokenizer.eos_id}
    settings["trained_on"] = saved.trained_on
    read = partial(_read_finite, saved)
    written = write_model(folder, saved.model, saved.precision, read, EXPORT_FORMATS[format], shard_bytes, settings)
    index = read_json(folder / INDEX)
    small = {path.name for path in folder.iterdir()} - {INDEX, *index["weight_map"].values()}
    index["metadata"] |= {ORIGIN: origin, SMALL_FILES: {name: checksum(folder / name) for name in sorted(small)}}
    write_json(folder / INDEX, index)
    return replace(written, notes=written.notes + notes)


def _read_finite(saved: SavedModel, name: str, rows: range) -> Tensor:
    if not (values := saved.tensors.read(name, rows)).isfinite().all():
        raise UserError(f"{name} in {saved.path} holds NaN or infinite values; export an earlier checkpoint")
    return values


def origin_of(saved: SavedModel) -> str:
    """Returns an id that the exports of one run have in common, and no export of another model has."""
    if saved.checkpoint:
        return run_id(saved.checkpoint)
    metadata = read_json(saved.path / INDEX).get("metadata") if (saved.path / INDEX).is_file() else None
    if isinstance(metadata, dict) and SMALL_FILES in metadata:  # itself an export, which its run may bring up to date
        return digest("export", metadata.get(ORIGIN), str(saved.path.resolve()))
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in saved.path.glob("*.safetensors")]
    return digest("folder", sorted(files), str(saved.path.resolve()))


def _replaceable_files(out: Path, origin: str) -> set[str]:
    """Returns the files in `out` if they are an unedited export with this origin, and otherwise raises UserError."""
    advice = "and is left as it is; choose a new or empty folder"
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; choose a new or empty folder")
    found = {path.name for path in out.iterdir()} - {STAGING} if out.exists() else set()
    index = read_json(out / INDEX) if INDEX in found else {}
    metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    small = metadata.get(SMALL_FILES, {})
    recorded = {INDEX, *small, *index["weight_map"].values()} if small else set()
    if others := sorted(found - recorded):
        raise UserError(f"{out} holds something other than an export of this run ({', '.join(others[:3])}), {advice}")
    if found and metadata.get(ORIGIN) != origin:
        raise UserError(f"{out} holds an export of another model, {advice}")
    if edited := [name for name in small if name in found and checksum(out / name) != small[name]]:
        raise UserError(f"{out / edited[0]} was edited after the last export, {advice}, or delete that file")
    return found


def _move_in(new: Path, out: Path, old: set[str]) -> None:
    """Replaces the `old` files of `out` with those in `new`, in an order that is safe to interrupt.

    The index comes first and goes last, so it records every file in the folder at any moment. config.json comes last
    and goes first, so no loader takes half an export for a model.
    """
    order = {INDEX: -1, CONFIG: 1}
    sync(*new.iterdir())
    remove_recorded(out, sorted(old, key=lambda name: -order.get(name, 0)))
    for path in sorted(new.iterdir(), key=lambda path: order.get(path.name, 0)):
        path.replace(out / path.name)
    sync(out)
