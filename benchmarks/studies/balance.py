"""The router's bias balancing, on and off. The sequence-wise balance loss stays at its default in both.

A load is an expert's tokens in a step over its layer's mean, averaged over the logged steps of the run's last fifth.
With 2 of 8 experts chosen, the most that one can have is 4.
"""

from pathlib import Path

import numpy as np
from runs import Study, changes, rows_of, spread, table


def loads(run: Path) -> np.ndarray:
    """[layers, experts]"""
    rows = rows_of(run)
    counts = np.array([row["expert_load"] for row in rows if row["step"] > 0.8 * rows[-1]["step"]])
    return (counts / counts.mean(2, keepdims=True)).mean(0)


def main() -> None:
    study = Study(__doc__)
    runs = study.train({"fp32": "", "no-bias": "train.bias_update_speed=0"})
    losses, rows = {arm: study.losses(folders) for arm, folders in runs.items()}, []
    for name, arm in (("On", "fp32"), ("Off", "no-bias")):
        extremes = [spread([pick(loads(run)) for run in runs[arm]], ".2f") for pick in (np.max, np.min)]
        rows.append([name, *extremes, spread(losses[arm]), changes(losses[arm], losses["fp32"])])
    table(["Bias balancing", "Worst load", "Least load", "Validation loss", "Against on"], rows)


if __name__ == "__main__":
    main()
