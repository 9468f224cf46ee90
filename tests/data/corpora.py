"""Small corpora for the data tests."""

import json
import random
from functools import cache
from pathlib import Path

import numpy as np

from megatrain.config import load_config
from megatrain.data import Tokenizer
from megatrain.data.shards.megatron import index_bytes
from megatrain.data.tokenizer.sentencepiece_backend import train_sentencepiece

FIXTURE = Path(__file__).parents[1] / "fixtures" / "data-v1"


def documents(count, seed=0, words=40):
    """Each is different, and has spaces, newlines and non-ASCII text."""
    rng = random.Random(seed)
    vocabulary = ["".join(rng.choices("aeioukmnprsté日", k=rng.randint(2, 7))) for _ in range(200)] + ["\n", "  ", ","]
    return [f"{seed}.{i} " + " ".join(rng.choices(vocabulary, k=rng.randint(2, 2 * words))) for i in range(count)]


def jsonl(texts, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@cache
def small_tokenizer(seed=0):
    return Tokenizer(train_sentencepiece(documents(200, seed), 500))


def write_shard(prefix, sequences, dtype="<u2"):
    """Shards without a manifest, as a Megatron user has them."""
    write(Path(f"{prefix}.bin"), np.concatenate(sequences).astype(dtype).tobytes())
    lengths = write(Path(f"{prefix}.lengths"), np.array([len(s) for s in sequences], "<i4").tobytes())
    write(Path(f"{prefix}.idx"), b"".join(index_bytes(lengths, np.dtype(dtype))))
    lengths.unlink()
    return prefix


def config_for(folder, path, *overrides):
    path = json.dumps(path, default=str)
    settings = {"run.dir": folder / "run", "data.path": path, "data.seq_len": 16, "data.vocab_size": 400}
    settings |= {"train.global_batch_size": 8, **dict(override.split("=", 1) for override in overrides)}
    return load_config([f"{key}={value}" for key, value in settings.items()])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
