"""Whether a queue's backlog is moving, which one reading cannot tell."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from seqctl.monitor.overview import Overview, QueueRow, read_overview
from seqctl.stores import Stores

BETWEEN_READINGS_S = 1.5  # longer than a worker takes to find work and to report it
_MOVING_FOR_S = 60


class _Reading(NamedTuple):
    taken_at: float
    now: int
    ready: int
    oldest_ms: int
    last_attempt_at: int

    @classmethod
    def of(cls, overview: Overview, row: QueueRow) -> "_Reading":
        return cls(
            time.monotonic(), overview.now, row.ready, row.oldest_ms or 0, overview.last_attempt_at(row.key)
        )

    def has_moved_since(self, before: "_Reading") -> bool:
        # In a queue that stands still, the oldest item ages as fast as the clock.
        head_advanced = self.oldest_ms - before.oldest_ms < (self.now - before.now) / 1000 / 2
        return head_advanced or self.ready < before.ready or self.last_attempt_at > before.last_attempt_at


class Motion:
    """A live view compares each reading with an earlier one, so only its first look at a queue has to wait."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._earlier: dict[tuple[str, str], _Reading] = {}
        self._moved_at: dict[tuple[str, str], float] = {}

    def mark(self, overview: Overview, rows: Sequence[QueueRow]) -> None:
        """Set `moving` on these rows."""
        readings = {row.key: _Reading.of(overview, row) for row in rows}
        is_first_look = any(key not in self._earlier for key in readings)
        self._earlier = {key: self._earlier.get(key, reading) for key, reading in readings.items()}
        self._moved_at = {key: at for key, at in self._moved_at.items() if key in readings}
        if is_first_look:
            time.sleep(BETWEEN_READINGS_S)
            later = read_overview(self._stores, {row.queue for row in rows}, in_worker=True)
            readings |= {row.key: _Reading.of(later, row) for row in later.queues if row.key in readings}
        for row in rows:
            reading, earlier = readings[row.key], self._earlier[row.key]
            if reading.taken_at - earlier.taken_at >= BETWEEN_READINGS_S:
                self._earlier[row.key] = reading
                if reading.has_moved_since(earlier):
                    self._moved_at[row.key] = reading.taken_at
            row.moving = self._moved_at.get(row.key, -_MOVING_FOR_S) > reading.taken_at - _MOVING_FOR_S
