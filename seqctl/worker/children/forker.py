"""The template process: it imports the app once, forks a child for each request, and reports how each one ended."""

import gc
import os
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from fcntl import F_GETFL, fcntl
from typing import NoReturn

from seqctl.errors import SeqctlError
from seqctl.handlers.guardian import kill_group
from seqctl.policy.outcomes import describe
from seqctl.worker.children import wire
from seqctl.worker.children.channel import Channel
from seqctl.worker.children.serving import Loaded, Server, flush_output, load
from seqctl.worker.children.template import STOP_SIGNALS, UNSAFE_TO_FORK
from seqctl.worker.error_reports import mask_error_reports
from seqctl.worker.process import ignoring_stop_signals


def main(descriptor: int) -> NoReturn:
    control = Channel(descriptor)
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):
            stream.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    mask_error_reports()
    try:
        # systemd sends SIGTERM to every process of a service, but only the worker may decide when a child ends.
        with ignoring_stop_signals(), suppress(EOFError, ConnectionError):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            origin, import_first = control.receive()
            loaded, problem = _import(origin) if import_first else (None, None)
            with ignoring_stop_signals():  # again, as the app may have set its own
                control.send(problem)
                if not problem:
                    _Forker(control.socket, origin, loaded).run()
    except BaseException:
        traceback.print_exc()
    flush_output()
    os._exit(0)


def _try_loading(origin: bytes) -> tuple[Loaded | None, str | None]:
    try:
        return load(origin), None
    except SeqctlError as error:
        return None, str(error)
    except BaseException as error:
        return None, f"Importing the app in a new process raised {describe(error)}"


def _import(origin: bytes) -> tuple[Loaded | None, str | None]:
    """A fork would lose the threads that the import started, and share the connections that it opened."""
    import uvloop  # noqa: F401 - once here, and not in every child

    before = _open_descriptors()
    loaded, problem = _try_loading(origin)
    if loaded:
        loaded.app.close()
        gc.collect()
        if threading.active_count() > 1 or _open_descriptors() - before:
            return None, UNSAFE_TO_FORK
    gc.freeze()  # so that collections in a child do not copy the pages that it shares
    return loaded, problem


def _open_descriptors() -> set[int]:
    """Files that are only appended to, as logs are, are left out: processes can share those."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if not fcntl(descriptor, F_GETFL) & os.O_APPEND:
                found.add(descriptor)
    return found


class _Forker:
    """A request brings a child's four descriptors. The last gets a line with its pid, then one with its exit code."""

    def __init__(self, control: socket.socket, origin: bytes, loaded: Loaded | None) -> None:
        self._control = control
        self._origin = origin
        self._loaded = loaded  # None if each child imports the app by itself
        self._reports: dict[int, int] = {}  # pid -> descriptor
        self._woken, self._wake = os.pipe()

    def run(self) -> None:
        """Until the worker closes its end."""
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        events = select.poll()
        for descriptor in (self._control.fileno(), self._woken):
            events.register(descriptor, select.POLLIN)
        while True:
            for descriptor, _ in events.poll():
                if descriptor == self._woken:
                    os.read(self._woken, 4096)
                    self._reap()
                elif descriptors := socket.recv_fds(self._control, 1, 4)[1]:
                    self._fork(*descriptors)
                else:
                    return

    def _fork(self, channel: int, control: int, stacks: int, report: int) -> None:
        flush_output()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            if not (pid := os.fork()):
                os.close(report)
                self._become_child(channel, control, stacks)
        except OSError:  # out of memory or processes, which the worker reads from the missing pid
            os.close(report)
        else:
            with suppress(OSError):
                os.setpgid(pid, pid)  # here, so that the group exists before the worker learns of it
            self._reports[pid] = report
            _write_line(report, pid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        for descriptor in (channel, control, stacks):
            os.close(descriptor)

    def _become_child(self, channel_fd: int, control_fd: int, stacks: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for other in (self._control.detach(), self._woken, self._wake, *self._reports.values()):
                os.close(other)
            os.set_inheritable(stacks, False)
            channel, control = Channel(channel_fd), Channel(control_fd)
            with ignoring_stop_signals():
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
                loaded, problem = (self._loaded, None) if self._loaded else _try_loading(self._origin)
                if loaded:
                    Server(channel, control, stacks, loaded).run()
                channel.send(wire.READY, problem)
        except ConnectionError:
            pass  # the worker has gone
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (report := self._reports.pop(ended[0], None)) is not None:
                    kill_group(ended[0])  # whatever its handlers started
                    _write_line(report, os.waitstatus_to_exitcode(ended[1]))
                    os.close(report)


def _write_line(descriptor: int, number: int) -> None:
    with suppress(OSError):
        os.write(descriptor, b"%d\n" % number)
