"""Doing an init's duties when seqctl is a container's first process, or a subreaper.

Such a process inherits every orphan and must wait for it, or zombies pile up. A worker cannot do that itself:
waiting for any child would take exit codes away from the handlers that started those children. So the process
forks, and the parent does nothing but reap and pass signals on.
"""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

_PR_SET_PDEATHSIG, _PR_GET_CHILD_SUBREAPER = 1, 37
_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_LINGER_S = 1  # for the last output of a child that was killed: a container ends with its first process


def adopts_orphans() -> bool:
    if sys.platform != "linux":
        return False
    is_subreaper = ctypes.c_int()
    ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper))
    return os.getpid() == 1 or bool(is_subreaper.value)


def fork_under_reaper() -> None:
    """Return in a child. The calling process stays behind as its parent, and exits with its exit code."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
    if child := os.fork():
        _reap(child)
    os.setsid()  # or Ctrl-C would arrive twice: from the terminal, and passed on
    # Killing the parent kills both.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reap(child: int) -> NoReturn:
    while True:
        if (number := signal.sigwait({*_FORWARDED, signal.SIGCHLD})) != signal.SIGCHLD:
            os.kill(child, number)
        elif (code := _collect_exit_codes().get(child)) is not None:
            break
    give_up_at = time.monotonic() + _LINGER_S
    with suppress(ChildProcessError):  # no process is left
        while time.monotonic() < give_up_at:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.01)
    os._exit(code if code >= 0 else 128 - code)


def _collect_exit_codes() -> dict[int, int]:
    """Reap the children that have ended, and return their exit codes by pid."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes
