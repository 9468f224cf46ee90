"""`megatrain doctor`: checks this machine, its back ends and its interconnect."""

import json
from collections.abc import Iterator
from typing import Any

from typer import Exit

from megatrain.cli.options import AsJson, Settings


def doctor(
    arguments: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Check and time each back end, on CONFIG's shapes if given; under a launcher, the collectives too."""
    from megatrain.config import Config
    from megatrain.config.loading import validate
    from megatrain.parallel.world import join
    from megatrain.train.resolve import read_command

    config = validate(Config, read_command(arguments).tree) if arguments else None

    from megatrain.parallel.diagnosis import diagnose

    with join() as world:
        report = diagnose(world, config)
        if world.rank == 0:
            print(json.dumps(report) if as_json else _as_text(report), flush=True)
    raise Exit(0 if report["ok"] else 1)


def _as_text(report: dict[str, Any]) -> str:
    device, several_ranks = report["device"], report["ranks"] > 1
    lines = [f"{report['ranks']} × {device['type']} ({device['name']}), {device['memory_bytes'] / 1e9:.0f} GB", ""]
    lines += [f"{name:<20}{version}" for name, version in report["versions"].items()]
    lines += ["", *(f"{name:<26}{f'FAILED: {why}' if why else 'passed'}" for name, why in report["backends"].items())]
    lines += [f"{name:<26}left out: {why}" for name, why in report["left_out"].items()]
    for recipe, rows in report["kernels"].items():
        lines += ["", *_kernel_table(recipe, rows, several_ranks)]
    if report["tuning"]:
        lines += ["", *_tuning_table(report["tuning"])]
    rates = ", ".join(f"{recipe} {rate:.4g}" for recipe, rate in report["matmul_tflops"].items())
    lines += ["", f"GEMMs, TFLOP/s: {rates}", f"memory copy: {report['memory_gb_per_s']:.4g} GB/s"]
    for span, found in report["collectives_gb_per_s"].items():
        lines.append(f"{span}, GB/s: " + ", ".join(f"{name} {rate:.4g}" for name, rate in found.items()))
    if not several_ranks:
        lines.append("To measure the collectives: torchrun --nproc-per-node N -m megatrain doctor")
    return "\n".join([*lines, "", "All checks passed." if report["ok"] else "A back end FAILED: see above."])


def _kernel_table(recipe: str, rows: list[dict[str, Any]], several_ranks: bool) -> Iterator[str]:
    title = f"{recipe} on {rows[0]['backend']}"
    header = f"{title:<42}{'error':>10}{'rate':>10}"
    yield f"{header}{'slowest rank':>22}" if several_ranks else header
    for row in rows:
        error = "defines" if row["error"] is None else f"{row['error']:.1e}"
        line = f"  {row['name']:<40}{error:>10}{row['rate']:>10.4g} {row['unit']:<8}"
        yield f"{line}{row['slowest_rank']:>13}" if several_ranks else line.rstrip()


def _tuning_table(tuning: dict[str, Any]) -> Iterator[str]:
    """A line for each operation, with the rate of each candidate; then why any was passed over."""
    rows = tuning["operations"]
    yield f"What auto chooses (*) for {tuning['recipe']}, in TFLOP/s"
    reasons = []
    for row in rows:
        timed = [
            f"{'*' * (name == row['kernel'])}{name} {row['flops'] / seconds / 1e12:.4g}"
            for name, seconds in row["seconds"].items()
        ]
        cells = timed or [f"*{row['kernel'] or 'the default'}, not timed"]
        cells += [f"{name} passed over" for name in row["problems"]]
        yield f"  {row['operation']:<40}{', '.join(cells)}"
        reasons += [f"{name}: {problem}" for name, problem in row["problems"].items()]
    yield from (f"  passed over {reason}" for reason in dict.fromkeys(reasons))
