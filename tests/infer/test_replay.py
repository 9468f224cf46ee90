"""Replayed and compiled decode passes, and a CPU's blocked weights, against greedy decoding by the training pass."""

import json
import shutil

import pytest
import torch

from megatrain.errors import UserError
from megatrain.infer import generation, replay
from megatrain.infer.generation import Generator, Options
from megatrain.infer.request import Request
from megatrain.infer.sampling import Sampling
from megatrain.infer.saved import open_model
from megatrain.kernels.packed_matrix import Fp16Matrix
from megatrain.model.kv_cache import Storage, TokenCache, Window
from megatrain.model.layers.mlp import MLP
from megatrain.parallel.world import World, join
from megatrain.precision import Linear
from megatrain.precision.decoding import BlockedWeight
from tests.deepseek_v4 import COMPRESSED, V4
from tests.hf.oracle import IDS
from tests.infer.models import command, save_model
from tests.ranks import run_ranks
from tests.small import FRONTIER, GROUPED, HYPER, K3, relative_error

VOCAB = 4  # of the model's 67, so that drafts are often right and often wrong
PROMPTS = [IDS[0, :1].tolist(), IDS[0, :13].tolist(), IDS[1, :3].tolist(), IDS[1, :6].tolist()]
NEW = [13, 6, 9, 7]
ONE_BLOCK = "model.num_hidden_layers=1 model.num_nextn_predict_layers=0"
EXPERTS = f"{ONE_BLOCK} model.first_k_dense_replace=0"
KINDS = {"frontier": FRONTIER, "grouped": GROUPED, "K3": K3, "V4": V4}
needs_inductor = pytest.mark.skipif(not any(map(shutil.which, ["g++", "clang++"])), reason="needs a C++ compiler")


@pytest.fixture(autouse=True)
def records_early(monkeypatch):
    monkeypatch.setattr(generation, "FEWEST_TOKENS_CAPTURED", 0)
    monkeypatch.setattr(replay.GraphReplayer, "eager_passes", 0)
    monkeypatch.setattr(replay, "FEWEST_KEYS", 8)


def saved_with_answers(folder, keys, new=NEW):
    model, answers = save_model(folder / "run", "model.initializer_range=0.3", *keys.split()), []
    for ids, count in zip(map(list, PROMPTS), new, strict=False):
        for _ in range(count):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1, :VOCAB].argmax()))
        answers.append(ids[-count:])
    assert len({token for answer in answers for token in answer}) > 1
    return open_model(folder / "run"), answers


def generate(saved, device="cpu", new=NEW, world=None, vocab=VOCAB, **options):
    requests = [Request(i, list(PROMPTS[i]), len(PROMPTS[i]), len(PROMPTS[i]) + n) for i, n in enumerate(new)]
    generator = Generator(saved, world or World(0, 1, torch.device(device)), Options(**options))
    report = generator.run(requests, Sampling(), vocab, None)
    return report and ([request.new_tokens for request in requests], report)


class PaddedPasses(replay.GraphReplayer):
    """The shapes of CUDA graphs, without a GPU."""

    __init__ = replay.Replayer.__init__

    def _record(self, shape, *_):
        return lambda table, keys, hidden: self.compute(shape.depth, shape.width, table, torch.arange(keys), hidden)


def pipelined(path):
    replay.GraphReplayer.eager_passes, replay.FEWEST_KEYS, generation.CompiledReplayer = 0, 8, PaddedPasses
    with join() as world:
        return generate(open_model(path), world=world, compile=True, draft_depth=2)


def each_of(kinds, in_ci):
    marks = {name: [] if name in in_ci else [pytest.mark.manual] for name in kinds}
    return pytest.mark.parametrize("keys", [pytest.param(kinds[name], id=name, marks=marks[name]) for name in kinds])


@each_of(KINDS | {"parallel heads": "model.mtp_style=parallel"}, in_ci=["frontier", "V4"])
def test_padding_and_the_check_change_no_sequence(keys, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "CompiledReplayer", PaddedPasses)
    saved, answers = saved_with_answers(tmp_path, keys)
    for options in ({"speculative": False}, {"draft_depth": 2, "batch_size": 3}):
        tokens, report = generate(saved, compile=True, **options)
        assert tokens == answers and report.replays >= 12
    tokens, report = run_ranks(2, pipelined, saved.path)[0]
    assert tokens == answers and report.replays >= 12


