"""`megatrain plan`: which layouts fit, and how fast they would be."""

import json
from dataclasses import asdict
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

    config, notes = config_to_plan(arguments := arguments or [])
    found = plan_training(config, arguments, gpus, find_device(device), doctor and expand_home(doctor), top)
    found.assumptions[:0] = notes
    print(json.dumps(asdict(found)) if as_json else "\n\n".join(_describe(found)))


def _describe(found: "Plan") -> list[str]:
    parts = [
        f"{found.parameters:,} parameters, {found.active_parameters:,} active, {found.mtp_parameters:,} more in MTP\n"
        f"{found.tokens:,} tokens on {found.gpus:,} × {found.device['name']}"
    ]
    if found.layouts:
        parts += [*_tables(found.layouts), f"The fastest:\n  {found.command}"]
    else:
        parts.append(f"On {found.gpus:,} × {found.device['name']}, {found.problem}.")
        parts += ["The leanest layout:", *_tables([found.leanest])[:2]] if found.leanest else []
        fewest, whole = found.fewest_gpus, found.fewest_gpus_in_whole_nodes
        nodes = f" ({whole:,} in whole nodes)" if whole and whole != fewest else ""
        parts.append(
            f"The fewest GPUs that fit: {fewest:,}{nodes}."
            if fewest
            else "No number of these GPUs fits. Try a shorter data.seq_len, a larger device, or fewer held keys."
        )
    return [*parts, "Assumptions:\n" + "\n".join(f"- {line}" for line in found.assumptions)]


def _tables(layouts: list["Estimate"]) -> list[str]:
    speed, memory, traffic = [], [], []
    for number, row in enumerate(layouts, 1):
        place: dict[str, object] = {"#": number}
        cuts = {"tp": row.tp, "ep": row.ep, "pp": row.pp, "dp": row.dp, "schedule": row.schedule if row.pp > 1 else "-"}
        rest: dict[str, object] = {"zero": row.zero_stage, "shard": row.shard_size, "micro": row.micro_batch_size}
        rest |= {"recompute": row.recompute, "bubble": f"{row.bubble:.1%}", "tokens/s": amount(row.tokens_per_s)}
        speed.append(place | cuts | rest | {"GPU-hours": amount(row.gpu_hours)})
        memory.append(place | {kind.replace("_", " "): amount(size / 1e9) for kind, size in row.memory_bytes.items()})
        traffic.append(place | {kind: amount(size / 1e3) for kind, size in row.bytes_per_token.items()})
    sent = f"kB sent for each token, by all ranks:\n{table(traffic)}"
    return [table(speed), f"GB on the fullest rank:\n{table(memory)}", sent]
