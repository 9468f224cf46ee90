import itertools
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain.infer import drafting, generation, scheduler
from megatrain.infer.generation import Generator, Options
from megatrain.infer.request import Request, make_requests
from megatrain.infer.sampling import Sampling
from megatrain.infer.saved import open_model
from megatrain.infer.stage import InferenceStage
from megatrain.kernels.definitions import TorchKernels
from megatrain.parallel.world import World, join
from tests.hf.oracle import IDS, worst_error
from tests.infer.models import refusal, save_model
from tests.ranks import run_ranks
from tests.small import FRONTIER

CPU, GREEDY = World(0, 1, torch.device("cpu")), Sampling()
VOCAB = 4  # of the model's 67, so that drafts are often right and often wrong
PROMPTS = [IDS[0, :n].tolist() for n in (1, 19, 2, 7)] + [IDS[1, :n].tolist() for n in (24, 3, 11)]
NEW = [14, 9, 1, 16, 2, 12, 7]
MODELS = {"latent": "", "sparse, linear and Engram": FRONTIER, "parallel heads": "model.mtp_style=parallel"}


@pytest.fixture(scope="module", params=MODELS.values(), ids=MODELS)
def saved(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("generation") / "run"
    return save_model(folder, "model.initializer_range=0.3", *request.param.split()), open_model(folder)


@pytest.fixture(scope="module")
def uncached(saved):
    """Greedy decoding by the training forward pass, a whole sequence at a time."""
    outputs = []
    for ids, count in zip(map(list, PROMPTS), NEW, strict=True):
        for _ in range(count):
            ids.append(int(saved[0](torch.tensor([ids])).logits[0, -1, :VOCAB].argmax()))
        outputs.append(ids[-count:])
    assert len({token for output in outputs for token in output}) == VOCAB
    return outputs


def run(saved, options, sampling=GREEDY, world=CPU, eos_id=None, chosen=range(7), on_tokens=None):
    requests = [Request(i, list(PROMPTS[i]), len(PROMPTS[i]), len(PROMPTS[i]) + NEW[i]) for i in chosen]
    return Generator(saved, world, options).run(requests, sampling, VOCAB, eos_id, on_tokens)


def tokens(report):
    return [request.new_tokens for request in report.requests]


@pytest.mark.parametrize("batch_size", [1, 3, 32])
@pytest.mark.parametrize("drafts", [{"speculative": False}, {}, {"draft_depth": 1}, {"draft_depth": 2}])
def test_greedy_output_is_the_same_with_cache_drafts_and_batches(drafts, batch_size, saved, uncached):
    report = run(saved[1], Options(batch_size=batch_size, **drafts))
    assert tokens(report) == uncached
    assert report.most_running == min(batch_size, len(PROMPTS))
    if "draft_depth" in drafts:
        assert 0 < report.acceptance[-1] <= report.acceptance[0] < 1 < report.tokens_per_pass


@settings(max_examples=12)
@given(
    chosen=st.lists(st.integers(0, 6), min_size=1, max_size=4),
    depths=st.lists(st.sampled_from([0, 0, 1, 2]), min_size=1, max_size=9),
    chunk=st.integers(1, 30),
    batch_size=st.integers(1, 3),
)
def test_drafts_are_the_training_chains_however_the_depth_varies(saved, uncached, chosen, depths, chunk, batch_size):
    def checked(stage, requests, depth, *rest):
        drafts, weights = drafting.draft(stage, requests, depth, *rest)
        for request, draft, got in zip(requests, drafts, weights, strict=True):
            want = saved[0](torch.tensor([request.tokens + draft])).mtp_logits[:depth]
            assert worst_error(got, torch.stack([logits[0, request.cached - 1, :VOCAB] for logits in want])) < 1e-4
        return drafts, weights

    with pytest.MonkeyPatch.context() as patch:
        turns = itertools.cycle(depths)
        patch.setattr(scheduler.Pacer, "choose", lambda _: next(turns))
        patch.setattr(scheduler, "draft", checked)
        patch.setattr(generation, "MAX_PREFILL_TOKENS", chunk)
        assert tokens(run(saved[1], Options(batch_size=batch_size), chosen=chosen)) == [uncached[i] for i in chosen]


def test_a_request_ends_at_its_first_separator_even_inside_a_draft(saved, uncached):
    for eos_id in range(VOCAB):
        report = run(saved[1], Options(draft_depth=2), eos_id=eos_id)
        assert tokens(report) == [ids[: ids.index(eos_id) + 1] if eos_id in ids else ids for ids in uncached]
        assert [r.finish_reason for r in report.requests] == ["eos" if eos_id in ids else "length" for ids in uncached]


def test_admission_is_bounded_by_cache_memory(saved, uncached, monkeypatch):
    stages = []
    monkeypatch.setattr(generation, "InferenceStage", lambda *args: stages.append(InferenceStage(*args)) or stages[-1])
    budget = 45_000 if saved[1].model.engram_layers else 19_000
    report = run(saved[1], Options(draft_depth=2, cache_gib=budget / 2**30))
    assert tokens(report) == uncached and 1 < report.most_running < len(PROMPTS)
    assert 0.9 * budget < stages[-1].storage.nbytes <= budget


def test_a_finished_requests_place_is_refilled_at_once(saved):
    events = []
    run(
        saved[1],
        Options(speculative=False, batch_size=2),
        chosen=[3, 4, 6],
        on_tokens=lambda r: events.append(r.number),
    )
    assert events[:5] == [3, 4, 3, 4, 6]


def pipelined(path, cases):
    with join() as world:
        reports = [run(open_model(path), options, sampling, world) for options, sampling in cases]
        return reports, [name for name, _ in Generator(open_model(path), world, Options()).model.named_parameters()]


@pytest.mark.parametrize("layers", [(2, 1), (0, 2, 1)])
def test_pipelining_changes_no_token(layers, saved, uncached):
    seeded = Sampling(1.0, seed=3)
    cases = [
        (Options(speculative=False, batch_size=1), GREEDY),
        (Options(draft_depth=2, batch_size=2, layers=layers), GREEDY),
        (Options(cache_gib=2e-5), GREEDY),
        (Options(), seeded),
    ]
    ranks = run_ranks(len(layers), pipelined, saved[1].path, cases)
    *greedy, sampled = ranks[0][0]
    assert all(tokens(report) == uncached for report in greedy)
    assert tokens(sampled) == tokens(run(saved[1], Options(speculative=False), seeded))
    assert greedy[0].most_running == len(layers) + 1 and greedy[2].most_running < len(PROMPTS)
    assert len(sampled.busy) == len(layers) and all(0 < share < 1 for share in sampled.busy)
    held = Counter(name for _, names in ranks for name in names)
    for_drafts = ["embed_tokens.weight"] * (saved[1].model.mtp_style == "chain")
    assert held == Counter([*for_drafts, *(name for name, _ in saved[0].named_parameters())])


def test_a_seed_gives_the_same_text_however_much_is_drafted(saved):
    options = [Options(speculative=False, batch_size=1), Options(draft_depth=1), Options(draft_depth=2, batch_size=3)]
    plain, *drafted = (run(saved[1], each, Sampling(0.9, top_p=0.9, seed=7)) for each in options)
    assert all(tokens(report) == tokens(plain) and report.acceptance[-1] > 0 for report in drafted)
    assert tokens(run(saved[1], options[1], Sampling(0.9, top_p=0.9, seed=8))) != tokens(plain)


@pytest.mark.parametrize("saved", [""], indirect=True)
@pytest.mark.parametrize("seed", [None, 0])
def test_speculative_sampling_is_unbiased(seed, saved):
    """A chi-squared test over all 81 continuations of four tokens, two of which are drafted."""
    prompt, vocab, count, temperature = PROMPTS[5], 3, 4000, 1.7
    outcomes = torch.tensor(list(itertools.product(range(vocab), repeat=4)))
    logits = saved[0](torch.cat([torch.tensor(prompt).expand(81, -1), outcomes], 1)).logits[:, -5:-1, :vocab]
    expected = count * (logits / temperature).softmax(-1).gather(2, outcomes[..., None]).prod(1)[:, 0]
    torch.manual_seed(0)
    generator = Generator(saved[1], CPU, Options(draft_depth=2, batch_size=200))
    report = generator.run(make_requests([prompt] * count, 4, 99), Sampling(temperature, seed=seed), vocab, None)
    seen = Counter(map(tuple, tokens(report)))
    observed = torch.tensor([seen[tuple(outcome)] for outcome in outcomes.tolist()])
    common = expected >= 5
    observed, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (observed, expected))
    statistic = ((observed - expected) ** 2 / expected.clamp(min=1)).sum()
    assert common.sum() > 40 and 0.2 < report.acceptance[1] < report.acceptance[0] < 0.8
    assert torch.special.gammaincc(common.sum() / 2, statistic / 2) > 0.001


