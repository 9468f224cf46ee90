"""What a run prepares for itself is reused, also by its branches and from the last release."""

import hashlib
import json
import os
import shutil

import numpy as np
import pytest

from megatrain.data import open_corpus
from megatrain.data.inputs.find import find_inputs
from megatrain.data.loader.token_source import open_token_source
from megatrain.data.prepare import run_cache
from megatrain.data.prepare.folder import prepare
from tests.data.corpora import config_for, documents, jsonl, small_tokenizer, write, write_shard
from tests.recovery.runs import command


def copies(run):
    return len(list(run.glob("data/**/shard-00000.bin")))


def test_inputs_that_were_touched_or_moved_are_not_tokenized_again(tmp_path, monkeypatch):
    path = write(tmp_path / "in" / "a.jsonl", jsonl(documents(100)))
    first = open_corpus(config_for(tmp_path, path.parent))
    monkeypatch.setattr(run_cache, "prepare", None)
    path.chmod(0o400)
    os.utime(path, (1, 1))
    for name in (path.parent, shutil.copytree(path.parent, tmp_path / "moved")):
        assert open_corpus(config_for(tmp_path, name), first.tokenizer).identity(8) == first.identity(8)
    # Once they are recognised, they are not even read again.
    monkeypatch.setattr(run_cache, "hash_contents", None)
    assert open_corpus(config_for(tmp_path, path.parent), first.tokenizer).identity(8) == first.identity(8)
    assert copies(tmp_path / "run") == 1


def test_a_branch_takes_over_the_prepared_text_and_outlives_its_source(tmp_path, monkeypatch):
    path, source = write(tmp_path / "a.jsonl", jsonl(documents(100))), tmp_path / "run"
    expected = open_corpus(config_for(tmp_path, path), small_tokenizer()).train(range(50))
    monkeypatch.setattr(run_cache, "prepare", None)
    before = {file: file.stat().st_mtime_ns for file in source.rglob("*")}
    branch = open_corpus(config_for(tmp_path / "branch", path), small_tokenizer(), source_run=source)
    assert before == {file: file.stat().st_mtime_ns for file in source.rglob("*")}
    shutil.rmtree(source)
    assert np.array_equal(branch.train(range(50)), expected)


def cache_of_release_0_2(run, files, texts):
    """The folder that it made of these files, in which it found these texts. Its name is part of the format."""

    def digest(*values):
        return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]

    stats = [(str(file), file.stat()) for file in files]
    parts = [(path, f"{s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}", 0, s.st_size, "text", None) for path, s in stats]
    folder = run / "data" / digest(digest(parts), small_tokenizer().checksum)
    manifest = prepare(find_inputs([write(run.parent / "as-read.jsonl", jsonl(texts))]), folder, small_tokenizer())
    added = {"contents_hash", "input_bytes", "copies", "revisions", "unknown_tokens"}
    write(folder / "manifest.json", json.dumps(manifest.model_dump(exclude=added) | {"inputs_hash": folder.name}))
    return folder, manifest.fingerprint


@pytest.mark.parametrize("touched", [False, True])
def test_a_run_of_the_last_release_keeps_the_text_that_it_began_on(tmp_path, monkeypatch, touched):
    """It read test files, copies and spelt separators, and did not read .xz."""
    train, test, stories = documents(50), documents(9, 1), "a\n<|endoftext|>\nb"
    files = {"a.tsv": 'text\n"c\nd"\n', "stories.txt": stories, "test.jsonl": jsonl(test)}
    files |= {"train.jsonl": jsonl(train), "twin.jsonl": jsonl(train)}
    paths = [write(tmp_path / "in" / name, content) for name, content in files.items()]
    write(tmp_path / "in" / "z.jsonl.xz", "")
    folder, fingerprint = cache_of_release_0_2(tmp_path / "run", paths, ["c\nd", stories, *test, *train, *train])
    expected = open_corpus(config_for(tmp_path, folder)).train(range(99))
    new = {"path": write(tmp_path / "new.jsonl", jsonl(documents(50, 2))), "weight": {1: 0, 99: 1}}
    if touched:
        os.utime(paths[0], (1, 1))
    for path in (tmp_path / "in", [{"path": tmp_path / "in", "weight": 1}, new]):
        corpus = open_corpus(config_for(tmp_path, path), small_tokenizer(), trained_on=[fingerprint])
        assert np.array_equal(corpus.train(range(99)), expected) and "when this run began" in str(corpus.describe(8))
    assert copies(tmp_path / "run") == 2


def test_repeating_a_prepare_of_the_last_release_succeeds_and_tells_of_the_test_file(tmp_path):
    files = [write(tmp_path / "in" / f"{name}.jsonl", jsonl([name])) for name in ("test", "train")]
    folder, _ = cache_of_release_0_2(tmp_path / "run", files, ["test", "train"])
    ended = command("prepare", str(tmp_path / "in"), "--out", str(folder), "--tokenizer", str(folder))
    assert ended.code == 0 and "2 documents" in ended.text and "test.jsonl is read with the rest" in ended.text


def test_a_run_of_the_last_release_keeps_the_shards_that_it_began_on(tmp_path):
    for seed, name in enumerate(("train", "valid")):
        write_shard(tmp_path / f"{name}_text_document", [np.arange(99) + seed] * 9)
    assert len(open_token_source(str(tmp_path)).shards) == 1
    assert len(open_token_source(str(tmp_path), trained_on=["ed495228640319cb"]).shards) == 2
