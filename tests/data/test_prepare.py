import errno
import gzip
import hashlib
import json
import os
import select
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from megatrain.cli import main
from megatrain.data import load_tokenizer, open_corpus
from megatrain.data.inputs import readers
from megatrain.data.inputs.find import find_inputs
from megatrain.data.prepare import folder as module
from megatrain.data.prepare import shard_writer
from megatrain.data.prepare.folder import prepare
from megatrain.data.shards.megatron import TokenShard, index_bytes
from megatrain.errors import UserError
from tests.data.corpora import config_for, contents, documents, jsonl, small_tokenizer, write

TEXTS = documents(300)


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """Several shards of several jobs each."""
    monkeypatch.setattr(module, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(shard_writer, "SAVE_SECONDS", 0)
    for patched in (module, shard_writer, readers):
        monkeypatch.setattr(patched, "BATCH_BYTES", 4000)
    write(tmp_path / "in" / "a.jsonl", jsonl([*TEXTS[:200], "", None]))
    write(tmp_path / "in" / "b.jsonl.gz", gzip.compress(jsonl(TEXTS[200:290])))
    for number, text in enumerate(TEXTS[290:]):
        write(tmp_path / "in" / f"c{number}.txt", text)
    return find_inputs([str(tmp_path / "in")])


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    out, err = capsys.readouterr()
    return stop.value.code, out, err


@pytest.fixture
def megatron(monkeypatch):
    """Megatron's module for shards. Its package calls `torch.jit.script` as it is imported, which torch 2.16 lacks."""
    monkeypatch.setattr("torch.jit.script", lambda function: function, raising=False)
    return import_module("megatron.core.datasets.indexed_dataset")


@pytest.mark.filterwarnings("ignore")
def test_megatron_reads_our_shards(tmp_path, inputs, megatron):
    manifest, tokenizer = prepare(inputs, tmp_path / "out", 400), load_tokenizer(tmp_path / "out")
    found = []
    for entry in manifest.shards:
        dataset = megatron.IndexedDataset(str(tmp_path / "out" / entry.name))
        found += [ids.tolist() for ids in dataset]
        assert dataset.document_indices.tolist() == list(range(entry.documents + 1))
        assert hashlib.sha256((tmp_path / "out" / f"{entry.name}.bin").read_bytes()).hexdigest() == entry.bin_sha256
    assert found == [[*tokenizer.encode(text), tokenizer.eos_id] for text in TEXTS]
    assert len(manifest.shards) > 2
    assert (manifest.documents, manifest.tokens, manifest.empty_documents) == (300, sum(map(len, found)), 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64, np.float32])
def test_we_read_megatrons_shards(tmp_path, dtype, megatron):
    tokenizer, builder = small_tokenizer(), megatron.IndexedDatasetBuilder(str(tmp_path / "m.1.bin"), dtype)
    for ids in map(tokenizer.encode_document, TEXTS):
        builder.add_document(ids, [2, len(ids) - 2])  # two sentences
    builder.finalize(str(tmp_path / "m.1.idx"))
    ours = open_corpus(config_for(tmp_path, write(tmp_path / "raw" / "a.jsonl", jsonl(TEXTS))), tokenizer)
    for name in ("m.1", "m.1.bin", "m.1.idx", "*.idx", "."):
        theirs = open_corpus(config_for(tmp_path, tmp_path / name), tokenizer)
        assert np.array_equal(theirs.train(range(50)), ours.train(range(50)))
        assert np.array_equal(theirs.validation(range(10)), ours.validation(range(10)))


def test_offsets_pass_the_range_of_int32(tmp_path):
    lengths = write(tmp_path / "lengths", np.full(3, 2**29, "<i4").tobytes())
    index = write(tmp_path / "big.idx", b"".join(index_bytes(lengths, np.dtype("<i4"))))
    assert np.fromfile(index, "<i8", 3, offset=34 + 12).tolist() == [0, 2147483648, 4294967296]
    os.truncate(write(tmp_path / "big.bin", b""), 3 << 31)
    shard = TokenShard.open(str(tmp_path / "big"))
    assert (shard.tokens, shard.boundary(2**29 + 1)) == (3 << 29, 2**30)


