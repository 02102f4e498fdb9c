"""Durations, rates and times, as people type and read them."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from seqctl.errors import InvalidInputError
from seqctl.policy.backoff import MAX_DELAY_MS

_UNITS_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
_WORDS = {
    "ms": "milliseconds?|msecs?",
    "s": "seconds?|secs?",
    "m": "minutes?|mins?",
    "h": "hours?|hrs?",
    "d": "days?",
    "w": "weeks?",
}
_WORD = re.compile(
    rf"(?<![a-z])(?:{'|'.join(f'(?P<{unit}>{words})' for unit, words in _WORDS.items())})(?![a-z])"
)
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"
_PART = re.compile(rf"({_NUMBER}) ?(ms|s|m|h|d|w)(?:,? and |, | )?")
_MONTHS = re.compile(rf"{_NUMBER} ?M(?![A-Za-z])")
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DAY_AND_CLOCK = re.compile(
    r"(?:(?:(?P<word>today|yesterday)"
    rf"|(?:[a-z]{{3}},? )?(?P<day>[0-9]{{1,2}}) (?P<month>{'|'.join(_MONTH_NAMES)})[a-z]*(?: (?P<year>[0-9]{{4}}))?"
    r")(?: at)? ?)?(?P<clock>[0-9]{1,2}:[0-9]{2}[0-9:.]*(?:z| utc|[+-][0-9:]+)?)?"
)
_DAY_US = 86_400_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
LAST_TIME_US = 253_402_214_400_000_000  # the last day of year 9999


def _tidy(text: str) -> str:
    """In lower case with single spaces, and with `an hour` or `2 days` written as `1 h` or `2 d`."""
    clean = re.sub(r"^an? (?=[a-z]{3})", "1 ", " ".join(text.lower().split()))
    return _WORD.sub(lambda word: str(word.lastgroup), clean)


def _is_duration(text: str) -> bool:
    return bool(text) and not _PART.sub("", text)


def parse_duration(text: str, *, bare_ms: bool = False) -> float:
    """Milliseconds for `500ms`, `90s`, `1h30m`, `7d` or `2 hours`."""
    clean = _tidy(text)
    if re.fullmatch(_NUMBER, clean):
        if not bare_ms:
            raise InvalidInputError(f"The duration {clean!r} needs a unit: write {clean}s or {clean}ms.")
        clean += "ms"
    if _MONTHS.match(text.strip()):
        raise InvalidInputError(
            f"{text[:40]!r} could mean months or minutes. Write minutes as 6m, and months as 180d."
        )
    if not _is_duration(clean):
        raise InvalidInputError(f"{text[:40]!r} is not a duration. Write one like 500ms, 90s, 1h30m or 7d.")
    total = round(sum(float(number) * _UNITS_MS[unit] for number, unit in _PART.findall(clean)), 3)
    if total > MAX_DELAY_MS:
        raise InvalidInputError(f"The duration {text[:40]!r} is over the limit of ten years.")
    return int(total) if total == int(total) else total


def parse_rate(text: str) -> float:
    """Milliseconds between items, for a rate such as `20/s` or `100/5m`."""
    count, _, period = _tidy(text).partition("/")
    count, period = count.strip(), period.strip()
    period = period if period[:1].isdigit() else f"1{period}"
    if not (
        re.fullmatch(_NUMBER, count) and float(count) and _is_duration(period) and parse_duration(period)
    ):
        raise InvalidInputError(f"{text[:40]!r} is not a rate. Write one like 20/s, 500/m or 100/5m.")
    return parse_duration(period) / float(count)


def parse_time(text: str) -> int:
    """Microseconds since the epoch for an ISO 8601 time. One without a zone is in UTC."""
    try:
        moment = datetime.fromisoformat(text.strip().upper().removesuffix(" UTC"))
    except ValueError:
        raise InvalidInputError(
            f"{text[:40]!r} is not a time. Write it year first, like 2027-01-03T04:00:00Z."
        ) from None
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // timedelta.resolution


def parse_moment(text: str, now: int) -> int:
    """A time, a duration that counts back from `now`, or a day and a time of day such as `yesterday 14:00`.

    Days begin at midnight in UTC. A time with no day, or a day with no year, is the last time that it was.
    """
    clean = _tidy(text).removesuffix(" ago")
    if clean == "now":
        return now
    if _is_duration(clean) or (re.fullmatch(_NUMBER, clean) and len(clean) != len("20270103")):
        return now - int(parse_duration(re.sub(r"(?i)\sago\s*$", "", text)) * 1000)
    try:
        match = _DAY_AND_CLOCK.fullmatch(clean) if clean else None
        return _day_and_clock(match, now) if match else parse_time(text.replace("/", "-"))
    except InvalidInputError:
        raise InvalidInputError(
            f"{text[:40]!r} is not a time. Write one like 2h, '3 days ago', yesterday, 14:00 or 2027-01-03T04:00Z. "
            "A time with no zone is in UTC."
        ) from None


def _day_and_clock(match: re.Match[str], now: int) -> int:
    clock = re.sub(r"^(?=.:)", "0", match["clock"] or "00:00")
    today = to_datetime(now)
    if match["day"]:
        month, day = _MONTH_NAMES.index(match["month"]) + 1, int(match["day"])
        year = match["year"] or today.year - ((month, day) > (today.month, today.day))
        return parse_time(f"{year}-{month:02}-{day:02}T{clock}")
    at = parse_time(f"{today.date()}T{clock}")
    return at - _DAY_US * (match["word"] == "yesterday") if match["word"] else now - (now - at) % _DAY_US


def to_datetime(at: int) -> datetime:
    return _EPOCH + timedelta(microseconds=max(0, min(at, LAST_TIME_US)))


def format_time(at: int) -> str:
    """ISO 8601 in UTC, to the millisecond."""
    seconds, micros = divmod(max(0, min(at, LAST_TIME_US)), 1_000_000)
    return f"{_format_second(seconds)}.{micros // 1000:03d}Z"


def format_clock(at: int) -> str:
    """The time of day in UTC, such as `04:00:00Z`, which `parse_moment` reads back."""
    return f"{_format_second(at // 1_000_000)[11:]}Z"


@lru_cache(maxsize=1024)  # an export has several times for each record, and neighbours share their seconds
def _format_second(seconds: int) -> str:
    return to_datetime(seconds * 1_000_000).isoformat()[:-6]


def format_duration(ms: float) -> str:
    """`500 ms`, `1.5 s`, `2 min 3 s`, `5 h 0 min` or `3 d 4 h`."""
    if ms < 999.5:
        return f"{int(ms + 0.5)} ms"
    if ms < 59_950:
        return f"{int(ms / 100 + 0.5) / 10:g} s"
    if (seconds := int(ms / 1000 + 0.5)) < 3600:
        return f"{seconds // 60} min {seconds % 60} s"
    if (minutes := int(ms / 60_000 + 0.5)) < 2880:
        return f"{minutes // 60} h {minutes % 60} min"
    hours = int(ms / 3_600_000 + 0.5)
    return f"{hours // 24} d {hours % 24} h"


def format_age(ms: float) -> str:
    """One number and one unit, for a narrow column: `0s`, `45s`, `12m`, `5h` or `3d`."""
    unit = next((unit for unit in "dhm" if ms >= 2 * _UNITS_MS[unit]), "s")
    return f"{int(max(0, ms) // _UNITS_MS[unit])}{unit}"
