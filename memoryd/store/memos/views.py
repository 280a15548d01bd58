"""Queries for memos with their sources and history."""

from collections.abc import Collection, Sequence
from typing import cast

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.errors import NotFoundError
from memoryd.core.types import LinkRelation, MemoKind, MemoOrigin, MemoStatus
from memoryd.store.database import iter_chunks
from memoryd.store.erasure.texts import stream_rows
from memoryd.store.memos import memos, visibility
from memoryd.store.memos.status import get_chronological_key
from memoryd.store.messages import turns
from memoryd.store.tables import Evidence, Memo, Turn, get_table

_MAX_IDS_PER_QUERY = 2000
_memos, _turns, _evidence = get_table(Memo), get_table(Turn), get_table(Evidence)
_STATUSES_WITH_SUCCESSOR = (MemoStatus.SUPERSEDED, MemoStatus.MERGED)


def get_memo(session: Session, space: str, memo_id: int) -> Memo:
    memo = session.get(Memo, memo_id) if 0 < memo_id < 2**63 else None
    if memo is None or memo.status == MemoStatus.ERASED or not visibility.is_visible(session, space, memo):
        raise NotFoundError(f"The space {space!r} holds nothing with the id {memo_id}.")
    return memo


def list_memos(
    session: Session,
    space: str,
    kind: MemoKind,
    *,
    history: bool = False,
    as_of: float | None = None,
    limit: int | None = None,
    offset: int = 0,
    read_only: bool = False,
) -> Sequence[Memo]:
    """Return the current memos of `kind`, newest first.

    `history` includes retired memos. `as_of` selects the memos that were current at that time. `read_only`
    returns rows instead of ORM objects.
    """
    query = select(Memo).where(visibility.match_visible_memos(space, kind))
    if as_of is not None:
        retired_later = sa.and_(
            col(Memo.status).in_([*_STATUSES_WITH_SUCCESSOR, MemoStatus.EXPIRED]),
            col(Memo.retired_at) > as_of,
        )
        query = query.where(
            Memo.said_at <= as_of, sa.or_(col(Memo.status) == MemoStatus.CURRENT, retired_later)
        )
    else:
        query = query.where(
            Memo.status != MemoStatus.ERASED if history else Memo.status == MemoStatus.CURRENT
        )
    ordered_query = query.order_by(col(Memo.said_at).desc(), col(Memo.id).desc())
    page_query = ordered_query.limit(limit).offset(offset)
    # Plain rows have the same attributes, and load several times as fast.
    return (
        cast(Sequence[Memo], session.connection().execute(page_query).all())
        if read_only
        else session.exec(page_query).all()
    )


def list_authored_lore(session: Session, space: str) -> list[Memo]:
    """Return the current lore entries that were imported or written by hand.

    A learned entry that the user pinned or edited is excluded, since its text comes from a chat.
    """
    entries = [memo for memo in list_memos(session, space, MemoKind.LORE) if memo.origin == MemoOrigin.USER]
    cited_ids = memos.get_cited_turn_ids(session, (entry.id for entry in entries))
    return [entry for entry in entries if "book" in entry.data or not cited_ids[entry.id]]


def get_public_id(turn: Turn) -> str:
    """Return the id by which callers refer to `turn`: its external id, or else its numeric id."""
    return turn.external_id or str(turn.id)


def _map_source_turns(session: Session, target_memos: Sequence[Memo]) -> dict[int, dict[int, str]]:
    """Map each of `target_memos` to {turn id: public id} of its and its duplicates' sources.

    All must be in one identity. A profile line's sources are those of the facts that it cites.
    """
    is_fact = {memo.id: memo.kind == MemoKind.FACT for memo in target_memos}
    joined_tables = _memos.join(_evidence, _evidence.c.memo_id == _memos.c.id).outerjoin(
        _turns, _turns.c.id == _evidence.c.turn_id
    )
    sources_by_memo: dict[int, dict[int, str]] = {memo_id: {} for memo_id in is_fact}
    for memo_id_column, is_merged in ((_memos.c.id, False), (_memos.c.successor_id, True)):
        # Scanning the whole space is faster than an IN clause with thousands of ids.
        condition = (
            _memos.c.space.in_(visibility.select_member_names(target_memos[0].space))
            if len(target_memos) > _MAX_IDS_PER_QUERY
            else memo_id_column.in_(is_fact)
        )
        query = (
            sa.select(memo_id_column, _evidence.c.turn_id, _turns.c.external_id)
            .select_from(joined_tables)
            .where(condition)
        )
        query = query.where(_memos.c.status == MemoStatus.MERGED) if is_merged else query
        for memo_id, turn_id, external_id in stream_rows(session, query):
            if is_fact.get(memo_id) if is_merged else memo_id in sources_by_memo:
                sources_by_memo[memo_id][turn_id] = external_id or str(turn_id)
    line_ids = {memo.id for memo in target_memos if memo.kind == MemoKind.PROFILE}
    if links := memos.list_links(session, line_ids, LinkRelation.CITED):
        cited_facts = memos.load_memos(session, {link.memo_id for link in links})
        sources_by_fact = _map_source_turns(session, list(cited_facts.values()))
        for link in links:
            sources_by_memo[link.other_id] |= sources_by_fact[link.memo_id]
    return sources_by_memo


