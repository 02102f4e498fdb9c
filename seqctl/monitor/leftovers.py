"""What a worker that ends by itself leaves behind."""

from collections.abc import Collection

from seqctl.monitor.overview import read_overview
from seqctl.policy.text import plural
from seqctl.stores import Stores

_MOST_QUEUES = 4


def left_waiting(stores: Stores, only: Collection[str] | None) -> str:
    """The work that is ready in these queues, in a few words; empty if there is none."""
    overview, parts = read_overview(stores, only, in_worker=True), []
    for row in (row for row in overview.queues if row.ready):
        types = ", ".join(sorted({count.type for count in overview.due_jobs(row)})[:3])
        note = " (paused)" if row.pause else f" ({types})" if types else ""
        parts.append(row.describe(row.ready) + note)
    more = len(parts) - _MOST_QUEUES
    return ", ".join(parts[:_MOST_QUEUES]) + f" and more in {plural(more, 'queue')}" * (more > 0)
