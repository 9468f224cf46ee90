"""`megatrain plan` says which layouts fit, and how fast they would be. `plan/training.py` works it out."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from megatrain.cli.options import AsJson, Settings
from megatrain.cli.output import amount, table
from megatrain.files import expand_home

if TYPE_CHECKING:
    from megatrain.plan.training import Estimate, Plan


def plan(
    gpus: Annotated[int, Option(help="GPUs in the job.")],
    arguments: Settings = None,
    device: Annotated[str, Option(help="h100, h800, h200, b200, a100, or a YAML file that describes one.")] = "h100",
    doctor: Annotated[Path | None, Option(help="Take measured rates from the output of `doctor --json`.")] = None,
    top: Annotated[int, Option(min=1, help="Layouts to list.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Rank the layouts that fit, with their memory, traffic and estimated speed.

    A layout key that is given here, such as parallel.pp=16, is held; the others are searched.
    """
    from megatrain.plan.devices import find_device
    from megatrain.plan.training import plan_training
    from megatrain.train.planning import config_to_plan

    arguments = arguments or []
    config, notes = config_to_plan(arguments)
    found = plan_training(config, arguments, gpus, find_device(device), doctor and expand_home(doctor), top)
    found = replace(found, assumptions=notes + found.assumptions)
    print(json.dumps(asdict(found)) if as_json else "\n\n".join(_describe(found)))


def _describe(found: "Plan") -> list[str]:
    """The paragraphs of the answer as text."""
    hardware = f"{found.gpus:,} × {found.device['name']}"
    paragraphs = [
        f"{found.parameters:,} parameters, {found.active_parameters:,} active, {found.mtp_parameters:,} more in MTP\n"
        f"{found.tokens:,} tokens on {hardware}; a checkpoint takes {amount(found.checkpoint_bytes / 1e9)} GB"
    ]
    if layouts := found.layouts:
        paragraphs += [_speed_table(layouts), _memory_table(layouts), _traffic_table(layouts)]
    else:
        paragraphs.append(f"On {hardware}, {found.problem}.")
        if found.leanest:
            paragraphs += ["The leanest layout:", _speed_table([found.leanest]), _memory_table([found.leanest])]
        paragraphs.append(_fewest_gpus(found))
    paragraphs.append("Assumptions:\n" + "\n".join(f"- {line}" for line in found.assumptions))
    if layouts:
        paragraphs.append(f"The fastest would take about {_duration(layouts[0].days)}:\n  {found.command}")
    return paragraphs


def _duration(days: float) -> str:
    in_units = {"days": days, "hours": days * 24, "minutes": days * 24 * 60, "seconds": days * 24 * 3600}
    unit = next((unit for unit, count in in_units.items() if count >= 2), "seconds")
    return f"{amount(in_units[unit])} {unit}"


def _fewest_gpus(found: "Plan") -> str:
    fewest, in_whole_nodes = found.fewest_gpus, found.fewest_gpus_in_whole_nodes
    if not fewest:
        return "No number of these GPUs fits. Try a shorter data.seq_len, a larger device, or fewer held keys."
    if in_whole_nodes and in_whole_nodes != fewest:
        return f"The fewest GPUs that fit: {fewest:,} ({in_whole_nodes:,} in whole nodes)."
    return f"The fewest GPUs that fit: {fewest:,}."


def _speed_table(layouts: list["Estimate"]) -> str:
    return _numbered_table(
        {
            "tp": layout.tp,
            "cp": layout.cp,
            "ep": layout.ep,
            "pp": layout.pp,
            "dp": layout.dp,
            "schedule": layout.schedule if layout.pp > 1 else "-",
            "overlap": "-" if layout.ep == 1 else "yes" if layout.overlap else "no",
            "zero": layout.zero_stage,
            "shard": layout.shard_size,
            "micro": layout.micro_batch_size,
            "recompute": layout.recompute,
            "bubble": f"{layout.bubble:.1%}",
            "tokens/s": amount(layout.tokens_per_s),
            "MFU": "-" if layout.mfu is None else f"{layout.mfu:.1%}",
            "days": amount(layout.days),
            "GPU-hours": amount(layout.gpu_hours),
        }
        for layout in layouts
    )


def _memory_table(layouts: list["Estimate"]) -> str:
    return "GB on the fullest rank:\n" + _numbered_table(
        {kind.replace("_", " "): amount(size / 1e9) for kind, size in layout.memory_bytes.items()} for layout in layouts
    )


def _traffic_table(layouts: list["Estimate"]) -> str:
    return "kB sent for each token, by all ranks:\n" + _numbered_table(
        {kind: amount(size / 1e3) for kind, size in layout.bytes_per_token.items()} for layout in layouts
    )


def _numbered_table(rows: Iterable[Mapping[str, object]]) -> str:
    return table([{"#": number, **row} for number, row in enumerate(rows, 1)])
