"""What is wrong, worst first. `status`, `health` and the metrics all get their verdict here."""

import time
from typing import NamedTuple

from seqctl.monitor.causes import Causes, read_causes
from seqctl.monitor.checks import (
    deploys,
    failures,
    open_sequence,
    overruns,
    schedules,
    store,
    waiting,
    workers,
)
from seqctl.monitor.finding import Finding
from seqctl.monitor.motion import Motion
from seqctl.monitor.overview import Overview
from seqctl.policy.units import format_age, to_datetime
from seqctl.stores import Stores

# Within a severity, findings keep this order, which puts causes before their effects.
_TOPICS = (store, overruns, workers, open_sequence, deploys, waiting, schedules)
_RESAMPLE_S = 5
_DAY_MS = 86_400_000


class Diagnosis(NamedTuple):
    findings: list[Finding]
    causes: Causes


class Examiner:
    """Keep one for a live view: it reads the causes again only every few seconds, or when another queue has some."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._causes = Causes([], [], {})
        self._motion = Motion(stores)
        self._stale_at = 0.0
        self._troubled: object = None

    def examine(self, overview: Overview) -> Diagnosis:
        troubled = {(row.key, bool(row.seen_retrying), bool(row.gave_up)) for row in overview.queues}
        if time.monotonic() >= self._stale_at or troubled != self._troubled:
            self._causes, self._troubled = read_causes(self._stores, overview), troubled
            self._stale_at = time.monotonic() + _RESAMPLE_S
        self._motion.mark(overview, waiting.seem_stuck(self._stores, overview))
        found = [
            *(finding for topic in _TOPICS for finding in topic.findings(self._stores, overview)),
            *failures.findings(overview, self._causes),
        ]
        found = _merge_outage(found)
        found.sort(key=lambda finding: (not finding.critical, finding.code != "failing"))
        return Diagnosis([_dated(finding, overview) for finding in found], self._causes)


def _merge_outage(findings: list[Finding]) -> list[Finding]:
    """With no worker up, the waiting work, the overdue schedules and the lost workers are one problem."""
    parts = [f for code in ("no_worker", "lost_worker", "overdue") for f in findings if f.code == code]
    if not parts or parts[0].code != "no_worker":
        return findings
    merged = parts[0]._replace(
        text=" ".join(part.text for part in parts),
        severity="critical" if any(part.critical for part in parts) else "warning",
        # Work may have waited its turn long before the workers went, and a worker may have been lost long before that.
        since=max((part.since for part in parts if part.since and part.code != "overdue"), default=None),
    )
    return [merged, *(finding for finding in findings if finding not in parts)]


def _dated(finding: Finding, overview: Overview) -> Finding:
    """The finding, with the time at which it began, and any release that began just before."""
    if (since := finding.since) is None:
        return finding
    form = "%H:%M" if since > overview.ago(_DAY_MS) else "%Y-%m-%d %H:%M"
    text = finding.text + "." * (not finding.text.endswith((".", "?")))
    text += f" Since {to_datetime(since):{form}} UTC ({format_age((overview.now - since) / 1000)} ago)"
    if release := overview.recent.release_before(since):
        text += f", {format_age((since - release.at) / 1000)} after {release._replace(again=False).describe()} began."
        return finding._replace(text=text, release=release.name)
    return finding._replace(text=f"{text}.")
