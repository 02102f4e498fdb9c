"""Payloads, files and ids from the command line."""

import select
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import IO, Annotated, Any

import typer

from seqctl.admin import jsonlines
from seqctl.admin.spool import spooled
from seqctl.cli import flags, output
from seqctl.cli.progress import run_batches
from seqctl.db.file_loads import Batches, FileLoad
from seqctl.errors import InvalidInputError, StoreError
from seqctl.policy import payloads
from seqctl.policy.text import plural
from seqctl.policy.units import parse_duration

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
def opened(name: str) -> Iterator[tuple[IO[bytes], str]]:
    """A file, or stdin for `-`, and what to call it in messages."""
    try:
        file: Any = nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb")  # noqa: SIM115
    except OSError as error:
        raise InvalidInputError(f"Cannot read {name}: {error.strerror}.") from None
    with file as stream:
        yield stream, "stdin" if name == "-" else name


def one_payload(text: str) -> Any:
    if text == "-":
        raw = sys.stdin.buffer.read(jsonlines.MAX_LINE_BYTES + 1)
        if len(raw) > jsonlines.MAX_LINE_BYTES:
            raise InvalidInputError(
                "The payload is over the limit of 1 MiB. For many payloads, use --file -."
            )
        return payloads.parse_typed(raw.removeprefix(b"\xef\xbb\xbf"))
    try:
        return payloads.parse_typed(text)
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
    store: Callable[[bytes], str],
    load: Callable[[Batches], FileLoad],
    *,
    allow_nul: bool,
) -> None:
    """Store the argument and print its id, or store a whole file and print the count."""
    if file is None:
        if payload is None and _stdin_has_data():
            raise InvalidInputError(
                "Something is on stdin. Add - to make it the payload, or --file - for many."
            )
        value = {} if payload is None else one_payload(payload)
        id = store(payloads.encode(value, allow_nul=allow_nul))
        output.show_json({"id": id}) if flags.given.json else output.show([id])
        return
    if payload is not None:
        raise InvalidInputError("Give a payload or --file, not both.")
    encode = partial(payloads.encode, allow_nul=allow_nul)
    with opened(file) as (stream, name), spooled(jsonlines.read_batches(stream, name, encode)) as batches:
        _store_file(noun, batches.total, load(batches))


def _store_file(noun: str, total: int, load: FileLoad) -> None:
    run_batches("Storing", total, load.run(), lambda: load.if_stopped)
    output.show_json({"count": total}) if flags.given.json else output.show(
        [f"Stored {plural(total, noun)}."]
    )
    if others := total - load.stored:
        output.hint(
            f"{others:,} of them by another run of this file, which was interrupted or ran beside this one."
        )
    try:
        load.finish()
    except StoreError as error:  # failing here would invite a second run, which might send it all again
        output.hint(f"{error} Everything is stored, but the next run of this file may add nothing.")
