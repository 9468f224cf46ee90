"""DeepSeek-V4's attention by itself: against transformers' module, worked values and a plain form of its KL."""

import pytest
import torch
import transformers
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

from megatrain.errors import UserError
from megatrain.model.layers import compressed_attention
from megatrain.precision import Linear, Precision
from megatrain.precision.grouped import grouped_linear
from megatrain.spec.model import model_spec
from megatrain.spec.muon import muon_matrices
from tests.deepseek_v4 import COMPRESSED
from tests.model.reference import random_model
from tests.small import context_of, relative_error, small_config, worst_error

YARN = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 64, "rope_theta": 100}
# With fewer heads ReLU makes scores tie at 0, and transformers breaks ties otherwise.
KEYS = [*COMPRESSED.split(), f"model.rope_parameters={YARN}", "model.index_n_heads=24", "model.rms_norm_eps=1e-2"]
THEIR_NAMES = {
    "indexer.compressor": "indexer",
    "indexer.weights": "indexer.scorer.weights",
    "indexer": "compressor.indexer",
}
LENGTH = 23
X, GRAD = torch.randn(2, 2, LENGTH, 24, generator=torch.Generator().manual_seed(0))
DOCUMENTS = [(1, 7, 2, 13), (11, 5, 3, 4)]


def their_tensors(tensors):
    renamed = {}
    for name, tensor in tensors.items():
        for ours, theirs in THEIR_NAMES.items():
            name = name.replace(ours, theirs)
        if "latent_proj" in name:
            renamed["q_a_proj.weight"], renamed["kv_proj.weight"] = tensor.split(14)
        elif "kv_gate" in name:
            renamed[name.replace("kv_gate", "kv")], renamed[name.replace("kv_gate", "gate")] = tensor.chunk(2)
        else:
            renamed[name] = tensor
    return renamed


def their_attention(layer, topk):
    """A function from one document [n, d] to the output and the probabilities [H, n, n + entries]; and the module."""
    config = transformers.DeepseekV4Config(
        **{"hidden_size": 24, "num_attention_heads": 4, "head_dim": 8, "qk_rope_head_dim": 4, "q_lora_rank": 14},
        **{"o_groups": 2, "o_lora_rank": 5, "sliding_window": 4, "compress_rate_csa": 2, "compress_rate_hca": 3},
        **{"index_n_heads": 24, "index_head_dim": 8, "index_topk": topk, "rms_norm_eps": 1e-2},
        **{"rope_theta": 100, "compress_rope_theta": 300, "rope_parameters": dict(YARN)},
        num_hidden_layers=1,
        layer_types=[layer.spec.layer_type],
        attn_implementation="eager",
    )
    module, rotary = v4.DeepseekV4Attention(config, 0), v4.DeepseekV4RotaryEmbedding(config)
    missing, unexpected = module.load_state_dict(their_tensors(layer.state_dict()), strict=False)
    assert not unexpected and all("indexer" in name and not layer.indexer for name in missing)
    for name in missing:
        torch.nn.init.normal_(module.get_parameter(name))

    def attend(x):
        places = torch.arange(len(x))
        distance = places[:, None] - places
        masks = {
            "sliding_attention": torch.where((distance >= 0) & (distance < 4), 0, -torch.inf)[None, None],
            "compression": torch.arange(len(x) + 1)[None],
        }
        angles = {kind: rotary(x, places[None], kind) for kind in ("main", "compress")}
        return [each[0] for each in module(x[None], angles, places[None], masks)]

    return attend, module


def gradients(module, x):
    return {name: p.grad for name, p in module.named_parameters() if p.grad is not None} | {"x": x.grad}


def compare(block, *keys, documents=None, recompute="none"):
    """The output, the indexer's loss and every gradient. transformers takes one document at a time."""
    config = small_config(*KEYS, *keys)
    model = random_model(config)
    layer, norm = model.layers[str(block)].self_attn, model.layers[str(block)].input_layernorm
    layer.prepare_training(config)
    layer.sinks.data.mul_(10)
    numbers = documents and torch.stack([torch.arange(4).repeat_interleave(torch.tensor(row)) for row in documents])
    context = context_of(model, torch.zeros(2, LENGTH, dtype=torch.long), numbers)
    object.__setattr__(context, "recompute", recompute)
    x = X.clone().requires_grad_()
    out = layer(x.flatten(0, 1), norm, context)
    ((out.update * GRAD.flatten(0, 1)).sum() + (0 if out.loss is None else out.loss)).backward()

    selects = layer.indexer and not layer.warms_up
    attend, module = their_attention(layer, layer.indexer.topk if selects else 99)
    scores, outputs, loss = [], [], 0
    if layer.indexer:
        indexer = module.compressor.indexer
        indexer.register_forward_pre_hook(lambda _, args: (args[0].detach(), args[1].detach(), *args[2:]))
        indexer.scorer.register_forward_hook(lambda _, __, result: scores.append(result[0]))
    their_x = X.clone().requires_grad_()
    normed = torch.nn.functional.rms_norm(their_x, (24,), norm.weight.detach(), 1e-2)
    for row, lengths in zip(normed, documents or [(LENGTH,)] * 2, strict=True):
        for document in row.split(lengths):
            output, probabilities = attend(document)
            outputs.append(output)
            for t in range(1, len(document)) if layer.indexer else ():  # a first token has no entry
                mass = probabilities[:, t, len(document) :].sum(0).detach()
                target = mass[mass > 0] / mass.sum()
                loss = loss + (target * (target.log() - scores[-1][t, mass > 0].log_softmax(0))).sum() / LENGTH
    ((torch.cat(outputs) * GRAD.flatten(0, 1)).sum() + loss).backward()

    assert relative_error(out.update, torch.cat(outputs)) < 1e-5
    assert out.loss is None if not layer.indexer else relative_error(out.loss, loss) < 1e-5
    error, name = worst_error(their_tensors(gradients(layer, x)), gradients(module, their_x))
    assert error < 1e-5, name


