"""Deciding a job type's queue and limits while several versions of an app, or several apps, are up.

Each worker stores its own declarations, and every worker derives the same record from those of the live ones:

- The strictest limits hold. When no worker is live, the last record stays.
- The queue stays as it is while a live worker declares it. A named app also waits for the jobs with keys in it to end,
  and meanwhile its new workers serve that queue too. Workers of an unnamed app do not: it may be another app's.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import msgspec

from seqctl.db.declarations import Declarations
from seqctl.jobs.app_names import Live, app_of, describe_namesakes, inherited, namesakes
from seqctl.jobs.declarations import Declaration, Declarer, TypeRecord, declarers
from seqctl.jobs.store import JobStore
from seqctl.policy import rate
from seqctl.settings import UNNAMED, AppName
from seqctl.work.handler import JOBS, Handler


def decide(record: TypeRecord, live: Sequence[Declarer], has_keyed_jobs: Callable[[], bool]) -> TypeRecord:
    """The record in force, given the last one and the live workers, in the order in which they started."""
    said = [declarer.says for declarer in live]
    # A worker that is given its handler by flags cannot know the app's limits, so it can only make them stricter.
    from_code = [each for each in said if not each.by_flags]
    limits: list[Declaration | TypeRecord] = [*said] if from_code or record.by_flags else [*said, record]
    if not said or (not from_code and not any(each.concurrency or each.rate for each in said)):
        limits = [record]
    record = record._replace(
        concurrency=min((each.concurrency for each in limits if each.concurrency), default=None),
        rate=rate.strictest([each.rate for each in limits if each.rate]),
    )
    if deciding := from_code or said * record.by_flags:
        newest = deciding[-1]
        keep_ms = max((each.keep_result_ms or 0 for each in deciding), default=0)
        record = record._replace(
            backoff=newest.backoff,
            receipts=any(each.receipts for each in deciding),
            keep_result_ms=math.ceil(keep_ms) or None,
            by_flags=not from_code,
        )
    # A worker that was told to serve only other queues has no say in this.
    wanted = [each.queue for each in deciding if each.queue in each.serves]
    record = record._replace(queues=tuple(dict.fromkeys([*record.queues, *wanted])))
    if not wanted or record.queue in wanted:
        return record
    if record.app != UNNAMED and any(record.queue in each.serves for each in from_code) and has_keyed_jobs():
        return record
    # The oldest that the newest worker serves. In a named app, each worker serves those of all who started before it.
    return record._replace(queue=next((queue for queue in wanted if queue in deciding[-1].serves), wanted[0]))


def _by_type(records: Sequence[TypeRecord]) -> Mapping[str, list[TypeRecord]]:
    found = defaultdict(list)
    for record in records:
        found[record.type].append(record)
    return found


def _declaration(handlers: Sequence[Handler], app: AppName) -> Declaration:
    """From a worker's handlers of one type, of which there is one for each queue that it serves."""
    handler = handlers[0]
    given = handler.options
    return Declaration(
        queue=given["queue"],
        concurrency=given.get("concurrency"),
        rate=rate.strictest([given["rate"]]) if "rate" in given else None,
        backoff=handler.backoff,
        receipts=given.get("receipts", True),
        keep_result_ms=given.get("keep_result_ms"),
        serves=tuple(each.queue for each in handlers),
        by_flags=given.get("by_flags", False),
        loaded_from="" if given.get("by_flags") else app.loaded_from,
    )


