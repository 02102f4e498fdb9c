"""--watch: the same view every second, through resizes and outages."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from seqctl.cli import flags, output
from seqctl.errors import StoreError
from seqctl.monitor.overview import Overview
from seqctl.monitor.trends import Trends
from seqctl.policy.units import format_time

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

Watch = Annotated[
    bool, typer.Option("--watch", "-w", help="Refresh every second, with rates. Ctrl-C ends it.")
]
View = Callable[[Overview, Trends], Any]


def _ticks(read_overview: Callable[[], Overview], view: View) -> Iterator[Any]:
    """What `view` makes of each look, or the error that got in the way."""
    trends = Trends()
    while True:
        began = time.monotonic()
        try:
            overview = read_overview()
            trends.add(overview, time.monotonic())
            shown = view(overview, trends)
        except StoreError as error:
            shown = error
        took = time.monotonic() - began
        yield shown
        time.sleep(max(1 - took, min(2 * took, 5)))  # a large store gets time between counts


def watch(
    read_overview: Callable[[], Overview],
    as_lines: Callable[[Overview, Trends], Iterable[output.Line]],
    as_json: View,
    label: str,
) -> None:
    if flags.given.json:
        all(output.show_json(_as_json(shown)) for shown in _ticks(read_overview, as_json))
        return
    screens = _screens(
        _ticks(read_overview, lambda overview, trends: list(as_lines(overview, trends))), label
    )
    if not sys.stdout.isatty():
        all(output.show([*screen, ""]) for screen in screens)
        return
    from rich.console import Group
    from rich.live import Live

    with Live(console=output.console(sys.stdout), screen=True, auto_refresh=False) as live:
        for screen in screens:
            live.update(Group(*_fitted(screen, live.console)), refresh=True)


def _fitted(screen: Iterable[output.Line], console: "Console") -> list["Text"]:
    """The top of the screen, which matters most. Its last line says how much did not fit."""
    rows = [row for line in screen for row in output.styled(line).wrap(console, console.width)]
    if len(rows) > console.height:
        cut = len(rows) - console.height + 1
        rows[-cut:] = [
            output.styled((f"… {cut:,} more lines. Run it without --watch to see them.", output.WARN))
        ]
    return rows


def _as_json(shown: Any) -> Any:
    failed = isinstance(shown, StoreError)
    return {"time": format_time(time.time_ns() // 1000), "error": str(shown)} if failed else shown


def _screens(ticks: Iterator[Any], label: str) -> Iterator[list[output.Line]]:
    last: list[output.Line] = []
    last_at = ""
    for shown in ticks:
        now = time.strftime("%H:%M:%S UTC", time.gmtime())
        if isinstance(shown, StoreError):
            stale = [(f"As of {last_at}:", output.DIM), *((output.plain(line), output.DIM) for line in last)]
            yield [
                *((line, output.BAD) for line in output.wrapped(f"{now} {shown}")),
                "",
                *(stale if last else []),
            ]
        else:
            last, last_at = shown, now
            yield [(f"{now}  {label}  Ctrl-C to leave", output.DIM), *shown]
