import hashlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from megatrain.data import open_corpus
from megatrain.data.inputs.find import find_inputs
from megatrain.data.inputs.readers import read_texts
from megatrain.data.prepare import run_cache
from megatrain.data.prepare.folder import prepare
from megatrain.errors import TemporaryError, UserError
from tests.data.corpora import config_for, documents, jsonl, small_tokenizer, write
from tests.data.fake_hub import NAME, serving

TEXTS = documents(100)
FILES = {"train-0.jsonl": jsonl(TEXTS[:50]), "train-1.jsonl": jsonl(TEXTS[50:]), "test-0.jsonl": jsonl(["held"])}
OTHER = {"train-0.jsonl": jsonl(documents(60, 1))}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    # A dataset's shard counts as large enough for workers, which these few words do not need.
    monkeypatch.setattr("megatrain.data.prepare.folder.cores", lambda: 1)
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.first = hub.commit(FILES)
        yield hub


def read(name, **options):
    return list(read_texts(find_inputs([name], **options).parts))


def start(folder, name=f"hf:{NAME}", **options):
    return open_corpus(config_for(folder, name), small_tokenizer(), **options)


def start_ranks(count, folder, monkeypatch):
    """All of them have started before the first goes on. Gives their futures."""
    barrier, dataset = threading.Barrier(count), run_cache.RunCache.dataset
    with monkeypatch.context() as patch, ThreadPoolExecutor(count) as pool:
        patch.setattr(run_cache.RunCache, "dataset", lambda *arguments: (barrier.wait(60), dataset(*arguments))[1])
        return [pool.submit(start, folder) for _ in range(count)]


def lookups(hub):
    return hub.requests.count(f"/api/datasets/{NAME}")


def test_a_local_dataset_streams_through_datasets(tmp_path, hub):
    for name, content in FILES.items():
        write(tmp_path / "set" / name, content)
    name = f"hf:{tmp_path / 'set'}"
    assert len(find_inputs([name]).parts) == 2
    assert (read(name), read(f"{name}::test")) == (TEXTS, ["held"])
    with pytest.raises(UserError, match="its fields are: text"):
        read(name, text_field="body")
    manifest = prepare(find_inputs([name]), tmp_path / "out", small_tokenizer())
    (tmp_path / "set" / "train-0.jsonl").chmod(0o400)
    assert prepare(find_inputs([name]), tmp_path / "out", small_tokenizer()) == manifest and not hub.requests


def test_one_rank_asks_the_hub_and_a_resume_or_a_branch_asks_nothing(tmp_path, hub, monkeypatch):
    expected = start(tmp_path / "plain", write(tmp_path / "a.jsonl", jsonl(TEXTS))).train(range(50))
    ranks = [future.result() for future in start_ranks(4, tmp_path, monkeypatch)]
    assert lookups(hub) == 1 and f"at revision {hub.first}" in ranks[0].describe(8)[-1]
    hub.commit(OTHER)
    hub.requests.clear()
    for corpus in (*ranks, start(tmp_path), start(tmp_path / "branch", source_run=tmp_path / "run")):
        assert np.array_equal(corpus.train(range(50)), expected)
    assert not hub.requests


