"""Hub names, against a stand-in for the hub's client."""

import fnmatch
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

import megatrain
from megatrain.errors import TemporaryError, UserError
from megatrain.hub import hub_name
from tests.hf.oracle import IDS, edit_config, theirs, worst_error
from tests.infer.models import letters, refusal, result


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `owner/model`, and returns it with the cache that its files are fetched into."""
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    theirs().save_pretrained(remote)
    letters().save(remote)
    for name in ("pytorch_model.bin", "modeling_deepseek.py"):
        (remote / name).write_text("unwanted")

    def model_info(name, timeout):
        if name != "owner/model":
            raise ValueError("404 Client Error")

    def snapshot_download(name, allow_patterns, local_files_only):
        if name != "owner/model" or (local_files_only and not cache.exists()):
            raise FileNotFoundError("not in the cache")
        cache.mkdir(exist_ok=True)
        for file in [] if local_files_only else remote.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy2(file, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return remote, cache


def test_a_hub_name_is_a_model(hub, capsys):
    assert worst_error(megatrain.load("owner/model")(IDS).logits, theirs()(IDS).logits) < 1e-5
    assert {"pytorch_model.bin", "modeling_deepseek.py"}.isdisjoint(file.name for file in hub[1].iterdir())
    assert len(result(capsys, "generate", "hf:owner/model", "--prompt", "a", "--max-new-tokens", 2)["token_ids"]) == 2
    assert "owner/typo does not exist on disk" in refusal(capsys, "export", "owner/typo", "--out", "out")


def test_an_earlier_download_serves_when_the_hub_is_down(hub, monkeypatch):
    def down(name, timeout):
        raise ConnectionError("no network")

    want = megatrain.load("owner/model")(IDS).logits
    monkeypatch.setattr(huggingface_hub, "model_info", down)
    assert torch.equal(megatrain.load("owner/model")(IDS).logits, want)
    with pytest.raises(UserError, match="runs/typo does not exist on disk"):
        megatrain.load("runs/typo")


@pytest.mark.parametrize(("status", "kind"), [(503, TemporaryError), (429, TemporaryError), (401, UserError)])
def test_only_an_outage_is_worth_another_start(status, kind, hub, monkeypatch):
    def failing(name, timeout):
        error = OSError(f"{status} from the hub")
        error.response = SimpleNamespace(status_code=status)
        raise error

    monkeypatch.setattr(huggingface_hub, "model_info", failing)
    with pytest.raises(kind, match=str(status)):
        megatrain.load("owner/model")


def test_the_weights_of_another_architecture_are_not_fetched(hub):
    remote, cache = hub
    edit_config(remote, architectures=["GemmaForCausalLM"])
    with pytest.raises(UserError, match="GemmaForCausalLM"):
        megatrain.load("owner/model")
    assert [file.name for file in cache.iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    "path", ["runs/typo", "typo", "./a/b", "../a", "/a/b", "~/a", "a/b/c", "a/b/", "a/config.json"]
)
def test_a_mistyped_path_is_not_a_hub_name(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert hub_name(path) is None
    assert hub_name("hf:runs/typo") == "runs/typo"


@pytest.mark.parametrize("name", ["x" * 300, "x" * 300 + "/model"], ids=["path", "owner"])
def test_a_name_too_long_for_the_file_system_is_a_clear_error(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "too long" in refusal(capsys, "export", name, "--out", "out")
    assert "too long" in refusal(capsys, "batch", f"data.tokenizer={name}", "--step", 1)