def get_source_ids(session: Session, target_memos: Sequence[Memo]) -> dict[int, list[str]]:
    return {
        memo_id: [ids[i] for i in sorted(ids)]
        for memo_id, ids in _map_source_turns(session, target_memos).items()
    }


def list_source_turns(session: Session, memo: Memo) -> list[Turn]:
    turns_by_id = turns.load_turns(session, _map_source_turns(session, [memo])[memo.id])
    return [turns_by_id[turn_id] for turn_id in sorted(turns_by_id)]


def list_memo_history(session: Session, memo: Memo) -> list[Memo]:
    """Return `memo` with all memos that it superseded, was superseded by or was merged with, oldest first."""
    connected_memos, _ = memos.load_connected_memos(session, [memo.id])
    return sorted(
        (m for m in connected_memos.values() if m.status != MemoStatus.ERASED), key=get_chronological_key
    )


def _is_retired_as_of(memo: Memo, as_of: float | None) -> bool:
    return memo.status != MemoStatus.CURRENT and (as_of is None or (memo.retired_at or 0) <= as_of)


def resolve_successor(session: Session, memo: Memo, as_of: float | None = None) -> tuple[Memo, bool]:
    """Follow the successors of `memo`, up to `as_of`.

    Return the last one and whether any step was a supersession.
    """
    is_corrected = False
    while memo.status in _STATUSES_WITH_SUCCESSOR and memo.successor_id and _is_retired_as_of(memo, as_of):
        is_corrected |= memo.status == MemoStatus.SUPERSEDED
        memo = session.get_one(Memo, memo.successor_id)
    return memo, is_corrected


def find_correcting_fact(session: Session, memo: Memo, as_of: float | None = None) -> Memo | None:
    """Return the fact, current now or at `as_of`, that supersedes `memo`, if `memo` is a superseded fact."""
    if memo.kind != MemoKind.FACT:
        return None
    successor, is_corrected = resolve_successor(session, memo, as_of)
    return successor if is_corrected and not _is_retired_as_of(successor, as_of) else None


def map_predecessor_ids(session: Session, memo_ids: Collection[int]) -> dict[int, list[int]]:
    """Map each of `memo_ids` to the ids of the other memos that it superseded or that were merged into it."""
    predecessor_ids: dict[int, list[int]] = {memo_id: [] for memo_id in memo_ids}
    for chunk in iter_chunks(memo_ids):
        query = sa.select(_memos.c.successor_id, _memos.c.id).where(_memos.c.successor_id.in_(chunk))
        for successor_id, memo_id in session.connection().execute(query.order_by(_memos.c.id)):
            if memo_id not in predecessor_ids:
                predecessor_ids[successor_id].append(memo_id)
    return predecessor_ids


def list_correcting_facts(session: Session, turn_id: int, as_of: float | None = None) -> list[Memo]:
    """Return the facts, current now or at `as_of`, that supersede facts derived from the turn `turn_id`."""
    citing_memos = memos.find_citing_memos(session, [turn_id])
    return [fact for memo in citing_memos if (fact := find_correcting_fact(session, memo, as_of))]


def get_lore_titles(session: Session, space: str) -> dict[str, str]:
    """Map the subject key of each current lore entry to its title."""
    query = select(Memo.subject_key, Memo.subject).where(Memo.space == space, Memo.kind == MemoKind.LORE)
    return dict(
        session.exec(
            query.where(Memo.status == MemoStatus.CURRENT, Memo.subject != "").order_by(col(Memo.id))
        ).all()
    )


def find_fact_by_text(session: Session, space: str, subject_key: str, text: str) -> Memo | None:
    query = select(Memo).where(
        visibility.match_visible_memos(space, MemoKind.FACT), Memo.subject_key == subject_key
    )
    return session.exec(query.where(Memo.text == text, Memo.status == MemoStatus.CURRENT)).first()
