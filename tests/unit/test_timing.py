import pytest

from seqctl import InvalidInputError
from seqctl.policy.units import format_time, parse_time
from seqctl.schedules.timing import Timing


def ticks(cron, tz, start, count):
    timing, found = Timing(cron=cron, tz=tz), []
    at = timing.first(parse_time(start))
    for _ in range(count):
        found.append(format_time(at)[5:16])
        at = timing.after(at, at + 1500)
    return found


def test_a_daily_time_that_the_clocks_skip_runs_once_when_they_jump():
    assert ticks("30 2 * * *", "Europe/Paris", "2027-03-27", 3) == [
        "03-27T01:30",
        "03-28T01:00",
        "03-29T00:30",
    ]


def test_a_daily_time_that_the_clocks_repeat_runs_once():
    assert ticks("30 2 * * *", "Europe/Paris", "2027-10-30", 3) == [
        "10-30T00:30",
        "10-31T00:30",
        "11-01T01:30",
    ]


def test_an_hourly_line_runs_in_both_passes_of_a_repeated_hour():
    assert ticks("30 * * * *", "Europe/Paris", "2027-10-31", 3) == [
        "10-31T00:30",
        "10-31T01:30",
        "10-31T02:30",
    ]


def test_settling_in_the_repeated_hour_does_not_repeat_the_tick():
    timing = Timing(cron="30 2 * * *", tz="Europe/Paris")
    assert timing.after(parse_time("2027-10-31T00:30"), parse_time("2027-10-31T01:10")) == parse_time(
        "2027-11-01T01:30"
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "either every_ms or cron"),
        ({"every_ms": 1, "cron": "* * * * *"}, "either every_ms or cron"),
        ({"cron": "61 * * * *"}, "not valid"),
        ({"cron": "0 0 30 2 *"}, "not valid"),
        ({"cron": "* * * * *", "tz": "Europe/Pariss"}, "Did you mean 'Europe/Paris'"),
        ({"cron": "* * * * *", "tz": "Europe"}, "not a time zone"),
        ({"cron": "* * * * *", "tz": "/"}, "not a time zone"),
    ],
)
def test_a_bad_timing_is_refused(given, message):
    with pytest.raises(InvalidInputError, match=message):
        Timing(**given)
