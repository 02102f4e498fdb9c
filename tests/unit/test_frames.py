import subprocess
import sys

BUSY = """
import gc, os, threading, time
from seqctl.worker.frames import other_threads

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

def generate():
    yield descend(3)

def churn():
    while True:
        descend(8), list(generate()), [descend(1) for _ in range(2)]

class Cycle:
    def __init__(self):
        self.own = self
    def __del__(self):
        time.sleep(0)  # lets the other threads run
        Cycle()  # for the next collection

for _ in range(4):
    threading.Thread(target=churn, daemon=True).start()
gc.set_threshold(5)
Cycle()
for _ in range(3000):
    with other_threads() as threads:
        assert len(threads) == 5
    time.sleep(0)
assert gc.isenabled()
os._exit(0)
"""


def test_reading_the_stacks_of_busy_threads_does_not_crash_the_process():
    assert subprocess.run([sys.executable, "-c", BUSY], timeout=60).returncode == 0
