"""A worker's two uses for children: isolated job types, and poison candidates."""

import sys
from collections.abc import Callable, Sequence
from time import monotonic

from seqctl.errors import InvalidInputError
from seqctl.policy.crashes import after_child_died
from seqctl.policy.outcomes import RELEASED, Outcome, PlainError
from seqctl.policy.text import storable
from seqctl.work.attempt import Attempt
from seqctl.work.handler import Handler
from seqctl.worker.children.origin import NoChildError, missing_handler
from seqctl.worker.children.pool import Pool
from seqctl.worker.children.run import Rules
from seqctl.worker.children.template import Template
from seqctl.worker.executors import CANDIDATE, ISOLATED
from seqctl.worker.executors.base import Executor, OnEnd
from seqctl.worker.executors.process import ProcessExecutor
from seqctl.worker.log import Log

MOST_CANDIDATES = 8  # children at once; thousands of candidates can come back together
_TRY_AGAIN_S = 60
_ISOLATED_DELAY_MS = 5000
_REPORT_FOR_S = 15  # a job that was put off is tried again well within this


class Children:
    """Starts no process until one is needed."""

    def __init__(self, template: Template, wake_main_by: Callable[[float], None], log: Log) -> None:
        self._template = template
        self._wake_main_by = wake_main_by
        self._log = log
        self._isolated = Pool(template.new_child, sys.maxsize)  # the queues' slots are the limit
        self._candidates = Pool(template.new_child, MOST_CANDIDATES)
        self._unavailable_until = 0.0
        self._last_refusal = 0.0, ""  # when an isolated job last found no child, and why

    def start_for(self, handlers: Sequence[Handler]) -> None:
        """Start the first child for the isolated types among these, or refuse them."""
        if not (isolated := [handler for handler in handlers if handler.executor == ISOLATED]):
            return
        try:
            child = self._template.new_child()
            if error := missing_handler(isolated, child.handlers):
                child.close()
                raise error
        except NoChildError as error:
            raise InvalidInputError(
                f"Job type {isolated[0].name!r} has isolate=True, but no child process can be made.\n{error}"
            ) from None
        self._isolated.add(child)

    def executors(self, on_end: OnEnd) -> dict[str, Executor]:
        isolated = Rules(_use_an_attempt, self._put_off, True, self._wake_main_by, self._log)
        # A candidate's handler was not written to be killed, and may be an innocent one that is merely slow.
        candidates = Rules(_blame, self._hand_back, False, self._wake_main_by, self._log)
        return {
            ISOLATED: ProcessExecutor(on_end, self._isolated, isolated),
            CANDIDATE: ProcessExecutor(on_end, self._candidates, candidates),
        }

    def can_run_candidates(self) -> bool:
        """If starting a child then fails, its candidates are handed back, and the answer is no for a while."""
        if monotonic() >= self._unavailable_until:
            try:
                return bool(self._template.origin)
            except NoChildError as error:
                self._note_unavailable(error)
        return False

    def problem(self) -> str | None:
        """Why isolated jobs are being handed back just now, as when the app's files have changed and do not import."""
        at, why = self._last_refusal
        return why if why and monotonic() - at < _REPORT_FOR_S else None

    def _note_unavailable(self, error: NoChildError) -> None:
        if monotonic() >= self._unavailable_until:
            self._log.warn(
                "warning", f"Work that was lost with a worker cannot run in a child process. {error}"
            )
        self._unavailable_until = monotonic() + _TRY_AGAIN_S

    def _hand_back(self, attempt: Attempt, error: NoChildError) -> Outcome:
        self._note_unavailable(error)
        return RELEASED

    def _put_off(self, attempt: Attempt, error: NoChildError) -> Outcome:
        self._last_refusal = monotonic(), storable(str(error))
        self._log.about(attempt, "no_child", f"is handed back, since it has no child process. {error}")
        return RELEASED._replace(delay_ms=_ISOLATED_DELAY_MS)


def _use_an_attempt(attempt: Attempt, how: str) -> Outcome:
    return attempt.judge(PlainError(f"child process died: it {how}"))


def _blame(attempt: Attempt, how: str) -> Outcome:
    return after_child_died(attempt.handler.kind.noun, how)
