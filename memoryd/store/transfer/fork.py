"""Forking a space: copying a parent space's messages, memos and vectors into a new space."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime
from itertools import batched, groupby

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.audience import decode_audience
from memoryd.core.dates.ranges import get_speaker_zone
from memoryd.core.types import (
    ExtractionState,
    LinkRelation,
    MemoKind,
    MemoOrigin,
    MemoStatus,
    Message,
    RetirementReason,
    TurnState,
)
from memoryd.store.database import Database, SpaceTransaction, iter_chunks
from memoryd.store.erasure import tombstones
from memoryd.store.memos import memos, sharing, visibility
from memoryd.store.messages import messages, source_chats, turns
from memoryd.store.search.vectors import VectorItemType, delete_vectors
from memoryd.store.system import spaces, state
from memoryd.store.system.state import ForkState as ForkState
from memoryd.store.tables import Link, Memo, Turn, Vectors, get_table

# `Turn.extractor` of a copy whose original is not extracted yet. Its memos are copied from the parent later.
_PARENT_EXTRACTOR = "parent"
_SMALL_BACKLOG_SIZE = 500
_MAX_TURNS_WITHOUT_APPROVAL = 20  # more turns are held until the user approves their cost
_EXCLUDED_MEMO_FIELDS = {"id", "run_id", "ended_run_id", "status", "successor_id", "said_in", "data"}
_vectors = get_table(Vectors)


def copy_settings_and_lore(tx: SpaceTransaction, parent: str) -> None:
    """Copy the settings, user-written lore and tombstones of `parent`, but no messages or facts."""
    settings = spaces.get_space(tx.session, parent)
    tx.update_space(prompt=settings.prompt, frame=settings.frame, instructions=settings.instructions)
    _copy_memos(tx, ForkState(parent, "", "", until=float("-inf")), {})
    tombstones.copy_tombstones(tx, parent)


def create_branch(tx: SpaceTransaction, fork: ForkState, shared_turn_ids: Collection[int]) -> None:
    """Fill a new space with `shared_turn_ids` of the parent's chat and everything else before `fork`."""
    settings = spaces.get_space(tx.session, fork.parent)
    tx.update_space(
        parent=fork.parent,
        prompt=settings.prompt,
        frame=settings.frame,
        reads=settings.reads,
        instructions=settings.instructions,
    )
    tx = sharing.set_identity(tx, settings.identity)
    earlier_turns_query = select(Turn.id).where(
        Turn.space == fork.parent,
        Turn.chat != fork.parent_chat,
        Turn.state == TurnState.LIVE,
        Turn.said_at < fork.until,
    )
    earlier_ids = tx.session.exec(earlier_turns_query.order_by(Turn.chat, *turns.CHAT_ORDER)).all()
    for ids in batched([*earlier_ids, *shared_turn_ids], 500):
        originals = turns.load_turns(tx.session, ids)
        for chat, chat_turns in groupby((originals[turn_id] for turn_id in ids), lambda turn: turn.chat):
            target_chat = fork.chat if chat == fork.parent_chat else chat
            messages.add_messages(
                tx, target_chat, [_to_message(turn) for turn in chat_turns], is_backfill=True
            )
    copies = _map_copied_turns(tx.session, fork, tx.space)
    source_chats.skip_extraction(tx, copies.values(), _PARENT_EXTRACTOR)
    _copy_vectors(tx, "turn", copies)
    _copy_extraction_values(tx, copies)
    _copy_memos(tx, fork, copies)
    tombstones.copy_tombstones(tx, fork.parent)
    _update_fork_state(tx, fork, copies, _find_extracted_turns(tx.session, copies))


def copy_parent_results(db: Database) -> None:
    """Copy to each branch the memos that its parent has since extracted from turns before the fork."""
    with db.read() as session:
        fork_states = state.get_forks(session)
    # A branch's name starts with its parent's name, so sorting puts parents first.
    for space in sorted(fork_states):
        fork = fork_states[space]
        with db.read() as session:
            pending_count, unextracted_count = _count_unextracted_turns(session, fork)
        # Each pass reads the whole space, so a long backlog is copied in a few large batches.
        has_stopped = (
            not pending_count
            and unextracted_count != fork.waiting
            and (fork.queued or unextracted_count <= _SMALL_BACKLOG_SIZE)
        )
        if unextracted_count > fork.waiting // 2 and not has_stopped:
            if pending_count and not fork.queued:
                with db.transaction() as session:
                    state.set_fork(session, space, replace(fork, queued=True))
            continue
        with db.write(space) as tx:
            copies = _map_copied_turns(tx.session, fork, space)
            awaiting_ids = set(_list_turns_awaiting_parent(tx))
            extracted = _find_extracted_turns(
                tx.session,
                {parent_id: copy_id for parent_id, copy_id in copies.items() if copy_id in awaiting_ids},
            )
            _copy_extraction_values(tx, {turn_id: copies[turn_id] for turn_id in extracted})
            _copy_memos(tx, fork, copies, required_turn_ids=extracted.keys())
            _update_fork_state(tx, fork, copies, extracted)


