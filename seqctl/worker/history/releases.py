"""When each release of an app began. A worker's SEQ_RELEASE names its release."""

import os
from typing import NamedTuple

from seqctl.db.database import Database
from seqctl.db.declarations import LOST_AFTER_MS
from seqctl.policy.text import storable
from seqctl.settings import UNNAMED
from seqctl.worker.history.counts import HOUR, KEPT

_MAX_CHARS = 120
_MOST_READ = 1000


class Release(NamedTuple):
    at: int
    app: str
    name: str
    again: bool  # it had run before another release: a rollback

    def describe(self) -> str:
        of = "" if self.app == UNNAMED else f" of {self.app}"
        return f"{'back to release' if self.again else 'release'} {self.name}{of}"


def own_release() -> str | None:
    return storable(os.environ.get("SEQ_RELEASE", "").strip(), _MAX_CHARS) or None


def read_releases(db: Database, since: int, most: int = _MOST_READ) -> list[Release]:
    """The latest ones, oldest first."""
    rows = db.rows(db.queries("worker")("releases", since=since, most=most))
    return [Release(at, app, name, bool(again)) for at, app, name, again in reversed(rows)]


class ReleaseMarker:
    """Marks one worker's release, if this worker begins it.

    A release that is new is marked at once. One that has run before is marked again only when the latest release
    has no live worker left. So an old worker that restarts in the middle of a deploy is not taken for a rollback.
    """

    def __init__(self, db: Database, worker: str, app: str, release: str | None) -> None:
        self._db = db
        self._queries = db.queries("worker")
        self._own = {"worker": worker, "app": app, "release": release}
        self._release = release
        self._started_at: int | None = None
        self._decided = release is None

    def run(self) -> None:
        """Call about once a second. It does nothing once the question is decided."""
        if self._decided:
            return
        queries, own = self._queries, self._own
        if self._started_at is None:
            ((self._started_at,),) = self._db.rows(queries("note_release", **own))
        latest = self._db.rows(queries("latest_release", lost_after=LOST_AFTER_MS * 1000, **own))
        number, name, at, is_live, ran_before = latest[0] if latest else (0, None, 0, False, False)
        if name == self._release or (ran_before and at > self._started_at):
            self._decided = True
        elif not (ran_before and is_live):
            # If another worker takes this number first, the next call looks again.
            self._db.run(
                queries("mark_release", number=number + 1, at=self._started_at, again=ran_before, **own),
                queries("drop_releases", number=number + 1, age=KEPT[HOUR], **own),
            )