@pytest.mark.parametrize("documents", [None, DOCUMENTS], ids=["whole", "documents"])
@pytest.mark.parametrize("block", [0, 1, 2], ids=["sliding", "CSA", "HCA"])
def test_the_output_and_every_gradient_match_transformers(block, documents):
    compare(block, documents=documents, recompute="projections" if documents else "none")


@pytest.mark.parametrize("stage", ["model.index_topk=null", "train.indexer_stage=warmup"])
@pytest.mark.parametrize("most_listed", [10**6, 120], ids=["at once", "in runs"])
def test_the_dense_stages_read_every_entry(stage, most_listed, monkeypatch):
    monkeypatch.setattr(compressed_attention, "MOST_LISTED", most_listed)
    compare(1, stage, documents=DOCUMENTS, recompute="projections")


def test_an_entry_pools_the_first_halves_before_its_group_and_its_own_second_halves():
    compressor = random_model(small_config(*KEYS, "model.compress_rate_csa=4")).layers["1"].self_attn.compressor
    compressor.position_bias.data.zero_()
    projected = torch.zeros(1, 7 + 8, 4, 8)  # the rows before the sequence, and its tokens; two values and two gates
    projected[0, 7:, 1] = torch.arange(1.0, 9)[:, None]
    projected[0, 7:, 0] = 10 * projected[0, 7:, 1]
    assert compressor.pool(projected.flatten(2), torch.tensor([[0, 4]]))[0, :, 0].tolist() == [2.5, 15.75]


@pytest.mark.parametrize("recipe", ["bf16", "fp8", "mxfp8"])
def test_a_grouped_linear_layer_is_one_linear_layer_for_each_group(recipe):
    torch.manual_seed(0)
    precision = Precision(small_config(f"precision.recipe={recipe}").precision, torch.device("cpu"))
    whole, parts = Linear(130, 3 * 40, precision), [Linear(130, 40, precision) for _ in range(3)]
    whole.experts = 3
    for part, rows in zip(parts, whole.weight.data.normal_().chunk(3), strict=True):
        part.weight.data.copy_(rows)
    x, grad = torch.randn(3, 150, 130).bfloat16().requires_grad_(), torch.randn(150, 120).bfloat16()
    got, want = grouped_linear(x, whole), torch.cat([part(rows) for part, rows in zip(parts, x, strict=True)], 1)
    x_grad, weight_grad = torch.autograd.grad(got, [x, whole.weight], grad)
    want.backward(grad)
    assert torch.equal(got, want) and torch.equal(x_grad, x.grad)
    assert torch.equal(weight_grad, torch.cat([part.weight.grad for part in parts]))


def test_muon_takes_each_projection_and_each_group_of_heads_apart():
    config = small_config(*COMPRESSED.split(), "optimizer.name=muon")
    parameters = model_spec(config.model).blocks[1].attention.parameters()
    heights = {each.name: [len(rows) for rows in muon_matrices(each, config.optimizer)] for each in parameters}
    assert {name.removesuffix(".weight"): rows for name, rows in heights.items() if rows} == {
        "latent_proj": [14, 8],
        "q_b_proj": [32],
        "o_a_proj": [5, 5],
        "o_b_proj": [24],
        "compressor.kv_gate_proj": [16, 16],
        "indexer.q_b_proj": [24],
        "indexer.weights_proj": [3],
        "indexer.compressor.kv_gate_proj": [16, 16],
    }


def test_the_planners_flops_count_what_each_query_reads():
    sliding, sparse, heavy = (block.attention for block in model_spec(small_config(*KEYS).model).blocks[:3])
    seen = range(1, LENGTH + 1)
    for layer, flops in (
        (sliding, [4 * 32 * min(n, 4) for n in seen]),
        (sparse, [4 * 32 * (min(n, 4) + min(n // 2, 3)) + 2 * 24 * 8 * (n // 2) for n in seen]),
        (heavy, [4 * 32 * (min(n, 4) + n // 3) for n in seen]),
    ):
        assert [layer.decoding_flops(n) for n in seen] == flops
        assert layer.mixing_flops(LENGTH) == pytest.approx(sum(flops) / LENGTH)


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("model.o_groups=3", "does not divide num_attention_heads=4"),
        ("model.head_dim=2", "even head_dim of at least"),
        ("model.q_lora_rank=null", "model.q_lora_rank=128"),
        ("model.rope_interleave=false", "always rotates adjacent channels"),
        ("model.rope_parameters={rope_type: yarn, factor: 2, mscale_all_dim: 1}", "without a temperature"),
        ("model.layer_types=[sliding_attention]", "index_topk has no effect"),
        (
            "model.layer_types=[linear_attention,compressed_sparse_attention]",
            "cannot share a model with full_attention",
        ),
        ("optimizer.qk_clip=100", "qk_clip has no effect"),
    ],
)
def test_what_makes_no_sense_is_refused(key, reason):
    with pytest.raises(UserError, match=reason):
        small_config(*COMPRESSED.split(), key).suited_to_model()
