import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from megatrain.infer.pacing import Pacer
from megatrain.infer.sampling import Sampling


@given(st.floats(0.2, 3), st.none() | st.integers(1, 40), st.just(1.0) | st.floats(0.01, 0.99), st.integers(0, 99))
def test_filters_match_transformers(temperature, top_k, top_p, seed):
    logits = want = torch.randn(3, 30, generator=torch.Generator().manual_seed(seed))
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 30), TopPLogitsWarper(top_p)):
        want = warper(None, want)
    torch.testing.assert_close(Sampling(temperature, top_k, top_p).distribution(logits), want.softmax(-1))


def test_a_vanishing_temperature_is_greedy():
    sampling = Sampling(1e-300)
    assert sampling.draw(sampling.distribution(torch.tensor([[1.0, 3e10, -2.0]])), [(0, 0)]).tolist() == [1]


def test_rejection_sampling_keeps_the_overlap_and_draws_from_p():
    torch.manual_seed(0)
    count, p, q = 40_000, torch.tensor([0.5, 0.3, 0.2, 0.0]), torch.tensor([0.0, 0.5, 0.3, 0.2])
    drafts = torch.multinomial(q, count, replacement=True)[:, None].tolist()
    results = Sampling(1.0).verify(p.repeat(2 * count, 1), q.repeat(count, 1, 1), drafts, [])
    assert sum(len(tokens) == 2 for tokens in results) / count == pytest.approx(0.5, abs=0.01)
    shares = torch.tensor([tokens[0] for tokens in results]).bincount(minlength=4) / count
    assert shares[3] == 0 and (shares - p).abs().max() < 0.01


def simulate(costs, acceptance, tokens, seed):
    """The time for some tokens on a made-up clock, where a plain pass takes about 1."""
    chance, pacer, done, time, behind = random.Random(seed), Pacer(len(costs) - 1, tokens), 0, 0.0, True
    while done < tokens:
        depth, kept = pacer.choose(), 0
        while kept < depth and chance.random() < acceptance(done):
            kept += 1
        seconds, catch_up = costs[depth] * chance.uniform(0.95, 1.05), 0.4 * (behind and depth > 0)
        pacer.record(depth, [kept], kept, seconds, catch_up)
        done, time, behind = (
            done + 1 + kept,
            time + seconds + catch_up,
            depth == 0 and (behind or chance.random() < 0.3),
        )
    return time


@pytest.mark.parametrize("tokens", [64, 128, 2000])
@pytest.mark.parametrize("costs", [(1, 1.1), (1, 1.5), (1, 2), (1, 1.4, 1.8)])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.5])
def test_drafting_that_does_not_pay_costs_under_five_percent(acceptance, costs, tokens):
    assert sum(simulate(costs, lambda _: acceptance, tokens, seed) for seed in range(5)) / 5 < 1.05 * tokens


def test_the_best_depth_is_found_and_found_again():
    costs, best = (1, 1.1, 1.2, 3), 1.2 / (1 + 0.9 + 0.81)
    assert simulate(costs, lambda _: 0.9, 3000, 0) < 1.08 * best * 3000
    assert simulate(costs, lambda done: 0.9 * (done > 1000), 4000, 0) < 1000 + 1.25 * best * 3000


def test_one_stalled_pass_does_not_end_drafting():
    """Here a draft is always kept and costs a tenth of a pass, but the first one waits for another rank to compile."""
    pacer, depths = Pacer(1, 200), []
    for _ in range(100):
        depths.append(depth := pacer.choose())
        stalls = depth and sum(depths) == 1
        pacer.record(depth, [depth], depth, 500.0 if stalls else 1 + depth / 10, 0.0)
    assert sum(depths[50:]) > 45