class WorkerTypes:
    """One worker's part in keeping the records of its job types right."""

    def __init__(self, store: JobStore, worker: str, app: AppName, warn: Callable[[str, str], None]) -> None:
        self.records: Sequence[TypeRecord] = ()  # of its own types, as it last read them
        # For each two queues in which it serves versions of its app, the types that it does that for.
        self.changing: dict[tuple[str, str], list[str]] = {}
        self._store = store
        self._worker = worker
        self._app = app
        self._warn = warn
        self._declarations = Declarations(store.db, worker, JOBS.name)
        self._declared: dict[str, Declaration] = {}
        self._is_waiting = False  # a type is to change its queue once its jobs with keys have ended

    def start(self, handlers: Sequence[Handler]) -> list[Handler]:
        """Declare these types. Returns the handlers, with a copy for each other queue that the worker must serve."""
        by_type: dict[str, list[Handler]] = {}
        for handler in handlers:
            by_type.setdefault(handler.name, []).append(handler)
        self._declare(by_type)
        # Read after declaring, so that of two workers that start together, at least the later sees the other.
        records, live = self._store.types.records(), declarers(self._declarations.live())
        own_records = self._own(records, live)
        self._warn_of_namesakes(own_records, live)
        others = [
            replace(by_type[record.type][0], queue=queue)
            for record in own_records
            for queue in self._other_queues(record, records, live[record.type, record.app])
        ]
        for handler in others:
            by_type[handler.name].append(handler)
            own = self._declared[handler.name].queue
            for pair in ((own, handler.queue), (handler.queue, own)):
                self.changing.setdefault(pair, []).append(handler.name)
        if others:
            self._declare(by_type)
        while self._decide():
            pass
        return [*handlers, *others]

    def keep_in_force(self) -> bool:
        """Decide again if anything may have changed. Returns whether another worker got in the way."""
        return (self._declarations.changed() or self._is_waiting) and self._decide()

    def _declare(self, by_type: Mapping[str, Sequence[Handler]] | None = None) -> None:
        if by_type:
            self._declared = {type: _declaration(by_type[type], self._app) for type in sorted(by_type)}
        store, statements, bodies = self._store, [], {}
        records, live = _by_type(store.types.records()), declarers(self._declarations.live())
        for type, says in self._declared.items():
            if former := inherited(records[type], self._app, says, live):
                app = self._app.name
                statements += [
                    store.queries("name_type", type=type, former=former.app, app=app, queues=[says.queue]),
                    self._declarations.rename_app(type, former.app, app),
                ]
            else:
                app = app_of(records[type], self._app.name, says)
            first = TypeRecord(type, app, says.queue, queues=(says.queue,), by_flags=True)
            record = decide(first, [Declarer(self._worker, says)], bool)
            statements.append(store.types.statement("add_type", record))
            bodies[app, type] = msgspec.json.encode(says).decode()
        store.db.run(*statements, *self._declarations.declare(bodies))

    def _own(self, records: Sequence[TypeRecord], live: Live) -> list[TypeRecord]:
        return [
            record
            for record in records
            if any(declarer.worker == self._worker for declarer in live.get((record.type, record.app), ()))
        ]

    def _warn_of_namesakes(self, records: Sequence[TypeRecord], live: Live) -> None:
        for record in records:
            if apps := namesakes(live[record.type, record.app]):
                self._warn("warning", describe_namesakes(apps, record.app, record.type))
                return

    def _other_queues(
        self, record: TypeRecord, records: Sequence[TypeRecord], live: Sequence[Declarer]
    ) -> list[str]:
        """Where other versions of this app put the type's jobs, or have left some."""
        says = self._declared[record.type]
        if self._app.name == UNNAMED or says.by_flags or says.queue not in says.serves:
            return []
        of_other_apps = {r.queue for r in records if r.type == record.type and r.app != record.app}
        in_use = [record.queue, *(each.says.queue for each in live if not each.says.by_flags)]
        former = [queue for queue in record.queues if queue not in (*in_use, *says.serves, *of_other_apps)]
        left = [queue for queue in former if self._store.types.has_unfinished_jobs(queue, record.type)]
        return [queue for queue in dict.fromkeys([*in_use, *left]) if queue not in says.serves]

    def _decide(self) -> bool:
        """Returns whether a record had changed since it was read, so that it must be decided again."""
        types = self._store.types
        # In this order: a declaration that `live` misses has also raised the revision that `records` read.
        records, live = types.records(), declarers(self._declarations.live())
        own = self._own(records, live)
        if len(own) < len(self._declared):  # we were silent for so long that our declarations were forgotten
            self._declare()
            return True
        self.records = [
            decide(r, live[r.type, r.app], lambda r=r: types.has_keyed_jobs(r.queue, r.type))  # type: ignore[misc]
            for r in own
        ]
        self._is_waiting = any(
            all(each.says.queue != record.queue for each in live[record.type, record.app])
            for record in self.records
        )
        changed = [new for new, old in zip(self.records, own, strict=True) if new != old]
        updates = [types.statement("update_type", record) for record in changed]
        is_stale = bool(updates) and not all(self._store.db.run(*updates))
        self._is_waiting |= is_stale
        return is_stale
