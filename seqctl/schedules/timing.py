"""When a schedule ticks."""

from dataclasses import dataclass
from zoneinfo import ZoneInfo, available_timezones

from seqctl.errors import InvalidInputError, suggestion
from seqctl.policy.units import LAST_TIME_US, format_duration
from seqctl.schedules import cron


@dataclass(frozen=True)
class Timing:
    every_ms: float | None = None
    cron: str | None = None
    tz: str = "UTC"

    def __post_init__(self) -> None:
        if (self.every_ms is None) == (self.cron is None):
            raise InvalidInputError("A schedule takes either every_ms or cron.")
        try:
            ZoneInfo(self.tz)
        except (KeyError, ValueError, OSError):
            advice = suggestion(self.tz, available_timezones()) or " Write one like Europe/Paris."
            raise InvalidInputError(f"{self.tz!r} is not a time zone.{advice}") from None
        if self.cron is not None:
            cron.check(self.cron)

    def __str__(self) -> str:
        return f"every {format_duration(self.every_ms)}" if self.every_ms else f"{self.cron} {self.tz}"

    def first(self, now: int) -> int:
        return now if self.every_ms else self.after(now, now)

    def following(self, last_run_at: int | None, now: int) -> int:
        """The first tick when this replaces another timing. One that has passed since the last run is due now."""
        return self.first(now) if last_run_at is None else max(now, self.after(last_run_at, last_run_at))

    def after(self, tick: int, now: int) -> int:
        """The first tick later than `now`, so that any that were missed collapse into the one that just ran."""
        if tick > now:
            return tick  # it was run by hand
        if self.every_ms:
            period = int(self.every_ms * 1000)
            return tick + ((now - tick) // period + 1) * period
        return cron.next_match(self.cron or "", ZoneInfo(self.tz), now) or LAST_TIME_US
