"""Row checks: the row decides whether a message means work."""

import sqlite3
import subprocess
import sys
import threading
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress

import psycopg
import pytest

from seqctl import InvalidInputError, NonRetryableError, Row
from seqctl.db.database import BusyError
from seqctl.messages.locks import RowLocks
from seqctl.settings import Settings
from seqctl.stores import Stores, open_database
from seqctl.testing import Harness
from seqctl.worker.log import Log
from tests.support.letters import bury, letters, live_payloads, scope_of
from tests.support.servers import PgBouncer
from tests.support.waiting import wait_for

RUN = Row("runs", key="run_id", todo={"status": "running"})
postgres_only = pytest.mark.parametrize("kind", ["postgres"])
sqlite_only = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture(params=["postgres", "pgbouncer", "sqlite"])
def kind(request):
    return request.param


@pytest.fixture
def harness(app, settings_for, kind, monkeypatch):
    monkeypatch.setenv("SEQ_DB_POOL", "3")
    with Harness(app, **settings_for(kind)) as harness:
        yield harness


@pytest.fixture
def sql(harness, settings_for, kind):
    """Runs a statement as another program would, on a table that holds the running run r1."""
    dsn = settings_for(kind)["db_dsn"]
    if kind == "sqlite":
        conn = sqlite3.connect(
            dsn.removeprefix("sqlite:///"), 5, isolation_level=None, check_same_thread=False
        )
    else:
        conn = psycopg.connect(dsn, autocommit=True, prepare_threshold=None)

    def run(statement):
        cursor = conn.execute(statement)
        return cursor.fetchall() if cursor.description else []

    with closing(conn):
        run("create table runs (id text primary key, status text)")
        run("insert into runs values ('r1', 'running')")
        yield run


def mark(message, status):
    message.conn.execute(f"update runs set status = '{status}' where id = '{message.row['id']}'")


def work(app):
    """Run what is due, and return the count of each outcome."""
    app.run(burst=True, log=(log := Log()))
    [tally] = log.tallies.values()
    return {outcome: count for outcome, count in tally.outcomes.items() if count}


@contextmanager
def holding(app, id):
    """As a consumer in another worker would."""
    with closing(RowLocks(app.stores.db, 1)) as locks, locks.transaction(f"runs {id}") as conn:
        if app.stores.db.dialect == "postgres":
            conn.execute("select from runs where id = %s for update", [id])
        yield


def test_finished_and_missing_rows_are_stale(app, sql):
    seen = []

    @app.consumer("q", row=RUN, concurrency=1)
    def consume(message):
        seen.append(message.row)
        mark(message, "done")

    app.send_many("q", [{"run_id": "r1"}, {"run_id": "r1"}, {"run_id": "gone' or ''='"}])
    assert work(app) == {"completed": 1, "stale": 2}
    assert seen == [{"id": "r1", "status": "running"}]
    assert (sql("select status from runs"), app.driver.counts()) == ([("done",)], {})


def test_a_locked_row_is_busy_and_costs_no_read(app, harness, sql):
    reads = []
    app.consumer("q", row=RUN, max_reads=1)(lambda message: reads.append(message.read_count))
    app.send("q", {"run_id": "r1"})
    with holding(app, "r1"):
        for _ in range(2):
            assert work(app) == {"busy": 1}
            harness.clock.advance(1000)
    assert (work(app), reads) == ({"completed": 1}, [1])


def test_writes_and_sends_commit_or_roll_back_together(app, harness, sql):
    @app.consumer("q", row=RUN)
    def consume(message):
        mark(message, "done")
        app.send("next", message.read_count, conn=message.conn)
        if message.read_count == 1:
            raise OSError

    app.send("q", {"run_id": "r1"})
    assert work(app) == {"retry": 1}
    assert (sql("select status from runs"), live_payloads(app.driver, "next")) == ([("running",)], [])
    harness.drain()
    assert (sql("select status from runs"), live_payloads(app.driver, "next")) == ([("done",)], [2])


@postgres_only
def test_a_swallowed_database_error_is_not_a_success(app, harness, sql):
    @app.consumer("q", row=RUN, max_reads=1)
    def consume(message):
        mark(message, "done")
        with suppress(psycopg.Error):
            message.conn.execute("select 1 / 0")

    app.send("q", {"run_id": "r1"})
    harness.run()
    assert "rolled back" in harness.dead_letters()[0]["reason"]


