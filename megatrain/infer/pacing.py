"""Chooses how many tokens speculative decoding drafts: whichever depth gives the most tokens a second, by the clock.

Drafting pays only if enough drafts are accepted and a wider pass costs little more, and both depend on the model, the
text and the device. So the pacer measures them. It mostly uses the best depth so far, and spends a small share of the
time on probing the others. It also stops drafting before that has lost more than a small share of the time.

Its accounts are kept in plain passes, that is, in multiples of the time of a decode pass without drafts.
"""

from collections import defaultdict, deque
from statistics import median

LOSS_SHARE = 0.02  # of the time: drafting stops before it loses this much against plain decoding
PROBE_SHARE = 0.015  # of the time, for trying depths that look worse
LEAST_PROBE_COST = 0.05  # even a probe that loses nothing is charged this, so that a run of probes ends
LONGEST_PLAN = 200  # passes that may be counted on in advance, since a text can end early
STALL_FACTOR = 10  # a pass that takes so many plain passes for each of its tokens was held up by something else
TIMINGS_KEPT = 5  # the median of the last few stands for a depth's time

# Acceptance starts from a prior that is worth a few drafts, and old passes fade out of it.
PRIOR_DRAFTS = 2
PRIOR_ACCEPTANCE = 0.7
DECAY = 0.98


class Pacer:
    """Picks a depth from 0 to `depths` for each decode pass, of which at most about `expected_passes` are to come."""

    def __init__(self, depths: int, expected_passes: int) -> None:
        # Decaying counts, by MTP depth.
        self.drafted = [float(PRIOR_DRAFTS)] * depths
        self.accepted = [PRIOR_DRAFTS * PRIOR_ACCEPTANCE**depth for depth in range(1, depths + 1)]
        # Recent times, by the batch's size to within a factor of two (its bit length), and then by depth.
        self.seconds: dict[int, dict[int, deque[float]]] = defaultdict(dict)
        self.best_depth = 0
        self.planned_passes = min(expected_passes, LONGEST_PLAN)
        self.passes = 0
        self.lost = 0.0  # by drafting so far, against plain decoding; negative if it has paid
        self.at_stake = 0.0  # what one more pass would lose if all its drafts failed
        # Probes come in runs, so that the MTP modules catch up once for several of them.
        self.probing = True
        self.probe_credit = LEAST_PROBE_COST + PROBE_SHARE * self.planned_passes
        self.probe_order = deque([0, *range(depths, 0, -1)])

    def choose(self) -> int:
        """Returns the depth for the next pass."""
        if self.lost + self.at_stake > LOSS_SHARE * max(self.planned_passes, self.passes):
            return 0
        if not self.probing:
            return self.best_depth
        depth = self.probe_order[0]
        self.probe_order.rotate(-1)
        return depth

    def record(self, depth: int, accepted: list[int], passes_saved: float, seconds: float, catch_up: float) -> None:
        """Takes note of one decode pass, which drafted `depth` tokens and took `seconds` with the drafting.

        `accepted` has each request's number of accepted drafts, and `passes_saved` is the plain passes that they saved.
        `catch_up` is further time, in which the MTP modules read earlier tokens, and which the next pass will not need.
        """
        self.passes += 1
        for k in range(depth):
            self.drafted[k] = self.drafted[k] * DECAY + len(accepted)
            self.accepted[k] = self.accepted[k] * DECAY + sum(count > k for count in accepted)

        timings = self.seconds[len(accepted).bit_length()]
        if depth and 0 in timings and seconds > STALL_FACTOR * (depth + 1) * median(timings[0]):
            return  # a stall, such as a compilation on another rank, which drafting must not be blamed for
        timings.setdefault(depth, deque(maxlen=TIMINGS_KEPT)).append(seconds)
        if 0 not in timings:  # no depth is trusted before plain decoding has been timed on such a batch
            self.best_depth = 0
            return

        seconds_per_token = {tried: median(times) / self._expected_tokens(tried) for tried, times in timings.items()}
        self.best_depth = min(seconds_per_token, key=lambda tried: seconds_per_token[tried])
        if depth:
            plain_pass = seconds_per_token[0]
            self.lost += (seconds + catch_up) / plain_pass - 1 - passes_saved
            self.at_stake = seconds / plain_pass - 1
        tokens_at_best_depth = (seconds + catch_up) / seconds_per_token[self.best_depth]
        self._update_probing(forgone=tokens_at_best_depth - self._expected_tokens(depth))

    def _update_probing(self, forgone: float) -> None:
        """Every pass earns credit, and a probe spends what it has `forgone` against the best depth.

        A run of probes starts when a whole pass has been saved up, and lasts until the credit is spent.
        """
        if self.probing:
            self.probe_credit -= max(forgone, LEAST_PROBE_COST)
        self.probe_credit += PROBE_SHARE
        self.probing = self.probe_credit > (0 if self.probing else 1)

    def _expected_tokens(self, depth: int) -> float:
        """Returns the tokens that a request can expect from a pass with `depth` drafts."""
        return 1 + sum(self.accepted[k] / self.drafted[k] for k in range(depth))
