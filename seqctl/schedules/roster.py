"""Which stored schedule a declaration is about, which declaration is in force, and what is retired. It does no I/O.

Each worker declares its schedules, and also that it is one of its app's workers, which matters when it has none.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from seqctl.db.declarations import Declared
from seqctl.schedules.record import Declaration, Declarer, ScheduleRecord

KIND = "schedules"
MEMBER = ""  # in place of a schedule's name: this worker belongs to the app

_MOST_VERSIONS = 20


def record_of(declaration: Declaration, namesakes: Sequence[ScheduleRecord]) -> ScheduleRecord | None:
    """Of the stored schedules with its name, the one that a declaration is about.

    That is its own app's. Failing that, an app that has been given a name shares one with its older versions, so that
    no tick runs twice. They know each other by the action: if that differs, they are two apps.
    """
    for record in namesakes:
        if record.app == declaration.app:
            return record
    for record in namesakes:
        older_name = record.app if record.app in declaration.earlier_apps else declaration.app
        if any((each.app, each.action) == (older_name, declaration.action) for each in record.versions):
            return record
    return None


class Roster:
    """The stored schedules beside the live workers' declarations. A worker that is stopping has no say."""

    def __init__(self, records: Sequence[ScheduleRecord], live: Iterable[Declared]) -> None:
        self.records = records
        self._by_name: dict[str, list[ScheduleRecord]] = defaultdict(list)
        for record in records:
            self._by_name[record.name].append(record)
        self._declarers: dict[int, list[Declarer]] = defaultdict(list)
        self._live_apps: set[str] = set()
        for declared in live:
            if declared.stopping:
                continue
            self._live_apps.add(declared.app)
            if declared.name != MEMBER:
                declaration = msgspec.json.decode(declared.body, type=Declaration)
                if found := self.find(declared.name, declaration):
                    self._declarers[found.id].append(
                        Declarer(declared.worker, declaration, declared.declared_at)
                    )
                    # After a rollback, workers with the app's earlier name stand for it.
                    if found.app not in declaration.earlier_apps:
                        self._live_apps.add(found.app)

    def find(self, name: str, declaration: Declaration) -> ScheduleRecord | None:
        return record_of(declaration, self._by_name.get(name, ()))

    def versions_with(self, record: ScheduleRecord, own: Declaration) -> list[Declaration]:
        """The record's versions, with `own` last if it is new. Old ones that nobody holds are forgotten."""
        if own in (versions := record.versions):
            return versions
        held = {declarer.declaration for declarer in self._declarers[record.id]}
        older, recent = versions[:-_MOST_VERSIONS], versions[-_MOST_VERSIONS:]
        return [*(version for version in older if version in held), *recent, own]

    def prevails(self, record: ScheduleRecord, own: Declaration) -> bool:
        """Whether no live worker holds a declaration that was first seen after `own`."""
        versions = self.versions_with(record, own)
        later = versions[versions.index(own) + 1 :]
        return not any(declarer.declaration in later for declarer in self._declarers[record.id])

    def is_dropped(self, record: ScheduleRecord) -> bool:
        """Whether its app has live workers, and none of them declares it."""
        return not self._declarers[record.id] and not self._live_apps.isdisjoint((record.app, record.heir))

    def left_behind(self, carried: Sequence[ScheduleRecord]) -> list[ScheduleRecord]:
        """The other schedules of the app that takes these with it to its new name.

        Those that a live worker with none of the carried ones declares are another app's.
        """
        ids = {record.id for record in carried}
        kin = {declarer.worker for id in ids for declarer in self._declarers[id]}
        return [
            record
            for record in self.records
            if any(record.app == each.app for each in carried)
            and record.id not in ids
            and all(declarer.worker in kin for declarer in self._declarers[record.id])
        ]

    def report(self, record: ScheduleRecord) -> ScheduleRecord:
        """The record with its declarers, and retired even if no worker has yet written that down."""
        retired_at = record.retired_at or (record.now if self.is_dropped(record) else None)
        return record._replace(declarers=tuple(self._declarers[record.id]), retired_at=retired_at)
