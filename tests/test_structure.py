"""Rules of docs/architecture.md that hold for the source as a whole."""

import ast
import re
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter

import grimp
import pytest

from tests.manual import ROOT

SOURCES = {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in ROOT.glob("megatrain/**/*.py")}
# The names of a kind's classes, config keys, tensors and kernels, and of the arguments that it adds to shared code. The
# words "linear attention" alone are the field's, and `place` uses them for any layer that has a state of fixed size.
LAYER_WORDS = {
    "delta attention": r"delta.?(attention|rule)|\bkda|linear_(attention|num_heads|head_dim|conv)|A_log|dt_bias",
    "bounded decay": r"linear_lower_bound|(?<!_)lower_bound|DIM: tl.constexpr, BOUND",
    "gated attention": r"use_output_gate|full_rank_gate",
    "sparse attention": r"sparse.?(attention|run)|indexer(?!ror)|\bindex_(topk|n_heads|head_dim)",
    "Engram": r"engram",
    "hash routing": r"hash.?(rout|layer)|is_hashed|tid2eid",
    "latent MoE": r"latent.?(moe|exchange)|routed_expert_(hidden|down|up|norm)|routed_width|mlps\.latent|latent: int",
    "SiTU": r"\bsitu\b|_situ_|(gate|up)_cap\b|_SOFT_CAPPED",
    "quantile balancing": r"quantile.?balanc|by_quantiles|bias_update_rule|gives_scores",
    "hyper-connections": r"hyper.?connection|\bmhc|\bhc_|_hc\b|(gate|add_to)_streams",
    "attention residuals": r"attention.?res(idual|\b)|attn_res|_res_|pool_streams",
    "grouped-query attention": r"grouped.?query|attention_type|qk_norm|qkv_bias|(?<![._])split_heads\((?!self)",
    "compressed attention": (
        r"compress(ed.?(sparse.?)?attention|or\b|_rate|_rope)|sliding.?attention|o_groups|rotate_heads"
    ),
}
MODULES = {
    "delta attention": "layers.delta_attention",
    "sparse attention": "layers.sparse_attention",
    "Engram": "layers.engram",
    "hyper-connections": "connections.hyper_connection",
    "attention residuals": "connections.attention_residual",
    "grouped-query attention": "layers.grouped_query_attention",
    "compressed attention": "layers.compressed_attention",
}
"""The torch module of each kind that has one, within `megatrain.model`."""
OVER_SIX = {"sparse attention": 8, "delta attention": 8}
"""The kinds that miss the aim of six files, and must not grow."""


@cache
def import_graph():
    return grimp.build_graph("megatrain", cache_dir=None)


def files_that_name(layer):
    return {name for name, text in SOURCES.items() if re.search(LAYER_WORDS[layer], text, re.IGNORECASE)}


def files_of(layer):
    """Those that name it, and whatever its module loads that only those import, such as kernels with general names."""
    files = files_that_name(layer)
    if layer == "sparse attention":  # DeepSeek-V4 is built on it, and those files count as compressed attention's
        files = {name for name in files if not re.search("/compress|/deepseek_v4", name)}
    if layer not in MODULES:
        return files
    graph = import_graph()
    loaded = graph.find_upstream_modules(f"megatrain.model.{MODULES[layer]}")
    others = [module for module in loaded if not module.startswith("megatrain.model.layers.")]  # loaded by name too
    users = {path_of(module): set(map(path_of, graph.find_modules_that_directly_import(module))) for module in others}
    while more := {name for name in users if users[name] <= files} - files:
        files |= more
    return files


def path_of(module):
    return module.replace(".", "/") + ".py"


@pytest.mark.parametrize("layer", LAYER_WORDS)
def test_an_optional_layer_keeps_to_its_few_files_with_its_kernels(layer):
    assert 3 <= len(files_of(layer)) <= OVER_SIX.get(layer, 6), files_of(layer)


def test_a_kernel_that_does_not_name_its_layer_is_counted():
    assert "megatrain/kernels/triton/top_k.py" in files_of("sparse attention") - files_that_name("sparse attention")


def test_no_modules_import_each_other():
    """The graph includes imports inside functions, and those for type checking."""
    graph = import_graph()
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for name, text in SOURCES.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(name)
    assert {name: where for name, where in files.items() if len(where) > 1} == {}
