"""Masking secrets in the errors that Python reports by itself, in a process that is ours.

Those are uncaught errors of threads, tasks and finalizers, and log records that no logging handler takes. What the app
prints, or logs through a handler, is left as it is.
"""

import logging
import sys
import threading
import traceback
from typing import Any

from seqctl.policy.text import redact


class _Masking(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def _report(title: str, uncaught: Any) -> None:
    lines = traceback.format_exception(uncaught.exc_type, uncaught.exc_value, uncaught.exc_traceback)
    sys.stderr.write(redact("".join([f"{title}\n", *lines])))


def _report_thread(uncaught: threading.ExceptHookArgs) -> None:
    if uncaught.exc_type is not SystemExit:
        _report(f"Exception in thread {uncaught.thread and uncaught.thread.name}:", uncaught)


def mask_error_reports() -> None:
    """Call it before the app is imported, so that hooks which the app sets replace ours."""
    threading.excepthook = _report_thread
    sys.unraisablehook = lambda uncaught: _report(f"{uncaught.err_msg or 'Exception ignored'}:", uncaught)
    if logging.lastResort:  # asyncio reports through logging too
        logging.lastResort.setFormatter(_Masking())
