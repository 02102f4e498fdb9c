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


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/Paris", "Australia/Lord_Howe"])
@pytest.mark.parametrize("line", ["30 2 * * *", "30 1 * * *", "0 0 * * *", "45 * * * *"])
def test_a_seconds_field_changes_only_the_seconds_across_daylight_saving(line, zone):
    for start in ("2027-03-13", "2027-03-27", "2027-04-03", "2027-10-02", "2027-10-30", "2027-11-06"):
        minutes = ticks(line, zone, start, 50)
        assert ticks(f"0 {line}", zone, start, 50) == minutes
        assert ticks(f"10,40 {line}", zone, start, 100) == sorted(minutes * 2)


@pytest.mark.parametrize(
    ("spelling", "line"),
    [
        ("@hourly", "0 * * * *"),
        ("@daily", "0 0 * * *"),
        (" @Weekly", "0 0 * * 0"),
        ("@monthly", "0 0 1 * *"),
        ("@yearly", "0 0 1 1 *"),
        ("0 9 * * SAT-SUN", "0 9 * * 6,0"),
        ("0 9 * * mon-sun", "0 9 * * *"),
        ("0 9 * * WED,FRI-MON", "0 9 * * 3,5,6,0,1"),
        ("0 9 * * 5-2/2", "0 9 * * 5,0,2"),
        ("0 9 * * 7-1", "0 9 * * 0,1"),
    ],
)
def test_common_spellings(spelling, line):
    assert ticks(spelling, "Asia/Tokyo", "2027-01-01", 12) == ticks(line, "Asia/Tokyo", "2027-01-01", 12)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "either every_ms or cron"),
        ({"every_ms": 1, "cron": "* * * * *"}, "either every_ms or cron"),
        ({"cron": "61 * * * *"}, "not valid"),
        ({"cron": ""}, "not valid"),
        ({"cron": "@reboot"}, "@daily"),
        ({"cron": "*/90 * * * *"}, "use every_ms"),
        ({"cron": "0 */36 * * *"}, "use every_ms"),
        ({"cron": "0 0 30 2 *"}, "not valid"),
        ({"cron": "* * * * *", "tz": "Europe/Pariss"}, "Did you mean 'Europe/Paris'"),
        ({"cron": "* * * * *", "tz": "Europe"}, "not a time zone"),
        ({"cron": "* * * * *", "tz": "/"}, "not a time zone"),
    ],
)
def test_a_bad_timing_is_refused(given, message):
    with pytest.raises(InvalidInputError, match=message):
        Timing(**given)
