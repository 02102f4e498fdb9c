"""Where a handler's code runs. To add an executor, write it here, name it in EXECUTORS, and pick it in `choose`.

EXECUTORS has those that run code in this process. The two that use child processes are made in `children/uses.py`.
"""

from collections.abc import Callable, Mapping

from seqctl.errors import InvalidInputError
from seqctl.handlers.function import Function
from seqctl.policy.options import Options
from seqctl.work.handler import Handler
from seqctl.worker.executors.base import Executor, OnEnd
from seqctl.worker.executors.coroutine import CoroutineExecutor
from seqctl.worker.executors.loop import HandlerLoop
from seqctl.worker.executors.thread import ThreadExecutor

EXECUTORS: dict[str, Callable[[OnEnd, HandlerLoop], Executor]] = {
    "coroutine": CoroutineExecutor,
    "thread": ThreadExecutor,
}
ISOLATED, CANDIDATE = "process", "candidate"


def make_executors(loop: HandlerLoop, on_end: OnEnd) -> dict[str, Executor]:
    return {name: make(on_end, loop) for name, make in EXECUTORS.items()}


def choose(function: Function, given: Options) -> str:
    """The executor of a handler with these options."""
    if not given.get("isolate", "max_memory_mb" in given):
        if "max_memory_mb" in given:
            raise InvalidInputError(
                "max_memory_mb replaces a child process, and isolate=False rules one out. Remove one of them."
            )
        return "coroutine" if function.is_async else "thread"
    if _is_external(given):
        raise InvalidInputError(
            "isolate and max_memory_mb are for Python handlers. Remove them from a type that has exec or http."
        )
    return ISOLATED


def runs_in_worker(handler: Handler) -> bool:
    """Whether the user's code runs in the worker's own process, and so can crash it."""
    return handler.executor != ISOLATED and not _is_external(handler.options)


def _is_external(given: Mapping[str, object]) -> bool:
    return "exec" in given or "http" in given
