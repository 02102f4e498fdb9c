"""Real workers: a `seqctl worker` process with its output in a file, or one in a thread."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from seqctl.worker.log import Log
from tests.support.waiting import wait_for

ROOT = Path(__file__).resolve().parents[2]
SEQCTL = [sys.executable, "-m", "seqctl"]


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def working(app):
    """A worker for this app, in a thread of this process."""
    worker = app.worker(log=Log(), grace_ms=0)
    thread = threading.Thread(target=worker.run)
    thread.start()
    try:
        yield
    finally:
        worker.stop()
        thread.join()


class WorkerProcess:
    def __init__(self, flags, log_path, env):
        self.log_path = log_path
        with log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*SEQCTL, "worker", *map(str, flags)],
                cwd=log_path.parent,
                env=os.environ | {"PYTHONPATH": str(ROOT)} | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.pid = self.process.pid
        self.send = self.process.send_signal

    @property
    def alive(self):
        return self.process.poll() is None

    @property
    def output(self):
        return self.log_path.read_text(errors="replace")

    def logged(self, event=None):
        """The entries of a log written with --json."""
        entries = [json.loads(line) for line in self.output.split("\n")[:-1] if line.startswith("{")]
        return [entry for entry in entries if event in (None, entry.get("event"))]

    def await_logged(self, event, count=1):
        wait_for(lambda: len(self.logged(event)) >= count, 60, what=f"{count} {event} in the log")
        return self.logged(event)

    def started(self):
        """Wait until it is at work, or has exited before that."""
        wait_for(lambda: self.logged("started") or not self.alive, 60, what="the worker")
        return bool(self.logged("started"))

    def ready(self):
        assert self.started(), self.output
        return self

    def wait(self, timeout=60):
        """Its exit code."""
        return self.process.wait(timeout)

    def stop(self):
        self.send(signal.SIGTERM)
        return self.wait()

    def family(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children(recursive=True) if self.alive else []
        return []

    def discard(self):
        family = self.family()
        self.process.kill()
        self.process.wait()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
