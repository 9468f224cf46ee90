"""The planner's memory for delta attention on a GPU, where its kernels save much less than plain torch does."""

from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.counting.costs import Rates
from benchmarks.counting.fla_rule import fla_rule
from benchmarks.counting.kernels import Load
from benchmarks.counting.recorder import Recorder
from megatrain.model.model import Model
from megatrain.precision import Precision
from megatrain.spec.costs import Workload
from tests.plan.layouts import Case, configure
from tests.small import context_of

ALL_DELTA = "model.layer_types=[linear_attention] model.vocab_size=1024"


@pytest.mark.parametrize(("preset", "recipe"), [("kimi-linear-48b", "bf16"), ("kimi-k3", "fp8")])
def test_the_layer_saves_what_its_footprint_says(preset, recipe, monkeypatch):
    """With the tensors that fla-core saves. The footprint leaves out what is as narrow as the latents."""
    config, tokens = configure(preset, f"{ALL_DELTA} layers=1 recipe={recipe} precision.backend=triton"), 4096
    rule = partial(fla_rule, Recorder(Load(0, 1), Rates()))
    monkeypatch.setattr("megatrain.kernels.delta_rule._train", rule)
    with torch.device("meta"):
        model = Model(config.model, Precision(config.precision, torch.device("meta")))
        x = torch.empty(tokens, config.model.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        context = context_of(model, torch.zeros(1, tokens, dtype=torch.long))
    block, saved = model.layers["0"], set()
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.add(y.untyped_storage()), lambda _: None):
        block.self_attn(x, block.input_layernorm, context)
    work = Workload(tokens, tokens, config.precision.formats, tp=1, ep=1, recompute="none")
    found = sum(storage.nbytes() for storage in saved)
    assert block.self_attn.spec.footprint(work).saved == pytest.approx(found, rel=0.01)


@pytest.mark.manual
@pytest.mark.parametrize("layout", ["ep=8", "ep=8 tp=2", "ep=8 cp=2", "ep=8 cp=8 data.mask_documents=true"])
def test_predicted_memory_is_within_a_tenth(layout):
    keys = f"{ALL_DELTA} layers=4 batch=16 micro=2 recompute=none model.n_routed_experts=16 {layout}"
    predicted, allocated, _ = Case("kimi-linear-48b", 8, keys, 0).measure()
    assert predicted == pytest.approx(allocated, rel=0.1)
