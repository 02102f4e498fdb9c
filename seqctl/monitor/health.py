"""The health document, in open-sequence's shape, and the thresholds that `seqctl health` applies to it."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from seqctl.errors import InvalidInputError, SeqctlError, UnreachableError
from seqctl.monitor.findings import BEHIND_AFTER_MS
from seqctl.monitor.overview import Overview
from seqctl.policy.text import plural
from seqctl.policy.units import format_duration, format_time
from seqctl.settings import Settings

KEY_PATH = "/v1/engine/health"
TOKEN_PATH = "/v1/admin/engine/health"
_TIMEOUT_S = 4
_MAX_REPLY_BYTES = 8 << 20


class Limits(NamedTuple):
    max_age_ms: float | None
    max_depth: int | None
    max_dead: int | None
    min_workers: int | None


def document(overview: Overview) -> dict[str, Any]:
    """`queues` and `jobs` are open-sequence's, where "jobs" are schedules. The other keys are ours."""

    def queues(kind: str) -> list[dict[str, Any]]:
        rows = (row for row in overview.queues if row.kind == kind and row.depth)
        return [{"queue": row.queue, "depth": row.depth, "oldestMs": row.oldest_ms} for row in rows]

    runs = dict(overview.job_locks or {})
    for schedule in overview.schedules:  # both programs may have one of this name: the later run counts
        runs[schedule.name] = max(schedule.last_run_at or 0, runs.get(schedule.name) or 0)
    foreign_only = overview.job_locks is not None and not overview.working
    return {
        "queues": queues("messages"),
        "jobs": {name: format_time(at) if at else None for name, at in sorted(runs.items())},
        "job_queues": queues("jobs"),
        "dead": sum(row.gave_up for row in overview.queues if row.kind == "messages"),
        "failed": sum(row.gave_up for row in overview.queues if row.kind == "jobs"),
        "paused_queues": {row.queue: row.pause.reason for row in overview.queues if row.pause},
        "workers": None if overview.workers is None or foreign_only else len(overview.working),
    }


def problems(health: dict[str, Any], limits: Limits) -> list[str]:
    """A threshold that cannot be checked counts as crossed."""
    found = []
    queues = [*health["queues"], *health.get("job_queues", ())]
    for row in queues:
        if limits.max_depth is not None and row["depth"] > limits.max_depth:
            found.append(f"{row['queue']} has a depth of {row['depth']:,}, over {limits.max_depth:,}.")
        if limits.max_age_ms is not None and (row["oldestMs"] or 0) > limits.max_age_ms:
            ages = f"{format_duration(row['oldestMs'])}, over {format_duration(limits.max_age_ms)}"
            found.append(f"The oldest in {row['queue']} has waited {ages}.")
    if limits.max_dead is not None:
        if "dead" not in health:
            found.append("--max-dead cannot be checked: this server does not report dead letters.")
        elif health["dead"] + health["failed"] > limits.max_dead:
            counts = f"{plural(health['dead'], 'dead letter')} and {plural(health['failed'], 'failed job')}"
            found.append(f"{counts}, over {limits.max_dead:,}.")
    workers = health.get("workers")
    if limits.min_workers and workers is None:
        found.append("--min-workers cannot be met: no seqctl worker is on record here.")
    elif limits.min_workers and workers < limits.min_workers:  # type: ignore[operator]
        found.append(f"{plural(health['workers'], 'live worker')}, under {limits.min_workers:,}.")
    elif (
        limits.min_workers is None
        and workers == 0
        and any((row["oldestMs"] or 0) > BEHIND_AFTER_MS for row in queues)
    ):
        found.append("Work has waited over a minute, and no worker is live.")
    return found


def fetch(url: str, settings: Settings, announce: Callable[[str], None]) -> dict[str, Any]:
    """The health document of a running server. `url` is its address, or one of the two endpoints."""
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.parse import urlsplit
    from urllib.request import Request, urlopen

    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = (
            parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
        )
    except ValueError:
        valid = False
    if not valid:
        raise InvalidInputError("--url takes an address like http://localhost:8080, with no password in it.")
    path = parts.path.rstrip("/")
    if not path.endswith((KEY_PATH, TOKEN_PATH)):
        path += TOKEN_PATH if settings.admin_token or not settings.admin_key else KEY_PATH
    by_token = path.endswith(TOKEN_PATH)
    variable, secret = (
        ("SEQ_ADMIN_TOKEN", settings.admin_token) if by_token else ("SEQ_ADMIN_KEY", settings.admin_key)
    )
    if not secret:
        raise InvalidInputError(f"--url needs {variable} to be set.")
    announce(target := f"{parts.scheme}://{parts.netloc}{path}")
    request = Request(target)
    request.add_unredirected_header("Authorization", f"Bearer {secret}")
    try:
        with urlopen(request, timeout=_TIMEOUT_S) as response:
            health: dict[str, Any] = json.loads(response.read(_MAX_REPLY_BYTES))["data"]
        problems(health, Limits(0, 0, 0, 1)), health["jobs"].items()  # raises if the shape is wrong
    except HTTPError as error:
        if error.code in (401, 403):
            raise InvalidInputError(f"{target} refused {variable}. Check its value.") from None
        failure = UnreachableError if error.code >= 500 else SeqctlError
        raise failure(f"{target} answered HTTP {error.code}. Check the server and its store.") from None
    except (OSError, HTTPException) as error:
        raise UnreachableError(f"Cannot reach {target}: {getattr(error, 'reason', error)}.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SeqctlError(f"{target} did not answer with a health document. Check the URL.") from None
    return health
