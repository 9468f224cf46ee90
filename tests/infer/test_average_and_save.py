import resource
import shutil

import pytest
import torch

import megatrain
from megatrain.errors import UserError
from megatrain.hf import shards
from megatrain.infer.saved import open_model
from tests.infer.models import save_model
from tests.ranks import run_ranks
from tests.recovery.runs import command, train
from tests.small import ENGRAM


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    train(run, f"train.steps=3 checkpoint.every=1 checkpoint.keep=3 {ENGRAM} model.engram_layers=[0]")
    return sorted((run / "checkpoints").iterdir())


def weights(path):
    return megatrain.load(path).state_dict()


def test_the_mean_is_that_of_the_loaded_models(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "CHUNK_VALUES", 1)
    megatrain.save(megatrain.load(checkpoints[1]), tmp_path / "second")
    models = checkpoints[0], tmp_path / "second", checkpoints[2]
    for _ in range(2):  # the same command may replace its own result
        assert command("average", *models, "--out", tmp_path / "mean").code == 0
    each = [weights(path) for path in checkpoints]
    assert not torch.equal(each[0]["norm.weight"], each[2]["norm.weight"])
    for name, mean in weights(tmp_path / "mean").items():
        assert torch.equal(mean, (sum(one[name].double() for one in each) / 3).float()), name
    assert open_model(tmp_path / "mean").trained_on == open_model(checkpoints[0]).trained_on
    assert "export of another model" in command("average", *models[:2], "--out", tmp_path / "mean").text


def growth_from_small_to_large(folder):
    """The first mean loads all the code that the second needs."""
    peaks = []
    for size in ("small", "large"):
        assert command("average", *folder.glob(f"{size}*"), "--out", folder / f"mean-{size}").code == 0
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    return peaks[1] - peaks[0]


def test_memory_grows_neither_with_a_tensor_nor_with_the_number_of_folders(tmp_path):
    """The vocabulary stays the same, since a folder's config lists every id that the tokenizer does not have."""
    for size, width in (("small", 32), ("large", 512)):  # an embedding of 41 MB
        save_model(run := tmp_path / size, f"model.hidden_size={width}", "model.vocab_size=20000")
        for format in ("fp32", "bf16"):
            assert command("export", run, "--out", f"{run}-{format}", "--format", format).code == 0
    assert run_ranks(1, growth_from_small_to_large, tmp_path)[0] < 25e6


@pytest.mark.parametrize("format", ["fp32", "bf16"])  # the second gives files of the same size
def test_a_folder_that_is_replaced_while_it_is_open_is_refused(format, checkpoints, tmp_path):
    assert command("export", checkpoints[0], "--out", tmp_path, "--format", "bf16").code == 0
    opened = open_model(tmp_path)
    assert command("export", checkpoints[0], "--out", tmp_path, "--format", format).code == 0
    with pytest.raises(UserError, match="has changed while it was being read"):
        opened.tensors.read("norm.weight")


def test_what_has_no_mean_is_refused_and_nothing_is_written(checkpoints, tmp_path):
    train(tmp_path / "other", "train.steps=1 model.kv_lora_rank=12")
    model = megatrain.load(checkpoints[0])
    table = next(name for name, spec in model.spec.parameters.items() if spec.holds_ids)
    model.state_dict()[table][0] += 1
    megatrain.save(model, tmp_path / "other-ids")
    for models, message in (
        (checkpoints[:1], "give 2 to"),
        ((checkpoints[2], checkpoints[2].parents[1]), "is given twice"),
        ((checkpoints[0], tmp_path / "other"), "model.kv_lora_rank: "),
        ((checkpoints[0], tmp_path / "other-ids"), f"{table} is a table of ids"),
    ):
        ended = command("average", *models, "--out", tmp_path / "mean")
        assert ended.code == 2 and message in ended.text, ended.text
        assert not (tmp_path / "mean").exists()


def test_save_keeps_every_bit_and_replaces_only_its_own(checkpoints, tmp_path):
    model = megatrain.load(source := shutil.copytree(checkpoints[0], tmp_path / "source"))
    for _ in range(2):
        model(torch.tensor([[3, 4, 5]])).logits.square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        saved = weights(megatrain.save(model, tmp_path / "out"))
        assert all(torch.equal(saved[name], tensor) for name, tensor in model.state_dict().items())
    assert not torch.equal(saved["norm.weight"], weights(source)["norm.weight"])
    with pytest.raises(ValueError, match="export of another model"):
        megatrain.save(megatrain.load(source), tmp_path / "out")
    with pytest.raises(ValueError, match="holds something other"):
        megatrain.save(model, source)
    shutil.rmtree(source)
    with pytest.raises(ValueError, match="give tokenizer="):
        megatrain.save(model, tmp_path / "again")
    assert megatrain.save(model, tmp_path / "again", "bf16", tokenizer=checkpoints[1]).exists()
