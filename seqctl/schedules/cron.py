"""Cron lines. cronsim finds the minutes; this adds the usual spellings that it lacks, and the seconds."""

import re
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from seqctl.errors import InvalidInputError
from seqctl.policy.units import to_datetime

_NICKNAMES = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
}
_DAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_DAY_RANGE = re.compile(r"\b({0})-({0})\b(?:/([1-9]\d?)\b)?".format("|".join([*_DAYS, "[0-7]"])))
_SIZES = {"second": 60, "minute": 60, "hour": 24, "day-of-month": 31, "month": 12, "day-of-week": 7}
_MINUTE_US = 60_000_000


def _days_in(match: re.Match[str]) -> str:
    """A range of days that runs over the weekend, such as SAT-SUN or FRI-MON, as a list."""
    first, last = (int(day) if day.isdigit() else _DAYS.index(day) for day in (match[1], match[2]))
    if first <= last:
        return match[0]
    return ",".join(str(day % 7) for day in range(first, last + 8, int(match[3] or 1)))


def _fields(line: str) -> list[str]:
    """Six fields, in the spelling that cronsim takes."""
    text = line.strip().upper()
    fields = _NICKNAMES.get(text, text).split()
    if len(fields) not in (5, 6):
        raise InvalidInputError(
            f"The cron line {line!r} is not valid. Write five fields, like '0 6 * * *', "
            f"or one of {', '.join(_NICKNAMES).lower()}."
        )
    return ["0", *fields[:-1], _DAY_RANGE.sub(_days_in, fields[-1])][-6:]


def check(line: str) -> None:
    from cronsim import CronSim, CronSimError

    fields = _fields(line)
    try:
        CronSim(" ".join(fields), datetime.now(UTC))
    except CronSimError as error:
        raise InvalidInputError(
            f"The cron line {line!r} is not valid: {error}. Write five fields, like '0 6 * * *'."
        ) from None
    for field, (name, size) in zip(fields, _SIZES.items(), strict=True):
        if any(int(step) > size for step in re.findall(r"/(\d+)", field)):
            raise InvalidInputError(
                f"The cron line {line!r} is not valid: the {name} starts again after {size}, "
                "so a longer step is never taken. For such an interval, use every_ms."
            )


def next_match(line: str, zone: ZoneInfo, after: int) -> int | None:
    """The first time later than `after` that the line names.

    cronsim runs a daily time once across daylight saving only for five fields, so it never sees the seconds.
    """
    from cronsim import CronSim

    second_field, *fields = _fields(line)
    seconds = sorted(CronSim(f"{second_field} * * * * *", datetime.now(UTC)).seconds)
    # From just before this minute, which may have seconds left. Across a jump, that is also before the skipped hour.
    start = to_datetime(after - after % _MINUTE_US - 1_000_000).astimezone(zone)
    minutes = (int(moment.timestamp()) for moment in CronSim(" ".join(fields), start))
    times = ((minute + second) * 1_000_000 for minute in minutes for second in seconds)
    return next((at for at in times if at > after), None)
