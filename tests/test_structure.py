"""Rules of docs/architecture.md that hold for the source as a whole."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter

import grimp
import pytest

from tests.manual import ROOT

SOURCES = {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in ROOT.glob("megatrain/**/*.py")}
# The names of a layer's classes, config keys and tensors. The words "linear attention" alone are the field's, and
# `place` uses them for any layer that has a state of fixed size.
LAYER_WORDS = {
    "delta attention": r"delta.?(attention|rule)|\bkda|linear_(attention|num_heads|head_dim|conv)|A_log|dt_bias",
    "sparse attention": r"sparse.?(attention|run)|indexer(?!ror)|\bindex_(topk|n_heads|head_dim)",
    "Engram": r"engram",
    "hash routing": r"hash.?(rout|layer)|is_hashed|tid2eid",
    "latent MoE": r"latent.?(moe|exchange)|routed_expert_(hidden|down|up|norm)|routed_width|mlps\.latent",
    "SiTU": r"\bsitu\b|_situ_",
    "quantile balancing": r"quantile.?balanc|by_quantiles|bias_update_rule",
    "hyper-connections": r"hyper.?connection|\bmhc|\bhc_|_hc\b",
    "attention residuals": r"attention.?res(idual|\b)|attn_res|_res_",
    "grouped-query attention": r"grouped.?query|attention_type|qk_norm|qkv_bias",
    "compressed attention": r"compress(ed.?(sparse.?)?attention|or\b|_rate|_rope)|sliding.?attention|o_groups",
}
# A layer that takes its indexer and its kernels from another. Its own files are counted under its own name.
BUILT_ON = {"sparse attention": "compressed attention"}


def files_that_know(layer):
    return {name for name, text in SOURCES.items() if re.search(LAYER_WORDS[layer], text, re.IGNORECASE)}


@pytest.mark.parametrize("layer", LAYER_WORDS)
def test_at_most_six_files_know_of_an_optional_layer(layer):
    knowing = files_that_know(layer)
    if layer in BUILT_ON:
        knowing -= files_that_know(BUILT_ON[layer]) - {"megatrain/spec/layers/__init__.py"}
    assert 3 <= len(knowing) <= 6, knowing


def test_no_modules_import_each_other():
    """The graph includes imports inside functions, and those for type checking."""
    graph = grimp.build_graph("megatrain", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for name, text in SOURCES.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(name)
    assert {name: where for name, where in files.items() if len(where) > 1} == {}
