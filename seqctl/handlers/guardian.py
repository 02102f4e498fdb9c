"""A small process that kills process groups when their owner dies, even by SIGKILL.

Run as a script, it reads a line for each group that starts (its id) or ends (its id, negated). The end of its
input means that the owner has gone. It imports only the standard library.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress


def kill_group(group: int, number: int = signal.SIGKILL) -> bool:
    """Returns whether the group exists."""
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


class Guardian:
    """Safe across threads. The groups get `timeout_s` to end by themselves."""

    def __init__(self, timeout_s: float = 0) -> None:
        self._command = [sys.executable, "-I", "-S", __file__, str(timeout_s)]
        self._process: subprocess.Popen[bytes] | None = None
        self._groups: set[int] = set()
        self._lock = threading.Lock()

    def watch(self, group: int) -> None:
        with self._lock:
            self._groups.add(group)
            if not self._tell(group):  # it has not been started, or someone has killed it
                self._end()
                self._process = subprocess.Popen(
                    self._command, 0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
                )
                for known in self._groups:
                    self._tell(known)

    def forget(self, group: int) -> None:
        with self._lock:
            self._groups.discard(group)
            self._tell(-group)

    def _tell(self, number: int) -> bool:
        with suppress(BrokenPipeError):
            return bool(self._process and self._process.stdin and self._process.stdin.write(b"%d\n" % number))
        return False

    def _end(self) -> None:
        if self._process:
            self._process.communicate()
            self._process = None

    def close(self) -> None:
        """Kill the groups that are left."""
        with self._lock:
            self._end()


def _guard(timeout_s: float) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups = set()
    for group in map(int, sys.stdin.buffer):
        if group > 0:
            groups.add(group)
        else:
            groups.discard(-group)
    kill_at = time.monotonic() + timeout_s
    while groups and time.monotonic() < kill_at:
        time.sleep(0.05)
        groups = {group for group in groups if kill_group(group, 0)}
    for group in groups:
        kill_group(group)


if __name__ == "__main__":
    _guard(float(sys.argv[1]))
