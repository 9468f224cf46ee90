"""The rates that the estimate of speed assumes: fixed shares of a device's peaks, or what `doctor` measured."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from megatrain.config.text import MAX_FILE_BYTES
from megatrain.errors import UserError
from megatrain.plan.devices import GB, Device, tflops_key
from megatrain.recipes import RECIPES, Recipe
from megatrain.schema.fields import Positive
from megatrain.schema.precision import PrecisionConfig

# The shares of the peak that are assumed to be sustained.
GEMM_SHARE = 0.65
ATTENTION_SHARE = 0.5
BANDWIDTH_SHARE = 0.8


@dataclass(frozen=True)
class Rates:
    """What one device sustains, in FLOP/s and bytes/s."""

    gemm: float
    """Of linear layers, in the recipe's format."""
    head: float
    """Of the head's GEMM, which is never quantised."""
    attention: float
    memory: float
    link: float
    """To a device in the same node."""
    network: float
    """To one in another node."""
    per_node: int
    """Not a rate, but the devices in a node."""
    multiprocessors: int
    """Nor is this. `gemm` is the rate on all of them."""

    def ring(self, size: int, stride: int) -> float:
        """The bandwidth of a collective over `size` ranks that lie `stride` apart.

        Across nodes, it uses the network ports of all its members in a node.
        """
        if size * stride <= self.per_node:
            return self.link
        return min(self.link, self.network * max(1, self.per_node // stride))

    def all_to_all(self, size: int, stride: int) -> float:
        """The same for an all-to-all, in which each rank sends what leaves the node through its own port."""
        in_node = max(1, self.per_node // stride)
        if size <= in_node:
            return self.link
        return (size - 1) / max((in_node - 1) / self.link, (size - in_node) / self.network)


def why_unquantized_rate(device: Device, precision: PrecisionConfig) -> str | None:
    """Why the recipe's GEMMs run no faster on this device than unquantised ones. None if they have their own peak."""
    recipe = precision.formats
    if recipe.quantized and device.microscaling and not precision.hardware_scales:
        return f"With precision.hardware_scales=false the tensor cores of {device.name} get no scales"
    if recipe.microscaled and not device.microscaling:
        return f"{device.name} emulates {recipe.name}, with decoding passes and copies that are not counted"
    if recipe.quantized and device.microscaling and not precision.power_of_two_scales:
        return f"The tensor cores of {device.name} cannot apply scales that are not powers of two"
    return None


def assumed_rates(device: Device, recipe: Recipe, at_unquantized_rate: bool = False) -> Rates:
    """The rates of a device under a recipe, from its peaks. Raises UserError if it lacks one of those."""
    keys = [tflops_key(recipe.weights), tflops_key(recipe.dtype)]
    keys += ["memory_gb_per_s", "link_gb_per_s", "network_gb_per_s"]
    if missing := sorted({key for key in keys if getattr(device, key, None) is None}):
        raise UserError(
            f"cannot plan precision.recipe={recipe.name} on {device.name}, which has no {', '.join(missing)}; "
            "try --device h100, or a device file that gives them"
        )
    gemm_tflops, unquantized_tflops, memory, link, network = (getattr(device, key) for key in keys)
    if at_unquantized_rate:
        gemm_tflops = unquantized_tflops
    return Rates(
        gemm=gemm_tflops * 1e12 * GEMM_SHARE,
        head=unquantized_tflops * 1e12 * GEMM_SHARE,
        attention=unquantized_tflops * 1e12 * ATTENTION_SHARE,
        memory=memory * GB * BANDWIDTH_SHARE,
        link=link * GB * BANDWIDTH_SHARE,
        network=network * GB * BANDWIDTH_SHARE,
        per_node=device.per_node,
        multiprocessors=device.multiprocessors,
    )


class _TunedRates(BaseModel):
    """What the kernels that `auto` chooses reach on a model's own shapes."""

    recipe: str
    gemm_tflops: Positive | None = None
    attention_tflops: Positive | None = None


class _DoctorRates(BaseModel):
    """The part of `megatrain doctor --json` that is read."""

    matmul_tflops: dict[str, Positive]
    tuning: _TunedRates | None = None
    memory_gb_per_s: Positive | None = None
    collectives_gb_per_s: dict[str, dict[str, Positive]] = {}


def measured_rates(path: Path, assumed: Rates, recipe: Recipe) -> tuple[Rates, list[str]]:
    """The rates, with those in doctor's report at `path` in place of the assumed ones; and the names of those."""
    try:
        with path.open("rb") as file:
            report = _DoctorRates.model_validate(json.loads(file.read(MAX_FILE_BYTES)))
    except (OSError, ValueError, RecursionError) as error:
        cause = "it has no valid rates" if isinstance(error, ValidationError) else error
        raise UserError(f"cannot read {path}: {cause}. Write it with: megatrain doctor --json > {path}") from None
    unquantized = report.matmul_tflops.get(recipe.dtype.number_type, 0) * 1e12
    found = {
        "gemm": report.matmul_tflops.get(recipe.before_qat or recipe.name, 0) * 1e12,  # QAT has no GEMMs of its own
        "head": unquantized,
        "attention": unquantized * ATTENTION_SHARE / GEMM_SHARE,
        "memory": (report.memory_gb_per_s or 0) * GB,
        "link": report.collectives_gb_per_s.get("node", {}).get("all_to_all", 0) * GB,
        "network": report.collectives_gb_per_s.get("world", {}).get("all_to_all", 0) * GB,
    }
    if report.tuning and (tuned := RECIPES.get(report.tuning.recipe)):
        if tuned.gemm_formats == recipe.gemm_formats and report.tuning.gemm_tflops:
            found["gemm"] = report.tuning.gemm_tflops * 1e12
        if tuned.dtype == recipe.dtype and report.tuning.attention_tflops:
            found["attention"] = report.tuning.attention_tflops * 1e12
    measured = {name: rate for name, rate in found.items() if rate}
    return replace(assumed, per_node=assumed.per_node, multiprocessors=assumed.multiprocessors, **measured), list(
        measured
    )
