"""What a packing of layers can serve. Speeds are upper bounds, from the device's peak rates."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from megatrain.plan.devices import GB, Device
from megatrain.plan.placement import Layer, Packing


@dataclass(frozen=True)
class Holding:
    layers: list[str]
    kinds: list[str]
    weight_bytes: int
    cache_room_bytes: int
    requests: int | None
    """How many fit in that room; None if its layers keep nothing."""


@dataclass(frozen=True)
class Throughput:
    micro_batch_size: int
    requests: int
    """In flight: a micro-batch on each device, if the caches hold that many."""
    latency_s: float
    tokens_per_s: float
    tokens_per_s_per_megawatt: float | None


@dataclass(frozen=True)
class Deployment:
    devices: int
    requests: int
    """How many the caches hold."""
    requests_to_fill_pipe: int
    hops: int
    """Moves between devices for one token, with the return to the first."""
    latency_s: float | None
    """Of one token of one request."""
    throughput: list[Throughput]
    placement: list[Holding]


def assess(
    layers: Sequence[Layer], packing: Packing, device: Device, hidden_size: int, weight_bits: float
) -> Deployment:
    holdings = [_holding([layers[index] for index in held], device.memory) for held in packing]
    capacity = min(holding.requests for holding in holdings if holding.requests is not None)
    home = {index: number for number, held in enumerate(packing) for index in held}
    hops = sum(home[a] != home[b] for a, b in pairwise([*range(len(layers)), 0]))
    tflops = (weight_bits <= 8 and device.fp8_tflops) or device.bf16_tflops

    def seconds(layer: Layer, batch: int, bandwidth: float) -> float:
        read = layer.always_read + layer.routed * (1 - (1 - layer.chosen) ** batch) + batch * layer.request_bytes
        return max(read / bandwidth, batch * layer.flops / tflops / 1e12 if tflops else 0)

    def run(batch: int, in_flight: int, bandwidth: float) -> Throughput:
        stages = [sum(seconds(layers[index], batch, bandwidth) for index in held) for held in packing]
        wire = device.link_gb_per_s if len(packing) <= device.per_node else device.network_gb_per_s
        hop = device.hop_us / 1e6 + (2 * batch * hidden_size / wire / GB if wire else 0)
        latency = max(sum(stages) + hops * hop, in_flight * max(stages))  # or requests queue at the slowest device
        rate = batch * in_flight / latency
        per_megawatt = device.watts and rate * 1e6 / device.watts / len(packing)
        return Throughput(batch, batch * in_flight, latency, rate, per_megawatt)

    rows, latency = [], None
    if device.memory_gb_per_s:
        bandwidth, sizes = device.memory_gb_per_s * GB, [1 << power for power in range(min(capacity.bit_length(), 11))]
        rows = [run(size, min(len(packing), capacity // size), bandwidth) for size in sizes]
        latency = run(1, 1, bandwidth).latency_s
    return Deployment(len(packing), capacity, len(packing), hops, latency, rows, holdings)


def _holding(layers: list[Layer], memory: float) -> Holding:
    weights, request = sum(layer.weight_bytes for layer in layers), sum(layer.request_bytes for layer in layers)
    names, kinds, room = [layer.name for layer in layers], [str(layer.kind) for layer in layers], memory - weights
    return Holding(names, kinds, round(weights), round(room), int(room // request) if request else None)