def _to_message(turn: Turn) -> Message:
    zone = get_speaker_zone(turn.utc_offset, UTC)
    created_at = datetime.fromtimestamp(turn.said_at, zone)
    return Message(
        turn.role, turn.text, turn.name, created_at, turn.external_id, decode_audience(turn.audience)
    )


def _map_copied_turns(session: Session, fork: ForkState, space: str) -> dict[int, int]:
    """Map the id of each live parent turn that `space` also has to its id in `space`."""

    def index_live_turns(space_name: str) -> dict[tuple[float, str], int]:
        query = select(Turn.said_at, Turn.digest, Turn.id).where(
            Turn.space == space_name, Turn.state == TurnState.LIVE
        )
        return {(round(said_at, 3), digest): turn_id for said_at, digest, turn_id in session.exec(query)}

    branch_turns = index_live_turns(space)
    return {
        turn_id: branch_turns[key]
        for key, turn_id in index_live_turns(fork.parent).items()
        if key in branch_turns
    }


def _list_turns_awaiting_parent(tx: SpaceTransaction) -> Sequence[int]:
    query = select(Turn.id).where(
        Turn.space == tx.space, Turn.extractor == _PARENT_EXTRACTOR, Turn.work == ExtractionState.DONE
    )
    return tx.session.exec(query.where(Turn.state == TurnState.LIVE)).all()


def _find_extracted_turns(session: Session, ids: Collection[int]) -> dict[int, str | None]:
    """Map each of the parent's turn `ids` that is extracted to its extractor."""
    done_query = select(Turn.id, Turn.extractor).where(Turn.work == ExtractionState.DONE)
    rows = (
        row for chunk in iter_chunks(ids) for row in session.exec(done_query.where(col(Turn.id).in_(chunk)))
    )
    return {turn_id: extractor for turn_id, extractor in rows if extractor != _PARENT_EXTRACTOR}


def _count_unextracted_turns(session: Session, fork: ForkState) -> tuple[int, int]:
    """Return the pending count and the total unextracted count of the parent's turns before `fork`."""
    query = select(Turn.work, sa.func.count()).where(
        col(Turn.work).in_((ExtractionState.PENDING, ExtractionState.HELD)),
        Turn.space == fork.parent,
        Turn.said_at < fork.until,
    )
    counts = dict(session.exec(query.group_by(Turn.work)).all())
    ancestor_count = parent_fork.waiting if (parent_fork := state.get_fork(session, fork.parent)) else 0
    return counts.get(ExtractionState.PENDING, 0), sum(counts.values()) + ancestor_count


def _update_fork_state(
    tx: SpaceTransaction, fork: ForkState, copies: Mapping[int, int], extracted: Mapping[int, str | None]
) -> None:
    by_extractor = defaultdict(list)
    for turn_id, extractor in extracted.items():
        by_extractor[extractor].append(copies[turn_id])
    for extractor, ids in by_extractor.items():
        source_chats.skip_extraction(tx, ids, extractor)
    _requeue_turns(tx, _find_unsummarised_copies(tx.session, copies, extracted), [MemoKind.SUMMARY])
    awaiting_ids = _list_turns_awaiting_parent(tx)
    pending_count, fork.waiting = _count_unextracted_turns(tx.session, fork)
    fork.queued = bool(pending_count)
    if not fork.waiting:
        # The originals failed, moved or were retracted, so the parent will produce no memos for them.
        source_chats.skip_extraction(tx, awaiting_ids, None)
        _requeue_turns(tx, awaiting_ids)
    state.set_fork(tx.session, tx.space, fork if awaiting_ids and fork.waiting else None)


