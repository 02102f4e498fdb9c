"""Kills the process groups of `exec` handlers when their worker dies, even by SIGKILL.

Run as a script, it reads a line for each group that starts (its id) or ends (its id, negated). The end of its
input means that the worker has gone.
"""

import os
import signal
import sys
from contextlib import suppress

if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups = set()
    for group in map(int, sys.stdin.buffer):
        if group > 0:
            groups.add(group)
        else:
            groups.discard(-group)
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
