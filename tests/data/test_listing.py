"""Each file behind a name is read once, or named as left out, or refused."""

import gzip
import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet
import pytest

from megatrain.data import open_corpus, tokenize_documents
from megatrain.data.inputs import file_selection
from megatrain.data.inputs.duplicates import leave_out_copies
from megatrain.data.inputs.find import find_inputs
from megatrain.data.inputs.readers import read_texts
from megatrain.data.loader.token_source import open_token_source
from megatrain.data.prepare.folder import prepare
from megatrain.errors import UserError
from tests.data.corpora import FIXTURE, config_for, documents, jsonl, small_tokenizer, write, write_shard


def texts_of(*names):
    return list(read_texts(leave_out_copies(find_inputs(names)).parts))


def left_out(found, root):
    return {os.path.relpath(path, root): reason for path, reason in found.left_out.items()}


def prepared(folder, seed):
    prepare(
        find_inputs([write(folder.with_name(f".{seed}.jsonl"), jsonl(documents(40, seed)))]), folder, small_tokenizer()
    )
    return folder


def test_folders_and_globs_are_read_in_name_order_and_say_what_they_skip(tmp_path):
    for name in ("b.txt", "a/z.md", "a/code.py", "README.md", ".git/x.txt", "run/config.yaml", "run/metrics.jsonl"):
        write(tmp_path / name, name)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    shutil.copytree(FIXTURE, tmp_path / "tokens")
    assert texts_of(tmp_path) == texts_of(tmp_path, tmp_path / "b.txt") == ["a/z.md", "b.txt"]
    assert left_out(find_inputs([tmp_path]), tmp_path) == {
        ".git": file_selection.HIDDEN,
        "README.md": file_selection.METADATA,
        "a/code.py": file_selection.UNKNOWN,
        "a/loop": file_selection.LOOP,
        "run": file_selection.OUTPUT,
        "tokens": file_selection.TOKENS,
    }
    assert (texts_of(tmp_path / "*/*.py"), texts_of(tmp_path / "*.md")) == (["a/code.py"], ["README.md"])
    with pytest.raises(UserError, match=r"no file matches .*Did you mean .*b\.txt"):
        texts_of(tmp_path / "bb.txt")
    with pytest.raises(UserError, match="no text to tokenize\n  left out as tokens already"):
        texts_of(tmp_path / "tokens")


@pytest.mark.parametrize(
    ("read", "held_out"),
    [
        ("train-00000-of-00002.jsonl", "test-00000-of-00001.jsonl validation-00000-of-00001.jsonl"),
        ("en/c4-train.00000-of-01024.json", "en/c4-validation.00000-of-00008.json"),
        ("TinyStories-train.txt", "TinyStories-valid.txt"),
        ("00.jsonl 01.jsonl", "test.jsonl val.jsonl"),
        ("train/chunk1/example_train_0.jsonl", "validation/chunk1/example_holdout_0.jsonl"),
        ("Train/pos/1.txt", "Test/pos/1.txt"),
        ("train-00000-of-00001-a09b74b3ef9c3b56.jsonl", "test-00000-of-00001-0123456789abcdef.jsonl"),
        ("contest.jsonl dev-forum.jsonl latest.jsonl train.jsonl", ""),
        ("dev/notes.md test-plan.md test.md training-log.md", ""),
        ("test-0.jsonl test-1.jsonl", ""),
        ("data.md evaluation.md testing.md training.md", ""),
        ("cooking.txt testing.txt training.txt", ""),
        ("evaluation/a.md model/a.md training/a.md", ""),
        ("dev.to.jsonl dev.to/0.jsonl lwn.net.jsonl test/train/0.jsonl", ""),
        ("books.txt wiki.train.txt", "wiki.test.txt wiki.validation.txt"),
        ("books/a.md set/training/a.md", "set/testing/a.md"),
        ("00.jsonl train/00.jsonl", "train/val.jsonl"),
    ],
)
def test_test_and_validation_files_are_left_out_and_named(tmp_path, read, held_out):
    folder = tmp_path / "test"
    for name in f"{read} {held_out}".split():
        write(folder / name, jsonl([name]) if "json" in name else name)
    for name in (folder, folder / "**" / "*.*"):
        found = find_inputs([name])
        assert sorted(texts_of(name)) == sorted(read.split())
        assert left_out(found, folder) == dict.fromkeys(held_out.split(), file_selection.HELD_OUT)
        assert all(file in "".join(found.notes()) for file in held_out.split())
    by_name = [folder / name for name in held_out.split()]
    assert texts_of(folder, *by_name) == texts_of(folder) + held_out.split()
    assert not find_inputs([folder, *by_name]).left_out


