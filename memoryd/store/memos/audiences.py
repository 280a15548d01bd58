"""Maintenance of `Memo.audience`: the characters who witnessed all of a memo's sources.

The sources are the turns that it cites, and the memos that it condenses or, as a profile line, cites.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from sqlmodel import col, select

from memoryd.core.audience import (
    Audience,
    decode_audience,
    encode_message_audience,
    intersect_audiences,
)
from memoryd.core.types import LinkRelation
from memoryd.store.database import SpaceTransaction, iter_chunks
from memoryd.store.memos import memos
from memoryd.store.tables import Evidence, Memo, Turn

_DERIVATIONS = (LinkRelation.FOLDED, LinkRelation.CITED)


def _list_source_audiences(tx: SpaceTransaction, memo_ids: Collection[int]) -> dict[int, list[Audience]]:
    source_audiences = defaultdict(list)
    for chunk in iter_chunks(memo_ids):
        query = select(Evidence.memo_id, Turn).where(Evidence.turn_id == Turn.id)
        for memo_id, turn in tx.session.exec(query.where(col(Evidence.memo_id).in_(chunk))):
            source_audiences[memo_id].append(turn.witnesses)
    links = [
        link for link in memos.list_links(tx.session, memo_ids, *_DERIVATIONS) if link.other_id in memo_ids
    ]
    source_memos = memos.load_memos(tx.session, {link.memo_id for link in links})
    for link in links:
        source_audiences[link.other_id].append(source_memos[link.memo_id].audience)
    return source_audiences


def _propagate_audiences(tx: SpaceTransaction, changed_ids: Collection[int]) -> None:
    """Update the statuses of the memos `changed_ids`, and the audiences of the memos derived from them."""
    links = memos.list_links(tx.session, changed_ids, *_DERIVATIONS)
    derived_ids = {link.other_id for link in links if link.memo_id in changed_ids}
    update_audiences(tx, memos.load_memos(tx.session, derived_ids).values())
    memos.update_statuses(tx, changed_ids)


def update_audiences(tx: SpaceTransaction, stale_memos: Iterable[Memo]) -> None:
    """Recompute the audience of `stale_memos`, except where the user set it, and of all derived memos."""
    computed_memos = {memo.id: memo for memo in stale_memos if not memo.data.get("has_user_audience")}
    changed_ids = set()
    for memo_id, source_audiences in _list_source_audiences(tx, computed_memos).items():
        memo, audience = computed_memos[memo_id], intersect_audiences(source_audiences)
        if audience != memo.audience:
            memo.audience, memo.revision = audience, tx.revision
            changed_ids.add(memo_id)
    if changed_ids:
        _propagate_audiences(tx, changed_ids)


def narrow_turns(tx: SpaceTransaction, turns: Collection[Turn], audience: Audience) -> None:
    """Limit the witnesses of `turns` to `audience`, replacing an earlier limit. None removes the limit."""
    for turn in turns:
        limit = encode_message_audience(decode_audience(audience), turn.role, turn.name)
        turn.narrowed_audience = limit and intersect_audiences([turn.audience, limit])
        turn.revision = tx.revision
    update_audiences(tx, memos.find_citing_memos(tx.session, (turn.id for turn in turns)))


def set_user_audience(tx: SpaceTransaction, facts: Collection[Memo], audience: Audience) -> None:
    """Set the audience of `facts` regardless of their sources."""
    for fact in facts:
        fact.audience, fact.revision = audience, tx.revision
        fact.data = fact.data | {"has_user_audience": True}
    _propagate_audiences(tx, {fact.id for fact in facts})
