"""Every reason that one message is not being handled."""

from collections.abc import Iterator
from shlex import quote

from seqctl.messages.dead import DeadLetter
from seqctl.messages.driver import Stored
from seqctl.messages.notes import Note
from seqctl.monitor.checks import overruns
from seqctl.monitor.finding import Finding
from seqctl.policy.text import headline, plural
from seqctl.policy.units import format_duration, format_time
from seqctl.records import shown_error
from seqctl.stores import Stores
from seqctl.worker.registry import WorkerRecord, WorkerRegistry

_MOST_AHEAD = 10_000
_BUSY_WAIT_US = 2_000_000  # a message whose row is locked comes back within this time


def dead_reason(letter: DeadLetter) -> Finding:
    reason = headline(shown_error(letter.error)) or "no reason was given"
    text = f"It became a dead letter after {plural(letter.read_count, 'read')}: {reason}"
    return Finding("dead", text, f"seqctl dead show {quote(letter.id)}")


class MessageReport:
    """One message, as its store and the workers' records have it."""

    def __init__(self, stores: Stores, message: Stored) -> None:
        self.message = message
        self.note: Note | None = stores.driver.notes.find(message.queue, [message.id]).get(message.id)
        self.pause = stores.driver.pauses().get(message.queue)
        self._driver = stores.driver
        layout = stores.layout()
        self._workers = WorkerRegistry(stores.db).all() if stores.db and layout.version else []
        self._sees_all_workers = bool(layout.version) and not layout.job_locks
        self._release = f"seqctl queues release {quote(message.id)}"

    @property
    def state(self) -> str:
        """`hidden` is for a message whose read has no answer on record, and that no known worker holds."""
        message, note = self.message, self.note
        if message.due_in_us > 0 and (holder := self._holder()):
            return "lost" if holder.lost else "active"
        if self._unanswered and message.due_in_us > 0:
            return "hidden"
        if note and note.error and not note.in_flight:
            return "retrying"
        return "delayed" if message.due_in_us > 0 else "ready"

    @property
    def _unanswered(self) -> bool:
        reads, note = self.message.read_count, self.note
        return reads > 0 and (note is None or note.in_flight or note.read_count != reads)

    def _holder(self) -> WorkerRecord | None:
        """A heartbeat is up to a second old, so it is believed only while the store has no answer."""
        this = ("messages", self.message.id, self.message.read_count)
        holders = (
            w for w in self._workers if any((r.kind, r.id, r.attempt) == this for r in w.report.running)
        )
        return next(holders, None) if self._unanswered else None

    def reasons(self) -> list[Finding]:
        message, state = self.message, self.state
        overrun = overruns.reason(self._workers, "messages", message.id) if message.due_in_us > 0 else None
        if state == "active" and not overrun:
            return [Finding("running", f"It is being handled, by {self._who()}.")]
        found = [overrun or self._hidden(state)] if message.due_in_us > 0 else []
        if self.pause:
            text = f"The queue {self.pause.describe(message.queue, message.seen_at)}"
            found.append(Finding("paused", text, f"seqctl queues resume {quote(message.queue)}"))
        found += self._consumers(matters_now=message.due_in_us <= 0)
        if message.due_in_us <= 0 and (ahead := self._driver.count_ahead(message, _MOST_AHEAD)):
            text = f"{'At least ' * (ahead >= _MOST_AHEAD)}{plural(ahead, 'message')} ahead of it in {message.queue}."
            found.append(Finding("ahead", text, f"seqctl queues peek {quote(message.queue)}"))
        found = found or [Finding("next", "Nothing holds it back: it is next to be read.")]
        if self.note and self.note.lost_reads:
            text = f"It has lost {plural(self.note.lost_reads, 'read')} to a worker's death, at no cost to its limit."
            found.append(Finding("lost_reads", text, "seqctl queues workers"))
        return found

    def _who(self) -> str:
        holder = self._holder()
        return f"worker {holder.report.pid} on {holder.report.host}" if holder else "a worker"

    def _hidden(self, state: str) -> Finding:
        message, note = self.message, self.note
        due = f"in {format_duration(message.due_in_us / 1000)}, at {format_time(message.visible_at)}"
        if state == "lost":
            text = f"It is held by {self._who()}, which is lost. It is visible again {due}."
            return Finding("lost_worker", text, self._release)
        if state == "hidden":
            ours = note and note.in_flight and note.read_count == message.read_count
            text = (
                "A worker has read it and not answered: it is running, or that worker is gone."
                if ours
                else "It was read, and no answer is on record: it is running, or its reader has released it or is gone."
            )
            text += f" Unless that is extended, it is visible again {due}. If it is running, a release runs it twice."
            return Finding("held", text, self._release)
        if state == "retrying" and note:
            text = f"It is backing off after {plural(message.read_count, 'read')}, and is due {due}."
            return Finding("backing_off", f"{text} The last error: {headline(note.error)}", self._release)
        tallies = (tally for worker in self._workers if not worker.lost for tally in worker.report.tallies)
        if message.due_in_us < _BUSY_WAIT_US and any(
            (t.kind, t.queue) == ("messages", message.queue) and t.outcomes.get("busy") for t in tallies
        ):
            text = f"It is due {due}. If it stays so, its row is locked: end the transaction that holds it."
            return Finding("row_locked", text)
        return Finding("not_due", f"It is not due yet: it is due {due}.", self._release)

    def _consumers(self, *, matters_now: bool) -> Iterator[Finding]:
        queue = self.message.queue
        live = [w for w in self._workers if not w.lost and w.handles("messages", queue)]
        able = [worker for worker in live if worker.working]
        slots = [
            s for worker in able for s in worker.report.slots if (s.queue, s.kind) == (queue, "messages")
        ]
        start = f"seqctl worker -q {quote(queue)}"
        if live and not able:
            yield Finding(
                "no_worker", f"Every worker that consumes {queue} is failing or stopping.", "seqctl status"
            )
        elif not able and not self._sees_all_workers:
            if matters_now:
                text = f"No worker is known to consume {queue}, but some here may leave no record."
                yield Finding("unknown_workers", text, start)
        elif not able and any(worker.working for worker in self._workers):
            yield Finding("no_handler", f"No live worker has a consumer for {queue}.", start)
        elif not able:
            yield Finding("no_worker", "No worker is live.", "seqctl worker")
        elif matters_now and all(s.busy >= s.size for s in slots):
            text = f"Every slot of {queue} is busy ({sum(s.size for s in slots):,})."
            yield Finding("slots_full", text, start)
