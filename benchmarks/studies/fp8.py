"""Is the validation loss of `fp8` within 0.25% of that of `bf16`?

`fp32` shows how far apart two runs end for much smaller rounding. Scoring each model in FP32 too separates what FP8
costs in the forward pass from what it costs in the weights that were learnt.
"""

from runs import Study, changes, spread, table


def main() -> None:
    study = Study(__doc__)
    runs = study.train({recipe: f"precision.recipe={recipe}" for recipe in ("bf16", "fp8", "mxfp8", "fp32")})
    own = {recipe: study.losses(folders) for recipe, folders in runs.items()}
    wide = {recipe: study.losses(folders, "--precision", "fp32") for recipe, folders in runs.items()}
    table(
        ["Recipe", "Validation loss", "Against `bf16`", "The same, with both scored in FP32"],
        ([f"`{r}`", spread(own[r]), changes(own[r], own["bf16"]), changes(wide[r], wide["bf16"])] for r in runs),
    )


if __name__ == "__main__":
    main()
