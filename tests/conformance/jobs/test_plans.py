"""What each query reads must not depend on the backlog or on the planner's statistics."""

from collections import defaultdict

import pytest

from seqctl import NonRetryableError, Rate
from seqctl.db.postgres import Postgres
from seqctl.db.queries import Query
from seqctl.db.sqlite import Sqlite
from seqctl.jobs.claims import Claims
from seqctl.jobs.partitions import Route
from seqctl.records import Scope
from seqctl.testing import Harness
from tests.conformance.jobs.stepping import LEASE_MS, Stepper, ids, sql

BACKLOG = 8000  # of each kind
TYPES = {
    "a": {},
    "b": {},
    "capped": {"concurrency": 2},
    "rated": {"rate": Rate(1, 86_400_000)},
    "m": {"queue": "mail"},
}
WHOLE_TABLE = {"waiting_keys", "counts", "past_retention"}  # reports that are meant to scan
READ_SO_FAR = """
    select cast(sum(pg_stat_get_xact_blocks_fetched(oid)) as bigint),
           cast(sum(pg_stat_get_xact_tuples_returned(oid)) as bigint)
    from (select indexrelid as oid from pg_index where indrelid = cast('seqctl.jobs' as regclass)
          union all select cast('seqctl.jobs' as regclass)) relations"""


class Meter:
    """The most that each query took: buffers and entries read on Postgres, virtual-machine steps on SQLite."""

    def __init__(self, app, monkeypatch):
        self.costs = defaultdict(lambda: (0, 0))
        send, execute = Postgres._send, Sqlite._execute
        gauges = {report: Query(READ_SO_FAR, "postgres", report=report) for report in (False, True)}

        def metered_send(db, pipeline, statements, **how):
            gauge = (gauges[statements[-1][0].report], {})
            results = send(db, pipeline, [gauge, *(s for one in statements for s in (one, gauge))], **how)
            for (query, _), [before], [after] in zip(statements, results[::2], results[2::2], strict=False):
                self._note(query, after[0] - before[0], after[1] - before[1])
            return results[1::2]

        def metered_execute(db, connection, statements):
            results = []
            for statement in statements:
                ticks = []
                connection.set_progress_handler(lambda ticks=ticks: ticks.append(1), 50)
                results += execute(db, connection, [statement])
                connection.set_progress_handler(None, 0)
                self._note(statement[0], len(ticks), len(ticks))
            return results

        monkeypatch.setattr(Postgres, "_send", metered_send)
        monkeypatch.setattr(Sqlite, "_execute", metered_execute)

    def _note(self, query, *cost):
        if query.name and query.name not in WHOLE_TABLE:
            self.costs[query.name] = tuple(map(max, self.costs[query.name], cost))

    def take(self):
        costs = dict(self.costs)
        self.costs.clear()
        return costs


def add_jobs(app, columns):
    """`columns` is SQL for the type, state, priority, run_at, expires_at, order_key and dedupe_key of job n."""
    sql(
        app,
        "insert into seqctl.jobs (type, state, priority, run_at, expires_at, order_key, dedupe_key,"
        " queue, created_at, payload)"
        f" with recursive s (n) as (select 1 union all select n + 1 from s where n < {BACKLOG})"
        f" select {columns}, 'default', 1, 'null' from s",
    )


def add_backlog(app):
    now = app.stores.db.now()
    kinds = [
        f"'a', 'ready', 0, {now + 10**12}, {now + 10**13}, null, 'd' || n",
        f"'a', 'ready', 9, {now + 10**12}, null, 'later' || n, null",
        f"'a', 'ready', n - {BACKLOG // 2}, {now + 10**12}, null, null, null",
        "'unhandled', 'ready', n, 1, null, null, null",
        "'rated', 'ready', 5, 1, null, null, null",
        "'unhandled', 'ready', 5, 1, null, null, null",
        "'a', case n when 1 then 'detached' else 'parked' end, 0, 1, null, 'busy', null",
        "'a', 'failed', 0, 1, null, 'k', 'd'",
        "'a', 'detached', 0, 1, null, null, null",
    ]
    for kind in kinds:
        add_jobs(app, kind)


