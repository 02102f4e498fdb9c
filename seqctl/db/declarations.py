"""What each worker's code says about its job types and schedules, kept for as long as that worker is live.

Two versions of an app, or two apps, may be up at once. So no worker overwrites what another has said: each stores its
own declarations, and `jobs` and `schedules` derive what is in force from those of the live workers.
"""

from collections.abc import Mapping
from itertools import starmap
from typing import NamedTuple

from seqctl.db.database import Database
from seqctl.db.queries import Statement

LOST_AFTER_MS = 5000  # without a heartbeat

_LOST_AFTER_US = LOST_AFTER_MS * 1000
_GAP_US = 3_000_000  # between two looks at the store, beyond which it may have been away
_SILENT_AT_START_US = 600_000_000


class Declared(NamedTuple):
    app: str
    name: str  # of the job type or schedule
    body: str  # JSON
    worker: str
    declared_at: int
    stopping: int


def live_declarations(db: Database, kind: str) -> list[Declared]:
    """For a report. Those of the worker that started first come first."""
    return _read(db, kind, db.now() - _LOST_AFTER_US, "")


def _read(db: Database, kind: str, heard_since: int, worker: str) -> list[Declared]:
    live = db.queries("db")("live_declarations", kind=kind, heard_since=heard_since, worker=worker)
    return list(starmap(Declared, db.rows(live)))


class Declarations:
    """One worker's declarations of one kind, and its view of everyone's. Call `changed` about once a second.

    While the store is away, nobody's heartbeat arrives. So after an outage, and after its own start, this worker
    watches for LOST_AFTER_MS before it takes a recently silent worker for gone.
    """

    def __init__(self, db: Database, worker: str, kind: str) -> None:
        self._db = db
        self._queries = db.queries("db")
        self._worker = worker
        self._kind = kind
        self._looked_at: int | None = None
        self._watching_since = self._heard_since = 0
        self._workers: set[tuple[str, int]] = set()
        self._changed_at = 0

    def declare(self, bodies: Mapping[tuple[str, str], str]) -> list[Statement]:
        """The statements that store these, which are by app and name."""
        return [
            self._queries("declare", worker=self._worker, kind=self._kind, app=app, name=name, body=body)
            for (app, name), body in sorted(bodies.items())
        ]

    def rename_app(self, name: str, former: str, app: str) -> Statement:
        """The statement that gives every worker's declaration of `name` to another app."""
        return self._queries("rename_app", kind=self._kind, name=name, former=former, app=app)

    def changed(self) -> bool:
        """Whether a worker has lately come, gone or begun to stop. It is much cheaper than `live`."""
        [(now,)], heartbeats = self._db.run(self._queries("now"), self._queries("heartbeats"))
        if self._looked_at is None:
            self._watching_since, self._heard_since = now, now - _SILENT_AT_START_US
        elif now - self._looked_at > _GAP_US:
            self._watching_since, self._heard_since = now, self._looked_at - _LOST_AFTER_US
        elif now - self._watching_since >= _LOST_AFTER_US:
            self._heard_since = now - _LOST_AFTER_US
        self._looked_at = now
        workers = {(id, stopping) for id, at, stopping in heartbeats if at >= self._heard_since}
        if workers != self._workers:
            self._workers, self._changed_at = workers, now
        # A worker that declares and dies before its first heartbeat changes nothing here, so also say yes now and then.
        if now - self._changed_at > 6 * _LOST_AFTER_US:
            self._changed_at = now
        return bool(self._changed_at == now or now - self._watching_since <= _LOST_AFTER_US + _GAP_US)

    def live(self) -> list[Declared]:
        """As of the last `changed`, with our own whatever our heartbeat. The worker that started first comes first."""
        if self._looked_at is None:
            self.changed()
        return _read(self._db, self._kind, self._heard_since, self._worker)
