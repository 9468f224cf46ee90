import math
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain.precision import head as head_module
from megatrain.precision import head_loss
from tests.precision.layers import new_linear, new_precision
from tests.small import relative_error

TOKENS, WIDTH, VOCAB = 21, 8, 50


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head_module, "HEAD_CHUNK_ON_CPU", 8)
    monkeypatch.setattr(head_module, "HEAD_CHUNK_ON_GPU", 8)


def problem(precision):
    head = new_linear(precision, WIDTH, VOCAB, protected=True)
    hidden = (torch.randn(TOKENS, WIDTH) * 3).to(precision.dtype).requires_grad_()
    targets = torch.randint(VOCAB, (TOKENS,))
    targets[::2] = (hidden.float() @ head.weight.T).argmax(1)[::2]
    targets[3::5] = -1
    return hidden, head, targets, torch.rand(TOKENS)


def expected_of(hidden, head, targets, weights, z_weight=0.0):
    leaves = hidden.detach().double().requires_grad_(), head.weight.detach().to(hidden.dtype).double().requires_grad_()
    logits = leaves[0] @ leaves[1].T
    losses = F.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
    z_losses = logits.logsumexp(1).square() * (targets >= 0)
    total = ((losses + z_weight * z_losses) * weights).sum()
    return total, losses, logits.argmax(1) == targets, z_losses, *torch.autograd.grad(0.37 * total, leaves)


@pytest.mark.parametrize(
    ("backend", "device"), [("torch", "cpu"), ("triton", "cpu"), pytest.param("auto", "cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(("recipe", "tolerance", "z"), [("fp32", 1e-5, 0), ("fp32", 1e-5, 0.1), ("fp8", 5e-3, 0)])
def test_matches_cross_entropy(backend, device, recipe, tolerance, z):
    with torch.device(device):
        hidden, head, *rest = problem(new_precision(recipe, backend, device))
    total, losses, correct, z_losses = head_loss(hidden, head, *rest, z_weight=z)
    (0.37 * total).backward()
    expected = expected_of(hidden, head, *rest, z)
    assert relative_error(total, expected[0]) < 1e-5 and relative_error(losses, expected[1]) < 1e-5
    assert torch.equal(correct.bool(), expected[2]) and correct.any()
    assert relative_error(z_losses, expected[3]) < 1e-5
    assert relative_error(hidden.grad, expected[4]) < tolerance
    assert relative_error(head.weight.grad, expected[5]) < tolerance
    with torch.no_grad():
        assert torch.equal(head_loss(hidden, head, *rest)[1], losses)


def test_uneven_shards_of_the_vocabulary_add_up():
    precision = new_precision("fp32")
    hidden, head, targets, weights = problem(precision)
    bounds, board, barrier = [0, 1, 31, VOCAB], [None] * 3, Barrier(3, timeout=60)

    def rank(index):
        def gather(stats):
            board[index] = stats
            barrier.wait()
            everyone = torch.stack(board)
            barrier.wait()
            return everyone

        shard = new_linear(precision, WIDTH, 1, protected=True)
        shard.weight = torch.nn.Parameter(head.weight.detach()[bounds[index] : bounds[index + 1]])
        results = head_loss(hidden, shard, targets, weights, bounds[index], gather, z_weight=0.1)
        return *results, *torch.autograd.grad(0.37 * results[0], (hidden, shard.weight))

    with ThreadPoolExecutor(3) as pool:
        *summed, weight_grads = zip(*pool.map(rank, range(3)), strict=True)
    found = *map(sum, summed), torch.cat(weight_grads)
    for got, want in zip(found, expected_of(hidden, head, targets, weights, 0.1), strict=True):
        assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize("in_place", [False, True])
def test_a_tied_head_adds_to_the_embedding_gradient(in_place):
    precision = new_precision("fp32")
    precision.accumulate_in_place = in_place
    _, head, targets, weights = problem(precision)
    ids = torch.randint(VOCAB, (TOKENS,))
    losses = F.cross_entropy(head.weight[ids] @ head.weight.T, targets, ignore_index=-1, reduction="none")
    (expected,) = torch.autograd.grad(3 * (losses * weights).sum(), head.weight)
    for factor in (1, 2):
        (factor * head_loss(F.embedding(ids, head.weight), head, targets, weights)[0]).backward()
    assert relative_error(head.weight.grad, expected) < 1e-5


@pytest.mark.parametrize("tokens", [TOKENS, 0])
def test_no_targets_give_zero(tokens):
    hidden, head, targets, weights = problem(new_precision("fp32"))
    total = head_loss(hidden[:tokens], head, targets[:tokens].fill_(-1), weights[:tokens])[0]
    total.backward()
    assert total == 0 and hidden.grad.eq(0).all() and head.weight.grad.eq(0).all()


def test_uniform_logits_cost_ln_v_and_are_never_correct():
    hidden, head, targets, weights = problem(new_precision("fp32"))
    _, losses, correct, _ = head_loss(hidden * 0, head, targets.abs(), weights)
    assert losses.tolist() == pytest.approx([math.log(VOCAB)] * TOKENS) and not correct.any()


def test_a_target_beyond_the_vocabulary_is_not_ignored():
    hidden, head, targets, weights = problem(new_precision("fp32"))
    targets[0] = VOCAB
    assert head_loss(hidden, head, targets, weights)[0].isnan()


def test_never_holds_all_the_logits():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    inputs = problem(new_precision("bf16"))
    with Watch():
        head_loss(*inputs)[0].backward()
    assert max(sizes) == 8 * VOCAB


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_longest_row_of_one_pass_fits_in_registers(capability, tmp_path):
    from megatrain.kernels.triton.backend.loss import LONGEST_ROW_IN_REGISTERS
    from tests.kernels.test_triton import BF16, TritonKernels, compiled

    shape = (16, LONGEST_ROW_IN_REGISTERS, 16, 2, 1)
    results = compiled(TritonKernels(BF16, capability=capability), shape, tmp_path, ["cross_entropy"])
    assert [stack for _, _, stack, _ in results] == [0]
