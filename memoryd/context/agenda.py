"""The agenda: dated facts, expanded to their occurrences in a range of days."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from itertools import count, takewhile

from dateutil.relativedelta import relativedelta

from memoryd.core.audience import Viewpoint
from memoryd.core.config import Settings
from memoryd.core.dates.parser import DateContext, get_date_parser
from memoryd.core.dates.ranges import DateRange, format_day, get_speaker_zone
from memoryd.core.dates.schedule import Schedule, find_schedule, find_weekdays
from memoryd.core.dates.vocabulary import get_date_vocabulary
from memoryd.store.database import Session
from memoryd.store.memos.dated_facts import DatedFact, list_dated_facts

FOLLOW_UP_DAYS = 3  # how long a plan is listed after its day


@dataclass(frozen=True, slots=True)
class AgendaEntry:
    """One occurrence of a dated fact."""

    fact: DatedFact
    schedule: Schedule
    days: DateRange
    is_planned: bool  # it had not happened when it was mentioned
    weekdays: Sequence[int] = ()  # of a weekly habit

    @property
    def sort_key(self) -> tuple[int, int]:
        """The last day and the minute of the day, so that a vague date follows the exact ones within it."""
        time_of_day = self.schedule.time_of_day or time()
        return self.days.last.toordinal(), time_of_day.hour * 60 + time_of_day.minute

    @property
    def label(self) -> str:
        """The date as a person reads it, such as "Friday 2027-01-08 15:00, weekly"."""
        first, schedule = self.days.first, self.schedule
        label = {"day": format_day(first), "week": f"week of {first}", "month": f"{first:%B %Y}"}[
            schedule.precision
        ]
        label += f" {schedule.time_of_day:%H:%M}" if schedule.time_of_day else ""
        return f"{label}, {schedule.recurrence}" if schedule.recurrence else label

    @property
    def is_single_plan(self) -> bool:
        """Whether it has an outcome, unlike a habit or the end of a state."""
        is_state = self.fact.data.get("span") in ("passing", "ongoing")
        return self.is_planned and not self.schedule.recurrence and not is_state

    def iter_occurrences(self, days: DateRange) -> Iterator[AgendaEntry]:
        """Yield the occurrences that overlap `days`. A weekly habit has one at most for each weekday."""
        first_days: Iterable[date] = [self.days.first]
        if self.schedule.recurrence == "weekly":
            start = max(days.first, self.days.first - timedelta(6))
            first_days = (start + timedelta((weekday - start.weekday()) % 7) for weekday in self.weekdays)
        elif self.schedule.recurrence == "yearly":
            years = takewhile(lambda year: year <= days.last.year, count(days.first.year))
            first_days = (self.days.first + relativedelta(year=year) for year in years)
        elif self.days.last < days.first or self.days.first > days.last:
            return
        for first_day in first_days:
            occurrence = DateRange.from_unit(first_day, self.schedule.precision)
            if occurrence.first <= days.last and occurrence.last >= days.first:
                yield replace(self, days=occurrence)


@lru_cache(4096)
def _parse_written_schedule(text: str, said_on: date, languages: tuple[str, ...]) -> Schedule | None:
    for parser in map(get_date_parser, languages):
        context = DateContext(said_on, is_future=not parser.vocabulary.find_phrase("past_tense", text))
        if schedule := find_schedule(text, parser, context):
            return schedule
    return None


def _read_schedule(fact: DatedFact) -> Schedule | None:
    if "day" not in (data := fact.data):
        return None
    time_of_day = time.fromisoformat(data["time"]) if "time" in data else None
    day = date.fromisoformat(data["day"])
    return Schedule(day, data.get("precision", "day"), time_of_day, data.get("recurrence"))


def _build_entry(fact: DatedFact, zone: tzinfo, languages: tuple[str, ...]) -> AgendaEntry | None:
    said_on = datetime.fromtimestamp(fact.said_at, get_speaker_zone(fact.utc_offset, zone)).date()
    try:
        written_schedule = _parse_written_schedule(fact.text, said_on, languages) if fact.is_written else None
        if not (schedule := written_schedule or _read_schedule(fact)):
            return None
        days = DateRange.from_unit(schedule.day, schedule.precision)
    except ValueError, OverflowError, KeyError, TypeError:  # `data` may come from an edited export
        return None
    is_planned = days.first > said_on or (
        days.last >= said_on and fact.data.get("planned", bool(schedule.time_of_day))
    )
    weekdays = [schedule.day.weekday()]
    if schedule.recurrence == "weekly":  # `data` holds only one of "Mondays and Thursdays"
        named = {day for code in languages for day in find_weekdays(fact.text, get_date_vocabulary(code))}
        weekdays = sorted(named) if weekdays[0] in named else weekdays
    return AgendaEntry(fact, schedule, days, is_planned, weekdays)


class Agenda:
    def __init__(self, entries: Iterable[AgendaEntry] = ()) -> None:
        self.entries = {entry.fact.id: entry for entry in entries}

    @classmethod
    def load_for_space(cls, session: Session, space: str, viewpoint: Viewpoint, settings: Settings) -> Agenda:
        entries = (
            _build_entry(fact, settings.zone, tuple(settings.languages))
            for fact in list_dated_facts(session, space)
            if viewpoint.can_read(fact.audience, fact.owner_space)
        )
        return cls(filter(None, entries))

    @classmethod
    def merge_agendas(cls, agendas: Sequence[Agenda]) -> Agenda:
        if len(agendas) == 1:
            return agendas[0]
        return cls(entry for agenda in agendas for entry in agenda.entries.values())

    def list_occurrences(self, days: DateRange) -> list[AgendaEntry]:
        """Return the occurrences of all entries in `days`, in order."""
        occurrences = (
            occurrence
            for entry in self.entries.values()
            if entry.schedule.recurrence or (entry.days.last >= days.first and entry.days.first <= days.last)
            for occurrence in entry.iter_occurrences(days)
        )
        return sorted(occurrences, key=lambda entry: (entry.sort_key, entry.fact.id))

    def list_upcoming(self, days: DateRange) -> list[AgendaEntry]:
        """Return the plans and recurring events in `days`, in order."""
        return [
            entry for entry in self.list_occurrences(days) if entry.is_planned or entry.schedule.recurrence
        ]

    def list_follow_ups(self, today: date) -> list[AgendaEntry]:
        """Return the plans whose day or week ended within `FOLLOW_UP_DAYS` before `today`, latest first."""
        days = DateRange(today - timedelta(FOLLOW_UP_DAYS), today - timedelta(1))
        return [
            entry
            for entry in reversed(self.list_occurrences(days))
            if entry.is_single_plan and entry.days.last < today and entry.schedule.precision != "month"
        ]

    def is_past_plan(self, fact_id: int, today: date) -> bool:
        entry = self.entries.get(fact_id)
        return entry is not None and entry.is_single_plan and entry.days.last < today
