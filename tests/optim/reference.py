"""Muon in NumPy and FP64, with the cuts of the small model written out by hand."""

import numpy as np
import torch

from megatrain.model.initialisation import fill
from megatrain.spec.parameters import Normal
from tests.small import new_trainer, share, snapshot

FAST, EXACT = (3.4445, -4.7750, 2.0315), (2, -1.5, 0.5)
STEPS = {"moonlight": [FAST] * 5, "deepseek_v4": [FAST] * 8 + [EXACT] * 2}


def orthogonalised(x, iteration="moonlight"):
    """By the singular value decomposition, where the package multiplies matrices."""
    u, s, vt = np.linalg.svd(np.asarray(x, np.float64), full_matrices=False)
    s = s / np.sqrt((s**2).sum())
    for a, b, c in STEPS[iteration]:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vt


def muon(weight, grads, lr, decay, rms=0.2, mu=0.95, iteration="moonlight"):
    weight, momentum = np.asarray(weight, np.float64), 0
    for grad in grads:
        momentum = mu * momentum + np.asarray(grad, np.float64)
        update = orthogonalised(mu * momentum + np.asarray(grad, np.float64), iteration)
        weight = (1 - lr * decay) * weight - lr * rms * np.sqrt(max(weight.shape)) * update
    return torch.from_numpy(weight)


def heights(name, rows, by_head):
    """Those of the matrices that Muon updates in a tensor of `tests.small`'s frontier model, from the top."""
    layer, is_delta = name.split(".", 2)[-1].removesuffix(".weight"), name.startswith(("layers.0.", "layers.2."))
    whole = "self_attn.o_proj mlp.gate mlp.down_proj mlp.shared_experts.down_proj eh_proj self_attn.indexer.wk"
    table = {each: [rows] for each in [*whole.split(), "self_attn.indexer.weights_proj"]} | {
        "self_attn.latent_proj": [6, 6] if is_delta else [14, 10, 4],  # β's four rows follow delta attention's
        "self_attn.q_proj": [6, 4] * 4 if by_head else [40],
        "self_attn.kv_b_proj": [6, 8] * 4 if by_head else [56],
        "self_attn.qkv_proj": [6] * 12 if by_head else [24] * 3,
        "self_attn.f_b_proj": [6] * 4 if by_head else [24],
        "self_attn.g_b_proj": [6] * 4 if by_head else [24],
        "self_attn.indexer.wq_b": [8] * 3 if by_head else [24],
        "engram.kv_proj": [24, 24],
        "mlp.gate_up_proj": [40, 40],
        "mlp.shared_experts.gate_up_proj": [12, 12],
        "mlp.experts.gate_up_proj": [12] * 16,
        "mlp.experts.down_proj": [24] * 8,
    }
    return table.get(layer, []) if name.startswith("layers.") else []


def give_gradients(trainer, step, std=1.0):
    """Replaces the gradients with random ones that do not depend on the layout. Lookup tables get zeros."""
    for shard in trainer.engine.shards():
        if shard.rows is not None:
            shard.grad.zero_()
        elif shard.grad is not None:
            for piece in shard.pieces(shard.grad):
                fill(piece, Normal(std), seed=100 + step)


def train_on_given_gradients(config, steps=2, edit=lambda trainer, outcome, step: None):
    """On each rank: the initial weights, each step's gradients, and the final weights and state."""
    trainer = new_trainer(config)
    record = {"initial": snapshot(trainer), "grads": []}
    for step in range(1, steps + 1):
        outcome = trainer.forward_backward(share(trainer, step))
        give_gradients(trainer, step)
        outcome.tally.grad_squares.fill_(1)
        outcome.tally.load.zero_()
        edit(trainer, outcome, step)
        record["grads"].append(snapshot(trainer, grads=True))
        trainer.update(outcome, torch.tensor(False, device=trainer.world.device))
    return record | {"final": snapshot(trainer)}
