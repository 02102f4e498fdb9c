"""The worker's log and counts: a line for each item while there are few, then a summary each second."""

import json
import threading
import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from operator import attrgetter
from typing import IO, Any

from seqctl.policy.outcomes import COMPLETED
from seqctl.policy.text import headline, printable, redact
from seqctl.policy.units import format_clock, format_duration, format_time
from seqctl.work.attempt import Attempt
from seqctl.work.handler import Handler
from seqctl.worker.history.meter import Meter
from seqctl.worker.output import background_stderr
from seqctl.worker.registry import DURATION_BUCKETS_S, Tally

_LINES_A_SECOND = 20
_PROBLEMS_A_SECOND = 5  # shown even among summaries
_BULK_FROM = 50  # attempts
_DURATION, _HANDLER, _OUTCOME = map(attrgetter, ("duration_s", "handler", "outcome"))
_LEVELS = {"retry": "warning", "offline": "warning", "failed": "error", "dead": "error"}
_COLOURS = {"warning": "33", "error": "31"}


def _word(handler: Handler, kind: str) -> str:
    return handler.kind.gave_up_word if kind == "failed" else kind


def _all_completed_alike(attempts: Sequence[Attempt]) -> bool:
    return (
        len(attempts) >= _BULK_FROM
        and list(map(_OUTCOME, attempts)).count(COMPLETED) == len(attempts)
        and len(set(map(_HANDLER, attempts))) == 1
    )


