"""What a packing of layers onto devices can serve: how many requests, at what latency and throughput.

A layer takes as long as reading its weights and caches, or as its FLOPs if those take longer. Both are at the device's
peak rates, so speeds are upper bounds. The fields of these classes are the keys of `megatrain place --json`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from megatrain.plan.devices import GB, Device
from megatrain.plan.placement import Packing, ServedLayer

LARGEST_MICRO_BATCH = 1024
HIDDEN_VALUE_BYTES = 2
"""The hidden state passes between devices in BF16."""


@dataclass(frozen=True)
class DeviceContents:
    """What one device holds."""

    layers: list[str]
    kinds: list[str]
    weight_bytes: int
    cache_room_bytes: int
    requests: int | None
    """How many fit in that room; None if its layers keep nothing."""


@dataclass(frozen=True)
class Throughput:
    """The speed of decoding at one size of micro-batch."""

    micro_batch_size: int
    requests: int
    """In flight: a micro-batch on each device, if the caches hold that many."""
    latency_s: float
    tokens_per_s: float
    tokens_per_s_per_megawatt: float | None


@dataclass(frozen=True)
class Deployment:
    """One packing, and what it can serve. There are no speeds if the device's memory bandwidth is not known."""

    devices: int
    requests: int
    """How many the caches hold."""
    requests_to_fill_pipe: int
    hops: int
    """Moves between devices for one token, with the return to the first."""
    latency_s: float | None
    """Of one token of one request."""
    throughput: list[Throughput]
    placement: list[DeviceContents]


def assess(
    layers: Sequence[ServedLayer], packing: Packing, device: Device, hidden_size: int, weight_bits: float
) -> Deployment:
    """Works out a packing's capacity, and its speed at each micro-batch size that is a power of two."""
    devices = len(packing)
    contents = [_contents([layers[index] for index in held], device.memory) for held in packing]
    capacity = min(held.requests for held in contents if held.requests is not None)
    device_of = {index: number for number, held in enumerate(packing) for index in held}
    moved = [layers[b].input_vectors for a, b in pairwise([*range(len(layers)), 0]) if device_of[a] != device_of[b]]
    hops, mean_width = len(moved), hidden_size * sum(moved) / max(1, len(moved))
    if not device.memory_gb_per_s:
        return Deployment(devices, capacity, devices, hops, None, [], contents)

    bandwidth = device.memory_gb_per_s * GB
    tflops = device.fp8_tflops if weight_bits <= 8 and device.fp8_tflops else device.bf16_tflops
    wire_gb_per_s = device.link_gb_per_s if devices <= device.per_node else device.network_gb_per_s

    def throughput(batch: int, batches_in_flight: int) -> Throughput:
        stages = [sum(_layer_seconds(layers[index], batch, bandwidth, tflops) for index in held) for held in packing]
        hop = device.hop_us / 1e6
        if wire_gb_per_s:
            hop += HIDDEN_VALUE_BYTES * batch * mean_width / wire_gb_per_s / GB
        round_trip, queue_at_slowest = sum(stages) + hops * hop, batches_in_flight * max(stages)
        latency = max(round_trip, queue_at_slowest)
        tokens_per_s = batch * batches_in_flight / latency
        per_megawatt = tokens_per_s * 1e6 / device.watts / devices if device.watts else None
        return Throughput(batch, batch * batches_in_flight, latency, tokens_per_s, per_megawatt)

    batches = [1 << power for power in range(min(capacity, LARGEST_MICRO_BATCH).bit_length())]
    speeds = [throughput(batch, min(devices, capacity // batch)) for batch in batches]
    return Deployment(devices, capacity, devices, hops, throughput(1, 1).latency_s, speeds, contents)


def _layer_seconds(layer: ServedLayer, batch: int, bandwidth: float, tflops: float | None) -> float:
    """For one token of each of `batch` requests. An expert is read once, if any of them chooses it."""
    share_read = 1 - (1 - layer.routed_share) ** batch
    read = layer.always_read_bytes + layer.routed_bytes * share_read + batch * layer.request_bytes
    arithmetic = batch * layer.flops / tflops / 1e12 if tflops else 0
    return max(read / bandwidth, arithmetic)


def _contents(layers: list[ServedLayer], memory: float) -> DeviceContents:
    weight_bytes = sum(layer.weight_bytes for layer in layers)
    request_bytes = sum(layer.request_bytes for layer in layers)
    room = memory - weight_bytes
    return DeviceContents(
        layers=[layer.name for layer in layers],
        kinds=[layer.kind for layer in layers],
        weight_bytes=round(weight_bytes),
        cache_room_bytes=round(room),
        requests=int(room // request_bytes) if request_bytes else None,
    )
