"""A command as a handler: the payload on stdin, and the outcome as its exit code."""

import os
import re
import select
import shutil
import signal
import subprocess
from functools import partial
from time import monotonic, sleep
from typing import IO, cast

from seqctl.errors import InvalidInputError, NonRetryableError
from seqctl.handlers.guardian import Guardian, kill_group
from seqctl.policy.outcomes import RELEASED, Outcome, PlainError
from seqctl.policy.text import redact
from seqctl.work.context import Work, attempt_of

GIVE_UP = 65  # EX_DATAERR; 0 is done, and any other code or a signal is retried

_TAIL_CHARS = 1500
_KEPT_BYTES = 8192  # more than the tail, so that no secret is cut in two before it is masked
_LOOK_MS = 100
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_STOP_NOTICE_S = 1  # how much later than its command the worker may learn of a signal that was sent to both
_PRIVATE = (b"SEQ_ADMIN_", b"SEQCTL_SUPERVISOR_")
_PLAIN_WORDS = re.compile(r"[\w./-]+( +[\w./:@,=+-]+)*")
_SHELL_WORDS = {"exit", "cd", "exec", "read", "eval", "set", "command", "."}


class _RefusedError(NonRetryableError, PlainError):
    pass


class ExecHandler:
    def __init__(self, command: str) -> None:
        self._argv = ["/bin/sh", "-c", command]
        words = command.split()
        if _PLAIN_WORDS.fullmatch(command) and words[0] not in _SHELL_WORDS:  # run it without a shell
            if not (program := shutil.which(words[0])):
                raise InvalidInputError(
                    f"The command {words[0]!r} is not found from {os.getcwd()}, or is not executable."
                )
            with open(program, "rb") if os.access(program, os.R_OK) else open(os.devnull, "rb") as file:
                if file.read(4).startswith((b"#!", b"\x7fELF")):
                    self._argv = [os.path.abspath(program), *words[1:]]
        self._environment = {k: v for k, v in os.environb.items() if not k.startswith(_PRIVATE)}
        self._guardian = Guardian()

    def handle(self, work: Work) -> Outcome | None:
        attempt = attempt_of(work)
        row = attempt.row
        about = {"ID": row.id, "ATTEMPT": str(row.attempt), "QUEUE": row.queue, "NAME": attempt.handler.name}
        environment = self._environment | {f"SEQCTL_{k}".encode(): v.encode() for k, v in about.items()}
        with subprocess.Popen(
            self._argv,
            bufsize=0,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        ) as process:
            kill = attempt.on_abort = partial(kill_group, process.pid)
            try:
                self._guardian.watch(process.pid)
                if attempt.aborted:
                    kill()
                tail = _feed_and_read(process, row.raw + b"\n")
                code = process.wait()
            except BaseException:
                kill()
                raise
            finally:
                attempt.on_abort = None
                self._guardian.forget(process.pid)
        if _ended_by_shutdown(code, work):
            return RELEASED
        if code:
            how = f"exit {code}" if code > 0 else f"signal {-code} ({signal.strsignal(-code)})"
            lines = redact(tail.decode(errors="replace")).strip()[-_TAIL_CHARS:].splitlines()
            text = "\n".join([f"{how}: {lines[-1]}" if lines else how, *(lines if len(lines) > 1 else ())])
            raise _RefusedError(text) if code == GIVE_UP else PlainError(text)
        return None

    def close(self) -> None:
        self._guardian.close()


def _ended_by_shutdown(code: int, work: Work) -> bool:
    """Whether the signal that is stopping the worker ended the command too, as a service manager's does."""
    if -code not in _STOP_SIGNALS and code - 128 not in _STOP_SIGNALS:  # a shell reports signal N as 128 + N
        return False
    give_up_at = monotonic() + min(_STOP_NOTICE_S, work.remaining_ms / 2000)
    while not work.stopping and monotonic() < give_up_at:
        sleep(0.01)
    return work.stopping


def _feed_and_read(process: "subprocess.Popen[bytes]", payload: bytes) -> bytes:
    """Write the payload to stdin, and return the tail of stderr.

    `Popen.communicate` would keep all of stderr, and wait for any daemon that the command left holding it.
    """
    stdin, stderr = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stderr)
    os.set_blocking(stdin.fileno(), False)
    events = select.poll()
    events.register(stdin, select.POLLOUT)
    events.register(stderr, select.POLLIN)
    unsent, tail = memoryview(payload), b""
    look_at, exited = monotonic() + _LOOK_MS / 1000, False
    while not (exited or (stdin.closed and stderr.closed)):
        exited = monotonic() > look_at and process.poll() is not None  # then one last read
        ready = events.poll(0 if exited else _LOOK_MS)
        for descriptor, _ in ready:
            if not stderr.closed and descriptor == stderr.fileno():
                tail = (tail + (chunk := os.read(descriptor, 65536)))[-_KEPT_BYTES:]
                finished = None if chunk else stderr
            else:
                try:
                    unsent = unsent[os.write(descriptor, unsent) :]
                except BrokenPipeError:  # it does not want the payload
                    unsent = unsent[:0]
                finished = None if unsent else stdin
            if finished:
                events.unregister(descriptor)
                finished.close()
    return tail