def test_what_is_to_be_scored_keeps_its_test_splits_and_names_its_copies(tmp_path):
    for name, text in {"extra": "a", "test": "b", "twin": "a"}.items():
        write(tmp_path / "text" / f"{name}.jsonl", jsonl([text]))
    scored = tokenize_documents([tmp_path / "text"], small_tokenizer())
    assert list(map(small_tokenizer().decode, scored)) == ["a", "b"] and texts_of(tmp_path / "text") == ["a"]
    found = leave_out_copies(find_inputs([tmp_path / "text"], with_held_out=True))
    assert left_out(found, tmp_path / "text") == {"twin.jsonl": file_selection.COPY}
    for seed, name in enumerate(("train", "val")):
        prepared(tmp_path / "tokens" / name, seed)
    assert [len(open_token_source(f"{tmp_path}/tokens", with_held_out=keep).shards) for keep in (False, True)] == [1, 2]


def test_code_is_not_taken_for_a_split_but_a_dataset_of_no_known_format_is(tmp_path):
    code = ["eval.py", "model.py", "test_model.py", "train.py", "train_model.py"]
    for name in (*(f"code/{name}" for name in code), "wiki/wiki.train.raw", "wiki/wiki.test.raw"):
        write(tmp_path / name, os.path.basename(name))
    assert texts_of(tmp_path / "*/*") == [*code, "wiki.train.raw"]
    assert "eval.py is read with the rest" in find_inputs([tmp_path / "*/*"]).notes()[-1]


def test_text_that_was_prepared_in_place_is_still_read_from_the_folder_above(tmp_path):
    inner = write(tmp_path / "books" / "a.txt", "a book").parent
    prepare(find_inputs([inner]), inner, small_tokenizer())
    tokens = open_token_source(str(tmp_path))
    assert len(tokens.shards) == 1 and tokens.notes == [f"left out as {file_selection.BESIDE_TOKENS}: {inner}/a.txt"]
    write(tmp_path / "web.txt", "a page")
    assert open_token_source(str(tmp_path)) is None and texts_of(tmp_path) == ["a book", "a page"]
    assert left_out(find_inputs([tmp_path]), tmp_path) == {"books": file_selection.TOKENS}


@pytest.mark.parametrize("name", ["{}", "{}/a", "a/{}/b", "./{}/b"])
def test_a_name_too_long_for_the_file_system_is_a_clear_error(tmp_path, monkeypatch, name):
    def no_dataset(name, earlier_rules):
        raise UserError("no such dataset")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").mkdir()
    with pytest.raises(UserError, match=r"no file matches|no such dataset"):
        find_inputs([name.format("x" * 300)], look_up=no_dataset)


def test_a_glob_over_a_download_leaves_out_its_card_and_metadata(tmp_path):
    for name, content in {"README.md": "card", "dataset_info.json": "{}", "a.jsonl": jsonl(["text"])}.items():
        write(tmp_path / name, content)
    assert texts_of(tmp_path / "*") == ["text"]


def test_a_glob_over_files_of_no_known_format_is_text_even_if_an_array_lies_below(tmp_path):
    write(tmp_path / "book", "words")
    write(tmp_path / "cache" / "ids.npy", bytes(range(64)))
    assert open_token_source(f"{tmp_path}/*") is None and texts_of(tmp_path / "*") == ["words"]


