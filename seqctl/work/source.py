"""A store, as the worker sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from seqctl.work.attempt import Attempt
from seqctl.work.handler import Handler

POLL_S = 0.25  # notifications can be lost, and open-sequence sends none


class Poll(NamedTuple):
    """The result of `settle_and_claim`."""

    claimed: Sequence[Attempt] = ()
    refused: Sequence[Attempt] = ()  # outcomes that came too late: the work had been removed or taken over
    poison_candidates: Sequence[Attempt] = ()  # of those claimed: lost with their worker more than once
    wait_s: float | None = None  # until more may be due in the queues asked for; None when nothing is known


class MaintenanceTask(NamedTuple):
    name: str
    run: Callable[[], bool]  # returns whether there may be more to do at once
    every_s: float
    wait_after_outage_s: float = 0
    frees_work: bool = True  # it can make work ready, so --drain and --burst run it before they exit


class Source(Protocol):
    """The poller's thread makes every call but `renew`. Maintenance tasks run on a thread of their own."""

    label: str
    slots: Mapping[str, int]  # queue -> handlers at once
    maintenance: Sequence[MaintenanceTask]

    @property
    def handlers(self) -> Sequence[Handler]: ...

    def settle_and_claim(self, finished: Sequence[Attempt], wanted: Mapping[str, int]) -> Poll:
        """Write these outcomes, then claim up to this many from each queue."""

    def record_timeouts(self, attempts: Sequence[Attempt]) -> Sequence[Attempt]:
        """Write these failures, but keep each lease and token: the code still runs. Returns those not ours."""

    def end_overruns(self, attempts: Sequence[Attempt]) -> Sequence[Attempt]:
        """Write the outcomes of attempts that overran, and let go of their work. Returns those refused."""

    def renew(self, held: Sequence[Attempt]) -> Sequence[Attempt]:
        """Extend these leases. Returns the attempts whose work is no longer ours."""

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        """Sleep until work may have arrived, the file descriptor `wake_fd` is readable, or the time is up."""

    def refresh(self) -> None:
        """Forget where work was thought to be, so that the next claim looks at everything."""

    def has_work(self) -> bool:
        """Whether anything that this worker could run is left, now or later."""

    def next_due_at(self) -> int | None:
        """When, in the store's time, the earliest work that is known of can start."""

    def close(self) -> None: ...
