"""Long writes: a progress bar, and a Ctrl-C that stops between batches and says how far it got."""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from seqctl.cli import output

Advance = Callable[[int], None]

_BAR_FROM = 200


@contextmanager
def progress(
    doing: str, total: int, rest: str | Callable[[], str], *, closing: object = None
) -> Iterator[Advance]:
    """Call what it yields after each batch. `rest` says what an early end leaves.

    If `closing` is a generator, it is closed at the end, so that one that was interrupted frees its locks at once.
    """
    done = interrupts = 0

    def on_interrupt(number: int, frame: object) -> None:
        nonlocal interrupts
        interrupts += 1
        if interrupts > 1:
            raise KeyboardInterrupt

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if bar:
            bar.update(task, completed=done)
        if interrupts:
            raise KeyboardInterrupt

    try:
        with ExitStack() as stack:
            stack.callback(getattr(closing, "close", lambda: None))
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, on_interrupt))
            bar = None
            if sys.stderr.isatty() and total >= _BAR_FROM:
                from rich.progress import Progress

                bar = stack.enter_context(Progress(console=output.console(sys.stderr), transient=True))
                task = bar.add_task(doing, total=total)
            yield advance
    except BaseException:
        output.say(
            *output.wrapped(f"Stopped after {done:,} of {total:,}. {rest() if callable(rest) else rest}")
        )
        raise


def run_batches(
    doing: str, total: int, batches: Iterable[int], rest: str | Callable[[], str] = "The rest are untouched."
) -> int:
    """Returns the sum of what the batches changed."""
    changed = 0
    with progress(doing, total, rest, closing=batches) as advance:
        for count in batches:
            changed += count
            advance(count)
    return changed
