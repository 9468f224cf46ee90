"""Rotary position embeddings (RoPE), with YaRN for contexts longer than the original.

Channels turn in pairs, each pair by the token's position times its own frequency. YaRN slows the low frequencies down
by its factor, keeps the high ones, blends those between, and sharpens the softmax. Llama 3's scaling blends along
another curve, and leaves the softmax alone.
"""

import math

import torch
from torch import Tensor

from megatrain.config import ModelConfig
from megatrain.kernels.rotation import Rotation
from megatrain.schema.model import RopeParameters
from megatrain.spec.heads import head_sizes


def rotation(config: ModelConfig, positions: Tensor) -> Rotation:
    """The rotation of tokens at these positions [T]."""
    frequency, gain = frequencies(config.rope_parameters, head_sizes(config).rotated, positions.device)
    if config.mla_use_nope:
        frequency = torch.zeros_like(frequency)
    angle = positions[:, None, None].float() * frequency
    return Rotation(angle.cos() * gain, angle.sin() * gain, config.rope_interleave)


def frequencies(rope: RopeParameters, dim: int, device: torch.device) -> tuple[Tensor, float]:
    """Each pair's angle for one position, if `dim` channels are rotated; and YaRN's factor on their length."""
    pair = torch.arange(dim // 2, dtype=torch.float32, device=device)
    frequency, gain = 1.0 / rope.rope_theta ** (2 * pair / dim), 1.0
    if rope.rope_type == "yarn":
        # The pairs that turn beta_fast and beta_slow times over the original context bound a linear blend.
        fast, slow = (
            dim * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta) / 2
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), dim - 1)
        frequency = torch.lerp(frequency, frequency / rope.factor, ((pair - low) / (high - low or 0.001)).clamp(0, 1))
        gain = _temperature(rope.factor, 1.0)
        if rope.mscale and rope.mscale_all_dim:
            gain = _temperature(rope.factor, rope.mscale) / _temperature(rope.factor, rope.mscale_all_dim)
    if rope.rope_type == "llama3":
        turns = frequency * (rope.original_max_position_embeddings / (2 * math.pi))
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        frequency = torch.lerp(frequency / rope.factor, frequency, kept.clamp(0, 1))
    return frequency, gain


def softmax_scale(config: ModelConfig) -> float:
    """The factor on attention's scores: 1 / √(head size), times YaRN's correction."""
    rope = config.rope_parameters
    return config.qk_head_dim**-0.5 * _temperature(rope.factor, rope.mscale_all_dim) ** 2


def _temperature(factor: float, mscale: float) -> float:
    return 0.1 * mscale * math.log(factor) + 1.0
