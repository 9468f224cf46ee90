"""Reads a run's metrics, journal and config for the report. The run may still be writing them.

Each numeric key of the metrics becomes a series by step, whatever its name, so new metrics need no code here.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from megatrain.checkpoint.folder import CONFIG, JOURNAL, METRICS, read_saved_config, read_saved_keys
from megatrain.checkpoint.logs import read_journal
from megatrain.config.loading import flatten
from megatrain.errors import UserError
from megatrain.files import expand_home
from megatrain.recovery.run_lock import has_heartbeat

RECENT_ROWS = 10  # over which the experts' load is averaged
ENDINGS = {"finished": "finished", "stopped": "stopped", "gave_up": "gave up"}  # the state, by the last event


class Series(NamedTuple):
    """One metric over a run."""

    steps: np.ndarray
    values: np.ndarray
    """[steps, columns], with NaN where the run's value was not finite. A list has a column for each entry."""


@dataclass(frozen=True)
class Run:
    """All that the report shows of one run."""

    name: str
    state: str
    """One of ENDINGS, "running" or "not running"."""
    config: dict[str, Any]
    """By dotted key."""
    events: list[dict[str, Any]]
    series: dict[str, Series]
    """By metric. A map by source has one for each source, such as `val_loss_by_source/web`."""
    recent_loads: Sequence[np.ndarray]
    """For each of the last rows, [MoE layers, experts]: an expert's tokens over its layer's mean."""

    def last(self, key: str) -> float | None:
        """Returns the newest value of a metric, or None if there is none or it is not finite."""
        value = self.series[key].values[-1, 0] if key in self.series else np.nan
        if not np.isfinite(value):
            return None
        return int(value) if key in ("step", "tokens") else float(value)

    def steps_of(self, event: str) -> list[int]:
        """Returns the steps at which this event happened."""
        return [row["step"] for row in self.events if row["event"] == event]


def read_run(name: Path) -> Run:
    """Reads the run folder that the user named."""
    folder = expand_home(name)
    if not ((folder / METRICS).is_file() or (folder / JOURNAL).is_file()):
        inside = next(folder.glob(f"*/{METRICS}"), None)
        problem = f"has no {METRICS}, so no training has started there" if folder.exists() else "does not exist"
        raise UserError(f"{name} {problem}; give a run folder" + (f", such as {inside.parent}" if inside else ""))
    journal = [row for row in read_journal(folder) if row["event"] != "saved"]
    ending = ENDINGS.get(journal[-1]["event"]) if journal else None
    state = ending or ("running" if has_heartbeat(folder) else "not running")
    config = _settings(folder / CONFIG) if (folder / CONFIG).exists() else {}
    try:
        series, recent_loads = _read_metrics(folder / METRICS)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {folder / METRICS}: {error}") from None
    return Run(str(name), state, config, _events(journal), series, recent_loads)


def _settings(file: Path) -> dict[str, Any]:
    """Returns a run's config by dotted key. One that needs a plugin's layers is shown as it was saved."""
    try:
        return flatten(read_saved_config(file).model_dump(mode="json"))
    except UserError:
        if not (saved := flatten(read_saved_keys(file))).get("run.plugins"):
            raise
        return saved


def _read_metrics(path: Path) -> tuple[dict[str, Series], deque[np.ndarray]]:
    """Returns `Run.series` and `Run.recent_loads`."""
    by_key: dict[str, dict[int, Any]] = defaultdict(dict)
    recent_loads: deque[np.ndarray] = deque(maxlen=RECENT_ROWS)
    for row in _rows(path):
        if load := row.pop("expert_load", None):  # most of a large run's bytes, so only its summary is kept
            relative = np.divide(load, np.mean(load, 1, keepdims=True).clip(1e-9))
            recent_loads.append(relative)
            row["worst_load_by_layer"] = relative.max(1)
        for key, value in row.items():
            if key.endswith("_by_source") and isinstance(value, dict):
                for source, own in value.items():
                    by_key[f"{key}/{source}"][row["step"]] = own
            elif not isinstance(value, str | dict):
                by_key[key][row["step"]] = value
    series = {key: _series(by_step) for key, by_step in by_key.items()}
    return {key: one for key, one in series.items() if one.values.size}, recent_loads


def _series(by_step: dict[int, Any]) -> Series:
    """Sorts a metric's numbers or lists by step. Lists of another length than the newest are left out.

    Their columns cannot be matched with its. Release 0.1 logged such ones, as it listed only the layers it counted.
    """
    shape = np.shape(by_step[max(by_step)])
    steps = sorted(step for step in by_step if not shape or np.shape(by_step[step]) == shape)
    values = np.array([by_step[step] for step in steps], float).reshape(len(steps), -1)
    return Series(np.array(steps), np.where(np.isfinite(values), values, np.nan))


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the rows of the metrics. A last line without its end is still being written, or a crash cut it short."""
    if not path.exists():
        return
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = from_json(line)
                yield row | {"step": int(row["step"])}
            except (ValueError, TypeError, KeyError):
                if line.strip() and line.endswith("\n"):
                    raise ValueError(f"line {number} is not a JSON object with a step; mend or delete it") from None


def _events(journal: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the journal's rows, with each start but the first renamed `restart`.

    A restart repeats some steps, and a batch that it skips again counts once.
    """
    events: dict[object, dict[str, Any]] = {}
    for number, row in enumerate(journal):
        key = str(row.get("samples", number)) if row["event"] == "skipped" else number
        is_restart = row["event"] == "start" and number > 0
        events[key] = row | {"event": "restart"} if is_restart else row
    return list(events.values())
