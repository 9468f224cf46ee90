"""megatrain, transformers and TorchTitan built on one config, each as a function that takes an optimizer step.

All three have FP32 masters, clip to norm 1 and use fused AdamW. A setting is a set of words, such as "bf16 compile".
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.config import Config, with_overrides
from megatrain.parallel.world import World
from megatrain.train.batches import build_batch
from megatrain.train.trainer import Trainer

Step = Callable[[Tensor], Tensor]  # from a batch to its loss
LR = 1e-6  # too small to change the routing that is being measured


def set_weights(model: nn.Module, bias: Tensor) -> None:
    """Large embeddings make each token route by its own id, which is close to balanced; `bias` then adds the skew."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "expert_bias_E")):
            tensor.copy_(bias)
        elif tensor.dim() > 1:
            tensor.normal_(0, 1.0 if "embed" in name else 0.01)
        elif "norm" in name:
            tensor.fill_(1)


def megatrain_step(config: Config, setting: set[str], device: torch.device, bias: Tensor) -> Step:
    recipe = next(word for word in setting if word in ("fp32", "bf16", "fp8"))
    keys = [f"precision.recipe={recipe}", f"train.compile={'compile' in setting}", "train.bias_update_speed=0"]
    trainer = Trainer(with_overrides(config, *keys, f"optimizer.lr={LR}"), World(0, 1, device))
    if "WARNING" in (description := trainer.model.precision.describe()):  # the time would be that of a fallback
        raise RuntimeError(description)
    set_weights(trainer.model, bias)
    trainer.schedule(100)
    return lambda samples: trainer.step(build_batch(trainer.config, samples, eos_id=-1)).losses[0]


def transformers_model(config: Config, experts: str) -> nn.Module:
    import transformers

    fields = config.model.model_dump(
        exclude={"scoring_func", "rope_parameters", "layer_types", "head_dim", "partial_rotary_factor"}
    )
    return transformers.DeepseekV3ForCausalLM(
        transformers.DeepseekV3Config(
            **fields | {"num_key_value_heads": config.model.num_attention_heads},
            use_cache=False,
            attn_implementation="sdpa",
            experts_implementation=experts,
        )
    )


def transformers_step(config: Config, setting: set[str], device: torch.device, bias: Tensor) -> Step:
    with device:
        model: Any = transformers_model(config, "grouped_mm" if "grouped" in setting else "eager")
    set_weights(model, bias)
    if "compile" in setting:
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)

    def loss(samples: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled="bf16" in setting):
            targets = samples[:, 1:].contiguous()
            return model(samples[:, :-1], labels=targets, shift_labels=targets).loss

    return _optimizer_step(model, loss)


def torchtitan_model(config: Config, flex: bool = False) -> nn.Module:
    """TorchTitan 0.3's DeepSeek-V3. Its experts always run as grouped BF16 GEMMs."""
    from torchtitan.models import deepseek_v3 as titan
    from torchtitan.models.common.attention import ScaledDotProductAttention

    m = config.model
    layers = titan._build_dsv3_layers(
        **m.model_dump(include={"kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"}),
        n_layers=m.num_hidden_layers,
        n_dense_layers=m.first_k_dense_replace,
        dim=m.hidden_size,
        n_heads=m.num_attention_heads,
        q_lora_rank=m.q_lora_rank or 0,
        mscale=1.0,
        dense_hidden_dim=m.intermediate_size,
        moe_hidden_dim=m.moe_intermediate_size,
        num_experts=m.n_routed_experts,
        num_shared_experts=m.n_shared_experts,
        router_top_k=m.num_experts_per_tok,
        router_score_func=m.scoring_func,
        router_num_expert_groups=m.n_group if m.n_group > 1 else None,
        router_num_limited_groups=m.topk_group if m.n_group > 1 else None,
        router_route_scale=m.routed_scaling_factor,
        router_route_norm=m.norm_topk_prob,
        attn_backend="flex",
        moe_comm_backend="standard",
        non_blocking_capacity_factor=None,
        rope=titan.ComplexRoPE.Config(dim=m.qk_rope_head_dim, max_seq_len=config.data.seq_len),
    )
    if not flex:  # its own configs no longer offer this, but FlexAttention has no backward pass on a CPU
        for layer in layers:
            layer.attention.inner_attention = ScaledDotProductAttention.Config()
    return titan.DeepSeekV3Model.Config(
        vocab_size=m.vocab,
        dim=m.hidden_size,
        tok_embeddings=titan.Embedding.Config(num_embeddings=m.vocab, embedding_dim=m.hidden_size),
        norm=titan.RMSNorm.Config(normalized_shape=m.hidden_size),
        lm_head=titan.Linear.Config(in_features=m.hidden_size, out_features=m.vocab),
        layers=layers,
    ).build()


def torchtitan_step(config: Config, setting: set[str], device: torch.device, bias: Tensor) -> Step:
    from torchtitan.components.loss import cross_entropy_loss

    with device:
        model: Any = torchtitan_model(config, "flex" in setting)
    set_weights(model, bias)
    if "float8" in setting:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        recipe = Float8LinearConfig.from_recipe_name("rowwise")
        convert_to_float8_training(model.layers, config=recipe, module_filter_fn=lambda _, name: "router" not in name)
    if "compile" in setting:
        from torchtitan.config import CompileConfig
        from torchtitan.distributed.compile import apply_compile

        apply_compile(model, compile_config=CompileConfig(), parallel_dims=SimpleNamespace(tp_enabled=False))
        cross_entropy_loss = torch.compile(cross_entropy_loss)
    if "bf16" in setting:  # its own way to mixed precision, even on one device
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        for module in [*model.layers.values(), model]:
            fully_shard(
                module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32), reshard_after_forward=False
            )

    def loss(samples: Tensor) -> Tensor:
        ids, targets = samples[:, :-1], samples[:, 1:]
        positions = torch.arange(ids.shape[1], device=device).expand_as(ids)
        masks = model.get_attention_masks(positions) if "flex" in setting else None
        return cross_entropy_loss(model(ids, positions, masks), targets) / targets.numel()

    return _optimizer_step(model, loss)


def _optimizer_step(model: nn.Module, loss: Callable[[Tensor], Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), LR, (0.9, 0.95), weight_decay=0.1, fused=True)

    def step(samples: Tensor) -> Tensor:
        (value := loss(samples)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step


STEPS = {"megatrain": megatrain_step, "transformers": transformers_step, "torchtitan": torchtitan_step}
