"""`train.tokens`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.config import load_config
from megatrain.errors import UserError
from megatrain.train.resolve import read_command, resolve
from tests.recovery.runs import arguments, command


def steps_of(*words):
    return resolve(read_command(words), print, anew=True).config.train.steps


@given(st.integers(1, 5000), st.integers(1, 5), st.integers(1, 7))
def test_the_last_step_is_the_first_that_reaches_the_budget(tokens, start, every):
    ramp = f"train.batch_ramp={{start: {start}, increment: 1, every: {every}}}"
    read, steps = 0, 0
    while read < tokens:
        read += 8 * min(start + steps // every, 6)
        steps += 1
    assert steps_of(f"train.tokens={tokens}", "data.seq_len=8", "train.global_batch_size=6", ramp) == steps


@pytest.mark.parametrize("text", ["1.5B", "1500m", "1.5e9", "1,500,000,000", "0.0015 T"])
def test_spellings(text):
    assert load_config([f"train.tokens={text}"]).train.tokens == 1_500_000_000


def test_the_later_of_steps_and_tokens_counts(tmp_path):
    (file := tmp_path / "my.yaml").write_text("base: tiny\ntrain: {tokens: 10240}\ndata: {seq_len: 128}")
    assert (steps_of(str(file)), steps_of(str(file), "train.steps=7")) == (10, 7)
    with pytest.raises(UserError, match="give one of them"):
        steps_of("train.steps=7", "train.tokens=1M")
    file.write_text("base: tiny\ntrain: {tokens: 10240, steps: 7}\ndata: {seq_len: 128}")
    with pytest.raises(UserError, match=r"takes 10 steps, but train\.steps is 7"):
        steps_of(str(file))


def test_a_branch_with_another_batch_size_counts_what_was_trained(tmp_path):
    keys = [
        key for key in arguments(tmp_path / "a", "data.seq_len=16 train.global_batch_size=2") if ".steps" not in key
    ]
    assert command("train", *keys, "train.tokens=90").code == 0
    assert "is finished, at step 3" in command("train", tmp_path / "a").text
    branch = f"train.resume_from={tmp_path / 'a'}", f"run.dir={tmp_path / 'b'}", "train.global_batch_size=4"
    assert command("train", *branch, "train.tokens=224").code == 0
    last = json.loads((tmp_path / "b/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["tokens"]) == (5, 224)
    halved = read_command([str(tmp_path / "b"), "data.seq_len=8"])
    assert resolve(halved, print).config.train.steps == 9  # 14 of 28 sequences are left, in batches of 4
