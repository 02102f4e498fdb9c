"""The thread that writes a worker's history. Nothing that goes wrong here holds up work or heartbeats."""

import math
import threading
from collections.abc import Callable
from time import monotonic

from seqctl.db.database import Database
from seqctl.errors import UnreachableError
from seqctl.policy.outcomes import describe
from seqctl.worker.history import rollup
from seqctl.worker.history.outbox import Outbox
from seqctl.worker.history.releases import ReleaseMarker, own_release
from seqctl.worker.log import Log
from seqctl.worker.registry import HEARTBEAT_S


class Recorder:
    def __init__(self, db: Database, worker: str, app: str, log: Log) -> None:
        self._log = log
        self._outbox = Outbox(db, worker)
        self._marker = ReleaseMarker(db, worker, app, own_release())
        self._rollup = rollup.Rollup(db)
        self._rolled_up_at = -math.inf
        self._errors: dict[str, str] = {}

    @property
    def errors(self) -> list[str]:
        """What the store refuses just now."""
        return list(self._errors.values())

    def run(self, ended: threading.Event) -> None:
        """Until `ended`, and then once more for the last outcomes."""
        self.record()
        while not ended.wait(0 if self.roll_up() else HEARTBEAT_S):
            self.record()
        if not self.record():
            self.record()  # on a new connection, if the first had gone stale

    def record(self) -> bool:
        """Write what has ended since the last call. Returns whether the store took it."""
        self._outbox.put(*self._log.meter.take())
        written = self._try("Writing history", self._outbox.flush) is not False
        self._try("Marking the release", self._marker.run)
        return written

    def roll_up(self) -> bool:
        """Returns whether there is more to do at once."""
        if monotonic() - self._rolled_up_at < rollup.EVERY_S:
            return False
        if not (more := bool(self._try("Rolling up history", self._rollup.run))):
            self._rolled_up_at = monotonic()
        return more

    def _try(self, what: str, step: Callable[[], bool | None]) -> bool | None:
        """The step's result, or False if it failed."""
        try:
            result = step()
        except UnreachableError:  # an outage is reported elsewhere
            return False
        except Exception as error:
            text = f"{what} failed: {describe(error)}"
            if what not in self._errors:
                self._log.warn("warning", f"{text} Trying again.")
            self._errors[what] = text
            return False
        self._errors.pop(what, None)
        return result
