"""One worker's part in keeping the stored schedules in step with what the live workers declare."""

import threading
from collections.abc import Callable, Mapping
from typing import cast

from seqctl.db.declarations import Declarations
from seqctl.db.queries import Statement
from seqctl.schedules.record import Declaration, ScheduleRecord
from seqctl.schedules.roster import KIND, MEMBER, Roster
from seqctl.schedules.store import ScheduleStore
from seqctl.schedules.timing import Timing
from seqctl.settings import UNNAMED, AppName
from seqctl.work.handler import Handler
from seqctl.work.source import MaintenanceTask


def timing_of(handler: Handler) -> Timing:
    return cast(Timing, handler.options["timing"])


def declaration_of(handler: Handler, app: AppName) -> Declaration:
    given = handler.options
    return Declaration(app.name, str(timing_of(handler)), given["action"], given["digest"], app.former)


class Registrar:
    """A worker puts only its own declarations in force, so a stale view of the others cannot bring theirs back.

    A worker with no schedule runs `task` too, since it may be the version that has dropped the last one.
    """

    def __init__(
        self,
        store: ScheduleStore,
        worker_id: str,
        app: AppName,
        handlers: Mapping[str, Handler],
        warn: Callable[[str, str], object],
    ) -> None:
        self.task = MaintenanceTask("Recording schedules", self._watch, 1, frees_work=False)
        self._store = store
        self._worker_id = worker_id
        self._app = app.name
        self._warn = warn
        self._own = {name: declaration_of(handler, app) for name, handler in handlers.items()}
        self._timings = {name: timing_of(handler) for name, handler in handlers.items()}
        self._declarations = Declarations(store.db, worker_id, KIND)
        self._lock = threading.RLock()  # the poller and the maintenance thread both call

    def _watch(self) -> bool:
        with self._lock:
            if self._declarations.changed():
                self.sync()
        return False

    def sync(self) -> None:
        with self._lock:
            roster = self._read()
            found = {name: roster.find(name, own) for name, own in self._own.items()}
            if missing := [name for name, record in found.items() if record is None]:
                self._store.add({name: (self._own[name], self._timings[name]) for name in missing})
                roster = self._read()
            self._write(roster)

    def _read(self) -> Roster:
        # The records first. A worker declares before it writes one, so we then see whoever wrote what we read.
        records, live = self._store.declared(), self._declarations.live()
        if not any(declared.worker == self._worker_id for declared in live):
            bodies = {(self._app, name): own.json for name, own in self._own.items()}
            self._store.db.run(*self._declarations.declare(bodies | {(self._app, MEMBER): "null"}))
            live = self._declarations.live()
        return Roster(records, live)

    def _write(self, roster: Roster) -> None:
        store, carried = self._store, list[ScheduleRecord]()
        found = {name: record for name, own in self._own.items() if (record := roster.find(name, own))}
        # Only our own app's: just after our start, another app's worker that has died may still count as live.
        apps = {self._app, *(record.app for record in found.values())}
        dropped = [
            record
            for record in roster.records
            if not record.retired and roster.is_dropped(record) and apps & {record.app, record.heir}
        ]
        changes: dict[int, Statement] = {record.id: store.retiring(record) for record in dropped}
        for name, record in found.items():
            own = self._own[name]
            is_carried = record.app in own.earlier_apps
            in_force = own.json if roster.prevails(record, own) else record.in_force
            if is_carried or record.retired or in_force != record.in_force:
                app = own.app if is_carried else record.app
                # The heir stays if we are an older version of it, so that this is retired once we have gone.
                heir = record.heir if record.heir in apps - {app} else None
                declared = record._replace(app=app, heir=heir)
                changes[record.id] = store.declaring(declared, roster.versions_with(record, own), in_force)
                carried += [record] * is_carried
        for record in roster.left_behind(carried) if carried else ():
            changes[record.id] = store.bequeathing(record, self._app)
        if changes:  # in the order of their ids, so that two workers cannot deadlock
            store.db.run(*(changes[id] for id in sorted(changes)))
        for record in dropped if self._app == UNNAMED else ():
            self._warn(
                "warning",
                f"No live worker declares the schedule {record.label}, so it is retired and will not be reported as "
                "overdue. If it is another app's, give each app a name in seqctl.toml.",
            )
