"""The child's side of `--processes`: telling the supervisor that this worker is alive."""

import os
import socket

SOCKET_VARIABLE = "SEQCTL_SUPERVISOR_FD"
WAITING, ALIVE, DRAINED = b"?", b".", b"!"  # it waits for its store; it works; it ended for lack of work
ORPHAN_GRACE_S = 1  # how long running work may take to finish once the supervisor has been killed


class SupervisorLink:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(False)

    @classmethod
    def from_environment(cls) -> "SupervisorLink | None":
        """None unless this process is a supervisor's child. Its own children will not see the variable."""
        descriptor = os.environ.pop(SOCKET_VARIABLE, None)
        return cls(int(descriptor)) if descriptor else None

    def send(self, word: bytes) -> bool:
        """Returns whether the supervisor is still there."""
        try:
            self._socket.send(word)
        except BlockingIOError:
            pass
        except OSError:
            return False
        return True
