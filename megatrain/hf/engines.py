"""What vLLM and SGLang need of an export. It is read from the source of vLLM 0.36 and SGLang 1.0, and was never run."""

from collections.abc import Collection, Sequence

from megatrain.config import ModelConfig
from megatrain.hf.config import KIMI, V2
from megatrain.hf.names import PublishedTensor
from megatrain.spec.layers.latent_attention import LATENT_NORM_EPS
from megatrain.spec.sizes import TILE

KIMI_OUTPUT_NORM_EPS = 1e-5
VLLM_CACHE_WIDTHS = (320, 512, 576)
# The engines stack some matrices into one module, and ask by that module's name whether it is quantised.
_STACKED_AS = {
    "gate_proj": ("gate_up_proj",),
    "q_a_proj": ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"),
    "k_proj": ("in_proj_qkvgfab", "qkv_proj"),
}


def misread_in_fp8(name: str, config: ModelConfig, kind: str) -> bool:
    """Whether an engine would load this tensor of ours with the wrong scales, whatever its shape.

    In Kimi-Linear, vLLM stacks q, k, v, b and f_a, where b's few rows put f_a's scales in the wrong block. SGLang
    takes kv_b_proj's codes without their scales.
    """
    if kind != KIMI or ".self_attn." not in name:
        return False
    linear = config.layer_type_of(int(name.split(".")[1])) == "linear_attention"
    return name.endswith(("qkv_proj.weight", "latent_proj.weight") if linear else "kv_b_proj.weight")


def engines_take_blocks(stack: Sequence[PublishedTensor]) -> bool:
    """Whether the engines run these stacked matrices in FP8.

    They quantise the input in whole blocks, and each matrix has to start at a block. Experts are all one stack.
    """
    aligned = stack if ".experts." in stack[0].name else stack[:-1]
    return all(part.shape[1] % TILE == 0 for part in stack) and all(part.shape[0] % TILE == 0 for part in aligned)


def with_engine_names(modules: Collection[str], config: ModelConfig) -> set[str]:
    """The published names of unquantised modules, and the other names under which an engine looks for them."""
    names = set(modules)
    for module in modules:
        parent, _, layer = module.rpartition(".")
        names |= {f"{parent}.{stacked}" for stacked in _STACKED_AS.get(layer, ())}
    # SGLang calls Kimi's experts `mlp`, and its one MTP layer `decoder`.
    names |= {name.replace(".block_sparse_moe.", ".mlp.") for name in names}
    return names | {name.replace(f".layers.{config.num_hidden_layers}.", ".decoder.") for name in names}


def engine_limits(config: ModelConfig, kind: str) -> list[str]:
    """A sentence for each way in which an engine would refuse this model, or compute it differently."""
    depth, width, rope = (
        config.num_nextn_predict_layers,
        config.kv_lora_rank + config.qk_rope_head_dim,
        config.rope_parameters,
    )
    has_experts, eps = config.is_moe(config.n_blocks - 1), config.rms_norm_eps
    reach = rope.original_max_position_embeddings * rope.factor
    limits = [
        (
            width not in VLLM_CACHE_WIDTHS,
            f"vLLM's MLA kernels, other than TRITON_MLA, take a cached width (kv_lora_rank + qk_rope_head_dim) of "
            f"320, 512 or 576, and this model's is {width}",
        ),
        (
            eps != LATENT_NORM_EPS,
            f"vLLM and SGLang use rms_norm_eps={eps:g} in the latent norms too, where megatrain and transformers use "
            f"{LATENT_NORM_EPS:g}, so their logits differ slightly",
        ),
        (
            kind == KIMI and eps != KIMI_OUTPUT_NORM_EPS,
            f"vLLM and SGLang use {KIMI_OUTPUT_NORM_EPS:g} in delta attention's output norm, where this model has "
            f"rms_norm_eps={eps:g}, so their logits differ slightly",
        ),
        (kind == KIMI and config.q_lora_rank, "SGLang cannot load a Kimi-Linear model that has a q_lora_rank"),
        (depth and kind == V2, "vLLM and SGLang do not draft with the MTP layers of a DeepSeek-V2 model"),
        (
            depth > 1 and kind != V2,
            f"SGLang drafts at depth 1 only, and refuses num_nextn_predict_layers={depth} for speculative decoding",
        ),
        (depth and not has_experts, "SGLang cannot draft with an MTP layer that has no experts"),
        (
            has_experts and not config.n_shared_experts,
            "vLLM builds a shared expert of width 0 for this model, which its kernels may refuse",
        ),
        (
            config.index_topk and config.index_head_dim != TILE,
            f"vLLM and SGLang cache the indexer's keys in FP8 blocks of {TILE}, and this model has "
            f"index_head_dim={config.index_head_dim}",
        ),
        (
            rope.rope_type == "yarn" and config.max_position_embeddings > reach,
            f"vLLM's rotary table ends at YaRN's factor times the original context; use --max-model-len {reach:.0f}",
        ),
    ]
    return [sentence for applies, sentence in limits if applies]
