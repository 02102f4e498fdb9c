"""A child's stack, on request or when it crashes. faulthandler writes it, since that works without the GIL."""

import asyncio
import faulthandler
import os
import re
import signal
from collections.abc import Callable
from contextlib import suppress
from traceback import FrameSummary, StackSummary
from typing import Any

from seqctl.work import attempt

STACK_SIGNAL = signal.SIGURG  # ignored by default, so it is harmless until the child has set it up

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_TASK = "Task (most recent call first):"


def report_stacks(descriptor: int, current_task: Callable[[], "asyncio.Task[Any] | None"]) -> None:
    """In the child: write every thread's stack to `descriptor` on STACK_SIGNAL, and on a fatal signal."""

    def write_task(number: int, frame: object) -> None:
        """A coroutine that waits is on no thread's stack."""
        lines: list[str] = []
        waiting: Any = (task := current_task()) and task.get_coro()
        while at := getattr(waiting, "cr_frame", None):
            lines.append(f'  File "{at.f_code.co_filename}", line {at.f_lineno} in {at.f_code.co_name}\n')
            waiting = waiting.cr_await
        if lines:
            with suppress(OSError):
                os.write(descriptor, os.fsencode(f"\n{_TASK}\n{''.join(reversed(lines))}"))

    os.set_blocking(descriptor, False)
    signal.signal(STACK_SIGNAL, write_task)
    faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True, chain=True)
    faulthandler.enable(descriptor, all_threads=True)


def handler_stack(dump: bytes) -> StackSummary | None:
    """In the worker: the handler's frames in what the child wrote, outermost first."""
    executors = os.path.join(os.path.dirname(os.path.dirname(__file__)), "executors")
    callers = attempt.__file__, os.path.join(executors, "coroutine.py")
    for block in dump.decode(errors="replace").split("\n\n"):
        frames = _FRAME.findall(block)
        depth = next((depth for depth, (file, _, _) in enumerate(frames) if file in callers), 0)
        if depth:
            own = reversed(frames[:depth])
            return StackSummary.from_list([FrameSummary(file, int(line), name) for file, line, name in own])
    return None