def _find_unsummarised_copies(
    session: Session, copies: Mapping[int, int], extracted: Collection[int]
) -> set[int]:
    """Return the ids of copied turns whose summary is not inherited because it extends past the fork."""
    summary_ids = [
        m.id
        for m in memos.find_citing_memos(session, extracted)
        if m.kind == MemoKind.SUMMARY and not m.ended
    ]
    spanning_sources = [
        ids
        for ids in memos.get_cited_turn_ids(session, summary_ids).values()
        if not copies.keys() >= set(ids)
    ]
    return {copies[turn_id] for ids in spanning_sources for turn_id in ids if turn_id in extracted}


def _requeue_turns(tx: SpaceTransaction, ids: Collection[int], kinds: Collection[str] | None = None) -> None:
    requeued_turns = turns.load_turns(tx.session, ids).values()
    turns.requeue_turns(tx, requeued_turns, kinds)
    if len(requeued_turns) > _MAX_TURNS_WITHOUT_APPROVAL:
        for turn in requeued_turns:
            turn.work = ExtractionState.HELD


def _copy_extraction_values(tx: SpaceTransaction, copies: Mapping[int, int]) -> None:
    """Copy the columns that extraction sets from each turn in `copies` to the turn that it maps to."""
    for chunk in iter_chunks(copies):
        loaded_turns = turns.load_turns(tx.session, [*chunk, *(copies[turn_id] for turn_id in chunk)])
        for turn_id in chunk:
            original, copy = loaded_turns[turn_id], loaded_turns[copies[turn_id]]
            copy.story_score = original.story_score
            if original.narrowed_audience:
                copy.narrowed_audience, copy.revision = original.narrowed_audience, tx.revision


def _copy_vectors(tx: SpaceTransaction, item_type: VectorItemType, copies: Mapping[int, int]) -> None:
    update = sa.update(_vectors).where(_vectors.c.of == item_type, _vectors.c.item_id == sa.bindparam("copy"))
    for chunk in iter_chunks(copies):
        query = sa.select(_vectors.c.item_id, _vectors.c.model, _vectors.c.data).where(
            _vectors.c.of == item_type, _vectors.c.item_id.in_(chunk), _vectors.c.model.is_not(None)
        )
        if rows := [{"copy": copies[r.item_id], "model": r.model, "data": r.data} for r in tx.execute(query)]:
            tx.execute(update, rows)


def _is_composed(memo: Memo) -> bool:
    """Return True for a learned lore entry, which is recomposed from the copied notes and not copied."""
    return (
        memo.kind == MemoKind.LORE
        and memo.origin != MemoOrigin.USER
        and memo.ended != RetirementReason.DISMISSED
    )


def _list_memos_before_fork(
    session: Session, fork: ForkState, copied_turns: Collection[int]
) -> tuple[list[Memo], list[Link]]:
    """Return the parent's memos that depend on nothing after `fork`, and all of the parent's links."""
    parent_memos = session.exec(select(Memo).where(Memo.space == fork.parent).order_by(col(Memo.id))).all()
    source_ids = memos.get_cited_turn_ids(session, (memo.id for memo in parent_memos))
    links = memos.list_links(session, (memo.id for memo in parent_memos))
    dependency_ids = defaultdict(set)
    for link in links:
        if link.relation in (LinkRelation.FOLDED, LinkRelation.CITED):
            dependency_ids[link.other_id].add(link.memo_id)

    def precedes_fork(memo: Memo) -> bool:
        if memo.kind in (MemoKind.LORE, MemoKind.LOREBOOK) and not source_ids[memo.id]:
            return True
        # A withdrawn memo is copied, because it links earlier and later memos in a history.
        if memo.ended in (RetirementReason.WITHDRAWN, RetirementReason.ERASED) or not (
            source_ids[memo.id] or dependency_ids[memo.id]
        ):
            return memo.said_at < fork.until or (memo.pinned and not memo.ended and bool(copied_turns))
        return all(turn_id in copied_turns for turn_id in source_ids[memo.id])

    selected_memos = {
        memo.id: memo for memo in parent_memos if not _is_composed(memo) and precedes_fork(memo)
    }
    while unsupported_ids := [
        memo_id for memo_id in selected_memos if not selected_memos.keys() >= dependency_ids[memo_id]
    ]:
        for memo_id in unsupported_ids:
            del selected_memos[memo_id]
    return list(selected_memos.values()), links


