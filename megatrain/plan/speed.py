"""An estimate of a step's time. None of its constants was fitted to a run of this trainer."""

import json
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from megatrain.config.text import MAX_FILE_BYTES
from megatrain.errors import UserError
from megatrain.plan.activations import unit_footprint
from megatrain.plan.bubble import bubble_time
from megatrain.plan.devices import GB, Device
from megatrain.plan.job import Job, Shape, Sharing, held
from megatrain.plan.traffic import Traffic, data_traffic, hidden_bytes, unit_traffic
from megatrain.schema.fields import Positive

PRODUCT_SHARE, ATTENTION_SHARE, BANDWIDTH_SHARE = 0.65, 0.5, 0.8  # of the peak
HOST_SECONDS = 1e-3  # to launch one block's forward
HIDDEN_SHARE = 0.8  # of data parallelism's traffic, where there is computation to hide it behind
RAMP_GROUPS = 256


@dataclass(frozen=True)
class Rates:
    """Sustained FLOP/s and bytes/s."""

    products: float
    head: float
    attention: float
    memory: float
    link: float
    network: float
    per_node: int

    def ring(self, size: int, stride: int) -> float:
        """For a collective over every `stride`th rank. Across nodes, it uses the network ports of all its members."""
        inside = size * stride <= self.per_node
        return self.link if inside else min(self.link, self.network * max(1, self.per_node // stride))


def _formats(recipe: str) -> tuple[str, str]:
    """Of the linear layers, and of the head and attention."""
    return recipe if recipe in ("fp32", "bf16") else "fp8", "fp32" if recipe == "fp32" else "bf16"


def assumed_rates(device: Device, recipe: str) -> Rates:
    keys = [*(f"{name}_tflops" for name in _formats(recipe)), "memory_gb_per_s", "link_gb_per_s", "network_gb_per_s"]
    if missing := sorted({key for key in keys if getattr(device, key) is None}):
        raise UserError(
            f"cannot plan precision.recipe={recipe} on {device.name}, which has no {', '.join(missing)}; "
            "try --device h100, or a device file that gives them"
        )
    products, plain, *bandwidths = (getattr(device, key) for key in keys)
    memory, link, network = (rate * GB * BANDWIDTH_SHARE for rate in bandwidths)
    arithmetic = products * 1e12 * PRODUCT_SHARE, plain * 1e12 * PRODUCT_SHARE, plain * 1e12 * ATTENTION_SHARE
    return Rates(*arithmetic, memory, link, network, device.per_node)


class _Report(BaseModel):
    """The part of `megatrain doctor --json` that is read."""

    matmul_tflops: dict[str, Positive]
    memory_gb_per_s: Positive | None = None
    collectives_gb_per_s: dict[str, dict[str, Positive]] = {}


def measured_rates(path: Path, assumed: Rates, recipe: str) -> tuple[Rates, list[str]]:
    """The rates, with those that the report has in place of the assumed ones; and their names."""
    try:
        with path.open("rb") as file:
            report = _Report.model_validate(json.loads(file.read(MAX_FILE_BYTES)))
    except (OSError, ValueError, RecursionError) as error:
        cause = "it has no valid rates" if isinstance(error, ValidationError) else error
        raise UserError(f"cannot read {path}: {cause}. Write it with: megatrain doctor --json > {path}") from None
    products, plain = (report.matmul_tflops.get(name, 0) * 1e12 for name in _formats(recipe))
    link, network = (report.collectives_gb_per_s.get(span, {}).get("all_to_all", 0) * GB for span in ("node", "world"))
    attention, memory = plain * ATTENTION_SHARE / PRODUCT_SHARE, (report.memory_gb_per_s or 0) * GB
    found = dict(products=products, head=plain, attention=attention, memory=memory, link=link, network=network)
    found = {name: rate for name, rate in found.items() if rate}
    return replace(assumed, per_node=assumed.per_node, **found), list(found)


class _Seconds(NamedTuple):
    forward: float
    to_input: float
    to_weight: float


@lru_cache(1 << 14)
def _unit_seconds(shape: Shape, rates: Rates, index: int, tokens: int, tp: int, ep: int, recompute: str) -> _Seconds:
    model, unit, own = shape.model, shape.units[index], tokens / tp
    head = 2 * model.hidden_size * model.vocab * unit.predicts
    linear, attention = unit.flops - unit.attention_flops - head, own * unit.attention_flops / rates.attention
    weights = sum(part.whole for part in held(shape, Sharing(tp, ep, ep, 1), index))
    # Few tokens leave a product waiting for its weights, and a weight gradient for its FP32 sum.
    products = max(own * linear / rates.products, weights * shape.operand_bytes(128) / 128 / rates.memory)
    to_weight = max(own * linear / rates.products, 8 * weights / rates.memory)
    footprint = unit_footprint(shape, index, tokens, tp, ep, "none")
    pointwise = 2 * (footprint.saved + footprint.delayed) / rates.memory  # each is written once and read once
    forward, host = products + attention + pointwise, HOST_SECONDS * bool(unit.mlp)
    up_projections = 2 * sum(weight.size for weight in unit.weights[1:3]) * own / rates.products
    again = {
        "none": 0,
        "projections": max(up_projections + pointwise / 4, host / 2) * (unit.attention == "dense"),
        "blocks": max(forward, host),
    }
    backward = max(products + 2.5 * attention + 2 * pointwise, 1.5 * host) + again[recompute] * bool(unit.mlp)
    shared = 6 * model.hidden_size * model.moe_intermediate_size * model.n_shared_experts * own / rates.products

    def waiting(sent: Traffic) -> float:
        near = (min(ep, rates.per_node) - 1) / max(1, ep - 1)
        slowest = max(near / rates.link, (1 - near) / rates.network)
        return max(0, sent.dispatch * slowest - shared) + sent.combine * slowest + sent.tensor / rates.ring(tp, 1)

    there, back = map(waiting, unit_traffic(shape, index, tokens, tp, ep, recompute))
    forward = max(forward, host) + there + 3 * own * head / rates.head  # the head forms its gradients in forward
    return _Seconds(forward, (backward + back) * shape.trains(index), to_weight * shape.trains(index))


@lru_cache(1 << 14)
def pass_seconds(shape: Shape, rates: Rates, tokens: int, tp: int, ep: int, recompute: str) -> _Seconds:
    """One micro-batch through every unit."""
    each = [(_unit_seconds(shape, rates, i, tokens, tp, ep, recompute), count) for i, count in shape.counts.items()]
    return _Seconds(*(sum(seconds[part] * count for seconds, count in each) for part in range(3)))


class Step(NamedTuple):
    seconds: float
    bubble: float
    """The share of it that the busiest rank spends waiting for the pipeline."""


def step_time(job: Job, rates: Rates) -> Step:
    shape, sharing, parallel, batches = job.shape, job.sharing, job.layout.parallel, job.micro_batches
    tp, ep, pp, zero = parallel.tp, parallel.ep, parallel.pp, parallel.zero_stage
    whole = {i: sum(_unit_seconds(shape, rates, i, job.tokens, tp, ep, job.recompute)) for i in shape.counts}
    ranks = dict.fromkeys(job.stages)  # most are alike
    busy, stages = max((sum([whole[i] * count for stage in own for i, count in stage.runs]), own) for own in ranks)
    mean = [seconds / pp for seconds in pass_seconds(shape, rates, job.tokens, tp, ep, job.recompute)]
    hop = hidden_bytes(job) / (rates.link if job.ranks <= rates.per_node else rates.network)
    idle = bubble_time(parallel.schedule, pp, batches, *mean) + 2 * hop * (parallel.stages - 1) if pp > 1 else 0
    sent = data_traffic(job, stages)
    data = sent.dense / rates.ring(sharing.shard, tp) + sent.experts / rates.ring(sharing.shards(True), ep)
    data += sent.replicas / rates.ring(sharing.replicas, sharing.shard * tp)
    # ZeRO 1 moves weights in the first forward and gradients in the last backward, or in a pipeline after it.
    cover = busy * batches if zero > 1 else busy * (pp == 1)
    shards = sum(part.shard * count for stage in stages for i, count in stage.runs for part in held(shape, sharing, i))
    update = 32 * shards / rates.memory  # the norm reads the gradients; AdamW reads four tensors and writes three
    seconds = busy * batches + idle + data - min(HIDDEN_SHARE * data, cover) + update
    return Step(seconds, idle / seconds)


def run_seconds(job: Job, rates: Rates) -> float:
    """All steps, through the batch ramp."""
    train = job.shape.config.train
    every = train.batch_ramp.every if train.batch_ramp else 1
    climbed = train.batch_sizes[:-1][: (train.steps - 1) // every]  # the sizes that the run goes through and leaves

    def seconds(size: int) -> float:
        return step_time(replace(job, batch_size=size), rates).seconds

    total = (train.steps - len(climbed) * every) * seconds(train.batch_sizes[len(climbed)])
    # A long ramp is taken in groups of neighbouring sizes, each at the time of its middle one.
    width = max(1, -(-len(climbed) // RAMP_GROUPS))
    groups = (climbed[start : start + width] for start in range(0, len(climbed), width))
    return total + sum(len(group) * every * seconds(group[len(group) // 2]) for group in groups)
