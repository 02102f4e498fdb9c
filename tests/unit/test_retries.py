"""Backoff, Retry-After, the classification of HTTP replies, and the rate window."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqctl import NonRetryableError, Rate, RetryAfterError, classify_response, parse_retry_after
from seqctl.policy import rate
from seqctl.policy.backoff import MAX_DELAY_MS, Backoff
from seqctl.policy.consumers import consumer_options
from seqctl.policy.options import backoff_of
from seqctl.policy.outcomes import after_failure
from seqctl.policy.pacing import MAX_PAUSE_S, Pacer
from seqctl.policy.units import parse_time

NEW_YEAR_MS = parse_time("2026-01-01") / 1000


def test_the_defaults():
    assert Backoff()[:4] == (5, 1000, 60_000, True)


def test_the_delay_doubles_to_its_cap_and_jitter_takes_the_upper_half():
    policy = Backoff(base_delay_ms=100, max_delay_ms=1000)
    assert [policy._replace(jitter=False).delay(n, 0) for n in range(1, 6)] == [100, 200, 400, 800, 1000]
    assert [policy.delay(1, chance) for chance in (0, 0.01, 0.5, 1)] == [50, 51, 75, 100]
    assert policy.delay(9, 0) == 500


@given(st.integers(1, 2**31), st.floats(0, MAX_DELAY_MS), st.floats(0, MAX_DELAY_MS), st.floats(0, 1))
def test_any_attempt_waits_within_the_cap(failures, base, cap, chance):
    assert 0 <= Backoff(5, base, cap).delay(failures, chance) <= cap + 0.5


@pytest.mark.parametrize(
    ("queue", "seconds"),
    [
        ("seq_email", [60, 120, 240, 480]),
        ("seq_signals", [60 * n for n in range(1, 10)]),
        ("seq_webhooks", [5, 300, 1800, 7200, 18_000, 36_000, 36_000, 36_000]),
    ],
)
def test_the_built_in_queues_bring_their_waits(queue, seconds):
    policy = backoff_of(consumer_options(queue, {}))
    assert [policy.delay(n, 0) / 1000 for n in range(1, policy.max_attempts)] == seconds
    assert backoff_of(consumer_options(queue, {"base_delay_ms": 7})).bounds(1) == (7, 7)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("120", 120_000), ("0", 0), (" 120 ", 120_000), (b"2", 2000), (3, 3000), ("-5", 0), ("+5", 5000),
        ("1.5", 1500), (".5", 500), ("9" * 400, MAX_DELAY_MS),
        ("Thu, 01 Jan 2026 00:00:30 GMT", 30_000), ("Thursday, 01-Jan-26 00:00:30 GMT", 30_000),
        ("Thu Jan  1 00:00:30 2026", 30_000), ("Wed, 31 Dec 2025 00:00:00 GMT", 0),
        ("Fri, 31 Dec 9999 23:59:59 GMT", MAX_DELAY_MS),
        *((junk, None) for junk in (None, "", " ", "garbage", "1e3", "0x10", "1_000", "NaN", "Infinity", "120s",
                                    "120, 120", "soon 5", "٣", True, "Thu, 32 Jan 2026 00:00:30 GMT")),
    ],
    ids=lambda value: str(value)[:30],
)  # fmt: skip
def test_retry_after(value, expected):
    assert parse_retry_after(value, NEW_YEAR_MS) == expected


def test_a_huge_retry_after_header_is_just_garbage():
    assert parse_retry_after("1" * 1_000_000 + "x") is None


@given(
    st.text() | st.binary() | st.floats() | st.from_regex(r"\d{1,3} Jan -?\d{1,30} \d\d:\d\d [+-]\d{1,20}")
)
def test_retry_after_never_raises(value):
    assert 0 <= (parse_retry_after(value) or 0) <= MAX_DELAY_MS


@pytest.mark.parametrize(("chosen", "wait"), [(-1, 0), (0, 0), (None, 1000), (float("inf"), MAX_DELAY_MS)])
def test_a_chosen_wait_is_kept_storable(chosen, wait):
    assert after_failure(RetryAfterError(chosen), 1, Backoff(jitter=False))[:2] == ("retry", wait)


def verdict(status, retry_after=None, **options):
    headers = {"Retry-After": retry_after} if retry_after else {}
    try:
        classify_response(SimpleNamespace(status_code=status, headers=headers), **options)
    except Exception as error:
        assert str(error) == f"HTTP {status}"
        return after_failure(error, 1, Backoff(jitter=False))[:2]
    return "done"


def test_the_classification_of_replies():
    assert {verdict(status) for status in (200, 201, 204)} == {"done"}
    assert {verdict(status) for status in (302, 408, 429, 500, 502, 503, 504)} == {("retry", 1000)}
    assert {verdict(status) for status in (400, 401, 403, 404, 405, 409, 410, 422)} == {("failed", 0)}
    assert verdict(429, "120") == verdict(503, "120") == ("retry", 120_000)
    assert verdict(429, "garbage") == verdict(500, "120") == ("retry", 1000)
    assert verdict(409, idempotent=True) == "done"
    assert after_failure(ConnectionError(), 1, Backoff()).kind == "retry"
    with pytest.raises(NonRetryableError):
        classify_response(SimpleNamespace(status=404, headers={}))


def test_a_conflict_is_done_only_when_nothing_says_that_the_first_request_is_still_running():
    assert verdict(409, idempotent=True) == verdict(409, conflict="done") == "done"
    assert verdict(409, "7", idempotent=True) == verdict(409, "7", conflict="retry") == ("retry", 7000)
    assert verdict(409, "soon", idempotent=True) == ("retry", 1000)
    assert (
        verdict(409, conflict="retry") == verdict(409, idempotent=True, conflict="retry") == ("retry", 1000)
    )
    assert verdict(409, "7") == ("failed", 0)
    with pytest.raises(ValueError, match='"done" or "retry"'):
        classify_response(SimpleNamespace(status=200, headers={}), conflict="again")


@given(st.integers(1, 400), st.randoms(use_true_random=True))
def test_no_window_holds_more_starts_than_the_rate(most, random):
    limit, log, starts, now = Rate(most, 1000), [], [], 0
    for _ in range(300):
        now += random.choice([1, 500, 3000, 9000, 20_000])
        if count := min(rate.room(log, limit, now), random.randint(1, 3)):
            log = rate.record(log, limit, now, count)
            starts += [now] * count
        else:
            reopens = rate.reopens_at(log, limit, now)
            assert rate.room(log, limit, reopens - 1) == 0 < rate.room(log, limit, reopens)
        assert len(log) <= rate.MAX_ENTRIES
    assert all(late - early >= 1_000_000 for early, late in zip(starts, starts[most:], strict=False))


def test_one_stall_does_not_slow_the_scans_but_slow_scans_do():
    pacer = Pacer()
    pacer.ran(0, 0.001)
    pacer.ran(1, 5)
    assert pacer.next_at() == pytest.approx(5.02)
    pacer.ran(6, 10)
    pacer.hurry()
    assert (pacer.next_at(eager=True), pacer.next_at()) == (26, 10 + MAX_PAUSE_S)


@given(st.lists(st.builds(rate.RateLimit, st.integers(1, 50), st.integers(1, 5000)), min_size=1, max_size=3))
def test_the_strictest_of_several_rates_keeps_within_each(rates):
    combined = rate.strictest(rates)
    bursts = [n * combined.per_ms for n in range(100)]  # as fast as it allows
    for each in rates:
        assert combined.max * sum(at < each.per_ms for at in bursts) <= each.max


def test_a_rate_that_is_stricter_in_every_way_is_kept_as_it_is():
    assert rate.strictest([rate.RateLimit(100, 60_000), rate.RateLimit(12, 60_000)]) == (12, 60_000)
    assert rate.strictest([]) is None
