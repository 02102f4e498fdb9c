"""One attempt at a job."""

from collections.abc import Callable
from contextvars import ContextVar
from hashlib import blake2s
from typing import NamedTuple

from seqctl.db.identity import StoreIdentity
from seqctl.job import Job
from seqctl.jobs.events import Event, Events
from seqctl.jobs.row import JobRow
from seqctl.policy.outcomes import RELEASED, Outcome, after_failure, is_final
from seqctl.work.attempt import Attempt

# The attempt whose handler is running in this context, if its job has a dedupe key. See jobs/enqueue.py.
running_with_dedupe_key: ContextVar["JobAttempt | None"] = ContextVar("seqctl_running_job", default=None)


class Services(NamedTuple):
    """What a running job needs from the worker that claimed it."""

    events: Events
    identity: StoreIdentity
    is_online: Callable[[], bool]
    has_concurrency_limit: Callable[[str], bool]
    save_external_id: Callable[[JobRow, str], None]
    give_up_dedupe_key: Callable[[JobRow], bool]


class JobAttempt(Attempt, kw_only=True):
    row: JobRow
    services: Services
    progress: float | None = None  # saved with each renewal of the lease

    def begin(self) -> Job:
        job = Job(self, self.payload)
        if self.row.dedupe_key is not None:
            running_with_dedupe_key.set(self)
        if self.services.events.listeners:
            self.services.events.emit_here(Event("started", job))
        return job

    def context(self) -> Job:
        return Job(self, self.payload)

    def save_progress(self, fraction: float) -> None:
        self.progress = fraction

    def detach(self, external_id: str) -> None:
        # Set here, and not only by the handler's result, so that a forgotten `return` does not delete the job.
        self.outcome = Outcome("detached", external_id=external_id)
        self.services.save_external_id(self.row, external_id)

    def judge(self, error: BaseException) -> Outcome:
        offline = bool(self.row.requires_network) and not self.services.is_online()
        return after_failure(error, self.row.attempt, self.row.backoff(self.handler.backoff), offline=offline)

    def after_recorded_timeout(self, timeout: Outcome) -> Outcome:
        return RELEASED  # the store has counted the attempt, and set the time of the retry

    @property
    def may_have_failed_offline(self) -> bool:
        counted = self.outcome.kind in ("retry", "failed")
        return counted and bool(self.row.requires_network) and not is_final(self.outcome.exception)

    def excuse_offline(self) -> None:
        """Do not count this failure: the network turns out to have gone."""
        self.outcome = self.outcome._replace(kind="offline", delay_ms=0)

    @property
    def timeout_ms(self) -> float:
        default = self.handler.timeout_ms
        return default if self.row.overrides is None else self.row.own_options().get("timeout_ms", default)

    @property
    def exclusive(self) -> bool:
        return self.row.order_key is not None or self.services.has_concurrency_limit(self.row.type)

    @property
    def idempotency_key(self) -> str:
        row, store = self.row, self.services.identity
        assert row.created_at is not None, "the claim left out the columns that a key needs"
        if int(row.id) <= store.last_v1_job_id and row.edited_at is None:
            return row.id  # a receiver may have seen this key from 0.1.0
        # A store that is restored from a backup gives out ids again, so the time of the enqueue counts too.
        return (
            f"{store.id}-{row.id}-{blake2s(b'%d %b' % (row.created_at, row.raw), digest_size=8).hexdigest()}"
        )
