"""A Hugging Face folder from a saved model. It appears whole, and replaces nothing but the same run's last export."""

import json
import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from megatrain.errors import UserError
from megatrain.files import digest, read_json, sync
from megatrain.hf.config import CONFIG, INDEX
from megatrain.hf.writer import Written, write_model
from megatrain.infer.saved import Saved

STAGING = ".unfinished-export"
BESIDE_WEIGHTS = {CONFIG, INDEX, "generation_config.json", "tokenizer.json", "tokenizer_config.json"}


def export(saved: Saved, out: Path, format: str, shard_bytes: int) -> Written:
    tokenizer, run, staging, created = saved.tokenizer(), saved.run, out / STAGING, not out.exists()
    shape = saved.model.model_dump(exclude={"mtp_style"})  # exports on disk hold a digest of just the other keys
    origin = digest(shape, [run.run.dir, run.run.seed] if run else str(saved.path.resolve()))
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    generation: dict[str, object] = {**ids, "pad_token_id": tokenizer.eos_id}
    if unused := list(range(tokenizer.vocab_size, saved.model.vocab)):
        generation["suppress_tokens"] = unused
    settings = {**ids, "trained_on": saved.trained_on}
    try:
        _replaceable_files(out, origin)
        staging.mkdir(parents=True, exist_ok=True)
        with FileLock(staging / "lock", timeout=0):
            try:
                shutil.rmtree(new := staging / "new", ignore_errors=True)
                tokenizer.save_huggingface(new)
                (new / "generation_config.json").write_text(json.dumps(generation) + "\n")
                source = saved.model, saved.precision, saved.tensors.read
                written = write_model(new, *source, format, shard_bytes, settings, {"megatrain_origin": origin})
                _move_in(new, out, _replaceable_files(out, origin))
            finally:
                shutil.rmtree(staging)
                if created and not any(out.iterdir()):
                    out.rmdir()
    except Timeout:
        raise UserError(f"another export is writing to {out}; wait for it, or choose another --out") from None
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error}") from None
    return written


def _replaceable_files(out: Path, origin: str) -> set[str]:
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; give --out a new or empty folder")
    found = {path.name for path in out.iterdir()} - {STAGING} if out.exists() else set()
    index = read_json(out / INDEX) if INDEX in found else {}
    ours = isinstance(metadata := index.get("metadata"), dict) and metadata.get("megatrain_origin") == origin
    if others := sorted(found - {*BESIDE_WEIGHTS, *index["weight_map"].values()} if ours else found):
        raise UserError(
            f"{out} holds something other than an export of this run ({', '.join(others[:3])}), "
            "and is left as it is; give --out a new or empty folder"
        )
    return found


def _move_in(new: Path, out: Path, old: set[str]) -> None:
    """At any moment the index owns every file in the folder, and config.json is there only if all of them are."""
    order = {INDEX: -1, CONFIG: 1}
    sync(*new.iterdir())
    for name in sorted(old, key=lambda name: -order.get(name, 0)):
        (out / name).unlink()
    for path in sorted(new.iterdir(), key=lambda path: order.get(path.name, 0)):
        path.replace(out / path.name)
