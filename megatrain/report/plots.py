"""The report's figures, as SVG. No text of the user's goes into one: the page has the legend."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm, Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from megatrain.report.runs import Run, Series

MOST_POINTS = 500
DASHES: Any = ("-", "--", ":", "-.")
MARKS = {"restart": "o", "skipped": "x", "rollback": "<"}
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "megatrain", "font.size": 9, "axes.formatter.useoffset": False}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "lines.linewidth": 1.3, "lines.markersize": 4}


@contextmanager
def plot_style() -> Iterator[None]:
    """The same page whatever the user's matplotlibrc. A metric may be all NaN, or constant."""
    with matplotlib.rc_context(), warnings.catch_warnings(action="ignore"):
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)
        yield


def colour(number: int) -> str:
    return to_hex(matplotlib.colormaps["tab20"](number * 2 % 20 + number // 10 % 2))


def _axes(x_label: str) -> Any:
    axes = Figure(figsize=(4.6, 2.8)).add_axes((0.13, 0.16, 0.84, 0.8), xlabel=x_label)
    axes.xaxis.set(major_locator=MaxNLocator(6, integer=True, min_n_ticks=1), major_formatter=EngFormatter(sep=""))
    return axes


def _svg(axes: Any) -> str:
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(text := io.StringIO(), format="svg", metadata=no_metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]


def _runs_of(x: np.ndarray) -> np.ndarray:
    """[at most MOST_POINTS, n, ...]: equal runs of rows, the last one padded with NaN."""
    size = -(-len(x) // MOST_POINTS)
    return np.concatenate([x, np.full((-len(x) % size, *x.shape[1:]), np.nan)]).reshape(-1, size, *x.shape[1:])


def curves(runs: Sequence[Run], series: Sequence[Series | None], scale: str = "linear", first_depth: int = -1) -> str:
    """Against steps, or against tokens if the runs' steps differ in size. Columns are depths, from `first_depth`.

    The `loss` scale lets the first twentieth leave the plot. A band keeps the extremes of rows that share a point.
    """
    if not any(series):
        return ""
    tokens = [run.series["tokens"] for run in runs if "tokens" in run.series]
    shared = min((steps[-1] for steps, _ in tokens), default=0)  # the last step that all have reached
    by_tokens = len(tokens) == len(runs) and np.ptp([np.interp(shared, s, read[:, 0]) for s, read in tokens]) >= 1
    axes, late = _axes("tokens" if by_tokens else "step"), [-np.inf]
    for number, (steps, values) in ((number, own) for number, own in enumerate(series) if own):
        x = np.interp(steps, tokens[number].steps, tokens[number].values[:, 0]) if by_tokens else steps
        x, groups = np.nanmean(_runs_of(x), 1), _runs_of(values)
        for depth, group in enumerate(np.moveaxis(groups, 2, 0), max(first_depth, 0)):
            marker = "o" if np.isfinite(group).sum() < 3 else ""
            axes.plot(x, np.nanmean(group, 1), color=colour(number), linestyle=DASHES[depth % 4], marker=marker)
            if group.shape[1] > 1:
                axes.fill_between(x, np.nanmin(group, 1), np.nanmax(group, 1), color=colour(number), alpha=0.2, lw=0)
        late.append(np.nanmax(values[steps >= steps[-1] / 20]))
    if not np.isfinite(axes.dataLim.intervaly).all():
        return ""
    if scale == "loss" and (room := np.nanmax(late) - axes.dataLim.y0) > 0:
        axes.set_ylim(axes.dataLim.y0 - 0.05 * room, axes.dataLim.y0 + 1.1 * room)
    elif scale == "log" and axes.dataLim.y1 > 10 * axes.dataLim.y0 > 0:
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    elif scale == "from zero":
        axes.set_ylim(0, 1.1 * axes.dataLim.y1)
    if first_depth >= 0:
        depths = range(first_depth, first_depth + max(own.values.shape[1] for own in series if own))[:4]
        lines = [Line2D([], [], color="grey", linestyle=DASHES[k % 4], label=f"depth {k}") for k in depths]
        axes.legend(handles=lines, frameon=False, loc="upper right" if scale == "loss" else "upper left")
    axes.grid(alpha=0.25)
    return _svg(axes)


def incidents(runs: Sequence[Run]) -> str:
    axes = _axes("step")
    for number, run in enumerate(runs):
        axes.plot([0, run.last("step") or 0], [number] * 2, color=colour(number), linewidth=4, alpha=0.4)
        for event, marker in MARKS.items():
            steps = sorted(set(run.steps_of(event)))
            steps = steps[:: len(steps) // MOST_POINTS + 1]
            axes.plot(steps, [number] * len(steps), f"k{marker}", fillstyle="none", ms=7, label="_" * number + event)
    axes.set(ylim=(len(runs) - 0.5, -0.5 - len(runs) / 4), yticks=[])
    axes.legend(ncols=len(MARKS), frameon=False, loc="upper center")
    return _svg(axes)


def heat_map(values: np.ndarray, x_label: str, span: tuple[float, float], first_layer: int, load: bool) -> str:
    """`values` is [x, layers]. Where columns are merged, the largest value shows."""
    axes, cells = _axes(x_label), np.nanmax(_runs_of(values), 1).T
    # Loads share one scale in all runs, with an even load in white.
    norm = LogNorm(0.25, 4) if load else Normalize(0, np.nan_to_num(cells).max() or 1)
    cells, colours = (cells.clip(0.25, 4), "RdBu_r") if load else (cells, "viridis")
    extent = (*span, first_layer + len(cells) - 0.5, first_layer - 0.5)
    image = axes.imshow(cells, colours, norm, aspect="auto", interpolation="none", extent=extent)
    axes.set(ylabel="layer", position=(0.11, 0.16, 0.71, 0.8))
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    ticks = LogLocator(2) if load else MaxNLocator(5)
    bar = axes.figure.colorbar(image, axes.figure.add_axes((0.84, 0.16, 0.025, 0.8)), ticks=ticks, format="{x:g}")
    bar.minorticks_off()
    return _svg(axes)
