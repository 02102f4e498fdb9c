"""What people type gives a value or a clear error."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqctl import InvalidInputError
from seqctl.admin.selection import parse_where
from seqctl.policy import payloads, units
from seqctl.records import Record

PIECES = [
    *"0019.-+/:=[]$ ",
    "ms",
    "s",
    "m",
    "min",
    "h",
    "d",
    "T",
    "Z",
    "a",
    "9" * 30,
    "2027-01-03",
    "\ud800",
    "²",
]
typed = st.text() | st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


def record(payload):
    return Record(1, "1", "q", json.dumps(payload).encode(), None, 0, None)


@given(typed)
def test_any_text_gives_a_value_or_a_clear_error(text):
    for parse in (units.parse_duration, units.parse_rate):
        with suppress(InvalidInputError):
            assert 0 <= parse(text) < float("inf")
    with suppress(InvalidInputError):
        assert units.format_time(units.parse_moment(text, 0)).endswith("Z")
    with suppress(InvalidInputError):
        assert parse_where(text)(record({"a": [0, "s", {"m": None}]})) in (True, False)
    with suppress(InvalidInputError):
        payloads.encode(payloads.parse(text))


def test_durations_rates_and_times():
    durations = {
        "500ms": 500,
        "90s": 90_000,
        "1h30m": 5_400_000,
        "7d": 604_800_000,
        " 1.5 S ": 1500,
        "2min": 120_000,
        "2 Minutes": 120_000,
        "1 hour and 30 mins": 5_400_000,
        "a week": 604_800_000,
    }
    assert {text: units.parse_duration(text) for text in durations} == durations
    assert units.parse_duration("250", bare_ms=True) == 250
    assert [units.parse_rate(text) for text in ("20/s", "100/5m", "0.5/s")] == [50, 3000, 2000]
    same = ("2027-01-03T04:00:00Z", "2027-01-03 04:00", "2027-01-03t05:00+01:00", "2027-01-03 04:00:00 UTC")
    assert {units.format_time(units.parse_time(text)) for text in same} == {"2027-01-03T04:00:00.000Z"}
    assert units.parse_moment("1s", 5_000_000) == 4_000_000


def test_moments_are_read_as_people_say_them_and_in_utc():
    now = units.parse_time("2027-01-04T11:30")
    moments = {
        "now": "04T11:30",
        "today": "04T00:00",
        " Yesterday ": "03T00:00",
        "yesterday at 9:15": "03T09:15",
        "2 hours": "04T09:30",
        "2\N{NO-BREAK SPACE}Hours ago": "04T09:30",
        "an hour ago": "04T10:30",
        "1 day, 30 minutes ago": "03T11:00",
        "90m ago": "04T10:00",
        "08:27": "04T08:27",
        "23:00 UTC": "03T23:00",
        "12:00+02:00": "04T10:00",
        units.format_clock(now - 60_000_000): "04T11:29",
        "2027-01-02": "02T00:00",
        "2027/01/02 04:00": "02T04:00",
        "Sun 3 Jan 15:14": "03T15:14",
        "3 January 2027": "03T00:00",
    }
    assert {text: units.format_time(units.parse_moment(text, now))[8:16] for text in moments} == moments
    assert units.parse_moment("31 Dec 23:00", now) == units.parse_time("2026-12-31T23:00")
    for text in (
        "",
        "ago",
        "tomorrow",
        "2 months ago",
        "25:00",
        "3 pm",
        "01/02/2027",
        "1,5 hours",
        "6M ago",
        "5",
    ):
        with pytest.raises(InvalidInputError, match=r"not a time|months or minutes|needs a unit"):
            units.parse_moment(text, now)


@pytest.mark.parametrize(
    ("parse", "texts", "message"),
    [
        (units.parse_duration, ["5", "1.5"], "needs a unit"),
        (units.parse_duration, ["", "-1s", "1x", "s", "1.s", "1e3s", "1mo", "1h30"], "not a duration"),
        (units.parse_duration, ["3651d"], "ten years"),
        (units.parse_rate, ["", "20", "0/s", "/s", "-1/s", "1/0s", "1/x"], "not a rate"),
        (units.parse_time, ["", "03/01/2027", "2027-13-01", "yesterday"], "not a time"),
        (parse_where, ["", "a", "a=", "=1", ".=1"], "PATH=VALUE"),
        (payloads.parse, ["{'a': 1}", "", "NaN", "{} {}"], "Not valid JSON"),
    ],
)
def test_what_is_refused(parse, texts, message):
    for text in texts:
        with pytest.raises(InvalidInputError, match=message):
            parse(text)


@given(st.integers(0, units.LAST_TIME_US // 1000))
def test_a_printed_time_reads_back(ms):
    assert units.parse_time(units.format_time(ms * 1000)) == ms * 1000


def test_printed_durations_carry_over_at_each_unit():
    shown = {
        999: "999 ms",
        999.6: "1 s",
        1500: "1.5 s",
        59_960: "1 min 0 s",
        123_000: "2 min 3 s",
        3_599_600: "1 h 0 min",
    }
    assert {ms: units.format_duration(ms) for ms in shown} == shown


def test_where_follows_paths_and_compares_as_text_or_json():
    subject = record(
        {"user": {"id": 7, "zip": "007", "ok": True}, "items": [{"sku": "a=b"}], "n": "7", "one": 1}
    )
    matching = ["user.id=7", "$.user.id=7", "payload.user.zip=007", "items[0].sku=a=b", "n=7", "user.ok=true"]
    others = [
        "user.id=8",
        "user.zip=7",
        "user.ok=1",
        "one=true",
        "items[1].sku=a",
        "items.x=1",
        "n.x=7",
        "x=null",
    ]
    assert [text for text in matching + others if parse_where(text)(subject)] == matching


@given(values)
def test_a_payload_reads_back_from_one_line(value):
    raw = payloads.encode(value)
    assert payloads.decode(raw) == value and b"\n" not in raw and b"\x1e" not in raw


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_payload_limits():
    loop = []
    loop.append(loop)
    assert len(payloads.encode("x" * (payloads.MAX_BYTES - 2))) == payloads.MAX_BYTES
    assert payloads.encode(nested(64)) and payloads.encode("\\u0000", allow_nul=False)
    for payload, message in (
        ("é" * (payloads.MAX_BYTES // 2), "limit of 1 MiB"),
        (nested(65), "64 levels"),
        (loop, "64 levels"),
        ({"a": [float("nan")]}, "no NaN"),
        (float("inf"), "no NaN"),
        ("\ud800", "surrogate"),
        (object(), "not JSON"),
        ({(1, 2): 3}, "not JSON"),
        (10**5000, "not JSON"),
        ("\\\0", "NUL"),
    ):
        with pytest.raises(InvalidInputError, match=f"Payload 2: .*{message}"):
            payloads.encode_all([1, payload], allow_nul=False)
