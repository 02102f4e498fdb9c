"""Several worker processes, restarted when they die or stop answering."""

import os
import select
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from time import monotonic

from seqctl.handlers.guardian import Guardian, kill_group
from seqctl.worker.log import Log
from seqctl.worker.process import taking_signals
from seqctl.worker.supervised import DRAINED, SOCKET_VARIABLE, WAITING

_START_WITHIN_S = 300  # importing an app can be slow
_HEALTHY_AFTER_S = 10
_MAX_RESTART_DELAY_S = 30
_EXIT_WITHIN_S = 8  # after the grace
_ORPHAN_EXIT_S = 4  # how long a child may outlive a supervisor that was killed
_USAGE = 2


@dataclass
class _Child:
    process: "subprocess.Popen[bytes] | None" = None
    channel: socket.socket | None = None
    started_at: float = 0.0
    answer_by: float = 0.0
    restart_at: float = 0.0
    quick_deaths: int = 0
    working: bool = False
    drained: bool = False  # it said that no work is left; exit code 0 could be a handler's os._exit(0)
    finished: bool = False


class Supervisor:
    def __init__(
        self,
        command: Sequence[str],
        count: int,
        log: Log,
        *,
        stdout: int | None,
        silent_s: float,
        grace_s: float,
        draining: bool,
    ) -> None:
        self._command = command
        self._stdout = stdout
        self._children = [_Child() for _ in range(count)]
        self._log = log
        self._silent_s = silent_s
        self._grace_s = grace_s
        self._draining = draining
        self._signals = 0
        self._kill_at = float("inf")
        self._ever_worked = False
        self._exit_code = 0
        self._guardian = Guardian(_ORPHAN_EXIT_S)

    def last_error(self) -> str | None:
        """Why no work is being taken; None when it is."""
        if self._stopping:
            return "It is stopping."
        return None if any(child.working for child in self._children) else "No worker process is working."

    def run(self) -> int:
        """Returns the exit code: zero only if every child's last end was clean."""
        looked_at = monotonic()
        with taking_signals(self._on_signal), closing(self._guardian):
            while not all(child.finished for child in self._children):
                away_s = (now := monotonic()) - looked_at
                looked_at = now
                for child in self._children:
                    if away_s > 1:  # this process was suspended; so may the child have been
                        child.answer_by += away_s
                    self._tend(child, now)
                channels = {child.channel: child for child in self._children if child.channel}
                for channel in select.select(list(channels), [], [], 0.1)[0]:
                    self._listen(channels[channel], channel)
        return 130 if self._signals > 1 else self._exit_code

    def _on_signal(self) -> None:
        self._signals += 1
        self._stop(0 if self._signals > 1 else self._grace_s + _EXIT_WITHIN_S)

    def _stop(self, within_s: float) -> None:
        self._kill_at = min(self._kill_at, monotonic() + within_s)
        for child in self._children:
            if child.process:
                child.process.terminate()

    @property
    def _stopping(self) -> bool:
        return self._kill_at < float("inf")

    def _listen(self, child: _Child, channel: socket.socket) -> None:
        with suppress(ConnectionError, BlockingIOError):
            if words := channel.recv(1 << 16):
                child.drained |= DRAINED in words
                child.working = not words.endswith(WAITING)
                self._ever_worked |= child.working
                child.answer_by = monotonic() + (self._silent_s if child.working else _START_WITHIN_S)
                return
        channel.close()
        child.channel = None

    def _tend(self, child: _Child, now: float) -> None:
        if child.process is None:
            if self._stopping and not child.finished:
                child.finished = True
                self._exit_code = self._exit_code or int(bool(child.restart_at))
            if not child.finished and now >= child.restart_at:
                self._spawn(child)
        elif (code := child.process.poll()) is not None:
            self._ended(child, child.process.pid, code)
        elif now > min(child.answer_by, self._kill_at):
            if now < self._kill_at:
                self._log.note(
                    "stuck", f"pid {child.process.pid} stopped answering, and is killed", level="error"
                )
            child.answer_by = float("inf")
            child.process.kill()

    def _spawn(self, child: _Child) -> None:
        child.channel, theirs = socket.socketpair()
        child.channel.setblocking(False)  # a handler's own child may keep the other end open
        with theirs:
            # Its own process group, or Ctrl-C would reach it twice: from the terminal, and from us.
            child.process = subprocess.Popen(
                self._command,
                env=os.environ | {SOCKET_VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._stdout,
                process_group=0,
            )
        self._guardian.watch(child.process.pid)
        child.started_at, child.drained = monotonic(), False
        child.answer_by = child.started_at + _START_WITHIN_S
        if self._stopping:  # the signal came while it was being started
            child.process.terminate()

    def _ended(self, child: _Child, pid: int, code: int) -> None:
        kill_group(pid)  # whatever its handlers started
        self._guardian.forget(pid)
        if child.channel:
            self._listen(child, child.channel)
        if child.channel:
            child.channel.close()
        child.process = child.channel = None
        child.working = False
        if self._stopping or (code == 0 and self._draining and child.drained):
            child.finished = True
            if code not in (0, -signal.SIGTERM):  # SIGTERM ends one that had not started working
                self._exit_code = self._exit_code or max(code, 1)
        elif code >= _USAGE and not self._ever_worked:  # bad settings or no store: the child has said which
            self._exit_code = code
            self._stop(self._grace_s)
        else:
            quick = monotonic() - child.started_at < _HEALTHY_AFTER_S
            child.quick_deaths = child.quick_deaths + 1 if quick else 0
            delay_s = min(_MAX_RESTART_DELAY_S, 0.1 * 2 ** min(child.quick_deaths, 10))
            child.restart_at = monotonic() + delay_s
            how = (
                f"exited with {code}"
                if code >= 0
                else f"was ended by signal {-code} ({signal.strsignal(-code)})"
            )
            self._log.note("restart", f"pid {pid} {how}; another starts in {delay_s:g} s", level="error")
