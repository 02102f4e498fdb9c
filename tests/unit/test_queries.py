"""Spelling named SQL for each dialect, and cutting bulk work into batches."""

import pytest

from seqctl.db import batches
from seqctl.db.queries import Query, load_queries, split_script
from seqctl.stores import open_database


def test_parameters_are_numbered_once_each_and_casts_and_comments_are_left_out():
    query = Query("select :b, x::text, :a, :b -- :unused\nfrom seq.t;", "postgres")
    assert (query.names, query.numbered) == (("b", "a"), "select $1, x::text, $2, $1\nfrom seq.t")


def test_text_in_quotes_is_neither_a_comment_nor_a_parameter():
    query = Query("select '--x', ':a', :b -- gone", "postgres")
    assert (query.names, query.numbered) == (("b",), "select '--x', ':a', $1")


def test_sqlite_has_prefixes_for_schemas_and_json_for_arrays():
    text = "select 1 from seq.a, seqctl.b where id = any(:ids)"
    assert (
        Query(text, "sqlite").sql
        == "select 1 from seq_a, seqctl_b where id in (select value from json_each(:ids))"
    )
    assert Query(text, "postgres").sql == text


@pytest.mark.parametrize(
    ("text", "writes"),
    [
        ("select 'update'", False),
        ("with a as (select 1) select * from a", False),
        ("with a as (select 1) update t set n = 1", True),
        ("create table t (n)", True),
    ],
)
def test_a_statement_that_writes_is_known_as_one(text, writes):
    assert Query(text, "sqlite").writes == writes


def test_a_list_of_any_text_arrives_as_it_is(db_dsn):
    db, texts = open_database(db_dsn), ["a,b", 'q"', "\\", "line\nbreak", "NULL", "{é}", " "]
    db.create()
    matches = Query("select cast(:text as text) = any(:texts)", db.dialect)
    assert all(db.rows((matches, {"text": text, "texts": texts}))[0][0] for text in texts)
    assert not db.rows((matches, {"text": "a", "texts": texts}))[0][0]
    db.close()


def test_a_migration_is_not_split_inside_a_trigger_a_function_or_a_string():
    trigger = "create trigger t after insert on a begin select 1; select 2; end;"
    assert list(split_script(f"select ';'; -- a; b\n{trigger}", "sqlite")) == ["select ';';", trigger]
    function = "do $$ begin perform 1; end $$;"
    assert list(split_script(f"{function}\nselect 1;", "postgres")) == [function, "select 1;"]


@pytest.mark.parametrize("package", ["db", "jobs", "messages", "schedules", "worker"])
def test_sqlite_replaces_only_statements_that_postgres_has(package):
    assert load_queries(package, "sqlite").texts.keys() == load_queries(package, "postgres").texts.keys()


def test_an_optional_line_can_be_left_out():
    queries = load_queries("messages", "sqlite")
    assert "pauses" in queries("read")[0].sql
    assert "pauses" not in queries.variant("read", optional=False).sql


def test_batches_grow_while_the_store_is_quick_and_shrink_when_it_is_slow(monkeypatch):
    now, costs = [0.0], iter([0.2, 0.2, 0.3, 0.3, 0.2])
    monkeypatch.setattr(batches, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def step(batch):
        now[0] += next(costs)
        return len(batch)

    assert list(batches.in_batches(range(600), step)) == [64, 128, 256, 128, 24]


def test_batches_are_cut_by_count_and_by_weight():
    assert list(batches.by_weight([1, 1, 1, 2 << 20, 1], int, 3)) == [[1, 1, 1], [2 << 20], [1]]
