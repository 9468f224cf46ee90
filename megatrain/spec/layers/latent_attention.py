"""The spec of multi-head latent attention (MLA), from DeepSeek-V2.

Keys and values are expanded from one narrow latent for each token, and queries usually from a second. Under tensor
parallelism a rank computes the latents of its own tokens, gathers them, and runs its share of the heads on all tokens.
Under context parallelism it gathers the key-value latents and rotary keys of the rest of the sequence too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from megatrain.errors import UserError
from megatrain.recipes import Recipe
from megatrain.schema.config import Config
from megatrain.schema.fields import divisors
from megatrain.schema.model import FULL_ATTENTION
from megatrain.spec.costs import FP32_BYTES, ContextTraffic, Footprint, Workload
from megatrain.spec.layer import Collective, LayerSpec
from megatrain.spec.parameters import Cut, HeadPart, ParameterSpec, RotaryRows, linear_weight, norm_weight

LATENT_NORM_EPS = 1e-6
"""As in transformers, the two latent norms ignore `rms_norm_eps`."""
QUERIES_TO_FILL_A_GPU = 1 << 16
"""Tokens times heads in one call of attention: about four blocks of queries for each multiprocessor."""


def heads_at_once(heads: int, rows: int, tokens: int, cp: int, recipe: Recipe, gpu: bool) -> int:
    """How many of a rank's heads, each with so many `rows` of `kv_b_proj`, it expands together under `cp`.

    Their keys for the whole sequence should take half of what all heads' would for the rank's own `tokens`.
    """
    wanted = max(heads // (2 * cp), QUERIES_TO_FILL_A_GPU // tokens if gpu else 0)
    possible = [count for count in divisors(heads) if count == heads or count * rows % recipe.block_size == 0]
    return max((count for count in possible if count <= wanted), default=min(possible))


class LatentAttentionSpec(LayerSpec):
    module = "megatrain.model.layers.latent_attention:LatentAttention"
    layer_type = FULL_ATTENTION
    recomputed_projections: ClassVar[tuple[str, ...]] = ("q_proj", "kv_b_proj")

    @classmethod
    def check_run(cls, config: Config) -> None:
        if config.optimizer.qk_clip and not any(
            cls.is_in(config.model, block) for block in range(config.model.n_blocks)
        ):
            raise UserError(
                "optimizer.qk_clip has no effect, as no block has latent attention; try optimizer.qk_clip=null"
            )

    def parameters(self) -> Sequence[ParameterSpec]:
        model, normal = self.model, self.normal
        width, heads = model.hidden_size, model.num_attention_heads
        q_rank, kv_rank = model.q_lora_rank or 0, model.kv_lora_rank
        latents = {"q_a_proj": q_rank, "kv_a_proj_with_mqa": kv_rank + model.qk_rope_head_dim}
        queries = {"q_b_proj" if q_rank else "q_proj": heads * model.qk_head_dim}
        keys_and_values, outputs = heads * (model.qk_nope_head_dim + model.v_head_dim), heads * model.v_head_dim
        q_side = "the queries (num_attention_heads × (qk_nope_head_dim + qk_rope_head_dim))"
        kv_side = "the keys and values (num_attention_heads × (qk_nope_head_dim + v_head_dim))"
        o_side = "the attention output (num_attention_heads × v_head_dim)"
        latent_proj = linear_weight("latent_proj", width, latents, normal)
        q_proj = linear_weight("q_proj", q_rank or width, queries, normal, Cut.COLUMN_PARALLEL, q_side)
        kv_b_proj = linear_weight("kv_b_proj", kv_rank, keys_and_values, normal, Cut.COLUMN_PARALLEL, kv_side)
        g_proj = linear_weight("g_proj", width, outputs, normal, Cut.COLUMN_PARALLEL, o_side)
        nope, rope = model.qk_nope_head_dim, model.qk_rope_head_dim
        # All heads share the rotary key, so QK-clip cannot touch it, and scales the rotary query by all of γ instead.
        q_parts, kv_parts = (HeadPart(nope, 0.5), HeadPart(rope, 1)), (HeadPart(nope, 0.5), HeadPart(model.v_head_dim))
        return [
            replace(
                latent_proj,
                rotary=RotaryRows(rope, of_every=latent_proj.rows),
                unpublished_parts=(q_rank, kv_rank, rope),
            ),
            *([norm_weight("q_a_layernorm", q_rank)] if q_rank else []),
            replace(q_proj, rotary=RotaryRows(rope, of_every=model.qk_head_dim), head_parts=q_parts),
            norm_weight("kv_a_layernorm", kv_rank),
            replace(kv_b_proj, head_parts=kv_parts),
            *([replace(g_proj, head_parts=(HeadPart(model.v_head_dim),))] if model.mla_use_output_gate else []),
            linear_weight("o_proj", outputs, width, normal, Cut.ROW_PARALLEL, o_side),
        ]

    def collectives(self) -> Sequence[tuple[str, Collective]]:
        reads_input = {"q_proj": not self.model.q_lora_rank, "g_proj": self.model.mla_use_output_gate}
        inputs = [(path, Collective.GATHER_INPUT) for path, reads in reads_input.items() if reads]
        return [("latent_proj", Collective.GATHER_OUTPUT), *inputs, ("o_proj", Collective.SCATTER_OUTPUT)]

    def tensor_parallel_heads(self) -> Mapping[str, int]:
        return {"model.num_attention_heads": self.model.num_attention_heads}

    def context_traffic(self, work: Workload) -> ContextTraffic:
        """A rank sends what the KV cache would hold of its tokens, and expands the others' into keys and values."""
        model = self.model
        head_rows = (work.cp - 1) * work.tokens * model.num_attention_heads // work.tp
        expanded = model.qk_nope_head_dim + model.v_head_dim
        moved = expanded + model.qk_nope_head_dim + model.qk_head_dim  # the GEMM's result, and joining the keys
        return work.context_gather(work.tokens * self.cache_width)._replace(
            repeated_flops=2 * head_rows * expanded * model.kv_lora_rank,
            repeated_bytes=head_rows * moved * work.value_bytes,
        )

    def mixing_flops(self, seq_len: int) -> float:
        """A query sees (seq_len + 1) / 2 keys on average, and spends 2 FLOPs on each channel of each key and value."""
        return self.model.num_attention_heads * (self.model.qk_head_dim + self.model.v_head_dim) * (seq_len + 1)

    @property
    def clipped_heads(self) -> int:
        return self.model.num_attention_heads

    @property
    def cache_width(self) -> int:
        return self.model.kv_lora_rank + self.model.qk_rope_head_dim

    @property
    def score_heads(self) -> int:
        return self.model.num_attention_heads

    def decoding_flops(self, context: int) -> float:
        """Decoding attends in the latent space: each head scores a token's whole cache, and sums the latents."""
        model = self.model
        return 2 * model.num_attention_heads * (2 * model.kv_lora_rank + model.qk_rope_head_dim) * context

    def footprint(self, work: Workload) -> Footprint:
        model, tokens, value = self.model, work.tokens, work.value_bytes
        width, q_rank = model.hidden_size, model.q_lora_rank or 0
        qk_dim, v_dim = model.qk_head_dim, model.v_head_dim
        latent_width = q_rank + model.kv_lora_rank + model.qk_rope_head_dim
        heads = model.num_attention_heads // work.tp
        head_rows = tokens * heads

        norm_input = work.own_tokens * width * value
        latents = tokens * latent_width * value
        log_sum_exp = head_rows * FP32_BYTES
        gathered_input = tokens * width * value if work.tp > 1 and not q_rank else 0  # which q_proj reads
        qkv = head_rows * (2 * qk_dim + v_dim if work.cp == 1 else qk_dim) * value  # under cp, only the queries
        all_keys = 0 if work.cp == 1 else work.cp * tokens * (model.kv_lora_rank + model.qk_rope_head_dim)
        up_to_qkv = norm_input + latents + log_sum_exp + gathered_input + qkv + all_keys * value
        output = head_rows * v_dim * value
        quantized_output = head_rows * v_dim * work.saved_bytes if work.quantized else 0  # o_proj saves this or that
        joined_output = output if work.cp > 1 and not work.quantized else 0  # a copy of the groups' outputs
        saved = up_to_qkv + output + quantized_output + joined_output

        # Backward peaks in one of three places. A tensor's gradient is as large as the tensor.
        tiles = work.gradient_bytes if work.quantized else 0
        gathered = value if work.tp > 1 else 0
        layer_gradient = tokens * width * (gathered + tiles)
        in_o_proj = saved + layer_gradient + output + work.widened(tokens, width, heads * v_dim)
        in_attention: float = up_to_qkv + output + (qkv + output)
        if work.cp > 1:
            in_attention += self._group_bytes(work) + all_keys * (FP32_BYTES + value)
        query_gradient = head_rows * qk_dim * (value + tiles)
        in_q_proj = up_to_qkv + query_gradient + work.widened(tokens, heads * qk_dim, q_rank or width)

        wgrad_operands = (
            work.own_tokens * (width + latent_width)  # of latent_proj
            + tokens * ((q_rank or width) + heads * qk_dim)  # of q_proj
            + (work.cp == 1) * tokens * (model.kv_lora_rank + heads * (model.qk_nope_head_dim + v_dim))  # of kv_b_proj
            + tokens * width  # o_proj's gradient; its input is the tensor that it saved
        )
        delayed = wgrad_operands * work.operand_bytes + (quantized_output or output)
        if work.recompute == "projections":
            saved -= gathered_input + qkv
        if model.mla_use_output_gate:  # the gate, its gathered input, and the product if o_proj saves no tiles
            gate = output + tokens * width * gathered + (0 if work.quantized else output - joined_output)
            saved, in_o_proj = saved + gate, in_o_proj + gate + 2 * output
            delayed += tokens * (width + heads * v_dim) * work.operand_bytes
        return Footprint(saved, max(in_o_proj, in_attention, in_q_proj), delayed)

    def _group_bytes(self, work: Workload) -> float:
        """Under context parallelism: a group of heads' keys and values for all tokens, and their gradients."""
        model, expanded = self.model, self.model.qk_nope_head_dim + self.model.v_head_dim
        heads = model.num_attention_heads // work.tp
        group = heads_at_once(heads, expanded, work.tokens, work.cp, work.recipe, work.gpu)
        return work.cp * work.tokens * group * (expanded + 2 * model.qk_head_dim + model.v_head_dim) * work.value_bytes
