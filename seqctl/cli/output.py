"""Everything that reaches the terminal. Text is escaped here, so that no command has to remember to."""

import json
import re
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import IO, TYPE_CHECKING, Any

from seqctl.cli import streams
from seqctl.cli.advice import on_store
from seqctl.db.batches import by_weight
from seqctl.policy.text import printable, redact

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

Span = str | tuple[str, str]  # text, or (text, style)
Line = Span | list[Span]

# The terminal's own colours, which its theme keeps readable on a light or a dark background.
BAD, WARN, GOOD, COMMAND, DIM, TITLE = "red", "magenta", "green", "cyan", "dim", "bold"

_GAP = "  "
_MEASURED_ROWS = 500
_ERROR_COLUMN = re.compile("ERROR|REASON|OUTCOME")


def _spans(line: Line) -> list[tuple[str, str]]:
    spans = line if isinstance(line, list) else [line]
    return [
        (printable(span), "") if isinstance(span, str) else (printable(span[0]), span[1]) for span in spans
    ]


def plain(line: Line) -> str:
    return "".join(text for text, _ in _spans(line)).rstrip()


def styled(line: Line) -> "Text":
    from rich.text import Text

    text = Text.assemble(*_spans(line))
    text.rstrip()
    return text


def console(stream: IO[str]) -> "Console":
    from rich.console import Console

    return Console(file=stream, markup=False, emoji=False, highlight=False)


def _put(stream: IO[str], chunks: Iterable[str]) -> bool:
    """Returns False if the stream is closed or full. The command goes on, so that it is not left half done."""
    try:
        for chunk in chunks:
            stream.write(chunk)
        stream.flush()
    except OSError:
        streams.discard(stream.fileno())
        return False
    return True


def _write(stream: IO[str], lines: Iterable[Line]) -> bool:
    if stream.isatty():
        terminal = console(stream)
        for line in lines:
            terminal.print(styled(line), soft_wrap=True)
        return True
    return _put(stream, _joined(f"{plain(line)}\n" for line in lines))


def _joined(texts: Iterable[str]) -> Iterator[str]:
    """Chunks to write, each of a few lines: fewer if they are long, since a payload may have 1 MiB."""
    return map("".join, by_weight(texts, len, 50))


def show(lines: Iterable[Line]) -> bool:
    """Data, to stdout. Returns whether anyone still reads it."""
    return _write(sys.stdout, lines)


def say(*lines: Line) -> None:
    """Prompts, progress and hints, to stderr."""
    _write(sys.stderr, lines)


def hint(text: str) -> None:
    say(*((line, DIM) for line in wrapped(on_store(text))))


def fail(message: str) -> None:
    text = f"Error: {on_store(redact(message))}"
    if width():  # wrap between words, and give a command a line of its own, so that it can be copied whole
        lines = text.replace(": seqctl ", ":\n  seqctl ").split("\n")
        text = "\n".join(line if line.startswith(" ") else "\n".join(wrapped(line)) for line in lines)
    first, *rest = text.split("\n")
    say([("Error:", BAD), first.removeprefix("Error:")], *rest)


def show_json(value: Any) -> bool:
    return _put(sys.stdout, [json.dumps(value) + "\n"])  # ASCII only, so it cannot steer a terminal either


def show_json_array(items: Iterable[Any]) -> None:
    """One array, with an item on each line, written as the items come."""
    separator = "["

    def texts() -> Iterator[str]:
        nonlocal separator
        for item in items:
            yield separator + json.dumps(item)
            separator = ",\n "
        yield "[]\n" if separator == "[" else "]\n"

    _put(sys.stdout, _joined(texts()))


def width() -> int | None:
    """None when piped: nothing is then cut or wrapped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def wrapped(text: str, indent: str = "", first: str | None = None) -> list[str]:
    import textwrap

    first = indent if first is None else first
    if (columns := width()) is None:
        return [first + text]
    options: Any = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(
        printable(text), columns - 1, initial_indent=first, subsequent_indent=indent, **options
    )


def _cells(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _cut(text: str, cells: int, *, is_error: bool = False) -> str:
    if _cells(text) <= cells:
        return text
    from rich.cells import set_cell_size

    from seqctl.policy.causes import HTTP_ERROR

    # An HTTP status is what tells two errors apart, so if it would be cut off, the start goes instead.
    status = HTTP_ERROR.search(text, 0, 1000) if is_error else None
    if status and _cells(text[: status.end()]) >= cells >= 12:
        return _cut("…" + text[max(status.start(), status.end() - cells // 2) :], cells)
    return set_cell_size(text[:cells], cells - 1) + "…"


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[Span]],
    *,
    right: Collection[str] = (),
    cut: Collection[str] = (),
    spare: Sequence[str] = (),
) -> Iterator[Line]:
    """Aligned columns, measured on the first rows.

    To fit a terminal, the columns in `spare` are left out, first to last, and those in `cut` shrink.
    """
    escaped = (_spans(list(row)) for row in chain([[(header, TITLE) for header in headers]], rows))
    first = next(by_weight(escaped, lambda row: sum(len(text) for text, _ in row), _MEASURED_ROWS))
    widths = [max(_cells(row[index][0]) for row in first) for index in range(len(headers))]
    columns, kept = width(), list(range(len(headers)))
    for header in spare if columns else ():
        if header in headers and sum(widths[i] + len(_GAP) for i in kept) - len(_GAP) > (columns or 0):
            kept.remove(headers.index(header))
    flexible = [index for index in kept if headers[index] in cut]
    room = (columns or 0) - sum(widths[i] for i in kept if i not in flexible) - len(_GAP) * (len(kept) - 1)
    for left, index in zip(
        range(len(flexible), 0, -1), sorted(flexible, key=widths.__getitem__), strict=True
    ):
        widths[index] = min(widths[index], max(8, room // left) if columns else 60)
        room -= widths[index]
    for row in chain(first, escaped):
        line: list[Span] = []
        for index in kept:
            text, style = row[index]
            if columns and index in flexible:
                text = _cut(text, widths[index], is_error=bool(_ERROR_COLUMN.search(headers[index])))
            padding = " " * (widths[index] - _cells(text))
            line += (
                [padding, (text, style), _GAP] if headers[index] in right else [(text, style), padding + _GAP]
            )
        yield line


def fields(pairs: Iterable[tuple[str, Span | None]]) -> list[Line]:
    """Labelled values, without those that are None."""
    present = [(label, value) for label, value in pairs if value is not None]
    size = max(len(label) for label, _ in present) + 2
    return [[(label.ljust(size), TITLE), value] for label, value in present]


def count(number: int, style: str = "") -> Span:
    return (f"{number:,}", style if number else DIM)
