"""How often a worker may repeat a scan whose cost it cannot predict."""

import math

MAX_PAUSE_S = 30
_CHEAP_S = 0.005


class Pacer:
    """Spaces out a scan by a multiple of what it last cost.

    A scan from the head of an index takes a fraction of a millisecond, so it is repeated all the time. Behind
    an old Postgres snapshot it walks millions of dead entries, and then it takes only its share of the time.
    """

    def __init__(self, at_least_s: float = 0) -> None:
        self._at_least_s = at_least_s
        self._ended = -math.inf
        self._cost = self._last_cost = 0.0

    def ran(self, began: float, ended: float) -> None:
        """One slow scan may be a stalled store or process, so it takes two in a row to slow the pace."""
        cost = ended - began
        self._ended, self._cost, self._last_cost = ended, min(cost, self._last_cost), cost

    def hurry(self) -> None:
        """Scan at once, if scans are cheap."""
        if self._cost < _CHEAP_S:
            self.reset()

    def reset(self) -> None:
        self._ended = -math.inf

    def next_at(self, *, eager: bool = False) -> float:
        """When to scan again: `eager` when there is reason to think that it would find something."""
        return self._ended + max(self._at_least_s, min(self._cost * (4 if eager else 20), MAX_PAUSE_S))
