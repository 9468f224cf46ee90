import os
import shutil
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from megatrain.data import open_corpus
from megatrain.data.inputs.find import find_inputs
from megatrain.data.loader import verification
from megatrain.data.loader.token_source import open_token_source
from megatrain.data.loader.verification import verify_shards
from megatrain.data.prepare import folder as prepare
from megatrain.data.shards import megatron as shards
from megatrain.errors import UserError
from tests.data.corpora import config_for, contents, documents, jsonl, small_tokenizer, write, write_shard


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Seven shards, which count as too many tokens to verify on opening."""
    monkeypatch.setattr(verification, "SMALL_SOURCE_TOKENS", 0)
    monkeypatch.setattr(prepare, "SHARD_BYTES", 8000)
    paths = [write(tmp_path / f"{seed}.txt", " ".join(documents(50, seed))) for seed in range(6)]
    paths.append(write(tmp_path / "6.jsonl", jsonl(documents(20, 6))))
    assert len(prepare.prepare(find_inputs(paths), tmp_path / "data", small_tokenizer()).shards) == 7
    return tmp_path / "data"


@pytest.fixture
def hashed(monkeypatch):
    """Each file that is hashed, with the thread that did it."""
    calls, checksum = [], shards.checksum
    monkeypatch.setattr(shards, "checksum", lambda file: calls.append((file, threading.get_ident())) or checksum(file))
    return calls


def verify_on(ranks, name, run_dir):
    """Each rank is a thread. Gives what each one raised."""
    barrier, values = threading.Barrier(ranks), [None] * ranks

    def on_rank(rank):
        def gather(value):
            values[rank] = value
            barrier.wait(60)
            gathered = list(values)
            barrier.wait(60)
            return gathered

        verify_shards([open_token_source(str(name))], run_dir, rank, ranks, gather)

    with ThreadPoolExecutor(ranks) as pool:
        return [future.exception() for future in [pool.submit(on_rank, rank) for rank in range(ranks)]]


def zero_half(file):
    write(file, (content := file.read_bytes())[: len(content) // 2].ljust(len(content), b"\0"))


def test_ranks_share_the_work_and_the_run_remembers_it(tmp_path, data, hashed):
    before = contents(data)
    assert verify_on(3, data, tmp_path / "run") == [None] * 3
    assert sorted(file for file, _ in hashed) == sorted(map(str, data.glob("shard-*")))
    assert sorted(Counter(thread for _, thread in hashed).values()) == [4, 4, 6]
    hashed.clear()
    assert verify_on(2, data, tmp_path / "run") == [None] * 2
    open_corpus(config_for(tmp_path, data)).train(range(500))
    assert not hashed and contents(data) == before


@pytest.mark.parametrize("name", ["data", "dat*", "data/*.bin", "data/shard-00004"])
@pytest.mark.parametrize("suffix", ["bin", "idx"])
def test_damage_after_a_verification_stops_every_rank(tmp_path, data, name, suffix):
    assert verify_on(1, tmp_path / name, tmp_path / "run") == [None]
    zero_half(data / f"shard-00004.{suffix}")
    for error in verify_on(3, tmp_path / name, tmp_path / "run"):
        assert isinstance(error, UserError) and f"shard-00004.{suffix} does not match its checksum" in str(error)


def test_a_shard_that_no_one_verified_is_verified_when_it_is_first_read(tmp_path, data):
    zero_half(data / "shard-00002.bin")
    corpus = open_corpus(config_for(tmp_path, data))
    with pytest.raises(UserError, match=r"shard-00002\.bin does not match"):
        corpus.train(range(500))
    assert (open_corpus(config_for(tmp_path, data), verify=False).train(range(5000)) == 0).all(axis=1).any()


def test_a_hole_in_a_shard_without_checksums_is_found(tmp_path):
    prefix = write_shard(tmp_path / "a", [np.arange(600_000) % 500])
    assert verify_on(1, prefix, tmp_path / "run") == [None]
    zero_half(tmp_path / "a.bin")
    assert "a.bin has only zeros" in str(verify_on(1, prefix, tmp_path / "run")[0])


def test_a_thousand_shards_are_read_with_256_descriptors(tmp_path):
    small_tokenizer().save(tmp_path / "data")
    write_shard(first := tmp_path / "0", [[3] * 40])
    for number in range(1000):
        write(
            tmp_path / "data" / f"{number}.bin", np.array([3 + number % 400, 3 + number // 400] * 20, "<u2").tobytes()
        )
        shutil.copy(f"{first}.idx", tmp_path / "data" / f"{number}.idx")
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256));"
        "from megatrain.config import load_config; from megatrain.data import open_corpus;"
        "held = [open('/dev/null') for _ in range(150)];"
        "corpus = open_corpus(load_config(['data.path=data', 'data.seq_len=16', 'train.global_batch_size=1']));"
        "corpus.train(range(2400)); print(len({corpus.origin(i)['shard'] for i in range(2400)}))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=os.environ)) > 950
