"""A worker's dealings with the job store, one step at a time and with no threads."""

import itertools

from seqctl.db.queries import Query
from seqctl.jobs.deploys import WorkerTypes
from seqctl.jobs.maintenance import JobMaintenance
from seqctl.jobs.network import Network
from seqctl.jobs.source import JobSource
from seqctl.jobs.store import JobStore
from seqctl.policy.options import backoff_of
from seqctl.settings import AppName
from seqctl.work.context import attempt_of
from seqctl.work.handler import JOBS, Handler
from seqctl.worker.registry import Report, WorkerRegistry

LEASE_MS = 30_000
_numbers = itertools.count(1)


class Stepper:
    """`types` maps each job type to its options. It deals in jobs as a handler sees them.

    A stepper that is simply dropped has crashed.
    """

    def __init__(self, app, types, *, name=None, queues=None, app_name="default"):
        self.online, self.notes = True, []
        self._maintenance_is_due = True
        handlers = [
            Handler(
                kind=JOBS,
                name=type,
                queue=given.get("queue", "default"),
                function=print,
                executor="thread",
                backoff=backoff_of({"jitter": False} | given),
                timeout_ms=30_000,
                lease_ms=LEASE_MS,
                options={"queue": "default"} | given,
            )
            for type, given in types.items()
        ]
        self.name, store = name or f"worker-{next(_numbers)}", app.stores.job_store()
        self._registry, own = WorkerRegistry(store.db), JobStore(store.db.separate(), store.events)
        app_name = app_name if isinstance(app_name, AppName) else AppName(app_name)
        declared = WorkerTypes(own, self.name, app_name, self._warn)
        handlers = declared.start(handlers)
        slots = {handler.queue: 1000 for handler in handlers}
        settings = {queue: {} for queue in slots} | (queues or {})
        network = Network(self, self._warn)
        maintenance = JobMaintenance(own, declared, settings, self._warn)
        self.source = JobSource(store, handlers, slots, maintenance, self.name, network)

    def is_online(self):
        return self.online

    def _warn(self, *note):
        self.notes.append(note)

    def maintain(self, *only):
        """Run the maintenance tasks, or only those named. Returns whether any had something to do."""
        return sum(task.run() for task in self.source.maintenance if not only or task.name in only) > 0

    def refresh(self):
        self._maintenance_is_due = True
        self.source.refresh()

    def step(self, count, finished=(), queue="default"):
        """One poll, on what the worker already knows. Maintenance runs first after a start or a refresh."""
        if self._maintenance_is_due:
            self._maintenance_is_due = False
            while self.maintain():
                pass
        poll = self.source.settle_and_claim(list(map(attempt_of, finished)), {queue: count} if count else {})
        jobs = {attempt: attempt.context() for attempt in poll.claimed}
        return poll._replace(
            refused=[job for job in finished if attempt_of(job) in poll.refused],
            claimed=list(jobs.values()),
            poison_candidates=[jobs[attempt] for attempt in poll.poison_candidates],
        )

    def claim(self, count=100, queue="default"):
        """Take a fresh look, then claim until there are `count` or nothing more is due."""
        self.refresh()
        jobs = []
        while len(jobs) < count:
            poll = self.step(count - len(jobs), queue=queue)
            jobs += poll.claimed
            if poll.wait_s != 0:
                break
        return jobs

    def renew(self, *jobs):
        """Returns whether they are all still this worker's."""
        return not self.source.renew(list(map(attempt_of, jobs)))

    def complete(self, *jobs):
        """Returns whether the store took the outcomes."""
        return not self.step(0, jobs).refused

    def fail(self, job, error=None):
        raises(job, error or RuntimeError("no"))
        return self.complete(job)

    def detach(self, job, external_id="outside"):
        job.detach(external_id)
        return self.complete(job)

    def beat(self):
        self._registry.heartbeat(self.name, Report(), draining=False)

    def leave(self):
        """Shut down cleanly."""
        self._registry.leave(self.name)

    def close(self):
        self.source.close()


def raises(job, error):
    """Give a claimed job the outcome of a handler that raised this error."""
    attempt = attempt_of(job)
    attempt.outcome = attempt.judge(error)


def interruptions(job):
    return attempt_of(job).row.interruptions


def ids(jobs):
    return [job.id for job in jobs]


def sql(app, text, /, **params):
    db = app.stores.db
    return db.rows((Query(text, db.dialect, report=True), params))
