"""Sparse attention's operations on both back ends, against dense formulas in FP64; and what the kernels compile to."""

import math
import re
import warnings

import ml_dtypes
import pytest
import torch

pytest.importorskip("triton")

from benchmarks.counting.costs import Rates
from benchmarks.counting.kernels import Load, kernel_cost
from megatrain.config import load_config
from megatrain.kernels import sparse_attention as ops
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.triton.backend import TritonKernels
from megatrain.kernels.triton.launch import LAYER_KERNELS, launch, record_launches
from megatrain.kernels.triton.sparse_attention import top_k
from megatrain.precision import Precision
from megatrain.precision.selfcheck import Shapes, with_gradients
from megatrain.recipes import RECIPES
from tests.deepseek_v4 import COMPRESSED
from tests.kernels.test_triton import compiled, unwritten_memory_is_nan  # noqa: F401
from tests.parallel.equivalence import assert_matches_one_process
from tests.small import SPARSE, new_trainer, relative_error, share, small_config, snapshot

pytestmark = pytest.mark.usefixtures("unwritten_memory_is_nan")
FP32, BF16, FP8 = (RECIPES[name] for name in ("fp32", "bf16", "fp8"))
BOTH = pytest.mark.parametrize("kernels", [TorchKernels(FP32), TritonKernels(FP32)], ids=["torch", "triton"])
CPU, META = torch.device("cpu"), torch.device("meta")
V32 = (128, 576, 512, 2048, False, 64, 128, 2048)
OURS = {"hadamard", "index_scores", "top_k", "selected_logits", "weighted_keys", "row_dots", "logit_gradients"}
OURS |= {"selected_kl"}


def manual(*values):
    return pytest.param(*values, marks=pytest.mark.manual)


