"""Calendar ranges and their conversion to timestamps."""

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import Literal

from dateutil.relativedelta import relativedelta

Unit = Literal["day", "week", "month", "year", "weekend"]
UNIT_LENGTHS: dict[Unit, relativedelta] = {
    "day": relativedelta(days=1),
    "week": relativedelta(weeks=1),
    "month": relativedelta(months=1),
    "year": relativedelta(years=1),
    "weekend": relativedelta(days=2),
}
_WEEKDAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


@dataclass(frozen=True, slots=True)
class Period:
    """Epoch seconds from `start` up to, but excluding, `end`."""

    start: float
    end: float

    def __contains__(self, timestamp: float) -> bool:
        return self.start <= timestamp < self.end


@dataclass(frozen=True, slots=True)
class DateRange:
    """The days from `first` to `last`, inclusive."""

    first: date
    last: date
    unit: Unit | None = None  # None unless the range is exactly one calendar unit

    @classmethod
    def from_unit(cls, day: date, unit: Unit) -> DateRange:
        """Return the `unit` that contains `day`. A weekend is that of the same week."""
        monday = day - timedelta(day.weekday())
        first = {
            "day": day,
            "week": monday,
            "weekend": monday + timedelta(5),
            "month": day.replace(day=1),
            "year": day.replace(month=1, day=1),
        }[unit]
        return cls(first, first + UNIT_LENGTHS[unit] - timedelta(1), unit)

    def to_period(self, zone: tzinfo) -> Period:
        start, end = (datetime.combine(day, time(), zone) for day in (self.first, self.last + timedelta(1)))
        return Period(start.timestamp(), end.timestamp())


def get_speaker_zone(utc_offset: int | None, default_zone: tzinfo) -> tzinfo:
    """Return the zone that is `utc_offset` minutes from UTC, or `default_zone` if it is None."""
    return default_zone if utc_offset is None else timezone(timedelta(minutes=utc_offset))


def format_day(day: date) -> str:
    """Return `day` with its English weekday, such as "Friday 2027-01-08"."""
    return f"{_WEEKDAY_NAMES[day.weekday()]} {day}"
