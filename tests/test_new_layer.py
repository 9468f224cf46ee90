"""A kind of layer that is defined in one file outside the package. Only child processes import that file."""

import json
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from torch import nn

import megatrain
from megatrain.config.layout import layout_problem
from megatrain.data import load_tokenizer
from megatrain.model import Model
from megatrain.model.layers.mlp import MLP
from megatrain.optim.groups import group_shards
from megatrain.precision import Precision
from megatrain.spec.layer import LayerSpec, register_layer
from megatrain.spec.parameters import MATRICES, NOT_OPTIMIZED, Normal, ParameterSpec
from tests.manual import ROOT
from tests.ranks import run_ranks
from tests.recovery.runs import arguments, command
from tests.small import assemble, new_trainer, record_training, small_config, worst_error

LAYER = "model.layer_types=[gated_convolution,full_attention] model.convolution_channels=20 model.convolution_taps=4"
ODD = "model.convolution_channels=21 parallel.tp=2"


def with_layer(function, *args):
    import_module("examples.gated_convolution")
    return function(*args)


def record(keys):
    return record_training(small_config(*f"{LAYER} {keys}".split()))


def test_it_trains_under_tensor_pipeline_and_context_parallelism_as_on_one_process():
    (want,) = run_ranks(1, with_layer, record, "")
    got = run_ranks(8, with_layer, record, "parallel.tp=2 parallel.pp=2 parallel.cp=2 parallel.zero_stage=3")
    initial, final = assemble(want["initial"]), assemble(want["final"])
    own = [name for name in initial if name.startswith("layers.2.self_attn.")]
    assert [initial[name].shape for name in own] == [(20, 4), (40, 24), (24, 20)]
    assert not any(torch.equal(initial[name], final[name]) for name in own)
    assert worst_error(assemble(*(rank["initial"] for rank in got)), initial)[0] == 0
    for step, grads in enumerate(want["grads"]):
        assert worst_error(assemble(*(rank["grads"][step] for rank in got)), assemble(grads))[0] < 1e-5
    assert worst_error(assemble(*(rank["final"] for rank in got)), final)[0] < 1e-5


def printed(*words):
    ended = command(*words)
    assert ended.code == 0, ended.text
    return ended.text


def use_every_command(folder):
    keys = f"{LAYER} train.steps=6 optimizer.decay_end=6 checkpoint.milestone_every=3 model.initializer_range=0.5"
    printed("train", *arguments(folder / "whole", keys))
    printed("train", *arguments(folder / "resumed", f"{keys} train.steps=3"))
    assert "at step 3" in printed("train", *arguments(folder / "resumed", keys))
    printed("export", folder / "resumed", "--out", folder / "export", "--format", "fp32")
    whole, resumed, exported = (megatrain.load(folder / name) for name in ("whole", "resumed", "export"))
    for other in (resumed, exported):
        assert worst_error(other.state_dict(), whole.state_dict())[0] == 0

    plan = json.loads(printed("plan", folder / "whole" / "config.yaml", "--gpus", 4, "parallel.tp=2", "--json"))
    assert plan["parameters"] + plan["mtp_parameters"] == sum(weight.numel() for weight in whole.parameters())
    assert plan["layouts"][0]["bytes_per_token"]["tensor"] > 0
    assert "model.convolution_channels=21" in layout_problem(small_config(*f"{LAYER} {ODD}".split()), 2)
    assert "Did you mean model.convolution_taps?" in command("plan", "model.convolution_tap=2", "--gpus", 1).text

    asked = ["--prompt", "the sea", "--max-new-tokens", 12, "--ignore-eos", "--draft-depth", 1, "--json"]
    generated = json.loads(printed("generate", folder / "resumed", *asked))["token_ids"]
    tokenizer = load_tokenizer(folder / "export")
    ids = tokenizer.encode_prompt("the sea")
    for _ in range(12):  # without a cache
        ids.append(int(whole(torch.tensor([ids])).logits[0, -1, : tokenizer.vocab_size].argmax()))
    assert generated == ids[-12:] and len(set(generated)) > 3


def test_it_is_planned_saved_resumed_exported_and_generated_from(tmp_path):
    run_ranks(1, with_layer, use_every_command, tmp_path)


def test_the_file_is_a_command_line_of_its_own():
    words = [ROOT / "examples" / "gated_convolution.py", "place", "tiny", "model.layer_types=[gated_convolution]"]
    placed = subprocess.run([sys.executable, *words, "--json"], capture_output=True, text=True, check=True)
    assert '"linear"' in placed.stdout  # a layer with a state of fixed size
    assert "no kind of layer is named gated_convolution" in command(*words[1:]).text


def test_a_kind_of_layer_that_no_block_would_have_is_refused():
    with pytest.raises(TypeError, match="no block would have Forgotten"):
        register_layer(type("Forgotten", (LayerSpec,), {}))


@pytest.mark.parametrize("missing", ["init", "group"])
def test_a_parameter_spec_needs_an_initialiser_and_an_optimizer_group(missing):
    with pytest.raises(TypeError, match=r"w has no (initialiser|optimizer group)"):
        ParameterSpec("w", (2, 2), **{"init": Normal(1), "group": MATRICES} | {missing: None})


@pytest.mark.parametrize(
    ("name", "tensor", "error"),
    [
        ("extra", nn.Parameter(torch.ones(3)), "layers.0.mlp.extra has no initialiser and no optimizer group"),
        ("extra", nn.Buffer(torch.ones(3), persistent=False), "layers.0.mlp.extra has no initialiser"),
        ("down_proj", nn.Linear(3, 3, bias=False), r"has the shape \(3, 3\), but its spec says \(24, 40\)"),
        ("down_proj", None, "the layer's module has no such tensor"),
    ],
)
def test_a_module_whose_tensors_differ_from_its_spec_is_refused(name, tensor, error, monkeypatch):
    build = MLP.__init__
    monkeypatch.setattr(MLP, "__init__", lambda layer, *args: build(layer, *args) or setattr(layer, name, tensor))
    config = small_config()
    with pytest.raises(TypeError, match=error):
        Model(config.model, Precision(config.precision, torch.device("cpu")))


def test_a_trainable_tensor_outside_every_optimizer_group_is_refused():
    trainer, name = new_trainer(small_config()), "norm.weight"
    shards, parameters = trainer.engine.shards(), trainer.model.spec.parameters
    grouped = [shard.name for group in group_shards(shards, parameters).values() for shard in group]
    assert sorted(grouped) == sorted(dict(trainer.model.named_parameters()))
    with pytest.raises(TypeError, match="has a gradient but no optimizer group"):
        group_shards(shards, parameters | {name: replace(parameters[name], group=NOT_OPTIMIZED)})


def test_a_router_deep_inside_a_layer_is_found_and_so_has_its_bias_moved():
    config = small_config()
    model = Model(config.model, Precision(config.precision, torch.device("cpu")))
    routers = dict(model.routers())
    model.layers["1"].mlp = nn.Sequential(model.layers["1"].mlp)
    assert dict(model.routers()) == routers and 1 in routers
