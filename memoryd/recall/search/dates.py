"""The time that a query refers to, and whether it asks about a period or for a complete list."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta

from memoryd.core.dates.parser import DateContext, DateMention, DateParser, get_date_parser
from memoryd.core.dates.ranges import DateRange, Period
from memoryd.core.dates.schedule import find_weekdays
from memoryd.core.dates.vocabulary import DateVocabulary

_DEFAULT_AGENDA_DAYS = 14
_SENTENCE_END = re.compile(r"(?<!\d)[.!?;]\s|[!?]\s|[\n。！？]")
_MAX_SCANNED_CHARS = 1000  # at the end of the text, where a long message has its question


@dataclass(frozen=True)
class TimeQuestion:
    past_days: DateRange | None = None  # it asks what was said or done then
    future_days: DateRange | None = None  # plans on these days bear on it
    asks_for_all: bool = False  # such as "how many times" or "list all"
    topic: str = ""  # the question without the words that state the above


def _extend_range(mention: DateMention, text: str, vocabulary: DateVocabulary, today: date) -> DateRange:
    """Return the days of `mention`, extended to `today` after a word such as "since" or "before"."""
    days = mention.days
    if days.first <= today and vocabulary.is_preceded_by("since", text, mention.start):
        return DateRange(days.first, today)
    if days.first > today and vocabulary.is_preceded_by("before", text, mention.start):
        return DateRange(today, days.first)
    return days


def _exclude_today(mention: DateMention, text: str, vocabulary: DateVocabulary, today: date) -> DateMention:
    """Move `mention` a week back if it names `today` only by its weekday, as "on Tuesday" does."""
    phrase = text[mention.start : mention.end]
    if (
        mention.days.first == today
        and find_weekdays(phrase, vocabulary)
        and phrase.lower().removeprefix("on ").isalpha()
    ):
        return replace(mention, days=DateRange.from_unit(today - timedelta(7), "day"))
    return mention


def _find_sentence(text: str, mention: DateMention) -> tuple[int, int]:
    """Return the start and end index of the sentence of `text` that contains `mention`."""
    boundaries = [match.end() for match in _SENTENCE_END.finditer(text)]
    return (
        max((index for index in boundaries if index <= mention.start), default=0),
        min((index for index in boundaries if index > mention.end), default=len(text)),
    )


def _find_past_agenda_days(parser: DateParser, text: str, today: date) -> DateRange | None:
    """Return the days of a question about a past agenda, such as "what was on my calendar last week?"."""
    for mention in parser.find_dates(text, DateContext(today, is_future=True)):
        prefix = text[_find_sentence(text, mention)[0] : mention.start]
        if mention.days.last < today and all(
            parser.vocabulary.find_phrase(key, prefix) for key in ("agenda_question", "past_tense")
        ):
            return mention.days
    return None


def _remove_phrases(text: str, vocabulary: DateVocabulary, *keys: str) -> str:
    for key in keys:
        while match := vocabulary.find_phrase(key, text):
            text = text[: match.start()] + text[match.end() :]
    return text


class PeriodParser:
    def __init__(self, language_codes: Sequence[str]) -> None:
        self._parsers = [get_date_parser(code) for code in language_codes]

    def find_period(self, text: str, now: datetime, newest_timestamp: float) -> tuple[Period | None, str]:
        """Return the period of message time that `text` refers to, and the matched substring.

        A date without a year is its last occurrence up to `newest_timestamp`.
        """
        assert now.tzinfo
        newest_day = datetime.fromtimestamp(min(now.timestamp(), newest_timestamp), now.tzinfo).date()
        for parser in self._parsers:
            mentions = [
                mention
                for mention in parser.find_dates(text, DateContext(now.date(), is_future=False))
                # "Friday" or "tomorrow" without a past tense is about a plan, which was mentioned earlier.
                if not mention.is_relative or self._is_past(parser, mention, text, now.date())
            ]
            if not all(mention.is_relative for mention in mentions):
                mentions = parser.find_dates(text, DateContext(newest_day, is_future=False))
                mentions = [mention for mention in mentions if not mention.is_relative]
            if mentions:
                mention = min(mentions, key=lambda mention: mention.days.last - mention.days.first)
                days = _extend_range(mention, text, parser.vocabulary, now.date())
                return days.to_period(now.tzinfo), text[mention.start : mention.end]
        return None, ""

    @staticmethod
    def _is_past(parser: DateParser, mention: DateMention, text: str, today: date) -> bool:
        return mention.days.first <= today and bool(
            parser.vocabulary.find_phrase("past_tense", text)
            or mention in parser.find_dates(text, DateContext(today, is_future=True))
        )

    def parse_time_question(self, text: str, today: date) -> TimeQuestion:
        """Interpret the chat turn `text` in the first language that finds a reference to time in it."""
        text = text[-_MAX_SCANNED_CHARS:]
        questions = (self._parse_in_language(parser, text, today) for parser in self._parsers)
        return next(filter(None, questions), TimeQuestion())

    def _parse_in_language(self, parser: DateParser, text: str, today: date) -> TimeQuestion | None:
        vocabulary = parser.vocabulary
        asks_for_all = bool(vocabulary.find_phrase("list_question", text))
        asks_for_agenda = bool(vocabulary.find_phrase("agenda_question", text))
        if asks_for_agenda and (past_days := _find_past_agenda_days(parser, text, today)):
            return TimeQuestion(past_days)
        for mention in (
            [] if asks_for_agenda else parser.find_dates(text, DateContext(today, is_future=False))
        ):
            if mention.days.last < today and vocabulary.is_preceded_by("before", text, mention.start):
                continue  # the period has no start, and is not `mention.days`
            start, end = _find_sentence(text, mention)
            is_past_question = (
                vocabulary.find_phrase("past_question", text[start:end])
                if "past_question" in vocabulary.entries
                else mention.days.last < today and text[start:end].rstrip().endswith(("?", "？"))
            )
            if mention.days.first <= today and (asks_for_all or is_past_question):
                topic = text[start : mention.start] + text[mention.end : end]
                topic = _remove_phrases(topic, vocabulary, "list_question", "recap_words", "since")
                past_mention = _exclude_today(mention, text, vocabulary, today)
                return TimeQuestion(
                    _extend_range(past_mention, text, vocabulary, today), None, asks_for_all, topic
                )
        if future_days := self._find_future_days(parser, text, today, asks_for_agenda):
            return TimeQuestion(future_days=future_days)
        if asks_for_all:
            topic = _remove_phrases(text, vocabulary, "list_question", "recap_words")
            return TimeQuestion(asks_for_all=True, topic=topic)
        return None

    @staticmethod
    def _find_future_days(
        parser: DateParser, text: str, today: date, asks_for_agenda: bool
    ) -> DateRange | None:
        is_future = asks_for_agenda or not parser.vocabulary.find_phrase("past_tense", text)
        ranges = [
            _extend_range(mention, text, parser.vocabulary, today)
            for mention in parser.find_dates(text, DateContext(today, is_future))
            if mention.days.last >= today
        ]
        # A long range bears on a turn only if the turn is about the user's own time.
        if not (asks_for_agenda or parser.vocabulary.find_phrase("planning", text)):
            ranges = [days for days in ranges if days.last - days.first < timedelta(7)]
        if not ranges:
            return DateRange(today, today + timedelta(_DEFAULT_AGENDA_DAYS)) if asks_for_agenda else None
        last = max(days.last for days in ranges)
        # Late in the week, "this week" usually means the coming days too.
        if any(days.unit == "week" and days.first <= today for days in ranges):
            last = max(last, today + timedelta(6))
        return DateRange(max(today, min(days.first for days in ranges)), last)