def test_ids_past_65535_are_kept(tmp_path):
    import tokenizers

    words = {"</s>": 0, **{f"w{i}": i for i in range(1, 65537)}}
    big = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "</s>"))
    tokenizer = load_tokenizer(write(tmp_path / "big.json", big.to_str()))
    prepare(find_inputs([write(tmp_path / "a.txt", "w65536")]), tmp_path / "out", tokenizer)
    assert np.fromfile(tmp_path / "out" / "shard-00000.bin", "<i4").tolist() == [65536, 0]
    with pytest.raises(UserError, match="gives its separator"):
        prepare(find_inputs([write(tmp_path / "b.txt", "unknown")]), tmp_path / "other", tokenizer)


def test_workers_and_array_tasks_do_not_change_the_output(tmp_path, inputs):
    prepare(inputs, tmp_path / "one", 400, workers=1)
    prepare(inputs, tmp_path / "three", 400, workers=3)
    done = [prepare(inputs, tmp_path / "array", 400, task=task, tasks=3) is not None for task in (2, 0, 1)]
    assert done == [False, False, True]
    assert contents(tmp_path / "one") == contents(tmp_path / "three") == contents(tmp_path / "array")


def stop_after(calls):
    remaining = list(range(calls))
    return lambda *_: remaining.pop()


def test_a_stop_anywhere_loses_no_saved_work_and_is_never_taken_for_the_whole(tmp_path, inputs):
    calls = []
    shards = prepare(inputs, tmp_path / "whole", small_tokenizer(), progress=lambda *call: calls.append(call)).shards
    for stop in range(1, len(calls), 3):
        out = tmp_path / f"out{stop}"
        with pytest.raises(IndexError):
            prepare(inputs, out, small_tokenizer(), progress=stop_after(stop))
        with pytest.raises(UserError, match="not completely prepared"):
            open_corpus(config_for(tmp_path, out))
        for torn in out.glob("unfinished/*.tokens"):
            if not torn.with_suffix(".index").exists():
                write(torn, torn.read_bytes() + b"half a write")
        prepare(inputs, out, small_tokenizer(), progress=stop_after(len(calls) - stop + len(shards)))
        assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.parametrize("stop_at", ["shard-00001.idx", "manifest.json"])
def test_a_stop_while_publishing_is_repaired_without_tokenizing_again(tmp_path, inputs, monkeypatch, stop_at):
    prepare(inputs, tmp_path / "whole", small_tokenizer())
    move = Path.replace
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda a, b: 1 / 0 if b == tmp_path / "out" / stop_at else move(a, b))
        prepare(inputs, tmp_path / "out", small_tokenizer())
    with pytest.raises(UserError, match="not completely prepared"):
        open_corpus(config_for(tmp_path, tmp_path / "out" / "*.bin"))
    prepare(inputs, tmp_path / "out", small_tokenizer(), progress=stop_after(0))
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_preparing_into_the_folder_of_the_inputs_deletes_and_replaces_none_of_them(tmp_path, capsys):
    corpus = tmp_path / "corpus"
    write(corpus / "shard-00.jsonl", jsonl(TEXTS[:200]))
    write(corpus / "shard-01.jsonl", jsonl(TEXTS[200:]) + b"{")
    command = ("prepare", corpus, "--out", corpus, "--vocab-size", 400)
    assert run(capsys, *command)[0] == 2
    write(corpus / "shard-01.jsonl", jsonl(TEXTS[200:]))
    theirs = write(corpus / "shard-00000.bin", "the user's")
    assert "would be overwritten" in run(capsys, *command)[2] and theirs.read_text() == "the user's"
    theirs.rename(corpus / "shard-notes")
    assert "300 documents" in run(capsys, *command)[1] and "checksums match" in run(capsys, *command)[1]
    error = run(capsys, *command[:-1], 500)[2]
    assert "choose another --out" in error and "delete" not in error
    kept = [(corpus / name).read_bytes() for name in ("shard-00.jsonl", "shard-01.jsonl", "shard-notes")]
    assert kept == [jsonl(TEXTS[:200]), jsonl(TEXTS[200:]), b"the user's"]


@pytest.mark.parametrize("out", [".", "tokens"])
@pytest.mark.parametrize("pattern", ["*", "**"])
def test_a_glob_that_covers_the_output_never_reads_it(tmp_path, inputs, pattern, out):
    folder, out = tmp_path / "in", tmp_path / "in" / out
    with pytest.raises(IndexError):
        prepare(inputs, out, 400, progress=stop_after(3))
    for _ in ("unfinished", "finished"):
        for names in ([folder / pattern], sorted(folder.glob("[!.]*"))):
            assert find_inputs(names).key == inputs.key
        assert prepare(inputs, out, 400).documents == 300


