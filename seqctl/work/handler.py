"""A function that does work, with the policy that it runs under."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seqctl.policy import payloads
from seqctl.policy.backoff import Backoff


class WorkKind(NamedTuple):
    """What the worker needs to know about a kind of work, so that it never has to ask which kind it has."""

    name: str  # in logs, heartbeats and metrics
    noun: str
    attempt_noun: str = "attempt"
    gave_up_word: str = "failed"
    renew_every_s: float = 30  # or every quarter of a lease, if that is shorter
    gives_up_at_deadline: bool = (
        True  # otherwise, after a last attempt's timeout, only once its code has ended
    )


# Renewal is also how a job's progress is saved, and how it learns that it was removed, so jobs renew often.
JOBS = WorkKind("jobs", "job", renew_every_s=0.5)
# A dead letter has no lease, so it could be requeued beside code that still runs.
MESSAGES = WorkKind("messages", "message", "read", "dead", gives_up_at_deadline=False)
SCHEDULES = WorkKind("schedules", "schedule")


@dataclass(frozen=True, slots=True, eq=False)
class Handler:
    kind: WorkKind
    name: str  # the job type, message queue or schedule
    queue: str
    function: Callable[[Any], Any]
    executor: str  # a key of worker.executors.EXECUTORS
    backoff: Backoff
    timeout_ms: float
    lease_ms: float
    options: Mapping[str, Any] = field(default_factory=dict)
    decode: Callable[[bytes], Any] = payloads.decode
    on_exhausted: Callable[[Any, BaseException], Any] | None = None
    is_stopping: Callable[[], bool] = bool  # whether its worker has begun to shut down
