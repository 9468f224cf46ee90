"""DeepSeek-V4's and Kimi K3's expert layers: against transformers, an FP64 reference, and values worked by hand."""

import math
from types import SimpleNamespace

import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

from megatrain.errors import UserError
from megatrain.kernels.definitions import TorchKernels
from megatrain.model import Model
from megatrain.model.initialisation import fill, initialise
from megatrain.model.pieces import Piece, whole_pieces
from megatrain.model.router import Routing
from megatrain.optim.quantile_balance import BINS, balancing_bias, count_shortfalls
from megatrain.precision import Precision
from megatrain.schema.precision import PrecisionConfig
from megatrain.spec.parameters import DistinctIds
from tests.model import moe_reference
from tests.model.moe_keys import K3_EXPERTS, QUANTILES, V4_EXPERTS
from tests.small import batch, new_trainer, relative_error, small_config, worst_error

TWO_BLOCKS = "model.num_hidden_layers=2 model.num_nextn_predict_layers=0"
IDS = torch.randint(67, (2, 12), generator=torch.Generator().manual_seed(0))


def random_model(keys, backend="torch"):
    """Its table's first rows repeat an expert."""
    if backend == "triton":
        pytest.importorskip("triton")
    config = small_config(*f"{TWO_BLOCKS} {keys}".split())
    model = Model(config.model, Precision(PrecisionConfig(recipe="fp32", backend=backend), torch.device("cpu")))
    assert (type(model.precision.kernels) is TorchKernels) == (backend == "torch")
    torch.manual_seed(0)
    for piece in whole_pieces(model):
        initialise(piece, config.model, 0)
        if piece.name.endswith("tid2eid"):
            piece.data[:30, 0] = piece.data[:30, 2]
        elif len(piece.shape) == 1:
            piece.data.add_(torch.randn(piece.data.shape), alpha=0.1)
    return model


def results(function, x, weights):
    """The output, and the gradients of x and of each weight."""
    y = function(x.requires_grad_())
    direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    grads = torch.autograd.grad(y, [x, *weights.values()], direction)
    return {"y": y.detach(), **dict(zip(["x", *weights], grads, strict=True))}