@pytest.mark.parametrize("name", ["unfinished/draft.txt", "manifest.json", "tokenizer.json", "shard-00007.idx"])
def test_a_folder_with_a_name_that_we_need_is_refused_and_left_alone(tmp_path, inputs, name):
    write(tmp_path / "out" / name, "{}")
    with pytest.raises(UserError, match="would be overwritten"):
        prepare(inputs, tmp_path / "out", small_tokenizer())
    assert [file for file in (tmp_path / "out").rglob("*") if file.is_file()] == [tmp_path / "out" / name]


def test_work_that_the_last_release_left_unfinished_is_no_obstacle(tmp_path, inputs):
    for name in (".megatrain", "unfinished/0123456789abcdef.tokens", "unfinished/0123456789abcdef.state"):
        write(tmp_path / "out" / name, "")
    assert prepare(inputs, tmp_path / "out", small_tokenizer()).documents == 300
    assert not (tmp_path / "out" / "unfinished").exists()


def test_inputs_are_known_by_their_content_and_not_by_dates_or_place(tmp_path, inputs):
    def again(folder, calls):
        return prepare(find_inputs([folder]), tmp_path / "out", small_tokenizer(), progress=calls)

    whole = []
    expected = prepare(inputs, tmp_path / "whole", small_tokenizer(), progress=lambda *call: whole.append(call))
    with pytest.raises(IndexError):
        again(tmp_path / "in", stop_after(len(whole) - 3))
    for file in (tmp_path / "in").iterdir():
        os.utime(file, (1, 1))
    # No more than the last few steps are left, and one report for each shard that is found to be whole.
    assert again(tmp_path / "in", stop_after(3 + len(expected.shards))).shards == expected.shards
    moved = shutil.copytree(tmp_path / "in", tmp_path / "moved")
    assert again(moved, lambda *_: None).shards == expected.shards
    write(moved / "a.jsonl", (moved / "a.jsonl").read_bytes().replace(b"0.150 ", b"0.15x "))
    with pytest.raises(UserError, match="other inputs"):
        again(moved, lambda *_: None)


def test_a_full_disk_is_reported_and_loses_no_saved_work(tmp_path, inputs, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    config = config_for(tmp_path, tmp_path / "in")
    for module_, name, tokenizer in ((os, "fsync", None), (shard_writer, "write_atomically", small_tokenizer())):
        with monkeypatch.context() as patch, pytest.raises(UserError, match=r"cannot write to .*No space left"):
            patch.setattr(module_, name, full)
            open_corpus(config, tokenizer)
    fresh = open_corpus(config_for(tmp_path / "fresh", tmp_path / "in"), small_tokenizer())
    assert open_corpus(config, small_tokenizer()).identity(8) == fresh.identity(8)


def test_tokens_that_the_tokenizer_does_not_know_are_reported(tmp_path, capsys):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "<unk>": 1, "known": 2}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer, path = (
        write(tmp_path / "t.json", words.to_str()),
        write(tmp_path / "a.jsonl", jsonl(["known 日本 known"] * 99)),
    )
    said = "99 tokens (25.0%) are unknown"
    assert said in run(capsys, "prepare", path, "--out", tmp_path / "out", "--tokenizer", tokenizer)[1]
    assert said in open_corpus(config_for(tmp_path, tmp_path / "out")).describe(8)[1]


def test_workers_end_with_a_killed_parent_and_free_its_lock(tmp_path):
    path, out = write(tmp_path / "a.jsonl", jsonl(TEXTS)), tmp_path / "out"
    script = (
        "import os, sys, pathlib; from megatrain.data.prepare.folder import prepare;"
        "from megatrain.data.inputs.find import find_inputs;"
        "prepare(find_inputs(sys.argv[1:2]), pathlib.Path(sys.argv[2]), 400, workers=2,"
        "progress=lambda _, done, total: done and os.kill(os.getpid(), 9))"
    )
    with subprocess.Popen([sys.executable, "-c", script, path, out], stdout=subprocess.PIPE) as process:
        # The pipe ends only when every worker has gone.
        assert select.select([process.stdout], [], [], 120)[0] and process.wait() == -9
    assert prepare(find_inputs([path]), out, 400).documents == 300


