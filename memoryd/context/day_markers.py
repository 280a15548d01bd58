"""Day markers in a chat window that is filled from the store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from memoryd.context.clock import TurnClock
from memoryd.context.tokens import count_tokens_cached
from memoryd.context.window import ChatMessage, get_message_text
from memoryd.core.dates.ranges import format_day, get_speaker_zone
from memoryd.core.types import UNDATED_BEFORE, Role
from memoryd.store.search.prompt import StoredMessage

_MAX_MARKER_TOKENS = count_tokens_cached("[Wednesday 2000-10-20]") + 2


@dataclass(frozen=True)
class DayMarkers:
    """Only user messages get a marker, since a model would imitate one in its own."""

    _markers: dict[int, str] = field(default_factory=dict)  # by index in the chat; empty if all are today's

    @classmethod
    def from_messages(cls, stored_messages: Sequence[StoredMessage], clock: TurnClock) -> DayMarkers:
        days = {
            index: datetime.fromtimestamp(
                message.said_at, get_speaker_zone(message.utc_offset, clock.zone)
            ).date()
            for index, message in enumerate(stored_messages)
            if message.role == Role.USER and message.said_at >= UNDATED_BEFORE
        }
        if all(day == clock.today for day in days.values()):
            return cls()
        return cls({index: f"[{format_day(day)}]" for index, day in days.items()})

    @property
    def reserved_tokens(self) -> int:
        """Tokens for the marker that a window's first message gets when it starts in the middle of a day."""
        return _MAX_MARKER_TOKENS if self._markers else 0

    def mark_chat(self, chat: Sequence[ChatMessage], start: int = 0) -> list[ChatMessage]:
        """Return `chat` from `start`, with a marker on the first user message of each day."""
        window, previous_marker = list(chat[start:]), None
        for index, marker in self._markers.items():
            if index >= start and marker != previous_marker:
                window[index - start] = chat[index] | {"content": f"{marker} {get_message_text(chat[index])}"}
                previous_marker = marker
        return window
