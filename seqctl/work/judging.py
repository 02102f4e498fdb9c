"""From what a handler raised or returned to its attempt's outcome."""

import asyncio
import inspect
from typing import Any

from seqctl.errors import NonRetryableError
from seqctl.policy.outcomes import RELEASED, Outcome, PlainError
from seqctl.policy.results import encode_result
from seqctl.work.attempt import Attempt


def after_error(attempt: Attempt, error: BaseException) -> Outcome:
    try:
        if isinstance(error, asyncio.CancelledError) and attempt.stopping:  # its program is ending
            return RELEASED
        return attempt.judge(error)
    except BaseException:  # any attribute of an exception can raise
        return attempt.judge(PlainError("The handler raised an error that cannot be described"))


def after_result(attempt: Attempt, result: Any) -> Outcome | None:
    """The outcome that a handler's result stands for, or None for an ordinary result.

    A result that is kept is encoded here, where the handler ran: its timeout still applies, and no later job on its
    thread or event loop has changed the object yet.
    """
    try:
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            return attempt.judge(
                NonRetryableError("The handler returned a generator, so its code did not run.")
            )
        if isinstance(result, Outcome):
            return result
    except Exception:  # a lazy proxy can raise when asked for its class; the handler did return
        pass
    # A child process has encoded its own.
    if "keep_result_ms" in attempt.handler.options and not any(attempt.kept_result):
        attempt.kept_result = encode_result(result)
    return None


def proves_done(attempt: Attempt, outcome: Outcome) -> bool:
    """Whether a handler that returned after it was told to stop has done its work. Call it where the handler ran.

    One that could know that it should stop may have given up halfway, so its return proves nothing.
    """
    if outcome.kind == "completed":
        return not (attempt.may_give_up or _task_was_cancelled())
    return outcome.is_done


def timed_out_for_good(attempt: Attempt) -> bool:
    """Whether its timeout has been stored as the work's last failure."""
    return attempt.recorded_timeout is not None and attempt.recorded_timeout.kind == "failed"


def _task_was_cancelled() -> bool:
    try:
        task = asyncio.current_task()
    except RuntimeError:  # this thread has no event loop
        return False
    return bool(task and task.cancelling())
