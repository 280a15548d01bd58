"""Queries for what a moved chat left in its former space, in this database or in a backup."""

from collections import defaultdict
from collections.abc import Iterable

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.types import MemoKind, RetirementReason
from memoryd.store.database import iter_chunks
from memoryd.store.messages.turns import MOVED_REASON
from memoryd.store.tables import Evidence, Link, Memo, Turn


def find_moved_turns(session: Session, space: str, other_database: Session) -> dict[str, list[int]]:
    """Return the ids of the turns of `space` that `other_database` has elsewhere, keyed by that space."""
    moved_turn_ids = defaultdict(list)
    times = dict(session.exec(select(Turn.id, Turn.said_at).where(Turn.space == space)).all())
    query = select(Turn.id, Turn.said_at, Turn.space).where(Turn.space != space)
    for chunk in iter_chunks(times):
        for turn_id, said_at, other_space in other_database.exec(query.where(col(Turn.id).in_(chunk))):
            # Equal ids alone may come from different installations.
            if said_at == times[turn_id]:
                moved_turn_ids[other_space].append(turn_id)
    return moved_turn_ids


def find_turns_outside(session: Session, space: str, turn_ids: Iterable[int]) -> dict[int, str]:
    """Map each of `turn_ids` that is not in `space` to its space."""
    query = select(Turn.id, Turn.space).where(Turn.space != space)
    return {
        turn_id: other_space
        for chunk in iter_chunks(turn_ids)
        for turn_id, other_space in session.exec(query.where(col(Turn.id).in_(chunk)))
    }


def find_citing_memos_in_other_spaces(session: Session, space: str, turn_ids: Iterable[int]) -> list[Memo]:
    """Return the unerased memos outside `space` that cite one of its `turn_ids`."""
    query = select(Memo).where(Memo.id == Evidence.memo_id, Memo.space != space)
    query = query.where(col(Memo.ended).is_distinct_from(RetirementReason.ERASED))
    return [
        memo
        for chunk in iter_chunks(turn_ids)
        for memo in session.exec(query.where(col(Evidence.turn_id).in_(chunk)))
    ]


def find_orphaned_memos(session: Session, space: str) -> list[Memo]:
    """Return retired generated memos outside `space` that lost their sources in a move under schema 0001."""
    former_spaces = select(Memo.space).where(Memo.reason == MOVED_REASON, Memo.space != space).distinct()
    is_unlinked_line = (col(Memo.kind) == MemoKind.PROFILE) & ~sa.exists().where(
        col(Link.other_id) == Memo.id
    )
    query = select(Memo).where(
        col(Memo.space).in_(session.exec(former_spaces).all()),
        col(Memo.ended) != RetirementReason.ERASED,
        (col(Memo.reason) == MOVED_REASON) | is_unlinked_line,
        ~sa.exists().where(col(Evidence.memo_id) == Memo.id),
    )
    return [memo for memo in session.exec(query) if memo.is_regenerable]
