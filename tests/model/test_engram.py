import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain.config import ModelConfig
from megatrain.spec.layers.engram import EngramSpec
from tests.model.reference import random_model
from tests.small import (
    ENGRAM,
    EOS,
    FRONTIER,
    batch,
    context_of,
    dense_grad,
    new_trainer,
    relative_error,
    samples_of,
    small_config,
)


def plain_loop(layer, table, x, ids):
    """One sequence, from the paper's formulas."""

    def rms(y, norm):
        return y / (y.square().mean() + 1e-6).sqrt() * norm.weight

    merged, us, out = [67, 67, *(int(layer.merged_ids[token]) for token in ids)], [], []
    for t in range(len(ids)):
        rows, first, primes = [], 0, iter(layer.primes)
        for n in (2, 3):
            mix = 0
            for lag in range(n):
                mix ^= merged[t + 2 - lag] * layer.multipliers[lag]
            for prime in (next(primes), next(primes)):
                rows.append(table[first + mix % prime])
                first += prime
        key, value = (layer.kv_proj.weight @ torch.cat(rows)).chunk(2)
        z = rms(x[t], layer.q_norm) @ rms(key, layer.k_norm) / math.sqrt(24)
        us.append(torch.sigmoid(z.sign() * z.abs().clamp(min=1e-6).sqrt()) * value)
        taps = [layer.conv_weight[:, 3 - j] * rms(us[t - 3 * j], layer.conv_norm) for j in range(4) if t >= 3 * j]
        out.append(us[t] + torch.nn.functional.silu(sum(taps)))
    return torch.stack(out)


def test_output_and_gradients_match_a_plain_loop():
    config = small_config(*ENGRAM.split())
    layer = (model := random_model(config)).layers["2"].engram
    layer.merged_ids.copy_(torch.arange(67) // 2)
    layer.table.trainable = True
    ids, table = samples_of(config)[:3], layer.table.weight.clone().requires_grad_()
    x = torch.randn(*ids.shape, 24, requires_grad=True)
    got = layer(x.flatten(0, 1), context_of(model, ids)).update.view_as(x)
    want = torch.stack([plain_loop(layer, table, *sequence) for sequence in zip(x, ids, strict=True)])
    assert relative_error(got, want) < 1e-5
    leaves = [x, *layer.parameters()]
    got.sin().sum().backward()
    rows, grads = layer.table.gradient()
    ours = [*(leaf.grad for leaf in leaves), torch.zeros_like(table).index_add(0, rows, grads)]
    for a, b in zip(ours, torch.autograd.grad(want.sin().sum(), [*leaves, table]), strict=True):
        assert relative_error(a, b) < 1e-5
    assert grads.norm().item() == pytest.approx(ours[-1].norm().item(), rel=1e-6)


def test_primes_ascend_and_never_repeat():
    config = ModelConfig(engram_layers=(3, 1), engram_heads=2, engram_table_size=20)
    assert (EngramSpec(config, 1).primes, EngramSpec(config, 3).primes) == ((23, 29, 31, 37), (41, 43, 47, 53))


@pytest.mark.parametrize("moments", ["fp32", "bf16"])
def test_a_step_is_adam_at_five_times_the_rate_on_the_rows_read(moments):
    config = small_config(
        *ENGRAM.split(), "model.engram_table_size=500", "optimizer.clip_norm=0", f"optimizer.moments={moments}"
    )
    trainer = new_trainer(config)
    table = trainer.model.layers["0"].engram.table.weight
    before, outcome = table.clone(), trainer.forward_backward(batch(config))
    shards = [shard for shard in trainer.engine.shards() if shard.trainable]
    grad = next(dense_grad(shard) for shard in shards if shard.rows is not None).view_as(table)
    assert outcome.grad_norm.item() == pytest.approx(torch.cat(list(map(dense_grad, shards))).norm().item(), rel=1e-5)
    trainer.update(outcome, torch.tensor(False))
    assert 0 < grad.any(1).sum() < len(table) / 2
    torch.testing.assert_close(before - table, 5 * trainer.lr * grad / (grad.abs() + 1e-8), rtol=1e-4, atol=1e-7)


def test_a_steps_work_does_not_grow_with_the_table():
    class Written(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and not op.is_view:
                self.values += (args[2] if "index_put" in str(op) else out).numel()
            return out

    def work(size):
        keys = [f"model.engram_table_size={size}", "model.first_k_dense_replace=5"]
        trainer = new_trainer(small_config(*ENGRAM.split(), *keys))
        with Written() as written:
            trainer.step(batch(trainer.config))
        return written.values

    assert work(100_000) == work(100)


def frontier_model():
    trainer = new_trainer(small_config(*FRONTIER.split(), "train.global_batch_size=1"))
    random = random_model(trainer.config).state_dict()
    trainer.model.load_state_dict({name: x for name, x in random.items() if "merged" not in name}, strict=False)
    return trainer


@pytest.mark.parametrize("changed", [1, 6, 12])
def test_a_model_with_every_part_is_causal(changed):
    trainer = frontier_model()
    ids = samples_of(trainer.config)
    other = ids.index_fill(1, torch.tensor(changed), 0)
    with torch.no_grad():
        a, b = trainer.model(ids), trainer.model(other)
    for depth, (x, y) in enumerate(zip([a.logits, *a.mtp_logits], [b.logits, *b.mtp_logits], strict=True)):
        assert x.isfinite().all() and y.isfinite().all()  # a NaN would count as a logit that has not moved
        assert ((x - y).abs().amax((0, 2)) > 1e-4).nonzero().min() == max(changed - depth, 0)


def test_every_part_keeps_masked_documents_apart():
    trainer, second = frontier_model(), [20, 21, 22, 23, 24, 25, 26, EOS]
    with torch.no_grad():
        ids = torch.tensor([[9, 8, 7, 6, EOS, *second]])
        context = context_of(trainer.model, ids, (torch.arange(13) > 4).long()[None])
        packed, alone = (
            trainer.model.run(context).head_inputs,
            trainer.model.run(context_of(trainer.model, ids[:, 5:])).head_inputs,
        )
    for depth, state in alone.items():
        assert relative_error(packed[depth][5 : 13 - depth], state[: 8 - depth]) < 1e-5