def our_results(layer, x):
    def run(x):
        out = layer(x, torch.nn.Identity() if layer.shares_norm else None, context)
        if out.exchange is None:
            return out.update
        out.exchange.run_experts(layer.experts)
        return out.exchange.combine() + (0 if out.update is None else out.update)

    context = SimpleNamespace(ids=IDS, padding=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("megatrain.model.layers.moe.norm_for_readers", lambda _, x, readers: [x] * readers)
        return results(run, x.clone(), dict(layer.named_parameters()))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("block", [0, 1], ids=["hash", "top-k"])
def test_v4s_layer_is_that_of_transformers(block, backend):
    model = random_model(f"{V4_EXPERTS} model.first_k_dense_replace=0", backend)
    ours, keys = model.layers[str(block)].mlp, model.config
    shared = "vocab_size hidden_size moe_intermediate_size n_routed_experts num_experts_per_tok routed_scaling_factor"
    config = v4.DeepseekV4Config(
        **keys.model_dump(include={*shared.split(), "swiglu_limit"}),
        num_hidden_layers=2,
        mlp_layer_types=["hash_moe", "moe"],
        experts_implementation="eager",
    )

    def as_theirs(tensors):
        theirs = dict(tensors)
        for name in ("experts.gate_up_proj", "experts.down_proj"):
            theirs[name] = theirs.pop(f"{name}.weight").unflatten(0, (keys.n_routed_experts, -1))
        gate, up = theirs.pop("shared_experts.gate_up_proj.weight").chunk(2)
        return theirs | {"shared_experts.gate_proj.weight": gate, "shared_experts.up_proj.weight": up}

    theirs, x = v4.DeepseekV4SparseMoeBlock(config, block), 2 * torch.randn(IDS.numel(), keys.hidden_size)
    theirs.load_state_dict(as_theirs(ours.state_dict()))
    assert 0.2 < (theirs.shared_experts.up_proj(x).abs() > keys.swiglu_limit).float().mean() < 0.8
    want = results(lambda x: theirs(x[None], IDS)[0], x.clone(), dict(theirs.named_parameters()))
    assert worst_error(as_theirs(our_results(ours, x)), want)[0] < 1e-5


@pytest.mark.parametrize(
    ("block", "keys", "backend"),
    [
        (0, K3_EXPERTS, "torch"),
        (0, K3_EXPERTS, "triton"),
        (1, K3_EXPERTS, "torch"),
        (1, K3_EXPERTS, "triton"),
        (1, f"{K3_EXPERTS} model.latent_moe_use_norm=false model.activation_situ_linear_beta=null", "torch"),
        (1, f"{K3_EXPERTS} model.num_hash_layers=1 model.n_shared_experts=0", "torch"),
        (0, V4_EXPERTS, "torch"),
    ],
    ids=["dense", "dense, Triton", "latent", "latent, Triton", "no norm", "hash and latent", "dense, clamped"],
)
def test_a_layer_is_that_of_the_fp64_reference(block, keys, backend):
    model = random_model(keys, backend)
    layer, x = model.layers[str(block)].mlp, 2 * torch.randn(IDS.numel(), model.config.hidden_size)
    trained = {name: weight.detach().double().requires_grad_() for name, weight in layer.named_parameters()}
    weights = {name: tensor.double() for name, tensor in layer.state_dict().items()} | trained

    def reference(x):
        if block == 0:
            return moe_reference.mlp(x, weights, "", model.config)
        return moe_reference.moe(x, weights, "", model.config, IDS.flatten())

    assert worst_error(our_results(layer, x), results(reference, x.double(), trained))[0] < 1e-5


def test_a_new_table_has_different_experts_in_each_row_whichever_piece_is_filled():
    def table(rows, seed=0, first=0):
        piece = Piece("table", (20000, 6), first, 0, torch.empty(rows, 6))
        fill(piece, DistinctIds(48), seed)
        return piece.data.long()

    whole = table(20000)
    assert (whole.sort(1).values.diff() > 0).all()
    load = whole.flatten().bincount()
    assert len(load) == 48 and (load - 2500).abs().max() < 4 * math.sqrt(2500)
    assert torch.equal(table(7, first=1234), whole[1234:1241]) and not torch.equal(table(7, seed=1), whole[:7])


def test_a_hash_layer_follows_its_table_and_has_no_balance_loss():
    def step(weight):
        keys = f"{V4_EXPERTS} {TWO_BLOCKS} train.balance_weight={weight}"
        trainer = new_trainer(small_config(*keys.split()))
        router = trainer.model.layers["1"].mlp.gate
        table = router.tid2eid.clone()
        tally = trainer.step(batch(trainer.config)).tally
        assert torch.equal(tally.load[1].long(), table[batch(trainer.config).ids].long().flatten().bincount())
        assert tally.balance == 0 and torch.equal(router.tid2eid, table)
        return router.weight

    assert torch.equal(step(0), step(1))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_hash_router_weighs_and_counts_an_expert_that_its_table_names_twice(backend):
    config = small_config(*f"{V4_EXPERTS} {TWO_BLOCKS} precision.backend={backend}".split())
    router = Model(config.model, Precision(config.precision, torch.device("cpu"))).layers["1"].mlp.gate
    torch.manual_seed(0)
    rule, padding = router.rule, torch.arange(12).view(2, 6) % 4 == 0
    router.weight.data.normal_(std=0.2)
    router.tid2eid.random_(rule.experts)[:, -1] = router.tid2eid[:, 0]
    x, grad = torch.randn(12, config.model.hidden_size, requires_grad=True), torch.randn(12, rule.top_k)
    weights, routing = router(x, padding, torch.arange(12))

    table = router.tid2eid[:12].long()
    chosen = torch.nn.functional.softplus(x.double() @ router.weight.double().T).sqrt().gather(1, table)
    expected = rule.factor * chosen / chosen.sum(1, keepdim=True)
    got, want = ([y, *torch.autograd.grad((y * grad).sum(), (x, router.weight))] for y in (weights, expected))
    assert all(relative_error(a, b) < 1e-5 for a, b in zip(got, want, strict=True))
    loads = [
        ids[~unused].flatten().bincount(minlength=rule.experts)
        for ids, unused in zip(table.chunk(2), padding, strict=True)
    ]
    assert routing.counts.sum(1)[:, 0].tolist() == torch.stack(loads).tolist()


def next_bias(scores, bias, top_k):
    histogram = torch.zeros(BINS, len(bias), dtype=torch.int32)
    chosen, padding = (scores + bias).topk(top_k).indices, torch.zeros(1, len(scores), dtype=torch.bool)
    count_shortfalls(histogram, Routing(chosen, None, None, scores, padding), bias)
    return balancing_bias(histogram, bias, top_k)


def test_quantile_balancing_gives_the_worked_value_to_within_a_bin():
    scores = torch.tensor([[0.9, 0.1], [0.8, 0.3], [0.7, 0.4], [0.6, 0.5]])
    assert moe_reference.quantile_bias(scores, torch.zeros(2), 1).tolist() == pytest.approx([-0.15, 0.15])
    assert next_bias(scores, torch.zeros(2), 1).tolist() == pytest.approx([-0.15, 0.15], abs=2 / BINS)


def test_quantile_balancing_evens_out_a_skewed_load_in_a_few_steps():
    generator = torch.Generator().manual_seed(0)
    scores = (torch.randn(8000, 16, generator=generator) + torch.linspace(-2, 2, 16)).sigmoid()
    bias, worst = torch.zeros(16), []
    for _ in range(8):
        worst.append((scores + bias).topk(2).indices.flatten().bincount().max().item() / 1000)
        bias = next_bias(scores, bias, 2)
    assert worst[0] > 3 and worst[-1] < 1.05


@pytest.mark.parametrize("recompute", ["none", "blocks"])
def test_a_step_sets_each_bias_from_the_real_tokens_of_the_whole_batch(recompute):
    keys = f"{K3_EXPERTS} {QUANTILES} model.num_hidden_layers=2 train.micro_batch_size=2 train.recompute={recompute}"
    trainer, inputs = new_trainer(small_config(*keys.split())), {}
    routers, samples = dict(trainer.model.routers()), batch(trainer.config)

    def biases():
        return torch.stack([router.e_score_correction_bias.clone() for router in routers.values()])

    for block, router in routers.items():
        router.e_score_correction_bias.copy_(torch.linspace(-0.1, 0.2, 8))
        router.register_forward_pre_hook(lambda _, args, block=block: inputs.setdefault(block, []).append(args[0]))
    before, want = biases(), []
    with torch.no_grad():
        trainer.forward_backward(samples)
        for block, router in routers.items():
            real = ~samples.padding[trainer.config.model.depth_of(block)].flatten()
            scores = (torch.cat(inputs[block]).double() @ router.weight.double().T).sigmoid()[real]
            want.append(moe_reference.quantile_bias(scores, before[0].double(), 3))

    trainer.probe(batch(trainer.config, 2))  # a skipped step, whose counts must not linger
    assert torch.equal(biases(), before)
    trainer.step(samples)
    assert trainer.quantiles.histograms.sum(1).tolist() == [[8 * length] * 8 for length in (12, 11, 10)]
    error_in_bins = (biases() - torch.stack(want)).abs() / (2.3 / BINS)
    assert error_in_bins.max() < 2 and error_in_bins.mean() < 0.5  # a quantile and the mean are each within a bin

    after = biases()
    trainer.bias_speed.zero_()
    trainer.step(samples)
    assert torch.equal(biases(), after)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model.hidden_act=situ model.swiglu_limit=10", "try model.swiglu_limit=null"),
        ("model.activation_situ_beta=2", "no effect without model.hidden_act=situ"),
        ("model.swiglu_limit=0", "swiglu_limit"),
        ("model.latent_moe_use_norm=false", "no effect without model.routed_expert_hidden_size"),
        (f"{QUANTILES} model.topk_group=2", "group-limited"),
        (f"{QUANTILES} model.scoring_func=softmax", "softmax"),
        (f"{QUANTILES} model.num_experts_per_tok=8", "nothing to balance"),
        (f"{QUANTILES} train.bias_update_speed=0.01", "has no speed"),
    ],
)
def test_what_makes_no_sense_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        small_config(*keys.split())
