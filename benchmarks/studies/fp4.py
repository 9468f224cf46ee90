"""How much of what FP4 experts cost does quantisation-aware training win back?

The reference is an `fp8` run. Rounding scores that same run with its routed experts in MXFP4, as
`export --format mxfp4` would store them. The late arm branches off that run, and trains its last fifth in FP4.
"""

from runs import Study, changes, spread, table


def main() -> None:
    study = Study(__doc__)
    runs = study.train({"fp8": "precision.recipe=fp8", "fp4": "precision.recipe=fp4_qat"})
    step = study.config.train.steps * 4 // 5
    study.branch("fp8", step, "fp4-late")
    late = f"precision.recipe=fp4_qat precision.fp4_from_step={step + 1} run.allow_changes=true"
    reference, rounded = study.losses(runs["fp8"]), study.losses(runs["fp8"], "--precision", "fp4_qat")
    arms = {
        "`fp8`": reference,
        "`fp8`, then rounded to FP4": rounded,
        "`fp4_qat` for the last fifth": study.losses(study.train({"fp4-late": late})["fp4-late"]),
        "`fp4_qat` from step 1": study.losses(runs["fp4"]),
    }

    def recovered(losses: list[float]) -> str:
        if losses is reference or losses is rounded:
            return ""
        each = [(worst - loss) / (worst - best) for loss, best, worst in zip(losses, reference, rounded, strict=True)]
        overall = (sum(rounded) - sum(losses)) / (sum(rounded) - sum(reference))
        return f"{overall:.0%} ({', '.join(f'{share:.0%}' for share in each)})"

    table(
        ["Training", "Validation loss", "Against `fp8`", "Won back"],
        ([name, spread(losses), changes(losses, reference), recovered(losses)] for name, losses in arms.items()),
    )


if __name__ == "__main__":
    main()
