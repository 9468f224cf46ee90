"""How much of what FP4 experts cost does quantisation-aware training win back?

The reference is an `fp8` run. Rounding scores that same run with its routed experts in MXFP4, as
`export --format mxfp4` would store them. The late arms branch off that run, and train to its end in FP4. The last
column is what rounding costs each arm's own master weights, which no difference between runs disturbs.
"""

from runs import Study, changes, spread, table


def main() -> None:
    study = Study(__doc__)
    runs = study.train({"fp8": "precision.recipe=fp8", "fp4": "precision.recipe=fp4_qat"})
    arms = {"`fp8`, rounded afterwards": runs["fp8"]}
    for arm, fifths, name in (("fp4-late", 4, "fifth"), ("fp4-sooner", 3, "two fifths")):
        study.branch("fp8", step := study.config.train.steps * fifths // 5, arm)
        keys = f"precision.recipe=fp4_qat precision.fp4_from_step={step + 1} run.allow_changes=true"
        arms[f"`fp4_qat` for the last {name}"] = study.train({arm: keys})[arm]
    arms["`fp4_qat` from step 1"] = runs["fp4"]
    in_fp8, in_fp4 = ([study.losses(own, "--precision", r) for own in arms.values()] for r in ("fp8", "fp4_qat"))
    best, worst, rows = in_fp8[0], in_fp4[0], [["`fp8`", spread(in_fp8[0]), "", "", ""]]
    for name, losses, masters in zip(arms, in_fp4, in_fp8, strict=True):
        each = ", ".join(f"{(w - loss) / (w - b):.0%}" for loss, b, w in zip(losses, best, worst, strict=True))
        won = "" if losses is worst else f"{(sum(worst) - sum(losses)) / (sum(worst) - sum(best)):.0%} ({each})"
        own = spread([loss / master - 1 for loss, master in zip(losses, masters, strict=True)], "+.3%")
        rows.append([name, spread(losses), changes(losses, best, "+.3%"), won, own])
    table(["Training", "Validation loss", "Against `fp8`", "Won back", "FP4 against its own masters"], rows)


if __name__ == "__main__":
    main()
