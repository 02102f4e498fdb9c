"""How jobs look: in a table, and one in full."""

import json
from collections.abc import Iterable, Iterator

from seqctl.cli import output, views
from seqctl.cli.output import BAD, DIM, GOOD, WARN, Line, Span
from seqctl.db.pauses import Pause
from seqctl.jobs.history import read_history
from seqctl.jobs.receipts import Receipt
from seqctl.jobs.record import JobRecord
from seqctl.policy import payloads, tracebacks
from seqctl.policy.causes import cause_of
from seqctl.policy.text import headline
from seqctl.records import shown_error

_STYLES = {"failed": BAD, "completed": GOOD, "removed": DIM, "expired": WARN}


def _state(job: JobRecord, now: int) -> Span:
    if job.stored_state == "active" and (job.lease_until or now) < now:
        return ("lost", BAD)
    if job.retrying:
        return ("retrying", WARN)
    return "detached" if job.stored_state == "detached" else (job.state, _STYLES.get(job.state, ""))


def table(jobs: Iterable[JobRecord], now: int) -> Iterator[Line]:
    def cells(job: JobRecord) -> list[Span]:
        failures, at, payload = job.attempts, job.gave_up_at or job.run_at, views.payload(job.raw)
        if isinstance(job, Receipt):
            failures, at = job.attempts - (job.state == "completed"), job.finished_at
            payload = payload if job.kept_until else "-"
        detail = headline(job.error) or (payload, DIM)
        return [job.id, job.queue, job.type, _state(job, now), str(failures), views.relative(at, now), detail]

    headers = ["ID", "QUEUE", "TYPE", "STATE", "FAILS", "WHEN", "ERROR OR PAYLOAD"]
    return output.table(headers, map(cells, jobs), right=["FAILS"], cut=["TYPE", "ERROR OR PAYLOAD"])


def stored(job: JobRecord, pause: Pause | None, now: int) -> list[Line]:
    facts: list[tuple[str, Span | None]] = [
        ("Job", job.id),
        ("Type", job.type),
        ("Queue", (pause.describe(job.queue, now), WARN) if pause else job.queue),
        ("State", _state(job, now)),
        ("Failures", str(job.attempts)),
        ("Timed out", f"{views.relative(job.overrun_at, now)}, and still runs" if job.overrun_at else None),
        ("Progress", None if job.progress is None else f"{job.progress:.0%}"),
        ("Priority", str(job.priority) if job.priority else None),
        ("Order key", job.order_key),
        ("Dedupe key", job.dedupe_key),
        ("External id", job.external_id),
        ("Created", views.moment(job.created_at, now)),
        ("Started", views.moment(job.started_at, now) if job.state == "active" else None),
        ("Next run", views.moment(job.run_at, now) if job.state == "pending" else None),
        ("Expires", views.moment(job.expires_at, now) if job.state == "pending" else None),
        ("Edited", views.moment(job.edited_at, now)),
        ("Failed", views.moment(job.gave_up_at, now)),
        ("Cause", job.error and cause_of(job.error).id),
    ]
    return [*output.fields(facts), *views.payload_block(job.raw), *_failures(job, now)]


def _failures(job: JobRecord, now: int) -> Iterator[Line]:
    history, is_folded = read_history(job.history), False
    for index, failure in enumerate(history):
        text = failure.error
        if index and failure.traceback and failure.traceback == history[index - 1].traceback:
            text = f"{failure.error} (the same traceback)"
        elif failure.traceback:
            text = tracebacks.fold(failure.traceback)
            is_folded |= text != failure.traceback
        title = f"Attempt {failure.attempt}, {views.moment(failure.at, now)}"
        yield from views.block(title, shown_error(text) or "")
    if job.error and (not history or history[-1].error != job.error):
        yield from views.block("Last error", shown_error(job.error) or "")
    if is_folded:
        yield from ("", ("Frames in libraries are folded. --json has them all.", DIM))


def finished(job: Receipt, now: int) -> list[Line]:
    worker = job.last_worker and job.last_worker + (f" ({job.process})" if job.process else "")
    facts: list[tuple[str, Span | None]] = [
        ("Job", job.id),
        ("Type", job.type),
        ("Queue", job.queue),
        ("State", _state(job, now)),
        ("Attempts", str(job.attempts)),
        ("Worker", worker),
        ("Created", views.moment(job.created_at, now)),
        ("Started", views.moment(job.started_at, now)),
        ("Finished", views.moment(job.finished_at, now)),
        ("Kept until", views.moment(job.kept_until, now)),
    ]
    lines = output.fields(facts)
    if not job.kept_until:
        return [
            *lines,
            "",
            ("Its payload and result are gone. A type keeps them for its keep_result_ms.", DIM),
        ]
    lines += views.payload_block(job.raw)
    if job.state == "completed":
        result = payloads.readable((job.result or "null").encode())
        lines += views.block("Result", job.result_error or json.dumps(result, indent=2, ensure_ascii=False))
    return lines
