"""A resume starts from the run's own config, and no other experiment gets into its folder."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from benchmarks.chaos import DATA, result
from megatrain.config import load_config
from megatrain.config.loading import merge
from megatrain.train import job
from megatrain.train.resolve import read_command, resolve
from tests.recovery.runs import (
    arguments,
    at_step,
    before,
    command,
    contents,
    crash,
    events,
    resume,
    rows,
    saved,
    signal_at,
    train,
    write_config,
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def stopped(*words):
    ended = command("train", *words, faults=[signal_at(4)])
    assert ended.code == 75, ended.text


def refused(run, *words):
    was, ended = contents(run), command("train", *words)
    assert ended.code == 2 and contents(run) == was, ended.text
    return ended.text


def test_keys_that_are_not_given_keep_the_runs_values(calm, run):
    train(run, "checkpoint.every=1 checkpoint.keep=100 run.time_limit_minutes=60", signal_at(5), code=75)
    assert "train.steps=12" in resume(run, f"data.path={DATA}")
    assert saved(run) == list(range(1, 13)) and result(run)[:2] == result(calm)[:2]
    assert list(events(run, "start")[-1]["changes"]) == ["run.time_limit_minutes"]


def test_a_file_cannot_undo_an_override_that_keeps_checkpoints(run):
    file = write_config(Path("my.yaml"), run, "checkpoint.every=1 checkpoint.keep=1")
    stopped(file, "checkpoint.keep=100")
    assert "checkpoint.keep stays 100" in command("train", file, faults=[signal_at(6)]).text
    assert saved(run) == [1, 2, 3, 4, 5, 6]
    assert command("train", file, "checkpoint.keep=1").code == 0 and saved(run) == [12]


def test_a_layout_is_kept_for_as_long_as_it_suits_the_ranks(killed):
    config = killed / "config.yaml"
    config.write_text(config.read_text().replace("  pp: 1", "  pp: 2").replace("zero_stage: 1", "zero_stage: 2"))
    for ranks, pp in ((2, 2), (1, 1)):
        layout = resolve(read_command([f"run.dir={killed}"]), print, ranks).config.parallel
        assert (layout.pp, layout.zero_stage) == (pp, load_config([str(config)]).parallel.zero_stage)


@pytest.mark.parametrize("route", ["saved config", "own file", "base"])
@pytest.mark.parametrize("change", [[], ["train.steps=13"], ["optimizer.lr=1e-4", "run.allow_changes=true"]])
def test_a_copied_or_inherited_folder_is_refused(route, change, first_run):
    file, run = first_run
    if route == "base":
        Path("second.yaml").write_text(f"base: {file}\n")
    else:
        shutil.copy(run / "config.yaml" if route == "saved config" else file, "second.yaml")
    assert f"holds the run of {file}" in refused(run, "second.yaml", *change)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    stopped(file := write_config(folder / "first.yaml", folder / "run"))
    return file, folder / "run"


def test_a_default_folder_is_not_shared_by_files_of_one_name_or_by_other_settings():
    first, second = (write_config(Path(name, "my.yaml")) for name in "ab")
    stopped(first, "optimizer.lr=5e-3")
    assert "holds the run of" in refused(Path("runs/my"), second, "optimizer.lr=5e-3")
    assert "optimizer.lr: was 0.005, now 0.002" in refused(Path("runs/my"), first)
    assert command("train", first, "optimizer.lr=5e-3").code == 0


def test_another_preset_is_another_run_and_the_same_one_is_not(killed):
    assert "model.index_topk: was None" in refused(killed, "tiny-frontier", f"run.dir={killed}")
    assert command("train", "tiny", f"run.dir={killed}").code == 0 and saved(killed)[-1] == 12


def test_the_same_command_resumes_in_a_moved_or_copied_project_and_under_a_new_name(monkeypatch):
    stopped(write_config(Path("my.yaml"), "runs/a"))
    here = Path.cwd()
    copy, was = shutil.copytree(here, here.with_name("copy")), contents(here)
    monkeypatch.chdir(copy)
    assert "resumed runs/a at step 4" in command("train", "my.yaml", "train.log_every=2").text
    assert contents(here) == was
    monkeypatch.chdir(moved := here.rename(here.with_name("moved")))
    Path("my.yaml").rename("renamed.yaml")
    assert "resumed runs/a at step 4" in command("train", "renamed.yaml").text
    ids = [json.loads((folder / "runs/a/run.json").read_text())["ids"] for folder in (moved, copy)]
    assert ids[0] == ids[1][:1] and len(set(ids[1])) == 2


@pytest.mark.parametrize(
    "inside", ["", "config.yaml", "checkpoints/step-00000004", "checkpoints/step-00000008/config.yaml"]
)
def test_a_copied_runs_configs_mean_the_copy(calm, killed, inside):
    was = contents(calm)
    ended = command("train", killed / inside)
    assert ended.code == 0 and ("train.resume_from" in ended.text) == inside.endswith("4")
    assert contents(calm) == was and result(killed)[:2] == result(calm)[:2]


def test_a_checkpoints_config_in_a_new_folder_says_that_it_brings_no_weights(calm):
    checkpoint = calm / "checkpoints" / "step-00000008"
    text = command("train", checkpoint / "config.yaml", "run.dir=new", "train.steps=1").text
    assert "random weights" in text and f"train.resume_from={checkpoint}" in text


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: "\n".join(
            json.dumps(json.loads(r), separators=(",", ":"), sort_keys=True) for r in text.splitlines()[:8]
        ).encode(),
    ],
    ids=["CRLF and BOM", "compact, sorted, no last line end"],
)
def test_metrics_that_were_saved_by_another_program_are_kept(calm, killed, resave):
    file = killed / "metrics.jsonl"
    file.write_bytes(resave(file.read_text()))
    resume(killed)
    kept = [json.loads(line) for line in file.read_bytes().splitlines()]
    assert [(row["step"], row["loss"]) for row in kept] == [(row["step"], row["loss"]) for row in rows(calm)]


def test_metrics_that_are_no_longer_rows_are_set_aside(killed):
    (killed / "metrics.jsonl").write_text(text := json.dumps(rows(killed), indent=2))
    resume(killed)
    assert [file.read_text() for file in killed.glob("metrics-unreadable-*")] == [text]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("run.dir=~nobody-here/a", "try ~/nobody-here/a"),
        ("train.init_from=~nobody-here/a", "try ~/nobody-here/a"),
        ("train.resume_from=~nobody-here/a", "try ~/nobody-here/a"),
        (f"run.dir={'x' * 300}", "name too long"),
        ("train.steps=9e18", "try fewer steps"),
    ],
)
def test_an_impossible_value_is_named(run, key, message):
    ended = command("train", *arguments(run, ""), key)
    assert ended.code == 2 and message in ended.text and not run.exists()


def test_a_start_that_another_job_overtakes_changes_nothing_and_can_be_repeated(calm, run):
    overtake = before(job, "lock_run", lambda *_: shutil.copytree(calm, run))
    assert "another job has just trained" in train(run, "checkpoint.keep=1 train.steps=13", overtake, code=69)
    assert saved(run) == [4, 8, 12]


def test_a_run_that_has_no_checkpoint_yet_remembers_its_file(run):
    file = write_config(Path("my.yaml"), run)
    assert command("train", file, faults=[at_step(3, crash)]).code == 1
    resume(run, faults=[signal_at(4)], code=75)
    assert command("train", file).code == 0


def test_a_file_cannot_lower_keep_while_there_are_still_few_checkpoints(run):
    file = write_config(Path("my.yaml"), run, "checkpoint.every=2 checkpoint.keep=3")
    stopped(file, "checkpoint.keep=100")
    early = saved(run)
    assert len(early) <= 3 and command("train", file).code == 0
    assert set(early) < set(saved(run))


def edit_saved_config(run, **sections):
    tree = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(yaml.safe_dump(merge(tree, sections)))


def test_naming_the_folder_resumes_on_other_ranks_and_without_the_last_time_limit(calm, run):
    train(run, "run.time_limit_minutes=60", signal_at(4), code=75)
    edit_saved_config(run, parallel={"pp": 2})
    assert resolve(read_command([str(run)]), print, ranks=2).config.parallel.pp == 2
    ended = command("train", run)
    assert ended.code == 0 and result(run)[:2] == result(calm)[:2], ended.text
    assert list(events(run, "start")[-1]["changes"]) == ["run.time_limit_minutes"]


def test_naming_an_old_checkpoint_does_not_bring_back_its_settings(run):
    train(run, "checkpoint.milestone_every=2", signal_at(2), code=75)
    resume(run, "train.steps=14", faults=[signal_at(6)], code=75)
    assert command("train", run / "checkpoints" / "step-00000002").code == 0
    assert saved(run)[-1] == 14


def test_a_run_from_other_weights_keeps_a_layout_that_suits_their_shape(run, tmp_path):
    train(tmp_path / "source", "model.n_routed_experts=6 train.steps=1")
    train(run, f"train.init_from={tmp_path / 'source'} train.global_batch_size=6", signal_at(2), code=75)
    edit_saved_config(run, parallel={"ep": 3})  # which the default model's 8 experts do not allow
    for words in ([f"run.dir={run}"], [str(run)]):
        assert resolve(read_command(words), print, ranks=3).config.parallel.ep == 3


def test_a_kept_value_that_contradicts_a_given_one_is_named_with_its_default(run):
    train(run, "optimizer.schedule=wsd optimizer.decay_steps=3", signal_at(4), code=75)
    keys = ["optimizer.schedule=cosine", "run.allow_changes=true"]
    advice = refused(run, f"run.dir={run}", *keys).partition("to drop them, give ")[2].split()
    assert "optimizer.decay_steps=null" in advice
    resume(run, *keys, *advice)


def test_batch_is_not_stopped_by_another_run_in_the_default_folder():
    words = arguments("unused", "")[1:]
    other = [*words, f"data.path={DATA}/shard-00001", "--step", 2, "--json"]
    alone = command("batch", *other)
    stopped(*words)
    ended = command("batch", *other)
    assert ended.code == 0 and "holds another run" in ended.text, ended.text
    assert ended.text.splitlines()[-1] == alone.text.splitlines()[-1]
    assert command("batch", "runs/tiny", *other).code == 2


def test_two_places_to_start_from_are_refused(calm, run):
    ended = command("train", f"run.dir={run}", f"train.init_from={calm}", f"train.resume_from={calm}")
    assert ended.code == 2 and "two places to start from" in ended.text and not run.exists()


def test_a_start_after_one_that_logged_no_step_names_the_values_that_it_drops(run):
    train(run, "checkpoint.keep=100", at_step(1, crash), code=1)
    assert "It does not keep checkpoint.keep=100\n" in train(run, "", at_step(1, crash), code=1)
    assert "does not keep" not in train(run, "", at_step(1, crash), code=1)


def test_a_start_after_one_that_saved_nothing_names_the_values_that_it_keeps(run):
    train(run, "checkpoint.keep=100", at_step(3, crash), code=1)
    assert "keeping the run's checkpoint.keep=100" in train(run)
