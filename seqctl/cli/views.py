"""The tables that more than one command shows."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from seqctl.admin.selection import Group
from seqctl.cli import output
from seqctl.cli.advice import on_store
from seqctl.cli.invocation import given
from seqctl.cli.output import BAD, DIM, GOOD, WARN, Line, Span
from seqctl.monitor.finding import Finding
from seqctl.monitor.overview import QueueRow
from seqctl.monitor.trends import Trend
from seqctl.policy import payloads
from seqctl.policy.units import format_age, format_time
from seqctl.worker.registry import WorkerRecord

_SPARKS = "▁▂▃▄▅▆▇█"
_NONE = ("-", DIM)
_UNKNOWN = ("?", DIM)


def relative(at: int, now: int) -> str:
    return (
        f"{format_age((now - at) / 1000)} ago" if at <= now else f"in {format_age((at - now) / 1000 + 999)}"
    )


def moment(at: int | None, now: int) -> str | None:
    return None if at is None else f"{format_time(at)} ({relative(at, now)})"


def payload(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def block(title: str, text: str) -> list[Line]:
    return ["", (title, output.TITLE), *(f"  {line}" for line in text.rstrip("\n").split("\n"))]


def payload_block(raw: bytes) -> list[Line]:
    return block("Payload", json.dumps(payloads.readable(raw), indent=2, ensure_ascii=False))


def _sparkline(values: Sequence[int]) -> str:
    """Drawn from zero, so that a small fall looks small. Only an empty queue gets the lowest bar."""
    steps = len(_SPARKS) - 1
    return "".join(_SPARKS[value and max(1, round(value * steps / max(values)))] for value in values)


def _count(number: int | None, style: str = "") -> Span:
    return _UNKNOWN if number is None else output.count(number, style)


def _trend_cells(row: QueueRow, trend: Trend, length: int) -> dict[str, Span]:
    def rate(per_s: float | None) -> Span:
        if per_s is None:
            return _UNKNOWN if row.unseen_workers else _NONE
        return f"{per_s:g}" if 0 < per_s < 1 else output.count(round(per_s))

    drains = _NONE if trend.drains_in_ms is None else format_age(trend.drains_in_ms)
    return {
        "IN/S": rate(trend.in_per_s),
        "OUT/S": rate(trend.out_per_s),
        "DRAINS": ("growing", WARN) if trend.growing else drains,
        "TREND": (_sparkline(trend.depths[-length:]).ljust(length), output.COMMAND),
    }


def _queue_cells(row: QueueRow) -> dict[str, Span]:
    errors: Span = _UNKNOWN if row.unseen_workers else _NONE
    if (share := row.failure_share) is not None:
        errors = ("<1%" if 0 < share < 0.01 else f"{int(share * 100)}%", WARN if share else DIM)
    return {
        "QUEUE": (f"{row.queue} (paused)", WARN) if row.pause else row.queue,
        "KIND": row.kind,
        "DEPTH": _count(row.depth),
        "READY": _count(row.ready),
        "DELAYED": _count(row.delayed),
        "ACTIVE": _count(row.active),
        "RETRYING": _count(row.retrying, WARN),
        "ERRORS": errors,
        "DEAD/FAILED": _count(row.gave_up, BAD),
        "OLDEST": _NONE if row.oldest_ms is None else format_age(row.oldest_ms),
    }


def queues(rows: Sequence[QueueRow], trends: Mapping[Any, Trend] | None = None) -> Iterator[Line]:
    """A narrow terminal gives up the columns that say least."""
    length = 30 if (output.width() or 200) >= 160 else 6
    cells = [
        _queue_cells(row) | (_trend_cells(row, trends[row.key], length) if trends else {}) for row in rows
    ]
    headers = list(cells[0] if cells else _queue_cells(QueueRow("", "jobs")))
    spare = ["DELAYED", "KIND", "READY", "ACTIVE", "ERRORS", "IN/S", "TREND"]
    if len({row.queue for row in rows}) < len(rows):  # only the kind tells two rows apart
        spare.append(spare.pop(1))
    right = [header for header in headers if header not in ("QUEUE", "KIND", "TREND")]
    return output.table(headers, (list(row.values()) for row in cells), right=right, spare=spare)


def pauses(rows: Sequence[QueueRow], now: int) -> Iterator[Line]:
    for text in dict.fromkeys(row.pause_text(now) for row in rows if row.pause):
        yield from ((line, WARN) for line in output.wrapped(text))


def workers(records: Sequence[WorkerRecord]) -> Iterator[Line]:
    def cells(worker: WorkerRecord) -> list[Span]:
        report = worker.report
        slots = [slots for slots in report.slots if slots.kind != "schedules"]
        running = ", ".join(f"{r.name} {r.id} ({format_age(r.age_ms)})" for r in report.running[:5])
        if worker.lost:
            doing: Span = (running and f"was running {running}", DIM)
        else:
            doing = (
                report.last_error or running or ("waits on " + ", ".join(s.queue for s in report.slots), DIM)
            )
        style = {"lost": BAD, "failing": BAD, "stopping": WARN}.get(worker.state, GOOD)
        busy = _NONE if worker.lost else f"{sum(s.busy for s in slots)}/{sum(s.size for s in slots)}"
        state = (worker.state if report.online or worker.lost else "offline", style)
        return [
            report.host,
            str(report.pid),
            report.version,
            state,
            format_age(worker.heartbeat_age_ms),
            busy,
            doing,
        ]

    headers = ["HOST", "PID", "VERSION", "STATE", "SEEN", "SLOTS", "RUNNING"]
    return output.table(headers, map(cells, records), right=["PID", "SEEN", "SLOTS"], cut=["HOST", "RUNNING"])


def causes(groups: Sequence[Group], now: int) -> Iterator[Line]:
    rows: Iterable[list[Span]] = (
        [
            (g.cause, output.COMMAND),
            f"{g.count:,}",
            relative(g.first_at, now),
            relative(g.last_at, now),
            g.pattern,
        ]
        for g in groups
    )
    return output.table(["CAUSE", "COUNT", "FIRST", "LAST", "ERROR"], rows, right=["COUNT"], cut=["ERROR"])


def findings(found: Iterable[Finding]) -> Iterator[Line]:
    for finding in found:
        label, style = f"{finding.severity.capitalize()}:", BAD if finding.critical else WARN
        first, *rest = advice(f"{label} {finding.text}", finding.command, style)
        yield [(f"* {label}", style), output.plain(first).removeprefix(f"* {label}")]
        yield from rest


def advice(text: str, command: str | None, style: str) -> list[Line]:
    """A sentence, and under it the command to try."""
    first, *rest = output.wrapped(text, "  ", "* ")
    return [
        [("*", style), first[1:]],
        *rest,
        *([(f"    {on_store(command)}", output.COMMAND)] if command else []),
    ]


def show_reasons(title: str, id: str, state: str, reasons: Sequence[Finding]) -> None:
    """The answer of `jobs why` or `queues why`."""
    if given.json:
        listed = [
            {"reason": r.code, "text": r.text, "command": r.command and on_store(r.command)} for r in reasons
        ]
        output.show_json({"id": id, "state": state, "reasons": listed})
    else:
        lines = [line for reason in reasons for line in advice(reason.text, reason.command, WARN)]
        output.show([(f"{title} is {state}.", output.TITLE), *lines])
