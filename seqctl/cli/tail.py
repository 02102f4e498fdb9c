"""seqctl tail"""

import select
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from seqctl.cli import flags, output, streams
from seqctl.cli.output import BAD, DIM, GOOD, WARN, Line
from seqctl.cli.series import series_flags
from seqctl.errors import LockedError, UnreachableError
from seqctl.monitor.history import Only
from seqctl.monitor.tail import Event, Page, Tail
from seqctl.policy.units import format_clock, format_duration, format_time

commands = flags.new_app()

_POLL_MS = 250
_SUCCESSES_ON_A_TERMINAL = 40  # for each look; more would scroll the failures away
_STYLES = {"completed": GOOD, "retried": WARN, "failed": BAD}


@flags.command(commands)
@flags.sharing(only=series_flags)
def tail(
    only: Only,
    failures: Annotated[bool, typer.Option("--failures", help="Only attempts that failed.")] = False,
) -> None:
    """Follow the outcomes of every worker as they happen. Ctrl-C ends it.

    When there are too many to show, failures come first, and a line says how many were left out. With --json, each
    line is one object.

    Example:
      seqctl tail --failures -q mail
    """
    db = flags.connect().stores.database("Records of outcomes")
    following = Tail(db, only.matches, successes=not failures)
    if unknown := only.unknown(db):
        output.hint(unknown)
    output.hint(f"Following {'failures' if failures else 'outcomes'}. Ctrl-C ends it.")
    try:
        _follow(following)
    except KeyboardInterrupt:
        streams.discard(sys.stdout.fileno())  # a write that it interrupted would be repeated at exit
        raise


def _follow(following: Tail) -> None:
    most = _SUCCESSES_ON_A_TERMINAL if sys.stdout.isatty() and not flags.given.json else None
    is_away = False
    while _wait_with_reader():
        try:
            page = following.read(most)
        except (UnreachableError, LockedError) as error:
            if not is_away:
                output.hint(f"{error} Trying again.")
            is_away = True
            continue
        if is_away:
            output.hint("The store is back.")
        is_away = False
        if page.missed_since:
            output.hint(f"Some outcomes since {format_clock(page.missed_since)} may be missing.")
        if not (
            all(map(output.show_json, _objects(page))) if flags.given.json else output.show(_lines(page))
        ):
            return


def _wait_with_reader() -> bool:
    """Sleep until the next look. Returns False at once if stdout's reader has gone, even with nothing to write."""
    events = select.poll()
    events.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return not any(event != select.POLLNVAL for _, event in events.poll(_POLL_MS))


def _objects(page: Page) -> Iterator[dict[str, Any]]:
    yield from (event.as_json() for event in page.events)
    if page.successes_left_out or page.failures_left_out:
        counts = {"successes": page.successes_left_out, "failures": page.failures_left_out}
        yield {"at": format_time(page.now), "outcome": "left_out", **counts}


def _lines(page: Page) -> Iterator[Line]:
    yield from map(_line, page.events)
    counts = {"failed or retried": page.failures_left_out, "completed": page.successes_left_out}
    if text := " and ".join(f"{count:,} {word}" for word, count in counts.items() if count):
        style = WARN if page.failures_left_out else DIM
        yield (f"{format_clock(page.now)} left out  {text}: too many to show", style)


def _line(event: Event) -> Line:
    (kind, queue, type), ended = event.series, event.ended
    name = f"{queue}/{type}" if kind == "jobs" else type
    id = "tick" if kind == "schedules" else ended.id
    attempt = f", try {ended.attempt}" if ended.attempt > 1 else ""
    return [
        (f"{format_clock(event.at)} ", DIM),
        (f"{event.outcome:<9}", _STYLES.get(event.outcome, "")),
        f" {name} {id} in {format_duration(ended.duration_ms)}{attempt}",
        f": {ended.error}" if ended.error else "",
    ]