def test_what_datasets_caches_beside_a_saved_dataset_is_not_read(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    texts, saved = documents(9), tmp_path / "saved"
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(saved, num_shards=2)
    loaded = datasets.load_from_disk(saved)
    loaded.map(lambda row: {"length": len(row["text"])})
    loaded.map(lambda row: {"text": row["text"].upper()}, cache_file_name=str(saved / "upper.arrow"))
    assert len(list(saved.glob("*.arrow"))) == 4
    assert texts_of(saved) == texts_of(saved / "*") == texts_of(saved / "*.arrow") == texts
    with pytest.raises(UserError, match="without hf:"):
        texts_of(f"hf:{saved}")
    (saved / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"00002\.arrow is missing"):
        texts_of(saved)


def test_no_file_is_read_twice_through_links_copies_or_other_formats(tmp_path):
    texts, folder = documents(20), tmp_path / "in"
    first = write(folder / "a.jsonl", jsonl(texts))
    write(folder / "a.jsonl.gz", gzip.compress(jsonl(texts)))
    pa.parquet.write_table(pa.table({"text": texts}), folder / "a.parquet")
    write(folder / "b" / "a (1).jsonl", jsonl(texts))
    os.link(first, folder / "hard.jsonl")
    (folder / "soft.jsonl").symlink_to(first)
    # The same size and the same beginning do not make a copy.
    write(folder / "z.jsonl", jsonl(other := [*texts[:-2], texts[-1], texts[-2]]))
    assert texts_of(folder) == texts + other
    inputs = find_inputs([folder])
    manifest = prepare(inputs, tmp_path / "out", small_tokenizer())
    copies = ("a.jsonl.gz", "a.parquet", "b/a (1).jsonl", "hard.jsonl", "soft.jsonl")
    assert manifest.documents == 40
    assert inputs.all_left_out(manifest) == {str(folder / name): file_selection.COPY for name in copies}


def test_sources_of_a_mixture_may_not_share_a_file(tmp_path):
    for seed in (0, 1):
        write(tmp_path / "web" / f"{seed}.jsonl", jsonl(documents(40, seed)))
        prepared(tmp_path / "tokens" / str(seed), seed)
    for whole, part in (("web", "web/1.jsonl"), ("tokens/*", "tokens/1")):
        path = [{"path": tmp_path / name, "weight": 1} for name in (whole, part)]
        with pytest.raises(UserError, match="hold the same data"):
            open_corpus(config_for(tmp_path, path), small_tokenizer())


def test_prepared_folders_are_read_together_and_the_rest_is_named(tmp_path):
    data = tmp_path / "data"
    for seed, name in enumerate(("code", "train", "valid")):
        prepared(data / name, seed)
    (data / "web").symlink_to(data / "code")
    shards = [f"{data}/{name}/shard-00000.bin" for name in ("code", "train")]
    assert [shard.path for shard in open_token_source(str(data)).shards] == shards
    write(data / "more.jsonl", jsonl(documents(40, 9)))
    assert [shard.path for shard in open_token_source(f"{data}/*").shards] == shards
    said = "\n".join(open_corpus(config_for(tmp_path, data / "*")).describe(8))
    assert all(f"{data}/{name}" in said for name in ("more.jsonl", "valid", "web/shard-00000.bin"))
    said = "\n".join(open_corpus(config_for(tmp_path, data)).describe(8))
    assert f"{file_selection.TOKENS}: {data}/code, {data}/train" in said


@pytest.mark.parametrize("lost", ["shard-00001.*", "shard-*", "shard-00000.idx"])
def test_missing_shards_are_an_error_by_any_name(tmp_path, lost):
    folder = shutil.copytree(FIXTURE, tmp_path / "data" / "a")
    for file in folder.glob(lost):
        file.unlink()
    names = ["data", "data/*", "data/a", "data/a/*", "data/a/manifest.json"] + ["data/*/*.bin"] * (lost != "shard-*")
    for name in names:
        with pytest.raises(UserError, match=r"cannot read .*shard-0000.*copy or prepare it again"):
            open_token_source(str(tmp_path / name))


def test_megatron_shards_need_their_index_and_may_lie_beside_another_manifest(tmp_path):
    for name, token in (("a", 3), ("b", 4)):
        write_shard(tmp_path / name, [[token] * 9])
    write(tmp_path / "manifest.json", json.dumps({"files": 2}))
    assert len(open_token_source(str(tmp_path)).shards) == 2
    (tmp_path / "b.idx").unlink()
    with pytest.raises(UserError, match=r"b\.idx is missing"):
        open_token_source(str(tmp_path))
