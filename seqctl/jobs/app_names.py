"""Which app a worker's job type belongs to, when apps have no name, get a new one, or share one. It does no I/O."""

from collections.abc import Mapping, Sequence

from seqctl.errors import InvalidInputError
from seqctl.jobs.declarations import Declaration, Declarer, TypeRecord
from seqctl.settings import UNNAMED, AppName

Live = Mapping[tuple[str, str], Sequence[Declarer]]  # by type and app


def app_of(of_type: Sequence[TypeRecord], app: str, says: Declaration) -> str:
    """The app under which a worker declares a type: its own, unless the jobs in its queue are another app's.

    They are if its app has since been given a name, or if it has no code and only helps out with `--exec` or `--http`.
    """
    if any(record.app == app for record in of_type):
        return app
    there = [record for record in of_type if says.queue in record.queues]
    return next((r.app for r in there if says.by_flags or app in (UNNAMED, r.former_app)), app)


def inherited(
    of_type: Sequence[TypeRecord], app: AppName, says: Declaration, live: Live
) -> TypeRecord | None:
    """The record that a type had before its app got this name. One that is in use in another queue may not be ours."""
    by_app = {record.app: record for record in of_type}
    if says.by_flags or app.name in by_app:
        return None
    for record in (by_app[name] for name in app.earlier if name in by_app):
        declared = [each.says for each in live.get((record.type, record.app), ())]
        if {record.queue, *(each.queue for each in declared if not each.by_flags)} == {says.queue}:
            return record
    return None


def queue_by_flags(records: Sequence[TypeRecord], app: str, type: str) -> str:
    """The queue of `worker --type TYPE --exec ...` when no queue is given: that of the type's jobs."""
    of_type = [record for record in records if record.type == type]
    own = [record for record in of_type if record.app == app]
    queues = sorted({record.queue for record in own or of_type})
    if len(queues) > 1:
        raise InvalidInputError(f"Apps have the type {type!r} in {' and '.join(queues)}. Choose one with -q.")
    return queues[0] if queues else "default"


def namesakes(live: Sequence[Declarer]) -> list[str]:
    """The apps, as `module:attribute`, that have one name from seqctl.toml and each their own queue for a type.

    They count as versions of one app, and so run each other's jobs. But a version is seldom loaded from another module.
    """
    queues = {(each.says.loaded_from, each.says.queue) for each in live if each.says.loaded_from}
    return sorted({app for app, queue in queues if any(a != app and q != queue for a, q in queues)})


def describe_namesakes(apps: Sequence[str], name: str, types: str) -> str:
    return (
        f"{' and '.join(apps)} both get the name {name} from seqctl.toml, so they count as versions of one app, and "
        f"run each other's jobs of {types}. If they are two apps, give each its own App(name=...) and restart them."
    )
