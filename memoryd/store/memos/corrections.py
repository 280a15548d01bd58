"""Outdated facts, each with the fact that follows it and the items that still state the old value."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import NamedTuple

from sqlmodel import Session, col, select

from memoryd.core.types import MemoKind, MemoStatus
from memoryd.store.database import iter_chunks
from memoryd.store.memos import memos, views, visibility
from memoryd.store.tables import Evidence, Memo

NARRATIVE_KINDS = (MemoKind.LORE, MemoKind.SUMMARY)


class Correction(NamedTuple):
    old: Memo
    new: Memo
    is_certain: bool  # `new` supersedes `old`; otherwise a doubtful link joins them
    turn_ids: list[int]  # turns that state the old value
    memo_ids: set[int]  # lore and summaries that cite those turns


def get_superseded_fact_ids(session: Session, space: str) -> set[int]:
    query = select(Memo.id).where(visibility.match_visible_memos(space, MemoKind.FACT))
    return set(session.exec(query.where(Memo.status == MemoStatus.SUPERSEDED)))


def expand_with_predecessors(session: Session, ids: Iterable[int]) -> set[int]:
    """Return `ids` and the ids of all memos merged into or superseded by them, transitively."""
    visited_ids, frontier = set[int](), set(ids)
    while frontier:
        visited_ids |= frontier
        queries = (
            select(Memo.id).where(col(Memo.successor_id).in_(chunk)) for chunk in iter_chunks(frontier)
        )
        frontier = {memo_id for query in queries for memo_id in session.exec(query)} - visited_ids
    return visited_ids


def map_narrative_ids(session: Session, turn_ids: Iterable[int]) -> dict[int, set[int]]:
    """Map each of `turn_ids` to the ids of the lore entries and summaries that cite it."""
    memo_ids_by_turn = defaultdict(set)
    for chunk in iter_chunks(set(turn_ids)):
        query = select(Evidence.turn_id, Memo.id).where(Evidence.memo_id == Memo.id)
        query = query.where(col(Evidence.turn_id).in_(chunk), col(Memo.kind).in_(NARRATIVE_KINDS))
        for turn_id, memo_id in session.exec(query):
            memo_ids_by_turn[turn_id].add(memo_id)
    return memo_ids_by_turn


def list_corrections(
    session: Session, ids: Collection[int], later_facts: Mapping[int, Memo]
) -> list[Correction]:
    """Return a `Correction` for each fact in `ids` that a current fact supersedes or may supersede.

    `later_facts` maps the id of a current fact to the newest fact that a doubtful link joins to it.
    """
    facts = [m for m in memos.load_memos(session, ids).values() if m.kind == MemoKind.FACT]
    # Keep successors in the session's identity map, so that following a chain needs no query.
    _successors = memos.load_memos(session, {memo.successor_id for memo in facts if memo.successor_id})
    pairs = [
        (old, new)
        for old in facts
        if (
            new := views.find_correcting_fact(session, old)
            or later_facts.get(views.resolve_successor(session, old)[0].id)
        )
    ]
    source_ids = memos.get_cited_turn_ids(session, (old.id for old, _ in pairs))
    memo_ids_by_turn = map_narrative_ids(session, chain.from_iterable(source_ids.values()))
    return [
        Correction(
            old,
            new,
            views.resolve_successor(session, old)[1],
            source_ids[old.id],
            {memo_id for turn in source_ids[old.id] for memo_id in memo_ids_by_turn[turn]},
        )
        for old, new in pairs
    ]
