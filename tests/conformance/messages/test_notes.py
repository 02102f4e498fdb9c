"""A message's last error and lost reads: when they are noted, what follows from them, and that they go with it."""

from contextlib import nullcontext

import pytest

from seqctl.admin.move import Move
from seqctl.admin.purge import Purge
from seqctl.db.queries import Query
from seqctl.messages.driver import MOST_HIDDEN, Changes, Read
from seqctl.messages.moves import Target
from seqctl.messages.source import MessageSource
from seqctl.policy.backoff import Backoff
from seqctl.policy.crashes import LOSS_LIMIT
from seqctl.policy.outcomes import RELEASED
from seqctl.work.handler import MESSAGES, Handler
from tests.support.letters import letters

VISIBILITY_MS, DELAY_MS = 30_000, 1000


@pytest.fixture(params=["postgres", "redis", "sqlite"])
def kind(request):
    return request.param


@pytest.fixture
def stores(open_stores, kind):
    return open_stores(kind)


@pytest.fixture
def driver(stores):
    return stores.driver


class Consumer:
    """A worker's source, driven by hand. A claim that is never settled is a crash."""

    def __init__(self, driver, clock, max_reads, slots):
        backoff = Backoff(max_attempts=max_reads, base_delay_ms=DELAY_MS, max_delay_ms=DELAY_MS, jitter=False)
        handler = Handler(MESSAGES, "q", "q", print, "thread", backoff, 60_000, VISIBILITY_MS)
        self.source = MessageSource(driver, [handler], {"q": slots})
        self.clock = clock

    def claim(self):
        self.clock.advance(VISIBILITY_MS)
        self.source.refresh()
        poll = self.source.settle_and_claim([], {"q": 100})
        self.candidates = len(poll.poison_candidates)
        return poll.claimed

    def settle(self, attempts):
        assert not self.source.settle_and_claim(attempts, {}).refused

    def fail(self, error="away"):
        """Read everything, and fail what was not given up on."""
        attempts = self.claim()
        for attempt in attempts:
            if attempt.outcome.kind != "failed":
                attempt.outcome = attempt.judge(OSError(error))
        self.settle(attempts)


@pytest.fixture
def consume(driver, clock):
    opened = []
    yield (
        lambda max_reads=5, slots=100: opened.append(Consumer(driver, clock, max_reads, slots)) or opened[-1]
    )
    for consumer in opened:
        consumer.source.close()


@pytest.fixture
def other_program(driver, kind, request):
    """Changes every message of the queue directly, as open-sequence would."""

    class OtherProgram:
        def release(self, reads, odd):
            if kind == "redis":
                for id in redis.zrange("oseq:q:q", 0, -1):
                    redis.hset(f"oseq:m:{id}", "read_ct", reads)
                    redis.zadd("oseq:q:q", {id: 1000 + odd})
            else:
                at = f"timestamptz '2020-01-01 00:00:00.00000{odd}Z'" if kind == "postgres" else 1000 + odd
                sql(f"update seq.queue_messages set read_ct = {reads}, visible_at = {at}")

        def delete(self):
            if kind == "redis":
                redis.delete("oseq:q:q", *redis.keys("oseq:m:*"))
            else:
                sql("delete from seq.queue_messages")

        def stored_notes(self):
            if kind == "redis":
                keys = redis.keys("seqctl:note*") + redis.keys("seqctl:retrying:*")
                return redis.hlen("seqctl:notes:q") or len(keys)
            return sql("select count(*) from seqctl.message_notes")[0][0]

    def sql(text):
        return driver.db.rows((Query(text, kind), {}))

    with request.getfixturevalue("redis_server").client() if kind == "redis" else nullcontext() as redis:
        yield OtherProgram()


