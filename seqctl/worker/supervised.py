"""The child's side of `--processes`: telling the supervisor that this worker is alive."""

import os
import socket

from seqctl.worker.worker import Worker

LINE_VARIABLE = "SEQCTL_SUPERVISOR_FD"
ALIVE, DRAINED = b".", b"!"

_ORPHAN_GRACE_S = 1  # how long running work may take to finish once the supervisor has been killed


def report_to_supervisor(worker: Worker) -> None:
    """In a child: send a byte on every tick, and stop when nobody is there to take it."""
    if descriptor := os.environ.pop(LINE_VARIABLE, None):
        line = socket.socket(fileno=int(descriptor))
        line.set_inheritable(False)
        line.setblocking(False)

        def say(word: bytes) -> None:
            try:
                line.send(word)
            except BlockingIOError:
                pass
            except OSError:
                worker.stop(_ORPHAN_GRACE_S)
                worker.on_tick = lambda: None

        worker.on_tick = lambda: say(ALIVE)
        worker.on_start.append(worker.on_tick)
        worker.cleanups.insert(0, lambda: say(DRAINED if worker.drained else ALIVE))
        # systemd signals every process of a service, so one SIGTERM arrives twice: from it, and passed on.
        worker.second_signal_exits = False
