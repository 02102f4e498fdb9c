"""The worker's side of the template process: starting it, and asking it for children."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cached_property

from seqctl.handlers.guardian import Guardian, kill_group
from seqctl.policy.outcomes import describe
from seqctl.worker.children import bootstrap
from seqctl.worker.children.channel import Channel
from seqctl.worker.children.child import START_WITHIN_S, Child
from seqctl.worker.children.origin import NoChildError, Origin

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
UNSAFE_TO_FORK = "unsafe to fork"  # the template's answer, in place of a problem


class Template:
    """Started on first use, and again if it has died. Safe across threads."""

    def __init__(self, find_origin: Callable[[], Origin]) -> None:
        self._find_origin = find_origin
        self._path, self._folder = sys.path[:], None  # as they are now, since a handler may change them
        with suppress(OSError):  # the folder has been deleted
            self._folder = os.getcwd()
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._imports_first = True
        self._closed = False
        self._guardian = Guardian()  # kills the template and the children if the worker dies

    @cached_property
    def origin(self) -> bytes:
        """Raises NoChildError if it is plain, without trying, that no child can be made."""
        return pickle.dumps(self._find_origin())

    def new_child(self) -> Child:
        """A child that is ready for work. Raises NoChildError."""
        try:
            with self._lock:
                child = self._fork()
            child.wait_until_ready()
        except NoChildError:
            raise
        except Exception as error:
            raise NoChildError(f"A child process could not be started: {describe(error)}") from None
        return child

    def _fork(self) -> Child:
        if self._closed:
            raise NoChildError("The worker has stopped.")
        if not self._process or self._process.poll() is not None:
            self._start()
        assert self._control is not None
        with ExitStack() as theirs, ExitStack() as ours:
            pairs = []
            for _ in range(4):
                pairs.append(pair := socket.socketpair())
                ours.enter_context(pair[0])
                theirs.enter_context(pair[1]).setblocking(True)  # whatever the app's default timeout
                pair[0].setblocking(True)
            socket.send_fds(self._control, [b"."], [end.fileno() for _, end in pairs])
            channel, control, stacks, report = (end.detach() for end, _ in pairs)
        return Child(channel, control, stacks, report, self._guardian)

    def _start(self) -> None:
        self._end()
        self._control, theirs = socket.socketpair()
        # It inherits the mask, so a stop signal cannot end it while Python is still starting.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for end in (self._control, theirs):
                end.setblocking(True)
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-P", bootstrap.__file__, str(theirs.fileno())],
                cwd=self._folder,
                env=os.environ | {bootstrap.PATH_VARIABLE: json.dumps([*map(str, self._path)])},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self._guardian.watch(self._process.pid)
        problem = self._import_app(self._control)
        if problem == UNSAFE_TO_FORK:
            self._imports_first = False
            self._start()
        elif problem:
            self._end()
            raise NoChildError(problem)

    def _import_app(self, control: socket.socket) -> str | None:
        """Returns what went wrong."""
        with closing(Channel(os.dup(control.fileno()))) as channel, suppress(EOFError, OSError):
            channel.send(self.origin, self._imports_first)
            if not (answer := channel.receive(START_WITHIN_S)):
                return f"Importing the app in a new process took more than {START_WITHIN_S} s."
            problem: str | None = answer[0]
            return problem
        return "A new process ended while it imported the app. Its output is above."

    def _end(self) -> None:
        if self._control:
            self._control.close()
        if process := self._process:
            if process.poll() is None:
                kill_group(process.pid)
                process.wait()
            self._guardian.forget(process.pid)
        self._process = self._control = None

    def close(self) -> None:
        """Kill the template, and any child that is left."""
        self._closed = True
        if process := self._process:
            process.kill()  # ends the wait of a thread that is starting it
        with self._lock:
            self._end()
            self._guardian.close()
