"""Waiting for jobs to finish. One thread and one connection serve all the waiters of a process.

On Postgres the thread holds an advisory lock, which makes workers notify it when they end jobs. Only one commit at a
time notifies, so each notification is followed by a few quick polls. Where none can come, every poll is a quick one.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from itertools import chain

from seqctl.db.wake_pipe import WakePipe
from seqctl.errors import UnreachableError
from seqctl.jobs.admin_store import JobAdminStore
from seqctl.jobs.record import FINISHED, JobRecord
from seqctl.jobs.store import JobStore
from seqctl.records import Scope

_CHANNEL = "seqctl_finished"
_QUICK_POLL_S = 0.025
_QUICK_FOR_S = 0.15
_SLOW_POLL_S = 1  # also how long the thread and its connection outlast the last waiter


def _has_ended(job: JobRecord) -> bool:
    return job.state == "failed" or job.state in FINISHED


class Waiter:
    def __init__(self, number: int) -> None:
        self.number = number
        self.seen: Future[None] = Future()  # done once its job has been found in the store, unfinished
        self.ended: Future[JobRecord | None] = Future()  # None if the job is unknown, or has left no receipt
        for future in (self.seen, self.ended):
            future.set_running_or_notify_cancel()  # so that cancelling a task cannot change it under the thread


class Waiters:
    def __init__(self, open_store: Callable[[], JobStore]) -> None:
        self._open_store = open_store
        self._by_process: dict[int, _Watcher] = {}  # a thread does not survive fork

    @contextmanager
    def waiting_for(self, number: int) -> Iterator[Waiter]:
        pid, waiter = os.getpid(), Waiter(number)
        watcher = self._by_process.get(pid) or self._by_process.setdefault(pid, _Watcher(self._open_store))
        watcher.add(waiter)
        try:
            yield waiter
        finally:
            watcher.discard(waiter)


class _Watcher:
    def __init__(self, open_store: Callable[[], JobStore]) -> None:
        # It checks the schema, so it is called on the thread, and not on an event loop.
        self._open_store = open_store
        self._lock = threading.Lock()
        self._waiters: set[Waiter] = set()
        self._is_running = False
        self._pipe = WakePipe()

    def add(self, waiter: Waiter) -> None:
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name="seqctl-waiters", daemon=True).start()
                self._is_running = True
            self._waiters.add(waiter)
        self._pipe.wake()

    def discard(self, waiter: Waiter) -> None:
        with self._lock:
            self._waiters.discard(waiter)

    def _current(self) -> list[Waiter]:
        with self._lock:
            return [waiter for waiter in self._waiters if not waiter.ended.done()]

    def _stays(self) -> bool:
        with self._lock:
            self._is_running = bool(self._waiters)
            return self._is_running

    def _run(self) -> None:
        while self._stays():
            try:
                shared = self._open_store()
                with closing(shared.db.separate()) as db:
                    self._watch(JobStore(db, shared.events))
                return
            except Exception as error:
                self._report(error, self._current())

    def _watch(self, store: JobStore) -> None:
        wakeups = store.db.listen(_CHANNEL, ()) if store.db.dialect == "postgres" else None
        quick_until, is_notified = 0.0, False
        while self._stays():
            self._pipe.clear()
            began = time.monotonic()
            # A commit that began before we had the lock sends no notification either.
            if (wakeups and wakeups.take()) or not is_notified:
                quick_until = began + _QUICK_FOR_S
            is_notified = self._poll(store, self._current())
            # Notifications and new waiters may never stop, so neither can make it poll more often than this.
            time.sleep(max(began + _QUICK_POLL_S - time.monotonic(), _QUICK_POLL_S / 5))
            if not self._current():
                self._pipe.sleep(_SLOW_POLL_S)
            elif wakeups and is_notified and time.monotonic() > quick_until:
                wakeups.wait(self._pipe.fd, _SLOW_POLL_S)

    def _poll(self, store: JobStore, waiters: list[Waiter]) -> bool:
        """Answer those whose job has ended. Returns whether workers will send notifications."""
        if not waiters:
            return False
        numbers = {waiter.number for waiter in waiters}
        try:
            is_notified, unfinished = store.db.run(
                store.queries("ask_for_notifications"), store.queries("unfinished", ids=list(numbers))
            )
            ended = numbers - {number for (number,) in unfinished}
            pages = JobAdminStore(store).scan(Scope(sorted(ended), state="any")) if ended else ()
            jobs = {job.number: job for job in chain.from_iterable(pages)}
        except Exception as error:
            self._report(error, waiters)
            return False
        for waiter in waiters:
            job = jobs.get(waiter.number)
            # A failed job may have been retried between the two reads.
            if waiter.number in ended and (job is None or _has_ended(job)):
                waiter.ended.set_result(job)
            elif not waiter.seen.done():
                waiter.seen.set_result(None)
        return bool(is_notified)

    def _report(self, error: Exception, waiters: list[Waiter]) -> None:
        for waiter in waiters:  # a wait that is under way outlasts a restart of the store
            if not (waiter.seen.done() and isinstance(error, UnreachableError)):
                waiter.ended.set_exception(error)
        self._pipe.sleep(_QUICK_FOR_S)