@postgres_only
def test_a_connection_lost_before_the_handler_runs_costs_no_read(app, sql):
    sql("""create view doomed as select * from runs where pg_terminate_backend(pg_backend_pid())""")
    app.consumer("q", row=Row("doomed", "run_id", RUN.todo), max_reads=1)(lambda message: None)
    app.send("q", {"run_id": "r1"})
    assert work(app) == {"busy": 1}


@sqlite_only
def test_others_can_write_while_a_handler_runs(app, sql):
    app.consumer("q", row=RUN)(lambda message: sql("insert into runs values ('r2', 'new')"))
    app.send("q", {"run_id": "r1"})
    assert work(app) == {"completed": 1}


@sqlite_only
def test_a_row_stays_held_against_other_processes_until_its_holder_lets_go(app, sql):
    code = "import seqctl.messages.locks as m, seqctl.stores as s, sys\n"
    code += "with m.RowLocks(s.open_database(sys.argv[1]), 1).transaction('runs r1'): pass"

    def try_elsewhere():
        return subprocess.run([sys.executable, "-c", code, app.settings.db_dsn], capture_output=True)

    with holding(app, "r1"):
        with holding(app, "r2"):
            pass
        assert b"BusyError" in try_elsewhere().stderr
    assert try_elsewhere().returncode == 0


def test_the_pool_bounds_handlers_and_fails_none(app, harness, sql):
    inside, peaks, full = set(), [], threading.Event()

    @app.consumer("q", row=RUN, concurrency=12, max_reads=1)
    def consume(message):
        inside.add(message.id)
        peaks.append(len(inside))
        if len(inside) == 3:
            full.set()
        assert full.wait(30)
        mark(message, "done")
        inside.remove(message.id)

    sql("insert into runs values " + ", ".join(f"('r{n}', 'running')" for n in range(2, 31)))
    app.send_many("q", [{"run_id": f"r{n}"} for n in range(1, 31)])
    harness.drain()
    assert (max(peaks), sql("select status, count(*) from runs group by 1")) == (3, [("done", 30)])


@pytest.mark.parametrize(
    ("kind", "key_type", "key"),
    [
        ("postgres", "integer", 7),
        ("postgres", "bigint", "7"),
        ("postgres", "uuid", str(uuid.UUID(int=7))),
        ("postgres", "text", 7),
        ("sqlite", "integer", "7"),
        ("sqlite", "text", 7),
        ("sqlite", "", 7),
    ],
)
def test_columns_of_any_type(app, sql, kind, key_type, key):
    if kind == "postgres":
        sql("create type phase as enum ('new', 'old')")
    sql(
        f'create table "Order" (ref {key_type}, phase phase, paid boolean, tries smallint, sent_at timestamp)'
    )
    sql(f"""insert into "Order" values ({key!r}, 'new', false, 0, null)""")
    todo = {"phase": "new", "paid": False, "tries": 0, "sent_at": None}
    app.consumer("q", row=Row("Order", "ref", todo, column="ref"))(lambda message: None)
    app.send("q", {"ref": key})
    assert work(app) == {"completed": 1}


@postgres_only
def test_a_payload_that_can_name_no_row_dies_on_the_first_read(app, harness, sql):
    sql("create table orders (id integer, status text)")
    app.consumer("q", row=Row("orders", "id", RUN.todo), on_exhausted=lambda m, e: 1 / 0)(lambda m: None)
    app.send_many("q", [{"id": "seven"}, {"id": True}, {"id": ""}, [7]])
    harness.run()
    assert sorted((d["read_count"], d["reason"]) for d in harness.dead_letters()) == [
        (1, 'Cannot look up its row in orders: invalid input syntax for type integer: "seven"'),
        *[(1, "unknown payload: it has no id")] * 3,
    ]


def test_a_misspelt_column_is_an_error_and_never_stale(app, harness, sql):
    app.consumer("q", row=Row("runs", "run_id", {"state": "running"}), max_reads=1)(lambda message: None)
    app.send("q", {"run_id": "r1"})
    harness.run()
    assert "state" in harness.dead_letters()[0]["reason"]


def test_bad_declarations_are_refused():
    for table, todo in [("runs; drop", {"a": 1}), ("runs", {'a"': 1}), ("runs", {}), ("runs", "a = 1")]:
        with pytest.raises(InvalidInputError):
            Row(table, "id", todo)


