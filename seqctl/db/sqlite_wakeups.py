"""Wake-ups on SQLite, which has no notifications: poll the counter that other connections' commits change."""

import select
import time
from collections.abc import Callable

from seqctl.errors import StoreError


class DataVersionWakeups:
    def __init__(self, read_version: Callable[[], int], last_write_at: Callable[[], float]) -> None:
        self._read_version = read_version
        self._last_write_at = last_write_at
        self._seen_version = 0
        self._changed = False

    def _poll(self) -> bool:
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
            step_s = min(max(0.001, (now - self._last_write_at()) / 50), 0.04)  # less often as it stays quiet
            if events.poll(min(step_s, until - now) * 1000) or self._poll():
                return

    def take(self) -> set[str]:
        changed, self._changed = self._poll(), False  # a busy worker never waits, so poll here too
        return {""} if changed else set()
