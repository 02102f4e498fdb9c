"""A piece of work as a claim returned it, and the outcome to write for it."""

from typing import Any

import msgspec

from seqctl.policy.outcomes import COMPLETED, Outcome


class WorkRow(msgspec.Struct, frozen=True, gc=False):
    """The fields are in the order of the columns that a claim returns."""

    id: str
    queue: str
    token: int  # the fencing token: the store accepts an outcome only with that of the latest claim
    raw: bytes  # the payload, as JSON
    attempt: int  # 1 the first time


class Settlement(msgspec.Struct, eq=False):
    """What a store needs to settle a row, and to tell event listeners about it."""

    row: WorkRow
    outcome: Outcome = COMPLETED
    payload: Any = None  # decoded, once a handler has started
    result: Any = None  # what the handler returned
    kept_result: tuple[str | None, str | None] = (
        None,
        None,
    )  # as JSON, or why not, if its type keeps results
    started_at: float = 0.0  # by time.monotonic(); 0 if no handler started
    duration_s: float = 0.0
