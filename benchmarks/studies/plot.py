"""Draws the README's figure from the runs of the `fp8` and balance studies, as `studies.png` in `--dir`."""

import numpy as np
from matplotlib.figure import Figure
from runs import Study, rows_of

COLOURS = {"bf16": "tab:blue", "fp8": "tab:orange", "fp32": "tab:grey", "no-bias": "tab:red"}


def main() -> None:
    study = Study(__doc__)
    arms = {recipe: f"precision.recipe={recipe}" for recipe in ("bf16", "fp8", "fp32")}
    runs = study.train(arms | {"no-bias": "train.bias_update_speed=0"})

    def curves(arm: str, key: str) -> np.ndarray:
        """[step or value, logged steps, seeds]"""
        return np.array([[(row["step"], row[key]) for row in rows_of(run) if key in row] for run in runs[arm]]).T

    figure = Figure(figsize=(11, 3), layout="constrained")
    loss, gap, load = figure.subplots(1, 3)
    for arm, dashes in (("bf16", "-"), ("fp8", "--")):
        loss.plot(*curves(arm, "val_loss").mean(2), dashes, color=COLOURS[arm], label=arm)
    gap.axhspan(-0.25, 0.25, color="tab:blue", alpha=0.1, linewidth=0, label="±0.25%")
    for arm in ("fp32", "fp8"):
        steps, values = curves(arm, "val_loss")
        lines = gap.plot(steps, 100 * (values / curves("bf16", "val_loss")[1] - 1), color=COLOURS[arm], linewidth=1.2)
        lines[0].set_label(arm)
    for arm, label in (("no-bias", "without bias balancing"), ("fp32", "with it")):
        load.plot(*curves(arm, "max_expert_load"), color=COLOURS[arm], linewidth=1)[0].set_label(label)
    titles = "Validation loss, mean over seeds", "Against bf16 for each seed, %", "Worst expert load, over the mean"
    for axes, title in zip(figure.axes, titles, strict=True):
        axes.set(title=title, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc=(0.3, 0.14) if axes is load else "best")
    figure.savefig(study.dir / "studies.png", dpi=130)
    print(study.dir / "studies.png")


if __name__ == "__main__":
    main()
