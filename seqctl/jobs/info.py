"""What `app.get` and `app.wait` say about a job."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, cast

from seqctl.jobs.receipts import Receipt
from seqctl.jobs.record import JobRecord
from seqctl.policy import payloads
from seqctl.records import shown_error

JobState = Literal["pending", "active", "detached", "failed", "completed", "removed", "expired"]

_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """A job as it was when it was read. Times are by the store's clock, in UTC."""

    id: str
    type: str
    queue: str
    state: JobState
    attempts: int  # those that have ended: its failures, and the one that completed it
    payload: Any  # once it has finished, None unless its type has `keep_result_ms`
    result: Any  # what the handler returned, as JSON's types; None unless its type has `keep_result_ms`
    result_error: str | None  # why the result could not be kept
    error: str | None  # that of its last failure, until it has finished
    progress: float | None
    progress_text: str | None
    worker: str | None  # the id of the worker that ran it last
    created_at: datetime
    started_at: datetime | None  # of its latest attempt
    finished_at: datetime | None  # also set once it has failed


def _datetime(at: int) -> datetime:
    return _EPOCH + timedelta(microseconds=at)


def info_of(job: JobRecord) -> JobInfo:
    receipt = job if isinstance(job, Receipt) else None
    finished_at = receipt.finished_at if receipt else job.gave_up_at
    return JobInfo(
        id=job.id,
        type=job.type,
        queue=job.queue,
        state=cast(JobState, "detached" if job.stored_state == "detached" else job.state),
        attempts=job.attempts,
        payload=payloads.readable(job.raw),
        result=payloads.readable(receipt.result.encode()) if receipt and receipt.result else None,
        result_error=receipt.result_error if receipt else None,
        error=shown_error(job.error),
        progress=job.progress,
        progress_text=None,
        worker=job.last_worker,
        created_at=_datetime(job.created_at),
        started_at=_datetime(job.started_at) if job.started_at else None,
        finished_at=_datetime(finished_at) if finished_at else None,
    )
