import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.config import load_config, with_overrides
from megatrain.config.loading import to_yaml
from megatrain.data import open_corpus
from megatrain.data.inputs.find import embedded_inputs
from megatrain.data.inputs.readers import read_texts
from megatrain.data.loader.token_source import open_token_source
from megatrain.data.loader.validation_split import split_source
from megatrain.errors import UserError
from tests.data.corpora import FIXTURE, config_for, documents, jsonl, small_tokenizer, write, write_shard


class Counting:
    """A tokenizer for shards in which every token is its own position."""

    vocab_size, eos_id, fingerprint = 2**31, 0, "counting"

    def decode(self, ids):
        return ""


def counting_shards(folder, lengths, shards=1, first=0):
    sequences = np.split(first + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    for number, chosen in enumerate(np.array_split(np.arange(len(lengths)), min(shards, len(lengths)))):
        write_shard(folder / f"part{number}", [sequences[i] for i in chosen], "<i4")
    return folder


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """Tokens below 10**6 are the first source's."""
    folder = tmp_path_factory.mktemp("two")
    return [counting_shards(folder / str(first), [50] * 400, 3, first) for first in (0, 10**6)]


def mixed(two, weights, *overrides):
    path = [{"path": path, "weight": weight} for path, weight in zip(two, weights, strict=False)]
    return open_corpus(config_for(two[0].parent, path, *overrides), Counting())


@given(
    st.lists(st.integers(1, 60), min_size=30, max_size=120), st.integers(1, 4), st.integers(2, 9), st.integers(0, 99)
)
def test_an_epoch_has_every_training_token_once_and_no_validation_document(
    tmp_path_factory, lengths, shards, seq_len, seed
):
    folder = counting_shards(tmp_path_factory.mktemp("epoch"), lengths, shards)
    overrides = (f"data.seq_len={seq_len}", f"run.seed={seed}", "train.global_batch_size=1")
    corpus = open_corpus(config_for(folder, folder, *overrides), Counting())
    parts = split_source(open_token_source(str(folder)), seq_len, None)
    size, document = (parts.train.tokens - 1) // seq_len, np.repeat(np.arange(len(lengths)), lengths)
    first, second = corpus.train(range(size)), corpus.train(range(size, 2 * size))
    held = corpus.validation(range(corpus.validation_samples))
    assert sorted(first.tolist()) == sorted(second.tolist()) and (size < 8 or first.tolist() != second.tolist())
    assert len(set(first[:, 1:].flat)) == first[:, 1:].size and (np.diff(first) > 0).all()
    assert not set(first.flat) & set(held.flat)
    assert len(set(first.flat) | set(held.flat)) > sum(lengths) - 2 * seq_len
    assert not (parts.whole_documents and set(document[first].flat) & set(document[held].flat))
    assert parts.whole_documents or max(lengths) > sum(lengths) // 4


@given(st.integers(1, 10**9), st.sampled_from([1, 2, 4, 8]), st.randoms(use_true_random=False))
def test_the_global_batch_is_the_same_on_every_layout(two, step, ranks, rng):
    indices = range(8 * step, 8 * step + 8)
    whole, another = mixed(two, [2, 1]).train(indices), mixed(two, [2, 1])
    for rank in rng.sample(range(ranks), ranks):
        assert np.array_equal(another.train(indices[rank::ranks]), whole[rank::ranks])
    assert whole.dtype == np.int64 and whole.shape == (8, 17)


def test_weights_change_at_their_step(two):
    corpus = mixed(two, [{1: 3, 6: 0}, 1], "train.batch_ramp={start: 4, increment: 4, every: 2}")
    second = corpus.train(range(64))[:, 0] >= 10**6
    assert second[:32].sum() == 8 and second[32:].all()
    lines = corpus.describe(32 + 2436)
    assert "19,600 tokens for training, 400 for validation" in lines[1] and lines[1].endswith(" 2 epochs")


def test_sources_without_weights_are_read_by_size(tmp_path):
    paths = [counting_shards(tmp_path / str(n), [50] * n, first=n * 10**4) for n in (100, 300)]
    batch = open_corpus(config_for(tmp_path, paths), Counting()).train(range(100))
    assert Counter(batch[:, 0] // 10**6) == {1: 25, 3: 75}


def test_validation_ignores_the_seed_and_any_prefix_is_spread_over_the_data(two):
    corpus, other = (mixed(two, [3, 1], f"run.seed={seed}", "data.validation_tokens=3000") for seed in (0, 1))
    held = corpus.validation(range(corpus.validation_samples))
    assert np.array_equal(held, other.validation(range(len(held)))) and len(np.unique(held, axis=0)) == len(held) > 240
    assert not np.array_equal(corpus.train(range(8)), other.train(range(8)))
    starts = held[:40, 0]
    assert (starts >= 10**6).sum() == 10 and set(starts[starts < 10**6] // 5000) == {0, 1, 2, 3}


def test_identity_follows_the_samples_so_far(two, tmp_path):
    base = mixed(two, [1]).identity(80)
    moved = [shutil.copytree(two[0], tmp_path / "moved"), two[1]]
    same = [mixed(moved, [5]), mixed(two, [1, {1: 0, 11: 1}]), mixed(two, [{1: 1, 3: 2}])]
    for corpus in same:
        assert json.loads(json.dumps(corpus.identity(80))) == base
        assert np.array_equal(corpus.train(range(80)), mixed(two, [1]).train(range(80)))
    overrides = ("run.seed=1", "data.seq_len=8", "data.validation_tokens=999")
    others = [mixed(two, [1, {1: 0, 10: 1}]), mixed(two[::-1], [1]), *(mixed(two, [1], o) for o in overrides)]
    assert all(corpus.identity(80) != base for corpus in others)


def test_raw_text_is_prepared_once_and_again_when_it_changes(tmp_path):
    texts = documents(100)
    config = config_for(tmp_path, path := write(tmp_path / "a.jsonl", jsonl(texts, "body")), "data.text_field=body")
    first = open_corpus(config)
    first.tokenizer.save(tmp_path / "run")
    files = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("shard-*")}
    assert open_corpus(config, first.tokenizer).identity(8) == first.identity(8)
    assert files == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("shard-*")}
    status = path.stat()
    write(path, jsonl(texts[::-1], "body"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_corpus(config, first.tokenizer).identity(8) != first.identity(8)


def test_many_ranks_share_one_preparation_without_torch_or_datasets(tmp_path):
    config = write(
        tmp_path / "c.yaml", to_yaml(config_for(tmp_path, write(tmp_path / "a.jsonl", jsonl(documents(900)))))
    )
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'datasets', 'pyarrow']));"
        "from megatrain.data import open_corpus; from megatrain.config import load_config;"
        "print(open_corpus(load_config(sys.argv[1:])).train(range(4)).tolist())"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", script, config], **pipes) for _ in range(3)]
    batches, logs = zip(*(rank.communicate() for rank in ranks), strict=True)
    assert len(set(batches)) == 1 and len(json.loads(batches[0])) == 4
    assert "".join(logs).count("training the tokenizer") == "".join(logs).count("tokenizing") == 1


