"""Getting a new payload for `jobs edit` and `dead edit`, without ever losing what the user typed."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from seqctl.cli import inputs, output
from seqctl.cli.advice import on_store
from seqctl.errors import InvalidInputError, SeqctlError
from seqctl.policy import payloads
from seqctl.records import Record

NewPayload = Annotated[
    str | None,
    typer.Argument(metavar="PAYLOAD", help="JSON, or - to read it from stdin. Default: open $EDITOR."),
]


def _editor() -> list[str]:
    name = os.environ.get("VISUAL") or os.environ.get("EDITOR") or ("vi" if sys.stdin.isatty() else "")
    try:
        command = shlex.split(name)
    except ValueError:
        command = [name]
    if not command:
        raise InvalidInputError(
            "There is no terminal to edit on. Give the payload, or - to read it from stdin."
        )
    if not shutil.which(command[0]):
        raise InvalidInputError(f"The editor {command[0]!r} was not found. Set EDITOR, or give the payload.")
    return command


def _indented(raw: bytes) -> bytes:
    try:
        return msgspec.json.format(raw) + b"\n"
    except (ValueError, RecursionError):  # a corrupt payload is shown as it is
        return raw


def _run(command: list[str]) -> int:
    """Ctrl-C belongs to the editor while it runs. Unlike an ignored signal, a handler is not inherited."""
    previous = signal.signal(signal.SIGINT, lambda number, frame: None)
    try:
        return subprocess.run(command, check=False).returncode
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def new_payload(
    record: Record, given: str | None, command: str, then: Sequence[str], *, allow_nul: bool
) -> Iterator[bytes]:
    """The payload for the block to store. If that fails, the edited text stays in a file, and the user is told.

    `then` is the flags of the edit that the suggested command must repeat.
    """
    if given is not None:
        yield payloads.encode(inputs.one_payload(given), allow_nul=allow_nul)
        return
    editor, before = _editor(), _indented(record.raw)
    descriptor, name = tempfile.mkstemp(".json", "seqctl-edit-")
    with open(descriptor, "wb") as file:
        file.write(before)
    path, after = Path(name), before
    try:
        code = _run([*editor, name])
        after = path.read_bytes() if path.exists() else before
        if code:
            raise SeqctlError(f"The editor ended with status {code}, so nothing changed.")
        if after == before:
            raise SeqctlError("The payload was not edited, so nothing changed.")
        yield payloads.encode(payloads.parse_typed(after.removeprefix(b"\xef\xbb\xbf")), allow_nul=allow_nul)
    except BaseException:
        if after == before and path.exists() and path.read_bytes() == before:
            path.unlink()
        elif path.exists():
            again = on_store(shlex.join(["seqctl", command, "edit", record.id, "-", *then]))
            output.say(
                f"Your edit is kept in {name}. To store that file:",
                (f"  {again} < {shlex.quote(name)}", output.COMMAND),
            )
        raise
    path.unlink()


@contextmanager
def after_edit(what: str) -> Iterator[None]:
    """For the retry that follows an edit, whose errors would otherwise suggest that the edit failed too."""
    try:
        yield
    except SeqctlError:
        output.say(f"Edited {what}, but it is not queued again:")
        raise
