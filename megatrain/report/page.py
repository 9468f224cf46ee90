"""Which tables and figures the page has. Every cell and heading is escaped here."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from html import escape
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from megatrain.errors import UserError
from megatrain.files import write_atomically
from megatrain.report.plots import colour, curves, heat_map, incidents, plot_style
from megatrain.report.runs import Run, Series

TEMPLATE = Path(__file__).with_suffix(".html")
MOST_EVENTS = 200
LAST = {"step": ",.0f", "tokens": ",.0f", "loss": ".4f", "val_loss": ".4f", "max_expert_load": ".2f"}
COUNTED = {"restarts": "restart", "skipped_steps": "skipped", "rollbacks": "rollback"}
FORMS = LAST | {"tokens_per_s": ",.0f"}


def summarise(run: Run) -> dict[str, Any]:
    """The last value of each metric, and the median speed."""
    rates = run.series.get("tokens_per_s")
    speed = float(np.median(np.nan_to_num(rates.values))) if rates else None
    counts = {name: len(run.steps_of(event)) for name, event in COUNTED.items()}
    return {"run": run.name, "state": run.state, **{key: run.last(key) for key in LAST}, "tokens_per_s": speed} | counts


def write_page(runs: Sequence[Run], out: Path) -> None:
    """It appears whole, and replaces only an earlier report."""
    template = TEMPLATE.read_text(encoding="utf-8")
    try:
        if out.exists() and not (out.is_file() and _starts_as(out, template.partition("$")[0].encode())):
            raise UserError(f"{out} is not a report, and is left as it is; give --out a file such as report.html")
        with plot_style():
            body = "\n".join(_sections(runs))
        legend = "".join(f"<span>{_label(number, run)}</span>" for number, run in enumerate(runs))
        page = Template(template).substitute(time=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", legend=legend, body=body)
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out.resolve(), [page.encode(errors="backslashreplace")])
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}; give --out another name") from None


def _starts_as(path: Path, start: bytes) -> bool:
    """Or is empty."""
    with path.open("rb") as file:
        return file.read(len(start)) in (start, b"")


def _sections(runs: Sequence[Run]) -> Iterator[str]:
    def metric(*keys: str, factor: float = 1) -> list[Series | None]:
        return [_joined([run.series[key] for key in keys if key in run.series], factor) for run in runs]

    def accuracy(prefix: str) -> list[Series | None]:
        return metric(f"{prefix}accuracy", f"{prefix}mtp_accuracy", factor=100)

    rows = [{k: "" if v is None else format(v, FORMS.get(k, "")) for k, v in summarise(run).items()} for run in runs]
    yield _table(rows[0], (row.values() for row in rows))
    yield _figures(
        "Loss",
        ("Training loss, next token", curves(runs, metric("loss"), "loss")),
        ("Validation loss", curves(runs, metric("val_loss"), "loss")),
        ("Validation loss over the first run's, %", curves(runs, _gaps(runs))),
        ("MTP training loss, by depth", curves(runs, metric("mtp_loss"), "loss", 1)),
        ("Training accuracy by MTP depth, %", curves(runs, accuracy(""), first_depth=0)),
        ("Validation accuracy by MTP depth, %", curves(runs, accuracy("val_"), first_depth=0)),
        ("Indexer loss", curves(runs, metric("indexer_loss"))),
    )
    yield _figures(
        "Health and speed",
        ("Gradient norm, before clipping", curves(runs, metric("grad_norm"), "log")),
        ("Learning rate", curves(runs, metric("lr"), "from zero")),
        ("Throughput, tokens/s", curves(runs, metric("tokens_per_s"), "from zero")),
        ("Worst expert load, over the mean", curves(runs, metric("max_expert_load"))),
        ("FP8 underflow, % of non-zero values", curves(runs, metric("fp8_underflow", factor=100), "from zero")),
        ("Restarts, skipped steps and rollbacks", incidents(runs)),
    )
    for number, run in enumerate(runs):
        yield _figures(_label(number, run), *_heat_maps(run))
        events = [(e.get("time"), e["event"], e["step"], e.get("message") or e.get("reason", "")) for e in run.events]
        shown = f"Events: {len(events):,}" + f", of which the last {MOST_EVENTS}" * (len(events) > MOST_EVENTS)
        yield _details(shown, _table(("time", "event", "step", "message"), events[-MOST_EVENTS:]))
    keys = dict.fromkeys(key for run in runs for key in run.config if key != "run.dir")
    settings = [(key, *(str(run.config.get(key, "")) for run in runs)) for key in keys]
    header = ["key", *(run.name for run in runs)]
    if differing := [row for row in settings if len(set(row[1:])) > 1]:
        yield f"<h2>Settings that differ</h2>{_table(header, differing)}"
    yield _details("All settings", _table(header, settings))


def _heat_maps(run: Run) -> Iterator[tuple[str, str]]:
    first_moe = run.config.get("model.first_k_dense_replace", 0)
    if run.recent_loads:
        load = np.mean(run.recent_loads, 0).T
        title = f"Expert load over the mean, in the last {len(run.recent_loads)} logged steps"
        yield title, heat_map(load, "expert", (-0.5, len(load) - 0.5), first_moe, load=True)
    for title, key, factor, first, is_load in (
        ("Worst expert load by layer", "worst_load_by_layer", 1, first_moe, True),
        ("FP8 underflow by layer, %", "fp8_underflow_by_layer", 100, 0, False),
    ):
        if key in run.series:
            steps, values = run.series[key]
            even = np.linspace(steps[0] - 1, steps[-1], 4 * len(steps) + 1)[1:]  # rows are not evenly spaced
            cells = values[np.searchsorted(steps, even).clip(max=len(steps) - 1)] * factor
            yield title, heat_map(cells, "step", (steps[0] - 1, steps[-1]), first, load=is_load)


def _joined(parts: Sequence[Series], factor: float) -> Series | None:
    columns = [part.values for part in parts if np.array_equal(part.steps, parts[0].steps)]
    return Series(parts[0].steps, np.hstack(columns) * factor) if parts else None


def _gaps(runs: Sequence[Run]) -> list[Series | None]:
    """At the steps that both runs validated, if they had read as many tokens by then."""

    def losses(run: Run) -> dict[tuple[int, float], float]:
        read, found = (dict(zip(*run.series.get(key, ((), ())), strict=True)) for key in ("tokens", "val_loss"))
        return {(step, read.get(step, [0])[0]): loss for step, loss in found.items()}

    first, gaps = losses(runs[0]), list[Series | None]([None])
    for own in map(losses, runs[1:]):
        shared = {key[0]: 100 * (loss / first[key] - 1) for key, loss in own.items() if key in first}
        gaps.append(Series(np.array([*shared]), np.array([*shared.values()])) if shared else None)
    return gaps


def _label(number: int, run: Run) -> str:
    return f'<i style="background:{colour(number)}"></i>{escape(run.name)}'


def _figures(heading: str, *figures: tuple[str, str]) -> str:
    drawn = "".join(f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>" for title, svg in figures if svg)
    return f"<h2>{heading}</h2><section>{drawn}</section>"


def _details(summary: str, table: str) -> str:
    return f"<details><summary>{summary}</summary>{table}</details>"


def _table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    def line(cells: Iterable[object], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    return f"<div><table>{line(header, 'th')}{''.join(line(row, 'td') for row in rows)}</table></div>"
