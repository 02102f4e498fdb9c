"""One end of a connection between two of a worker's processes. It carries pickled tuples.

`multiprocessing.connection` takes three system calls to wait for a message and read it, and each hands over the GIL.
This takes one, which matters when jobs are short.
"""

import pickle
import socket
import struct
from typing import Any

_HEADER = struct.Struct("Q")  # the length of the pickle that follows
_READ_BYTES = 1 << 16


class Channel:
    """One thread may receive while another sends."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(True)  # whatever the app's default timeout
        self.socket.set_inheritable(False)
        self._unread = bytearray()
        self._timeout_s = 0.0

    def send(self, *message: Any) -> None:
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_HEADER.pack(len(pickled)) + pickled)

    def receive(self, timeout_s: float = 0.0) -> tuple[Any, ...]:
        """The next message, or an empty tuple after this long in silence. 0 waits for ever. Raises EOFError."""
        if timeout_s != self._timeout_s:
            self._timeout_s, timeval = timeout_s, struct.pack("ll", *divmod(round(timeout_s * 1e6), 10**6))
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        unread, start = self._unread, _HEADER.size
        while len(unread) < start or len(unread) < (end := start + _HEADER.unpack_from(unread)[0]):
            try:
                received = self.socket.recv(_READ_BYTES)
            except BlockingIOError:
                return ()
            if not received:
                raise EOFError
            unread += received
        pickled = unread[start:end]
        del unread[:end]
        message: tuple[Any, ...] = pickle.loads(pickled)
        return message

    def close(self) -> None:
        self.socket.close()