@pytest.fixture
def runs_of_three(monkeypatch):
    runs = ops._runs
    monkeypatch.setattr(ops, "_runs", lambda x, length, _: runs(x, length, ops.SPARSE_RUN_ON_CPU // 3))


def some_selection(slots, keys):
    """Five queries: with no key; with its last slot alone; with its first few; and two with gaps anywhere."""
    selection = torch.stack([torch.randperm(keys)[:slots] for _ in range(5)]).int()
    selection[0], selection[1, :-1], selection[2, 3:] = -1, -1, -1
    selection[3:][torch.rand(2, slots) < 0.2] = -1
    return selection


def seen_by(selection, keys):
    return (selection[..., None] == torch.arange(keys)).any(1)


@pytest.mark.parametrize(
    ("kernels", "has_sink", "tolerance"),
    [
        (TorchKernels(FP32), True, 1e-5),
        (TorchKernels(FP32), False, 1e-5),
        (TritonKernels(FP32), True, 1e-5),
        (TritonKernels(BF16), False, 6e-3),
        (TritonKernels(BF16, shared_memory=101_376, capability=89), True, 6e-3),
    ],
)
def test_attention_matches_masked_dense_attention(kernels, has_sink, tolerance, runs_of_three):
    """The sizes give several tiles of slots and of channels, and in FP32 of heads."""
    torch.manual_seed(0)
    slots, width, count = (40, 20, 45) if kernels.dtype == torch.float32 else (140, 140, 145)
    heads, scale, selection = 18, width**-0.5, some_selection(slots, count)
    q, keys, grad = (
        torch.randn(x).to(kernels.dtype) for x in ((5, heads, width + 70), (count, width + 70), (5, heads, width))
    )
    sink, found = torch.randn(heads), {}

    def ours(q, keys, sink=None):
        out, found["probabilities"], found["largest"] = ops.attend(kernels, q, keys, selection, width, scale, sink)
        return out

    def dense(q, keys, sink=None):
        logits = (q @ keys.T * scale).masked_fill(~seen_by(selection, count)[:, None], -math.inf)
        p = logits.exp() / (logits.exp().sum(-1, keepdim=True) + (1e-100 if sink is None else sink.exp()[:, None]))
        by_slot = p.sum(1).gather(1, selection.long().clamp(min=0)) * (selection >= 0)
        assert relative_error(found["probabilities"], by_slot) < 1e-5
        assert relative_error(found["largest"], logits.amax((0, 2))) < 1e-5
        return p @ keys[:, :width]

    inputs = [q, keys.float(), sink][: 2 + has_sink]
    results = with_gradients(ours, inputs, grad)
    assert [x.dtype for x in results[1:]] == [x.dtype for x in inputs]
    for got, want in zip(results, with_gradients(dense, [x.double() for x in inputs], grad), strict=True):
        assert relative_error(got.double(), want) < tolerance


@BOTH
def test_the_indexers_loss_matches_its_formula(kernels, runs_of_three):
    torch.manual_seed(0)
    selection, counted = some_selection(40, 45), torch.rand(5)
    probabilities = torch.rand(5, 40) * (selection >= 0)
    probabilities[3], probabilities[4, :9] = 0, 0  # a query with keys but no target, and keys that got nothing
    inputs = torch.randn(5, 3, 20), torch.randn(45, 20), torch.randn(5, 3)

    def formula(q, keys, weights):
        scores, total = torch.einsum("th,ths->ts", weights, (q @ keys.T).relu()), 0
        for t in (1, 2, 4):
            log_p, target = (
                scores[t, selection[t][selection[t] >= 0]].log_softmax(0),
                probabilities[t][selection[t] >= 0],
            )
            total += counted[t] * torch.nn.functional.kl_div(log_p, (target / target.sum()).double(), reduction="sum")
        return total

    def ours(*index):
        return ops.indexer_kl(kernels, *index, ops.selected_targets(selection, probabilities, 20), counted)

    want = with_gradients(formula, [x.double() for x in inputs], torch.tensor(3.0))
    for got, expected in zip(with_gradients(ours, inputs, torch.tensor(3.0)), want, strict=True):
        assert relative_error(got.double(), expected) < 1e-5
    with warnings.catch_warnings(action="ignore"):  # NumPy's, under the interpreter
        assert ours(inputs[0] * math.nan, *inputs[1:]).isnan()  # so that the guard skips the step


@pytest.mark.parametrize(
    ("kernels", "element"),
    [
        (TorchKernels(FP32), None),
        (TritonKernels(FP32), None),
        (TritonKernels(FP8, power_of_two=False), "e4m3"),
        (TritonKernels(RECIPES["mxfp8"]), "e2m1"),
    ],
)
def test_some_queries_of_two_sequences_select_the_best_keys_of_their_documents(kernels, element, runs_of_three):
    torch.manual_seed(0)
    chunks, documents = [range(2, 4), range(36, 40)], (torch.arange(40) >= torch.tensor([[3], [37]])).long()
    q, keys, weights = torch.randn(12, 2, 64), torch.randn(80, 64), torch.randn(12, 2)
    if element:
        q, keys = (ops.rotate_and_round(kernels, x.bfloat16() * 1e-3, element) for x in (q, keys * keys[:, :1].exp()))
    weights[4] = -weights[4].abs()  # its best keys all tie at 0
    with record_launches() as launches:
        positions = [position for chunk in chunks for position in chunk]
        visible = ops.causal_ranges(torch.tensor(positions), positions, (2, 40), documents)
        found = ops.select(kernels, q, keys, weights, 5, visible, bool(element))
    assert any("KEY_SCALES" in job.reads for job in launches) == bool(element)
    scores = torch.einsum("th,ths->ts", weights.double(), (q.double() @ keys.double().T).relu())
    for t, (sequence, position) in enumerate((b, i) for b in (0, 1) for chunk in chunks for i in chunk):
        seen = [
            40 * sequence + i for i in range(position + 1) if documents[sequence, i] == documents[sequence, position]
        ]
        best = sorted(seen, key=lambda s: (float(scores[t, s]), s))[-5:]
        assert sorted(found[t].tolist()) == sorted(best + [-1] * (5 - len(best))), t


@pytest.mark.parametrize(("kernels", "in_fp8"), [(TritonKernels(FP32), False), (TritonKernels(FP8), True)])
@pytest.mark.parametrize(("scores_at_once", "runs"), [(ops.SPARSE_RUN_ON_GPU, 1), (2 * 2 * 20, 2)])
def test_in_decoding_the_sequences_share_their_launches(kernels, in_fp8, scores_at_once, runs, monkeypatch):
    """Three sequences, each with two queries and 20 keys."""
    monkeypatch.setattr(ops, "SPARSE_RUN_ON_GPU", scores_at_once)
    torch.manual_seed(0)
    q, keys, weights = torch.randn(6, 2, 64), torch.randn(60, 64), torch.randn(6, 2)
    if in_fp8:
        q, keys = (ops.rotate_and_round(kernels, x.bfloat16(), "e4m3") for x in (q, keys * keys[:, :1].exp()))
    first, stop = [0, 0, 20, 20, 40, 43], [0, 2, 39, 40, 52, 60]
    with record_launches() as launches:
        found = ops.select(kernels, q, keys, weights, 5, ops.KeyRanges(*torch.tensor([first, stop]), 3), in_fp8)
    assert [job.name for job in launches if job.name in OURS] == ["index_scores", "top_k"] * runs
    scores = torch.einsum("th,ths->ts", weights.double(), (q.double() @ keys.double().T).relu())
    for t in range(6):
        best = sorted(range(first[t], stop[t]), key=lambda s: (float(scores[t, s]), s))[-5:]
        assert sorted(found[t].tolist()) == sorted(best + [-1] * (5 - len(best))), t


@BOTH
def test_an_indexer_with_no_keys_at_all_selects_nothing_and_learns_nothing(kernels):
    index, nowhere = (torch.ones(2, 3, 8), torch.ones(0, 8), torch.ones(2, 3)), torch.zeros(2, dtype=torch.long)
    selection = ops.select(kernels, *index, 5, ops.KeyRanges(nowhere, nowhere, 1, [1, 2]))
    targets = ops.selected_targets(selection, torch.ones(2, 0), 8)
    results = with_gradients(lambda *x: ops.indexer_kl(kernels, *x, targets, torch.ones(2)), index, torch.ones(()))
    assert selection.shape == (2, 0) and not any(x.any() for x in results)


@pytest.mark.parametrize("k", [1, 20, 100])
def test_top_k_over_many_blocks_with_ties_and_either_sign(k):
    torch.manual_seed(0)
    noise = torch.randn(300)
    near = 1 + torch.randint(1024, (300,)) * 2.0**-23  # these differ only in their last two bytes
    rows = [noise, -noise.abs(), noise.round(), noise.sign() * 0.0, near, -near, noise.sort().values, noise, noise]
    values, first, stop = torch.stack(rows), torch.tensor([3] * 7 + [7, 9]), torch.tensor([290] * 7 + [19, 9])
    out = torch.full((9, k), -1, dtype=torch.int32)
    reads, scratch = {"VALUES": values, "FIRST": first.int(), "STOP": stop.int()}, out.new_empty(values.shape)
    launch(
        top_k.__name__, (9,), reads, {"CANDIDATES": scratch, "OUT": out}, L=300, K=k, offset=1000, LANES=64, BLOCK=128
    )
    for row, begin, end, found in zip(values.tolist(), first, stop, out.tolist(), strict=True):
        best = sorted(1000 + i for i in sorted(range(begin, end), key=lambda i: (row[i], i))[-k:])
        assert found == best + [-1] * (k - len(best))


@BOTH
@pytest.mark.parametrize(("element", "block"), [("e4m3", 64), ("e2m1", 32)])
def test_rounding_after_the_rotation_is_that_of_ml_dtypes(kernels, element, block):
    torch.manual_seed(0)
    dtype = {"e4m3": ml_dtypes.float8_e4m3fn, "e2m1": ml_dtypes.float4_e2m1fn}[element]
    x = ops.hadamard(torch.randn(9, 4, 64) * (3 * torch.randn(9, 4, 64)).exp())  # so that some results are subnormal
    rotated = ops.hadamard(x).view(-1, block)
    scale = 2 ** (rotated.abs().amax(1, keepdim=True) / float(ml_dtypes.finfo(dtype).max)).log2().ceil()
    want = torch.from_numpy((rotated / scale).numpy().astype(dtype).astype("float32")) * scale
    found, grad = with_gradients(lambda x: ops.rotate_and_round(kernels, x, element), [x], x)
    assert torch.equal(found, want.view_as(x)) and relative_error(grad, rotated.view_as(x)) < 1e-6
    assert ops.rotate_and_round(kernels, torch.zeros(1, 64), element).count_nonzero() == 0
    assert ops.rotate_and_round(kernels, torch.full((1, 64), math.inf), element).isnan().all()


def test_the_self_check_runs_every_kernel_for_a_model_that_has_the_layer():
    config = small_config(*SPARSE.split(), "precision.recipe=fp8", "precision.backend=triton")
    shapes, precision = Shapes.of(config, 1, CPU), Precision(config.precision, CPU)
    with record_launches() as launches:
        errors = {case.name: case.error() - case.tolerance for case in shapes.layer_cases(precision)}
    assert all(error <= 0 for error in errors.values()), errors
    assert {job.name for job in launches} & set(LAYER_KERNELS) == OURS
    assert Shapes.of(small_config(), 1, CPU).layers == ()


def test_the_order_of_a_sum_cannot_tip_a_relu_in_the_case_of_the_indexers_loss(monkeypatch):
    """A GPU checks tens of millions of q·k. One whose sign differs from cuBLAS's would fail the self-check in FP32."""
    indexer_kl, are_exact = ops.indexer_kl, []

    def spy(kernels, q, keys, *others):
        are_exact.append(torch.equal((q @ keys.T).double(), q.double() @ keys.double().T))
        return indexer_kl(kernels, q, keys, *others)

    monkeypatch.setattr(ops, "indexer_kl", spy)
    cases = ops.cases(TorchKernels(FP32), CPU, 32, (1, 16, 16, 4, False, 32, 128, 8))
    next(case for case in cases if case.name == "indexer_kl").run()
    assert are_exact == [True]


ONE_BLOCK = "model.num_hidden_layers=1 model.num_nextn_predict_layers=0 train.global_batch_size=1"


@pytest.mark.manual
def test_the_cases_pass_in_the_tiles_of_deepseek_v32():
    for case in ops.cases(TritonKernels(FP8), CPU, 32, (128, 576, 512, 256, True, 64, 128, 200)):
        assert case.error() <= case.tolerance, case.name


@pytest.mark.manual
@pytest.mark.parametrize("layout", ["tp=2", "cp=2"])
def test_ranks_on_the_kernels_match_one_process_on_torch(layout):
    assert_matches_one_process(2, f"{layout} precision.backend=triton", f"{SPARSE} {ONE_BLOCK} train.steps=1")


@pytest.mark.parametrize(
    ("stage", "model"),
    [
        ("sparse", SPARSE),
        manual("warmup", SPARSE),
        manual("sparse", f"{COMPRESSED} model.layer_types=[compressed_sparse_attention]"),
    ],
    ids=["sparse", "warmup", "compressed"],
)
def test_a_training_step_through_the_kernels_matches_torch(stage, model):
    keys = [*model.split(), *ONE_BLOCK.split(), f"train.indexer_stage={stage}"]
    results = []
    for backend in ("torch", "triton"):
        trainer = new_trainer(small_config(*keys, f"precision.backend={backend}"))
        with record_launches() as launches:
            tally = trainer.forward_backward(share(trainer)).tally
        results.append([tally.auxiliary_losses["indexer_loss"], *(x.data for _, x in snapshot(trainer, grads=True))])
    assert stage == "warmup" or {job.name for job in launches} >= OURS - {"hadamard"}
    for got, want in zip(*reversed(results), strict=True):
        assert relative_error(got, want) < 1e-5


def test_at_131072_tokens_the_scratch_fits_the_planners_allowance_and_the_flops_are_the_models():
    """The last of 16 ranks' chunks, on tensors without values."""
    spec = load_config(["deepseek-v3.2"]).model
    kernels, chunk, shape = TritonKernels(FP8), range(131072 - 4096, 131072), (1, 131072)
    sizes = (4096, 64, 128), (131072, 128), (4096, 128, 576), (131072, 576)
    index_q, index_keys, q, keys = (torch.empty(x, dtype=torch.bfloat16, device=META).requires_grad_() for x in sizes)
    with record_launches() as launches:
        visible = ops.causal_ranges(torch.tensor(chunk, device=META), chunk, shape, None)
        selection = ops.select(kernels, index_q, index_keys, torch.empty(4096, 64, device=META), 2048, visible, True)
        out = ops.attend(kernels, q, keys, selection, spec.kv_lora_rank, 1.0).out
        forward = sum(kernel_cost(job, "any", Load(0, 1), Rates()).flops for job in launches)
        out.backward(torch.empty_like(out))
    assert forward == 2 * 64 * 128 * sum(t + 1 for t in chunk) + 4096 * 2 * 128 * 2048 * (576 + 512)
    inputs = {x.untyped_storage()._cdata for x in (q, keys, out, q.grad)}
    for job in launches:
        tensors = [x for x in (*job.reads.values(), *job.writes.values()) if x.untyped_storage()._cdata not in inputs]
        assert sum(x.nbytes for x in tensors) < 1.02 * 8 * ops.SPARSE_RUN_ON_GPU, job.name


@pytest.mark.parametrize(
    ("capability", "shared_memory", "sizes"),
    [
        (90, 232_448, V32),
        manual(90, 232_448, (64, 512, 512, 640, True, 0, 0, 0)),
        manual(80, 166_912, V32),
        manual(89, 101_376, V32),
        manual(100, 232_448, V32),
        manual(120, 101_376, V32),
    ],
)
def test_compiles_without_spills_and_on_tensor_cores(capability, shared_memory, sizes, tmp_path):
    kernels = TritonKernels(FP8 if capability > 80 else BF16, shared_memory=shared_memory, capability=capability)
    names = set()
    for case, job, stack, listing in compiled(kernels, (4096, sizes), tmp_path, OURS, ops.cases):
        names.add(job.name)
        assert stack == 0, (case, job.name)
        if "KEYS" in job.reads:
            kind = "Q" if "KEY_SCALES" in job.reads else "H"
            assert re.search(f"{kind}GMMA" if capability == 90 else f"{kind}MMA", listing), (case, job.name)
        if not case.startswith("select"):  # where the histogram counts in integers
            # No atomic sum. Blackwell's allocator of tensor memory sets and clears bits atomically.
            assert not re.search(r"\b(ATOM|RED)[GS]?\.(?!AND|OR)", listing), (case, job.name)
    assert names == OURS or not sizes[-1]