def do_everything(app, clock, w):
    """Runs every query of a job's life, and leaves no job behind."""
    store, admin = app.stores.job_store(), app.stores.jobs
    stray = [app.enqueue("m", queue="default", order_key=key) for key in (None, "stray")]
    sql(
        app, "update seqctl.jobs set unrouted_app = 'default' where id = any(:ids)", ids=list(map(int, stray))
    )
    expired = app.enqueue("a", dedupe_key="short", ttl_ms=1, order_key="short")
    clock.advance(1)
    app.remove(app.enqueue("a", dedupe_key="short"))
    for type in ("a", "b", "capped"):
        app.enqueue_many(type, range(2))
    keyed = app.enqueue_many("a", range(2), order_key="k")
    behind = app.enqueue("a", order_key="busy", delay_ms=10**9)
    assert app.enqueue("b", dedupe_key="d") == app.enqueue("b", dedupe_key="d")
    admin.promote(keyed[1], 0)
    admin.edit({int(keyed[1]): b"1"})
    admin.count_ahead(admin.get(keyed[1]), ["a", "b"], 10), admin.first_of_key("default", "busy")
    jobs = w.claim()
    assert len(jobs) == 8 and admin.get(expired) is None
    jobs[0].progress(0.5)
    assert w.renew(*jobs) and w.source.has_work()
    w.detach(jobs[0]), app.complete(jobs[0].id)
    for job in jobs[-2:]:
        w.fail(job, NonRetryableError())
    for state in ("failed", "detached", None):
        store.db.rows(admin._scoped("page", Scope(state=state), after=0, limit=1))
    store.db.rows(admin._scoped("page", Scope(state="failed"), after=int(keyed[0]) - 1, limit=1))
    assert sum(admin.retry(Scope([int(job.id) for job in jobs[-2:]]))) == 2
    clock.advance(LEASE_MS)
    jobs = w.claim()
    assert len(jobs) == 7
    while jobs:
        jobs = w.step(5, jobs).claimed
    w.complete(*w.claim(queue="mail"))
    ranked = [app.enqueue("b", priority=priority, delay_ms=1) for priority in (8, 7, -7, -8)]
    clock.advance(1)
    jobs = w.claim()
    assert ids(jobs) == ranked and w.complete(*jobs)
    assert app.remove(behind)
    store.db.run(store.queries("seize", ids=[int(behind)], states=["ready"], token=-1))
    assert not Claims(store.db, [Route("default", "b")], "worker", LEASE_MS).any_left(
        ["default"], online=True
    )


@pytest.mark.parametrize("statistics", ["fresh", "of an empty table", "of one row"])
def test_no_query_reads_more_behind_a_backlog(app, db_dsn, monkeypatch, statistics):
    with Harness(app, db_dsn=db_dsn) as harness:
        if db_dsn.startswith("postgres"):
            sql(app, "alter table seqctl.jobs set (autovacuum_enabled = off)")
        if statistics == "of one row":
            app.enqueue("unhandled")
        sql(app, "analyze seqctl.jobs")
        w, meter = Stepper(app, TYPES), Meter(app, monkeypatch)
        app.enqueue("rated")
        w.complete(*w.claim())  # uses up the rate
        do_everything(app, harness.clock, w)  # also prepares every plan
        alone = meter.take()
        add_backlog(app)
        if statistics == "fresh":
            sql(app, "analyze seqctl.jobs")
        do_everything(app, harness.clock, w)
        behind = meter.take()
        w.close()
    assert behind.keys() >= {
        "partition_heads",
        "claim",
        "claim_merged",
        "wake",
        "settle",
        "delete",
        "elect",
        "park",
        "take_over",
        "move",
    }
    grown = {
        name: (alone[name], cost)
        for name, cost in behind.items()
        if cost[0] > 4 * alone[name][0] + 20 or cost[1] > 2 * alone[name][1] + 30  # the indexes are deeper
    }
    assert grown == {}


def test_finding_new_keyed_jobs_does_not_walk_those_that_were_admitted(app, harness, monkeypatch):
    app.enqueue_many("a", range(BACKLOG), order_key=str)
    sql(app, "analyze seqctl.jobs")  # every job is new, so any index seems to find one at once
    sql(app, "update seqctl.jobs set state = 'parked'")
    store = app.stores.job_store()
    new_jobs = store.queries("new_keyed_jobs", queue="default", limit=10)
    store.db.rows(new_jobs)  # marks the dead entries
    meter = Meter(app, monkeypatch)
    assert store.db.rows(new_jobs) == []
    assert meter.take()["new_keyed_jobs"][1] < 100


def test_a_first_start_does_not_scan_the_backlog_for_each_type(app, harness, monkeypatch):
    app.enqueue("t0", queue="mail")
    scans, run = [], type(app.stores.db)._run
    unrouted_jobs = app.stores.job_store().queries("unrouted_jobs")[0]
    monkeypatch.setattr(
        type(app.stores.db),
        "_run",
        lambda db, batch: scans.extend(q for q, _ in batch if q is unrouted_jobs) or run(db, batch),
    )
    w = Stepper(app, {f"t{n}": {"queue": "mail"} for n in range(5)})
    assert len(w.claim(queue="mail")) == 1
    w.close()
    assert scans == []


@pytest.mark.parametrize("priority", ["0", "n", "-n", "n % 3"])
@pytest.mark.parametrize("run", [1, 40])
def test_a_claim_of_many_types_reads_about_what_it_takes(app, worker, monkeypatch, priority, run):
    types, at_once = 150, 300
    add_jobs(app, f"'t' || (n / {run} % {types}), 'ready', {priority}, 1, null, null, null")
    w = worker(*(f"t{n}" for n in range(types)))
    w.claim(4 * at_once)  # it learns how the types take turns
    meter, claims, taken = Meter(app, monkeypatch), 0, 0
    while taken < 5 * at_once:
        claimed = w.step(at_once).claimed
        claims, taken = claims + (len(claimed) > 1), taken + len(claimed)
    assert claims <= 15
    assert 0 < max(read for name, (_, read) in meter.take().items() if "claim" in name) < 20 * at_once
