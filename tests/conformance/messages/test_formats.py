"""open-sequence's storage formats, in both directions, with plain SQL and plain Redis commands."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from seqctl import StoreError
from seqctl.admin.move import Move
from seqctl.admin.purge import Purge
from seqctl.errors import MissingTablesError
from seqctl.messages.driver import Changes
from seqctl.settings import Settings
from seqctl.stores import Stores
from tests.support.letters import bury, dead_payloads, letters, live_payloads, read_rows, scope_of

THEIR_TABLES = """
create schema seq;
create table seq.queue_messages (
    id bigserial primary key, queue varchar(32) not null, payload jsonb not null,
    visible_at timestamptz not null default now(), read_ct integer not null default 0,
    created_at timestamptz not null default now());
create index queue_ready_idx on seq.queue_messages (queue, visible_at);
create table seq.queue_dead (
    id bigint primary key, queue varchar(32) not null, payload jsonb not null, read_ct integer not null,
    reason text, created_at timestamptz not null, dead_at timestamptz not null default now());
"""
SHAPE = """
select table_name, column_name, data_type, character_maximum_length::text, is_nullable, column_default
from information_schema.columns where table_schema = 'seq'
union all select tablename, indexname, indexdef, '', '', '' from pg_indexes where schemaname = 'seq' order by 1, 2
"""
RELATIONS = "select count(*) from pg_class"


@pytest.fixture
def sql(postgres_dsn):
    with psycopg.connect(postgres_dsn, autocommit=True) as conn:
        yield conn.execute


@pytest.fixture
def redis(redis_dsn, redis_server):
    with redis_server.client() as client:
        yield client


def read_overview(stores):
    """Every call that only reads."""
    stores.layout()
    driver = stores.driver
    scanned = [message.id for page in driver.scan("q") for message in page]
    return driver.counts(), live_payloads(driver, "q"), scanned, dead_payloads(driver), stores.pauses()


def test_our_tables_are_theirs(sql, open_driver):
    sql(THEIR_TABLES)
    theirs = sql(SHAPE).fetchall()
    open_driver("postgres")
    assert sql(SHAPE).fetchall() == theirs
    sql("drop schema seq cascade")
    open_driver("postgres")
    assert sql(SHAPE).fetchall() == theirs


def test_we_read_their_rows(sql, postgres_dsn):
    sql(THEIR_TABLES)
    sql("""insert into seq.queue_messages (queue, payload, read_ct, visible_at) values
           ('q', '{"n": 1}', 2, now()), ('q', 'null', 0, '-infinity'), ('q', '3', 0, 'infinity')""")
    sql("insert into seq.queue_dead values (1, 'q', '[]', 5, null, now())")
    with closing(Stores(Settings(postgres_dsn))) as stores:
        driver = stores.driver
        assert live_payloads(driver, "q") == [None, {"n": 1}, 3]
        assert [(m.id, m.read_count) for m in driver.read("q", count=9)] == [("2", 1), ("1", 3)]
        assert driver.archive("1", "newer")
        assert [(d.id == "1", d.error, d.read_count) for d in letters(driver)] == [
            (True, None, 5),
            (False, "newer", 3),
        ]
        assert driver.stats() == [("q", 2, None)]


def test_they_could_read_our_rows(sql, open_driver, clock):
    driver, now = open_driver("postgres"), datetime.fromtimestamp(clock() / 1e6, UTC)
    bury(driver, "q", [{"n": 1}], "max reads")
    driver.send("q", {"n": 2}, delay_ms=1500)
    assert sql("table seq.queue_dead").fetchall() == [(1, "q", {"n": 1}, 1, "max reads", now, now)]
    later = now + timedelta(seconds=1.5)
    assert sql("table seq.queue_messages").fetchall() == [(2, "q", {"n": 2}, later, 0, now)]


def test_a_role_that_may_only_select_can_look(sql, postgres_dsn):
    sql(THEIR_TABLES)
    sql("insert into seq.queue_messages (queue, payload) values ('q', '1')")
    sql("insert into seq.queue_dead values (9, 'q', '2', 5, 'why', now())")
    sql("create role onlooker login; grant usage on schema seq to onlooker")
    sql("grant select on all tables in schema seq to onlooker")
    relations = sql(RELATIONS).fetchall()
    for dsn in (postgres_dsn, postgres_dsn.replace("postgres@", "onlooker@")):
        with closing(Stores(Settings(dsn))) as stores:
            counts, *rest = read_overview(stores)
            assert (counts["q"].depth, counts["q"].dead) == (1, 1)
            assert rest == [[1], ["1"], [2], {"messages": {}, "jobs": {}}]
    with closing(stores), pytest.raises(StoreError, match=r"permission denied.*Use a role"):
        stores.driver.delete("1")
    assert sql(RELATIONS).fetchall() == relations


def test_a_database_without_tables_is_an_error_and_stays_empty(sql, postgres_dsn, sqlite_dsn, tmp_path):
    relations = sql(RELATIONS).fetchall()
    for dsn in (postgres_dsn, sqlite_dsn):
        with closing(Stores(Settings(dsn))) as stores:
            for call in (stores.layout, stores.driver.stats, lambda: stores.driver.send("q", 1)):
                with pytest.raises(MissingTablesError, match="seqctl init"):
                    call()
    assert (sql(RELATIONS).fetchall(), list(tmp_path.iterdir())) == (relations, [])


def plant(redis, id, payload, score=1, **fields):
    redis.sadd("oseq:queues", "q")
    redis.zadd("oseq:q:q", {id: score})
    if payload is not None:
        body = {"queue": "q", "payload": payload, "read_ct": 0, "created_at": 1_700_000_000_000}
        redis.hset(f"oseq:m:{id}", mapping=body | fields)


def test_they_could_read_our_keys(redis, open_driver, clock):
    driver, now = open_driver("redis"), clock() // 1000
    bury(driver, "q", [{"n": [], "big": 2**62 + 1}], "max reads")
    id = driver.send("q", {"n": 2}, delay_ms=1500)
    assert id == "0000000000000002"
    assert set(redis.keys("oseq:*")) == {
        "oseq:q:q",
        f"oseq:m:{id}",
        "oseq:dead:q",
        "oseq:queues",
        "oseq:next_id",
    }
    assert redis.zscore("oseq:q:q", id) == now + 1500
    body = {"queue": "q", "payload": '{"n":2}', "read_ct": "0", "created_at": str(now)}
    assert redis.hgetall(f"oseq:m:{id}") == body
    assert (redis.smembers("oseq:queues"), redis.get("oseq:next_id")) == ({"q"}, "2")
    iso = datetime.fromtimestamp(now / 1000, UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")
    assert [json.loads(entry) for entry in redis.lrange("oseq:dead:q", 0, -1)] == [
        {"id": "0000000000000001", "queue": "q", "payload": {"n": [], "big": 2**62 + 1}, "read_ct": 1}
        | {"reason": "max reads", "created_at": iso, "dead_at": iso}
    ]


def test_we_read_their_keys_with_or_without_padding(redis, open_driver):
    driver = open_driver("redis")
    plant(redis, "7", '{"n": 7}', read_ct=2)
    plant(redis, "0000000000000008", "8", score=2)
    old, new = read_rows(driver, "q", count=5)
    assert (old.id, old.raw, old.attempt, new.id) == ("7", b'{"n": 7}', 3, "0000000000000008")
    assert driver.settle_and_read(Changes(archive={old.id: (old.token, "why")}), [])[0] == ["7"]
    assert letters(driver)[0].as_json()["created_at"] == "2023-11-14T22:13:20.000Z"
    assert not driver.delete("8") and driver.delete(new.id) and driver.stats() == []


def test_looking_at_redis_writes_nothing(redis, redis_dsn):
    plant(redis, "1", "1")
    plant(redis, "2", None)
    written = redis.info()["rdb_changes_since_last_save"]
    with closing(Stores(Settings(backend="redis", redis_dsn=redis_dsn))) as stores:
        assert read_overview(stores)[1] == [1]
    assert redis.info()["rdb_changes_since_last_save"] == written


def test_a_message_without_a_body_becomes_a_dead_letter(redis, open_driver):
    driver = open_driver("redis")
    for id, payload in enumerate([None, None, "3"]):
        plant(redis, str(id), payload)
    redis.set("oseq:m:1", "not a hash")
    assert [m.payload for m in driver.read("q", count=5)] == [3]
    assert [d.error.partition(":")[0] for d in letters(driver)] == ["corrupt", "corrupt"]
    assert redis.keys("oseq:m:*") == ["oseq:m:2"]


def test_missing_bodies_hold_up_neither_a_move_nor_a_purge_and_are_never_listed(redis, open_stores):
    source, target = open_stores("redis"), open_stores("sqlite")

    def plant_all():
        for id in range(100):
            plant(redis, str(id), None)
        plant(redis, "100", '"behind them"', score=2)

    plant_all()
    assert [message.raw for page in source.driver.scan("q") for message in page] == [b'"behind them"']
    assert sum(Purge(source.driver, "q").run()) == 101
    assert source.driver.stats() == []
    plant_all()
    assert sum(Move(source, target).run()) == 101
    assert live_payloads(target.driver, "q") == ["behind them"]
    assert [letter.error.partition(":")[0] for letter in letters(target.driver)] == ["corrupt"] * 100


@pytest.mark.parametrize("broken", ['{"n": ', '{"n": NaN}', "[Infinity]", "0x10", '"a\nb"', ""])
def test_broken_json_keeps_its_bytes_in_a_valid_dead_entry(redis, open_driver, broken):
    driver = open_driver("redis")
    plant(redis, "1", broken)
    assert [m.payload for m in driver.read("q")] == [broken]
    driver.archive("1", "why")
    assert json.loads(redis.lindex("oseq:dead:q", 0))["payload"] == broken
    assert [(d.id, d.error) for d in letters(driver)] == [("1", "why")]


def test_foreign_dead_entries_are_listed_requeued_and_left_alone(redis, open_driver):
    driver = open_driver("redis")
    times = '"created_at": "2024-02-29T10:00:00.123Z", "dead_at": "2024-02-29T11:00:00.000Z"'
    entries = [
        f'{{"id": "5", "queue": "q", "payload": {{"f": 1.0}}, "read_ct": 5, "reason": "x", {times}}}',
        '{"id": 6, "payload": "terse", "read_ct": null, "dead_at": 1700000000000}',
        "not json",
        f'{{"id": "8", "payload": 8, "extra": true, {times}}}',
    ]
    redis.sadd("oseq:queues", "q")
    redis.rpush("oseq:dead:q", *entries)
    found = letters(driver)
    assert dead_payloads(driver) == [{"f": 1.0}, "terse", "not json", 8]
    assert found[0].as_json()["created_at"] == "2024-02-29T10:00:00.123Z"
    assert found[2].error.startswith("corrupt")
    assert sum(driver.dead.retry(scope_of(found[:2]))) == 2
    assert [m.raw for m in driver.peek("q", 5)] == [b'{"f": 1.0}', b'"terse"']
    assert redis.lrange("oseq:dead:q", 0, -1) == entries[2:]


def test_an_answer_from_before_a_flush_cannot_touch_the_next_message_with_its_id(redis, open_driver, clock):
    driver = open_driver("redis")
    driver.send("q", "old")
    [old] = read_rows(driver, "q")
    redis.flushall()
    redis.script_flush()
    clock.advance(1000)
    assert driver.send("q", "new") == old.id
    driver.read("q")
    assert driver.settle_and_read(Changes(delete={old.id: old.token}), [])[0] == []
