"""How often a worker may repeat a scan whose cost it cannot predict."""

import math
from time import monotonic

MAX_PAUSE_S = 30
_CHEAP_S = 0.005
_TRUSTED_S = 0.25  # the age from which a scan counts as old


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


class ScanSchedule:
    """When a worker next scans the heads of its queues: sooner once it knows that the last scan is outdated."""

    def __init__(self, *, when_quiet_s: float = 0) -> None:
        self.outdated = True
        self.scanned_at = self._trusted_until = 0.0
        self._when_quiet_s = when_quiet_s
        self._pacer = Pacer()

    def scanned(self, began: float) -> None:
        self.scanned_at, self.outdated = monotonic(), False
        self._trusted_until = self.scanned_at + _TRUSTED_S
        self._pacer.ran(began, self.scanned_at)

    def next_at(self) -> float:
        if self.outdated:
            return self._pacer.next_at(eager=True)
        return max(self._pacer.next_at(), self.scanned_at + self._when_quiet_s)

    def is_due(self, *, woken: bool) -> bool:
        """`woken`: a notification named the work. The scan is then skipped, unless the last one is old."""
        now = monotonic()
        return now >= self.next_at() and not (woken and now < self._trusted_until)

    def hurry(self) -> None:
        self._pacer.hurry()

    def reset(self) -> None:
        """Scan at once, whatever it costs."""
        self.outdated, self._trusted_until = True, 0.0
        self._pacer.reset()
