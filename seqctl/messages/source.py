"""Message queues as a source of work."""

import time
from collections.abc import Mapping, Sequence
from typing import cast

from seqctl.message import Message
from seqctl.messages.driver import Changes, Driver, Read, Release
from seqctl.policy.outcomes import COMPLETED, Outcome, PlainError
from seqctl.policy.pacing import Pacer
from seqctl.work import POLL_S, Exchange, Handler, Work

_SUSPECT_FROM_READ = 3  # after one loss a message is just unlucky


class MessageSource:
    """Surveys the head of each queue now and then, and in between reads on from where it stopped."""

    def __init__(self, shared: Driver, handlers: Sequence[Handler], slots: Mapping[str, int]) -> None:
        self.label = shared.label
        self.handlers = handlers
        self.slots = slots
        self._shared = shared
        self._driver, self._wakeups = shared.listen()
        self._by_queue = {handler.queue: handler for handler in handlers}
        self._due_at: dict[str, float] = {}  # queue -> when, on our clock, it has something to read
        self._heads: dict[str, int] = {}  # the same on the store's clock, as of the last survey
        self._cursors = dict.fromkeys(slots, 0)
        self._pacer = Pacer()
        self._surveyed_at = 0.0
        self._unsure = True  # something may have changed since the last survey

    def exchange(self, finished: Sequence[Work], wanted: Mapping[str, int]) -> Exchange:
        now = time.monotonic()
        hints = self._wakeups.take()
        named = [queue for queue in hints if queue in self.slots]
        self._due_at |= dict.fromkeys(named, 0.0)
        self._unsure |= bool(named) or "" in hints
        just_woken = named and not finished and now < self._surveyed_at + POLL_S
        if wanted and not just_woken and now >= self._survey_at():
            self._survey()
        now = time.monotonic()
        reads = [
            Read(queue, count, int(self._by_queue[queue].lease_ms * 1000), self._cursors[queue])
            for queue, count in wanted.items()
            if self._due_at.get(queue, now + 1) <= now
        ]
        changed: list[str] = []
        messages: list[Message] = []
        if finished or reads:
            changed, messages = self._driver.exchange(self._changes(finished), reads)
        suspects = self._receive(messages, reads)
        refused = [] if len(changed) == len(finished) else _without(finished, set(changed))
        return Exchange(messages, refused, suspects, self._wait_s(wanted))

    def _survey_at(self) -> float:
        if self._unsure:
            return self._pacer.next_at(eager=True)
        return max(self._pacer.next_at(), self._surveyed_at + POLL_S)

    def _survey(self) -> None:
        began = time.monotonic()
        store_now, heads = self._driver.heads(list(self.slots))
        self._heads = heads
        self._surveyed_at = time.monotonic()
        self._pacer.ran(began, self._surveyed_at)
        self._due_at = {queue: self._surveyed_at + (head - store_now) / 1e6 for queue, head in heads.items()}
        self._cursors |= {queue: min(head, store_now) for queue, head in heads.items()}
        self._unsure = False

    def _wait_s(self, wanted: Mapping[str, int]) -> float | None:
        times = [self._due_at[queue] for queue in wanted if queue in self._due_at]
        if wanted and self._unsure:
            times.append(self._survey_at())
        return max(0.0, min(times) - time.monotonic()) if times else None

    def _changes(self, finished: Sequence[Work]) -> Changes:
        delete = {work.id: work.token for work in finished if work.outcome is COMPLETED}
        release, archive = {}, {}
        for work in finished if len(delete) < len(finished) else ():
            kind, delay_ms = work.outcome[:2]
            if kind in ("completed", "stale"):
                delete[work.id] = work.token
            elif kind == "failed":
                archive[work.id] = (work.token, work.outcome.error or "")
            else:
                still_suspect = kind == "released" and bool(cast(Message, work).was_lost)
                release[work.id] = Release(work.token, int(delay_ms * 1000), kind != "retry", still_suspect)
                self._unsure = True
        return Changes(delete, release, archive)

    def _receive(self, messages: list[Message], reads: list[Read]) -> list[Message]:
        """Attach handlers, move the cursors, and pick out the messages that may be killing workers."""
        counts = dict.fromkeys(self.slots, 0) if reads else {}
        suspects = []
        for message in messages:
            queue = message.queue
            message.handler = self._by_queue[queue]
            counts[queue] += 1
            self._cursors[queue] = message.due_at
            if message.attempt > 1:
                limit = message.handler.backoff.max_attempts
                if message.attempt > limit:
                    # Checked before the handler runs, or a message that kills it would come back for ever.
                    why = "worker lost" if message.was_lost else "max reads"
                    error = PlainError(f"{why}: read {message.attempt - 1} times without being finished")
                    message.outcome = Outcome("failed", error=str(error), exception=error)
                elif message.was_lost and message.attempt >= min(_SUSPECT_FROM_READ, limit):
                    suspects.append(message)
        for read in reads:
            if counts[read.queue] < read.count:
                del self._due_at[read.queue]
                self._unsure = True
        return suspects

    def renew(self, held: Sequence[Work]) -> Sequence[Work]:
        kept: set[str] = set()
        for lease_ms in {work.handler.lease_ms for work in held}:
            tokens = {work.id: work.token for work in held if work.handler.lease_ms == lease_ms}
            kept |= self._shared.renew(tokens, int(lease_ms * 1000))
        return _without(held, kept)

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        self._wakeups.wait(wake_fd, timeout_s)

    def refresh(self) -> None:
        self._unsure, self._surveyed_at = True, 0.0
        self._pacer.reset()

    def has_work(self) -> bool:
        self._survey()
        return bool(self._due_at)

    def next_due_at(self) -> int | None:
        return min(self._heads.values(), default=None)

    def close(self) -> None:
        self._driver.close()


def _without(works: Sequence[Work], ids: set[str]) -> list[Work]:
    return [work for work in works if work.id not in ids]
