"""The keys of `Memo.data`, by memo kind. They are stored and exported, so a rename needs a migration.

Every key is optional: an erased memo has none, and a memo from an earlier version lacks the newer ones.
"""

from typing_extensions import TypedDict

from memoryd.core.types import DatePrecision, Duration, FactCategory, Json, Recurrence


class FactData(TypedDict, total=False):
    span: Duration
    category: FactCategory | None
    cues: list[str]
    inherits_category: bool  # the value is a copy from a merged duplicate
    inherits_cues: bool
    day: str  # ISO date of an event or of a state's end; the first day, if `precision` is a week or a month
    precision: DatePrecision  # default: "day"
    time: str  # HH:MM in the speaker's time zone
    recurrence: Recurrence  # `day` is then one occurrence
    planned: bool  # the event had not happened when it was mentioned
    # When the user restored the fact. It overrules conflicts with the facts that had been stated by then.
    restored_at: float
    unmerged_at: float  # likewise for merges
    # A label shared by all versions of an edited fact. Unlike an id, it survives a fork or an export.
    wordings: str
    has_user_audience: bool  # the user set `Memo.audience`, so it is not computed from the sources


class LoreData(TypedDict, total=False):
    """A lore entry or note. An entry also has other fields of `ActivationRules`, which parses them."""

    keys: list[str]
    disable: bool
    original: Json  # an imported entry's `OriginalEntry`
    imported_as: str  # the entry's fingerprint at import


# "from" is the time of the first summarized message.
SummaryData = TypedDict("SummaryData", {"from": float}, total=False)


class RecapData(TypedDict, total=False):
    threads: list[str]  # unresolved topics


class MemoData(FactData, LoreData, SummaryData, RecapData, total=False, closed=True):
    """The keys of all kinds. It is closed, so that mypy also detects an unknown key in `get` and `in`."""

    # Lore entry: the name of its imported book. Lorebook: the book's own fields. A lorebook's data as a whole
    # is a `LorebookMetadata`.
    book: str | Json


def get_book_name(data: MemoData) -> str | None:
    """Return the name of the book that the lore entry with `data` was imported from, if any."""
    return book if isinstance(book := data.get("book"), str) else None
