"""Packing whole layers onto devices, for pipelined inference with weights that never move.

Here a "layer" is a whole block, or the embedding, or the head. A dense layer has a KV cache, which grows with the
context. A linear layer keeps only a state of fixed size for each request.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from typing import Literal

from megatrain.config import ModelConfig
from megatrain.config.balance import balanced_split, spans_of
from megatrain.errors import UserError
from megatrain.plan.devices import GB
from megatrain.spec.model import ModelSpec, Unit, model_spec
from megatrain.spec.parameters import Cut

LayerKind = Literal["dense", "linear", "table"]
"""A `table` is the embedding or the head, which keeps nothing for a request."""
Packing = list[list[int]]
"""For each device, the indices of its layers."""


@dataclass(frozen=True)
class ServedLayer:
    """What one layer holds, reads and computes in decoding."""

    name: str
    kind: LayerKind
    weight_bytes: float
    request_bytes: float = 0
    """Its KV cache or state for one request."""
    always_read_bytes: float = 0
    """The weights that every token reads."""
    routed_bytes: float = 0
    """The weights of which a token reads only the share `routed_share`."""
    routed_share: float = 1
    flops: float = 0
    """For one token."""
    input_vectors: int = 1
    """How many vectors of the hidden size reach it for each token."""

    def bytes_for(self, requests: int) -> float:
        """The memory that it needs to hold so many requests."""
        return self.weight_bytes + requests * self.request_bytes


def model_layers(model: ModelConfig, weight_bits: float, kv_bits: float, context: int) -> list[ServedLayer]:
    """The embedding, each block, and the head, for requests of `context` tokens."""
    spec, weight_bytes = model_spec(model), weight_bits / 8
    trunk = spec.units[1 : model.num_hidden_layers + 1]
    return [
        ServedLayer("embedding", "table", spec.embedding.size * weight_bytes),
        *(_block(str(index), unit, weight_bytes, kv_bits, context) for index, unit in enumerate(trunk)),
        _head(spec, weight_bytes, kv_bits, context),
    ]


def _block(name: str, unit: Unit, weight_bytes: float, kv_bits: float, context: int) -> ServedLayer:
    routed_bytes = sum(weight.size for weight in unit.parameters if weight.cut is Cut.EXPERT_PARALLEL) * weight_bytes
    routed_share = unit.model.num_experts_per_tok / unit.model.n_routed_experts
    return ServedLayer(
        name,
        kind="dense" if any(layer.cache_width for layer in unit.layers) else "linear",
        weight_bytes=unit.size * weight_bytes,
        request_bytes=unit.cache_bytes(context, kv_bits),
        always_read_bytes=unit.active_size * weight_bytes - routed_bytes * routed_share,
        routed_bytes=routed_bytes,
        routed_share=routed_share,
        flops=unit.decoding_flops(context),
        input_vectors=unit.state.vectors,
    )


def _head(spec: ModelSpec, weight_bytes: float, kv_bits: float, context: int) -> ServedLayer:
    """The head, with all MTP depths, which draft beside it. They take memory, but their time is not counted."""
    head, *drafters = spec.units[spec.model.num_hidden_layers + 1 :]
    matrix_bytes = spec.head.size * weight_bytes
    needs_embedding = any(unit.embeds for unit in drafters) and not spec.model.tie_word_embeddings
    matrices = 2 if needs_embedding else 1
    return ServedLayer(
        "head+mtp" if drafters else "head",
        kind="dense" if drafters else "table",
        weight_bytes=matrices * matrix_bytes + sum(unit.size for unit in (head, *drafters)) * weight_bytes,
        request_bytes=sum(unit.cache_bytes(context, kv_bits) for unit in drafters),
        always_read_bytes=matrix_bytes,
        flops=head.decoding_flops(context),
        input_vectors=head.state.vectors,
    )


def even_layers(
    parameters: float,
    active: float,
    linear: int,
    dense: int,
    weight_bits: float,
    cache_bytes: float,
    state_bytes: float,
) -> list[ServedLayer]:
    """The layers of a model that is known only by its sizes. All have an equal share of the parameters.

    Equal runs of linear layers stand before each dense one, for as long as the linear ones last.
    """
    count, run = linear + dense, math.ceil(linear / max(1, dense))
    weight_bytes, flops = parameters * weight_bits / 8 / count, 2 * active / count
    layers, linear_left = [], linear
    for index in range(count):
        kind: LayerKind = "dense"
        request_bytes = cache_bytes
        if linear_left and (index % (run + 1) < run or not dense):
            kind, request_bytes = "linear", state_bytes
            linear_left -= 1
        layers.append(
            ServedLayer(
                str(index),
                kind,
                weight_bytes,
                request_bytes,
                flops=flops,
                routed_bytes=weight_bytes,
                routed_share=active / parameters,
            )
        )
    return layers


def check_layers(layers: Sequence[ServedLayer], memory: float, requests: int) -> None:
    """Raises UserError if some layer, with so many requests, does not fit on a device by itself."""
    layer = max(layers, key=lambda layer: layer.bytes_for(requests))
    if layer.bytes_for(requests) > memory:
        weights, cache = layer.weight_bytes / GB, requests * layer.request_bytes / GB
        fewer = "--weight-bits" if layer.weight_bytes >= memory else "--context, --kv-bits or --requests"
        raise UserError(
            f"layer {layer.name} is larger than the device's {memory / GB:g} GB: it has {weights:.3g} GB of weights "
            f"and {cache:.3g} GB of cache, and layers are never split. Lower {fewer}, or try --device-memory-gb "
            f"{math.ceil(layer.bytes_for(requests) / GB)}"
        )


def _fill(layers: Sequence[ServedLayer], indices: Sequence[int], memory: float, requests: int) -> Packing:
    """Packs the layers at `indices` in order, with as many on each device as fit."""
    devices: Packing = []
    room = 0.0
    for index in indices:
        needed = layers[index].bytes_for(requests)
        if not devices or needed > room:
            devices.append([])
            room = memory
        devices[-1].append(index)
        room -= needed
    return devices


def dense_alone(layers: Sequence[ServedLayer], memory: float, requests: int, consecutive: bool) -> Packing:
    """Cerebras's rule: a dense layer has a device to itself and its cache, and linear layers pack as many as fit.

    With `consecutive`, linear layers share a device only if no dense layer stands between them.
    """
    devices = [[index] for index, layer in enumerate(layers) if layer.kind != "linear"]
    by_kind = groupby(range(len(layers)), lambda index: layers[index].kind)
    linear_runs = [list(run) for kind, run in by_kind if kind == "linear"]
    for run in linear_runs if consecutive else [list(chain(*linear_runs))]:
        devices += _fill(layers, run, memory, requests)
    devices.sort()
    # The embedding and the head join their neighbours, if they fit.
    if layers[0].kind == "table":
        devices[:2] = _fill(layers, list(chain(*devices[:2])), memory, requests)
    if layers[-1].kind == "table":
        devices[-2:] = _fill(layers, list(chain(*devices[-2:])), memory, requests)
    return devices


def spread(layers: Sequence[ServedLayer], devices: int, requests: int = 0) -> Packing:
    """Consecutive layers on this many devices, with the fullest as empty as it can be."""
    if not 1 <= devices <= len(layers):
        raise UserError(f"the model has {len(layers)} parts, so it can use 1 to {len(layers)} devices, not {devices}")
    sizes = balanced_split(tuple(float(math.ceil(layer.bytes_for(requests))) for layer in layers), devices)
    return [list(span) for span in spans_of(sizes)]


def tight(layers: Sequence[ServedLayer], memory: float, requests: int) -> Packing:
    """Consecutive layers of any kind, spread over the fewest devices that hold them."""
    fewest = len(_fill(layers, range(len(layers)), memory, requests))
    return spread(layers, fewest, requests)


def split_units(model: ModelConfig, devices: int) -> tuple[range, ...]:
    """The units of `spec/model.py` that each device holds in inference. The head and all MTP depths share the last."""
    layers = model_layers(model, weight_bits=8, kv_bits=8, context=1)  # only their numbers of weights count
    starts = [held[0] for held in spread(layers, devices)]
    return tuple(range(start, stop) for start, stop in pairwise([*starts, len(model_spec(model).units)]))
