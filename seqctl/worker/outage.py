"""A poller's record of its store's failures: what to log, how long to wait, and when to give up."""

import math
from time import monotonic

from seqctl.errors import StoreError, UnreachableError
from seqctl.worker.log import Log

_LONGEST_WAIT_S = 1.0
_TRIES_AT_START = 14  # about ten seconds
_LOG_EVERY = 30  # failures


class Outage:
    def __init__(self, label: str, log: Log) -> None:
        self.failures = 0  # in a row
        self.last_error: str | None = None  # None while the store works
        self.ended_at = -math.inf  # when the store last came back
        self._label = label
        self._log = log
        self._has_worked = False

    def failed(self, error: StoreError) -> float:
        """Returns the seconds to wait. Raises the error if the store answers, but has refused us from the start."""
        if not (self._has_worked or isinstance(error, UnreachableError)) and self.failures >= _TRIES_AT_START:
            raise error
        if self.last_error != str(error) or self.failures % _LOG_EVERY == 0:
            self._log.note("store_error", f"{error} Trying again.", level="error")
        self.last_error = str(error)
        self.failures += 1
        return min(_LONGEST_WAIT_S, 0.025 * 2.0 ** min(self.failures, 10))

    def succeeded(self) -> None:
        self._has_worked = True
        if self.failures:
            self._log.note("recovered", f"{self._label} is back")
            self.ended_at, self.failures, self.last_error = monotonic(), 0, None
