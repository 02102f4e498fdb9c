"""Requeueing, removing, editing and restoring dead letters; purging and moving whole queues."""

import itertools

import pytest

from seqctl import InvalidInputError
from seqctl.admin.move import Move
from seqctl.admin.purge import Purge
from seqctl.db.queries import Query
from seqctl.policy.backoff import MAX_DELAY_MS
from seqctl.records import Scope
from tests.support.letters import bury, dead_payloads, letters, live_payloads, scope_of


def test_requeue_takes_a_new_id_and_leaves_the_rest_in_order(driver):
    bury(driver, "q", range(10))
    chosen = letters(driver)[1::3]
    assert sum(driver.dead.retry(scope_of(chosen))) == 3
    assert sum(driver.dead.retry(scope_of(chosen))) == 0
    assert dead_payloads(driver) == [0, 2, 3, 5, 6, 8, 9]
    back = driver.read("q", count=10)
    assert [(m.payload, m.read_count) for m in back] == [(1, 1), (4, 1), (7, 1)]
    assert not {m.id for m in back} & {letter.id for letter in chosen}


def test_a_rate_spreads_requeued_messages_across_batches(driver):
    bury(driver, "q", range(200))
    assert sum(driver.dead.retry(scope_of(letters(driver)), step_ms=50, to="slow")) == 200
    assert [m.due_in_us for m in driver.peek("slow", 500)] == [n * 50_000 for n in range(200)]
    assert list(driver.counts()) == ["slow"]


