"""A Hugging Face folder from a saved model. It appears whole, and replaces nothing but the same run's last export."""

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
from megatrain.removal import WORK_MARKER, make_work_folder, remove_if_empty, remove_recorded, remove_work

STAGING, LOCK, NEW = ".unfinished-export", "lock", "new"
# Keys of the index's metadata: which model this is, and the checksum of each file that is not a shard.
ORIGIN, SMALL_FILES = "megatrain_origin", "megatrain_files"


def export(saved: SavedModel, out: Path, format: str, shard_bytes: int) -> Written:
    origin, staging, created = _origin(saved), out / STAGING, not out.exists()
    try:
        _replaceable_files(out, origin)
        if staging.is_dir() and {path.name for path in staging.iterdir()} <= {LOCK, NEW}:
            (staging / WORK_MARKER).touch()  # earlier releases did not mark it
        with FileLock(make_work_folder(staging) / LOCK, timeout=0):
            try:
                remove_work(staging / NEW)
                written = _write(saved, staging / NEW, format, shard_bytes, origin)
                _move_in(staging / NEW, out, _replaceable_files(out, origin))
            finally:
                remove_work(staging)
                if created:
                    remove_if_empty(out)
    except Timeout:
        raise UserError(f"another export is writing to {out}; wait for it, or choose another --out") from None
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error}") from None
    return written


def _write(saved: SavedModel, folder: Path, format: str, shard_bytes: int, origin: str) -> Written:
    tokenizer = saved.tokenizer()
    notes = tokenizer.save_huggingface(folder, saved.trained_on.get("seq_len", 0))
    write_json(folder / "generation_config.json", generation := tokenizer.generation_config(saved.model.vocab))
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


def _origin(saved: SavedModel) -> str:
    """What the exports of one run have in common, and no export of another model has."""
    if saved.checkpoint:
        return run_id(saved.checkpoint)
    metadata = read_json(saved.path / INDEX).get("metadata") if (saved.path / INDEX).is_file() else None
    if isinstance(metadata, dict) and SMALL_FILES in metadata:  # itself an export, which its run may bring up to date
        return digest("export", metadata.get(ORIGIN), str(saved.path.resolve()))
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in saved.path.glob("*.safetensors")]
    return digest("folder", sorted(files), str(saved.path.resolve()))


def _replaceable_files(out: Path, origin: str) -> set[str]:
    """All the files in `out`, provided that they are an export with this origin, as it was written."""
    advice = "and is left as it is; give --out a new or empty folder"
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; give --out a new or empty folder")
    found = {path.name for path in out.iterdir()} - {STAGING} if out.exists() else set()
    index = read_json(out / INDEX) if INDEX in found else {}
    metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    if ORIGIN in metadata and SMALL_FILES not in metadata:
        raise UserError(f"{out} holds an export by an earlier release, which does not say which run made it, {advice}")
    if metadata.get(ORIGIN, origin) != origin:
        raise UserError(f"{out} holds an export of another model, {advice}")
    small = metadata.get(SMALL_FILES, {})
    if others := sorted(found - {INDEX, *small, *index["weight_map"].values()} if small else found):
        raise UserError(f"{out} holds something other than an export of this run ({', '.join(others[:3])}), {advice}")
    if edited := [name for name in small if name in found and checksum(out / name) != small[name]]:
        raise UserError(f"{out / edited[0]} was edited after the last export, {advice}, or delete that file")
    return found


def _move_in(new: Path, out: Path, old: set[str]) -> None:
    """At any moment the index owns every file in the folder, and config.json is there only if all of them are."""
    order = {INDEX: -1, CONFIG: 1}
    sync(*new.iterdir())
    remove_recorded(out, sorted(old, key=lambda name: -order.get(name, 0)))
    for path in sorted(new.iterdir(), key=lambda path: order.get(path.name, 0)):
        path.replace(out / path.name)
    sync(out)
