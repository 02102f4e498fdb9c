"""The handler for systems that run it in several processes. Each call appends its start and its end to one file."""

import os
import struct
import time

from benchmarks.systems.workload import SPEC

_times = os.open("times", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
_steps = SPEC.get("steps", 0)


def compute(payload):
    began, total = time.monotonic(), 0
    for step in range(_steps):
        total += step * step
    os.write(_times, struct.pack("dd", began, time.monotonic()))