def test_the_default_length_stops_at_the_context():
    assert [r.max_length for r in make_requests([[0] * 5, [0] * 199], None, 200)] == [133, 200]


@pytest.mark.parametrize("saved", [""], indirect=True)
def test_a_pass_that_compiles_a_kernel_is_not_timed(saved, monkeypatch):
    timed = []
    monkeypatch.setattr(scheduler.Pacer, "record", lambda *arguments: timed.append(arguments))
    run(saved[1], Options(), GREEDY)
    assert timed
    timed.clear()
    monkeypatch.setattr(TorchKernels, "compilations", lambda _, count=itertools.count(): next(count))  # noqa: B008
    run(saved[1], Options(), GREEDY)
    assert not timed


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("layers.2.mlp.experts.down_proj", torch.nan, "layers.2.mlp.experts.down_proj"),
        ("layers.0.input_layernorm", torch.inf, "layers.0.input_layernorm"),
        ("norm", 3e38, "logits"),
    ],
)
def test_damaged_weights_are_refused(name, value, cause, tmp_path, capsys):
    def damage(model):
        model.get_submodule(name).weight.view(-1)[-1] = value
        model.lm_head.weight.mul_(100)

    save_model(tmp_path / "run", edit=damage)
    error = refusal(capsys, "generate", tmp_path / "run", "--prompt", "a", "--json")
    assert cause in error and "not finite" in error
