"""The time at which a turn is read, and the lines that state it in a prompt."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, date, datetime, tzinfo

from memoryd.core.config import Settings
from memoryd.core.dates.ranges import format_day, get_speaker_zone
from memoryd.core.text import format_count
from memoryd.recall.engine import Recall
from memoryd.store.database import Database
from memoryd.store.search import queries as store

_MIN_GAP_HOURS = 4


@dataclass(frozen=True)
class TurnClock:
    now: datetime  # in `zone`
    zone: tzinfo  # the user's
    previous_time: float | None  # of the message before this turn

    @property
    def today(self) -> date:
        return self.now.date()

    @property
    def date_line(self) -> str:
        """The line for the stable block. It changes once a day, so that the prompt prefix stays cached."""
        return f"Today is {format_day(self.today)}."

    @property
    def gap_line(self) -> str:
        """The line for the turn block, or "" if the previous message is recent."""
        if self.previous_time is None:
            return ""
        if (hour_count := int(self.now.timestamp() - self.previous_time) // 3600) < _MIN_GAP_HOURS:
            return ""
        day_count = (self.today - datetime.fromtimestamp(self.previous_time, self.zone).date()).days
        gap = format_count(hour_count, "hour") if hour_count < 48 else format_count(day_count, "day")
        return f"Previous message: {gap} ago."


def read_clock(
    db: Database,
    recall: Recall,
    settings: Settings,
    space: str,
    now: datetime | None,
    chat: str | None = None,
    excluded_turn_ids: Collection[int] = (),
) -> TurnClock:
    """Return the clock of a turn in `space` at `now`, which defaults to the current time.

    The user's zone is the offset of `now`, or else that of the previous message, or else the configured one.
    As in a message, UTC names no zone, since clients convert to it.
    """
    instant = now or datetime.now(UTC)
    previous_id = recall.find_previous_turn_id(space, chat, instant.timestamp(), excluded_turn_ids)
    previous_time, previous_offset = store.get_turn_time(db, previous_id) if previous_id else (None, None)
    zone: tzinfo = settings.zone
    if instant.utcoffset():
        zone = _prefer_named_zone(instant, zone)
    elif previous_time is not None:
        zone = _prefer_named_zone(
            datetime.fromtimestamp(previous_time, get_speaker_zone(previous_offset, zone)), zone
        )
    return TurnClock(instant.astimezone(zone), zone, previous_time)


def _prefer_named_zone(instant: datetime, named_zone: tzinfo) -> tzinfo:
    """Return `named_zone` if it agrees with the offset of `instant`, for its daylight saving rules."""
    is_same_offset = instant.astimezone(named_zone).utcoffset() == instant.utcoffset()
    return named_zone if is_same_offset else instant.tzinfo or named_zone
