"""Conversion of a fact draft's attributes to the stored `Memo.data` and expiry time."""

from datetime import date, datetime, time, tzinfo

from dateutil.relativedelta import relativedelta

from memoryd.core import limits
from memoryd.core.types import Frame
from memoryd.learn.protocol import FactDraft
from memoryd.store.memo_data import MemoData
from memoryd.store.memos.cues import clean_cues

_PERIOD_LENGTHS = {
    "day": relativedelta(days=1),
    "week": relativedelta(weeks=1),
    "month": relativedelta(months=1),
}


def build_fact_data(draft: FactDraft, frame: Frame, message_date: date | None) -> MemoData:
    """Return the data of a fact in `frame`, whose latest source was sent on `message_date`."""
    data: MemoData = {"span": draft.duration}
    # A character's allergy is no constraint on replies, but an instruction also applies in a story.
    if draft.category and (frame == "real" or draft.category != "constraint"):
        data["category"] = draft.category
    if cues := clean_cues(draft.cues):
        data["cues"] = cues
    if draft.day:
        data["day"] = draft.day.isoformat()
        if draft.precision != "day":
            data["precision"] = draft.precision
        if draft.time_of_day:
            data["time"] = f"{draft.time_of_day:%H:%M}"
        if draft.recurrence:
            data["recurrence"] = draft.recurrence
    if draft.duration == "event":
        data["planned"] = draft.is_planned or bool(draft.day and message_date and draft.day > message_date)
    return data


def compute_expiry(draft: FactDraft, said_at: float, zone: tzinfo) -> float:
    """Return the end of the period that the temporary fact `draft` names, or else the default expiry."""
    if draft.day and 1970 < draft.day.year < 3000:
        period_end = datetime.combine(draft.day + _PERIOD_LENGTHS[draft.precision], time(), zone).timestamp()
        # A date no later than the message is more likely the start of the state than its end.
        if period_end > said_at + 86_400:
            return period_end
    return said_at + limits.TEMPORARY_FACT_SECONDS
