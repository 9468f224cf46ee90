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
        if name.endswith(("e_score_correction_bias", "expert_bias")):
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

    fields = config.model.model_dump(exclude={"scoring_func", "rope_parameters", "layer_types"})
    return transformers.DeepseekV3ForCausalLM(
        transformers.DeepseekV3Config(
            **fields,
            num_key_value_heads=config.model.num_attention_heads,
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

    def loss(samples: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled="bf16" in setting):
            targets = samples[:, 1:].contiguous()
            return model(samples[:, :-1], labels=targets, shift_labels=targets).loss

    return _optimizer_step(model, loss)


def torchtitan_model(config: Config, grouped: bool, attention: str = "sdpa") -> nn.Module:
    from torchtitan.models.deepseek_v3.model.args import DeepSeekV3ModelArgs
    from torchtitan.models.deepseek_v3.model.model import DeepSeekV3Model
    from torchtitan.models.moe import MoEArgs

    m = config.model
    moe = MoEArgs(
        num_experts=m.n_routed_experts,
        num_shared_experts=m.n_shared_experts,
        top_k=m.num_experts_per_tok,
        route_norm=m.norm_topk_prob,
        route_scale=m.routed_scaling_factor,
        num_expert_groups=m.n_group if m.n_group > 1 else None,
        num_limited_groups=m.topk_group if m.n_group > 1 else None,
        use_grouped_mm=grouped,
    )
    same = m.model_dump(include={"vocab_size", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"})
    args = DeepSeekV3ModelArgs(
        **same,
        max_seq_len=config.data.seq_len,
        dim=m.hidden_size,
        inter_dim=m.intermediate_size,
        moe_inter_dim=m.moe_intermediate_size,
        n_layers=m.num_hidden_layers,
        n_dense_layers=m.first_k_dense_replace,
        n_heads=m.num_attention_heads,
        q_lora_rank=m.q_lora_rank or 0,
        moe_args=moe,
        attn_type=attention,
    )
    args.moe_impl = "standard"
    return DeepSeekV3Model(args)


def allow_integer_histc() -> None:
    """TorchTitan counts tokens with a histc of integers, which only CUDA has."""
    histc = torch.histc
    torch.histc = lambda x, **bins: histc(x.float(), **bins).long()


def torchtitan_step(config: Config, setting: set[str], device: torch.device, bias: Tensor) -> Step:
    from torchtitan.components.loss import cross_entropy_loss

    with device:
        model: Any = torchtitan_model(config, "grouped" in setting, "flex" if "flex" in setting else "sdpa")
    set_weights(model, bias)
    if device.type == "cpu":
        allow_integer_histc()
    if "float8" in setting:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        recipe = Float8LinearConfig.from_recipe_name("rowwise")
        convert_to_float8_training(model.layers, config=recipe, module_filter_fn=lambda _, name: "router" not in name)
    if "compile" in setting:
        from torchtitan.models.llama4.infra.parallelize import apply_compile

        apply_compile(model, SimpleNamespace(backend="inductor"), ep_enabled=False)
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
        masks = model.get_attention_masks(ids, None) if "flex" in setting else None
        return cross_entropy_loss(model(ids, attention_masks=masks), targets) / targets.numel()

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
