"""The six operations, their batch forms and their limits, on every backend."""

import asyncio

import pytest

from seqctl import InvalidInputError
from seqctl.messages.driver import Changes, Counts, Read, Release
from seqctl.policy.backoff import MAX_DELAY_MS
from tests.support.letters import letters, live_payloads, read_rows


def test_a_message_is_read_once(driver):
    id = driver.send("q", {"n": 1})
    [message] = driver.read("q", 30_000, 10)
    assert (message.id, message.queue, message.payload, message.read_count) == (id, "q", {"n": 1}, 1)
    assert isinstance(id, str)
    assert driver.read("q", 30_000, 10) == driver.read("other", 30_000, 10) == []


def test_release_keeps_the_id_and_the_read_count(driver, clock):
    id = driver.send("q", 1)
    driver.read("q")
    assert driver.release(id, 0)
    assert [(m.id, m.read_count) for m in driver.read("q")] == [(id, 2)]
    driver.release(id, 500)
    clock.advance(499)
    assert driver.read("q") == []
    clock.advance(1)
    assert [m.read_count for m in driver.read("q")] == [3]


def test_an_unanswered_message_is_back_at_its_deadline(driver, clock):
    id = driver.send("q", 1)
    driver.read("q", 200)
    clock.advance(198)
    assert driver.read("q") == []
    clock.advance(2)
    assert [(m.id, m.read_count) for m in driver.read("q")] == [(id, 2)]


def test_a_delay_ends_exactly_on_time(driver, clock):
    driver.send("q", {"late": True}, delay_ms=300.9)
    clock.advance(299)
    assert driver.read("q") == []
    clock.advance(1)
    assert [m.payload for m in driver.read("q")] == [{"late": True}]


def test_delete_and_archive_are_final(driver, clock):
    deleted, archived = driver.send_many("q", ["a", "b"])
    driver.read("q", count=2)
    clock.advance(5)
    assert driver.delete(deleted) and driver.archive(archived, "first")
    for id in (deleted, archived, "999999", "nonsense", "", "9" * 30, "1\0"):
        assert not (driver.release(id) or driver.delete(id) or driver.archive(id, "second"))
    assert driver.read("q") == driver.stats() == []
    [letter] = letters(driver)
    assert (letter.id, letter.queue, letter.error, letter.read_count) == (archived, "q", "first", 1)
    assert (letter.raw, letter.gave_up_at - letter.created_at) == (b'"b"', 5000)


@pytest.mark.parametrize("real_time", [False, True])
def test_messages_come_in_the_order_sent(open_driver, kind, clock, real_time):
    driver = open_driver(kind, None if real_time else clock)
    ids = [driver.send("q", n) for n in range(3)] + driver.send_many("q", range(3, 12))
    first, rest = driver.read("q", 30_000, 3), driver.read("q", 30_000, 10)
    assert [m.payload for m in first] == [0, 1, 2]
    assert [(m.id, m.payload) for m in first + rest] == list(zip(ids, range(12), strict=True))


def test_stats_count_hidden_messages_and_age_only_visible_ones(driver, clock):
    driver.send("b", 1)
    driver.send("b", 2, delay_ms=60_000)
    driver.send("a", 3, delay_ms=1)
    assert driver.stats() == [("a", 1, None), ("b", 2, 0)]
    clock.advance(1500)
    assert driver.stats() == [("a", 1, 1499), ("b", 2, 1500)]
    [message] = driver.read("b")
    assert driver.stats()[1]._asdict() == {"queue": "b", "depth": 2, "oldest_ms": None}
    driver.release(message.id)
    assert driver.stats()[1] == ("b", 2, 0)
    assert driver.queues() == ["a", "b"]


def test_numbers_are_floored_and_clamped(driver):
    driver.send_many("q", range(4), delay_ms=-5)
    assert driver.read("q", 1000, 0) == driver.read("q", 1000, -1) == driver.peek("q", 0) == []
    assert len(driver.read("q", -1, 2.9)) == 2
    assert len(driver.read("q", 1000, 10)) == 4


def test_batches_larger_than_one_round_trip(driver):
    ids = driver.send_many("q", range(2600))
    assert sorted(m.id for m in driver.read("q", 30_000, 2500)) == sorted(ids[:2500])
    assert driver.release_many(ids[:1100], 60_000) == 1100
    assert driver.archive_many(ids[1000:2100], "bulk") == 1100
    assert driver.delete_many(ids[1500:]) == 500
    assert driver.counts()["q"] == Counts(depth=1000, dead=1100)
    assert driver.send_many("q", []) == []
    assert driver.delete_many([]) == driver.release_many([]) == driver.archive_many([], "none") == 0


def test_one_read_never_returns_a_message_twice(driver):
    driver.send_many("q", range(1200))
    ids = [m.id for m in driver.read("q", 0, 5000)]
    assert len(ids) == len(set(ids)) >= 1000


def test_payloads_survive_and_are_copied(driver):
    payloads = [None, 0, "", [], {}, 2**62 + 1, 0.1, "é😀\x1e\n\\u0000 ' %s :x", {"a": [{"b": None}]}]
    ids = driver.send_many("é ü:{q}", payloads)
    payloads[-1]["a"].append("later")
    expected = [*payloads[:-1], {"a": [{"b": None}]}]
    assert [m.payload for m in driver.read("é ü:{q}", count=20)] == expected
    for id in ids:
        driver.archive(id, "why \0 \ud800 é")
    assert [letter.as_json()["payload"] for letter in letters(driver)] == expected
    assert letters(driver)[0].error == "why \\u0000 \\ud800 é"


