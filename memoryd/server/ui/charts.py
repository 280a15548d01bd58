"""Data for the bar charts that templates/charts.html draws."""

import math
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo

from dateutil.relativedelta import relativedelta

from memoryd.services.status import UsageView

_MAX_BARS, _MIN_BARS = 45, 14
_USAGE_DAYS = 30


@dataclass(frozen=True)
class ChartBar:
    label: str
    first: int
    second: int


@dataclass(frozen=True)
class BarChart:
    unit: str
    series: tuple[str, str]
    bars: Sequence[ChartBar]
    is_stacked: bool  # otherwise the second series is drawn below the axis

    @property
    def upper_limit(self) -> int:
        return _round_up(max(bar.first + self.is_stacked * bar.second for bar in self.bars))

    @property
    def lower_limit(self) -> int:
        return 0 if self.is_stacked else _round_up(max(bar.second for bar in self.bars))


def _round_up(value: int) -> int:
    """Round `value` up to one significant digit."""
    power = 10 ** int(math.log10(value or 1))
    return int(-(-value // power) * power)


@dataclass(frozen=True)
class _ChartPeriod:
    name: str
    length: relativedelta
    start: Callable[[date], date]
    label: Callable[[date], str]

    def list_start_dates(self, last_date: date, count: int) -> list[date]:
        return [self.start(last_date) - self.length * offset for offset in reversed(range(count))]


def _format_day(day: date) -> str:
    return f"{day.day} {day:%b}"


_DAY = _ChartPeriod("day", relativedelta(days=1), lambda day: day, _format_day)
_PERIODS = (
    _DAY,
    _ChartPeriod("week", relativedelta(weeks=1), lambda day: day - timedelta(day.weekday()), _format_day),
    _ChartPeriod("month", relativedelta(months=1), lambda day: day.replace(day=1), "{:%b %Y}".format),
    _ChartPeriod("year", relativedelta(years=1), lambda day: day.replace(month=1, day=1), "{:%Y}".format),
)


def build_timeline_chart(
    learned_times: Sequence[float], retired_times: Sequence[float], zone: tzinfo
) -> BarChart | None:
    """Chart `learned_times` and `retired_times` by the shortest period that fits.

    Future times count as today.
    """
    if not (times := [*learned_times, *retired_times]):
        return None
    first_date, last_date = (
        datetime.fromtimestamp(min(timestamp, time.time()), zone).date()
        for timestamp in (min(times), max(times))
    )
    period = next(
        (
            candidate
            for candidate in _PERIODS
            if candidate.list_start_dates(last_date, _MAX_BARS)[0] <= first_date
        ),
        _PERIODS[-1],
    )
    start_dates = period.list_start_dates(last_date, _MAX_BARS)
    start_dates = start_dates[min(max(bisect_right(start_dates, first_date) - 1, 0), _MAX_BARS - _MIN_BARS) :]
    edges = [datetime(day.year, day.month, day.day, tzinfo=zone).timestamp() for day in start_dates[1:]]
    learned_counts, retired_counts = (
        Counter(bisect_right(edges, timestamp) for timestamp in series)
        for series in (learned_times, retired_times)
    )
    bars = [
        ChartBar(period.label(day), learned_counts[index], retired_counts[index])
        for index, day in enumerate(start_dates)
    ]
    return BarChart(period.name, ("learned", "retired"), bars, is_stacked=False)


def build_usage_chart(usage: Sequence[UsageView], today: date) -> BarChart | None:
    prompt_tokens, completion_tokens = Counter[str](), Counter[str]()
    for usage_row in usage:
        prompt_tokens[usage_row.day] += usage_row.prompt_tokens
        completion_tokens[usage_row.day] += usage_row.completion_tokens
    days = _DAY.list_start_dates(today, _USAGE_DAYS)
    bars = [
        ChartBar(_format_day(day), prompt_tokens[day.isoformat()], completion_tokens[day.isoformat()])
        for day in days
    ]
    chart = BarChart(_DAY.name, ("prompt", "reply"), bars, is_stacked=True)
    return chart if chart.upper_limit else None
