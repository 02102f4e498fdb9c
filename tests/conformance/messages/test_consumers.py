"""What the worker does with a consumer's answer."""

import threading
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest

from seqctl import Message, NonRetryableError, RetryAfterError
from seqctl.testing import Harness
from tests.support.letters import letters, scope_of

MINUTE, HOUR = 60_000, 3_600_000
STEP = [(minutes * MINUTE, minutes * MINUTE + 14_999) for minutes in (1, 2, 4, 8)]
WEBHOOK = [5000, 5 * MINUTE, 30 * MINUTE, 2 * HOUR, 5 * HOUR, 10 * HOUR, 10 * HOUR, 10 * HOUR]


def exactly(delays):
    return [(delay, delay) for delay in delays]


def fail_until_dead(app, queue, options, store, error=None):
    """The visibility timeout and the waits, in milliseconds, of a message that always fails."""
    harness, times, hidden = Harness(app, **store), [], set()

    @app.consumer(queue, **options)
    def consume(message):
        times.append(harness.clock() / 1000)
        hidden.add(round(app.driver.peek(queue, 1)[0].due_in_us, -4) // 1000)
        raise error or ValueError("no")

    with harness:
        app.send(queue, {"v": 1})
        harness.drain()
        assert [(d["read_count"], d["payload"]) for d in harness.dead_letters()] == [(len(times), {"v": 1})]
        assert app.driver.stats() == []
    [visibility] = hidden
    return visibility, [later - earlier for earlier, later in pairwise(times)]


def within(waits, bounds):
    return all(low <= wait <= high + 1 for wait, (low, high) in zip(waits, bounds, strict=True))


@pytest.mark.parametrize(
    ("queue", "options", "visibility", "bounds"),
    [
        ("seq_email", {}, 120_000, STEP),
        ("seq_sms", {}, 120_000, STEP),
        ("seq_signals", {}, 60_000, exactly(reads * MINUTE for reads in range(1, 10))),
        ("seq_webhooks", {}, 30_000, exactly(WEBHOOK)),
        ("other", {}, 30_000, [(500, 1000), (1000, 2000), (2000, 4000), (4000, 8000)]),
        (
            "seq_email",
            {"max_reads": 3, "base_delay_ms": 10, "visibility_ms": 50_000},
            50_000,
            exactly([10, 20]),
        ),
        ("seq_webhooks", {"max_reads": 4, "delays_ms": [7, 9]}, 30_000, exactly([7, 9, 9])),
    ],
)
def test_policies(app, queue, options, visibility, bounds):
    hidden, waits = fail_until_dead(app, queue, options, {})
    assert hidden == visibility
    assert within(waits, bounds), waits


def test_the_settings_file_overrides_the_code(app):
    Path("seqctl.toml").write_text("[queues.seq_signals]\nmax_reads = 2\ndelays_ms = [40]\n")
    assert fail_until_dead(app, "seq_signals", {"max_reads": 7}, {}) == (60_000, [40])


@pytest.mark.parametrize(("variable", "size"), [("", 8), ("2", 2)])
def test_each_queue_runs_as_many_at_once_as_the_concurrency(app, monkeypatch, variable, size):
    monkeypatch.setenv("SEQ_CONCURRENCY", variable)
    together, running = threading.Barrier(2 * size), []

    def consume(message):
        together.wait(20)
        running.append(sum(stored.read_count for stored in app.driver.peek(message.queue, 100)))
        together.wait(20)

    with Harness(app) as harness:
        for queue in ("a", "b"):
            app.consumer(queue, max_reads=1)(consume)
            app.send_many(queue, range(2 * size))
        harness.run()
    assert running == [size] * (4 * size)


def test_retry_after_sets_the_delay_and_uses_a_read(app, settings_for, kind):
    _, waits = fail_until_dead(app, "q", {"max_reads": 3}, settings_for(kind), RetryAfterError(HOUR))
    assert within(waits, exactly([HOUR, HOUR])), waits


def test_each_outcome(app, settings_for, kind):
    seen, exhausted = [], []

    async def give_up(message, error):
        exhausted.append((message.payload, type(error), len(letters(app.driver))))

    @app.consumer("q", on_exhausted=give_up)
    async def consume(message):
        seen.append((message.payload, message.read_count))
        if message.payload == "hopeless":
            raise NonRetryableError("no such user")
        if message.payload == "flaky" and message.read_count == 1:
            raise OSError

    with Harness(app, **settings_for(kind)) as harness:
        app.send_many("q", ["fine", "flaky", "hopeless"])
        harness.drain()
        assert sorted(seen) == [("fine", 1), ("flaky", 1), ("flaky", 2), ("hopeless", 1)]
        assert exhausted == [("hopeless", NonRetryableError, 0)]
        assert [(d["payload"], d["reason"]) for d in harness.dead_letters()] == [("hopeless", "no such user")]
        assert app.driver.stats() == []


def test_a_message_whose_reads_others_have_used_up_dies_without_running(app, settings_for, kind):
    ran, exhausted = [], []
    app.consumer("q", max_reads=2, on_exhausted=lambda m, error: exhausted.append(m.payload))(ran.append)
    with Harness(app, **settings_for(kind)) as harness:
        app.send("q", "poison")
        for _ in range(2):
            app.driver.read("q", 1000)
            harness.clock.advance(1000)
        harness.run()
        assert (ran, exhausted) == ([], ["poison"])
        assert harness.dead_letters()[0]["reason"].startswith("max reads: read 2 times")
        list(app.driver.dead.retry(scope_of(letters(app.driver))))
        harness.run()
        assert [message.read_count for message in ran] == [1]


def test_a_broken_hook_does_not_stop_the_dead_letter(app):
    app.consumer("q", max_reads=1, on_exhausted=lambda message, error: {}["key"])(lambda message: 1 / 0)
    with Harness(app) as harness:
        app.send("q")
        harness.run()
        [letter] = harness.dead_letters()
    assert letter["reason"] == "ZeroDivisionError: division by zero (on_exhausted raised KeyError: 'key')"


@dataclass
class Step:
    run_id: str


def test_a_payload_that_does_not_fit_its_annotation_dies_on_the_first_read(app):
    seen = []

    @app.consumer("q")
    def consume(message: Message[Step]):
        seen.append(message.payload)

    with Harness(app) as harness:
        app.driver.send_many("q", [Step("r1"), {"run_id": 2}])  # as a producer without the consumer would
        harness.run()
        [letter] = harness.dead_letters()
    assert (seen, letter["read_count"]) == ([Step("r1")], 1)
    assert "run_id" in letter["reason"]