def test_one_long_document_gives_its_end_to_validation(tmp_path):
    text = " ".join(documents(100))
    corpus = open_corpus(config_for(tmp_path, write(tmp_path / "book.txt", text), "model.vocab_size=300"))
    assert corpus.tokenizer.vocab_size == 300 and "its end" in corpus.describe(1)[0]
    assert corpus.tokenizer.decode(corpus.validation([0])[0]).strip("\ufffd") in text[-1000:]


def test_a_list_of_small_files_is_one_source_and_each_may_have_its_own_field(tmp_path):
    paths = [{"path": write(tmp_path / "a.jsonl", jsonl(documents(50), "body")), "text_field": "body"}]
    corpus = open_corpus(config_for(tmp_path, [*paths, write(tmp_path / "b.jsonl", jsonl(["hi", None]))]))
    assert len(lines := corpus.describe(8)) == 2 and "left out 1 empty" in lines[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "no text"), ("a few words", "needs 34"), ("1234567890" * 9, "one step needs 129"), (b"\xe9", "not UTF-8")],
)
def test_bad_text_is_refused_and_does_not_block_a_corrected_run(tmp_path, content, message):
    config = config_for(tmp_path, path := write(tmp_path / "a.txt", content))
    with pytest.raises(UserError, match=message):
        open_corpus(config)
    write(path, " ".join(documents(50)))
    assert open_corpus(config).train([0]).shape == (1, 17)