def test_the_last_error_is_kept_and_counted_until_the_next_read(driver, clock, consume):
    consumer, old = consume(), driver.send("q", "old")
    consumer.fail("first")
    consumer.fail("second")
    began, new = clock(), driver.send("q", "new")
    driver.release(old, 3 * VISIBILITY_MS)
    consumer.fail("third")
    driver.send("q", "delayed", delay_ms=10**6)
    assert [(n.id, n.error, n.read_count, n.failed_at) for n in driver.notes.retrying("q", 5)] == [
        (new, "OSError: third", 1, clock()),
        (old, "OSError: second", 2, began),
    ]
    assert [note.id for note in driver.notes.retrying("q", 1)] == [new]
    counts = driver.counts()["q"]
    assert (counts.depth, counts.retrying, counts.held) == (3, 2, 0)
    consumer.claim()
    counts = driver.counts()["q"]
    assert (counts.retrying, counts.held, [n.id for n in driver.notes.retrying("q", 5)]) == (1, 1, [old])


def test_a_read_by_another_program_is_held_and_not_delayed(driver):
    driver.send_many("q", range(3))
    driver.send("q", "later", delay_ms=1000)
    first, _ = driver.read("q", count=2)
    assert driver.counts()["q"].held == 2
    driver.release(first.id, 5000)
    assert (driver.counts()["q"].held, driver.counts()["q"].retrying) == (1, 0)


@pytest.mark.parametrize(("max_reads", "failures"), [(1, 0), (2, 0), (2, 1), (5, 4), (5, 1)])
def test_lost_reads_do_not_count_toward_the_limit(driver, consume, max_reads, failures):
    consumer = consume(max_reads)
    driver.send("q", 1)
    for _ in range(failures):
        consumer.fail()
    for _ in range(3):
        consumer.claim()
    for _ in range(max_reads - failures):
        assert not letters(driver)
        consumer.fail("again")
    assert [(letter.error, letter.read_count) for letter in letters(driver)] == [
        ("OSError: again", max_reads + 3)
    ]


def test_a_moved_message_takes_along_only_the_reads_that_count(driver, consume):
    consumer = consume()
    driver.send("q", 1)
    consumer.fail()
    for _ in range(3):
        consumer.claim()
    [batch] = driver.moves.take_messages("q", Target("other", "another store"), 1, in_flight=True)
    assert [message.read_count for message in driver.moves.load(batch)[0]] == [1]


@pytest.mark.parametrize(("max_reads", "losses"), [(1, 1), (2, 1), (5, 2)])
def test_a_lost_message_is_a_candidate_until_its_handler_ends(driver, consume, max_reads, losses):
    consumer = consume(max_reads)
    driver.send("q", 1)
    for _ in range(losses):
        consumer.claim()
        assert consumer.candidates == 0
    [attempt] = consumer.claim()
    assert (consumer.candidates, attempt.row.interruptions, attempt.row.counted_reads) == (1, losses, 1)
    attempt.outcome = RELEASED
    consumer.settle([attempt])
    consumer.fail()
    assert consumer.candidates == 1
    consumer.claim()
    assert consumer.candidates == 0


@pytest.mark.parametrize(("handler_s", "lost_reads"), [(None, 1), (0.2, 1), (0.001, 0)])
def test_a_lost_first_read_counts_only_with_a_handler_that_is_known_to_be_fast(
    driver, consume, handler_s, lost_reads
):
    consumer = consume(slots=8)
    if handler_s:
        driver.send("q", "earlier")
        [earlier] = consumer.claim()
        earlier.started_at, earlier.duration_s = 1.0, handler_s
        consumer.settle([earlier])
    driver.send("q", 1)
    consumer.claim()
    assert consumer.claim()[0].row.lost_reads == lost_reads


def test_a_message_that_is_always_lost_ends(driver, consume):
    consumer = consume(1)
    driver.send("q", 1)
    for _ in range(LOSS_LIMIT):
        assert consumer.claim()[0].outcome.kind != "failed"
    consumer.fail()
    assert letters(driver)[0].error == f"worker lost: read {LOSS_LIMIT} times without being finished"


