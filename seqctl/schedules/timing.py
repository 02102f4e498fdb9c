"""When a schedule ticks."""

from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones

from seqctl.errors import InvalidInputError, suggestion
from seqctl.policy.units import LAST_TIME_US, format_duration, to_datetime


@dataclass(frozen=True)
class Timing:
    every_ms: float | None = None
    cron: str | None = None
    tz: str = "UTC"

    def __post_init__(self) -> None:
        if (self.every_ms is None) == (self.cron is None):
            raise InvalidInputError("A schedule takes either every_ms or cron.")
        try:
            zone = ZoneInfo(self.tz)
        except (KeyError, ValueError, OSError):
            advice = suggestion(self.tz, available_timezones()) or " Write one like Europe/Paris."
            raise InvalidInputError(f"{self.tz!r} is not a time zone.{advice}") from None
        if self.cron:
            from cronsim import CronSim, CronSimError

            try:
                CronSim(self.cron, datetime.now(zone))
            except CronSimError as error:
                raise InvalidInputError(
                    f"The cron line {self.cron!r} is not valid: {error}. Write five fields, like '0 6 * * *'."
                ) from None

    def __str__(self) -> str:
        return f"every {format_duration(self.every_ms)}" if self.every_ms else f"{self.cron} {self.tz}"

    def first(self, now: int) -> int:
        return now if self.every_ms else self.after(now, now)

    def after(self, tick: int, now: int) -> int:
        """The first tick later than `now`, so that any that were missed collapse into the one that just ran."""
        if tick > now:
            return tick  # it was run by hand
        if self.every_ms:
            period = int(self.every_ms * 1000)
            return tick + ((now - tick) // period + 1) * period
        from cronsim import CronSim

        ticks = CronSim(self.cron or "", to_datetime(now).astimezone(ZoneInfo(self.tz)))
        times = (int(moment.timestamp()) * 1_000_000 for moment in ticks)
        return next((at for at in times if at > now), LAST_TIME_US)
