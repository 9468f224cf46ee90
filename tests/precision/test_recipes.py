"""A recipe is its entry in the table: no code knows it by name, and kernels that lack its formats refuse it."""

import ast
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import megatrain
from megatrain.errors import UserError
from megatrain.precision.transfer import fields_of
from megatrain.recipes import BF16, MXFP4, RECIPES, Format
from tests.precision.layers import activations, new_linear, new_precision
from tests.quant.oracle import rounded
from tests.small import new_trainer, relative_error, share, small_config

PACKAGE = Path(megatrain.__file__).parent
IN_32 = Format("e4m3", (1, 32), "fp32")


def comparisons_of_a_name(source):
    """Lines that compare, match or search a recipe's name. `fp32` and the like also name other things."""
    only_recipes = set(RECIPES) - {"fp32", "bf16", "fp8"}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
        elif isinstance(node, ast.Match):
            sides = [node.subject, *(case.pattern for case in node.cases)]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith"):
            sides = [node.func.value, *node.args]
        else:
            continue
        parts = [part for side in sides for part in ast.walk(side)]
        words = {part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)}
        names_it = any(
            ast.unparse(side).rstrip(")").endswith(("recipe", "recipe.name", "formats.name", "options.precision"))
            for side in sides
        )
        if words & only_recipes or (names_it and any(word and word in name for word in words for name in RECIPES)):
            yield node.lineno


def test_no_code_compares_the_name_of_a_recipe():
    for line in ('c.precision.recipe == "fp8"', 'recipe in ("fp32", "bf16")', '"fp4" in recipe', 'x != "fp4_qat"'):
        assert list(comparisons_of_a_name(line)) == [1]
    found = [
        f"{path.relative_to(PACKAGE)}:{line}"
        for path in PACKAGE.rglob("*.py")
        if path != PACKAGE / "recipes.py"
        for line in comparisons_of_a_name(path.read_text())
    ]
    assert found == []


def test_a_new_entry_is_offered_and_planned_with_no_other_change():
    program = """
import contextlib, dataclasses, io, json
from megatrain.recipes import RECIPES
RECIPES["twin"] = dataclasses.replace(RECIPES["bf16"], name="twin")
from megatrain.cli import main

def output(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(list(arguments)) == 0
    return out.getvalue()

def plan(recipe):
    return output("plan", "tiny", "--gpus", "2", "--json", f"precision.recipe={recipe}").replace(recipe, "?")

assert "|twin" in output("eval", "--help")
assert plan("twin") == plan("bf16") != plan("fp8")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_trainer_follows_the_entry_and_not_its_name(monkeypatch):
    def losses(recipe):
        trainer = new_trainer(small_config(f"precision.recipe={recipe}", "model.num_hidden_layers=2"))
        return trainer.forward_backward(share(trainer)).losses

    in_bf16, in_fp8 = losses("bf16"), losses("fp8")
    monkeypatch.setitem(RECIPES, "fp4_qat", replace(RECIPES["bf16"], name="fp4_qat"))
    monkeypatch.setitem(RECIPES, "fp32", replace(RECIPES["fp8"], name="fp32"))
    assert not torch.equal(in_bf16, in_fp8)
    assert torch.equal(losses("fp4_qat"), in_bf16) and torch.equal(losses("fp32"), in_fp8)


def test_each_operand_has_the_blocks_of_its_own_format(monkeypatch):
    in_64 = Format("e4m3", (1, 64), "fp32")
    recipe = replace(RECIPES["fp8"], activations=IN_32, weights=IN_32, expert_weights=IN_32, gradients=in_64)
    monkeypatch.setitem(RECIPES, "fp8", recipe)
    precision = new_precision("fp8", power_of_two_scales=False)  # so that every value depends on its block
    layer, x = new_linear(precision, 100, 70), activations(precision, 150, 100)
    weight, grad = layer.weight.detach(), activations(precision, 150, 70).detach()
    y = layer(x)
    y.backward(grad)

    def tiles(matrix, *block):
        return rounded(matrix.detach(), block, False)

    assert relative_error(y, tiles(x, 1, 32) @ tiles(weight, 1, 32).T) < 2**-8
    assert relative_error(x.grad, tiles(grad, 1, 64) @ tiles(weight, 32, 1)) < 2**-8
    assert relative_error(layer.weight.grad, tiles(grad, 64, 1).T @ tiles(x, 32, 1)) < 1e-6
    for format in (IN_32, in_64):  # what is sent to another rank, and what the planner counts for it
        assert sum(field.nbytes for field in fields_of(precision.kernels, x, format)) == format.nbytes(150, 100)


@pytest.mark.parametrize(
    ("base", "formats", "backend", "refusal"),
    [
        (
            "fp8",
            {"weights": Format("e4m3", (1, 16), "e8m0")},
            "auto",
            "no weights in E4M3 in 1 × 16 blocks with E8M0 scales",
        ),
        ("fp8", {"gradients": Format("e5m2", (1, 128), "fp32")}, "torch", "no gradients in E5M2"),
        ("fp8", {"gradients": BF16}, "auto", "no gradients in BF16"),
        ("bf16", {"expert_weights": MXFP4}, "auto", "no routed experts' weights in E2M1"),
        ("fp8", {"activations": IN_32}, "triton", "Triton kernels have no activations in E4M3 in 1 × 32"),
    ],
)
def test_kernels_refuse_a_format_that_they_lack(base, formats, backend, refusal, monkeypatch):
    monkeypatch.setitem(RECIPES, base, replace(RECIPES[base], **formats))
    with pytest.raises(UserError, match=refusal):
        new_precision(base, backend)
