"""Every reason that one job is not running."""

from collections.abc import Iterator, Sequence
from shlex import quote

from seqctl.jobs.admin_store import JobAdminStore
from seqctl.jobs.declarations import JobTypes, TypeRecord
from seqctl.jobs.record import JobRecord
from seqctl.monitor.checks import overruns
from seqctl.monitor.checks.deploys import misplaced
from seqctl.monitor.finding import Finding
from seqctl.monitor.types import read_types
from seqctl.policy import rate
from seqctl.policy.crashes import POISON_CANDIDATE_FROM
from seqctl.policy.text import headline, plural
from seqctl.policy.units import format_duration, format_time
from seqctl.stores import Stores
from seqctl.worker.registry import WorkerRecord, WorkerRegistry

_MOST_AHEAD = 10_000


def reasons(stores: Stores, job: JobRecord) -> list[Finding]:
    store = stores.job_store()
    now, workers = store.db.now(), WorkerRegistry(store.db).all()
    if job.state != "pending":
        return [overruns.job_reason(job, workers) or _not_pending(job, workers, now)]
    found = list(_timing(job, now))
    if pause := stores.pauses()["jobs"].get(job.queue):
        text = pause.describe(job.queue, now)
        found.append(Finding("paused", f"The queue {text}", f"seqctl queues resume {quote(job.queue)}"))
    types = read_types(stores, workers)
    if place := misplaced(types, job.queue, job.type):
        text = f"No worker looks for {job.type} in {job.queue}. {place.advice}"
        found.append(Finding("left_behind", text, place.command))
    else:
        found += _workers(job, workers, is_known=any(each.record.type == job.type for each in types))
    if job.interruptions >= POISON_CANDIDATE_FROM:
        text = (
            f"It was lost with its worker {job.interruptions} times in a row, so it runs in a child process, "
            "where a crash harms nothing else. If that child dies too, it fails."
        )
        found.append(Finding("poison_candidate", text))
    if record := store.types.of_job(job.queue, job.type):
        found += _limits(store.types, record, now)
    rivals = {each.record.type for each in types if job.queue in each.served}
    found += _order(stores.jobs, job, list({job.type, *rivals}), now)
    return found or [Finding("next", "Nothing holds it back: it is next to start.")]


def _error(job: JobRecord) -> str:
    return headline(job.error) or "no error was recorded"


def _not_pending(job: JobRecord, workers: Sequence[WorkerRecord], now: int) -> Finding:
    if job.state == "failed":
        text = f"It gave up after {plural(job.attempts, 'failure')}: {_error(job)}"
        return Finding("failed", text, f"seqctl jobs retry {job.id}")
    if job.stored_state == "detached":
        age = format_duration((now - job.run_at) / 1000)
        text = f"It was detached to {job.external_id} {age} ago, and waits for an answer."
        return Finding("detached", text, f"seqctl jobs complete {job.id}   # or: seqctl jobs fail {job.id}")
    holder = next((worker for worker in workers if worker.id == job.worker), None)
    who = f"worker {holder.report.pid} on {holder.report.host}" if holder else "a worker"
    left_ms = ((job.lease_until or 0) - now) / 1000
    if left_ms > 0 and not (holder and holder.lost):
        return Finding("running", f"It is running, on {who}.")
    when = (
        f"when its lease ends, in {format_duration(left_ms)}"
        if left_ms > 0
        else "at once, as its lease has ended"
    )
    text = f"It is held by {who}, which is lost. A live worker takes it back {when}."
    return Finding("lost_worker", text, f"seqctl worker -q {quote(job.queue)}")


def _timing(job: JobRecord, now: int) -> Iterator[Finding]:
    due = f"due in {format_duration((job.run_at - now) / 1000)}, at {format_time(job.run_at)}"
    if job.run_at > now and job.attempts:
        text = f"It is backing off after {plural(job.attempts, 'failure')}, and is {due}. The last: {_error(job)}"
        yield Finding("backing_off", text, f"seqctl jobs promote {job.id}")
    elif job.run_at > now:
        yield Finding("not_due", f"It is not due yet: it is {due}.", f"seqctl jobs promote {job.id}")
    if job.expires_at is not None and job.expires_at <= max(now, job.run_at):
        yield Finding("expired", "Its ttl ends before it can start, so a worker will drop it.")


def _workers(job: JobRecord, workers: Sequence[WorkerRecord], *, is_known: bool) -> Iterator[Finding]:
    working = [worker for worker in workers if worker.working]
    able = [worker for worker in working if worker.handles("jobs", job.queue, job.type)]
    slots = [s for worker in able for s in worker.report.slots if (s.queue, s.kind) == (job.queue, "jobs")]
    if not working and any(not worker.lost for worker in workers):
        yield Finding("no_worker", "Every live worker is failing or stopping.", "seqctl status")
    elif not working:
        yield Finding("no_worker", "No worker is live.", "seqctl worker")
    elif not able:
        text = f"No live worker has a handler for the type {job.type} in the queue {job.queue}."
        if is_known:
            yield Finding("no_handler", text, f"seqctl worker -q {quote(job.queue)}")
        else:
            yield Finding("no_handler", f"{text} Is it misspelt, or not yet deployed?", "seqctl types list")
    elif job.requires_network and not any(worker.report.online for worker in able):
        yield Finding(
            "offline", "It needs the network, and its workers are offline.", "seqctl queues workers"
        )
    elif all(s.busy >= s.size for s in slots):
        more = f"seqctl worker -q {quote(job.queue)}"
        yield Finding(
            "slots_full", f"Every slot of {job.queue} is busy ({sum(s.size for s in slots):,}).", more
        )


def _limits(types: JobTypes, record: TypeRecord, now: int) -> Iterator[Finding]:
    type, limits = record.type, types.limits(record.type, record.app)
    if limits and limits.concurrency and types.running(type, record.app) >= limits.concurrency:
        text = f"The type {type} is at its limit of {limits.concurrency:,} at once."
        yield Finding("type_limit", text, f"seqctl jobs list --type {quote(type)} --state active")
    if limits and limits.rate and not rate.room(limits.starts, limits.rate, now):
        wait = format_duration((rate.reopens_at(limits.starts, limits.rate, now) - now) / 1000)
        allowance = f"{limits.rate.max:,} in {format_duration(limits.rate.per_ms)}"
        text = (
            f"The type {type} has used its rate of {allowance}. The next may start in {wait}. "
            "A higher `rate` applies once no live worker declares this one."
        )
        yield Finding("rate_limit", text, "seqctl types list")


def _order(store: JobAdminStore, job: JobRecord, types: list[str], now: int) -> Iterator[Finding]:
    if job.order_key is not None and (first := store.first_of_key(job.queue, job.order_key)) not in (
        None,
        job.number,
    ):
        text = f"It is behind job {first}, which has the same order key ({job.order_key})."
        yield Finding("order_key", text, f"seqctl jobs why {first}")
    elif job.run_at <= now and (ahead := store.count_ahead(job, types, _MOST_AHEAD)):
        text = f"{'At least ' * (ahead >= _MOST_AHEAD)}{plural(ahead, 'job')} ahead of it in {job.queue}."
        yield Finding("ahead", text, f"seqctl jobs promote {job.id} --priority {job.priority + 1}")
