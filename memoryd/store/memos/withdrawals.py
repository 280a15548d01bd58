"""Manual withdrawal of facts: what it includes, what it makes current again, and what still states them."""

from collections.abc import Collection, Iterable
from itertools import chain
from typing import NamedTuple

from sqlmodel import Session, col, select

from memoryd.core.audience import Viewpoint
from memoryd.core.types import LinkRelation, MemoKind, MemoOrigin, MemoStatus, RetirementReason
from memoryd.store.database import SpaceTransaction, iter_chunks
from memoryd.store.memos import corrections, memos, views, visibility
from memoryd.store.memos.status import get_chronological_key, resolve_statuses
from memoryd.store.tables import Memo


class WithdrawnFact(NamedTuple):
    fact: Memo
    turn_ids: list[int]  # its sources
    memo_ids: set[int]  # the lore and summaries that cite those sources, and the recap


def list_with_duplicates(session: Session, memo: Memo) -> list[Memo]:
    history = views.list_memo_history(session, memo)
    return [memo, *(m for m in history if m.status == MemoStatus.MERGED and m.successor_id == memo.id)]


def list_all_versions(session: Session, memo: Memo) -> list[Memo]:
    """Return `memo`, its duplicates, and their versions from before the user edited them."""
    members = list_with_duplicates(session, memo)
    edited_at = {m.data["wordings"]: m.said_at for m in members if "wordings" in m.data}
    return members + [
        m
        for m in views.list_memo_history(session, memo)
        if m.successor_id and m.said_at < edited_at.get(m.data.get("wordings", ""), m.said_at)
    ]


def list_dismissed_versions(session: Session, fact: Memo) -> list[Memo]:
    """Return the duplicates and earlier versions that were withdrawn together with `fact`."""
    duplicates, _ = memos.load_connected_memos(session, [fact.id], [LinkRelation.SAME])
    label = fact.data.get("wordings")
    return [
        m
        for m in views.list_memo_history(session, fact)
        if (m.ended, m.retired_at) == (RetirementReason.DISMISSED, fact.retired_at)
        and (m.id in duplicates or (label and m.data.get("wordings") == label and m.said_at < fact.said_at))
    ]


def dismiss_memos(tx: SpaceTransaction, members: Collection[Memo], reason: str = "withdrawn by hand") -> None:
    for member in members:
        memos.retire_memo(tx, member, RetirementReason.DISMISSED, reason)
    memos.update_statuses(tx, (member.id for member in members))


def find_revived_facts(session: Session, removed_ids: Collection[int]) -> list[Memo]:
    """Return the superseded facts that would be current without the memos `removed_ids`. Read-only."""
    connected_memos, links = memos.load_connected_memos(session, removed_ids)
    if all(memo.status != MemoStatus.SUPERSEDED for memo in connected_memos.values()):
        return []
    simulated_memos = {
        memo_id: Memo(**memo.model_dump(exclude={"ended"}), ended=RetirementReason.ERASED)
        if memo_id in removed_ids
        else memo
        for memo_id, memo in connected_memos.items()
    }
    revived_facts = (
        connected_memos[memo_id]
        for memo_id, resolved in resolve_statuses(simulated_memos, links, {}).items()
        if resolved.status == MemoStatus.CURRENT and connected_memos[memo_id].status == MemoStatus.SUPERSEDED
    )
    return sorted(revived_facts, key=get_chronological_key)


def list_replaced_facts(session: Session, removed_ids: Iterable[int]) -> list[Memo]:
    """Return the facts to withdraw with `removed_ids`, so that none becomes current again."""
    excluded_ids, replaced_facts = set(removed_ids), list[Memo]()
    while revived_facts := find_revived_facts(session, excluded_ids):
        versions = [version for fact in revived_facts for version in list_all_versions(session, fact)]
        replaced_facts += (version for version in versions if version.id not in excluded_ids)
        excluded_ids.update(version.id for version in versions)
    return replaced_facts


def list_withdrawn_facts(session: Session, space: str, viewpoint: Viewpoint) -> list[WithdrawnFact]:
    """Return the manually withdrawn facts that `viewpoint` knows in `space`, unless one is current again."""
    space_facts = select(Memo).where(visibility.match_visible_memos(space, MemoKind.FACT))
    query = space_facts.where(Memo.status == MemoStatus.WITHDRAWN, Memo.ended == RetirementReason.DISMISSED)
    if not (facts := viewpoint.filter_records(session.exec(query))):
        return []
    current_texts = {
        (fact.subject_key, fact.text)
        for texts in iter_chunks({fact.text for fact in facts})
        for fact in session.exec(
            space_facts.where(Memo.status == MemoStatus.CURRENT, col(Memo.text).in_(texts))
        )
    }
    # The sources of an edited fact state its earlier version, which is withdrawn with it.
    source_ids = memos.get_cited_turn_ids(session, (f.id for f in facts if f.origin != MemoOrigin.USER))
    memo_ids_by_turn = corrections.map_narrative_ids(session, chain.from_iterable(source_ids.values()))
    recap_ids = {recap.id for recap in views.list_memos(session, space, MemoKind.RECAP)}
    return [
        WithdrawnFact(
            fact,
            source_ids[fact.id],
            set[int]().union(*(recap_ids | memo_ids_by_turn[turn_id] for turn_id in source_ids[fact.id])),
        )
        for fact in sorted(facts, key=get_chronological_key)
        if (fact.subject_key, fact.text) not in current_texts
    ]
