"""The keyword options of the Python API, typed so that a type checker catches a wrong name or value.

These classes also decide which names are accepted at run time. `policy/options.py` checks each value.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypedDict
from uuid import UUID

Duration = float | timedelta  # a number is milliseconds
Key = str | int | UUID


class Rate(NamedTuple):
    """At most `max` starts in any `per_ms` milliseconds, across all workers."""

    max: int
    per_ms: Duration


class BackoffOptions(TypedDict, total=False):
    base_delay_ms: Duration
    max_delay_ms: Duration
    jitter: bool
    delays_ms: Sequence[Duration] | None
    spread_ms: Duration


class RetryOptions(BackoffOptions, total=False):
    """What a job type sets, and one job may set for itself."""

    max_attempts: int
    timeout_ms: Duration | None  # None: no timeout


class JobOptions(RetryOptions, total=False):
    queue: str | None
    concurrency: int | None
    rate: Rate | None
    isolate: bool  # run it in a child process, which the timeout kills
    max_memory_mb: int | None  # with `isolate`: a child that has grown past this is replaced
    receipts: bool  # note that each job ran; the default
    keep_result_ms: Duration | None  # keep a finished job's payload and result for this long


class _PlacementOptions(RetryOptions, total=False):
    queue: str | None
    priority: int
    delay_ms: Duration | None
    ttl_ms: Duration | None
    dedupe_key: Key | None
    requires_network: bool


class EnqueueOptions(_PlacementOptions, total=False):
    order_key: Key | None


class EnqueueManyOptions(_PlacementOptions, total=False):
    order_key: Key | Callable[[Any], Key] | None  # a function is given each payload


class ConsumerOptions(BackoffOptions, total=False):
    concurrency: int | None
    visibility_ms: Duration
    max_reads: int
    timeout_ms: Duration | None


class ScheduleOptions(TypedDict, total=False):
    every_ms: Duration | None
    cron: str | None
    tz: str | None
    timeout_ms: Duration | None


class ScheduleJobOptions(ScheduleOptions, total=False):
    queue: str | None


class SweepOptions(ScheduleOptions, total=False):
    key: str | None  # the column that tells rows apart
    limit: int  # messages sent in one pass


class RunOptions(TypedDict, total=False):
    queues: Sequence[str]  # only these
    lease_ms: Duration
    grace_ms: Duration