def test_a_tokenizer_that_does_not_match_is_refused(tmp_path):
    ours, other = small_tokenizer(), small_tokenizer(1)
    other.save(tmp_path / "other")
    named = f"data.tokenizer={tmp_path / 'other'}"
    plain = [ours.encode(text) for text in documents(60)]
    letter = ours.encode("a")
    for path, tokenizer, overrides, message in [
        (FIXTURE, other, [], "prepared with another tokenizer"),
        (FIXTURE / "shard-00000", other, [], "prepared with another tokenizer"),
        (FIXTURE, None, [named], "prepared with another tokenizer"),
        (FIXTURE, ours, [named], "not the model's tokenizer"),
        (write_shard(tmp_path / "bare", plain), None, [], "name that with data.tokenizer"),
        (tmp_path / "bare", ours, ["data.mask_documents=true"], "--append-eod"),
        (write_shard(tmp_path / "large", [[*ids, 9000, 1] for ids in plain]), ours, [], "holds the token 9000"),
        (write_shard(tmp_path / "eod", [ids + letter for ids in plain]), ours, [], f"but in {letter[0]}"),
        ([FIXTURE, FIXTURE], None, [], "hold the same data"),
    ]:
        with pytest.raises(UserError, match=message):
            open_corpus(config_for(tmp_path, path, *overrides), tokenizer)
    assert "do not end in" in open_corpus(config_for(tmp_path, tmp_path / "bare", named)).describe(1)[1]


@pytest.mark.parametrize("wrong", [-1, 500])
def test_an_id_outside_the_vocabulary_never_reaches_the_model(tmp_path, wrong):
    tokens = np.ones(40_000)
    tokens[100] = wrong
    corpus = open_corpus(config_for(tmp_path, write_shard(tmp_path / "a", [tokens], "<i4")), small_tokenizer())
    with pytest.raises(UserError, match=f"holds the token {wrong}"):
        corpus.train(range(2500))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("shard-00001.bin", lambda b: b[:-2], "should have"),
        ("shard-00001.bin", lambda b: b[::-1], "checksum"),
        ("shard-00000.idx", lambda b: b[:-8], "checksum"),
        ("manifest.json", lambda b: b[:-9], "truncated or not JSON"),
        ("manifest.json", lambda b: b.replace(b'"format_version": 1', b'"format_version": 3'), "upgrade"),
        ("tokenizer.model", lambda b: small_tokenizer(1)._model, "another tokenizer"),
    ],
)
def test_damaged_data_is_refused(tmp_path, name, damage, message):
    copy = shutil.copytree(FIXTURE, tmp_path / "copy")
    write(copy / name, damage((copy / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        open_corpus(config_for(tmp_path, copy))


def test_a_damaged_megatron_shard_is_refused(tmp_path):
    prefix = write_shard(tmp_path / "a", [np.ones(50)] * 9)
    for suffix, message in (("bin", "should have"), ("idx", "not a whole Megatron index")):
        os.truncate(f"{prefix}.{suffix}", 100)
        with pytest.raises(UserError, match=message):
            open_corpus(config_for(tmp_path, prefix), small_tokenizer())


def test_format_1_opens_and_gives_the_samples_it_always_gave(tmp_path):
    """Neither the fixture nor these values may ever change."""
    corpus = open_corpus(config_for(tmp_path, FIXTURE, "run.seed=7"))
    batches = corpus.train(range(1000)).tolist(), corpus.validation(range(corpus.validation_samples)).tolist()
    assert hashlib.sha256(json.dumps(batches).encode()).hexdigest()[:16] == "b0e410c3d488de10"
    assert corpus.identity(1000) == {
        "run.seed": 7,
        "data.seq_len": 16,
        "tokenizer": "bd9c8a66c81adce6",
        "data.path contents": ["be34b636efe0a70c"],
        "data.path weights": ["1 from sample 0"],
        "held-out documents": ["168c66f01d431dde"],
    }
    assert not (tmp_path / "run").exists()


def test_the_embedded_corpus_is_the_standard_library_without_tests():
    parts = embedded_inputs().parts
    assert any(part.path.endswith("/argparse.py") for part in parts)
    assert not any("/test/" in part.path or "site-packages" in part.path for part in parts)
    assert sum(map(len, read_texts(parts))) > 5_000_000


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("[{path: a, weight: 1}, b]", "b in data.path has no weight"),
        ("[{path: a, weight: {1: 1, 9: 0}}]", "is 0 at step 9"),
        ("[{path: a, wieght: 1}]", "Did you mean data.path.weight"),
        ("[{path: a, weight: -1}]", "data.path.weight"),
        ("[]", "give a path, or a list"),
    ],
)
def test_a_wrong_list_of_sources_is_explained(path, message):
    with pytest.raises(UserError, match=message):
        load_config([f"data.path={path}"])


def test_a_list_of_sources_survives_the_run_folder(tmp_path):
    config = load_config(["data.path=[{path: a, weight: 1e-1}, {path: b, weight: {1: 0, 1e3: 2}}]"])
    assert config.data.weights == {1: [0.1, 0], 1000: [0.1, 2]}
    assert load_config([str(write(tmp_path / "c.yaml", to_yaml(config)))]) == with_overrides(config) == config
