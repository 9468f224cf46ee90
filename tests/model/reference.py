"""transformers' DeepSeek-V3 with the same weights as one of our models."""

import torch
import transformers
from transformers.modeling_layers import MtpLayer
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3DecoderLayer, DeepseekV3RMSNorm

from megatrain.model import Model
from megatrain.precision import Precision
from megatrain.schema.model import ROPE_KEYS


def random_model(config, seed=0):
    """Norm weights and router biases are random too, so that a mix-up between them shows."""
    torch.manual_seed(seed)
    model = Model(config.model, Precision(config.precision, torch.device("cpu")))
    for name, tensor in model.state_dict().items():
        tensor.normal_(1.0 if "norm" in name else 0.0, 0.15)
    return model


def their_names(config, tensors):
    """Our weights or gradients, as named and shaped in transformers' memory. MTP modules go under `mtp.`."""
    renamed = {}
    for name, tensor in tensors.items():
        parts = name.split(".")
        if parts[0] == "layers" and (depth := int(parts[1]) - config.num_hidden_layers) >= 0:
            inner = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "norm": "post_norm"}
            name = ".".join(["mtp", str(depth), inner.get(parts[2], f"mtp_block.{parts[2]}"), *parts[3:]])
        elif parts[0] != "lm_head":
            name = f"model.{name}"
        if "latent_proj" in name:
            rank = config.q_lora_rank or 0
            renamed[name.replace("latent_proj", "kv_a_proj_with_mqa")] = tensor[rank:]
            renamed |= {name.replace("latent_proj", "q_a_proj"): tensor[:rank]} if rank else {}
        elif ".experts." in name:
            renamed[name.removesuffix(".weight")] = tensor.unflatten(0, (config.n_routed_experts, -1))
        elif "gate_up_proj" in name:
            renamed[name.replace("gate_up", "gate")], renamed[name.replace("gate_up", "up")] = tensor.chunk(2)
        else:
            renamed[name.replace("q_proj", "q_b_proj") if config.q_lora_rank else name] = tensor
    return renamed


class ParallelHead(torch.nn.Module):
    def __init__(self, config, block, norm, index):
        super().__init__()
        self.mtp_block, self.post_norm = block(config, index), norm(config.hidden_size, config.rms_norm_eps)


def reference_model(model):
    ours = model.config
    fields = ours.model_dump(
        exclude={"scoring_func", "rope_parameters", "layer_types", "head_dim", "partial_rotary_factor"}
    )
    rope = ours.rope_parameters.model_dump(
        include={"rope_type", "rope_theta", *ROPE_KEYS[ours.rope_parameters.rope_type]}
    )
    fields |= {"rope_parameters": rope, "num_key_value_heads": ours.num_attention_heads, "attn_implementation": "eager"}
    weights = their_names(ours, model.state_dict())
    if ours.scoring_func == "softmax":
        config = transformers.DeepseekV2Config(
            **fields, topk_method="group_limited_greedy", experts_implementation="eager"
        )
        reference = transformers.DeepseekV2ForCausalLM(config)
        weights = {name: tensor for name, tensor in weights.items() if "bias" not in name}
    else:
        config = transformers.DeepseekV3Config(**fields, experts_implementation="eager")
        reference = transformers.DeepseekV3ForCausalLM(config)
    reference.mtp = torch.nn.ModuleList(
        (MtpLayer if ours.mtp_style == "chain" else ParallelHead)(
            config, DeepseekV3DecoderLayer, DeepseekV3RMSNorm, index
        )
        for index in range(ours.num_hidden_layers, ours.n_blocks)
    )
    if ours.tie_word_embeddings:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    reference.load_state_dict(weights)
    return reference


def reference_logits(reference, ids):
    """By depth. Depth k runs transformers' MTP layer on the first S − k positions alone."""
    hidden = reference.model(ids, use_cache=False).last_hidden_state
    logits = [reference.lm_head(hidden)]
    for depth, layer in enumerate(reference.mtp, 1):
        length = ids.shape[1] - depth
        positions, mask = (
            torch.arange(depth, ids.shape[1])[None],
            torch.full((1, 1, length, length), -torch.inf).triu(1),
        )
        rotary = reference.model.rotary_emb(hidden, positions)
        if isinstance(layer, ParallelHead):
            state = layer.mtp_block(hidden[:, :length], attention_mask=mask, position_embeddings=rotary)
            logits.append(reference.lm_head(layer.post_norm(state)))
            continue
        hidden = layer(reference.model.embed_tokens(ids[:, depth:]), hidden[:, :length], rotary, mask, positions, None)
        logits.append(reference.lm_head(hidden))
    return logits
