"""Message queues as a source of work."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from seqctl.db.identity import StoreIdentity
from seqctl.errors import StoreError
from seqctl.message import Message
from seqctl.messages.attempt import MessageAttempt, MessageRow
from seqctl.messages.driver import Changes, Driver, Read, Release
from seqctl.messages.notes import Notes
from seqctl.policy.consumers import notes_first_reads
from seqctl.policy.crashes import LOSS_LIMIT, POISON_CANDIDATE_FROM, gave_up, stays_candidate
from seqctl.policy.outcomes import COMPLETED, describe
from seqctl.policy.pacing import ScanSchedule
from seqctl.policy.text import storable
from seqctl.work.attempt import Attempt
from seqctl.work.context import attempt_of
from seqctl.work.handler import Handler
from seqctl.work.source import POLL_S, MaintenanceTask, Poll

_PRUNE_EVERY_S = 5


class MessageSource:
    """Scans the head of each queue now and then. In between, each read goes on from where the last one stopped.

    The poller gets a connection of its own. Visibility timeouts are extended through `shared`.
    """

    def __init__(
        self,
        shared: Driver,
        handlers: Sequence[Handler],
        slots: Mapping[str, int],
        more_tasks: Sequence[MaintenanceTask] = (),
    ) -> None:
        self.label = shared.label
        handlers = [_noting_last_failure(handler, shared.notes) for handler in handlers]
        self.handlers: Sequence[Handler] = handlers
        self.slots = slots
        self.maintenance: Sequence[MaintenanceTask] = [
            MaintenanceTask(
                "Pruning the notes on messages", shared.notes.prune, _PRUNE_EVERY_S, frees_work=False
            ),
            *more_tasks,
        ]
        self._shared = shared
        self._driver, self._wakeups = shared.listen(slots)
        self._identity: StoreIdentity | None = None
        self._by_queue = {handler.queue: handler for handler in handlers}
        self._handler_s = dict.fromkeys(slots, math.inf)  # how long a recent attempt took
        self._due_at: dict[str, float] = {}  # queue -> when, on our clock, it has something to read
        self._heads: dict[str, int] = {}  # the same on the store's clock, as of the last scan
        self._cursors = dict.fromkeys(slots, 0)
        self._schedule = ScanSchedule(when_quiet_s=POLL_S)

    def settle_and_claim(self, finished: Sequence[Attempt], wanted: Mapping[str, int]) -> Poll:
        identity = self._identity = self._identity or self._driver.identity()
        named: list[str] = []
        if hints := self._wakeups.take():
            named = [queue for queue in hints if queue in self.slots]
            self._due_at |= dict.fromkeys(named, 0.0)
            self._schedule.outdated |= bool(named) or "" in hints
        if wanted and self._schedule.is_due(woken=bool(named) and not finished):
            self._scan_heads()
        if finished and (sample := finished[0]).started_at:
            self._handler_s[sample.row.queue] = sample.duration_s
        now = time.monotonic()
        reads = [
            self._read(queue, count)
            for queue, count in wanted.items()
            if self._due_at.get(queue, now + 1) <= now
        ]
        if not (finished or reads):
            return Poll(wait_s=self._wait_s(wanted))
        changed, rows = self._driver.settle_and_read(
            self._changes(cast(Sequence[MessageAttempt], finished)), reads
        )
        self._advance(reads, rows)
        by_queue = self._by_queue
        claimed = [MessageAttempt(row=row, handler=by_queue[row.queue], identity=identity) for row in rows]
        candidates = _check_earlier_reads([attempt for attempt in claimed if attempt.row.noted])
        refused = [] if len(changed) == len(finished) else _without(finished, set(changed))
        return Poll(claimed, refused, candidates, self._wait_s(wanted))

    def record_timeouts(self, attempts: Sequence[Attempt]) -> Sequence[Attempt]:
        failures = {a.row.id: (a.row.token, a.outcome.error or "") for a in attempts}
        return _without(attempts, self._driver.notes.record_failures(failures))

    def end_overruns(self, attempts: Sequence[Attempt]) -> Sequence[Attempt]:
        changes = self._changes(cast(Sequence[MessageAttempt], attempts))
        changed, _ = self._driver.settle_and_read(changes._replace(noted=list(changes.delete)), [])
        return _without(attempts, set(changed))

    def _read(self, queue: str, count: int) -> Read:
        handler = self._by_queue[queue]
        notes_all = notes_first_reads(handler.backoff.max_attempts, self.slots[queue], self._handler_s[queue])
        return Read(queue, count, int(handler.lease_ms * 1000), 0 if notes_all else 1, self._cursors[queue])

    def _scan_heads(self) -> None:
        began = time.monotonic()
        store_now, self._heads = self._driver.heads(list(self.slots))
        self._schedule.scanned(began)
        now = self._schedule.scanned_at
        self._due_at = {queue: now + (head - store_now) / 1e6 for queue, head in self._heads.items()}
        self._cursors |= {queue: min(head, store_now) for queue, head in self._heads.items()}

    def _wait_s(self, wanted: Mapping[str, int]) -> float | None:
        times = [self._due_at[queue] for queue in wanted if queue in self._due_at]
        if wanted and self._schedule.outdated:
            times.append(self._schedule.next_at())
        return max(0.0, min(times) - time.monotonic()) if times else None

    def _changes(self, finished: Sequence[MessageAttempt]) -> Changes:
        delete = {attempt.row.id: attempt.row.token for attempt in finished if attempt.outcome is COMPLETED}
        release, archive = {}, {}
        for attempt in finished if len(delete) < len(finished) else ():
            row, outcome = attempt.row, attempt.outcome
            if outcome.kind in ("completed", "stale"):
                delete[row.id] = row.token
            elif outcome.kind == "failed":
                archive[row.id] = (row.token, outcome.error or "")
            else:
                release[row.id] = Release(
                    row.token,
                    int(outcome.delay_ms * 1000),
                    give_back=outcome.kind != "retry",
                    error=outcome.error,
                    survived=outcome.kind != "busy" and not stays_candidate(outcome),
                )
                self._schedule.outdated = True
        return Changes(delete, release, archive, [a.row.id for a in finished if a.row.noted])

    def _advance(self, reads: Sequence[Read], rows: Sequence[MessageRow]) -> None:
        """Move the cursors, and note the queues that had fewer messages than were asked for."""
        for read in reads:
            of_queue = [row for row in rows if row.queue == read.queue] if len(reads) > 1 else rows
            if of_queue:
                self._cursors[read.queue] = of_queue[-1].due_at
            if len(of_queue) < read.count:
                del self._due_at[read.queue]
                self._schedule.outdated = True

    def renew(self, held: Sequence[Attempt]) -> Sequence[Attempt]:
        kept: set[str] = set()
        for lease_ms in {attempt.handler.lease_ms for attempt in held}:
            tokens = {a.row.id: a.row.token for a in held if a.handler.lease_ms == lease_ms}
            kept |= self._shared.renew(tokens, int(lease_ms * 1000))
        return _without(held, kept)

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        self._wakeups.wait(wake_fd, timeout_s)

    def refresh(self) -> None:
        self._schedule.reset()

    def has_work(self) -> bool:
        self._scan_heads()
        return bool(self._due_at)

    def next_due_at(self) -> int | None:
        return min(self._heads.values(), default=None)

    def close(self) -> None:
        self._driver.close()


def _noting_last_failure(handler: Handler, notes: Notes) -> Handler:
    """Answer the last read before on_exhausted runs. If the worker then dies, only the hook is run again."""
    if (hook := handler.on_exhausted) is None:
        return handler

    def on_exhausted(message: Message, error: BaseException) -> Any:
        attempt = cast(MessageAttempt, attempt_of(message))
        row = attempt.row
        if attempt.started_at and row.counted_reads >= handler.backoff.max_attempts:
            with suppress(StoreError):
                notes.record_failures({row.id: (row.token, describe(error))})
        return hook(message, error)

    return replace(handler, on_exhausted=on_exhausted)


def _check_earlier_reads(attempts: Sequence[MessageAttempt]) -> list[MessageAttempt]:
    """Give up on the messages that are past their limit, and return those that may be killing their workers.

    Reads that were lost with a worker do not count, since any message that it held may have been the cause.
    """
    candidates = []
    for attempt in attempts:
        row, limit = attempt.row, attempt.handler.backoff.max_attempts
        unfinished = f"read {row.attempt - 1} times without being finished"
        unfinished += f". The last error: {row.last_error}" if row.last_error else ""
        if row.counted_reads > limit:
            attempt.outcome = gave_up(storable(f"max reads: {unfinished}"))
        elif row.interruptions >= LOSS_LIMIT:
            attempt.outcome = gave_up(storable(f"worker lost: {unfinished}"))
        # One loss is enough from its last read on, so that a deadly message ends as near to its limit as it can.
        if row.interruptions >= (1 if row.attempt >= limit else POISON_CANDIDATE_FROM):
            candidates.append(attempt)
    return candidates


def _without(attempts: Sequence[Attempt], ids: set[str]) -> list[Attempt]:
    return [attempt for attempt in attempts if attempt.row.id not in ids]
