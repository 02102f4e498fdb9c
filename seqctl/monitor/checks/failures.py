"""Work that is failing now, and what earlier failures left behind."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from shlex import quote

from seqctl.monitor.causes import Causes
from seqctl.monitor.finding import Finding, listed
from seqctl.monitor.overview import Overview, QueueRow
from seqctl.monitor.recent import Attempts
from seqctl.policy.causes import cause_of
from seqctl.policy.text import headline, plural
from seqctl.worker.history.counts import Counts, Run, Series

FEWEST_ITEMS = 5  # fewer may be bad payloads or bad luck
_FEWEST_WHEN_QUIET = 3
_QUIET_US = 60_000_000
_RARE_SHARE = 0.02
_MOST_AT_A_BATCH_END = 9
_BATCH_END_US = 10_000_000
FAILING_SHARE = 0.6  # above a half, which is the share when everything succeeds at its second attempt
_FEWEST_WITHOUT_HISTORY = 10
_GAVE_UP_LATELY_MS = 3_600_000
_JUST_NOW_MS = 60_000
_RECOVERED_AFTER_US = 10_000_000  # of successes alone
_MOST_FINDINGS = 3
_ERROR_CHARS = 120


@dataclass(eq=False)
class _Handler:
    """The stored work of one job type in one queue, or of one queue of messages."""

    row: QueueRow
    name: str
    attempts: Attempts | None
    depth: int = 0
    retrying: int = 0
    gave_up: int = 0
    error: str = ""

    @property
    def type(self) -> str | None:
        return self.name if self.row.kind == "jobs" else None

    @property
    def label(self) -> str:
        return f"{self.type} in {self.row.queue}" if self.type else self.name

    @property
    def since(self) -> int | None:
        return (self.attempts.run.failing_since or self.attempts.run.streak_since) if self.attempts else None


def findings(overview: Overview, causes: Causes) -> Iterator[Finding]:
    handlers = _handlers(overview, causes)
    together = _failing_together(handlers, overview)
    failing = [handler for handler in handlers if handler in together or _is_failing(handler, overview)]
    for alike in _by_cause(failing):
        yield _failing(alike)
    if retrying := [handler for handler in handlers if handler.retrying and handler not in failing]:
        text = f"Retrying after a failure: {listed(h.row.describe(h.retrying, h.type) for h in retrying)}."
        yield Finding("retrying", text + _last_error(retrying), _command(retrying), queues=_queues(retrying))
    for kind, of, noun in (("messages", "dead", "dead letter"), ("jobs", "jobs", "failed job")):
        if gave_up := [h for h in handlers if h.gave_up and h.row.kind == kind and h not in failing]:
            text = f"{plural(overview.gave_up(kind), noun)} to decide on."
            yield Finding(of, text, f"seqctl {of} causes", queues=_queues(gave_up))


def _handlers(overview: Overview, causes: Causes) -> list[_Handler]:
    """Those with the most failures first."""
    rows, found = {row.key: row for row in overview.queues}, dict[Series, _Handler]()

    def of(row: QueueRow, name: str) -> _Handler:
        if (series := Series(row.kind, row.queue, name)) not in found:
            error = causes.last_errors.get(series, "")
            found[series] = _Handler(row, name, overview.recent.attempts.get(series), error=error)
        return found[series]

    for row in (row for row in rows.values() if row.kind == "messages"):
        handler = of(row, row.queue)
        handler.depth, handler.retrying, handler.gave_up = row.depth, row.seen_retrying, row.gave_up
    for count in (count for count in overview.job_counts if (count.queue, "jobs") in rows):
        handler = of(rows[count.queue, "jobs"], count.type)
        if count.stored_state == "failed":
            handler.gave_up += count.total
        else:
            handler.depth += count.total
            handler.retrying += count.retrying
    for kind, queue, name in overview.recent.attempts:  # retention may have deleted every job that failed
        if kind == "jobs" and (queue, kind) in rows:
            of(rows[queue, kind], name)
    return sorted(found.values(), key=lambda handler: (-handler.retrying, -handler.gave_up))


def _is_unresolved(handler: _Handler, overview: Overview) -> bool:
    """Whether its failures still matter: some are retrying, or the last attempt failed lately."""
    run = handler.attempts.run if handler.attempts else Run()
    has_work = handler.depth or handler.gave_up
    lately = (run.last_failure_at or 0) > overview.ago(_GAVE_UP_LATELY_MS if has_work else _JUST_NOW_MS)
    return bool(handler.retrying or (lately and run.streak and (has_work or overview.is_served(handler.row))))


def _is_failing(handler: _Handler, overview: Overview) -> bool:
    if handler.attempts is None:  # as with Redis alone, where successes leave no record
        return handler.retrying >= max(_FEWEST_WITHOUT_HISTORY, handler.depth / 2)
    return _is_unresolved(handler, overview) and mostly_fail(handler.attempts)


def _failing_together(handlers: Sequence[_Handler], overview: Overview) -> set[_Handler]:
    """The types of each queue in which enough items have failed since its last success, though each type had few."""
    by_queue = defaultdict(list)
    for handler in handlers:
        attempts = handler.attempts if _is_unresolved(handler, overview) else None
        if attempts and attempts.run.first_streak and not _is_end_of_batch(attempts):
            by_queue[handler.row.key].append((handler, attempts.run))
    found: set[_Handler] = set()
    for key, types in by_queue.items():
        succeeded_at = max(run.last_success_at or 0 for run in overview.runs(key))
        since = {
            handler: run.first_streak for handler, run in types if (run.streak_since or 0) > succeeded_at
        }
        if len(since) > 1 and sum(since.values()) >= FEWEST_ITEMS:
            found.update(since)
    return found


def _is_quiet_and_reliable(attempts: Attempts) -> bool:
    """Whether no success came just before the latest failures, and hardly any other item has failed in a day."""
    run, day = attempts.run, attempts.last_day
    quiet = (run.streak_since or 0) - (run.last_success_at or 0) > _QUIET_US
    return quiet and day.first_failures - run.first_streak <= _RARE_SHARE * day.completed


def _is_end_of_batch(attempts: Attempts) -> bool:
    """Whether a few items failed right after many successes, and no new item has failed since."""
    run, day = attempts.run, attempts.last_day
    return (
        (run.last_first_failure_at or 0) - (run.last_success_at or 0) <= _BATCH_END_US
        and max(run.first_streak, attempts.last_hour.first_failures) <= _MOST_AT_A_BATCH_END
        and day.completed > _MOST_AT_A_BATCH_END * day.first_failures
    )


def mostly_fail(attempts: Attempts) -> bool:
    """Whether the latest items failed, judged by the shortest span of time that holds enough of them.

    Items are counted by their first attempts. Otherwise a few bad ones, retried through a quiet night, would look
    like an outage.
    """
    run = attempts.run
    if run.first_streak >= FEWEST_ITEMS:
        return not _is_end_of_batch(attempts)
    if run.first_streak >= _FEWEST_WHEN_QUIET and _is_quiet_and_reliable(attempts):
        return True
    succeeds_lately = (run.last_success_at or 0) > (run.last_failure_at or 0) + _RECOVERED_AFTER_US
    if not run.failing_since or succeeds_lately or run.success_streak >= FEWEST_ITEMS:
        return False
    spans = (attempts.last_10s, attempts.last_minute, attempts.last_5m, attempts.last_hour, attempts.last_day)
    for counts in spans:
        if max(counts.first_failures, counts.completed) >= FEWEST_ITEMS:
            many = counts.first_failures >= max(FEWEST_ITEMS, counts.completed / 2)
            return many and (counts.failure_share or 0) >= FAILING_SHARE
    return False


def _by_cause(failing: Sequence[_Handler]) -> list[list[_Handler]]:
    """One outage is one finding, whichever queues it hits. Too many causes to read share the last one."""
    groups = defaultdict(list)
    for handler in failing:
        groups[cause_of(handler.error).id].append(handler)
    found = list(groups.values())
    rest = [handler for group in found[_MOST_FINDINGS - 1 :] for handler in group]
    return found[: _MOST_FINDINGS - 1] + [rest] * bool(rest)


def _failing(handlers: Sequence[_Handler]) -> Finding:
    known = [handler.attempts for handler in handlers if handler.attempts]
    if not known:
        evidence = "successes are not on record here"
    elif all(a.run.streak >= min(FEWEST_ITEMS, a.last_day.failures or 1) for a in known):
        evidence = f"the last {sum(attempts.run.streak for attempts in known):,} attempts failed"
    else:
        counts = list(map(_telling_span, known))
        failures, total = sum(c.failures for c in counts), sum(c.attempts for c in counts)
        evidence = f"{failures:,} of the last {total:,} attempts failed"
    text = f"{listed(h.label for h in handlers)} {'is' if len(handlers) == 1 else 'are'} failing: {evidence}."
    text += f" {left}." if (left := _left(handlers)) else ""
    return Finding(
        "failing",
        text + _last_error(handlers),
        _command(handlers),
        # Whoever paused the queue knows already.
        "warning" if all(handler.row.pause for handler in handlers) else "critical",
        min(filter(None, (handler.since for handler in handlers)), default=None),
        _queues(handlers),
    )


def _telling_span(attempts: Attempts) -> Counts:
    spans = (attempts.last_minute, attempts.last_5m, attempts.last_hour)
    return next((counts for counts in spans if counts.failures >= FEWEST_ITEMS), attempts.last_day)


def _left(handlers: Sequence[_Handler]) -> str:
    retrying, failed = sum(h.retrying for h in handlers), sum(h.gave_up for h in handlers)
    parts = [f"{retrying:,} {'is' if retrying == 1 else 'are'} retrying"] * bool(retrying)
    return " and ".join(parts + [f"{failed:,} gave up"] * bool(failed))


def _last_error(handlers: Sequence[_Handler]) -> str:
    errors = [handler.error for handler in handlers if handler.error]
    lead = "Last error" if len({cause_of(error).id for error in errors}) == 1 else "One of the errors"
    return f' {lead}: "{headline(errors[0], _ERROR_CHARS)}".' if errors else ""


def _queues(handlers: Sequence[_Handler]) -> tuple[str, ...]:
    return tuple(handler.row.queue for handler in handlers)


def _command(handlers: Sequence[_Handler]) -> str:
    """Only the handler's code or its dependency can mend it, so this shows the errors."""
    worst, is_alone = handlers[0], len(handlers) == 1
    if worst.row.kind == "jobs":
        only = f" --type {quote(worst.name)}" * is_alone
        return f"seqctl jobs causes --state {'retrying' if worst.retrying else 'failed'}{only}"
    if worst.retrying:
        return f"seqctl queues peek {quote(worst.name)} --retrying"
    return "seqctl dead causes" + f" -q {quote(worst.name)}" * is_alone
