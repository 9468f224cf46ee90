"""Chooses the report's tables and figures, and writes them into the template. Every cell and heading is escaped here.

The page has the keys in which the runs differ, a summary, the curves of all runs together, each run's heat maps and
events, and all settings.
"""

import re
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
LAST_VALUES = ("step", "tokens", "loss", "val_loss", "max_expert_load")
COUNTED_EVENTS = {"restarts": "restart", "skipped_steps": "skipped", "rollbacks": "rollback"}
NUMBER_FORMATS = {
    "step": ",.0f",
    "tokens": ",.0f",
    "loss": ".4f",
    "val_loss": ".4f",
    "max_expert_load": ".2f",
    "tokens_per_s": ",.0f",
}
# Any other metric that ends in `_loss` is a layer's auxiliary loss, and gets a figure of its own.
COMMON_LOSSES = ("val_loss", "mtp_loss", "val_mtp_loss", "balance_loss")
KNOWN_METRICS = re.compile(
    r"step|tokens|batch_size|lr|grad_norm|skipped_steps|rollbacks|tokens_per_s|mfu|peak_memory_gb|max_expert_load|"
    r"max_attention_logit|clipped_heads|fp8_underflow|(.*_)?loss|(val_)?(mtp_)?accuracy|.*_by_(layer|source).*"
)


def summarise(run: Run) -> dict[str, Any]:
    """Returns a run's row of the summary: its state, its last values, its median speed and its counts of events."""
    rates = run.series.get("tokens_per_s")
    return {
        "run": run.name,
        "state": run.state,
        **{key: run.last(key) for key in LAST_VALUES},
        "tokens_per_s": float(np.median(np.nan_to_num(rates.values))) if rates else None,
        **{name: len(run.steps_of(event)) for name, event in COUNTED_EVENTS.items()},
    }


def write_page(runs: Sequence[Run], out: Path) -> None:
    """Writes the report to `out`. It appears whole, and replaces no file but an earlier report."""
    template = TEMPLATE.read_text(encoding="utf-8")
    try:
        if out.exists() and not _is_report_or_empty(out, template):
            raise UserError(f"{out} is not a report, and is left as it is; give --out a file such as report.html")
        with plot_style():
            body = "\n".join(_sections(runs))
        legend = "".join(f"<span>{_label(number, run)}</span>" for number, run in enumerate(runs))
        page = Template(template).substitute(time=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", legend=legend, body=body)
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out.resolve(), [page.encode(errors="backslashreplace")])
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}; give --out another name") from None


def _is_report_or_empty(path: Path, template: str) -> bool:
    """A report is known by its beginning, which is the template's up to the first placeholder."""
    if not path.is_file():
        return False
    beginning = template.partition("$")[0].encode()
    with path.open("rb") as file:
        return file.read(len(beginning)) in (beginning, b"")


def _sections(runs: Sequence[Run]) -> Iterator[str]:
    header, settings = ["key", *(run.name for run in runs)], _settings(runs)
    if differing := [row for row in settings if len(set(row[1:])) > 1]:
        yield f"<h2>Settings that differ</h2>{_table(header, differing)}<h2>Summary</h2>"
    yield _summary(runs)
    yield _loss_figures(runs)
    yield _source_figures(runs)
    yield _health_figures(runs)
    yield _other_figures(runs)
    for number, run in enumerate(runs):
        yield _figures(_label(number, run), *_heat_maps(run))
        yield _events(run)
    yield _details("All settings", _table(header, settings))


def _summary(runs: Sequence[Run]) -> str:
    def cell(key: str, value: Any) -> str:
        return "" if value is None else format(value, NUMBER_FORMATS.get(key, ""))

    summaries = [summarise(run) for run in runs]
    return _table(summaries[0], ([cell(*item) for item in summary.items()] for summary in summaries))


def _loss_figures(runs: Sequence[Run]) -> str:
    accuracy = _metric(runs, "accuracy", "mtp_accuracy", factor=100)
    val_accuracy = _metric(runs, "val_accuracy", "val_mtp_accuracy", factor=100)
    auxiliary = dict.fromkeys(
        key
        for run in runs
        for key in run.series
        if re.fullmatch(r"(?!.*_by_source/).*_loss", key) and key not in COMMON_LOSSES
    )
    return _figures(
        "Loss",
        ("Training loss, next token", curves(runs, _metric(runs, "loss"), "loss")),
        ("Validation loss", curves(runs, _metric(runs, "val_loss"), "loss")),
        ("Validation loss over the first run's, %", curves(runs, _validation_gaps(runs))),
        ("MTP training loss, by depth", curves(runs, _metric(runs, "mtp_loss"), "loss", first_depth=1)),
        ("Training accuracy by MTP depth, %", curves(runs, accuracy, first_depth=0)),
        ("Validation accuracy by MTP depth, %", curves(runs, val_accuracy, first_depth=0)),
        *((key.replace("_", " ").capitalize(), curves(runs, _metric(runs, key))) for key in auxiliary),
    )


def _source_figures(runs: Sequence[Run]) -> str:
    """Plots each source's validation, with a curve for each run that has a source of that name."""
    prefix = "val_loss_by_source/"
    names = dict.fromkeys(key.removeprefix(prefix) for run in runs for key in run.series if key.startswith(prefix))
    metrics = {"Loss": prefix, "Bits per byte": "val_bits_per_byte_by_source/"}
    if len(names) < 2:  # its loss is the validation loss
        del metrics["Loss"]
    figures = [
        (f"{title}: {name}", curves(runs, _metric(runs, key + name), "loss"))
        for title, key in metrics.items()
        for name in names
    ]
    return _figures("Validation by source", *figures) if figures else ""


