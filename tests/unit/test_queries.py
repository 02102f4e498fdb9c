"""Spelling named SQL for each dialect, and cutting bulk work into batches."""

import re

import pytest

from seqctl.db import batches
from seqctl.db.queries import Lines, Query, load_queries
from seqctl.db.sqlite import Sqlite


def test_parameters_are_numbered_once_each_and_casts_and_comments_are_left_out():
    query = Query("select :b, x::text, :a, :b -- :unused\nfrom seq.t;", "postgres")
    assert (query.names, query.numbered) == (("b", "a"), "select $1, x::text, $2, $1\nfrom seq.t")


def test_sqlite_has_prefixes_for_schemas_and_no_row_locks():
    text = "select 1 from seq.a, seqctl.b {for_update skip locked}"
    assert Query(text, "sqlite").sql.strip() == "select 1 from seq_a, seqctl_b"
    assert Query(text, "postgres").sql == "select 1 from seq.a, seqctl.b for update skip locked"


def test_macros_nest_and_take_lists():
    text = (
        "select n, line, {at {now} + r.k} from {lines :l}, {rows :r k bigint, t text} r where t {in :ts text}"
    )
    db = Sqlite(None)
    db.clock = lambda: 100
    params = {"l": Lines([b'"a"', b"{}"]), "r": [(1, "x"), (2, "y")], "ts": ["y"]}
    assert db.rows((Query(text, "sqlite"), params)) == [(1, '"a"', 102), (2, "{}", 102)]


@pytest.mark.parametrize("package", ["db", "messages"])
def test_both_dialects_have_every_query_with_nothing_left_to_fill(package):
    postgres, sqlite = (load_queries(package, dialect) for dialect in ("postgres", "sqlite"))
    assert postgres._texts.keys() == sqlite._texts.keys()
    for queries in (postgres, sqlite):
        for name in queries._texts:
            assert not re.search(r"[{}]|\$[a-z]", queries(name)[0].sql), name


def test_a_slot_takes_the_query_of_its_name_unless_it_is_given():
    queries = load_queries("messages", "sqlite")
    assert "unpaused" in queries.text("read")
    assert "unpaused" not in queries.text("read", unpaused="")


def test_batches_grow_while_the_store_is_quick_and_shrink_when_it_is_slow(monkeypatch):
    now, costs = [0.0], iter([0.2, 0.2, 0.3, 0.3, 0.2])
    monkeypatch.setattr(batches, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def step(batch):
        now[0] += next(costs)
        return len(batch)

    assert list(batches.in_batches(range(600), step)) == [64, 128, 256, 128, 24]


def test_batches_are_cut_by_count_and_by_weight():
    assert list(batches.by_weight([1, 1, 1, 2 << 20, 1], int, 3)) == [[1, 1, 1], [2 << 20], [1]]
