"""The keys of `SourceChat.data`, by source. They are stored and exported, so a rename needs a migration."""

from typing_extensions import TypedDict


class SyncData(TypedDict, total=False):
    """The keys of every synchronized chat."""

    version: int  # the space's revision at the last written batch; detects a concurrent sync
    saved_at: float  # when the source saved the newest complete copy that was read
    # A file's signature or a hash of a table's rows at the last complete read. None forces a new read.
    stamp: list[int] | str | None
    gone: bool  # the chat was deleted from its source
    tidied: list[float] | None  # [said_at, id] of the last pruned turn


class SillyTavernData(TypedDict, total=False):
    integrity: str | None  # the id in the file's header
    parent: str | None  # the chat that it was branched from
    opening: str | None  # digest of the first message
    path: str | None
    origin: str  # path digest of the file that was last read
    watched: str  # path digest of the file that the watcher last read
    fresh: bool  # the chat was moved to a space of its own
    other: str  # the chat's space before the last move


class TableData(TypedDict, total=False):
    rows: int  # the row count at the last read
    problems: list[str]  # error messages for unreadable rows


class SourceChatData(SyncData, SillyTavernData, TableData, total=False, closed=True):
    """The keys of all sources. The proxy's records instead map turn ids to parent ids: see `window`."""
