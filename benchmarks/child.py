"""A process under measurement."""

import subprocess
import threading
import time
from contextlib import suppress

import psutil

SAMPLE_S = 0.02


def cpu_seconds(processes):
    """CPU used so far by these processes, and by their children that have ended."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Child:
    """Its output goes to files named after `stem`. `peak_mb` is its highest sampled resident memory."""

    def __init__(self, command, stem, env):
        self.command = [str(part) for part in command]
        self.out, self.err = stem.with_suffix(".out"), stem.with_suffix(".err")
        self.peak_mb, self.seconds, self._began = 0.0, None, time.monotonic()
        with self.out.open("wb") as out, self.err.open("wb") as err:
            self._popen = subprocess.Popen(
                self.command, cwd=stem.parent, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )
        self.process = psutil.Process(self._popen.pid)
        threading.Thread(target=self._watch_memory, daemon=True).start()

    @property
    def running(self):
        return self._popen.poll() is None

    def wait(self):
        self._popen.wait()
        self.seconds = time.monotonic() - self._began
        self.check()
        return self

    def check(self):
        if status := self._popen.poll():
            output = (self.out.read_text() + self.err.read_text())[-2000:]
            raise RuntimeError(f"{' '.join(self.command[:8])} exited {status}:\n{output}")

    def kill(self):
        self._popen.kill()
        self._popen.wait()

    def _watch_memory(self):
        with suppress(psutil.NoSuchProcess):
            while self._popen.returncode is None:
                self.peak_mb = max(self.peak_mb, self.process.memory_info().rss / 1e6)
                time.sleep(SAMPLE_S)