def _copy_memos(
    tx: SpaceTransaction,
    fork: ForkState,
    turn_copies: Mapping[int, int],
    required_turn_ids: Collection[int] | None = None,
) -> None:
    """Copy the parent's memos that the space lacks.

    With `required_turn_ids`, only those that cite one of them.
    """

    def map_subject(memo: Memo) -> str:
        is_forked_chat = memo.kind in (MemoKind.SUMMARY, MemoKind.RECAP) and memo.subject == fork.parent_chat
        return fork.chat if is_forked_chat else memo.subject

    originals, links = _list_memos_before_fork(tx.session, fork, turn_copies)
    is_same_identity = fork.parent in visibility.list_member_names(tx.session, tx.space)
    shared_ids = {m.id for m in originals if is_same_identity and visibility.is_shareable(m)}
    originals = [m for m in originals if m.kind == MemoKind.FACT or m.id not in shared_ids]
    source_ids = memos.get_cited_turn_ids(tx.session, (memo.id for memo in originals))
    branch_ids_by_key = {
        (memo.kind, memo.subject, memo.text, memo.said_at): memo.id
        for memo in tx.session.exec(select(Memo).where(Memo.space == tx.space))
    }
    existing_ids = {
        m.id: branch_ids_by_key[key]
        for m in originals
        if (key := (m.kind, map_subject(m), m.text, m.said_at)) in branch_ids_by_key
    }
    missing_memos = [
        m
        for m in originals
        if m.id not in existing_ids
        and (required_turn_ids is None or any(t in required_turn_ids for t in source_ids[m.id]))
    ]
    forgotten_indexes = tombstones.find_forgotten_indexes(
        tx.session, tx.space, [tombstones.TombstoneKey(memo.text) for memo in missing_memos]
    )
    new_memos: dict[int, Memo] = {}
    for memo in (memo for index, memo in enumerate(missing_memos) if index not in forgotten_indexes):
        copy = Memo(**memo.model_dump(exclude=_EXCLUDED_MEMO_FIELDS), data=deepcopy(memo.data))
        copy.subject, copy.said_in = map_subject(memo), turn_copies.get(memo.said_in, 0)
        if memo.ended:
            copy.status = memo.status
        else:
            copy.status, copy.retired_at, copy.reason = MemoStatus.CURRENT, None, None
        new_memos[memo.id] = copy
    memos.add_memos(tx, [(copy, ()) for copy in new_memos.values()])
    delete_vectors(
        tx, "memo", (copy.id for copy in new_memos.values() if copy.ended == RetirementReason.ERASED)
    )
    new_ids = {memo_id: copy.id for memo_id, copy in new_memos.items()}
    memos.add_citations(
        tx, ((new_ids[i], turn_copies[t]) for i in new_ids for t in source_ids[i] if t in turn_copies)
    )
    id_map = existing_ids | new_ids
    for link in sorted(links, key=lambda link: link.id):
        if (
            link.memo_id in id_map
            and link.other_id in id_map
            and (link.memo_id in new_ids or link.other_id in new_ids)
        ):
            memos.add_link(tx, id_map[link.memo_id], id_map[link.other_id], LinkRelation(link.relation))
    # The copy of a shared fact is a duplicate of it, and becomes current if the branch leaves the identity.
    for memo_id in shared_ids & new_ids.keys():
        new_memos[memo_id].pinned = False  # a pinned duplicate is never merged
        memos.add_link(tx, new_ids[memo_id], memo_id, LinkRelation.SAME)
    memos.update_statuses(tx, new_ids.values())
    _copy_vectors(tx, "memo", new_ids | _match_unchanged_entries(tx, fork.parent))


def _match_unchanged_entries(tx: SpaceTransaction, parent: str) -> dict[int, int]:
    """Map the lore entry ids of `parent` to identical recomposed entries.

    Those need no new embedding or review.
    """
    lore_query = select(Memo).where(Memo.kind == MemoKind.LORE)
    parent_entries = {
        (memo.subject, memo.text): memo for memo in tx.session.exec(lore_query.where(Memo.space == parent))
    }
    id_map = {}
    for entry in tx.session.exec(
        lore_query.where(Memo.space == tx.space, Memo.revision == tx.revision)
    ).all():
        if original := parent_entries.get((entry.subject, entry.text)):
            entry.reviewed, id_map[original.id] = original.reviewed, entry.id
    return id_map
