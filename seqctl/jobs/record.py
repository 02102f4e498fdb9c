"""A job as the store keeps it, for people to look at."""

from typing import Any

from seqctl.jobs.history import read_history
from seqctl.policy import payloads
from seqctl.policy.units import format_time
from seqctl.records import Record, shown_error

STATES = ("pending", "retrying", "active", "detached", "failed")
FINISHED = ("completed", "removed", "expired")  # the job is deleted, and leaves a receipt
SELECTABLE = (*STATES, *FINISHED, "any")


def _time(at: int | None) -> str | None:
    return None if at is None else format_time(at)


class JobRecord(Record):
    type: str
    stored_state: str  # the stored state, which tells three kinds of pending apart
    attempts: int  # failures so far
    run_at: int
    priority: int
    requires_network: int
    order_key: str | None
    dedupe_key: str | None
    external_id: str | None
    expires_at: int | None
    progress: float | None
    overrides: str | None
    history: str | None
    imported_at: int | None = None
    worker: str | None = None
    lease_until: int | None = None
    interruptions: int = 0
    claims: int = 0
    edited_at: int | None = None
    last_failed_at: int | None = None
    overrun_at: int | None = None  # when its last attempt timed out, while that attempt's code still runs
    started_at: int | None = None

    @property
    def state(self) -> str:
        """`pending`, `active` or `failed`. A detached job is active, and has an `external_id`."""
        return {"active": "active", "detached": "active", "failed": "failed"}.get(
            self.stored_state, "pending"
        )

    @property
    def retrying(self) -> bool:
        return self.attempts > 0 and self.state == "pending"

    @property
    def last_worker(self) -> str | None:
        """None if it has not started, though a worker may have claimed it and handed it back."""
        return self.worker if self.started_at or self.attempts or self.state == "active" else None

    @property
    def last_event_at(self) -> int | None:
        if at := self.gave_up_at or self.last_failed_at:
            return at
        failures = read_history(self.history) if self.attempts else ()  # as 0.1.0 and exports keep it
        return failures[-1].at if failures else None

    @property
    def place(self) -> str:
        return f"{self.queue} {self.type}"

    @property
    def stored_at_ms(self) -> int:
        return (self.imported_at or self.created_at) // 1000

    @property
    def held_key(self) -> tuple[str, str] | None:
        return (self.queue, self.order_key) if self.stored_state == "detached" and self.order_key else None

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "queue": self.queue,
            "type": self.type,
            "state": self.state,
            "retrying": self.retrying,
            "payload": payloads.readable(self.raw),
            "attempts": self.attempts,
            "run_at": format_time(self.run_at),
            "last_error": shown_error(self.error),
            "external_id": self.external_id,
            "created_at": format_time(self.created_at),
            "imported_at": _time(self.imported_at),
            "edited_at": _time(self.edited_at),
            "started_at": _time(self.started_at),
            "worker": self.last_worker,
            "failed_at": _time(self.gave_up_at),
            "overrun_at": _time(self.overrun_at),
            "expires_at": _time(self.expires_at),
            "priority": self.priority,
            "order_key": self.order_key,
            "dedupe_key": self.dedupe_key,
            "requires_network": bool(self.requires_network),
            "progress": self.progress,
            "overrides": self.overrides and payloads.readable(self.overrides.encode()),
            "history": [f._asdict() | {"at": format_time(f.at)} for f in read_history(self.history)],
        }
