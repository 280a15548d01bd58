"""Turn queries, and the updates to memos that follow when a turn is edited, retracted or moved."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.audience import intersect_audiences
from memoryd.core.types import ExtractionState, LinkRelation, MemoKind, TurnState
from memoryd.store.database import SpaceTransaction, iter_chunks
from memoryd.store.erasure import tombstones
from memoryd.store.memos import audiences, memos, visibility
from memoryd.store.search.vectors import delete_vectors, enqueue_embeddings, move_vectors
from memoryd.store.tables import Evidence, Memo, MessageRow, Turn, get_table

VISIBLE_STATES = (TurnState.LIVE, TurnState.COPY)
MOVED_REASON = "its chat was moved"
CHAT_ORDER = (col(Turn.said_at), col(Turn.id))


def load_turns(session: Session, ids: Iterable[int]) -> dict[int, Turn]:
    results = (session.exec(select(Turn).where(col(Turn.id).in_(chunk))) for chunk in iter_chunks(ids))
    return {turn.id: turn for chunk in results for turn in chunk}


def list_chat_turns(
    session: Session, space: str, chat: str, limit: int | None = None, before: Turn | None = None
) -> list[Turn]:
    """Return the last `limit` visible turns of `chat` that precede `before`, oldest first."""
    query = select(Turn).where(Turn.space == space, Turn.chat == chat, col(Turn.state).in_(VISIBLE_STATES))
    if before:
        query = query.where(sa.tuple_(*CHAT_ORDER) < (before.said_at, before.id))
    return list(session.exec(query.order_by(*(column.desc() for column in CHAT_ORDER)).limit(limit)))[::-1]


def set_processed(tx: SpaceTransaction, ids: Iterable[int], processed: bool) -> None:
    message_table = get_table(MessageRow)
    for chunk in iter_chunks(ids):
        tx.execute(
            sa.update(message_table).where(message_table.c.id.in_(chunk)).values(fact_processed=processed)
        )


def requeue_turns(tx: SpaceTransaction, turns: Iterable[Turn], kinds: Collection[str] | None = None) -> None:
    """Queue the live `turns` for a new extraction: of all memo kinds, or only of `kinds`."""
    live_turns = [turn for turn in turns if turn.state == TurnState.LIVE]
    for turn in live_turns:
        if kinds is None:
            turn.owes = None
        else:
            turn.add_owed_kinds(kinds)
        if turn.work != ExtractionState.HELD:
            turn.work, turn.attempts, turn.problem = ExtractionState.PENDING, 0, None
    set_processed(tx, (turn.id for turn in live_turns), False)


def requeue_remaining_sources(
    tx: SpaceTransaction, invalidated_memos: Sequence[Memo], removed_turn_ids: Collection[int] = ()
) -> None:
    """Requeue the source turns of `invalidated_memos`, except `removed_turn_ids`."""
    source_ids = memos.get_cited_turn_ids(tx.session, (memo.id for memo in invalidated_memos))
    by_kind: dict[str, set[int]] = defaultdict(set)
    for memo in invalidated_memos:
        if memo.kind != MemoKind.LORE:
            by_kind[memo.kind].update(
                turn_id for turn_id in source_ids[memo.id] if turn_id not in removed_turn_ids
            )
    for kind, turn_ids in by_kind.items():
        requeue_turns(tx, load_turns(tx.session, turn_ids).values(), [kind])


def withdraw_derived_memos(tx: SpaceTransaction, turns: Sequence[Turn], reason: str) -> None:
    """Withdraw the memos derived from `turns`, whose text is about to change.

    If a turn has a copy in another chat, its memos are transferred to that copy instead.
    """
    ids = {turn.id for turn in turns}
    ids_without_copy = {
        turn.id for turn in turns if turn.state == TurnState.LIVE and not _transfer_to_copy(tx, turn, ids)
    }
    invalidated_memos = memos.withdraw_memos(
        tx, memos.find_citing_memos(tx.session, ids_without_copy), reason
    )
    requeue_remaining_sources(tx, invalidated_memos, ids)


def _transfer_to_copy(tx: SpaceTransaction, turn: Turn, excluded_ids: Collection[int]) -> bool:
    """Make a copy of `turn` live and transfer its citations.

    Return False if all copies are in `excluded_ids`.
    """
    duplicates_query = select(Turn).where(
        Turn.space == tx.space, Turn.digest == turn.digest, Turn.said_at == turn.said_at
    )
    copies = tx.session.exec(duplicates_query.where(Turn.state == TurnState.COPY))
    if (replacement_copy := next((copy for copy in copies if copy.id not in excluded_ids), None)) is None:
        return False
    replacement_copy.state = TurnState.LIVE
    replacement_copy.revision = tx.revision
    replacement_copy.work = turn.work
    replacement_copy.owes, replacement_copy.story_score = turn.owes, turn.story_score
    if turn.witnesses != replacement_copy.witnesses:
        replacement_copy.narrowed_audience = intersect_audiences([turn.witnesses, replacement_copy.witnesses])
    replacement_copy.extractor, replacement_copy.problem = turn.extractor, turn.problem
    for memo in memos.find_citing_memos(tx.session, [turn.id]):
        memo.revision = tx.revision
    evidence_table = get_table(Evidence)
    tx.execute(
        sa.update(evidence_table)
        .where(evidence_table.c.turn_id == turn.id)
        .values(turn_id=replacement_copy.id)
    )
    audiences.update_audiences(tx, memos.find_citing_memos(tx.session, [replacement_copy.id]))
    set_processed(tx, [replacement_copy.id], replacement_copy.work == ExtractionState.DONE)
    enqueue_embeddings(tx, "turn", [replacement_copy.id])
    return True


def build_cleared_values(tx: SpaceTransaction, state: TurnState) -> dict[str, object]:
    """Return the column values of a turn in `state` that has no text and needs no extraction."""
    return {
        "text": "",
        "digest": "",
        "state": state,
        "revision": tx.revision,
        "work": ExtractionState.DONE,
        "problem": None,
        "owes": None,
    }


def clear_text(tx: SpaceTransaction, turns: Iterable[Turn], state: TurnState) -> None:
    """Clear the text of `turns` and set their `state`.

    The rows remain, so that indexes detect the removal.
    """
    ids = []
    for turn in turns:
        turn.sqlmodel_update(build_cleared_values(tx, state))
        ids.append(turn.id)
    delete_vectors(tx, "turn", ids)


def retract_turns(tx: SpaceTransaction, turns: Sequence[Turn]) -> None:
    withdraw_derived_memos(tx, turns, "its source message was deleted")
    clear_text(tx, turns, TurnState.RETRACTED)


def _promote_separated_copies(
    tx: SpaceTransaction, target: SpaceTransaction, moved_turns: Sequence[Turn]
) -> None:
    """Where a move separates copies from their live turn, make one of the copies live and requeue it."""
    ids, duplicate_groups = {turn.id for turn in moved_turns}, defaultdict(list)
    for chunk in iter_chunks({turn.digest for turn in moved_turns if turn.state in VISIBLE_STATES}):
        query = select(Turn).where(Turn.space == tx.space, col(Turn.digest).in_(chunk))
        for turn in tx.session.exec(query):
            duplicate_groups[turn.digest, turn.said_at].append(turn)
    for space_tx, is_moved in ((tx, False), (target, True)):
        promoted_ids = []
        for group in duplicate_groups.values():
            space_turns = [turn for turn in group if (turn.id in ids) == is_moved]
            if space_turns and all(turn.state == TurnState.COPY for turn in space_turns):
                is_held = any(turn.work == ExtractionState.HELD for turn in group)
                space_turns[0].state = TurnState.LIVE
                space_turns[0].work = ExtractionState.HELD if is_held else ExtractionState.PENDING
                space_turns[0].revision, space_turns[0].backlog = space_tx.revision, True
                promoted_ids.append(space_turns[0].id)
        enqueue_embeddings(space_tx, "turn", promoted_ids)
        set_processed(space_tx, promoted_ids, False)


def move_turns(tx: SpaceTransaction, turns: Sequence[Turn], space: str) -> SpaceTransaction:
    """Move `turns` and the memos derived only from them to `space`. Return the transaction for `space`."""
    target = tx.lock_space(space)
    tombstones.copy_tombstones(target, tx.space)
    ids = {turn.id for turn in turns}
    derived_memos = [
        m for m in memos.find_citing_memos(tx.session, ids) if m.space == tx.space and m.kind != MemoKind.LORE
    ]
    source_ids = memos.get_cited_turn_ids(tx.session, (memo.id for memo in derived_memos))
    moved_memos = {memo.id: memo for memo in derived_memos if ids.issuperset(source_ids[memo.id])}
    split_memos = [memo for memo in derived_memos if memo.id not in moved_memos]
    invalidated_memos = memos.withdraw_memos(
        tx, [*split_memos, *memos.find_condensed_memos(tx.session, moved_memos)], MOVED_REASON
    )
    remaining_ids = set()
    is_same_identity = tx.identity is not None and tx.identity == target.identity
    shared_ids = {m.id for m in moved_memos.values() if is_same_identity and visibility.is_shareable(m)}
    for link in memos.list_links(tx.session, moved_memos):
        link.run_id = None  # an undo in this space must not affect the target space
        if not shared_ids.isdisjoint((link.memo_id, link.other_id)):
            continue
        if remaining_endpoints := {link.memo_id, link.other_id} - moved_memos.keys():
            remaining_ids |= remaining_endpoints
            tx.session.delete(link)
            if link.relation in (LinkRelation.CITED, LinkRelation.FOLDED) and link.memo_id in moved_memos:
                # The citation replaces the link, so that forgetting in `space` still finds the derived text.
                memos.add_citations(tx, ((link.other_id, turn_id) for turn_id in source_ids[link.memo_id]))
            if link.relation == LinkRelation.CITED:
                profile_lines = memos.load_memos(tx.session, remaining_endpoints).values()
                memos.withdraw_memos(tx, profile_lines, MOVED_REASON)
                for line in profile_lines:
                    line.ended_run_id = None  # so that an undo cannot restore this line
    requeue_remaining_sources(tx, invalidated_memos)
    _promote_separated_copies(tx, target, turns)
    for memo in moved_memos.values():
        memo.space, memo.revision, memo.reviewed = space, target.revision, False
    for turn in turns:
        turn.space, turn.revision = space, target.revision
    move_vectors(target, "turn", ids)
    move_vectors(target, "memo", moved_memos)
    memos.update_statuses(tx, remaining_ids)
    for subject_key in {memo.subject_key for memo in moved_memos.values() if memo.kind == MemoKind.LORE_NOTE}:
        memos.compose_lore_entry(tx, subject_key)
    memos.update_statuses(target, moved_memos)
    tx.invalidate_indexes()
    target.invalidate_indexes()
    return target


def count_messages_by_chat(session: Session, space: str) -> dict[str, int]:
    query = select(Turn.chat, sa.func.count()).where(Turn.space == space, col(Turn.state).in_(VISIBLE_STATES))
    return dict(session.exec(query.group_by(Turn.chat).order_by(Turn.chat)).all())
