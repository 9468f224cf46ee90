"""The adapter runs on the stand-in, which refuses unknown arguments. Here the stand-in is held against the real source.

That matters because Transformer Engine's recipes accept unknown keywords silently.
"""

import ast
import inspect
import sys
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from tests.precision import stand_in

FILES = {
    "Linear": "pytorch/module/linear.py",
    "GroupedLinear": "pytorch/module/grouped_linear.py",
    "autocast": "pytorch/quantization.py",
    "is_fp8_block_scaling_available": "pytorch/quantization.py",
    "is_mxfp8_available": "pytorch/quantization.py",
    "MXFP8BlockScaling": "common/recipe/__init__.py",
    "Float8BlockScaling": "common/recipe/__init__.py",
}


@cache
def source(file):
    """Of the installed package, or else of the copy that `docker/install.sh dev` unpacks."""
    spec = PathFinder.find_spec("transformer_engine", [*sys.path, f"{sys.prefix}/share/transformer-engine"])
    assert spec, "run docker/install.sh dev, which fetches Transformer Engine's source"
    return ast.parse((Path(spec.origin).parent / file).read_text())


def definition(path, file=None):
    node = source(file or FILES[path.partition(".")[0]])
    for name in path.split("."):
        node = next(child for child in node.body if getattr(child, "name", None) == name)
    return node


@pytest.mark.parametrize(
    ("path", "ours"),
    [
        ("Linear.__init__", stand_in.Linear.__init__),
        ("Linear.forward", stand_in.Linear.forward),
        ("GroupedLinear.__init__", stand_in.GroupedLinear.__init__),
        ("GroupedLinear.forward", stand_in.GroupedLinear.forward),
        ("GroupedLinear.backward_dw", stand_in.GroupedLinear.backward_dw),
        ("autocast.__init__", stand_in.autocast),
        ("is_fp8_block_scaling_available", stand_in.is_fp8_block_scaling_available),
        ("is_mxfp8_available", stand_in.is_mxfp8_available),
    ],
)
def test_every_argument_exists_in_its_place_and_none_is_missing(path, ours):
    real = definition(path).args
    names = [argument.arg for argument in real.args if argument.arg != "self"]
    defaults = dict(zip(names[::-1], map(ast.unparse, real.defaults[::-1]), strict=False))
    parameters = [p for p in inspect.signature(ours).parameters.values() if p.name != "self"]
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == names[: len(positional)]
    assert set(names) - set(defaults) <= {p.name for p in parameters} <= set(names)
    assert all(defaults[p.name] == repr(p.default) for p in parameters if p.default is not p.empty)


def test_the_recipe_has_the_field_and_our_format_and_blocks():
    fields = {n.target.id: n.value for n in definition("Float8BlockScaling").body if isinstance(n, ast.AnnAssign)}
    assert set(inspect.signature(stand_in.Float8BlockScaling).parameters) <= set(fields)
    names = "fp8_format", "x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim"
    assert [ast.unparse(fields[name]) for name in names] == ["Format.E4M3", "1", "2", "1"]


def test_mxfp8s_defaults_are_e4m3_in_blocks_of_32_from_the_master_in_each_direction():
    recipe = definition("MXFP8BlockScaling")
    defaults = {n.target.id: ast.unparse(n.value) for n in recipe.body if isinstance(n, ast.AnnAssign)}
    assert defaults["fp8_format"] == "Format.E4M3" and defaults.get("enable_2d_quantization", "False") == "False"
    words = " ".join(ast.get_docstring(recipe).split())
    assert "32 consecutive values" in words and "both versions are computed from the high precision input" in words


def test_the_names_are_exported():
    imports = [node for node in source("pytorch/__init__.py").body if isinstance(node, ast.ImportFrom)]
    exported = {name.name for node in imports for name in node.names}
    assert {member.__name__ for member in stand_in.MODULES["transformer_engine.pytorch"]} <= exported


@pytest.mark.parametrize(
    ("file", "fact"),
    [
        ("linear", "lambda: weight.main_grad"),
        ("linear", "'out': main_grad if bwd_args.fuse_wgrad_accumulation else None"),
        ("linear", "fuse_wgrad_accumulation and (not bwd_args.is_first_microbatch)"),
        ("linear", "wgrad_store.put([inputmat_total, grad_output], wgrad_gemm)"),
        ("linear", "None if is_first_microbatch is None or self.is_fsdp2 else 'weight'"),
        ("linear", "weight_fp8 = bwd_args.weight_quantizer(saved_weight)"),
        ("grouped_linear", "weights[j].main_grad"),
        ("grouped_linear", "wgrad_list = main_grads"),
        ("grouped_linear", "fuse_wgrad_accumulation and (not args.is_first_microbatch)"),
        ("grouped_linear", "getattr(self, f'weight{i}')"),
        ("grouped_linear", "cache_weight = is_first_microbatch is not None"),
        ("base", "def backward_dw(self):"),
        ("base", "def is_fsdp2(self)"),
        ("_common", "self.context = queue.Queue()"),
    ],
)
def test_the_behaviour_that_the_stand_in_copies_is_still_there(file, fact):
    """If one of these fails after an upgrade, read the new source, and change the stand-in and the adapter to suit."""
    assert fact in _text(file)


@cache
def _text(module):
    """Release 2.20 keeps on `ctx` what later ones pass as `args`."""
    return ast.unparse(source(f"pytorch/module/{module}.py")).replace("(not ctx.", "(not args.")
