"""Output that never stops or fails work, whatever becomes of its reader.

`ProcessOutput` is for a process that is ours: it covers the log, handlers and commands. `BackgroundStream` is for
a worker inside the user's program: it covers the log, and leaves that program's streams alone.
"""

import io
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import IO, cast

from seqctl.worker import relay

_FLUSH_S = 0.1
_EXIT_WAIT_S = 1  # for the relay to deliver the last lines; after that it goes on without us
_RESTART_DELAY_S = 0.1


class BackgroundStream(io.TextIOBase):
    """Passes whole lines to `target` from another thread, and drops them when it falls too far behind."""

    def __init__(self, target: IO[str]) -> None:
        self._target = target
        self._buffer = relay.LineBuffer(self._send, partial(relay.dropped_notice, stream="stderr"))
        self._keeping_up = True

    def _send(self, data: bytes) -> None:
        if self._target is sys.__stderr__:
            # Not through the stream: a blocked write would hold its lock, which Python needs in order to exit.
            relay.write_all(self._target.fileno(), data)
        else:
            self._target.write(data.decode())
            self._target.flush()

    def write(self, text: str) -> int:
        self._keeping_up = self._keeping_up or self._buffer.wait(0)
        self._buffer.put(text.encode(errors="backslashreplace"))
        return len(text)

    def flush(self) -> None:
        """Wait briefly for a reader that keeps up, so that an exit loses nothing. A stalled one is not waited for."""
        self._keeping_up = self._keeping_up and self._buffer.wait(_FLUSH_S)


def background_stderr() -> IO[str] | None:
    return None if sys.stderr is None else cast(IO[str], BackgroundStream(sys.stderr))


class _SharedStream(io.TextIOWrapper):
    """Writes each line as it ends, so that a kill loses none. One handler cannot close it for the others."""

    def __init__(self, descriptor: int, *, unbuffered: bool = False) -> None:
        file = io.FileIO(descriptor, "w", closefd=False)
        super().__init__(
            file, sys.stderr.encoding, "backslashreplace", line_buffering=True, write_through=unbuffered
        )

    def close(self) -> None:
        self.flush()


class _Relay:
    """Points descriptors 1 and 2 at pipes, which a relay process copies to where they pointed before."""

    def __init__(self, *, as_json: bool) -> None:
        (out_read, out_write), (err_read, err_write) = os.pipe(), os.pipe()
        # The read ends stay open here too, so that no writer gets EPIPE while a killed relay is being replaced.
        self._pipes = out_read, err_read
        self._targets = os.dup(1), os.dup(2)
        self._format = "json" if as_json else "text"
        self._ended = False
        process = self._spawn()
        # When both lead to one place, a single pipe keeps prints and log lines in their order.
        os.dup2(err_write if os.path.sameopenfile(1, 2) and not as_json else out_write, 1)
        os.dup2(err_write, 2)
        os.close(out_write)
        os.close(err_write)
        threading.Thread(target=self._keep_running, args=(process,), name="seqctl-relay", daemon=True).start()

    def _spawn(self) -> "subprocess.Popen[bytes]":
        # It inherits the mask, so a stop signal cannot end it while Python is still starting.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))
        try:
            return subprocess.Popen(
                [sys.executable, "-I", "-S", relay.__file__, *map(str, self._pipes), self._format],
                stdin=subprocess.DEVNULL,
                stdout=self._targets[0],
                stderr=self._targets[1],
                pass_fds=self._pipes,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _keep_running(self, process: "subprocess.Popen[bytes]") -> None:
        while process.wait():
            time.sleep(_RESTART_DELAY_S)
            with suppress(OSError):
                process = self._spawn()
        self._ended = True

    def wait(self) -> None:
        """It ends when its pipes have been closed and it has delivered what they held."""
        give_up_at = time.monotonic() + _EXIT_WAIT_S
        # This takes no lock, so a signal handler may call it.
        while not self._ended and time.monotonic() < give_up_at:
            time.sleep(0.002)


class ProcessOutput:
    """Takes over stdout and stderr for the rest of this process's life.

    With `as_json`, stdout is kept for the log, and whatever else is written there goes to stderr. `relayed` says
    that the streams already lead to a relay, as those of a supervisor's children do.
    """

    def __init__(self, *, as_json: bool, relayed: bool) -> None:
        self._owner = os.getpid()
        self._relay = None if relayed else _Relay(as_json=as_json)
        self.stdout = os.dup(1)  # the descriptor that a child worker should get as its stdout
        self._stderr = os.dup(2)
        self.log: IO[str] = _SharedStream(self.stdout if as_json else self._stderr)
        if as_json:
            os.dup2(2, 1)
        unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            setattr(sys, name, _SharedStream(descriptor, unbuffered=unbuffered))
            setattr(sys, f"__{name}__", getattr(sys, name))

    def close(self) -> None:
        """Deliver the last lines. Call it just before the exit: what is written afterwards is discarded."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # a handler may have replaced it with anything
                stream.flush()
        if self._relay and os.getpid() == self._owner:
            nowhere = os.open(os.devnull, os.O_WRONLY)
            for descriptor in (1, 2, self.stdout, self._stderr):
                os.dup2(nowhere, descriptor)
            self._relay.wait()
