"""Wake-ups on SQLite, which has no notifications: poll the counter that other connections' commits change."""

import select
import time
from collections.abc import Callable

from seqctl.errors import StoreError

_SHORTEST_STEP_S = 0.001
_BUSY_STEP_S = 0.005


class DataVersionWakeups:
    def __init__(self, read_version: Callable[[], int], last_write_at: Callable[[], float]) -> None:
        self._read_version = read_version
        self._last_write_at = last_write_at
        self._seen_version = 0
        self._changed = False
        self._polled_at = 0.0

    def _poll(self) -> bool:
        self._polled_at = time.monotonic()
        try:
            version = self._read_version()
        except StoreError:
            return self._changed  # the worker's next query reports it
        self._changed |= version != self._seen_version
        self._seen_version = version
        return self._changed

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        events = select.poll()
        events.register(wake_fd, select.POLLIN)
        until = time.monotonic() + timeout_s
        while (now := time.monotonic()) < until:
            quiet_s = now - self._last_write_at()
            step_s = min(max(_SHORTEST_STEP_S, quiet_s / 50), 0.04)  # less often as it stays quiet
            if events.poll(min(step_s, until - now) * 1000) or self._poll():
                return

    def take(self) -> set[str]:
        # A busy worker never waits, so poll here too, but not for each of its round trips.
        if time.monotonic() > self._polled_at + _BUSY_STEP_S:
            self._poll()
        changed, self._changed = self._changed, False
        return {""} if changed else set()
