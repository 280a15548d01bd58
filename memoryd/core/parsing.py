"""Parsing of roles and timestamps in the formats that other programs write."""

import math
import re
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal

from dateutil import parser

from memoryd.core.dates.ranges import Period
from memoryd.core.errors import InvalidInputError
from memoryd.core.types import UNDATED_BEFORE, Role

_ROLE_NAMES = {
    Role.USER: ("user", "human", "me", "customer", "client", "player", "person"),
    Role.ASSISTANT: (
        "assistant",
        "ai",
        "bot",
        "chatbot",
        "model",
        "gpt",
        "llm",
        "agent",
        "char",
        "character",
    ),
    Role.NARRATOR: ("narrator",),
    Role.SYSTEM: ("system", "developer"),
    Role.TOOL: ("tool", "function", "ipython"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}

_NUMBER = re.compile(r"\d{9,19}(\.\d*)?|\d(\.\d+)?e\+?\d\d?|0", re.IGNORECASE | re.ASCII)
# Epoch seconds reach this value in the year 5138; epoch milliseconds exceeded it in 1973.
_MAX_EPOCH_SECONDS = 1e11
_MAX_YEAR = 6000
# As epoch numbers, these would fall before 1991 or after 2500.
_COMPACT_DATETIME = re.compile(r"((?:19|20)\d{6})(\d{4}|\d{6}|\d{9})", re.ASCII)
_DOTNET_TICKS = re.compile(r"6[2-4]\d{16}", re.ASCII)
_UNSUPPORTED_DIGIT_COUNTS = (17, 18)  # Windows and Chrome timestamps
_OFFSET_DECORATION = re.compile(r"(?:GMT|UTC) ?(?=[+-]\d)|(?<=[ TC][+-]\d{4}) [(A-Z].*")
_UNSIGNED_OFFSET = re.compile(r"\d:\d\d(\.\d+)? \d\d:\d\d$")
# Only unambiguous abbreviations: CST, IST and BST each name several zones.
_ZONE_HOURS = {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONE_HOURS |= {"CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "JST": 9, "KST": 9}


def parse_role(value: object) -> Role:
    if role := _ROLES.get(str(value).strip().lower()):
        return role
    raise InvalidInputError(
        "the role is not one that memoryd knows: use user, assistant, narrator, system or tool"
    )


def parse_time(value: object, zone: tzinfo = UTC) -> datetime | None:
    """Parse `value` as an epoch number in any unit or as a date string.

    `zone` applies if it has no time zone.
    """
    text = "" if value is None else str(value).strip()
    if not text:
        return None
    try:
        parsed_time = _parse_numeric_time(text) if _NUMBER.fullmatch(text) else _parse_date_string(text[:100])
        parsed_time = parsed_time if parsed_time.tzinfo else parsed_time.replace(tzinfo=zone)
        if 1900 <= parsed_time.astimezone(UTC).year <= _MAX_YEAR:
            return parsed_time
    except ValueError, OverflowError, OSError:
        pass
    raise InvalidInputError(
        f"{text[:40]!r} is not a date: write it as 2026-05-29T14:35:00Z or as epoch seconds"
    )


def _parse_numeric_time(text: str) -> datetime:
    integer_part, _, fraction = f"{Decimal(text):f}".partition(".")
    if parts := _COMPACT_DATETIME.fullmatch(integer_part):
        time = f"{parts[2]:0<6}"
        return datetime.fromisoformat(f"{parts[1]}T{time[:6]}.{time[6:]}{fraction}0")
    if _DOTNET_TICKS.fullmatch(integer_part):
        return datetime.min + timedelta(microseconds=int(integer_part) // 10)  # noqa: DTZ901
    if len(integer_part) in _UNSUPPORTED_DIGIT_COUNTS:
        raise ValueError(text)
    number = float(text)
    while number >= _MAX_EPOCH_SECONDS:
        number /= 1000
    return datetime.fromtimestamp(number, UTC)


def _resolve_zone_offset(name: str | None, seconds: int | None) -> int | None:
    if seconds is not None or name is None:
        return seconds
    if name not in _ZONE_HOURS:
        raise InvalidInputError(
            f"the time zone {name!r} is unknown or has several meanings: write it as +02:00"
        )
    return _ZONE_HOURS[name] * 3600


def parse_date(text: str, default: datetime | None = None, dayfirst: bool = False) -> datetime:
    # dateutil reads "GMT+1" as UTC-1, as POSIX does, and ignores zone names by default.
    cleaned_text = _OFFSET_DECORATION.sub(" ", text)
    return parser.parse(cleaned_text, default=default, dayfirst=dayfirst, tzinfos=_resolve_zone_offset)


def _parse_date_string(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        pass
    if _UNSIGNED_OFFSET.search(text):
        raise InvalidInputError(f"{text[:40]!r} has an offset without its sign: in a URL, write + as %2B")
    # Different defaults expose a missing part, which the parser would fill in silently.
    first, second = (parse_date(text, default=datetime(n, n, n)) for n in (1, 2))  # noqa: DTZ001
    if first != second:
        raise ValueError(text)
    if not re.match(r"\d{4}", text) and parse_date(text, dayfirst=True) != first:
        raise InvalidInputError(
            f"{text[:40]!r} could be day-month or month-day: write it year first, as 2026-05-29"
        )
    return first


def parse_as_of(value: str | None, zone: tzinfo) -> float | None:
    """Parse `value` to epoch seconds. A date without a time means the end of that day."""
    if (parsed_time := parse_time(value, zone)) is None:
        return None
    is_date_only = ":" not in str(value) and not _NUMBER.fullmatch(str(value).strip())
    return (parsed_time + timedelta(days=1, microseconds=-1) if is_date_only else parsed_time).timestamp()


def parse_now(value: str | None, zone: tzinfo) -> datetime | None:
    """Parse the `now` of a request. `zone` applies if it has no time zone."""
    if (now := parse_time(value, zone)) and now.timestamp() < UNDATED_BEFORE:
        raise InvalidInputError(f"now must be later than 1973, not {now.date()}")
    return now


def parse_period(since: str | None, until: str | None, zone: tzinfo) -> Period | None:
    """Parse inclusive bounds; return None if both are missing. A date without a time covers its whole day."""
    start_time, end = parse_time(since, zone), parse_as_of(until, zone)
    if start_time is None and end is None:
        return None
    # Undated messages are in no period.
    start = max(UNDATED_BEFORE, start_time.timestamp() if start_time else 0)
    if start_time and end is not None and end < start_time.timestamp():
        raise InvalidInputError(f"since ({since}) is later than until ({until})")
    return Period(start, math.inf if end is None else math.nextafter(end, math.inf))
