"""How deep to draft: whatever gives the most tokens a second, by the clock."""

from collections import defaultdict, deque
from statistics import median

LOSS_SHARE = 0.02  # of the time: drafting stops before it loses this much against plain decoding
PROBE_SHARE = 0.015  # of the time, for trying depths that look worse
LONGEST_PLAN = 200  # passes that may be counted on in advance, since a text can end early
STALL = 10  # a pass that takes so many plain passes for each of its tokens was held up by something else
PRIOR_DRAFTS, PRIOR_ACCEPTANCE, MEMORY = 2, 0.7, 0.98


class Pacer:
    """Times passes by depth and size of batch, and counts recent acceptance. Its accounts are kept in plain passes."""

    def __init__(self, depths: int, passes: int) -> None:
        self.drafted = [float(PRIOR_DRAFTS)] * depths
        self.accepted = [PRIOR_DRAFTS * PRIOR_ACCEPTANCE**depth for depth in range(1, depths + 1)]
        self.seconds: dict[int, dict[int, deque[float]]] = defaultdict(dict)  # by the batch's bit length, then depth
        self.turns = deque([0, *range(depths, 0, -1)])
        self.planned, self.passes, self.best = min(passes, LONGEST_PLAN), 0, 0
        self.lost = self.stake = 0.0  # so far, and by one more pass whose drafts all fail
        # Probes come in runs, so that the chain catches up once for several.
        self.credit, self.probing = 0.05 + PROBE_SHARE * self.planned, True

    def choose(self) -> int:
        if self.lost + self.stake > LOSS_SHARE * max(self.planned, self.passes):
            return 0
        if not self.probing:
            return self.best
        self.turns.rotate(-1)
        return self.turns[-1]

    def record(self, depth: int, accepted: list[int], gain: float, seconds: float, catch_up: float) -> None:
        """One pass, with each sequence's count of accepted drafts.

        `gain` is the plain passes that they saved, and `catch_up` is time that the next pass would not need.
        """
        self.passes += 1
        for k in range(depth):
            self.drafted[k] = self.drafted[k] * MEMORY + len(accepted)
            self.accepted[k] = self.accepted[k] * MEMORY + sum(count > k for count in accepted)
        timings = self.seconds[len(accepted).bit_length()]
        if depth and 0 in timings and seconds > STALL * (depth + 1) * median(timings[0]):
            return  # such as a compilation on another rank, which drafting must not be blamed for
        timings.setdefault(depth, deque(maxlen=5)).append(seconds)
        if 0 not in timings:  # no depth is trusted before plain decoding has been timed on such a batch
            self.best = 0
            return
        costs = {tried: median(times) / self._tokens(tried) for tried, times in timings.items()}
        self.best = min(costs, key=costs.__getitem__)
        if depth:
            self.lost += (seconds + catch_up) / costs[0] - 1 - gain
            self.stake = seconds / costs[0] - 1
        if self.probing:
            self.credit -= max((seconds + catch_up) / costs[self.best] - self._tokens(depth), 0.05)
        self.credit += PROBE_SHARE
        self.probing = self.credit > (0 if self.probing else 1)

    def _tokens(self, depth: int) -> float:
        return 1 + sum(self.accepted[k] / self.drafted[k] for k in range(depth))
