"""The worker's handle of one child process."""

import os
import select
import signal
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from operator import attrgetter
from time import monotonic
from traceback import StackSummary
from typing import Any

from seqctl.handlers.guardian import Guardian
from seqctl.work.attempt import Attempt
from seqctl.worker.children import wire
from seqctl.worker.children.channel import Channel
from seqctl.worker.children.family import kill_family
from seqctl.worker.children.origin import NoChildError
from seqctl.worker.children.stacks import STACK_SIGNAL, handler_stack

START_WITHIN_S = 300  # importing an app can be slow
SLOW_AFTER_S = 0.01
_TICK_S = 0.05
_KILL_AFTER_S = 0.25  # for a handler to act on its signal
EXIT_WITHIN_S = 0.5
_STACK_WITHIN_S = 0.5


class Child:
    """One thread drives it. Any other may call `interrupt` and `stack`."""

    def __init__(self, channel: int, control: int, stacks: int, report: int, guardian: Guardian) -> None:
        self.handlers: Collection[tuple[str, str]] = ()  # by kind and name
        self.pid = 0
        self._channel = Channel(channel)
        self._control = Channel(control)
        self._stacks = open(stacks, "rb", buffering=0)  # noqa: SIM115 - until `close`
        self._report = open(report, "rb", buffering=0)  # noqa: SIM115
        self._guardian = guardian
        self._sending = threading.Lock()
        self._reading_stacks = threading.Lock()
        self._knows_of_stop = False
        self._gone = False
        os.set_blocking(stacks, False)

    def wait_until_ready(self) -> None:
        problem = "A child process could not be started. The system may be out of memory or processes."
        with suppress(EOFError, OSError, ValueError):
            self.pid = int(self._report.readline())
            self._guardian.watch(self.pid)
            if ready := self._channel.receive(START_WITHIN_S):
                _, problem, *handlers = ready
                if not problem:
                    self.handlers = handlers[0]
                    return
        self.close()
        raise NoChildError(problem)

    def start(self, attempt: Attempt, exhausted_by: BaseException | None) -> bool:
        """Start the attempt, or with `exhausted_by` its hook. False if the child had died while it was idle."""
        fields = wire.own_fields(attempt) | {"row": attempt.row, "deadline": attempt.deadline}
        key = attempt.handler.kind.name, attempt.handler.name
        self._tell_of_stop(attempt)
        cause = None if exhausted_by is None else wire.PackedError.of(exhausted_by)
        try:
            self._channel.send(type(attempt), key, fields, cause)
        except OSError:
            return False
        return True

    def wait(self, attempt: Attempt, on_slow: Callable[[], None]) -> wire.Ending | None:
        """Serve the child's calls until the attempt ends. None if the child died first."""
        timeout_s = SLOW_AFTER_S
        while True:
            try:
                message = self._channel.receive(timeout_s)
            except (EOFError, OSError):
                return None
            if message and message[0] == wire.ENDED:
                return wire.Ending(*message[1:])
            if message:
                self._serve(attempt, message[0] == wire.CALL, *message[1:])
            if monotonic() - attempt.started_at >= SLOW_AFTER_S:
                timeout_s = _TICK_S
                on_slow()
                self._tell_of_stop(attempt)

    def _serve(self, attempt: Attempt, answer: bool, path: str, arguments: Any, named: Any) -> None:
        result = error = None
        try:
            result = attrgetter(path)(attempt)(*arguments, **named)
        except Exception as raised:
            error = wire.PackedError.of(raised)
        if answer:
            self._send(wire.ANSWER, result, error)

    def _tell_of_stop(self, attempt: Attempt) -> None:
        if not self._knows_of_stop and attempt.handler.is_stopping():
            self._knows_of_stop = self._send(wire.STOPPING)

    def _send(self, *message: Any) -> bool:
        try:
            with self._sending:
                self._control.send(*message)
        except OSError:
            return False
        return True

    def interrupt(self, *, kill: bool) -> None:
        """Tell the handler to stop and, with `kill`, kill the child a moment later. It waits for neither."""
        # Each on its own thread, because a send can block until the kill.
        self._after(0, lambda: self._send(wire.ABORT, kill))
        if kill:
            self._after(_KILL_AFTER_S, self._kill)

    def _after(self, delay_s: float, action: Callable[[], object]) -> None:
        timer = threading.Timer(delay_s, action)
        timer.name, timer.daemon = "seqctl-kill", True
        try:
            timer.start()
        except RuntimeError:  # out of threads
            self._kill()

    def _kill(self) -> None:
        if self.pid and not self._gone:
            kill_family(self.pid)

    def stack(self) -> StackSummary | None:
        """Where its handler is now."""
        give_up_at, dump = monotonic() + _STACK_WITHIN_S, b""
        with self._reading_stacks, suppress(OSError, ValueError):  # it may end meanwhile
            self._stacks.read()  # the rest of an earlier answer
            os.kill(self.pid, STACK_SIGNAL)
            events = select.poll()
            events.register(self._stacks, select.POLLIN)
            while monotonic() < give_up_at:
                if events.poll(_TICK_S * 1000):
                    dump += self._stacks.read() or b""
                elif found := handler_stack(dump):
                    return found
        return None

    def last_stack(self) -> StackSummary | None:
        """Where its handler was when it crashed, if it could say."""
        with self._reading_stacks, suppress(OSError):
            return handler_stack((self._stacks.read() or b"").partition(b"Fatal Python error")[2])
        return None

    def close(self, *, at_once: bool = False) -> str:
        """End the child and all that it started, and wait for that. Returns how it ended, as in "exited with 1"."""
        self._channel.close()
        with self._sending:
            self._control.close()
        report = select.poll()
        report.register(self._report, select.POLLIN)
        if at_once or not report.poll(EXIT_WITHIN_S * 1000):
            self._kill()
        line = b""
        with suppress(OSError):
            line = self._report.readline()
        if not line:  # the template has died, so nobody else will do this
            self._kill()
        self._gone = True
        if self.pid:
            self._guardian.forget(self.pid)
        self._report.close()
        with self._reading_stacks:
            self._stacks.close()
        return _describe_exit(int(line)) if line else "ended for an unknown reason"


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL (out of memory?)"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name} ({signal.strsignal(-code)})"
