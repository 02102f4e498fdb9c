"""Payloads, files and ids from the command line."""

import select
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import IO, Annotated, Any, TypeVar

import typer

from seqctl.admin import jsonlines
from seqctl.cli import flags, output
from seqctl.cli.progress import progress
from seqctl.errors import InvalidInputError
from seqctl.policy import payloads
from seqctl.policy.text import plural
from seqctl.policy.units import parse_duration

T = TypeVar("T")

Payload = Annotated[str | None, typer.Argument(metavar="PAYLOAD", help="JSON, or - to read it from stdin.")]
File = Annotated[
    str | None, typer.Option(metavar="F", help="JSON Lines, a payload on each line; - is stdin.")
]
Delay = Annotated[str | None, typer.Option(metavar="D", help="Wait this long first, such as 90s or 1h30m.")]


def duration(text: str | None) -> float | None:
    return None if text is None else parse_duration(text)


def read_ids(given: Sequence[str]) -> list[str]:
    """`-` stands for the ids on stdin, which may be in quotes as jq prints them."""
    ids = [id.strip() for id in given if id != "-"]
    if "-" in given:
        piped = [word.strip('"\ufeff') for line in sys.stdin for word in line.split()]
        if not piped:
            raise InvalidInputError("There are no ids on stdin, so nothing was done.")
        ids += piped
    return ids


@contextmanager
def checked_file(name: str, parse: Callable[[Any], T]) -> Iterator[tuple[int, Iterator[list[T]]]]:
    try:
        file: Any = nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb")  # noqa: SIM115
    except OSError as error:
        raise InvalidInputError(f"Cannot read {name}: {error.strerror}.") from None
    stream: IO[bytes]
    with file as stream, jsonlines.checked(stream, "stdin" if name == "-" else name, parse) as found:
        yield found


def _one_payload(text: str) -> Any:
    if text == "-":
        raw = sys.stdin.buffer.read(jsonlines.MAX_LINE_BYTES + 1)
        if len(raw) > jsonlines.MAX_LINE_BYTES:
            raise InvalidInputError(
                "The payload is over the limit of 1 MiB. For many payloads, use --file -."
            )
        return payloads.parse(raw.removeprefix(b"\xef\xbb\xbf"))
    try:
        return payloads.parse(text)
    except InvalidInputError as error:
        advice = """ Quote it for the shell, like '{"n": 7}' or '"text"'.""" if "JSON:" in str(error) else ""
        raise InvalidInputError(f"{error}{advice}") from None


def _stdin_has_data() -> bool:
    try:
        waiting = not sys.stdin.isatty() and select.select([sys.stdin], [], [], 0)[0]
    except (OSError, ValueError, AttributeError):  # there is no stdin
        return False
    return bool(waiting and sys.stdin.buffer.read(1))


def store_payloads(
    noun: str,
    payload: str | None,
    file: str | None,
    store: Callable[[list[bytes]], list[str]],
    *,
    allow_nul: bool,
) -> None:
    """Store the argument and print its id, or store a whole file and print the count."""
    if file is None:
        if payload is None and _stdin_has_data():
            raise InvalidInputError(
                "Something is on stdin. Add - to make it the payload, or --file - for many."
            )
        value = {} if payload is None else _one_payload(payload)
        (id,) = store([payloads.encode(value, allow_nul=allow_nul)])
        output.show_json({"id": id}) if flags.given.json else output.show([id])
        return
    if payload is not None:
        raise InvalidInputError("Give a payload or --file, not both.")
    with (
        checked_file(file, lambda value: payloads.encode(value, allow_nul=allow_nul)) as (total, batches),
        progress("Storing", total, "Those are stored; the later lines are not.") as advance,
    ):
        for batch in batches:
            advance(len(store(batch)))
    output.show_json({"count": total}) if flags.given.json else output.show(
        [f"Stored {plural(total, noun)}."]
    )
