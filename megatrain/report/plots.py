"""Draws the report's figures with matplotlib, as SVG. No text of the user's goes into one: the page has the legend.

A figure has at most MOST_POINTS points across, so the page stays small however long the runs are.
"""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm, Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, Locator, LogLocator, MaxNLocator, NullFormatter

from megatrain.report.runs import Run, Series

MOST_POINTS = 500
DASHES: Any = ("-", "--", ":", "-.")
MARKS = {"restart": "o", "skipped": "x", "rollback": "<"}
LOAD_RANGE = (0.25, 4)  # loads share one scale in all runs, with an even load in the middle
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "megatrain",
    "font.size": 9,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
}

YScale = Literal["linear", "loss", "log", "from zero"]
"""`loss` lets the first twentieth of a run leave the top of the plot. `log` applies if the values span a decade."""


@contextmanager
def plot_style() -> Iterator[None]:
    """Sets our style over the user's matplotlibrc, and silences warnings about metrics that are all NaN or constant."""
    with matplotlib.rc_context(), warnings.catch_warnings(action="ignore"):
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)
        yield


def colour(number: int) -> str:
    """Returns the colour of a run: first the ten strong ones of `tab20`, and then its ten pale ones."""
    return to_hex(matplotlib.colormaps["tab20"](number * 2 % 20 + number // 10 % 2))


def _axes(x_label: str) -> Any:
    axes = Figure(figsize=(4.6, 2.8)).add_axes((0.13, 0.16, 0.84, 0.8), xlabel=x_label)
    axes.xaxis.set(major_locator=MaxNLocator(6, integer=True, min_n_ticks=1), major_formatter=EngFormatter(sep=""))
    return axes


def _svg(axes: Any) -> str:
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    text = io.StringIO()
    axes.figure.savefig(text, format="svg", metadata=no_metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]  # without the XML prolog


def _binned(rows: np.ndarray) -> np.ndarray:
    """Groups [rows, ...] into [bins, rows in a bin, ...], with at most MOST_POINTS bins. NaN pads the last one."""
    size = math.ceil(len(rows) / MOST_POINTS)
    padding = np.full((-len(rows) % size, *rows.shape[1:]), np.nan)
    return np.concatenate([rows, padding]).reshape(-1, size, *rows.shape[1:])


def curves(
    runs: Sequence[Run], series: Sequence[Series | None], scale: YScale = "linear", first_depth: int | None = None
) -> str:
    """Plots one series for each run, and returns "" if there is nothing to show.

    The x axis is steps, or tokens if the runs' steps differ in size. With `first_depth`, the columns are MTP depths
    from that one on, and get a legend. Where rows share a point, a band keeps their extremes.
    """
    if not any(series):
        return ""
    by_tokens = _steps_differ_in_size(runs)
    axes = _axes("tokens" if by_tokens else "step")
    late_maxima = [-np.inf]
    for number, (run, own) in enumerate(zip(runs, series, strict=True)):
        if own:
            x = _tokens_at(run, own.steps) if by_tokens else own.steps
            _draw_lines(axes, x, own.values, colour(number), first_depth or 0)
            late_maxima.append(np.nanmax(own.values[own.steps >= own.steps[-1] / 20]))
    if not np.isfinite(axes.dataLim.intervaly).all():
        return ""
    _scale_y(axes, scale, np.nanmax(late_maxima))
    if first_depth is not None:
        columns = max(own.values.shape[1] for own in series if own)
        depths = range(first_depth, first_depth + min(columns, len(DASHES)))
        lines = [Line2D([], [], color="grey", linestyle=_dashes(depth), label=f"depth {depth}") for depth in depths]
        axes.legend(handles=lines, frameon=False, loc="upper right" if scale == "loss" else "upper left")
    axes.grid(alpha=0.25)
    return _svg(axes)


def _tokens_at(run: Run, steps: Any) -> Any:
    tokens = run.series["tokens"]
    return np.interp(steps, tokens.steps, tokens.values[:, 0])


def _steps_differ_in_size(runs: Sequence[Run]) -> bool:
    """Whether the runs had read different numbers of tokens at the last step that all of them have reached."""
    if not all("tokens" in run.series for run in runs):
        return False
    step = min(run.series["tokens"].steps[-1] for run in runs)
    return bool(np.ptp([_tokens_at(run, step) for run in runs]) >= 1)


def _dashes(depth: int) -> Any:
    return DASHES[depth % len(DASHES)]


def _draw_lines(axes: Any, x: np.ndarray, values: np.ndarray, line_colour: str, first_depth: int) -> None:
    """Draws a line for each column of `values`, which is [len(x), columns]."""
    x = np.nanmean(_binned(x), 1)
    for depth, column in enumerate(values.T, first_depth):
        bins = _binned(column)
        marker = "o" if np.isfinite(bins).sum() < 3 else ""  # so few points would hardly show as a line
        axes.plot(x, np.nanmean(bins, 1), color=line_colour, linestyle=_dashes(depth), marker=marker)
        if bins.shape[1] > 1:
            axes.fill_between(x, np.nanmin(bins, 1), np.nanmax(bins, 1), color=line_colour, alpha=0.2, lw=0)


def _scale_y(axes: Any, scale: YScale, late_maximum: float) -> None:
    """`late_maximum` is the largest value after the first twentieth of any run."""
    low, high = axes.dataLim.y0, axes.dataLim.y1
    if scale == "loss" and late_maximum > low:
        height = late_maximum - low
        axes.set_ylim(low - 0.05 * height, low + 1.1 * height)
    elif scale == "log" and low > 0 and high > 10 * low:
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    elif scale == "from zero":
        axes.set_ylim(0, 1.1 * high)


def incidents(runs: Sequence[Run]) -> str:
    """Draws a bar for each run, with a mark at each restart, skipped step and rollback."""
    axes = _axes("step")
    for number, run in enumerate(runs):
        axes.plot([0, run.last("step") or 0], [number, number], color=colour(number), linewidth=4, alpha=0.4)
        for event, marker in MARKS.items():
            steps = sorted(set(run.steps_of(event)))
            steps = steps[:: len(steps) // MOST_POINTS + 1]
            label = event if number == 0 else None  # the legend needs each mark once
            axes.plot(steps, [number] * len(steps), f"k{marker}", fillstyle="none", ms=7, label=label)
    axes.set(ylim=(len(runs) - 0.5, -0.5 - len(runs) / 4), yticks=[])
    axes.legend(ncols=len(MARKS), frameon=False, loc="upper center")
    return _svg(axes)


def heat_map(values: np.ndarray, x_label: str, span: tuple[float, float], first_layer: int, is_load: bool) -> str:
    """Draws `values`, which is [x, layers], over this `span` of x. Where columns are merged, the largest value shows.

    With `is_load`, the values are multiples of an even load, which is white. Otherwise the scale begins at 0.
    """
    axes = _axes(x_label)
    cells = np.nanmax(_binned(values), 1).T
    norm: Normalize
    ticks: Locator
    if is_load:
        cells = cells.clip(*LOAD_RANGE)
        colours, norm, ticks = "RdBu_r", LogNorm(*LOAD_RANGE), LogLocator(2)
    else:
        colours, norm, ticks = "viridis", Normalize(0, np.nan_to_num(cells).max() or 1), MaxNLocator(5)
    extent = (*span, first_layer + len(cells) - 0.5, first_layer - 0.5)
    image = axes.imshow(cells, colours, norm, aspect="auto", interpolation="none", extent=extent)
    axes.set(ylabel="layer", position=(0.11, 0.16, 0.71, 0.8))
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    bar = axes.figure.colorbar(image, axes.figure.add_axes((0.84, 0.16, 0.025, 0.8)), ticks=ticks, format="{x:g}")
    bar.minorticks_off()
    return _svg(axes)
