"""What a run's logs say so far. The run may be writing them."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from megatrain.checkpoint.folder import CONFIG, JOURNAL, METRICS, read_saved_config
from megatrain.checkpoint.logs import read_journal
from megatrain.config.loading import flatten
from megatrain.errors import UserError
from megatrain.files import expand_home
from megatrain.recovery.run_lock import has_heartbeat

RECENT_ROWS = 10
ENDINGS = {"finished": "finished", "stopped": "stopped", "gave_up": "gave up"}


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray  # [steps, depths or layers]; NaN where the run's value was not finite


@dataclass(frozen=True)
class Run:
    name: str
    state: str
    config: dict[str, Any]  # by dotted key
    events: list[dict[str, Any]]
    series: dict[str, Series] = field(default_factory=dict)
    recent_loads: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=RECENT_ROWS))  # [layers, experts]

    def last(self, key: str) -> float | None:
        found = self.series[key].values[-1, 0] if key in self.series else np.nan
        return (int if key in ("step", "tokens") else float)(found) if np.isfinite(found) else None

    def steps_of(self, event: str) -> list[int]:
        return [row["step"] for row in self.events if row["event"] == event]


def read_run(name: Path) -> Run:
    folder = expand_home(name)
    if not ((folder / METRICS).is_file() or (folder / JOURNAL).is_file()):
        inside = next(folder.glob(f"*/{METRICS}"), None)
        problem = f"has no {METRICS}, so no training has started there" if folder.exists() else "does not exist"
        raise UserError(f"{name} {problem}; give a run folder" + (f", such as {inside.parent}" if inside else ""))
    journal = [row for row in read_journal(folder) if row["event"] != "saved"]
    state = ENDINGS.get(journal[-1]["event"]) if journal else None
    config = flatten(read_saved_config(folder / CONFIG).model_dump(mode="json")) if (folder / CONFIG).exists() else {}
    run = Run(str(name), state or ("running" if has_heartbeat(folder) else "not running"), config, _events(journal))
    found: dict[str, dict[int, Any]] = defaultdict(dict)
    try:
        for row in _rows(folder / METRICS) if (folder / METRICS).exists() else ():
            if load := row.pop("expert_load", None):  # most of a large run's bytes, so only its summary is kept
                run.recent_loads.append(np.divide(load, np.mean(load, 1, keepdims=True).clip(1e-9)))
                row["worst_load_by_layer"] = run.recent_loads[-1].max(1)
            for key, value in row.items():
                if not isinstance(value, str | dict):
                    found[key][row["step"]] = value
        for key, by_step in found.items():
            # Starts with and without `train.compile` may list the underflow of different layers.
            if shape := np.shape(by_step[max(by_step)]):
                by_step = {step: value for step, value in by_step.items() if np.shape(value) == shape}
            values = np.array(list(by_step.values()), float).reshape(len(by_step), -1)
            if values.size:
                steps, order = np.unique(list(by_step), return_index=True)
                run.series[key] = Series(steps, np.where(np.isfinite(values), values, np.nan)[order])
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {folder / METRICS}: {error}") from None
    return run


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """A last line without its end is still being written, or was cut short by a crash."""
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = from_json(line)
                yield row | {"step": int(row["step"])}
            except (ValueError, TypeError, KeyError):
                if line.strip() and line.endswith("\n"):
                    raise ValueError(f"line {number} is not a JSON object with a step; mend or delete it") from None


def _events(journal: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each start but the first is a restart. It repeats some steps, and what it skips again counts once."""
    events: dict[object, dict[str, Any]] = {}
    for number, row in enumerate(journal):
        key = str(row.get("samples", number)) if row["event"] == "skipped" else number
        events[key] = row | {"event": "restart"} if row["event"] == "start" and number else row
    return list(events.values())