@pytest.mark.parametrize("later_commit", [None, FILES | {"README.md": b"A card."}, OTHER], ids=["none", "card", "text"])
def test_a_run_of_the_last_release_resumes_on_the_same_text_and_then_needs_no_hub(tmp_path, hub, later_commit):
    def digest(*values):
        return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]

    # It recorded no revision, and named its folder after the files' addresses.
    version = digest([f"hf://datasets/{NAME}@{hub.first}/train-{shard}.jsonl" for shard in (0, 1)])
    parts = [(os.path.abspath(NAME), version, shard, 256 << 20, "text", None) for shard in (0, 1)]
    folder = tmp_path / "run" / "data" / digest(digest(parts), small_tokenizer().checksum)
    manifest = prepare(find_inputs([f"hf:{NAME}"]), folder, small_tokenizer())
    added = {"contents_hash", "input_bytes", "copies", "revisions", "unknown_tokens"}
    write(folder / "manifest.json", json.dumps(manifest.model_dump(exclude=added) | {"inputs_hash": folder.name}))
    expected = start(tmp_path / "plain", folder).train(range(50))
    if later_commit:
        hub.commit(later_commit)
    name = f"hf:{NAME}@{hub.first}" if later_commit is OTHER else f"hf:{NAME}"
    for _ in range(2):
        hub.requests.clear()
        assert np.array_equal(start(tmp_path, name, trained_on=[manifest.fingerprint]).train(range(50)), expected)
    assert not hub.requests and list(folder.parent.glob("*/manifest.json")) == [folder / "manifest.json"]
    assert bool(list(folder.parent.glob("inputs-*"))) == (later_commit not in (None, OTHER))  # tokenized to compare


def test_a_new_commit_of_the_same_files_is_the_same_data(tmp_path, hub):
    def prepared(name):
        return prepare(find_inputs([name]), tmp_path / "out", small_tokenizer())

    manifest = prepared(f"hf:{NAME}")
    hub.commit(FILES | {"test-0.jsonl": jsonl(["changed"]), "README.md": b"A card."})
    assert prepared(f"hf:{NAME}") == manifest and manifest.revisions == {NAME: hub.first}
    hub.commit(OTHER)
    with pytest.raises(UserError, match="other inputs"):
        prepared(f"hf:{NAME}")
    assert read(f"{NAME}@{hub.first}::test") == ["held"] and prepared(f"hf:{NAME}@{hub.first}") == manifest


@pytest.mark.parametrize("status", [429, 503])
def test_an_outage_is_temporary_and_only_one_rank_meets_it(tmp_path, hub, monkeypatch, status):
    hub.fails = lambda path: status
    assert all(isinstance(future.exception(), TemporaryError) for future in start_ranks(3, tmp_path, monkeypatch))
    assert lookups(hub) == 1
    hub.fails = lambda path: None
    assert start(tmp_path).train([0]).shape == (1, 17)


def test_after_an_outage_in_mid_stream_the_run_keeps_its_revision_and_its_work(tmp_path, hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the libraries' own retries
    hub.fails = lambda path: 503 if path.endswith("/train-1.jsonl") else None
    with pytest.raises(TemporaryError, match="shard 1"):
        start(tmp_path)
    hub.fails = lambda path: None
    hub.commit(OTHER)
    hub.requests.clear()
    corpus = start(tmp_path)
    assert not any(path.endswith("/train-0.jsonl") for path in hub.requests)
    plain = start(tmp_path / "plain", write(tmp_path / "a.jsonl", jsonl(TEXTS)))
    assert np.array_equal(corpus.train(range(50)), plain.train(range(50)))


def test_a_hub_that_refuses_connections_is_an_outage(tmp_path, hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(TemporaryError, match="does not answer"):
        start(tmp_path)


@pytest.mark.parametrize("name", ["hf:owner/typo", f"hf:{NAME}@typo", f"hf:{NAME}::typo"])
def test_a_wrong_name_is_the_users_to_mend(tmp_path, hub, name):
    with pytest.raises(UserError, match="`datasets` cannot load it"):
        start(tmp_path, name)


def test_a_tokenizer_from_the_hub_is_fetched_once_for_a_run(tmp_path, monkeypatch):
    small_tokenizer().save(tmp_path / "download")
    fetched = []
    monkeypatch.setattr("megatrain.hub.download", lambda name, _: fetched.append(name) or tmp_path / "download")
    config = config_for(tmp_path, write(tmp_path / "a.jsonl", jsonl(TEXTS)), "data.tokenizer=owner/model")
    assert open_corpus(config).identity(8) == open_corpus(config, small_tokenizer()).identity(8)
    assert fetched == ["owner/model"]
