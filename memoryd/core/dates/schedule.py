"""Derives when a statement applies from its text: date, time of day and recurrence."""

from dataclasses import dataclass
from datetime import date, time, timedelta

import regex

from memoryd.core.dates.parser import DateContext, DateParser, find_word_index
from memoryd.core.dates.vocabulary import DateVocabulary
from memoryd.core.text import fold_characters
from memoryd.core.types import DatePrecision, Recurrence

_NUMERIC_TIME = regex.compile(r"(?<![\d:])(?P<hour>\d\d?):(?P<minute>\d\d)(?![\d:])")
# Without other evidence, "at 3" is 15:00, "at 10" is 10:00, and "at 8" could be either.
_AFTERNOON_HOURS, _AMBIGUOUS_HOURS = range(1, 7), range(7, 10)
_PRECISIONS: dict[str | None, DatePrecision] = {
    "day": "day",
    "weekend": "day",
    "week": "week",
    "month": "month",
}


@dataclass(frozen=True, slots=True)
class Schedule:
    day: date  # the first day of a week or month; one occurrence if it recurs
    precision: DatePrecision = "day"
    time_of_day: time | None = None
    recurrence: Recurrence | None = None


def find_time_of_day(text: str, vocabulary: DateVocabulary) -> time | None:
    if not (match := vocabulary.find_phrase("clock", text) or _NUMERIC_TIME.search(text)):
        return None
    parts = match.groupdict()
    hour, minute = int(parts["hour"] or 12), int(parts.get("minute") or 0)
    if meridiem := parts.get("meridiem"):
        hour = hour % 12 + 12 * (meridiem == "p")
    elif vocabulary.code == "en" and hour < 12 and not parts["hour"].startswith("0"):
        is_morning, is_evening = (vocabulary.find_phrase(key, text) for key in ("morning", "evening"))
        if hour in _AMBIGUOUS_HOURS and not (is_morning or is_evening):
            return None
        hour += 12 if not is_morning and (is_evening or hour in _AFTERNOON_HOURS) else 0
    return time(hour, minute) if hour < 24 and minute < 60 else None


def find_weekdays(text: str, vocabulary: DateVocabulary) -> list[int]:
    """Return the weekdays that `text` names, with Monday as 0. "Monday to Friday" includes those between."""
    names, weekdays = vocabulary.get_list("weekdays"), list[int]()
    name = f"({'|'.join(names) or '(?!)'})s?"
    for first, last in regex.findall(rf"\b{name}(?:(?: to | through |-){name})?\b", fold_characters(text)):
        start, end = find_word_index(first, names), find_word_index(last or first, names)
        weekdays += [(start + offset) % 7 for offset in range((end - start) % 7 + 1)]
    return weekdays


def find_schedule(text: str, parser: DateParser, context: DateContext) -> Schedule | None:
    """Return the schedule that `text` states. Of several dates it takes the next one, or else the latest."""
    vocabulary, today = parser.vocabulary, context.today
    time_of_day = find_time_of_day(text, vocabulary)
    if vocabulary.find_phrase("recurring", text) and (weekdays := find_weekdays(text, vocabulary)):
        if not context.is_future:
            return None  # a former habit
        return Schedule(today + timedelta((weekdays[0] - today.weekday()) % 7), "day", time_of_day, "weekly")
    ranges = [
        mention.days for mention in parser.find_dates(text, context) if mention.days.unit in _PRECISIONS
    ]
    if not ranges:
        return None
    days = min(
        (days for days in ranges if days.first > today),
        key=lambda days: days.last,
        default=max(ranges, key=lambda days: days.first),
    )
    is_yearly = days.unit in ("day", "month") and vocabulary.find_phrase("anniversary", text)
    return Schedule(days.first, _PRECISIONS[days.unit], time_of_day, "yearly" if is_yearly else None)
