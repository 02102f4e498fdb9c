"""Jobs whose attempt has timed out while its code runs on. jobs/sql/overruns.sql says how they are stored."""

from collections.abc import Sequence

from seqctl.jobs.attempt import JobAttempt
from seqctl.jobs.history import extend_history
from seqctl.jobs.store import JobStore, order_keys_of
from seqctl.policy.outcomes import finished_late


def record_timeouts(store: JobStore, attempts: Sequence[JobAttempt]) -> list[JobAttempt]:
    """Write each failure and tell listeners, but keep the job. Returns the attempts that are no longer ours."""
    writes = []
    for attempt in attempts:
        row, outcome = attempt.row, attempt.outcome
        is_counted = outcome.kind != "offline"
        before, after = extend_history(row.history, row.attempt, outcome) if is_counted else (None, None)
        fields = {
            "state": "failed" if outcome.kind == "failed" else "active",
            "attempts_used": int(is_counted),
            "delay": int(outcome.delay_ms * 1000) if outcome.kind == "retry" else None,
            "error": outcome.error,
            "history_before": before,
            "history_after": after,
        }
        writes.append(store.queries("record_timeout", id=int(row.id), token=row.token, **fields))
    if any(attempt.outcome.kind == "failed" for attempt in attempts):
        writes.append(store.queries("wake_waiters"))
    tokens = {attempt.row.id: attempt.row.token for attempt in attempts}
    *_, held = store.db.run(*writes, store.queries("still_held", ids=tokens.keys(), tokens=tokens))
    ours = {id for (id,) in held}
    store.events.emit_settled(attempt for attempt in attempts if attempt.row.id in ours)
    return [attempt for attempt in attempts if attempt.row.id not in ours]


def end_overruns(store: JobStore, attempts: Sequence[JobAttempt]) -> list[JobAttempt]:
    """Let go of these jobs. Returns the attempts that were no longer ours.

    A job that gave up stays failed, unless an operator has retried it meanwhile. Any other is settled as usual.
    """
    others = [attempt for attempt in attempts if not _stays_failed(store, attempt)]
    written = set(store.settle_and_wake(others))
    return [attempt for attempt in others if attempt not in written]


def _stays_failed(store: JobStore, attempt: JobAttempt) -> bool:
    row, timeout, outcome = attempt.row, attempt.recorded_timeout, attempt.outcome
    if not timeout or timeout.kind != "failed":
        return False
    fence = {"id": int(row.id), "token": row.token}
    if outcome.delay_ms and attempt.exclusive:  # its code runs until this process has gone
        lease = int(outcome.delay_ms * 1000)
        return bool(store.db.rows(store.queries("leave_failed_overrun", **fence, lease=lease)))
    error = finished_late(timeout.error, attempt.late_s) if outcome.is_done else timeout.error
    is_written = store.change(order_keys_of([row]), store.queries("end_failed_overrun", **fence, error=error))
    if not is_written and outcome.is_done:
        is_written = store.db.rows(store.queries("note_late_finish", **fence, error=error))
    if not is_written:
        return False
    attempt.outcome = timeout
    return True


def recover_failed_overruns(store: JobStore) -> bool:
    """Free the order keys and limits that failed jobs hold for code whose worker has gone."""
    ids = [id for (id,) in store.db.rows(store.queries("lost_failed_overruns"))]
    rows = store.rows(ids, ["failed"], payload=False, history=False) if ids else []
    return bool(rows and store.change(order_keys_of(rows), store.queries("recover_failed_overruns", ids=ids)))
