"""A read touches as little behind a large backlog as behind a small one."""

import psycopg
import pytest

from seqctl.db.pipeline import _SETTINGS
from seqctl.messages.driver import Changes, Read

FILL = """
with recursive n (i) as (select 1 union all select i + 1 from n where i < {count})
insert into {table} (queue, payload) select '{queue}', '1' from n"""


def buffers(conn, driver, name, **params):
    """Pages that one of the worker's statements touches, planned as on the worker's connections."""
    query, _ = driver.db.queries("messages")(name)
    values = [psycopg.sql.quote(v if v is None else str(v)) for v in driver.db.bind(query, params)]
    with conn.transaction(force_rollback=True):
        conn.execute(";".join(f"set local {setting} = '{value}'" for setting, value in _SETTINGS.items()))
        conn.execute(f"deallocate all; prepare s as {query.numbered}")
        [([plan],)] = conn.execute(f"explain (analyze, buffers, format json) execute s({', '.join(values)})")
    return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]


@pytest.mark.parametrize("backlog_in", ["q", "other"])
def test_postgres_buffers(open_driver, postgres_dsn, backlog_in):
    driver = open_driver("postgres", None)

    def costs():
        held = {m.id: m.token for m in driver.settle_and_read(Changes(), [Read("q", 10, 10**7)])[1]}
        return [
            buffers(conn, driver, "read", queue="q", count=10, visibility=10**7, unnoted=1, after=0),
            buffers(conn, driver, "message_sizes", queue="q", after=0, limit=64),
            buffers(conn, driver, "heads", queues=["q"]),
            buffers(conn, driver, "delete", ids=list(held), tokens=held),
            buffers(conn, driver, "renew", ids=list(held), tokens=held, visibility=10**8),
        ]

    with psycopg.connect(postgres_dsn, autocommit=True, prepare_threshold=None) as conn:
        conn.execute("alter table seq.queue_messages set (autovacuum_enabled = off)")
        conn.execute(FILL.format(count=1000, table="seq.queue_messages", queue=backlog_in))
        driver.send_many("q", range(100))
        conn.execute("analyze seq.queue_messages")
        small = costs()
        conn.execute(FILL.format(count=100_000, table="seq.queue_messages", queue=backlog_in))
        stale = costs()
        conn.execute("analyze seq.queue_messages")
        for large in (stale, costs()):
            assert all(cost <= 1.5 * before + 5 for cost, before in zip(large, small, strict=True)), (
                small,
                large,
            )


@pytest.mark.parametrize("backlog_in", ["q", "other"])
def test_sqlite_steps(open_driver, backlog_in):
    driver = open_driver("sqlite", None)
    driver.send_many("q", range(100))
    conn = driver.db._connection

    def steps_with(count):
        conn.execute(FILL.format(count=count, table="seq_queue_messages", queue=backlog_in))
        steps = []
        conn.set_progress_handler(lambda: steps.append(1), 1)
        driver.heads(["q"])
        held = {m.id: m.token for m in driver.settle_and_read(Changes(), [Read("q", 10, 10**7)])[1]}
        driver.renew(held, 10**8)
        assert len(driver.settle_and_read(Changes(delete=held), [])[0]) == 10
        conn.set_progress_handler(None, 1)
        return len(steps)

    small = steps_with(1000)
    assert steps_with(100_000) <= 1.1 * small


@pytest.mark.parametrize("kind", ["postgres", "pgbouncer"])
def test_stale_statistics_do_not_make_a_read_take_more_than_it_asked_for(driver, postgres_dsn):
    driver.send("q", 0)
    with psycopg.connect(postgres_dsn) as conn:
        conn.execute("analyze seq.queue_messages")
    driver.send_many("q", range(9))
    assert [len(driver.read("q", count=2)) for _ in range(6)] == [2, 2, 2, 2, 2, 0]


def test_ids_for_copies_are_reserved_without_reading_every_dead_letter(open_driver, postgres_dsn):
    """An import's connection keeps the plan that it made while the table was empty."""
    query, _ = open_driver("postgres", None).db.queries("messages")("reserved_ids")
    with psycopg.connect(postgres_dsn, prepare_threshold=None) as conn:
        conn.execute(";".join(f"set local {setting} = '{value}'" for setting, value in _SETTINGS.items()))
        conn.execute(f"prepare s as {query.numbered}; execute s(1)")
        conn.execute(
            "insert into seq.queue_dead (id, queue, payload, read_ct, created_at)"
            " select nextval('seq.queue_messages_id_seq'), 'q', '1', 1, now() from generate_series(1, 100000)"
        )
        [([plan],)] = conn.execute("explain (analyze, buffers, format json) execute s(10)")
    assert plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"] < 100