class Log:
    """Never holds a payload. A `stream` of None keeps only the counts."""

    def __init__(self, stream: IO[str] | None = None, *, as_json: bool = False, colour: bool = False) -> None:
        self.tallies: dict[Handler, Tally] = {}
        self.meter = Meter()
        self._stream = stream
        self._as_json = as_json
        self._colour = colour
        self._lock = threading.RLock()
        self._lines_left = _LINES_A_SECOND
        self._problems_left = _PROBLEMS_A_SECOND
        self._skipped = False
        self._unshown_notes = 0
        self._window_from = time.monotonic()
        self._before: dict[Handler, dict[str, int]] = {}

    @classmethod
    def default(cls) -> "Log":
        return cls(background_stderr())

    def count(self, handlers: Sequence[Handler]) -> None:
        self.tallies |= {
            handler: Tally(handler.kind.name, handler.name, handler.queue) for handler in handlers
        }

    def note(self, event: str, text: str, *, level: str = "info", **fields: Any) -> None:
        if self._stream is None:
            return
        now = time.time_ns() // 1000
        if self._as_json:
            own = {"time": format_time(now), "level": level, "event": event}
            line = json.dumps(own | fields | {"message": redact(text)})
        else:
            label = f"{event.replace('store_', ''):<9}"
            if self._colour and level in _COLOURS:
                label = f"\x1b[{_COLOURS[level]}m{label}\x1b[0m"
            line = f"{format_clock(now)} {label} {printable(redact(text))}"
        with self._lock, suppress(OSError, ValueError):  # a closed log must not stop the work
            self._stream.write(line + "\n")
            self._stream.flush()

    def warn(self, event: str, text: str) -> None:
        self.note(event, text, level="warning")

    def _item(self, attempt: Attempt, event: str, text: str, level: str, **fields: Any) -> None:
        handler = attempt.handler
        fields = {
            "kind": handler.kind.name,
            "queue": attempt.row.queue,
            "name": handler.name,
            "id": attempt.row.id,
        } | fields
        self.note(
            event,
            f"{handler.kind.noun} {attempt.title} {text}".rstrip(),
            level=level,
            attempt=attempt.row.attempt,
            **fields,
        )

    def about(self, attempt: Attempt, event: str, text: str) -> None:
        """Something unusual about one item."""
        with self._lock:
            if self._problems_left <= 0:
                self._unshown_notes += 1
                return
            self._problems_left -= 1
        self._item(attempt, event, text, "warning")

    def settled(self, attempts: Sequence[Attempt]) -> None:
        problems = self._count_in_bulk(attempts) if _all_completed_alike(attempts) else self._count(attempts)
        with self._lock:
            if len(attempts) <= self._lines_left:
                self._lines_left -= len(attempts)
            else:
                problems.sort(key=lambda attempt: attempt.outcome.kind != "failed")
                attempts = problems[: self._problems_left]
                self._lines_left, self._skipped = 0, True
                self._problems_left -= len(attempts)
        for attempt in attempts:
            self._outcome(attempt)

    def _count(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Returns those that did not go well."""
        self.meter.add(attempts)
        tallies, problems = self.tallies, []
        for attempt in attempts:
            tally, kind, took = tallies[attempt.handler], attempt.outcome.kind, attempt.duration_s
            tally.outcomes[kind] = tally.outcomes.get(kind, 0) + 1
            tally.durations[bisect_left(DURATION_BUCKETS_S, took)] += 1
            tally.total_s += took
            if kind in _LEVELS:
                problems.append(attempt)
        return problems

    def _count_in_bulk(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """The same for many successes of one handler, with no loop in Python. It saves a fast drain about 3%."""
        took, tally = sorted(map(_DURATION, attempts)), self.tallies[attempts[0].handler]
        self.meter.add_successes(attempts, took)
        tally.outcomes["completed"] = tally.outcomes.get("completed", 0) + len(took)
        ends = [0, *(bisect_right(took, bound) for bound in DURATION_BUCKETS_S), len(took)]
        for bucket, (start, end) in enumerate(pairwise(ends)):
            tally.durations[bucket] += end - start
        tally.total_s += sum(took)
        return []

    def _outcome(self, attempt: Attempt) -> None:
        outcome, took_ms = attempt.outcome, attempt.duration_s * 1000
        word = _word(attempt.handler, outcome.kind)
        error = headline(outcome.error) or None
        which = f"{attempt.handler.kind.attempt_noun} {attempt.row.attempt}"
        text = {
            "completed": f"in {format_duration(took_ms)}",
            "retry": f"{which}, again in {format_duration(outcome.delay_ms)}: {error}",
            "failed": f"{which}: {error}",
            "offline": f"waits for the network: {error}",
        }.get(outcome.kind, "")
        fields = {"duration_ms": round(took_ms, 3), "error": error, "delay_ms": outcome.delay_ms or None}
        self._item(
            attempt,
            word,
            text,
            _LEVELS.get(word, "info"),
            **{k: v for k, v in fields.items() if v is not None},
        )

    def tick(self, *, final: bool = False) -> None:
        """Call often. Once a second it sums up what was too much to list."""
        if (seconds := time.monotonic() - self._window_from) < 1 and not final:
            return
        by_queue: dict[tuple[str, str], Counter[str]] = {}
        for handler, tally in self.tallies.items():
            before, self._before[handler] = self._before.get(handler, {}), dict(tally.outcomes)
            for kind, count in self._before[handler].items():
                if count > before.get(kind, 0):
                    counts = by_queue.setdefault((handler.kind.name, handler.queue), Counter())
                    counts[_word(handler, kind)] += count - before.get(kind, 0)
        with self._lock:
            busy = sum(counts.total() for counts in by_queue.values()) > _LINES_A_SECOND
            skipped, unshown = self._skipped, self._unshown_notes
            self._lines_left, self._problems_left = 0 if busy else _LINES_A_SECOND, _PROBLEMS_A_SECOND
            self._skipped, self._unshown_notes, self._window_from = False, 0, time.monotonic()
        if len(by_queue) > _PROBLEMS_A_SECOND:
            by_queue = {("all", f"{len(by_queue)} queues"): sum(by_queue.values(), Counter())}
        for (kind, queue), counts in by_queue.items() if skipped else ():
            text = f"{queue}: {self.describe(counts)} ({counts.total() / seconds:,.0f}/s)"
            self.note("summary", text, kind=kind, queue=queue, seconds=round(seconds, 3), outcomes=counts)
        if unshown:
            self.note("summary", f"{unshown:,} more warnings like those above", level="warning")

    def totals(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for handler, tally in self.tallies.items():
            totals.update({_word(handler, kind): count for kind, count in dict(tally.outcomes).items()})
        return totals

    @staticmethod
    def describe(counts: Counter[str]) -> str:
        return ", ".join(f"{count:,} {word}" for word, count in counts.most_common()) or "no work"