@pytest.mark.parametrize("odd", [0, 1])
def test_the_retries_of_another_program_are_no_crashes_and_do_count(driver, consume, other_program, odd):
    consumer = consume(5)
    driver.send("q", 1)
    consumer.fail("ours")
    other_program.release(3, odd)
    consumer.fail("ours again")
    assert consumer.candidates == 0
    other_program.release(5, odd)
    consumer.fail("never run")
    assert (consumer.candidates, letters(driver)[0].error) == (
        0,
        "max reads: read 5 times without being finished. The last error: OSError: ours again",
    )


def test_a_late_answer_changes_no_note(driver, consume):
    consumer, id = consume(), driver.send("q", 1)
    consumer.fail()
    [late], [current] = consumer.claim(), consumer.claim()
    late.outcome = late.judge(OSError("late"))
    assert consumer.source.settle_and_claim([late], {}).refused == [late]
    assert consumer.source.record_timeouts([late]) == [late]
    note = driver.notes.find("q", [id])[id]
    assert (note.error, note.in_flight, note.read_count) == ("OSError: away", True, current.row.attempt)


def test_a_timeout_shows_while_the_message_stays_held(driver, consume, other_program):
    consumer = consume()
    driver.send("q", 1)
    [attempt] = consumer.claim()
    completed, attempt.outcome = attempt.outcome, attempt.judge(attempt.timeout_error())
    assert not consumer.source.record_timeouts([attempt])
    assert "timed out" in driver.notes.retrying("q", 1)[0].error
    assert not consumer.source.renew([attempt])
    attempt.outcome = completed
    assert not consumer.source.end_overruns([attempt])
    assert (driver.counts(), other_program.stored_notes()) == ({}, 0)


def test_a_first_read_that_succeeds_or_is_given_back_leaves_no_note(driver, consume, other_program):
    consumer = consume()
    driver.send_many("q", range(2))
    done, given_back = consumer.claim()
    assert other_program.stored_notes() == 0
    given_back.outcome = RELEASED
    consumer.settle([done, given_back])
    assert other_program.stored_notes() == 0


@pytest.mark.parametrize("way", ["handled", "dead", "archive", "delete", "purge", "move", "another program"])
def test_a_note_goes_with_its_message(driver, consume, other_program, stores, open_stores, way):
    consumer, ids = consume(2), driver.send_many("q", range(3))
    consumer.fail()
    assert other_program.stored_notes() == 3
    if way == "handled":
        consumer.settle(consumer.claim())
    elif way == "dead":
        consumer.fail()
    elif way == "archive":
        driver.archive_many(ids, "by hand")
    elif way == "delete":
        driver.delete_many(ids)
    elif way == "purge":
        list(Purge(driver, "q").run())
    elif way == "move":
        list(Move(stores, open_stores("memory"), ["q"]).run())
    else:
        other_program.delete()
        driver.send("q", "another")
        assert (driver.counts()["q"].retrying, driver.notes.retrying("q", 5)) == (0, [])
        [pruning] = consumer.source.maintenance
        while pruning.run():
            pass
    assert other_program.stored_notes() == 0


def test_pruning_reaches_every_page_and_keeps_the_notes_of_live_messages(driver, other_program):
    def note_all(count):
        driver.send_many("q", range(count))
        driver.settle_and_read(Changes(), [Read("q", count, 10**7, unnoted=0)])

    note_all(2500)
    other_program.delete()
    note_all(700)
    for _ in range(10):
        driver.notes.prune()
    assert other_program.stored_notes() == 700


def test_a_queue_is_counted_after_one_with_many_hidden_messages(driver):
    driver.send_many("a", range(MOST_HIDDEN + 1), delay_ms=60_000)
    driver.send("b", 1)
    driver.read("b")
    assert {queue: (c.depth, c.held) for queue, c in driver.counts().items()} == {
        "a": (MOST_HIDDEN + 1, 0),
        "b": (1, 1),
    }


def test_the_newest_dead_letters_come_from_every_queue(driver, clock):
    ids = [driver.send(queue, 1) for queue in "abab"]
    for id in reversed(ids):
        clock.advance(1000)
        driver.archive(id, f"reason {id}")
    assert [(letter.id, letter.error) for letter in driver.dead.newest(3)] == [
        (id, f"reason {id}") for id in ids[:3]
    ]
