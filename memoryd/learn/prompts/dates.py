"""Parsing of the `date` field of an extracted fact."""

import re
from contextlib import suppress
from datetime import date, time, timedelta

from memoryd.learn.protocol import FactDraft

_DATE = re.compile(r"(?P<year>\d{4})-(?:w(?P<week>\d\d)|(?P<month>\d\d?)(?:-(?P<day>\d\d?))?)")
_TIME = re.compile(r"(?<![\d:+])(?P<hour>\d\d?):(?P<minute>\d\d)(?: ?(?P<meridiem>[ap])m)?")


def apply_date_field(draft: FactDraft, value: str) -> None:
    """Set the date fields of `draft` from `value`, such as "2031-04" or "2031-04-02 18:30 weekly".

    They stay unset if `value` has no valid date.
    """
    value = value.lower()
    if not (match := _DATE.search(value)):
        return
    year = int(match["year"])
    with suppress(ValueError, OverflowError):
        if match["week"]:
            draft.day, draft.precision = date.fromisocalendar(year, int(match["week"]), 1), "week"
        elif not match["day"]:
            draft.day, draft.precision = date(year, int(match["month"]), 1), "month"
        else:
            draft.day = date(year, int(match["month"]), int(match["day"]))
            if "week" in value[: match.start()]:
                draft.day, draft.precision = draft.day - timedelta(days=draft.day.weekday()), "week"
        draft.recurrence = "yearly" if "yearly" in value else "weekly" if "weekly" in value else None
        if clock := _TIME.search(value, match.end()):
            hour = int(clock["hour"])
            if clock["meridiem"]:
                hour = hour % 12 + 12 * (clock["meridiem"] == "p")
            draft.time_of_day = time(hour, int(clock["minute"]))
