"""Engram before the second block, on and off. The table comes on top of the model: no expert is traded for it."""

from runs import Study, changes, spread, table

from megatrain.config import load_config
from megatrain.spec.model import count_parameters


def main() -> None:
    study = Study(__doc__)
    runs = study.train({"fp32": "", "engram": "model.engram_layers=[1] model.engram_table_size=16384"})
    losses, rows = {arm: study.losses(folders) for arm, folders in runs.items()}, []
    for name, arm in (("Off", "fp32"), ("On", "engram")):
        model = load_config([str(runs[arm][0] / "config.yaml")]).model
        sizes = [f"{count_parameters(model, active) / 1e6:.2f}M" for active in (False, True)]
        rows.append([name, *sizes, spread(losses[arm]), changes(losses[arm], losses["fp32"])])
    table(["Engram", "Parameters", "Active", "Validation loss", "Against off"], rows)


if __name__ == "__main__":
    main()
