"""Everything that a store holds, as seqctl reads it."""

from itertools import chain

from seqctl.policy.payloads import readable
from seqctl.records import Scope
from seqctl.schedules.store import ScheduleStore

FROZEN_AT = 1_798_761_600_000_000  # the start of 2027


def contents(app):
    stores, db = app.stores, app.stores.db
    messages = app.driver.peek("mail", 100)
    return {
        "messages": [
            {"id": m.id, "payload": readable(m.raw), "reads": m.read_count, "due_in_us": m.due_in_us}
            for m in messages
        ],
        "dead": [letter.as_json() for letter in chain.from_iterable(app.driver.dead.scan(Scope()))],
        "pauses": [{"queue": queue, **pause._asdict()} for queue, pause in app.driver.pauses().items()],
        "jobs": [job.as_json() for job in chain.from_iterable(stores.jobs.scan(Scope()))] if db else [],
        "schedules": [schedule.as_json() for schedule in ScheduleStore(db).all()] if db else [],
    }
