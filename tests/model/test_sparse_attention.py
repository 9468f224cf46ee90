"""The oracle is dense attention under a mask, written from the paper's formulas."""

import ml_dtypes
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatrain.kernels import sparse_attention
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.sparse_attention import hadamard
from megatrain.recipes import RECIPES
from tests.model.reference import random_model
from tests.small import SPARSE, assemble, batch, context_of, new_trainer, relative_error, small_config, snapshot


def oracle(layer, x, norm, documents, warms_up):
    (batch_size, length, _), heads, index = x.shape, 4, layer.indexer

    def rms(y, module):
        return y * (y.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * module.weight

    def turn(y, interleaved):  # [B, S, H, 4]
        pairs = (y[..., 0::2], y[..., 1::2]) if interleaved else (y[..., :2], y[..., 2:])
        angle = torch.arange(length)[:, None, None] * torch.tensor([1.0, 0.01])
        return torch.view_as_real(torch.complex(*pairs) * torch.polar(torch.ones(()), angle)).flatten(-2)

    x = rms(x, norm)
    q_latent, latent, k_rope = (x @ layer.latent_proj.weight.T).split([14, 10, 4], -1)
    q_latent = rms(q_latent, layer.q_a_layernorm)
    q = (q_latent @ layer.q_proj.weight.T).view(batch_size, length, heads, -1)
    k, v = (rms(latent, layer.kv_a_layernorm) @ layer.kv_b_proj.weight.T).view(*q.shape[:3], -1).split([6, 8], -1)
    q = torch.cat([q[..., :6], turn(q[..., 6:], True)], -1)
    k = torch.cat([k, turn(k_rope[:, :, None], True).expand(-1, -1, heads, -1)], -1)

    iq = (q_latent.detach() @ index.wq_b.weight.T).view(batch_size, length, 3, 8)
    ik = index.k_norm(x.detach() @ index.wk.weight.T)[:, :, None]
    iq, ik = (torch.cat([turn(y[..., :4], False), y[..., 4:]], -1) for y in (iq, ik))
    weights = x.detach() @ index.weights_proj.weight.T
    scores = torch.einsum("bth,bths->bts", weights, torch.einsum("bthd,bsd->bths", iq, ik[:, :, 0]).relu()) / 24**0.5

    seen = (documents[:, :, None] == documents[:, None]).tril()
    if not warms_up:
        best = scores.masked_fill(~seen, -torch.inf).sort(stable=True).indices[..., -5:]
        seen = seen & torch.zeros_like(seen).scatter(2, best, True)
    p = (torch.einsum("bthd,bshd->bhts", q, k) / 10**0.5).masked_fill(~seen[:, None], -torch.inf).softmax(-1)
    target, log_p = p.detach().mean(1), scores.masked_fill(~seen, -torch.inf).log_softmax(-1)
    divergence = (target * (target.log() - log_p))[seen].sum() / length
    return torch.einsum("bhts,bshd->bthd", p, v).flatten(2) @ layer.o_proj.weight.T, divergence


@pytest.mark.parametrize("warms_up", [False, True])
@pytest.mark.parametrize("length", [3, 23])
def test_output_loss_and_gradients_match_masked_dense_attention(monkeypatch, warms_up, length):
    runs = sparse_attention._runs
    monkeypatch.setattr(sparse_attention, "_runs", lambda x, length, _: runs(x, length, 1 << 17))  # of 8 queries
    block = (model := random_model(small_config(*SPARSE.split()))).layers["0"]
    layer, norm = block.self_attn, block.input_layernorm
    layer.warms_up = warms_up
    x, documents = (
        torch.randn(2, length, 24, requires_grad=True),
        (torch.arange(length) > torch.tensor([[99], [8]])).long(),
    )
    got, want = (
        layer(x.flatten(0, 1), norm, context_of(model, torch.zeros_like(documents), documents)),
        oracle(layer, x, norm, documents, warms_up),
    )
    assert relative_error(got[0].view_as(x), want[0]) < 1e-5
    assert relative_error(got[1], want[1]) < 1e-5
    names, leaves = zip(("x", x), *layer.named_parameters(), strict=True)
    for pick, moves_indexer in ((lambda out: out[0].sin().sum(), False), (lambda out: out[1], True)):
        grads = [torch.autograd.grad(pick(out), leaves, retain_graph=True, allow_unused=True) for out in (got, want)]
        for name, ours, theirs in zip(names, *grads, strict=True):
            assert (ours is not None) == (name.startswith("indexer") == moves_indexer), name
            assert ours is None or relative_error(ours, theirs) < 1e-5, name


def test_the_warm_up_changes_only_the_indexers_and_lowers_their_loss():
    config = small_config(*SPARSE.split(), "train.indexer_stage=warmup", "optimizer.lr=1e-2")
    trainer = new_trainer(config)
    before, outcomes = assemble(snapshot(trainer)), [trainer.step(batch(config)) for _ in range(8)]
    for name, tensor in assemble(snapshot(trainer)).items():
        assert torch.equal(tensor, before[name]) != (".indexer." in name), name
    assert torch.equal(outcomes[-1].losses, outcomes[0].losses)
    assert (
        outcomes[-1].tally.auxiliary_losses["indexer_loss"] < 0.8 * outcomes[0].tally.auxiliary_losses["indexer_loss"]
    )


def test_work_falls_with_k():
    def flops(k):
        q, keys = torch.ones(256, 4, 16, requires_grad=True), torch.ones(256, 16)
        with FlopCounterMode(display=False) as counter:
            selection = torch.zeros(256, k, dtype=torch.int32)
            sparse_attention.attend(TorchKernels(RECIPES["fp32"]), q, keys, selection, 8, 1.0).out.sum().backward()
        return counter.get_total_flops()

    assert flops(64) == 8 * flops(8) > 0


@pytest.mark.parametrize("stage", ["sparse", "warmup"])
def test_no_tensor_grows_with_the_square_of_the_length(stage):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    keys = f"data.seq_len=2048 train.global_batch_size=1 model.num_nextn_predict_layers=0 train.indexer_stage={stage}"
    trainer = new_trainer(small_config(*SPARSE.split(), *keys.split(), "model.num_hidden_layers=1"))
    with Largest() as largest:
        trainer.forward_backward(batch(trainer.config))
    assert largest.size <= 2048**2 / 4


def test_the_rotation_is_the_orthonormal_hadamard_matrix():
    pair = torch.tensor([[1.0, 1], [1, -1]])
    torch.testing.assert_close(hadamard(torch.eye(8)), torch.kron(pair, torch.kron(pair, pair)) / 8**0.5)


def test_fp4_rotates_and_rounds_the_indexer_and_passes_its_gradient():
    def index(rounds):
        keys = f"model.index_head_dim=32 precision.fp4_indexer={rounds}"
        indexer = (model := random_model(small_config(*SPARSE.split(), *keys.split()))).layers["0"].self_attn.indexer
        q = indexer(torch.randn(6, 24), torch.randn(6, 14), context_of(model, torch.zeros(1, 6).long()))[0]
        return q, indexer.wq_b.weight

    (rounded, weight), (plain, other) = index(True), index(False)
    rotated = hadamard(plain)
    scale = 2 ** (rotated.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = (rotated / scale).detach().numpy().astype(ml_dtypes.float4_e2m1fn).astype("float32")
    assert torch.equal(rounded, torch.from_numpy(codes) * scale)
    torch.testing.assert_close(torch.autograd.grad(rounded.sum(), weight), torch.autograd.grad(rotated.sum(), other))