def test_a_corrected_file_is_read_again(tmp_path, inputs):
    broken = write(tmp_path / "in" / "d.jsonl", jsonl(["old"]) + b"{")
    with pytest.raises(UserError, match=r"d\.jsonl, line 2"):
        prepare(find_inputs([tmp_path / "in"]), tmp_path / "out", small_tokenizer(), workers=2)
    write(broken, jsonl(["new"]))
    for name in ("out", "fresh"):
        prepare(find_inputs([tmp_path / "in"]), tmp_path / name, small_tokenizer())
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_file_that_changes_meanwhile_is_refused(tmp_path, inputs):
    write(tmp_path / "in" / "c0.txt", "other")
    with pytest.raises(UserError, match=r"c0\.txt changed"):
        prepare(inputs, tmp_path / "out", small_tokenizer())


def test_the_command_reports_repeats_and_overwrites_nothing(tmp_path, inputs, capsys):
    out = tmp_path / "in" / "tokens"
    command = ("prepare", tmp_path / "in", "--out", out)
    code, printed, _ = run(capsys, *command, "--json")
    assert (code, json.loads(printed)["documents"]) == (0, 300)
    assert "left out 2 empty" in json.loads(printed)["notes"][0]
    before = contents(out)
    assert "checksums match" in run(capsys, *command)[1]
    small_tokenizer().save(tmp_path / "model")
    for arguments, message in [
        ((*command, "--vocab-size", 400), "holds data from other inputs"),
        ((*command, "--vocab-size", 100), "260 to"),
        ((*command, "--vocab-size", 400, "--tokenizer", out), "only one"),
        ((*command, "--task", 2, "--tasks", 2), "from 0 to 1"),
        ((*command[:3], tmp_path / "model"), "would be overwritten"),
        ((*command[:3], tmp_path / "in" / "c0.txt"), "cannot write"),
        (("prepare", write(tmp_path / "none.jsonl", jsonl([""])), "--out", tmp_path / "a"), "no text"),
        (("prepare", tmp_path / "none.jsonl", "--out", tmp_path / "a", "--tokenizer", out), "no text"),
    ]:
        code, printed, error = run(capsys, *arguments)
        assert (code, printed) == (2, "") and message in error
    assert contents(out) == before


def test_the_slurm_script_gives_each_task_its_share(tmp_path):
    script, path = Path(__file__).parents[2] / "launch" / "prepare.sbatch", write(tmp_path / "a b.jsonl", jsonl(TEXTS))
    array = {"SLURM_ARRAY_TASK_MIN": "1", "SLURM_ARRAY_TASK_COUNT": "2"}
    environment = os.environ | array | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for task, whole in (("2", False), ("1", True)):
        command = ["bash", script, path, "--out", tmp_path / "out"]
        subprocess.run(command, env=environment | {"SLURM_ARRAY_TASK_ID": task}, check=True)
        assert (tmp_path / "out" / "manifest.json").exists() == whole


def test_batch_prints_what_a_step_trains_on(tmp_path, capsys):
    from megatrain.config.loading import to_yaml

    path = write(tmp_path / "a.jsonl", jsonl(["\x1b[2J" + text for text in documents(300, words=3)]))
    config = config_for(tmp_path, path, "train.steps=9", "train.batch_ramp={start: 4, increment: 4, every: 2}")
    corpus = open_corpus(config, small_tokenizer())
    expected = corpus.train(range(16, 24)).tolist()
    corpus.tokenizer.save(tmp_path / "run")
    write(tmp_path / "run" / "config.yaml", to_yaml(config))
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    samples = json.loads(run(capsys, "batch", moved, "--step", 4, "--json")[1])["samples"]
    assert [sample["tokens"] for sample in samples] == expected
    for sample in samples:
        assert np.fromfile(f"{sample['shard']}.bin", "<u2")[sample["offset"]] == sample["tokens"][0]
    printed = run(capsys, "batch", moved, "--step", 4)[1]
    assert printed.count("=== sample") == 8 and "</s>\\x1b[2J" in printed and "\x1b" not in printed
    assert run(capsys, "batch", moved, "--step", 10)[0] == 2
    assert run(capsys, "batch", moved, "train.steps=10", "--step", 10)[0] == 0


@pytest.mark.parametrize(("separator", "documents", "noted"), [("\\n\\n", 3, False), ("<|end|>", 2, True)])
def test_a_separator_that_divides_nothing_is_reported(separator, documents, noted, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("one\n\ntwo")
    (tmp_path / "b.txt").write_text("three")
    with pytest.raises(SystemExit, match="0"):
        main(["prepare", f"{tmp_path}/*.txt", "--out", f"{tmp_path}/out", "--split-on", separator])
    out, err = capsys.readouterr()
    assert f"{documents} documents" in out and ("divides no text" in out) == noted
    assert err.endswith("tokenizing: 100%\n")
