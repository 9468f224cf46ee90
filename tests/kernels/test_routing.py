"""The router and the sort by expert, on both back ends, against token-by-token formulas in FP64."""

import math

import pytest
import torch

pytest.importorskip("triton")

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.routing import RoutingRule
from megatrain.kernels.triton.backend import TritonKernels
from megatrain.kernels.triton.launch import record_launches
from megatrain.precision.routing import route
from megatrain.recipes import RECIPES
from tests.small import relative_error

BF16 = RECIPES["bf16"]
each_backend = pytest.mark.parametrize("kernels", [TorchKernels(BF16), TritonKernels(BF16)], ids=["torch", "triton"])
RULES = {
    "V3": RoutingRule(32, 4, 4, 2, factor=2.5),
    "V2, padded groups": RoutingRule(15, 4, 3, 2, "softmax", normalises=False, factor=16.0),
    "all within reach": RoutingRule(18, 6, 6, 2),
    "groups of one": RoutingRule(5, 2, 5, 3),
    "softmax, no groups": RoutingRule(384, 8, scoring="softmax"),
    "one expert": RoutingRule(1, 1, normalises=False),
    "too many for a kernel": RoutingRule(1030, 2),
}


def first(values, count):
    """The places of the largest values. Python's sort is stable, so the lower place wins a tie."""
    return sorted(range(len(values)), key=lambda i: -math.inf if math.isnan(values[i]) else -values[i])[:count]


def choose(biased, rule):
    size, ranked_by = rule.experts // rule.groups, 2 if rule.scoring == "sigmoid" else 1
    groups = [biased[start : start + size] for start in range(0, rule.experts, size)]
    open_groups = first([sum(group[i] for i in first(group, ranked_by)) for group in groups], rule.open_groups)
    return first([x if i // size in open_groups else -math.inf for i, x in enumerate(biased)], rule.top_k)


def inputs(rule, tokens, width=48, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(n, width, generator=generator) for n in (tokens, rule.experts, rule.experts))
    return x.to(dtype), weight / math.sqrt(width), bias[:, 0] / rule.experts


@each_backend
@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.bfloat16) for name in RULES), ("V3", torch.float32)], ids=str
)
def test_results_and_gradients_are_those_of_fp64(kernels, name, dtype):
    rule, segments, length = RULES[name], 2, 70 if name == "V3" else 9
    x, weight, bias = inputs(rule, segments * length, dtype=dtype)
    padding = (torch.arange(len(x)) % 5 == 3).view(segments, length)
    torch.manual_seed(1)
    routing_grad, shares_grad = torch.randn(len(x), rule.top_k), torch.randn(segments, rule.experts)

    def gradients(weights, shares, *leaves):
        return torch.autograd.grad((weights * routing_grad).sum() + (shares * shares_grad).sum(), leaves)

    exact = x.double().requires_grad_(), weight.double().requires_grad_()
    logits = exact[0] @ exact[1].T
    scores = logits.sigmoid() if rule.scoring == "sigmoid" else logits.softmax(1)
    ids = torch.tensor([choose(row, rule) for row in (scores + bias).tolist()])
    unbiased = torch.tensor([first(row, rule.top_k) for row in scores.tolist()])
    weights = scores.gather(1, ids)
    weights = rule.factor * (weights / weights.sum(1, keepdim=True) if rule.normalises else weights)
    by_token = (scores / scores.sum(1, keepdim=True)).view(segments, length, -1)
    shares = torch.stack([rows[~pad].sum(0) for rows, pad in zip(by_token, padding, strict=True)])

    found = route(kernels, x.requires_grad_(), weight.requires_grad_(), bias, rule, padding)
    assert torch.equal(found[1], ids)
    for kind, chosen in enumerate((ids, unbiased)):
        for segment, rows in enumerate(chosen.view(segments, length, -1)):
            counts = rows[~padding[segment]].flatten().bincount(minlength=rule.experts)
            assert torch.equal(found[3][segment, :, kind].sum(0), counts)
    # One BF16 term for an FP32 operand would be off by 1e-3.
    close = 1e-5 if isinstance(kernels, TritonKernels) and dtype == torch.bfloat16 else 1e-6
    assert relative_error(found[0], weights) < close
    assert relative_error(found[2].sum(1), shares) < close
    x_grad, weight_grad = gradients(found[0], found[2].sum(1), x, weight)
    exact_x_grad, exact_weight_grad = gradients(weights, shares, *exact)
    assert relative_error(weight_grad, exact_weight_grad) < close
    if dtype == torch.bfloat16:  # nearly every value is the exact one, rounded; with one term, half are not
        assert (x_grad != exact_x_grad.to(dtype)).float().mean() < 0.02
    assert relative_error(x_grad, exact_x_grad) < (3e-3 if dtype == torch.bfloat16 else close)


