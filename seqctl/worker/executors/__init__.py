"""Where a handler's code runs. To add an executor, write it here, name it in EXECUTORS, and pick it in `choose`."""

from collections.abc import Callable

from seqctl.handlers.function import Function
from seqctl.policy.options import Options
from seqctl.worker.executors.base import Executor, OnEnd
from seqctl.worker.executors.coroutine import CoroutineExecutor
from seqctl.worker.executors.loop import HandlerLoop
from seqctl.worker.executors.thread import ThreadExecutor

EXECUTORS: dict[str, Callable[[OnEnd, HandlerLoop], Executor]] = {
    "coroutine": CoroutineExecutor,
    "thread": ThreadExecutor,
}


def make_executors(loop: HandlerLoop, on_end: OnEnd) -> dict[str, Executor]:
    return {name: make(on_end, loop) for name, make in EXECUTORS.items()}


def choose(function: Function, given: Options) -> str:
    """The executor of a handler with these options."""
    return "coroutine" if function.is_async else "thread"
