"""Bytes that one MoE block of DeepSeek-V3's shape saves for backward, beside transformers and TorchTitan in BF16.

Each block runs forward on 4096 tokens on the meta device, so nothing is allocated and the count does not depend on
the machine. A storage counts once, whole, if it is still alive after the forward pass and is not a weight, a weight's
working copy or the block's output; the input counts. All three get the same stand-in for the fused attention kernel,
which saves q, k, v, the output and one FP32 number per query, as cuDNN's does.
"""

import gc
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from peers import torchtitan_model, transformers_model
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatrain.config import Config, load_config, with_overrides
from megatrain.model import Model
from megatrain.model.batch import Batch
from megatrain.precision import Precision

TOKENS = 4096


@torch.library.custom_op("benchmarks::attention", mutates_args=())
def fused_attention(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    raise RuntimeError("for the meta device only")


@fused_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, length, _ = q.shape
    return q.new_empty(batch, length, heads, v.shape[-1]).transpose(1, 2), q.new_empty(
        q.shape[:-1], dtype=torch.float32
    )


fused_attention.register_autograd(
    lambda ctx, *_: ctx.saved_tensors[:3],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
)


class Storages(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **kwargs or {})
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        for x in tree_leaves(out):
            if isinstance(x, Tensor) and not any(x.untyped_storage() is storage for storage in given):
                self.made.add(x.untyped_storage())
        return out


def saved_per_token(block: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> float:
    x = torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
    block(x)  # derives the weights' working copies
    with Storages() as storages:
        out = block(x.clone())
    gc.collect()
    return (sum(storage.nbytes() for storage in storages.made) - out.untyped_storage().nbytes()) / TOKENS


def ours(config: Config, recipe: str, recompute: str) -> float:
    config = with_overrides(config, f"precision.recipe={recipe}", "precision.backend=triton")
    model = Model(config.model, Precision(config.precision, torch.device("meta")))
    context = model.context(Batch.from_samples(torch.empty(1, TOKENS + 1, dtype=torch.long), 0), recompute)
    return saved_per_token(lambda x: model.layers["0"](x, context).hidden, (TOKENS, config.model.hidden_size))


def transformers(config: Config) -> float:
    model: Any = transformers_model(config, "grouped_mm").bfloat16().model
    rotary = model.rotary_emb(torch.empty(1, dtype=torch.bfloat16), torch.arange(TOKENS)[None])
    return saved_per_token(
        lambda x: model.layers[0](x, position_embeddings=rotary), (1, TOKENS, config.model.hidden_size)
    )


def torchtitan(config: Config) -> float:
    model: Any = torchtitan_model(config)
    block = model.layers["0"].bfloat16()
    return saved_per_token(lambda x: block(x, None), (1, TOKENS, config.model.hidden_size))


def main() -> None:
    keys = "model.num_hidden_layers=1 model.first_k_dense_replace=0 model.num_nextn_predict_layers=0"
    config = load_config(["deepseek-v3", *keys.split()])
    attention = mock.patch(
        "torch.nn.functional.scaled_dot_product_attention", lambda q, k, v, **_: fused_attention(q, k, v)[0]
    )
    ours_too = mock.patch(
        "megatrain.model.layers.latent_attention.attention", lambda q, k, v, *_: fused_attention(q, k, v)[0]
    )
    histc = mock.patch("torch.histc", lambda x, bins, **_: x.new_empty(bins))
    # Or our heads would be padded for flash attention.
    cudnn = mock.patch.object(import_module("megatrain.kernels.attention"), "_has_cudnn_attention", lambda _: True)
    with torch.device("meta"), attention, ours_too, histc, cudnn:
        rows = {"transformers": transformers(config), "TorchTitan": torchtitan(config)}
        leaner = min(rows.values())
        for recipe, recompute in (("bf16", "none"), ("fp8", "none"), ("fp8", "projections")):
            rows[f"megatrain `{recipe}`, `train.recompute={recompute}`"] = ours(config, recipe, recompute)
    print("| Block | kB per token | Of the leaner peer |\n|---|--:|--:|")
    for name, size in rows.items():
        print(f"| {name} | {size / 1e3:.0f} | {size / leaner:.2f} |")


if __name__ == "__main__":
    main()