def test_the_check_allows_any_writer_of_the_spare_row_to_win(tmp_path, monkeypatch, capsys):
    """On a CPU the last of several writes to one row stays, and on a GPU any may."""

    def in_either_order(self, rows, x, write=TokenCache.write):
        writes.append(self)
        write(self, *((rows.flip(0), x.flip(0)) if len(writes) % 2 and torch.is_tensor(rows) else (rows, x)))

    new = [4, 1, 4, 4]  # the second ends with its prompt, so the first record has a blank line
    (saved, answers), writes = saved_with_answers(tmp_path, ONE_BLOCK, new), []
    monkeypatch.setattr(generation, "CompiledReplayer", PaddedPasses)
    monkeypatch.setattr(TokenCache, "write", in_either_order)
    assert generate(saved, new=new, compile=True)[0] == answers and capsys.readouterr().err == ""


@pytest.mark.gpu
def test_an_fp4_cache_can_be_captured():
    """The indexer's keys are cached so under `fp4_qat`."""
    cache = TokenCache(Storage(2, 1, 0, "bf16", torch.device("cuda")), 32, "fp4")
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cuda").repeat(4)
    values, rows = torch.stack([sizes, -sizes]), torch.arange(2, device="cuda")
    with replay._host_syncs_refused():
        cache.write(rows, values)
        found = cache.read(rows, torch.float32)
    assert torch.equal(found, values)


@pytest.mark.gpu
@each_of(KINDS | {"V4": f"{COMPRESSED} {HYPER}"}, in_ci=["frontier"])
def test_cuda_graphs_follow_each_passes_tokens_and_places(keys, tmp_path, capsys):
    saved, answers = saved_with_answers(tmp_path, f"{keys} model.first_k_dense_replace=9")
    tokens, report = generate(saved, "cuda", draft_depth=1)
    assert tokens == answers and report.replays >= 12 and 0 < report.acceptance[0] < 1
    assert capsys.readouterr().err == ""
    assert generate(saved, "cuda", [3], cuda_graphs=False)[1].replays == 0
    with pytest.raises(UserError, match="--compile is for a CPU"):
        generate(saved, "cuda", compile=True)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp8", pytest.param("fp4_qat", marks=pytest.mark.manual)])
