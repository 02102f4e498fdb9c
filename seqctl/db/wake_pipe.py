"""Waking a thread that waits for a store."""

import os
import select
from contextlib import suppress


class WakePipe:
    """Wakes a poller that is asleep in `select.poll`."""

    def __init__(self) -> None:
        self.fd, self._write_fd = os.pipe()
        os.set_blocking(self.fd, False)
        os.set_blocking(self._write_fd, False)

    def wake(self) -> None:
        with suppress(BlockingIOError):  # the pipe is full, so it will wake
            os.write(self._write_fd, b".")

    def clear(self) -> None:
        try:  # noqa: SIM105 - suppress() costs more, and this runs for every poll
            os.read(self.fd, 4096)
        except BlockingIOError:
            pass

    def sleep(self, seconds: float) -> None:
        events = select.poll()
        events.register(self.fd, select.POLLIN)
        events.poll(seconds * 1000)
        self.clear()

    def __del__(self) -> None:
        os.close(self.fd)
        os.close(self._write_fd)
