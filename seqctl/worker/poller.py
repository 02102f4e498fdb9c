"""The loop between one source and the runner: settle what has finished, and claim for the free slots."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Literal

from seqctl.errors import RejectedValueError, StoreError, UnreachableError
from seqctl.policy.outcomes import COMPLETED, RELEASED
from seqctl.work import POLL_S, Exchange, Source, Work
from seqctl.worker.log import Log

# With this many slots, claim half at a time: the store and the handlers then work at once.
_SPLIT_FROM = 200
_SPLIT_SLOW_FROM = 16  # for handlers that outlast a round trip, and would otherwise all end together
_MAX_LINGER_S = 0.001
_MAX_RETRY_S = 1.0
_FIRST_TRIES = 14  # about ten seconds
_REFUSED = "was removed or taken over, so this answer changed nothing"


class Crew:
    """What the pollers of one worker share."""

    def __init__(self, until: Literal["drain", "burst"] | None, log: Log, wake: Callable[[], None]) -> None:
        self.until = until
        self.log = log
        self.wake = wake  # the worker's own thread
        self.pollers: list[Poller] = []
        self.start: Callable[[Sequence[Work]], None] = lambda works: None
        self.abort: Callable[[Work], None] = lambda work: None
        self.stopping = False
        self.starting = threading.Lock()  # held from seeing that it is not stopping until the work is running
        self.activity = object()  # replaced whenever work is claimed or settled
        self.alone = threading.Lock()  # held while a suspect waits for the worker to empty, and while it runs

    def ring_all(self, but: "Poller | None" = None) -> None:
        for poller in self.pollers:
            if poller is not but:
                poller.ring()

    @property
    def held(self) -> int:
        return sum(len(poller.held) for poller in self.pollers)

    @property
    def idle(self) -> bool:
        activity = self.activity
        return all(poller.idle_at is activity for poller in self.pollers)


class Poller:
    def __init__(self, source: Source, crew: Crew) -> None:
        self.source = source
        self.held: dict[str, Work] = {}  # by id: claimed and not yet settled
        self.free = dict(source.slots)
        self.trouble: str | None = None
        self.turned_at = self.exchanged_at = monotonic()  # when a turn last ended, and last succeeded
        self.idle_at: object = None  # the crew's activity when this poller last found nothing to do
        self.claiming = False
        self.closed = False
        self._crew = crew
        self._half_lease_s = min(handler.lease_ms for handler in source.handlers) / 2000
        self._split_from = _SPLIT_FROM
        self._finished: deque[Work] = deque()
        self._unsettled: list[Work] = []
        self._superseded: set[Work] = set()  # lost, and claimed again by this same poller
        self._sleeping = False
        self._awaited = 0  # while lingering: how many must finish to end it
        self._all_finished: SimpleQueue[None] = SimpleQueue()
        self._bell, self._rope = os.pipe()
        os.set_blocking(self._bell, False)
        os.set_blocking(self._rope, False)
        self._suspect: Work | None = None
        self._suspect_started = False
        self._wary: set[str] = set()  # queues whose last claim was a suspect: the next may be one too
        self._checking: object = None
        self._failures = 0
        self._has_worked = False

    def finish(self, work: Work) -> None:
        self._finished.append(work)
        if self._sleeping:
            self._sleeping = False
            self.ring()
        elif self._awaited and len(self._finished) >= self._awaited:
            self._awaited = 0
            self._all_finished.put(None)

    def ring(self) -> None:
        with suppress(BlockingIOError):  # it is ringing already
            os.write(self._rope, b".")

    def run(self) -> None:
        try:
            while not self.closed:
                try:
                    wait_s = self._turn()
                except StoreError as error:
                    self._failed(error)
                else:
                    self._sleep(POLL_S if wait_s is None else min(wait_s, POLL_S))
                self.turned_at = monotonic()
        finally:
            self.source.close()

    def _sleep(self, seconds: float) -> None:
        self._sleeping = True
        if seconds > 0 and not self._finished:
            self.source.wait(self._bell, seconds)
            self._hush()
        self._sleeping = False

    def _hush(self) -> None:
        try:  # noqa: SIM105
            os.read(self._bell, 4096)
        except BlockingIOError:
            pass

    def _turn(self) -> float | None:
        crew, finished, free = self._crew, self._unsettled, self.free
        for _ in range(len(self._finished)):
            finished.append(work := self._finished.popleft())
            free[work.queue] += 1
        if self._superseded:
            finished = self._drop_superseded()
        activity, began, held = crew.activity, monotonic(), self.held
        self.claiming = True  # before looking at `alone`, so that a suspect waits for this claim
        try:
            # After a failure the outcomes go alone, or a claim that keeps failing would hold them up.
            wanted = {} if self._failures and finished else self._wanted()
            result = self.source.exchange(finished, wanted)
            for work in finished:
                del held[work.id]
            for work in result.claimed:
                work.renewed_at = began
                free[work.queue] -= 1
                if (old := held.setdefault(work.id, work)) is not work:
                    self._supersede(old, work)
        finally:
            self.claiming = False
        self._unsettled, self.exchanged_at = [], monotonic()
        if result.claimed:
            self._dispatch(result, self.exchanged_at - began)
        elif wanted:
            self._wary.clear()
        if finished:
            slow = finished[-1].duration_s > self.exchanged_at - began
            self._split_from = _SPLIT_SLOW_FROM if slow else _SPLIT_FROM
            self._settled(finished, result.refused, began)
        if self._failures:
            if finished:
                result = result._replace(wait_s=0)
            crew.log.note("recovered", f"{self.source.label} is back")
            self._failures, self.trouble = 0, None
        self._has_worked = True
        if finished or result.claimed:
            crew.activity = object()
        if crew.alone.locked() and self._tend_suspect(bool(finished)):
            return 0
        if crew.stopping and not self.held:
            crew.wake()
        elif crew.until and wanted and not self.held and result.wait_s != 0 and self._look_again(activity):
            return 0
        if 0 < len(result.claimed) < self._split_from // 2 and not (
            result.wait_s == 0 and any(free.values())
        ):
            self._linger(len(result.claimed), min(self.exchanged_at - began, _MAX_LINGER_S))
        return result.wait_s

    def _linger(self, count: int, seconds: float) -> None:
        """Give quick handlers a moment to finish together, or each straggler would cost a round trip."""
        while not self._all_finished.empty():
            self._all_finished.get()
        self._awaited = min(len(self.held), len(self._finished) + count)
        if len(self._finished) < self._awaited:
            with suppress(Empty):
                self._all_finished.get(timeout=seconds)
        self._awaited = 0

    def _supersede(self, old: Work, new: Work) -> None:
        """Stores take outcomes by id, so the old attempt's must never share a batch with the new one's."""
        self.held[new.id] = new
        self._superseded.add(old)
        self._crew.abort(old)

    def _drop_superseded(self) -> list[Work]:
        old = self._superseded.intersection(self._unsettled)
        self._superseded -= old
        self._unsettled = [work for work in self._unsettled if work not in old]
        for work in old:
            self._crew.log.about(work, "refused", _REFUSED)
        return self._unsettled

    def _wanted(self) -> dict[str, int]:
        if self._crew.stopping or self._crew.alone.locked():
            return {}
        if self._wary:
            return {queue: 1 for queue in self._wary if self.free[queue]}
        slots, split_from = self.source.slots, self._split_from
        return {
            queue: free if slots[queue] < split_from else min(free, (slots[queue] + 1) // 2)
            for queue, free in self.free.items()
            if free
        }

    def _dispatch(self, result: Exchange, took_s: float) -> None:
        """Start the work, unless it includes something that may be killing workers: that runs alone."""
        self._wary.clear()
        if took_s < self._half_lease_s or self._still_ours(result.claimed):
            with self._crew.starting:
                if not (result.suspects or self._crew.stopping):
                    self._crew.start(result.claimed)
                    return
        if result.suspects and self._crew.alone.acquire(blocking=False):
            self._suspect, self._suspect_started = result.suspects[0], False
            self._wary.add(self._suspect.queue)
        for work in result.claimed:
            if work is not self._suspect:
                work.outcome = RELEASED
                self._finished.append(work)

    def _still_ours(self, works: Sequence[Work]) -> bool:
        """A claim that was slow to arrive may have run out on the way."""
        began = monotonic()
        with suppress(StoreError):
            if not self.source.renew(works):
                for work in works:
                    work.renewed_at = began
                return True
        return False

    def _tend_suspect(self, settled_some: bool) -> bool:
        """Returns whether the worker has just become free again."""
        crew, suspect = self._crew, self._suspect
        if suspect is None:
            if settled_some:
                crew.ring_all(but=self)
        elif suspect.id not in self.held:
            self._suspect = None
            crew.alone.release()
            crew.ring_all(but=self)
            return True
        elif not self._suspect_started:
            with crew.starting:
                if crew.stopping:
                    self._suspect_started, suspect.outcome = True, RELEASED
                    self._finished.append(suspect)
                elif not any(poller.claiming for poller in crew.pollers) and crew.held == 1:
                    self._suspect_started = True
                    crew.log.about(suspect, "alone", "was lost with a worker before, so it runs alone")
                    crew.start([suspect])
        return False

    def _settled(self, finished: list[Work], refused: Sequence[Work], began: float) -> None:
        # After a lost reply, the first try may have been written. Within the lease, nobody else could have.
        late = {
            work
            for work in refused
            if not (self._failures and began < work.renewed_at + work.handler.lease_ms / 1000)
            and work.outcome.kind != "detached"  # the outside system has answered already
        }
        for work in late:
            self._crew.log.about(work, "refused", _REFUSED)
        self._crew.log.settled([work for work in finished if work not in late] if late else finished)
        for work in finished:
            if work.outcome is not COMPLETED:  # an exception holds its frames, and they hold this work
                work.outcome = work.outcome._replace(exception=None)

    def _look_again(self, activity: object) -> bool:
        """For --drain and --burst. Returns whether a fresh look is needed before calling this poller idle."""
        crew = self._crew
        if self.idle_at is crew.activity:
            return False
        if self._checking is not crew.activity or activity is not crew.activity:
            self._checking = crew.activity
            self.source.refresh()
            return True
        if crew.until == "burst" or not self.source.has_work():
            self.idle_at = activity
            crew.ring_all(but=self)
            crew.wake()
        return False

    def _failed(self, error: StoreError) -> None:
        if (
            not self._has_worked
            and not isinstance(error, UnreachableError)
            and self._failures >= _FIRST_TRIES
        ):
            raise error  # not an outage or a failover: waiting would not help
        if isinstance(error, RejectedValueError):
            self._simplify_errors()
        if self.trouble != str(error) or self._failures % 30 == 0:
            self._crew.log.note("store_error", f"{error} Trying again.", level="error")
        self.trouble = str(error)
        self._failures += 1
        events = select.poll()
        events.register(self._bell, select.POLLIN)
        events.poll(min(_MAX_RETRY_S, 0.025 * 2 ** min(self._failures, 10)) * 1000)
        self._hush()

    def _simplify_errors(self) -> None:
        """A database in an old encoding refuses some characters, and one such error would block its batch."""
        for work in self._unsettled:
            error, trace = (
                text and text.encode("ascii", "backslashreplace").decode() for text in work.outcome[2:4]
            )
            if error:
                work.outcome = work.outcome._replace(error=error, traceback=trace)

    def __del__(self) -> None:
        os.close(self._bell)
        os.close(self._rope)
