"""Bar charts over time, in text. Every scale is linear and starts at zero, and no meaning is in colour alone."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from string import ascii_lowercase

from seqctl.cli.output import BAD, COMMAND, DIM, Line, Span
from seqctl.monitor.history import Mark, Period
from seqctl.policy.units import to_datetime
from seqctl.worker.history.counts import DAY, MINUTE

MARGIN = 7  # the columns left of the bars: a label and the axis
Values = Sequence[float | None]  # one for each step; None is a gap

_ROWS = 3
_BARS = " ▁▂▃▄▅▆▇█"
_ZERO = "."
_IN_ASCII = str.maketrans("▁▂▃▄▅▆▇█┤│└┬─", "__--==##||++-")
_TICK_EVERY = [minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 180, 240, 360, 720)]


def _drawn(text: str) -> str:
    return text if "utf" in (sys.stdout.encoding or "utf").lower() else text.translate(_IN_ASCII)


def round_up(value: float) -> float:
    """The next number of two digits, for the top of a scale."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1) if value else 1
    return math.ceil(round(value / unit, 6)) * unit or 1


def short(number: float) -> str:
    """A number of two digits in at most five characters: `0.25`, `80` or `1.2k`."""
    scale, suffix = (1e6, "M") if number >= 1e6 else (1e3, "k") if number >= 1e3 else (1, "")
    return f"{round(number / scale, 3):.3g}{suffix}"


def _bar(value: float | None, top: float, rows: int, row: int) -> str:
    """One cell of a bar. Row 0 is the lowest."""
    if not value:
        return _ZERO if value == 0 and row == 0 else " "
    eighths = max(1, round(min(value / top, 1) * rows * 8))
    return _BARS[max(0, min(8, eighths - row * 8))]


class Canvas:
    """Charts that share one time axis."""

    def __init__(self, period: Period, columns: int) -> None:
        self._period = period
        self._cell = max(1, (columns - MARGIN) // len(period.starts))  # the columns for each step
        self._width = self._cell * len(period.starts)

    def bars(
        self, values: Values, top: float, style: str, label: Callable[[float], str] = short
    ) -> Iterator[Line]:
        for row in reversed(range(_ROWS)):
            scale = label(top) if row == _ROWS - 1 else "" if row else "0"
            cells = "".join(_bar(value, top, _ROWS, row) * self._cell for value in values)
            yield [(_drawn(f"{scale:>{MARGIN - 1}}{'┤' if scale else '│'}"), DIM), (_drawn(cells), style)]

    def strip(self, values: Values, top: float, crossed: Sequence[bool], label: str) -> Line:
        """A chart of one row, with an x for each step that is crossed."""
        cells: list[Span] = [
            ("x" * self._cell, BAD) if cross else (_drawn(_bar(value, top, 1, 0)) * self._cell, COMMAND)
            for value, cross in zip(values, crossed, strict=True)
        ]
        return [(_drawn(f"{label:>{MARGIN - 1}}┤"), DIM), *cells]

    def _column(self, at: int) -> int:
        return min(self._width - 1, (at - self._period.since) * self._cell // self._period.step)

    def axis(self) -> Iterator[Line]:
        since, until, step = self._period
        spacings = [*_TICK_EVERY, *(days * DAY for days in (1, 2, 4, 7, 14))]
        every = next(s for s in spacings if s % step == 0 and s // step * self._cell >= 8)
        rule, labels = ["─"] * self._width, ""
        for at in range(since + -since % every, until, every):
            moment, column = to_datetime(at), self._column(at)
            rule[column] = "┬"
            label = f"{moment:%H:%M}" if at % DAY else f"{moment.day} {moment:%b}"
            labels = labels.ljust(MARGIN + min(column - 2, self._width - len(label))) + label
        yield (_drawn(f"{'└':>{MARGIN}}{''.join(rule)}"), DIM)
        yield (labels, DIM)

    def marks(self, marks: Sequence[Mark]) -> tuple[Line, list[str]]:
        """A row with a letter under each mark, and each mark's letter. Marks in one column share theirs."""
        letters: dict[int, str] = {}
        for mark in marks:
            letters.setdefault(self._column(mark.at), ascii_lowercase.upper()[len(letters) % 26])
        row = "".join(letters.get(column, " ") for column in range(self._width))
        return " " * MARGIN + row, [letters[self._column(mark.at)] for mark in marks]
