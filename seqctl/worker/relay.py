"""Copying lines to a reader that may be slow, stalled or gone, without holding up whoever writes them.

Run as a script, it is the process that stands between a worker's pipes and the real stdout and stderr. Being
a process, it delivers what a killed worker last wrote, and it keeps reading while a C call holds the worker's
GIL. It imports only the standard library.
"""

import json
import os
import select
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

MAX_BUFFERED_BYTES = 1 << 20

_CATCH_UP_S = 0.1  # how long a full buffer waits for its reader before lines are dropped
_PARTIAL_LINE_S = 0.05  # how long a line waits for its end; a prompt has none
_READ_BYTES = 1 << 16
_REPORT_EVERY_S = 10
_LINGER_S = 5  # once the writers have gone, a reader that takes nothing for this long is given up on


def dropped_notice(lines: int, stream: str, *, as_json: bool = False) -> bytes:
    """A line in the log's format that says how many lines were lost."""
    text = f"{lines:,} line{'s' * (lines != 1)} of output, because {stream} was not read, closed or full"
    if not as_json:
        return f"{time.strftime('%H:%M:%S')} dropped   {text}\n".encode()
    now = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
    entry = {"time": now, "level": "warning", "event": "dropped", "lines": lines, "message": text}
    return json.dumps(entry).encode() + b"\n"


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # another process that shares the descriptor made it non-blocking
            select.select([], [descriptor], [])


class LineBuffer:
    """A bounded queue of lines, and a thread that writes them out while there are any.

    Lines that do not fit, or whose write fails, are counted. `notice` words the count, which is written in their
    place once the reader takes lines again.
    """

    def __init__(self, write: Callable[[bytes], object], notice: Callable[[int], bytes]) -> None:
        self.dropped = 0  # lines, in all
        self._write = write
        self._notice = notice
        self._changed = threading.Condition()
        self._items: deque[bytes | int] = deque()  # a number stands for that many dropped lines
        self._size = 0
        self._dropping = self._writing = False
        self._failed = 0  # lines whose write failed, and that no notice has told of yet

    def put(self, lines: bytes) -> None:
        with self._changed:
            if self._size > MAX_BUFFERED_BYTES or self._dropping:
                timeout_s = 0 if self._dropping else _CATCH_UP_S
                self._dropping = not self._changed.wait_for(self._has_room, timeout_s)
            if not self._dropping:
                self._items.extend(_atomic_pieces(lines))
                self._size += len(lines)
            else:
                self._drop(_count(lines))
            if not self._writing:
                with suppress(RuntimeError):  # out of threads: the next line tries again
                    threading.Thread(target=self._write_out, name="seqctl-output", daemon=True).start()
                    self._writing = True

    def _drop(self, count: int) -> None:
        self.dropped += count
        if isinstance(last := self._items[-1], int):
            self._items[-1] = last + count
        else:
            self._items.append(count)

    def _has_room(self) -> bool:
        return self._size <= MAX_BUFFERED_BYTES // 2

    def _write_out(self) -> None:
        while True:
            with self._changed:
                if not self._items:
                    self._writing = False
                    self._changed.notify_all()
                    return
                item = self._items[0]
                if isinstance(item, int):
                    self._failed += item
                    self._items.popleft()
            data = b"" if isinstance(item, int) else item
            try:
                self._write(self._notice(self._failed) + data if self._failed else data)
                self._failed = 0
            except (OSError, ValueError):
                with self._changed:
                    self._failed += _count(data)
                    self.dropped += _count(data)
            if data:
                with self._changed:
                    self._items.popleft()
                    self._size -= len(data)
                    if self._has_room():
                        self._changed.notify_all()

    def wait(self, timeout_s: float) -> bool:
        """Wait until nothing is left to write. Returns False if the time runs out first."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._writing, timeout_s)

    def finish(self) -> None:
        """Wait for as long as the reader keeps taking lines, and count what is then left as dropped."""
        before = None
        while before != self._size:
            before = self._size
            self.wait(_LINGER_S)
        with self._changed:
            self.dropped += sum(_count(item) for item in self._items if isinstance(item, bytes))


def _count(lines: bytes) -> int:
    return len(lines.splitlines())


def _atomic_pieces(lines: bytes) -> list[bytes]:
    """Split at line ends into writes that a pipe takes whole, so that no other writer can land in mid-line."""
    pieces, start = [], 0
    while start < len(lines):
        end = lines.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or lines.find(b"\n", start) + 1
        pieces.append(lines[start : end or None])
        start = end or len(lines)
    return pieces


def _copy(source: int, buffer: LineBuffer) -> None:
    """Move whole lines from a pipe to the buffer, until every writer has closed the pipe."""
    readable, partial_line = select.poll(), b""
    readable.register(source, select.POLLIN)
    while True:
        if partial_line and (len(partial_line) >= _READ_BYTES or not readable.poll(_PARTIAL_LINE_S * 1000)):
            buffer.put(partial_line)
            partial_line = b""
        if not (chunk := os.read(source, _READ_BYTES)):
            buffer.put(partial_line)
            return
        lines, newline, partial_line = (partial_line + chunk).rpartition(b"\n")
        buffer.put(lines + newline)


def _relay(stdout_pipe: int, stderr_pipe: int, as_json: bool) -> None:
    # A service manager signals every process at once, and the worker still has things to say after that.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    out = LineBuffer(partial(write_all, 1), partial(dropped_notice, stream="stdout", as_json=as_json))
    err = LineBuffer(partial(write_all, 2), partial(dropped_notice, stream="stderr"))
    copiers = [threading.Thread(target=_copy, args=pair) for pair in ((stdout_pipe, out), (stderr_pipe, err))]
    reported = {out: 0, err: 0}

    def report_drops() -> None:
        """A stream that stays closed or full can never carry its own notice, so the other one does."""
        for name, buffer, other in (("stdout", out, err), ("stderr", err, out)):
            if (count := buffer.dropped - reported[buffer]) and not os.path.sameopenfile(1, 2):
                reported[buffer] += count
                other.put(dropped_notice(count, name, as_json=as_json and other is out))

    for copier in copiers:
        copier.start()
    for copier in copiers:
        while copier.is_alive():
            copier.join(_REPORT_EVERY_S)
            report_drops()
    out.finish()
    err.finish()
    report_drops()
    out.wait(_CATCH_UP_S)
    err.wait(_CATCH_UP_S)


if __name__ == "__main__":
    _relay(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "json")