def test_cuda_graphs_hold_tritons_kernels_and_a_quantised_cache(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("megatrain.precision.choice.first_problem", lambda checks: None)  # it has tests of its own
    sizes = "model.hidden_size=64 model.moe_intermediate_size=32" * (recipe == "fp4_qat")
    save_model(tmp_path / "run", *f"{EXPERTS} {sizes} precision.recipe={recipe}".split())
    (eager, _), (tokens, report) = (
        generate(open_model(tmp_path / "run"), "cuda", [3], vocab=67, cache="fp8", cuda_graphs=on)
        for on in (False, True)
    )
    assert tokens == eager and len(set(tokens[0])) > 1 and report.replays == 3


@pytest.mark.gpu
def test_a_pass_that_cannot_be_captured_stays_eager(tmp_path, capsys, monkeypatch):
    saved, answers = saved_with_answers(tmp_path / "experts", EXPERTS, [5])  # torch's back end sorts them on the host
    tokens, report = generate(saved, "cuda", [5])
    assert (tokens, report.replays) == (answers, 0) and "synchronizing" in capsys.readouterr().err

    def forward(self, x, norm, context, plain=MLP.forward):
        """Breaks its promise: a replay would keep the factor that the capture saw."""
        calls.append(self)
        out = plain(self, x, norm, context)
        return out._replace(update=out.update * len(calls) ** 2)

    saved, calls = saved_with_answers(tmp_path / "dense", ONE_BLOCK)[0], []
    monkeypatch.setattr(MLP, "forward", forward)
    assert generate(saved, "cuda", [5])[1].replays == 0 and "differs from an eager pass" in capsys.readouterr().err


def test_what_may_not_be_compiled_stays_eager_and_says_why(tmp_path, capsys, monkeypatch):
    def warning(*more):
        asked = ["--prompt", "a", "--max-new-tokens", 3, "--compile", "--json"]
        code, out, err = command(capsys, "generate", tmp_path / "run", *asked, *more)
        assert code == 0 and json.loads(out)["replays"] == 0
        return err

    save_model(tmp_path / "run", *ONE_BLOCK.split())
    assert "the KV cache is quantised" in warning("--cache", "fp8")
    monkeypatch.setattr("megatrain.model.layers.mlp.MLP", type("Subclass", (MLP,), {}))
    assert "Subclass is not `replayable`" in warning()
    monkeypatch.undo()
    shutil.rmtree(tmp_path / "run")
    save_model(tmp_path / "run", *COMPRESSED.split())
    assert "CompressedAttention would be compiled again for each length" in warning()


def test_a_pass_is_not_timed_until_it_is_replayed(tmp_path, monkeypatch):
    timed = []
    monkeypatch.setattr(generation, "CompiledReplayer", PaddedPasses)
    monkeypatch.setattr(PaddedPasses, "eager_passes", 3)
    monkeypatch.setattr("megatrain.infer.scheduler.Pacer.choose", lambda _: 0)
    monkeypatch.setattr("megatrain.infer.scheduler.Pacer.record", lambda *arguments: timed.append(arguments))
    saved, _ = saved_with_answers(tmp_path, "model.num_hidden_layers=1")
    assert generate(saved, new=[7], compile=True)[1].replays == 4 and len(timed) == 3  # the fourth pass is recorded


@pytest.mark.skipif(not BlockedWeight.suits(1024, 1024), reason="needs oneDNN on x86")
@pytest.mark.parametrize("tied", ["false", "true"])
def test_blocked_weights_are_held_once_and_change_no_token(tied, tmp_path, monkeypatch):
    monkeypatch.setattr("megatrain.precision.decoding.FEWEST_BLOCKED_VALUES", 0)
    monkeypatch.setattr("megatrain.infer.frozen.CHUNK_VALUES", 1000)  # a few experts at a time
    saved, answers = saved_with_answers(tmp_path, f"{FRONTIER} model.tie_word_embeddings={tied}")
    assert generate(saved, draft_depth=2)[0] == answers
    model = Generator(saved, World(0, 1, torch.device("cpu")), Options()).model
    plain = [m.name for m in model.modules() if isinstance(m, Linear) and m.weight.untyped_storage().nbytes() > 4]
    assert plain == ["embed_tokens"] and isinstance(model.head.for_decoding, BlockedWeight)
    assert isinstance(model.embed_tokens.for_decoding, BlockedWeight) == (tied == "true")


@pytest.mark.skipif(not BlockedWeight.suits(1024, 1024), reason="needs FBGEMM on x86")
@pytest.mark.parametrize("recipe", ["bf16", "fp8", "mxfp8"])
def test_weights_in_16_bits_change_no_token(recipe, tmp_path, monkeypatch):
    save_model(tmp_path / "run", "model.initializer_range=0.3", f"precision.recipe={recipe}")
    saved = open_model(tmp_path / "run")
    answers = generate(saved, vocab=67, cache="fp32")[0]
    monkeypatch.setattr("megatrain.precision.decoding.FEWEST_BLOCKED_VALUES", 0)
    assert generate(saved, vocab=67, cache="fp32", draft_depth=2)[0] == answers and len(set(answers[0])) > 4
    model = Generator(saved, World(0, 1, torch.device("cpu")), Options()).model
    weights = [m.for_decoding for m in model.modules() if isinstance(m, Linear) and m.name != "embed_tokens"]
    assert {type(matrix) for weight in weights for matrix in weight.matrices} == {Fp16Matrix}


@needs_inductor
def test_one_compilation_serves_every_length_batch_and_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("megatrain.precision.decoding.FEWEST_BLOCKED_VALUES", 500)  # of the experts, only gate_up_proj
    saved, answers = saved_with_answers(tmp_path, EXPERTS, [9, 6, 9])
    generator = Generator(saved, World(0, 1, torch.device("cpu")), Options(compile=True))
    monkeypatch.setitem(globals(), "Generator", lambda *_: generator)
    torch.compiler.reset()
    tokens, report = generate(saved, new=[9, 6, 9])
    assert tokens == answers and report.replays == 8, capsys.readouterr().err
    with torch.compiler.set_stance("fail_on_recompile"):
        tokens, report = generate(saved, new=[4, 4])
    assert tokens == [answer[:4] for answer in answers[:2]] and report.replays == 3, capsys.readouterr().err


def only_trace(monkeypatch):
    options = {"guard_filter_fn": replay._needed_guards}
    traced = torch.compile(replay._pass_of_model, backend="eager", dynamic=False, fullgraph=True, options=options)
    monkeypatch.setattr(replay, "_compiled_pass", lambda: traced)


@pytest.mark.parametrize("keys", ["", "model.attention_type=grouped_query model.num_key_value_heads=2"])
def test_compiled_code_serves_only_its_own_model(keys, tmp_path, monkeypatch, capsys):
    """The two models differ only in a constant, which no guard checks. One short request's attention is fused."""
    only_trace(monkeypatch)
    torch.compiler.reset()
    for eps in (1e-6, 1.0):
        shape = f"{keys} {ONE_BLOCK} model.first_k_dense_replace=1 model.rms_norm_eps={eps}"
        saved, answers = saved_with_answers(tmp_path / str(eps), shape, [6])
        tokens, report = generate(saved, new=[6], compile=True)
        assert tokens == answers and report.replays == 6, capsys.readouterr().err


def test_one_model_is_compiled_again_for_another_kind_of_cache(tmp_path, monkeypatch, capsys):
    only_trace(monkeypatch)
    torch.compiler.reset()
    saved, _ = saved_with_answers(tmp_path, EXPERTS, [9])
    generator = Generator(saved, World(0, 1, torch.device("cpu")), Options(compile=True))
    monkeypatch.setitem(globals(), "Generator", lambda *_: generator)
    assert generate(saved, new=[4])[1].replays == 4
    with torch.compiler.set_stance("fail_on_recompile"):
        assert generate(saved, new=[5])[1].replays == 5
        generator.cache_format = "bf16"
        assert generate(saved, new=[5])[1].replays == 0 and "recompile" in capsys.readouterr().err


def test_compiled_attention_in_bf16_is_as_exact_as_torchs_kernel():
    torch.manual_seed(0)
    q, k, v = (4 * torch.randn(1, 1, rows, 64).bfloat16() for rows in (4, 100, 100))
    window = Window({}, *[None] * 4, 100, None, None, None, is_short=True)
    found = torch.compile(window.attention, backend="eager", fullgraph=True)(q, k, v, 4, 0.125)
    assert relative_error(found, (0.125 * q.double() @ k.double().mT).softmax(3) @ v.double()) < 2**-8


@each_of({name: keys for name, keys in KINDS.items() if name != "V4"}, in_ci=["frontier"])
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=[pytest.mark.manual, needs_inductor])])
def test_every_kind_of_layer_is_compiled(keys, backend, tmp_path, monkeypatch, capsys):
    """Without Inductor the pass is only traced, which is where a change to a layer would most likely break it."""

    if backend == "eager":
        only_trace(monkeypatch)
    saved, answers = saved_with_answers(tmp_path, keys)
    torch.compiler.reset()
    tokens, report = generate(saved, new=[6, 6], compile=True, speculative=False)
    assert "Decoding runs without" not in capsys.readouterr().err
    assert tokens == [answer[:6] for answer in answers[:2]] and report.replays == 5


@needs_inductor
@pytest.mark.manual
def test_drafts_are_compiled_too(tmp_path, capsys):
    saved, answers = saved_with_answers(tmp_path, "model.num_hidden_layers=1 run.seed=3")
    torch.compiler.reset()
    tokens, report = generate(saved, new=NEW[:1], compile=True, draft_depth=1)
    assert tokens == answers[:1] and 0 < report.acceptance[0] < 1
    assert report.acceptance == generate(saved, new=NEW[:1], draft_depth=1)[1].acceptance
    assert report.replays >= 2 * report.drafts[0] and "Decoding runs without" not in capsys.readouterr().err
