"""Rewrites the relative dates of a statement as absolute ones, and derives its schedule."""

from datetime import date

from memoryd.core.dates.parser import DateContext, DateMention, get_date_parser
from memoryd.core.dates.ranges import DateRange
from memoryd.core.dates.schedule import Schedule, find_schedule
from memoryd.learn.builtin.language import LanguageCues

_ANY_DAY = DateContext(date(2000, 1, 1), is_future=True)


def is_future_tense(text: str, language: LanguageCues) -> bool:
    return not language.has_cue("past", text) or language.has_cue("future", text)


def _format_range(days: DateRange, language: LanguageCues) -> str:
    first = days.first
    english_text, iso_text = {
        "day": (f"on {first}", str(first)),
        "week": (f"in the week of {first}", f"{first}/{days.last}"),
        "weekend": (f"on the weekend of {first}", str(first)),
        "month": (f"in {first:%B %Y}", f"{first:%Y-%m}"),
        "year": (f"in {first.year}", str(first.year)),
    }[days.unit or "day"]
    return english_text if language.code == "en" else iso_text


def _find_relative_dates(text: str, language: LanguageCues, context: DateContext) -> list[DateMention]:
    mentions = get_date_parser(language.code).find_dates(text, context)
    return [mention for mention in mentions if mention.is_relative and mention.days.unit]


def has_relative_date(text: str, language: LanguageCues) -> bool:
    return bool(_find_relative_dates(text, language, _ANY_DAY))


def _build_context(text: str, today: date, language: LanguageCues, is_single_occurrence: bool) -> DateContext:
    is_single_occurrence = is_single_occurrence and not language.has_cue("recurring", text)
    return DateContext(today, is_future_tense(text, language), is_single_occurrence)


def resolve_relative_dates(
    text: str, today: date, language: LanguageCues, *, is_single_occurrence: bool = True
) -> str:
    """Replace expressions such as "yesterday" in `text` with dates relative to `today`."""
    context = _build_context(text, today, language, is_single_occurrence)
    for mention in reversed(_find_relative_dates(text, language, context)):
        phrase, prefix, suffix = (
            _format_range(mention.days, language),
            text[: mention.start],
            text[mention.end :],
        )
        if language.code == "en" and (
            language.has_cue("before_date", prefix.rstrip()) or suffix.startswith(("'s", "’s"))
        ):
            phrase = phrase.partition(" ")[2]
        text = prefix + " " * text[mention.start].isspace() + phrase + suffix
    return text


def find_statement_schedule(
    text: str, today: date, language: LanguageCues, *, is_single_occurrence: bool = True
) -> Schedule | None:
    context = _build_context(text, today, language, is_single_occurrence)
    return find_schedule(text, get_date_parser(language.code), context)
