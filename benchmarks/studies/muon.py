"""How many tokens does Muon need to reach the final validation loss of AdamW?

Each optimizer's rate is tuned on the first seed: doubled or halved until both neighbours are worse. AdamW trains for
the whole length. Muon trains for two shorter ones, each with its own full decay, since a run that is stopped half-way
has not cooled down. The answer is read off the straight line through those two, against the logarithm of the tokens.
"""

import math

from runs import Study, spread, table

WHOLE_STEPS, MUON_SHARES, FIRST_RATE = 300, (0.5, 0.75), 4e-3


def main() -> None:
    study = Study(__doc__, f"train.steps={WHOLE_STEPS}")
    whole = study.config.train.steps
    short, long = (round(whole * share) for share in MUON_SHARES)

    def losses(
        optimizer: str, steps: int, rate: float, recipe: str = "fp32", seeds: range | None = None
    ) -> list[float]:
        arm = f"{optimizer}-{recipe}-{steps}-{rate:g}"
        keys = f"optimizer.name={optimizer} train.steps={steps} optimizer.lr={rate} precision.recipe={recipe}"
        return study.losses(study.train({arm: f"{keys} train.validate_every=0"}, seeds)[arm])

    def tune(optimizer: str, steps: int) -> float:
        tried: dict[float, float] = {}
        best = FIRST_RATE
        while missing := [rate for rate in (best, best / 2, best * 2) if rate not in tried]:
            tried |= {rate: losses(optimizer, steps, rate, seeds=range(1))[0] for rate in missing}
            best = min(tried, key=tried.__getitem__)
        table([f"`{optimizer}`, {steps} steps: rate", "Loss"], ([f"{r:g}", f"{tried[r]:.4f}"] for r in sorted(tried)))
        return best

    adamw_rate, muon_rate, rows = tune("adamw", whole), tune("muon", short), []
    for recipe in ("fp32", "fp8"):
        targets = losses("adamw", whole, adamw_rate, recipe)
        after_short, after_long = (losses("muon", steps, muon_rate, recipe) for steps in (short, long))
        needed = [
            short * (long / short) ** ((first - target) / (first - second)) if first > second else math.nan
            for target, first, second in zip(targets, after_short, after_long, strict=True)
        ]
        gains = ", ".join(
            f"{whole / steps:.2f}×" + ("" if short <= steps <= long else " (extrapolated)") for steps in needed
        )
        rows.append([f"`{recipe}`", spread(targets), spread(after_short), spread(after_long), gains])
    table(["Recipe", f"AdamW, {whole} steps", f"Muon, {short}", f"Muon, {long}", "Fewer tokens, by seed"], rows)


if __name__ == "__main__":
    main()