@each_backend
@pytest.mark.parametrize("name", ["V3", "V2, padded groups", "all within reach"])
@pytest.mark.parametrize("tokens", [3, 100])
def test_ties_go_to_the_lower_number_under_a_bias_for_each_token(kernels, name, tokens):
    rule = RULES[name]
    x, weight, _ = inputs(rule, tokens)
    bias = torch.randint(-2, 1, (tokens, rule.experts), generator=torch.Generator().manual_seed(0)).float()
    out = kernels.route(x, weight * 0, bias, rule)
    assert out.expert_ids.tolist() == [choose(row, rule) for row in (out.scores + bias).tolist()]


@each_backend
@pytest.mark.parametrize("name", ["V3", "V2, padded groups", "all within reach"])
@pytest.mark.parametrize("damaged", ["tokens", "an expert's weight", "bias"])
def test_values_that_are_not_finite_still_choose_different_valid_experts(kernels, name, damaged):
    rule = RULES[name]
    x, weight, bias = inputs(rule, 70)
    if damaged == "tokens":
        x[:] = math.nan
    elif damaged == "bias":
        bias[:] = -math.inf
    else:
        weight[-1] = -math.nan
    out = kernels.route(x, weight, bias, rule)
    assert all(len(set(ids) & set(range(rule.experts))) == rule.top_k for ids in out.expert_ids.tolist())
    assert out.routing_weights.isnan().any(1).tolist() == [damaged != "bias"] * len(x)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "lowest"),
    [(0, 2, 3, 0), (1, 1, 1, 0), (5, 2, 4, -1), (700, 3, 5, -1), (150, 2, 600, -1), (9, 2, 1030, 0), (4, 2, 0, -1)],
)
def test_the_counting_sort_gives_exactly_the_definitions_groups(tokens, top_k, experts, lowest):
    """With 600 experts each program takes several steps, and with 0 no slot has an expert."""
    ids = torch.randint(lowest, experts, (tokens, top_k), generator=torch.Generator().manual_seed(0))
    sizes = max(experts, 1), int((ids >= 0).sum())
    for device in ("cpu", "meta"):
        found = TritonKernels(BF16).padded_groups(ids.to(device, torch.int16), *sizes)
        for a, b in zip(found, TorchKernels(BF16).padded_groups(ids.to(device), *sizes), strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype) and (a.is_meta or torch.equal(a, b))


@pytest.mark.simulated
def test_a_gpu_sorts_in_two_launches_and_marks_its_spare_rows():
    ids = torch.tensor([[3, -1], [3, 1]] * 70, device="cuda")
    with record_launches() as launches:
        found = TritonKernels(BF16).padded_groups(ids, 5, ids.numel())
    assert len(launches) == 2 and found.expert_of_tile.tolist() == [1, 3, 3, 5, 5, 5, 5]
    assert all(map(torch.equal, found, TorchKernels(BF16).padded_groups(ids, 5, ids.numel())))