@pytest.mark.parametrize("backend", ["database", "redis"])
def test_a_requeue_runs_a_failed_row_again_and_a_duplicate_does_not(app, sql, settings_for, backend):
    attempts = []

    @app.consumer("q", row=RUN, on_exhausted=lambda message, error: mark(message, "failed"))
    def consume(message):
        attempts.append(message.row["status"])
        if len(attempts) < 3:
            raise NonRetryableError("down")
        mark(message, "done")

    def after(action):
        action()
        harness.drain()
        return len(attempts), sql("select status from runs")[0][0], len(letters(app.driver))

    def send():
        app.send("q", {"run_id": "r1"})

    def requeue():
        list(app.driver.dead.retry(scope_of(letters(app.driver))))

    store = {"db_dsn": app.settings.db_dsn} | (settings_for("redis") if backend == "redis" else {})
    with Harness(app, **store) as harness:
        assert after(send) == after(send) == (1, "failed", 1)
        assert after(requeue) == after(send) == (2, "failed", 1)
        assert after(requeue) == after(send) == (3, "done", 0)
    assert attempts == ["running"] * 3


@sqlite_only
def test_a_requeue_that_could_not_reopen_the_row_is_refused(app, sql, settings_for):
    app.consumer("q", row=RUN, max_reads=1, on_exhausted=lambda m, e: mark(m, "failed"))(lambda m: 1 / 0)
    redis = settings_for("redis")
    with Harness(app, **{"db_dsn": app.settings.db_dsn} | redis) as harness:
        app.send("q", {"run_id": "r1"})
        harness.run()
    with closing(Stores(Settings(backend="redis", redis_dsn=redis["redis_dsn"]))) as alone:
        with pytest.raises(InvalidInputError, match="SEQ_DB_DSN"):
            alone.driver.dead.retry(scope_of(letters(alone.driver)))
        bury(alone.driver, "plain", [1])
        assert sum(alone.driver.dead.retry(scope_of(letters(alone.driver, "plain")))) == 1


def test_a_requeue_leaves_a_row_that_was_changed_since(app, harness, sql):
    app.consumer("q", row=RUN, max_reads=1, on_exhausted=lambda m, e: mark(m, "failed"))(lambda m: 1 / 0)
    app.send("q", {"run_id": "r1"})
    harness.run()
    sql("update runs set status = 'cancelled'")
    list(app.driver.dead.retry(scope_of(letters(app.driver))))
    assert (work(app), sql("select status from runs")) == ({"stale": 1}, [("cancelled",)])


@pytest.mark.parametrize(("gives_up", "status", "reasons"), [(False, "done", 0), (True, "failed", 1)])
def test_a_check_that_commits_late_on_its_last_read_is_done_unless_it_gave_up(
    app, harness, sql, gives_up, status, reasons
):
    @app.consumer("q", row=RUN, max_reads=1, timeout_ms=300, on_exhausted=lambda m, e: mark(m, "failed"))
    def consume(message):
        assert message.signal.wait(30)
        if not gives_up:
            mark(message, "done")

    app.send("q", {"run_id": "r1"})
    harness.run()
    assert [letter["reason"] for letter in harness.dead_letters()] == [
        "Message timed out after 300ms"
    ] * reasons
    assert (sql("select status from runs"), live_payloads(app.driver, "q")) == ([(status,)], [])


@postgres_only
def test_a_limit_on_idle_transactions_does_not_end_a_check(app, harness, sql):
    [(database,)] = sql("select current_database()")
    sql(f"alter database {database} set idle_in_transaction_session_timeout = '300ms'")

    @app.consumer("q", row=RUN, max_reads=1)
    def consume(message):
        idle = "select 1 from pg_stat_activity where pid = {} and state_change < now() - interval '400ms'"
        wait_for(lambda: sql(idle.format(message.conn.info.backend_pid)), 5)
        mark(message, "done")

    app.send("q", {"run_id": "r1"})
    assert (work(app), sql("select status from runs")) == ({"completed": 1}, [("done",)])


@postgres_only
def test_checks_of_several_workers_leave_a_pooler_one_connection_for_renewals(app, sql, postgres):
    with PgBouncer(postgres, settings={"default_pool_size": 3}) as pooler, ExitStack() as stack:
        db = stack.enter_context(closing(open_database(pooler.route(app.settings.db_dsn))))
        workers = [stack.enter_context(closing(RowLocks(db, 10))) for _ in range(2)]
        for locks in workers:
            stack.enter_context(locks.transaction("a row"))
        with pytest.raises(BusyError), workers[0].transaction("one too many"):
            pass
        assert db.now()
