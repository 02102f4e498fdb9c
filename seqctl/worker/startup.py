"""Starting a worker whose store may be down, as it is when a whole machine or cluster boots."""

from collections.abc import Callable
from time import monotonic, sleep
from typing import TypeVar

from seqctl.errors import StoreDownError
from seqctl.stores import Stores
from seqctl.worker.log import Log
from seqctl.worker.process import refuse_green_threads, taking_signals

T = TypeVar("T")

LOG_EVERY_S = 10
_RETRY_EVERY_S = 1
_CHECK_STOP_EVERY_S = 0.1


class _Signalled(BaseException):
    """Raised by a stop signal, to break out of a connection attempt."""


def _interrupt() -> None:
    raise _Signalled


def build_when_store_is_up(
    build: Callable[[], T], stores: Stores, log: Log, *, wait: bool, stopped: Callable[[], bool]
) -> T | None:
    """Return `build()`, waiting for as long as the store is down. None if a signal or `stopped()` ends the wait.

    `build` is tried first, so that a mistake in the handlers is reported at once. Any error that waiting cannot
    mend, such as a refused password, is raised; and without `wait`, so is an outage.
    """
    refuse_green_threads()
    if not wait:
        return build()
    try:
        with taking_signals(_interrupt):
            while True:
                try:
                    return build()
                except StoreDownError as error:
                    if not _wait_for_store(stores, log, error, stopped):
                        break
    except _Signalled:
        pass
    log.note("stopped", "no work", outcomes={})
    return None


def _wait_for_store(stores: Stores, log: Log, error: StoreDownError, stopped: Callable[[], bool]) -> bool:
    log_at, retry_at = monotonic(), monotonic() + _RETRY_EVERY_S
    while not stopped():
        if monotonic() >= log_at:
            log.note("store_error", f"{error} Waiting for it.", level="error")
            log_at = monotonic() + LOG_EVERY_S
        if monotonic() >= retry_at:
            try:
                stores.ping()
                return True
            except StoreDownError as latest:
                error, retry_at = latest, monotonic() + _RETRY_EVERY_S
        sleep(_CHECK_STOP_EVERY_S)
    return False
