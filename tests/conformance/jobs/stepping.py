"""A worker's dealings with the job store, one step at a time and with no threads."""

from seqctl.db.queries import Query
from seqctl.jobs.maintenance import Maintenance
from seqctl.jobs.source import JobSource
from seqctl.policy.options import backoff_of
from seqctl.work import Handler

LEASE_MS = 30_000


class Stepper:
    """`types` maps each job type to its options. A stepper that is simply dropped has crashed."""

    def __init__(self, app, types, *, name="worker", queues=None):
        self.online, self.notes = True, []
        self.handlers = [
            Handler(
                "jobs",
                type,
                given.get("queue", "default"),
                print,
                False,
                backoff_of({"jitter": False} | given),
                30_000,
                LEASE_MS,
                given,
            )
            for type, given in types.items()
        ]
        slots = {handler.queue: 1000 for handler in self.handlers}
        retention = {queue: {} for queue in slots} | (queues or {})
        self.source = JobSource(
            app.stores.job_store(),
            self.handlers,
            slots,
            name,
            lambda: self.online,
            lambda store: Maintenance(store, retention, LEASE_MS, lambda *note: self.notes.append(note)),
        )

    def step(self, count, finished=(), queue="default"):
        """One exchange, on what the worker already believes."""
        return self.source.exchange(finished, {queue: count} if count else {})

    def claim(self, count=100, queue="default"):
        """Take a fresh look, then claim until there are `count` or nothing more is due."""
        self.source.refresh()
        jobs = []
        while len(jobs) < count:
            jobs += self.step(count - len(jobs), queue=queue).claimed
            due_at = self.source._outlook.next_due_at([queue])
            if due_at is None or due_at > self.source._store.db.clock():
                break
        return jobs

    def complete(self, *jobs):
        """Returns whether the store took the outcomes."""
        return not self.step(0, jobs).refused

    def fail(self, job, error=None):
        job.outcome = job.judge(error or RuntimeError("no"))
        return self.complete(job)

    def detach(self, job, external_id="outside"):
        job.detach(external_id)
        return self.complete(job)

    def close(self):
        self.source.close()


def ids(jobs):
    return [job.id for job in jobs]


def sql(app, text, /, **params):
    db = app.stores.db
    return db.rows((Query(text, db.dialect, report=True), params))
