"""Estimates the pipeline bubble: the time in a step for which a rank has nothing to compute.

These are closed forms for the schedules of `config/schedules.py`, as the planner tries too many layouts to play each
one through. They are exact for `1f1b` and `interleaved`, and close for the two schedules that split backward.
"""

from megatrain.config.schedules import round_size


def bubble_time(schedule: str, pp: int, micro_batches: int, forward: float, dgrad: float, wgrad: float) -> float:
    """Returns how long a rank waits in one step, if transfers take no time.

    `forward`, `dgrad` and `wgrad` are the times of one micro-batch's three parts, over all of a rank's stages.
    """
    whole = forward + dgrad + wgrad
    if schedule == "1f1b":
        return (pp - 1) * whole
    if schedule == "interleaved":
        missing_from_round = max(0, pp - micro_batches)
        return (pp - 1 + missing_from_round) * whole / 2
    # Delayed wgrads fill the gaps, while they last. A short batch cannot hide a micro-batch's round trip.
    unfilled_gaps = (pp - 1) * max(forward / 2, dgrad - wgrad)
    round_trip = (pp - 1) * (forward + dgrad) - (micro_batches - 1) * forward
    if schedule == "zero_bubble":
        return max(unfilled_gaps, round_trip)
    if micro_batches <= pp:  # DualPipeV has no pairs yet, and splits no backward on chunk 0
        return round_trip + (pp - 1) * wgrad / 2
    # A pair's two results leave together: the paper's F&B + B - 3 W, for each chunk.
    unfilled_gaps = max(unfilled_gaps, (pp - 1) * (forward / 2 + dgrad - wgrad / 2))
    missing = max(0, 2 * pp - micro_batches)  # these are the ones whose wgrads would have been put off
    return max(unfilled_gaps + missing * wgrad, round_trip)


def unpaired_micro_batches(schedule: str, pp: int, micro_batches: int) -> float:
    """Returns for how many of a step's micro-batches overlap saves no time, as the pipeline fills and drains."""
    if pp == 1 or schedule == "1f1b":
        return 1
    if schedule == "interleaved":
        return (round_size(pp, micro_batches) + 1) / 2
    return micro_batches if micro_batches <= pp else pp / 2 + 1
