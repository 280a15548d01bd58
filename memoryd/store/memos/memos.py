"""Memo storage. After adding, linking or retiring a memo, call `update_statuses` before the commit."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core import limits
from memoryd.core.audience import intersect_audiences
from memoryd.core.text import normalize_text, truncate_text
from memoryd.core.types import LinkRelation, MemoKind, MemoOrigin, MemoStatus, RetirementReason, Role
from memoryd.store.database import SpaceTransaction, build_upsert, iter_chunks
from memoryd.store.memos.cues import inherit_from_duplicates
from memoryd.store.memos.status import ResolvedStatus, get_chronological_key, resolve_statuses
from memoryd.store.search.vectors import enqueue_embeddings
from memoryd.store.tables import Evidence, Link, Memo, Turn, get_table

SEARCHED_KINDS = (MemoKind.FACT, MemoKind.LORE, MemoKind.SUMMARY)
MAX_LORE_ENTRY_CHARS = 900
MAX_LORE_ENTRY_KEYS = 12
_PEER_RELATIONS = (LinkRelation.SAME, LinkRelation.CONFLICTS)


def to_subject_key(subject: str) -> str:
    """Normalize `subject` and truncate it, because the key is indexed and a lore title may be long."""
    return limits.truncate_name(normalize_text(subject))


def add_memo(tx: SpaceTransaction, memo: Memo, sources: Sequence[Turn] = ()) -> Memo:
    """Store `memo`. If `sources` are given, cite them and copy `said_at` from the latest."""
    return add_memos(tx, [(memo, sources)])[0]


def add_memos(tx: SpaceTransaction, memos_with_sources: Sequence[tuple[Memo, Sequence[Turn]]]) -> list[Memo]:
    for memo, sources in memos_with_sources:
        memo.space, memo.revision, memo.subject_key = tx.space, tx.revision, to_subject_key(memo.subject)
        memo.created_at = memo.created_at or tx.now
        memo.users_word |= memo.origin == MemoOrigin.USER or any(turn.role == Role.USER for turn in sources)
        if sources:
            memo.said_at, memo.said_in = max((turn.said_at, turn.id) for turn in sources)
            memo.audience = intersect_audiences(turn.witnesses for turn in sources)
        tx.session.add(memo)
    tx.session.flush()
    add_citations(tx, ((memo.id, turn.id) for memo, sources in memos_with_sources for turn in sources))
    enqueue_embeddings(tx, "memo", (memo.id for memo, _ in memos_with_sources if memo.kind in SEARCHED_KINDS))
    return [memo for memo, _ in memos_with_sources]


def add_citations(tx: SpaceTransaction, id_pairs: Iterable[tuple[int, int]]) -> None:
    """Store `id_pairs` of (memo id, turn id) as evidence, ignoring duplicates."""
    if rows := [{"memo_id": memo_id, "turn_id": turn_id} for memo_id, turn_id in id_pairs]:
        tx.execute(build_upsert(tx.session, Evidence).on_conflict_do_nothing(), rows)


def update_memo_text(tx: SpaceTransaction, memo: Memo, text: str, subject: str | None = None) -> None:
    """Set the `text` and `subject` of `memo`.

    Also call it after changing `memo.data`, so that indexes update.
    """
    subject = memo.subject if subject is None else subject
    if (text, subject) != (memo.text, memo.subject) and memo.kind in SEARCHED_KINDS:
        enqueue_embeddings(tx, "memo", [memo.id])
    memo.text = text
    memo.subject = subject
    memo.subject_key = to_subject_key(subject)
    memo.revision = tx.revision
    tx.session.add(memo)


def add_link(
    tx: SpaceTransaction, memo_id: int, other_id: int, relation: LinkRelation, run_id: int | None = None
) -> None:
    tx.session.add(Link(memo_id=memo_id, other_id=other_id, relation=relation, run_id=run_id))


def delete_links(tx: SpaceTransaction, links: Iterable[Link]) -> None:
    for link in links:
        tx.session.delete(link)


def retire_memo(
    tx: SpaceTransaction,
    memo: Memo,
    retirement_reason: RetirementReason,
    reason: str,
    run_id: int | None = None,
) -> None:
    """Retire `memo`: it no longer counts as evidence, but remains in the history."""
    memo.ended, memo.ended_run_id, memo.reason, memo.revision = retirement_reason, run_id, reason, tx.revision
    memo.retired_at = memo.expires_at if retirement_reason == RetirementReason.EXPIRED else tx.now


def restore_memo(tx: SpaceTransaction, memo: Memo) -> None:
    """Reverse `retire_memo`. A temporary fact whose time has passed gets a new default lifetime."""
    memo.ended, memo.ended_run_id, memo.revision = None, None, tx.revision
    if memo.expires_at is not None and memo.expires_at <= tx.now:
        memo.expires_at = tx.now + limits.TEMPORARY_FACT_SECONDS


def load_memos(session: Session, ids: Iterable[int]) -> dict[int, Memo]:
    results = (session.exec(select(Memo).where(col(Memo.id).in_(chunk))) for chunk in iter_chunks(ids))
    return {memo.id: memo for chunk in results for memo in chunk}


def list_links(session: Session, ids: Iterable[int], *relations: LinkRelation) -> list[Link]:
    """Return the links with either end in `ids`, restricted to `relations` if any are given."""
    links_by_id: dict[int, Link] = {}
    for chunk in iter_chunks(ids):
        has_endpoint = sa.or_(col(Link.memo_id).in_(chunk), col(Link.other_id).in_(chunk))
        rows = session.exec(
            select(Link).where(has_endpoint, col(Link.relation).in_(relations or list(LinkRelation)))
        )
        links_by_id.update((row.id, row) for row in rows)
    return list(links_by_id.values())


def find_citing_memos(session: Session, turn_ids: Iterable[int]) -> list[Memo]:
    """Return every memo, in any status, that cites one of `turn_ids`."""
    ids = {
        memo_id
        for chunk in iter_chunks(turn_ids)
        for memo_id in session.exec(select(Evidence.memo_id).where(col(Evidence.turn_id).in_(chunk)))
    }
    return list(load_memos(session, sorted(ids)).values())


def get_cited_turn_ids(session: Session, memo_ids: Iterable[int]) -> dict[int, list[int]]:
    """Map each of `memo_ids` to the sorted ids of the turns that it cites."""
    turn_ids_by_memo = defaultdict(list)
    for chunk in iter_chunks(memo_ids):
        query = select(Evidence.memo_id, Evidence.turn_id).where(col(Evidence.memo_id).in_(chunk))
        for memo_id, turn_id in session.exec(query.order_by(col(Evidence.turn_id))):
            turn_ids_by_memo[memo_id].append(turn_id)
    return turn_ids_by_memo


def find_condensed_memos(session: Session, ids: Iterable[int]) -> list[Memo]:
    """Return every recap or condensed note that contains text from the memos with `ids`, transitively."""
    condensed_ids: set[int] = set()
    source_ids = set(ids)
    while source_ids:
        merge_links = list_links(session, source_ids, LinkRelation.FOLDED)
        source_ids = {link.other_id for link in merge_links if link.memo_id in source_ids} - condensed_ids
        condensed_ids |= source_ids
    return list(load_memos(session, condensed_ids).values())


def withdraw_memos(tx: SpaceTransaction, memos: Iterable[Memo], reason: str) -> list[Memo]:
    """Withdraw the job-created `memos` and the memos condensed from them. Return those newly withdrawn."""
    derived_memos = [m for m in memos if m.origin != MemoOrigin.USER and m.kind != MemoKind.LORE]
    derived_memos += find_condensed_memos(tx.session, (memo.id for memo in derived_memos))
    # An expired memo is withdrawn too, so that an undo cannot restore it.
    withdrawn_memos = {m.id: m for m in derived_memos if m.ended in (None, RetirementReason.EXPIRED)}
    for memo in withdrawn_memos.values():
        retire_memo(tx, memo, RetirementReason.WITHDRAWN, reason)
    update_statuses(tx, withdrawn_memos)
    return list(withdrawn_memos.values())


def delete_memos(tx: SpaceTransaction, ids: Collection[int]) -> None:
    """Delete the memos with `ids`, with their links and citations. They must not be in a search index."""
    link_table, evidence_table, memo_table = get_table(Link), get_table(Evidence), get_table(Memo)
    for chunk in iter_chunks(ids):
        tx.execute(
            sa.delete(link_table).where(link_table.c.memo_id.in_(chunk) | link_table.c.other_id.in_(chunk))
        )
        tx.execute(sa.delete(evidence_table).where(evidence_table.c.memo_id.in_(chunk)))
        tx.execute(sa.delete(memo_table).where(memo_table.c.id.in_(chunk)))


def load_connected_memos(
    session: Session, ids: Iterable[int], relations: Sequence[LinkRelation] = _PEER_RELATIONS
) -> tuple[dict[int, Memo], list[Link]]:
    """Return the memos transitively connected to `ids` by links with `relations`, and those links."""
    member_ids = set(ids)
    links: dict[int, Link] = {}
    frontier = set(member_ids)
    while frontier:
        frontier_links = list_links(session, frontier, *relations)
        links.update((row.id, row) for row in frontier_links)
        frontier = {
            endpoint_id for row in frontier_links for endpoint_id in (row.memo_id, row.other_id)
        } - member_ids
        member_ids |= frontier
    return load_memos(session, member_ids), list(links.values())


def update_statuses(tx: SpaceTransaction, ids: Iterable[int]) -> None:
    """Recompute the status of the memos with `ids` and of all memos that depend on them."""
    seed_ids = set(ids)
    seed_ids |= {
        merge_link.memo_id
        for merge_link in list_links(tx.session, seed_ids, LinkRelation.FOLDED)
        if merge_link.other_id in seed_ids
    }
    memos, links = load_connected_memos(tx.session, seed_ids)
    merge_links = [
        merge_link
        for merge_link in list_links(tx.session, memos, LinkRelation.FOLDED)
        if merge_link.memo_id in memos
    ]
    condensed_memos = load_memos(tx.session, {merge_link.other_id for merge_link in merge_links})
    merged_into = {
        merge_link.memo_id: condensed_memos[merge_link.other_id]
        for merge_link in merge_links
        if condensed_memos[merge_link.other_id].ended is None
    }
    for memo_id, resolved in resolve_statuses(memos, links, merged_into).items():
        _apply_status(tx, memos[memo_id], resolved)
    inherit_from_duplicates(tx, memos.values())
    for subject_key in sorted(
        {memo.subject_key for memo in memos.values() if memo.kind == MemoKind.LORE_NOTE}
    ):
        compose_lore_entry(tx, subject_key)


def _apply_status(tx: SpaceTransaction, memo: Memo, resolved: ResolvedStatus) -> None:
    successor = resolved.successor
    new_values = (resolved.status, successor.id if successor else None, resolved.retired_at)
    if new_values == (memo.status, memo.successor_id, memo.retired_at):
        return
    memo.status, memo.successor_id, memo.retired_at = new_values
    memo.revision = tx.revision
    if resolved.status == MemoStatus.CURRENT:
        # A restored memo needs review: it may conflict with memos added while it was retired.
        memo.reason, memo.reviewed = None, False
    elif successor and resolved.status == MemoStatus.SUPERSEDED:
        memo.reason = (
            "corrected by hand" if successor.origin == MemoOrigin.USER else "replaced by a later statement"
        )
    elif successor:
        memo.reason = "says the same as another fact" if memo.kind == MemoKind.FACT else "condensed"


def list_by_subject(session: Session, space: str, kind: MemoKind, subject_key: str) -> Sequence[Memo]:
    query = select(Memo).where(Memo.space == space, Memo.kind == kind, Memo.subject_key == subject_key)
    return sorted(session.exec(query), key=get_chronological_key)


def find_lore_by_title(session: Session, space: str, substring: str) -> list[Memo]:
    """Return the current lore entries whose lower-case title contains `substring`."""
    query = select(Memo.id).where(Memo.space == space, Memo.kind == MemoKind.LORE)
    ids = session.exec(query.where(col(Memo.subject_key).contains(substring, autoescape=True))).all()
    return [entry for entry in load_memos(session, ids).values() if entry.status == MemoStatus.CURRENT]


def compose_lore_entry(tx: SpaceTransaction, subject_key: str) -> None:
    """Rebuild the learned lore entry for `subject_key` from its current notes.

    Withdraw it if none remain.
    """
    entries = [
        e
        for e in list_by_subject(tx.session, tx.space, MemoKind.LORE, subject_key)
        if e.ended != RetirementReason.ERASED
    ]
    if any(entry.origin == MemoOrigin.USER or entry.ended == RetirementReason.DISMISSED for entry in entries):
        return
    active_notes = [
        note
        for note in list_by_subject(tx.session, tx.space, MemoKind.LORE_NOTE, subject_key)
        if not note.ended
    ]
    notes = [note for note in active_notes if note.status == MemoStatus.CURRENT]
    if not notes:
        for entry in entries:
            retire_memo(tx, entry, RetirementReason.WITHDRAWN, "the messages it was built on changed")
            _apply_status(tx, entry, ResolvedStatus(MemoStatus.WITHDRAWN, retired_at=tx.now))
        return
    first_note, last_note = notes[0], notes[-1]
    empty_entry = Memo(
        space=tx.space, kind=MemoKind.LORE, text="", subject=first_note.subject, said_at=last_note.said_at
    )
    entry = entries[0] if entries else add_memo(tx, empty_entry)
    keys = {normalize_text(key): key for note in reversed(active_notes) for key in note.data["keys"]}
    ordered_keys = dict.fromkeys(normalize_text(key) for note in active_notes for key in note.data["keys"])
    entry.data = entry.data | {"keys": [keys[key] for key in ordered_keys][:MAX_LORE_ENTRY_KEYS]}
    entry.frame = last_note.frame
    entry.audience = intersect_audiences(note.audience for note in active_notes)
    entry.origin = last_note.origin
    entry.said_at = last_note.said_at
    entry.said_in = last_note.said_in
    update_memo_text(tx, entry, _build_entry_text([note.text for note in notes]))
    restore_memo(tx, entry)
    _apply_status(tx, entry, ResolvedStatus(MemoStatus.CURRENT))
    entry.reviewed = False
    tx.execute(sa.delete(get_table(Evidence)).where(get_table(Evidence).c.memo_id == entry.id))
    source_ids = get_cited_turn_ids(tx.session, (note.id for note in active_notes))
    add_citations(tx, {(entry.id, turn_id) for turn_ids in source_ids.values() for turn_id in turn_ids})


def _build_entry_text(notes: list[str]) -> str:
    """Join the first of `notes`, which introduces the subject, with as many of the newest as fit."""
    first_note, *later_notes = dict.fromkeys(notes)
    remaining_chars, newest_notes = MAX_LORE_ENTRY_CHARS - len(first_note), list[str]()
    for note in reversed(later_notes):
        if newest_notes and len(note) >= remaining_chars:
            break
        remaining_chars -= len(note) + 1
        newest_notes.insert(0, note)
    return " ".join(
        [
            truncate_text(first_note, max(len(first_note) + remaining_chars, MAX_LORE_ENTRY_CHARS // 3)),
            *newest_notes,
        ]
    )
