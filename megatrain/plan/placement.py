"""Whole layers on devices, for pipelined inference with weights that never move."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby, pairwise
from typing import Literal

from megatrain.config import ModelConfig
from megatrain.config.account import table, units
from megatrain.config.layout import balanced_split
from megatrain.errors import UserError
from megatrain.plan.devices import GB

Kind = Literal["dense", "linear", "table"]
Packing = list[list[int]]  # the layers of each device


@dataclass(frozen=True)
class Layer:
    name: str
    kind: Kind
    """Full attention, whose cache grows with the context; linear attention, with a fixed state; or no attention."""
    weight_bytes: float
    request_bytes: float = 0
    """Its cache or state for one request."""
    always_read: float = 0
    """Weights that every token reads."""
    routed: float = 0
    """Weights of which a token reads the share `chosen`."""
    chosen: float = 1
    flops: float = 0

    def need(self, requests: int) -> float:
        return self.weight_bytes + requests * self.request_bytes


def model_layers(model: ModelConfig, weight_bits: float, kv_bits: float, context: int) -> list[Layer]:
    """The embedding, each block, and the head together with all MTP depths, which draft beside it."""
    every, trunk, size = units(model, 2 * context - 1), model.num_hidden_layers, weight_bits / 8  # a mean of `context`
    rows, chosen = table(model).size * size, model.num_experts_per_tok / model.n_routed_experts
    # Decoding attends in the latent space: each head reads a token's cache for its score, and the latent for its sum.
    absorbed = 2 * model.num_attention_heads * (2 * model.kv_lora_rank + model.qk_rope_head_dim) * context
    layers = [Layer("embedding", "table", rows)]
    for index, unit in enumerate(every[1 : trunk + 1]):
        routed, cache = unit.expert_parameters * size, unit.cache_bytes(context, kv_bits)
        flops = unit.flops + (absorbed - unit.attention_flops) * (unit.attention == "dense")
        read = unit.active_parameters * size - routed * chosen
        kind: Kind = "linear" if unit.attention == "linear" else "dense"
        layers.append(Layer(str(index), kind, unit.parameters * size, cache, read, routed, chosen, flops))
    head, *drafts = every[trunk + 1 :]
    copies = any(unit.embeds for unit in drafts) and not model.tie_word_embeddings
    whole = rows * (1 + copies) + sum(unit.parameters for unit in (head, *drafts)) * size
    cache, kind = sum(unit.cache_bytes(context, kv_bits) for unit in drafts), "dense" if drafts else "table"
    return [*layers, Layer("head+mtp" if drafts else "head", kind, whole, cache, always_read=rows, flops=head.flops)]


def even_layers(
    parameters: float,
    active: float,
    linear: int,
    dense: int,
    weight_bits: float,
    cache_bytes: float,
    state_bytes: float,
) -> list[Layer]:
    """Layers of equal size: equal runs of linear ones, each before a dense one, while they last."""
    count, run = linear + dense, math.ceil(linear / max(1, dense))
    size, flops, layers = parameters * weight_bits / 8 / count, 2 * active / count, []
    for index in range(count):
        is_linear = linear > 0 and (index % (run + 1) < run or not dense)
        linear -= is_linear
        kind: Kind = "linear" if is_linear else "dense"
        request = state_bytes if is_linear else cache_bytes
        layers.append(Layer(str(index), kind, size, request, routed=size, chosen=active / parameters, flops=flops))
    return layers


def check_layers(layers: Sequence[Layer], memory: float, requests: int) -> None:
    layer = max(layers, key=lambda layer: layer.need(requests))
    if layer.need(requests) > memory:
        weights, cache = layer.weight_bytes / GB, requests * layer.request_bytes / GB
        fewer = "--weight-bits" if layer.weight_bytes >= memory else "--context, --kv-bits or --requests"
        raise UserError(
            f"layer {layer.name} is larger than the device's {memory / GB:g} GB: it has {weights:.3g} GB of weights "
            f"and {cache:.3g} GB of cache, and layers are never split. Lower {fewer}, or try --device-memory-gb "
            f"{math.ceil(layer.need(requests) / GB)}"
        )


def _fill(layers: Sequence[Layer], indices: Sequence[int], memory: float, requests: int) -> Packing:
    """In order, as many on each device as fit."""
    devices: Packing = []
    room = 0.0
    for index in indices:
        if not devices or layers[index].need(requests) > room:
            devices.append([])
            room = memory
        devices[-1].append(index)
        room -= layers[index].need(requests)
    return devices


def dense_alone(layers: Sequence[Layer], memory: float, requests: int, consecutive: bool) -> Packing:
    """Cerebras's rule: a dense layer has a device to itself and its cache, and linear layers pack as many as fit."""
    runs = [list(run) for kind, run in groupby(range(len(layers)), lambda i: layers[i].kind) if kind == "linear"]
    devices = [[index] for index, layer in enumerate(layers) if layer.kind != "linear"]
    for run in runs if consecutive else [list(chain(*runs))]:
        devices += _fill(layers, run, memory, requests)
    devices.sort()
    for end, pair in ((0, slice(0, 2)), (-1, slice(-2, None))):  # the embedding and head join their neighbours
        if layers[end].kind == "table":
            devices[pair] = _fill(layers, [index for device in devices[pair] for index in device], memory, requests)
    return devices


def spread(layers: Sequence[Layer], devices: int, requests: int = 0) -> Packing:
    """Consecutive layers on this many devices, with the fullest as empty as it can be."""
    if not 1 <= devices <= len(layers):
        raise UserError(f"the model has {len(layers)} parts, so it can use 1 to {len(layers)} devices, not {devices}")
    sizes = balanced_split(tuple(float(math.ceil(layer.need(requests))) for layer in layers), devices)
    return [list(range(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


def tight(layers: Sequence[Layer], memory: float, requests: int) -> Packing:
    """The fewest devices that hold consecutive layers of any kind."""
    return spread(layers, len(_fill(layers, range(len(layers)), memory, requests)), requests)


def split_units(model: ModelConfig, devices: int) -> tuple[range, ...]:
    """The units of `config.account` that each device holds. The head and all MTP depths share the last."""
    starts = [held[0] for held in spread(model_layers(model, 8, 8, 1), devices)]
    return tuple(range(*ends) for ends in pairwise([*starts, model.n_blocks + 2]))