def test_peek_counts_no_read(driver):
    driver.send("q", "later", delay_ms=1000)
    asyncio.run(driver.ainsert("q", [b'"now"'], 0, None))
    assert live_payloads(driver, "q") == ["now", "later"]
    assert [m.read_count for m in driver.read("q", count=5)] == [1]


def settlements(message):
    return [
        Changes(delete={message.id: message.token}),
        Changes(release={message.id: Release(message.token, 0)}),
        Changes(release={message.id: Release(message.token, 1_000_000, give_back=True)}),
        Changes(archive={message.id: (message.token, "late")}),
    ]


def test_a_late_answer_changes_nothing(driver, clock):
    driver.send("q", 1)
    [late] = read_rows(driver, "q", 1000)
    clock.advance(1000)
    [current] = read_rows(driver, "q", 1000)
    before = driver.peek("q", 5)
    assert [driver.settle_and_read(changes, [])[0] for changes in settlements(late)] == [[]] * 4
    assert driver.renew({late.id: late.token}, 60_000_000) == set()
    assert (driver.peek("q", 5), letters(driver)) == (before, [])
    assert driver.settle_and_read(settlements(current)[0], [])[0] == [current.id]


def test_repeating_a_settlement_changes_nothing(driver, clock):
    for which in range(4):
        driver.send(queue := f"q{which}", 1)
        [message] = read_rows(driver, queue)
        assert driver.settle_and_read(settlements(message)[which], [])[0] == [message.id]
        clock.advance(7)
        before = driver.peek(queue, 5), letters(driver)
        assert [driver.settle_and_read(changes, [])[0] for changes in settlements(message)] == [[]] * 4
        assert (driver.peek(queue, 5), letters(driver)) == before


def test_renewal_hides_a_message_and_keeps_its_token(driver, clock):
    driver.send("q", 1)
    [message] = read_rows(driver, "q", 1000)
    for _ in range(3):
        clock.advance(937)
        assert driver.read("q") == []
        assert driver.renew({message.id: message.token}, 1_000_000) == {message.id}
    assert driver.settle_and_read(settlements(message)[0], [])[0] == [message.id]


def test_a_read_that_is_given_back_does_not_count_and_keeps_its_place(driver, clock):
    for name in ("first", "second"):
        driver.send("q", name)
        clock.advance(10)
    [message] = read_rows(driver, "q")
    driver.settle_and_read(Changes(release={message.id: Release(message.token, 0, give_back=True)}), [])
    assert [(m.raw, m.attempt) for m in read_rows(driver, "q")] == [(b'"first"', 1)]


def test_a_pause_stops_workers_but_not_a_read_by_hand(driver, clock):
    def claim():
        return len(driver.settle_and_read(Changes(), [Read("q", 1, 30_000_000)])[1])

    driver.send_many("q", range(4))
    driver.pause("q", 1000, "deploy")
    assert driver.pauses() == {"q": ("deploy", clock() + 1_000_000)}
    assert (claim(), driver.heads(["q"])[1], len(driver.read("q"))) == (0, {}, 1)
    clock.advance(1000)
    assert (driver.pauses(), claim(), driver.resume("q")) == ({}, 1, False)
    driver.pause("q", None, None)
    assert (driver.pauses(), claim()) == ({"q": (None, None)}, 0)
    assert (driver.resume("q"), claim()) == (True, 1)


def test_bad_input_names_its_cause_and_stores_nothing(driver):
    deep = []
    for _ in range(64):
        deep = [deep]
    payloads = [(float("nan"), "NaN"), ("x" * 2**20, "1 MiB"), (deep, "64 levels"), (object(), "not JSON")]
    for payload, cause in [*payloads, ("a\0", "NUL"), ("\ud800", "surrogate")]:
        with pytest.raises(InvalidInputError, match=f"Payload 2: .*{cause}"):
            driver.send_many("q", ["fine", payload])
    for call, cause in [
        (lambda: driver.send("q" * 33, 1), "32 characters"),
        (lambda: driver.send("", 1), "queue must be"),
        (lambda: driver.send("q", 1, delay_ms=MAX_DELAY_MS + 1), "ten years"),
        (lambda: driver.send("q", 1, delay_ms=float("nan")), "delay_ms must be"),
        (lambda: driver.send_many("q", {"n": 1}), "list of payloads"),
        (lambda: driver.delete_many("12"), "list of ids"),
        (lambda: driver.read("q", "30s"), "^visibility_ms must be"),
        (lambda: driver.read("q", count=float("nan")), "count must be"),
        (lambda: driver.read("q", count=2**70), "count must be"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            call()
    assert driver.counts() == {}
    driver.send("q" * 32, deep[0], delay_ms=MAX_DELAY_MS)
    assert driver.peek("q" * 32, 1)[0].due_in_us == MAX_DELAY_MS * 1000


def test_an_empty_or_paused_queue_hides_no_other(driver):
    for queue in ("paused", "last"):
        driver.send(queue, 1)
    driver.pause("paused", None, None)
    assert list(driver.heads(["empty", "paused", "last"])[1]) == ["last"]
