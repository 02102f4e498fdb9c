"""Trouble in open-sequence's own scheduler and records."""

from collections.abc import Iterator, Mapping

from seqctl.monitor.finding import Finding, Severity, listed
from seqctl.monitor.open_sequence import MOST_ROWS, Failures, OpenSequence
from seqctl.monitor.overview import Overview
from seqctl.policy.text import headline, plural
from seqctl.policy.units import format_age
from seqctl.stores import AWAITED, Stores

# The period and the lease of each of its scheduler's jobs, in seconds. Other rows of job_locks are not judged.
_JOBS = {
    "plan": (5, 20),
    "signals": (30, 120),
    "webhooks": (30, 120),
    "dialer": (30, 120),
    "poll": (60, 300),
    "reap": (60, 300),
    "calls": (60, 300),
    "retention": (86_400, 3600),
}
_SLACK_S = 35  # its docs alert when `plan` is a minute old
_SAFETY_NETS = ("signals", "webhooks", "reap", "retention")  # work gets done without these

_FAILING_FROM = 5  # recent failures; with fewer, their share means little
_RECENT_S = 900
_RUNS_WINDOW_S = 86_400
# Counted from a delivery's creation. It fails 37 hours after that at the soonest.
_DELIVERIES_WINDOW_S = 3 * 86_400


def findings(stores: Stores, overview: Overview) -> Iterator[Finding]:
    if stores.awaits_open_sequence():
        yield Finding("open_sequence_absent", AWAITED, "oseq migrate")
    engine, now = overview.open_sequence, overview.now
    if engine is None:
        return
    yield from scheduler_findings(engine.last_runs, now)
    yield from _switches(engine)
    yield from _runs(engine.failures("runs", now, window_s=_RUNS_WINDOW_S, recent_s=_RECENT_S))
    yield from _deliveries(
        engine.failures("webhook_deliveries", now, window_s=_DELIVERIES_WINDOW_S, recent_s=_RECENT_S)
    )
    yield from _endpoints(engine)
    if engine.unreadable:
        text = f"Trouble in open-sequence may not be shown: this role could not read {listed(engine.unreadable)}."
        yield Finding("open_sequence_unseen", f"{text} It needs SELECT.", _psql(r"\dp seq.*"))


def _psql(query: str) -> str:
    return f'psql "$SEQ_DB_DSN" -c "{query}"'


def scheduler_findings(runs: Mapping[str, int | None], now: int) -> Iterator[Finding]:
    """From when each job last ran, which its health endpoints also tell."""
    command = _psql("select * from seq.job_locks order by last_run_at")
    # A run may take its whole lease, and only its end is recorded.
    late = {
        job: at
        for job, (period_s, lease_s) in _JOBS.items()
        if (at := runs.get(job)) is not None and now - at > (period_s + lease_s + _SLACK_S) * 1_000_000
    }
    if late:
        vital = [job for job in late if job not in _SAFETY_NETS]
        first = (vital or [*late])[0]
        others = [job for job in late if job != first]
        text = (
            f"open-sequence's scheduler last ran {first} {format_age((now - late[first]) / 1000)} ago, and should "
            f"every {format_age(_JOBS[first][0] * 1000)}. {f'Also late: {listed(others)}. ' * bool(others)}"
            f"{'No step is being planned. ' * (first == 'plan')}Check its workers."
        )
        due_at = late[first] + _JOBS[first][0] * 1_000_000
        yield Finding("scheduler", text, command, "critical" if vital else "warning", since=due_at)
    elif runs.get("plan", now) is None:
        yield Finding(
            "scheduler", "open-sequence's planner has never run. Start one of its workers.", command
        )


def _switches(engine: OpenSequence) -> Iterator[Finding]:
    if off := [switch for switch in engine.switches or () if switch.projects_off]:
        names = listed(f"{switch.key} ({plural(switch.projects_off, 'project')})" for switch in off)
        yield Finding(
            "kill_switch",
            f"A kill switch of open-sequence holds back steps until its flag is set to true: {names}.",
            _psql("select * from seq.flags where not value"),
            "critical" if engine.paused else "warning",
            since=min(filter(None, (switch.off_since for switch in off)), default=None),
        )


def _severity(failures: Failures) -> Severity:
    return "critical" if failures.recently_bad >= max(_FAILING_FROM, failures.recently_done) else "warning"


def _details(failures: Failures) -> str:
    sample = f", counting its newest {MOST_ROWS:,}" * failures.sampled
    return f"{sample}." + (f" Most often: {headline(failures.error)}" if failures.error else "")


def _runs(failures: Failures | None) -> Iterator[Finding]:
    if failures and failures.failed:
        text = f"{plural(failures.failed, 'run')} of open-sequence failed or went to review in the last day"
        query = "select id, status, error from seq.runs where status in ('failed', 'needs_review')"
        command = _psql(f"{query} order by id desc limit 20")
        yield Finding("failed_runs", text + _details(failures), command, _severity(failures), failures.since)


def _deliveries(failures: Failures | None) -> Iterator[Finding]:
    if failures and (failures.failed or failures.retrying):
        counts = [f"{failures.failed:,} failed for good"] * bool(failures.failed)
        counts += [f"{failures.retrying:,} retrying"] * bool(failures.retrying)
        text = f"open-sequence's webhook deliveries are not arriving: {listed(counts)}{_details(failures)}"
        query = (
            "select endpoint_id, status, last_error, count(*) from seq.webhook_deliveries "
            "where status in ('failed', 'pending') group by 1, 2, 3 order by 4 desc limit 20"
        )
        yield Finding("failed_deliveries", text, _psql(query), _severity(failures), failures.since)


def _endpoints(engine: OpenSequence) -> Iterator[Finding]:
    if (disabled := engine.disabled_endpoints()) and disabled.total:
        yield Finding(
            "disabled_endpoints",
            f"open-sequence has disabled {plural(disabled.total, 'webhook endpoint')}, until POST "
            f"/v1/webhooks/ID/enable: {headline(disabled.reason)}",
            _psql("select id, disabled_reason from seq.webhook_endpoints where status = 'disabled'"),
            since=disabled.since,
        )
