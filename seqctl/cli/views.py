"""The tables that more than one command shows."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from seqctl.admin.selection import Group
from seqctl.cli import output
from seqctl.cli.advice import on_store
from seqctl.cli.output import BAD, DIM, GOOD, WARN, Line, Span
from seqctl.monitor.overview import QueueRow
from seqctl.monitor.trends import Trend
from seqctl.policy import payloads
from seqctl.policy.text import headline
from seqctl.policy.units import format_age, format_time
from seqctl.schedules.store import ScheduleRecord
from seqctl.worker.registry import WorkerRecord

_SPARKS = "▁▂▃▄▅▆▇█"
_NONE = ("-", DIM)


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
    low, spread = min(values), max(values) - min(values) or 1
    return "".join(_SPARKS[(value - low) * (len(_SPARKS) - 1) // spread] for value in values)


def _trend(trend: Trend, length: int) -> list[Span]:
    rates = [
        _NONE if rate is None else output.count(round(rate)) for rate in (trend.in_per_s, trend.out_per_s)
    ]
    drains = _NONE if trend.drains_in_ms is None else format_age(trend.drains_in_ms)
    return [
        *rates,
        ("growing", WARN) if trend.growing else drains,
        (_sparkline(trend.depths[-length:]), output.COMMAND),
    ]


def queues(rows: Sequence[QueueRow], trends: Mapping[Any, Trend] | None = None) -> Iterator[Line]:
    """A live view on a narrow terminal gives up some columns for the rates."""
    columns = output.width() or 200
    narrow = trends is not None and columns < 120
    numbers = ["DEPTH", "READY", "DELAYED", "ACTIVE", "DEAD/FAILED", "OLDEST"]
    headers = ["QUEUE", "KIND", *numbers] + (
        ["IN/S", "OUT/S", "DRAINS", "TREND"] if trends is not None else []
    )
    kept = [
        i
        for i, header in enumerate(headers)
        if not (narrow and header in ("KIND", "READY", "DELAYED", "ACTIVE"))
    ]

    def cells(row: QueueRow) -> list[Span]:
        found: list[Span] = [(f"{row.queue} (paused)", WARN) if row.pause else row.queue, row.kind]
        found += [
            *map(output.count, (row.depth, row.ready, row.delayed, row.active)),
            output.count(row.gave_up, BAD),
        ]
        found.append(_NONE if row.oldest_ms is None else format_age(row.oldest_ms))
        found += _trend(trends[row.key], 10 if narrow else 30) if trends is not None else []
        return [found[index] for index in kept]

    yield from output.table(
        [headers[i] for i in kept], map(cells, rows), right=[*numbers, "IN/S", "OUT/S", "DRAINS"]
    )


def pauses(rows: Sequence[QueueRow], now: int) -> Iterator[Line]:
    for text in dict.fromkeys(row.pause_text(now) for row in rows if row.pause):
        yield from ((line, WARN) for line in output.wrapped(text))


def workers(records: Sequence[WorkerRecord]) -> Iterator[Line]:
    def cells(worker: WorkerRecord) -> list[Span]:
        report = worker.report
        slots = [slots for slots in report.slots if slots.kind != "schedules"]
        running = ", ".join(f"{r.name} {r.id} ({format_age(r.age_ms)})" for r in report.running)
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


def schedules(records: Sequence[ScheduleRecord]) -> Iterator[Line]:
    def cells(record: ScheduleRecord) -> list[Span]:
        last = relative(record.last_run_at, record.now) if record.last_run_at else ("never", DIM)
        following: Span = (
            "running" if record.running else relative(max(record.next_run_at, record.now + 1), record.now)
        )
        if record.overdue_ms > 2000:
            following = (f"{format_age(record.overdue_ms)} overdue", BAD)
        outcome = ": ".join(filter(None, (record.last_outcome, headline(record.last_detail))))
        return [
            record.name,
            record.timing,
            last,
            following,
            (outcome, BAD if record.last_outcome == "failed" else ""),
        ]

    headers = ["SCHEDULE", "WHEN", "LAST RUN", "NEXT RUN", "OUTCOME"]
    return output.table(headers, map(cells, records), cut=["WHEN", "OUTCOME"])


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


def advice(text: str, command: str | None, style: str) -> list[Line]:
    """A sentence, and under it the command to try."""
    first, *rest = output.wrapped(text, "  ", "* ")
    return [
        [("*", style), first[1:]],
        *rest,
        *([(f"    {on_store(command)}", output.COMMAND)] if command else []),
    ]
