"""How long work waits between attempts."""

import math
from typing import NamedTuple

MAX_DELAY_MS = 3650 * 86_400_000  # ten years: a date past year 9999 could be stored, but not read back


class Backoff(NamedTuple):
    """A retry policy: the wait doubles from `base_delay_ms` up to `max_delay_ms`."""

    max_attempts: int = 5
    base_delay_ms: float = 1000
    max_delay_ms: float = 60_000
    jitter: bool = True  # wait between half the delay and the whole of it
    delays_ms: tuple[float, ...] = ()  # a table in place of the doubling; its last entry repeats
    spread_ms: float = 0  # up to this much is added at random

    def bounds(self, failures: int) -> tuple[float, float]:
        """The shortest and the longest wait after this many failures."""
        if self.delays_ms:
            delay = self.delays_ms[min(failures, len(self.delays_ms)) - 1]
        else:
            delay = min(self.max_delay_ms, self.base_delay_ms * 2 ** min(failures - 1, 128))
        return (delay / 2 if self.jitter else delay), delay + self.spread_ms

    def delay(self, failures: int, chance: float) -> float:
        """The wait after this many failures, for a random `chance` between 0 and 1."""
        low, high = self.bounds(failures)
        return low if low == high else math.floor(low + chance * (high - low) + 0.5)


def clamp_delay(delay_ms: float) -> float:
    return max(0, min(delay_ms, MAX_DELAY_MS))