def _health_figures(runs: Sequence[Run]) -> str:
    underflow = _metric(runs, "fp8_underflow", factor=100)
    return _figures(
        "Health and speed",
        ("Gradient norm, before clipping", curves(runs, _metric(runs, "grad_norm"), "log")),
        ("Learning rate", curves(runs, _metric(runs, "lr"), "from zero")),
        ("Throughput, tokens/s", curves(runs, _metric(runs, "tokens_per_s"), "from zero")),
        ("Worst expert load, over the mean", curves(runs, _metric(runs, "max_expert_load"))),
        ("Largest attention logit, before QK-clip", curves(runs, _metric(runs, "max_attention_logit"), "from zero")),
        ("FP8 underflow, % of non-zero values", curves(runs, underflow, "from zero")),
        ("Restarts, skipped steps and rollbacks", incidents(runs)),
    )


def _other_figures(runs: Sequence[Run]) -> str:
    """Plots each metric that the page does not know, such as those of callbacks."""
    keys = dict.fromkeys(key for run in runs for key in run.series if not KNOWN_METRICS.fullmatch(key))
    return _figures("Your metrics", *((key, curves(runs, _metric(runs, key))) for key in keys)) if keys else ""


def _heat_maps(run: Run) -> Iterator[tuple[str, str]]:
    """Yields the title and the SVG of each heat map for which the run has data."""
    first_moe = int(run.config.get("model.first_k_dense_replace", 0))
    if run.recent_loads:
        load = np.mean(run.recent_loads, 0).T  # [experts, layers]
        title = f"Expert load over the mean, in the last {len(run.recent_loads)} logged steps"
        yield title, heat_map(load, "expert", (-0.5, len(load) - 0.5), first_moe, is_load=True)
    if worst := run.series.get("worst_load_by_layer"):
        yield "Worst expert load by layer", _heat_map_by_step(worst, first_moe, is_load=True)
    if underflow := run.series.get("fp8_underflow_by_layer"):
        percent = Series(underflow.steps, 100 * underflow.values)
        yield "FP8 underflow by layer, %", _heat_map_by_step(percent, 0, is_load=False)


def _heat_map_by_step(series: Series, first_layer: int, is_load: bool) -> str:
    """Rows are not logged at even steps, so they are resampled: each fills the steps since the row before."""
    steps, values = series
    span = steps[0] - 1, steps[-1]
    even_steps = np.linspace(*span, 4 * len(steps) + 1)[1:]
    cells = values[np.searchsorted(steps, even_steps).clip(max=len(steps) - 1)]
    return heat_map(cells, "step", span, first_layer, is_load)


def _events(run: Run) -> str:
    heading = f"Events: {len(run.events):,}"
    if len(run.events) > MOST_EVENTS:
        heading += f", of which the last {MOST_EVENTS}"
    rows = [
        (event.get("time"), event["event"], event["step"], event.get("message") or event.get("reason", ""))
        for event in run.events[-MOST_EVENTS:]
    ]
    return _details(heading, _table(("time", "event", "step", "message"), rows))


def _settings(runs: Sequence[Run]) -> list[tuple[str, ...]]:
    """Returns a row for each key: its name, and each run's value."""
    keys = dict.fromkeys(key for run in runs for key in run.config if key != "run.dir")
    return [(key, *(str(run.config.get(key, "")) for run in runs)) for key in keys]


def _metric(runs: Sequence[Run], *keys: str, factor: float = 1) -> list[Series | None]:
    """Returns for each run these metrics as the columns of one series, times `factor`, or None if it has none."""

    def of(run: Run) -> Series | None:
        parts = [run.series[key] for key in keys if key in run.series]
        if not parts:
            return None
        columns = [part.values for part in parts if np.array_equal(part.steps, parts[0].steps)]
        return Series(parts[0].steps, np.hstack(columns) * factor)

    return [of(run) for run in runs]


def _validation_gaps(runs: Sequence[Run]) -> list[Series | None]:
    """Returns by how many percent each run's validation loss lies above the first run's.

    Two runs are compared at the steps that both validated, if they had read as many tokens by then.
    """
    first = _validation_losses(runs[0])
    gaps: list[Series | None] = [None]
    for run in runs[1:]:
        by_step = {
            step: 100 * (loss / first[step, tokens] - 1)
            for (step, tokens), loss in _validation_losses(run).items()
            if (step, tokens) in first
        }
        gaps.append(Series(np.array([*by_step]), np.array([*by_step.values()])) if by_step else None)
    return gaps


def _validation_losses(run: Run) -> dict[tuple[int, float], np.ndarray]:
    """Returns each validation's loss, as an array of one column, by its step and the tokens read by then."""

    def by_step(key: str) -> dict[int, np.ndarray]:
        return dict(zip(*run.series[key], strict=True)) if key in run.series else {}

    tokens = by_step("tokens")
    return {(step, tokens[step][0] if step in tokens else 0): loss for step, loss in by_step("val_loss").items()}


def _label(number: int, run: Run) -> str:
    """Returns a run's name after a swatch of its colour."""
    return f'<i style="background:{colour(number)}"></i>{escape(run.name)}'


def _figures(heading: str, *figures: tuple[str, str]) -> str:
    """Lays out (title, SVG) pairs under a heading, which is HTML already. Empty figures are left out."""
    drawn = "".join(f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>" for title, svg in figures if svg)
    return f"<h2>{heading}</h2><section>{drawn}</section>"


def _details(summary: str, table: str) -> str:
    return f"<details><summary>{summary}</summary>{table}</details>"


def _table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    def line(cells: Iterable[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<div><table>{line(header, 'th')}{''.join(line(row, 'td') for row in rows)}</table></div>"
