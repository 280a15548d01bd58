"""Finds date expressions such as "last Tuesday", "in March" or "21.01.2024" in text, and resolves them.

dateparser is not used: it returns instants instead of ranges, reads "we" and "may" as dates, and resolves
"Tuesday 12th" to December.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cache, partial
from itertools import product

import regex
from dateutil.relativedelta import relativedelta

from memoryd.core.dates.ranges import UNIT_LENGTHS, DateRange, Unit
from memoryd.core.dates.vocabulary import get_date_vocabulary
from memoryd.core.text import fold_characters

_UNITS: tuple[Unit, ...] = ("day", "week", "month", "year")
_YEAR = r"(?P<year>(?:19|20)\d\d)"
_DAY = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th|er|\.)?"
_NUMERIC_DATES = (
    rf"\b{_YEAR}-(?P<month>\d\d)-(?P<day>\d\d)",
    rf"\b(?P<day>\d\d?)\.(?P<month>\d\d?)\.{_YEAR}\b",
    rf"\b(?P<month>0?\d|1[0-2])/(?P<day>\d\d?)/{_YEAR}\b",
    rf"\b(?P<day>\d\d?)/(?P<month>\d\d?)/{_YEAR}\b",
    rf"(?:{_YEAR}年)?(?P<month>\d\d?)月(?:(?P<day>\d\d?)[日号])?",
)
_BARE_YEAR = rf"(?<![\d$€£.,]){_YEAR}(?!\d)"
_SUPPORTED_YEARS = range(date.min.year + 100, date.max.year - 100)


@dataclass(frozen=True, slots=True)
class DateContext:
    today: date
    is_future: bool  # an ambiguous expression, such as "Friday", is the next occurrence instead of the last
    is_single_occurrence: bool = True  # False for a habit, in which a bare "Friday" is no date


@dataclass(frozen=True, slots=True)
class DateMention:
    start: int  # index in the text
    end: int
    days: DateRange
    is_relative: bool  # it names neither a month nor a year


Match = regex.Match[str]
Resolver = Callable[[Match, DateContext], DateRange | None]


def find_word_index(word: str, patterns: Sequence[str]) -> int:
    """Return the index of the first of `patterns` that matches `word`, or -1."""
    return next((index for index, pattern in enumerate(patterns) if regex.fullmatch(pattern, word)), -1)


def _resolve_offset(unit: Unit, count: int, match: Match, context: DateContext) -> DateRange:
    return DateRange.from_unit(context.today + UNIT_LENGTHS[unit] * count, unit)


def _resolve_day_of_month(match: Match, context: DateContext) -> DateRange | None:
    day, today = int(match["day"]), context.today
    if not context.is_single_occurrence or not 1 <= day <= 31:
        return None
    months = (day < today.day) if context.is_future else -(day > today.day)
    return DateRange.from_unit(today + relativedelta(months=int(months), day=day), "day")


class DateParser:
    """The date patterns of one language, in order of precedence, each with its resolver."""

    def __init__(self, code: str) -> None:
        self.vocabulary = vocabulary = get_date_vocabulary(code)
        self._units, self._numbers = vocabulary.get_list("units"), vocabulary.get_list("numbers")
        self._weekdays = vocabulary.get_list("weekdays") + vocabulary.get_list("short_weekdays")
        self._months = vocabulary.get_list("months") + vocabulary.get_list("short_months")
        compile_pattern = vocabulary.compile_pattern
        self._rules: list[tuple[regex.Pattern[str], Resolver, bool]] = [
            *((regex.compile(source), self._resolve_date, False) for source in _NUMERIC_DATES),
            *((compile_pattern(source), resolve, False) for source, resolve in self._iter_month_rules()),
            *((compile_pattern(source), resolve, True) for source, resolve in self._iter_relative_rules()),
            (regex.compile(_BARE_YEAR), self._resolve_date, False),
        ]

    def find_dates(self, text: str, context: DateContext) -> list[DateMention]:
        """Return the date expressions in `text`, in text order and without overlaps."""
        if context.today.year not in _SUPPORTED_YEARS:
            return []
        folded_text, mentions = fold_characters(text), list[DateMention]()
        for pattern, resolve, is_relative in self._rules:
            for match in pattern.finditer(folded_text):
                start, end = match.span()
                if any(start < mention.end and mention.start < end for mention in mentions):
                    continue
                # In "moved to Friday", the verb is in the past but the date is not.
                is_rescheduled = self.vocabulary.is_preceded_by("rescheduled", text, start)
                if days := resolve(match, replace(context, is_future=context.is_future or is_rescheduled)):
                    mentions.append(DateMention(start, end, days, is_relative))
        return sorted(mentions, key=lambda mention: mention.start)

    def _iter_month_rules(self) -> Iterator[tuple[str, Resolver]]:
        if not self._months:
            return
        lookahead = self.vocabulary.entries.get("month_lookahead", "")
        month, full_month = (
            rf"(?P<month>{'|'.join(names)})\b{lookahead}" for names in (self._months, self._months[:12])
        )
        weekday = f"(?:(?:{'|'.join(self._weekdays)}),? (?:the |den |le )?)?" if self._weekdays else ""
        yield rf"{weekday}{_DAY} (?:of |de )?{month}(?:,? ?(?:de )?{_YEAR})?", self._resolve_date
        yield rf"{weekday}{month} (?:the )?{_DAY}(?:,? ?{_YEAR})?", self._resolve_date
        yield rf"{month},? (?:of |de )?{_YEAR}", self._resolve_date
        yield full_month, self._resolve_month

    def _iter_relative_rules(self) -> Iterator[tuple[str, Resolver]]:
        entries = self.vocabulary.entries
        weekday, full_weekday = (
            f"(?P<weekday>{'|'.join(names)})" for names in (self._weekdays, self._weekdays[:7])
        )
        period = f"(?P<unit>{'|'.join([*self._units[1:], 'weekend'])})"
        amount = {
            "n": rf"(?P<n>\d{{1,2}}|{'|'.join(self._numbers)})",
            "unit": f"(?P<unit>{'|'.join(self._units)})",
        }
        # Largest offset first, so that "the day after tomorrow" does not match as "tomorrow".
        for phrase, offset in sorted(entries.get("days", {}).items(), key=lambda entry: -abs(entry[1])):
            yield phrase, partial(_resolve_offset, "day", offset)
        for phrase, (unit, offset) in entries.get("periods", {}).items():
            yield phrase, partial(_resolve_offset, unit, offset)
        for key, range_key, sign in (("ago", "range_back", -1), ("ahead", "range_ahead", 1)):
            for phrase in entries.get(key, ()):
                yield phrase.format(**amount), partial(self._resolve_count, sign)
            if range_key in entries:
                yield entries[range_key].format(**amount), partial(self._resolve_range, sign)
        if self.vocabulary.code == "en":
            ordinal = r"(?:the )?(?P<day>\d\d?)(?:st|nd|rd|th)"
            yield rf"(?:(?:on|this|next|last) )?{weekday},? {ordinal}", self._resolve_weekday_and_day
            yield f"(?:{entries['week_after']}) {weekday}", partial(self._resolve_weekday, 1, 7)
            week = "(?P<week>last|this|next) week"
            yield f"(?:on )?{weekday} (?:of )?{week}|{week},? (?:on )?{weekday}", self._resolve_day_in_week
        orders = ["(?<!the )(?<!my )(?:{0}) {1}", *(["{1} (?:{0})"] if self.vocabulary.code != "en" else [])]
        for order, (key, sign) in product(orders, (("last", -1), ("next", 1), ("this", 0))):
            if key in entries:
                yield order.format(entries[key], period), partial(self._resolve_period, sign)
                if self._weekdays:
                    yield order.format(entries[key], weekday), partial(self._resolve_weekday, sign, 0)
        if self._weekdays:
            yield f"(?<!a ){full_weekday}(?! league| school| roast)", partial(self._resolve_weekday, 0, 0)
        if "ordinal" in entries:
            yield entries["ordinal"], _resolve_day_of_month

    def _resolve_date(self, match: Match, context: DateContext) -> DateRange | None:
        """Resolve a calendar date. Without a year it is the nearest one in the direction of `context`."""
        year, month, day = (match.groupdict().get(name) for name in ("year", "month", "day"))
        month = month or ""
        month_number = int(month) if month.isdigit() else find_word_index(month, self._months) % 12 + 1
        unit: Unit = "day" if day else "month" if month else "year"
        step, today = 1 if context.is_future else -1, context.today
        # Up to 8 years, for 29 February.
        for candidate_year in [int(year)] if year else range(today.year, today.year + 9 * step, step):
            try:
                first_day = date(candidate_year, month_number if month else 1, int(day or 1))
            except ValueError:
                continue
            days = DateRange.from_unit(first_day, unit)
            if year or (days.last >= today if context.is_future else days.first <= today):
                return days
        return None

    def _resolve_month(self, match: Match, context: DateContext) -> DateRange | None:
        is_preceded_by = partial(self.vocabulary.is_preceded_by, text=match.string, index=match.start())
        if self.vocabulary.find_phrase("ambiguous_months", match[0]) and not (
            is_preceded_by("month_prepositions") or is_preceded_by("rescheduled")
        ):
            return None
        for key, sign in (("last", -1), ("next", 1)):
            if is_preceded_by(key):
                context = DateContext(context.today + relativedelta(months=sign), sign > 0)
        return self._resolve_date(
            match, replace(context, is_future=False) if is_preceded_by("since") else context
        )

    def _parse_amount(self, match: Match) -> tuple[int, Unit]:
        number = match["n"] or "1"
        count = int(number) if number.isdigit() else find_word_index(number, self._numbers) + 1
        return count, _UNITS[find_word_index(match["unit"], self._units)]

    def _resolve_count(self, sign: int, match: Match, context: DateContext) -> DateRange | None:
        if sign > 0 and not context.is_future:
            return None  # "I haven't smoked in three months"
        count, unit = self._parse_amount(match)
        return _resolve_offset(unit, sign * count, match, context)

    def _resolve_range(self, sign: int, match: Match, context: DateContext) -> DateRange:
        count, unit = self._parse_amount(match)
        first, last = sorted([context.today, context.today + UNIT_LENGTHS[unit] * (sign * count)])
        return DateRange(first, last)

    def _resolve_period(self, sign: int, match: Match, context: DateContext) -> DateRange:
        if match["unit"] != "weekend":
            return _resolve_offset(_UNITS[find_word_index(match["unit"], self._units)], sign, match, context)
        is_previous_weekend = not sign and not context.is_future and context.today.weekday() < 5
        return DateRange.from_unit(context.today + timedelta(weeks=sign - is_previous_weekend), "weekend")

    def _parse_weekday(self, match: Match) -> int:
        return find_word_index(match["weekday"], self._weekdays) % 7

    def _resolve_weekday(
        self, sign: int, extra_days: int, match: Match, context: DateContext
    ) -> DateRange | None:
        if not sign and not context.is_single_occurrence:
            return None
        is_future = context.is_future and not self.vocabulary.is_preceded_by(
            "since", match.string, match.start()
        )
        direction = sign or (1 if is_future else -1)
        day_count = direction * (self._parse_weekday(match) - context.today.weekday()) % 7
        if sign < 0 and day_count == 1:
            day_count += 7  # the day before today would be called "yesterday"
        return _resolve_offset("day", direction * (day_count or 7 * abs(sign)) + extra_days, match, context)

    def _resolve_day_in_week(self, match: Match, context: DateContext) -> DateRange:
        week_offset = ("last", "this", "next").index(match["week"]) - 1
        day_offset = 7 * week_offset + self._parse_weekday(match) - context.today.weekday()
        return _resolve_offset("day", day_offset, match, context)

    def _resolve_weekday_and_day(self, match: Match, context: DateContext) -> DateRange | None:
        """Resolve "Tuesday 12th" to a nearby date that fits both parts, or else by the day of the month."""
        day_number, weekday = int(match["day"]), self._parse_weekday(match)
        for months in (0, 1, 2, -1) if context.is_future else (0, -1, -2, 1):
            day = context.today + relativedelta(months=months, day=day_number)
            is_in_direction = day >= context.today if context.is_future else day <= context.today
            if (day.day, day.weekday()) == (day_number, weekday) and (
                is_in_direction or abs(day - context.today) < timedelta(14)
            ):
                return DateRange.from_unit(day, "day")
        return _resolve_day_of_month(match, context)


get_date_parser = cache(DateParser)
