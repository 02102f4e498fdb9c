"""Reading JSON Lines as people save them, so that a bad line is found before anything is stored."""

import codecs
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any, TypeVar

from seqctl.db.batches import by_weight
from seqctl.errors import InvalidInputError
from seqctl.policy import payloads

T = TypeVar("T")

MAX_LINE_BYTES = 8 << 20  # a payload at its limit, with every character escaped, and its history


def _lines(file: IO[bytes], name: str) -> Iterator[tuple[int, bytes]]:
    lines = iter(partial(file.readline, MAX_LINE_BYTES), b"")
    first = next(lines, b"")
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in first[:4]:
        raise InvalidInputError(f"{name} is UTF-16 or binary. Save it with the encoding UTF-8.")
    for number, line in enumerate(chain([first], lines), 1):
        if len(line) == MAX_LINE_BYTES:
            raise InvalidInputError(f"{name}, line {number}: over 8 MiB. Write one JSON value on each line.")
        if line := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, line


def _explain(line: bytes, error: Exception) -> str:
    try:
        line.decode()
    except UnicodeDecodeError:
        return "Not UTF-8 text. Save the file with the encoding UTF-8."
    if b"\r" in line:
        return "Its lines end in a bare carriage return. Save the file with LF or CRLF line endings."
    if line in (b"[", b"{") or line.endswith(b","):
        return "This is one JSON document over many lines. Write one value on each line: jq -c '.[]' does."
    return str(error)


def _parsed(file: IO[bytes], name: str, parse: Callable[[Any], T]) -> Iterator[tuple[T, int]]:
    seen, value = 0, None
    for number, line in _lines(file, name):
        seen += 1
        try:
            value = payloads.parse_typed(line)
            yield parse(value), len(line)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"{name}, line {number}: {_explain(line, error)} Nothing was stored."
            ) from None
    if seen == 1 and isinstance(value, list):
        raise InvalidInputError(
            f"{name} holds one JSON array, which could be one payload or many. Write one value on each line "
            "(jq -c '.[]' does), or pass a single payload as an argument. Nothing was stored."
        )


def read_batches(file: IO[bytes], name: str, parse: Callable[[Any], T]) -> Iterator[list[T]]:
    """The parsed lines. A bad one raises when it is reached, so spool them all before storing any."""
    for batch in by_weight(_parsed(file, name, parse), lambda pair: pair[1], 2000):
        yield [item for item, _ in batch]
