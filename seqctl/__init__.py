"""A queue worker and operations CLI for Postgres, Redis and SQLite."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqctl.version import __version__ as __version__

if TYPE_CHECKING:
    from seqctl.app import App as App
    from seqctl.errors import InvalidInputError as InvalidInputError
    from seqctl.errors import NonRetryableError as NonRetryableError
    from seqctl.errors import NotFoundError as NotFoundError
    from seqctl.errors import RetryAfterError as RetryAfterError
    from seqctl.errors import SeqctlError as SeqctlError
    from seqctl.errors import StoreError as StoreError
    from seqctl.errors import UnreachableError as UnreachableError
    from seqctl.job import Job as Job
    from seqctl.job_type import JobType as JobType
    from seqctl.jobs.events import Event as Event
    from seqctl.jobs.info import JobInfo as JobInfo
    from seqctl.jobs.network import NetworkMonitor as NetworkMonitor
    from seqctl.message import Message as Message
    from seqctl.messages.rows import Row as Row
    from seqctl.options import Rate as Rate
    from seqctl.policy.http import classify_response as classify_response
    from seqctl.policy.http import parse_retry_after as parse_retry_after

# Names load on first use, so that a command pays only for the modules it needs.
_MODULES = {
    "App": "app",
    "Event": "jobs.events",
    "InvalidInputError": "errors",
    "Job": "job",
    "JobInfo": "jobs.info",
    "JobType": "job_type",
    "Message": "message",
    "NetworkMonitor": "jobs.network",
    "NonRetryableError": "errors",
    "NotFoundError": "errors",
    "Rate": "options",
    "RetryAfterError": "errors",
    "Row": "messages.rows",
    "SeqctlError": "errors",
    "StoreError": "errors",
    "UnreachableError": "errors",
    "classify_response": "policy.http",
    "parse_retry_after": "policy.http",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'seqctl' has no attribute {name!r}")
        return getattr(import_module(f"seqctl.{_MODULES[name]}"), name)