def test_no_rate_delays_a_message_past_ten_years(driver):
    bury(driver, "q", range(3))
    list(driver.dead.retry(scope_of(letters(driver)), step_ms=MAX_DELAY_MS))
    assert [m.due_in_us // 1000 for m in driver.peek("q", 5)] == [0, MAX_DELAY_MS, MAX_DELAY_MS]


def test_writes_keep_to_their_scope(driver):
    bury(driver, "a", [1, 2])
    bury(driver, "b", [3, 4])
    everything = scope_of(letters(driver))
    with pytest.raises(InvalidInputError, match="32 characters"):
        driver.dead.retry(everything, to="q" * 33)
    assert sum(driver.dead.remove(Scope())) == sum(driver.dead.retry(Scope())) == 0
    assert sum(driver.dead.retry(everything._replace(queue="c"))) == 0
    assert sum(driver.dead.remove(everything._replace(queue="a"))) == 2
    assert (dead_payloads(driver), driver.stats()) == ([3, 4], [])


def test_an_interrupted_requeue_has_each_message_in_one_place(driver):
    bury(driver, "q", range(300))
    before = letters(driver)
    steps = driver.dead.retry(scope_of(before[::2]))
    done = next(steps)
    assert 0 < done < 150
    assert sorted(dead_payloads(driver) + live_payloads(driver, "q")) == list(range(300))
    steps.close()
    assert sum(driver.dead.retry(scope_of(before[::2]))) == 150 - done
    assert letters(driver) == before[1::2]


def test_a_stalled_redis_editor_hides_nothing_and_blocks_nobody_for_long(open_driver, clock):
    driver = open_driver("redis")
    bury(driver, "q", range(300))
    before = letters(driver)
    stalled = driver.dead.retry(scope_of(before[::2]))
    done = next(stalled)
    assert driver.counts()["q"].dead == len(letters(driver)) == 300 - done
    clock.advance(5000)
    assert sum(driver.dead.remove(scope_of(before[1:2]))) == 1
    assert done + sum(stalled) == 150
    assert letters(driver) == before[3::2]


def test_a_listing_misses_nothing_while_others_remove(driver):
    bury(driver, "q", range(300))
    before = letters(driver)
    pages = driver.dead.scan(Scope())
    seen = list(next(pages))
    list(driver.dead.remove(scope_of(before[:20])))
    assert seen + list(itertools.chain.from_iterable(pages)) == before


def test_a_queue_is_listed_whole_behind_pages_of_another(driver):
    for queue, count in (("other", 300), ("q", 2), ("other", 300), ("q", 1), ("other", 1)):
        bury(driver, queue, range(count))
        driver.send_many(queue, range(count), delay_ms=1000)
    assert dead_payloads(driver, "q") == [0, 1, 0]
    assert sorted(message.raw for page in driver.scan("q") for message in page) == [b"0", b"0", b"1"]


def test_restore_once_and_edit(driver):
    bury(driver, "q", [{"n": 1}, {"n": 2}], "why é")
    exported = [driver.dead.parse(letter.as_json()) for letter in letters(driver)]
    list(driver.dead.remove(scope_of(exported)))
    by_origin = {letter.origin("elsewhere"): letter for letter in exported}
    assert [driver.dead.restore(by_origin) for _ in range(2)] == [2, 0]
    first, second = letters(driver)
    assert first.as_json() == exported[0].as_json() | {"id": first.id}
    assert driver.dead.edit({first.number: b'{"n":10}', 999: b"0"}) == 1
    assert driver.dead.edit({first.number: b"0"}, as_of=first) == 0
    bury(driver, "q", ["dies later"])
    assert sorted(dead_payloads(driver), key=str) == ["dies later", {"n": 10}, {"n": 2}]
    assert second in letters(driver) and driver.stats() == []


def test_purge_takes_only_what_was_previewed(driver):
    bury(driver, "q", ["dead"])
    driver.send_many("q", range(300))
    driver.read("q", count=5)
    driver.send("other", 1)
    purge = Purge(driver, "q")
    driver.send("q", "after the preview")
    assert (sum(purge.run()), len(purge.sample)) == (300, 5)
    assert (live_payloads(driver, "q"), dead_payloads(driver)) == (["after the preview"], ["dead"])
    assert live_payloads(driver, "other") == [1]


PAIRS = list(itertools.permutations(["postgres", "redis", "sqlite"], 2))


def move(source, target):
    return sum(Move(source, target).run(wait_ms=0))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_move_keeps_delays_read_counts_and_dead_letters(open_stores, clock, pair):
    stores = [open_stores(kind) for kind in pair]
    source, target = (each.driver for each in stores)
    bury(target, "other", ["already there"])
    bury(source, "q", [{"dead": "é"}], "why")
    [letter] = letters(source)
    source.send("q", "backing off")
    source.release(source.read("q")[0].id, 30_000)
    source.send("q", "delayed", delay_ms=60_000)
    source.send_many("q", range(3))
    clock.advance(1000)
    assert move(*stores) == 6
    assert source.counts() == {}
    assert live_payloads(target, "q") == [0, 1, 2, "backing off", "delayed"]
    moved = [(m.read_count, round(m.due_in_us / 1e6)) for m in target.peek("q", 9)]
    assert moved == [(0, -1)] * 3 + [(1, 29), (0, 59)]
    assert [d.as_json() | {"id": letter.id} for d in letters(target, "q")] == [letter.as_json()]


def test_what_only_redis_can_hold_still_moves_to_postgres(open_stores, redis_server):
    stores = open_stores("redis"), open_stores("postgres")
    source, target = (each.driver for each in stores)
    source.insert("q", [b"{broken", b'"\\u0000"', b'"\xff"', b'"\\ud800"'], 0)
    redis_server.call("RPUSH", "oseq:dead:q", r'{"id": "9", "payload": "\u0000", "reason": "a\u0000b"}')
    assert move(*stores) == 5
    assert live_payloads(target, "q") == ["{broken", '"\\u0000"', '"\\xff"', '"\\ud800"']
    assert letters(target)[0].error == "a\\u0000b"


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_a_move_that_is_stopped_between_batches_leaves_each_item_in_one_queue(open_stores, pair):
    stores = [open_stores(kind) for kind in pair]
    source, target = (each.driver for each in stores)
    bury(source, "q", range(500))
    batches = Move(*stores).run()
    next(batches), batches.close()
    assert sorted(dead_payloads(source) + dead_payloads(target)) == list(range(500))


@pytest.mark.parametrize("store", ["postgres", "sqlite"])
def test_a_message_whose_id_is_among_the_dead_is_kept_unless_it_is_that_letter(open_driver, store):
    driver = open_driver(store)
    bury(driver, "q", ["one", "two", "three"], "old")
    again = """insert into seq.queue_messages (id, queue, payload)
               values (1, 'q', '"one"'), (2, 'q', '"other"'), (3, 'q', '"another"')"""
    driver.db.run((Query(again, store), {}))
    assert driver.archive_many(["1", "2", "3"], "new") == 3
    assert [letter.error for letter in letters(driver)] == ["old"] * 3 + ["new"] * 2
    assert sorted(dead_payloads(driver)[3:]) == ["another", "other"]


def test_a_copy_takes_no_id_that_a_dead_letter_or_a_later_message_has(open_driver):
    driver = open_driver("sqlite")
    planted = "insert into seq.queue_dead values (1, 'q', '1', 0, 'by hand', 0, 0)"
    driver.db.run((Query(planted, "sqlite"), {}))
    assert driver.dead.restore({letter.origin("elsewhere"): letter for letter in letters(driver)}) == 1
    assert [letter.id for letter in letters(driver)] + [driver.send("q", 1)] == ["1", "2", "3"]


def test_a_look_beside_a_worker_never_returns_a_message_without_its_payload(driver):
    driver.send_many("q", range(300))
    for pages in driver.scan("q"), driver.peek_pages("q", 300):
        seen = list(next(pages))
        driver.delete_many([message.id for message in driver.read("q", count=100)])
        seen += itertools.chain.from_iterable(pages)
        assert seen and all(message.raw.isdigit() for message in seen)
