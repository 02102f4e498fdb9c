"""One problem, in plain words, with the command that mends it."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    code: str  # the kind of problem
    text: str
    command: str | None = None
    severity: Literal["critical", "warning"] = (
        "warning"  # critical: work is not getting done, so wake someone
    )
    since: int | None = None  # when it began, in the store's time, where that is known
