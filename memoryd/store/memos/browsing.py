"""Filtered, paginated and aggregate queries for the web UI."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.errors import NotFoundError
from memoryd.core.text import normalize_text
from memoryd.core.types import (
    CONSTRAINT_CATEGORIES,
    UNDATED_BEFORE,
    MemoKind,
    MemoOrigin,
    MemoStatus,
    RetirementReason,
)
from memoryd.store.memos import memos, runs, visibility
from memoryd.store.tables import Evidence, Memo, Run, Space, Turn, get_table

_memos, _turns, _evidence = get_table(Memo), get_table(Turn), get_table(Evidence)

RETIRED_STATUSES = (MemoStatus.SUPERSEDED, MemoStatus.EXPIRED, MemoStatus.WITHDRAWN)

StatusFilter = Literal["current", "pinned", "own", "constraints", "retired", "dismissed", "standing", "all"]
_IS_CURRENT = _memos.c.status == MemoStatus.CURRENT
_STATUS_CONDITIONS = {
    "current": _IS_CURRENT,
    "pinned": _IS_CURRENT & _memos.c.pinned,
    "own": _IS_CURRENT & (_memos.c.origin == MemoOrigin.USER),
    "constraints": _IS_CURRENT & runs.FACT_CATEGORY.in_(CONSTRAINT_CATEGORIES),
    "retired": _memos.c.status.in_([*RETIRED_STATUSES, MemoStatus.MERGED]),
    "dismissed": _memos.c.ended == RetirementReason.DISMISSED,
    "standing": _memos.c.ended.is_(None),  # current, or merged into a current memo
    "all": _memos.c.status != MemoStatus.ERASED,
}


@dataclass(frozen=True)
class MemoFilter:
    show: StatusFilter = "current"
    words: str = ""  # each must occur in the text, the subject or a lore entry's keys
    subject: str = ""
    frame: str = ""


def _fetch_rows(session: Session, query: sa.Select[*tuple[Any, ...]]) -> Sequence[sa.Row[*tuple[Any, ...]]]:
    return session.connection().execute(query).all()


def find_memo_ids(session: Session, space: str, kind: MemoKind, memo_filter: MemoFilter) -> list[int]:
    """Return the ids of the memos that match `memo_filter`.

    Lore is sorted by title, retired memos by `retired_at`, and all others by `said_at`, newest first.
    """
    query = sa.select(_memos.c.id).where(
        visibility.match_visible_memos(space, kind), _STATUS_CONDITIONS[memo_filter.show]
    )
    if memo_filter.subject:
        query = query.where(_memos.c.subject_key == memos.to_subject_key(memo_filter.subject))
    if memo_filter.frame:
        query = query.where(_memos.c.frame == memo_filter.frame)
    time_column = _memos.c.retired_at if memo_filter.show == "retired" else _memos.c.said_at
    query = query.order_by(
        _memos.c.subject_key if kind == MemoKind.LORE else time_column.desc(), _memos.c.id.desc()
    )
    if not (words := set(normalize_text(memo_filter.words).split())):
        return [row[0] for row in _fetch_rows(session, query)]
    # Filter in Python, because SQLite's case-insensitive matching covers only ASCII.
    keys = _memos.c.data["keys"] if kind == MemoKind.LORE else sa.null()
    rows = _fetch_rows(session, query.add_columns(_memos.c.subject, _memos.c.text, keys))
    texts = ((row[0], normalize_text(" ".join([row[1], row[2], *(row[3] or ())]))) for row in rows)
    return [memo_id for memo_id, text in texts if all(word in text for word in words)]


def load_memos_in_order(session: Session, ids: Sequence[int]) -> list[Memo]:
    """Load memos in the order of `ids`, skipping ids that do not exist."""
    memos_by_id = memos.load_memos(session, ids)
    return [memos_by_id[memo_id] for memo_id in ids if memo_id in memos_by_id]


def list_top_subjects(session: Session, space: str, limit: int) -> list[str]:
    """Return the `limit` subjects that have the most facts, sorted by name."""
    query = sa.select(sa.func.min(_memos.c.subject)).where(
        visibility.match_visible_memos(space, MemoKind.FACT), _memos.c.subject != ""
    )
    top_subjects_query = query.group_by(_memos.c.subject_key).order_by(sa.func.count().desc()).limit(limit)
    return sorted((row[0] for row in _fetch_rows(session, top_subjects_query)), key=normalize_text)


def list_fact_times(session: Session, space: str) -> tuple[list[float], list[float]]:
    """Return the `said_at` times and the `retired_at` times of dated facts, excluding merged duplicates."""
    query = sa.select(_memos.c.said_at, _memos.c.retired_at).where(
        visibility.match_visible_memos(space, MemoKind.FACT),
        _memos.c.status.in_([MemoStatus.CURRENT, *RETIRED_STATUSES]),
    )
    rows = _fetch_rows(session, query)
    stated_times = [timestamp for timestamp, _ in rows if timestamp >= UNDATED_BEFORE]
    return stated_times, [timestamp for _, timestamp in rows if timestamp and timestamp >= UNDATED_BEFORE]


def list_recently_superseded_ids(session: Session, space: str, limit: int) -> list[int]:
    query = sa.select(_memos.c.id).where(
        visibility.match_visible_memos(space, MemoKind.FACT), _memos.c.status == MemoStatus.SUPERSEDED
    )
    return [row[0] for row in _fetch_rows(session, query.order_by(_memos.c.retired_at.desc()).limit(limit))]


def count_by_space(session: Session, spaces: Sequence[str]) -> dict[str, dict[str, int]]:
    """Count the messages, current facts, current lore entries and retired facts of each of `spaces`."""
    counts = {space: {"messages": 0, "fact": 0, "lore": 0, "retired": 0} for space in spaces}
    message_query = sa.select(_turns.c.space, sa.func.count()).where(
        _turns.c.space.in_(spaces), _turns.c.digest > ""
    )
    for space, count in _fetch_rows(session, message_query.group_by(_turns.c.space)):
        counts[space]["messages"] = count
    group_columns = (_memos.c.space, _memos.c.kind, _memos.c.status)
    memo_query = sa.select(*group_columns, sa.func.count()).where(
        _memos.c.space.in_(spaces), _memos.c.kind.in_([MemoKind.FACT, MemoKind.LORE])
    )
    for space, kind, status, count in _fetch_rows(session, memo_query.group_by(*group_columns)):
        if status == MemoStatus.CURRENT:
            counts[space][kind] = count
        elif kind == MemoKind.FACT and status != MemoStatus.ERASED:
            counts[space]["retired"] += count
    return counts


def list_space_names(session: Session) -> list[str]:
    return sorted(session.exec(select(Space.name)), key=str.casefold)


def get_last_active_space(session: Session) -> str | None:
    return session.exec(select(Turn.space).order_by(col(Turn.id).desc()).limit(1)).first()


def get_run(session: Session, space: str, run_id: int) -> Run:
    run = session.get(Run, run_id) if 0 < run_id < 2**63 else None
    if run is None or run.space != space:
        raise NotFoundError(f"The space {space!r} has no such consolidation.")
    return run
