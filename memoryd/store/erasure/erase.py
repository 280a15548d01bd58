"""Erasure of turns and memos, and of every memo derived from them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.errors import InvalidInputError
from memoryd.core.types import (
    LinkRelation,
    MemoKind,
    MemoOrigin,
    RetirementReason,
    TurnState,
)
from memoryd.store.database import Database, SpaceTransaction, build_upsert, iter_chunks
from memoryd.store.erasure import chat_names, moves, texts, tombstones
from memoryd.store.erasure.texts import MessageText, stream_message_texts
from memoryd.store.memo_data import get_book_name
from memoryd.store.memos import memos, views, withdrawals
from memoryd.store.memos.cues import set_cues
from memoryd.store.messages import turns
from memoryd.store.search.vectors import delete_vectors
from memoryd.store.tables import (
    Evidence,
    ForgetMark,
    Injection,
    Memo,
    MessageChange,
    MessageRow,
    Run,
    Turn,
    get_table,
)

_TURN_BATCH_SIZE, _MEMO_BATCH_SIZE = 4000, 1500

_turns, _messages, _changes = get_table(Turn), get_table(MessageRow), get_table(MessageChange)


@dataclass
class ErasureSet:
    """The items to erase from one space. Each id maps to the reason shown to the user."""

    turns: dict[int, str] = field(default_factory=dict)
    memos: dict[int, str] = field(default_factory=dict)  # tombstoned, and never rebuilt
    withdrawn_memo_ids: set[int] = field(default_factory=set)  # not erased, but must not become current
    derived_memo_ids: set[int] = field(default_factory=set)  # derived from another space's erased turns
    preserved_memo_ids: set[int] = field(default_factory=set)  # kept although a source is erased
    trimmed_turns: dict[int, str] = field(default_factory=dict)  # only their hidden content is erased
    cues: dict[int, list[str]] = field(default_factory=dict)  # by fact id; the fact itself is retained
    chat_names: set[str] = field(default_factory=set)
    everything: bool = False

    def __bool__(self) -> bool:
        return bool(
            self.turns
            or self.memos
            or self.derived_memo_ids
            or self.trimmed_turns
            or self.cues
            or self.chat_names
            or self.everything
        )


def list_turn_ids(session: Session, space: str, chat: str | None = None) -> list[int]:
    """Return the ids of the turns of `space`, or of `chat`, in every state, by chat and then oldest first."""
    query = select(Turn.id).where(Turn.space == space).order_by(Turn.chat, *turns.CHAT_ORDER)
    return list(session.exec(query if chat is None else query.where(Turn.chat == chat)))


def find_turns_by_external_id(session: Session, space: str, external_id: str, chat: str | None) -> list[Turn]:
    """Return the turns with `external_id`. If there are none, try it as a numeric turn id."""
    query = select(Turn).where(Turn.space == space)
    query = query if chat is None else query.where(Turn.chat == chat)
    matches = list(session.exec(query.where(Turn.external_id == external_id)))
    if matches or not (external_id.isdecimal() and len(external_id) < 19):
        return matches
    return list(session.exec(query.where(Turn.id == int(external_id))))


def find_turns_by_digest(session: Session, space: str, digests: Iterable[str]) -> Iterator[MessageText]:
    query = select(Turn.id).where(Turn.space == space)
    for chunk in iter_chunks(sorted(set(digests) - {""})):
        yield from stream_message_texts(
            session, sorted(session.exec(query.where(col(Turn.digest).in_(chunk))))
        )


def list_all_memos(session: Session, space: str) -> list[Memo]:
    return list(session.exec(select(Memo).where(Memo.space == space).order_by(col(Memo.id))))


def find_dependent_memos(session: Session, space: str, selection: ErasureSet) -> list[Memo]:
    """Return the memos in `selection` and all other memos that may contain text from it."""
    if selection.everything:
        return list(texts.list_unerased_memos(session, space))
    citing_memos = (
        memo
        for memo in memos.find_citing_memos(session, selection.turns)
        if memo.id not in selection.preserved_memo_ids
    )
    dependents = memos.load_memos(session, {*selection.memos, *selection.derived_memo_ids}) | {
        memo.id: memo for memo in citing_memos
    }
    # Include a dismissed entry's notes, which would otherwise recreate the entry.
    for entry in [
        m for m in dependents.values() if m.kind == MemoKind.LORE and m.ended == RetirementReason.DISMISSED
    ]:
        dependents |= {
            note.id: note
            for note in memos.list_by_subject(session, space, MemoKind.LORE_NOTE, entry.subject_key)
        }
    dependents |= {memo.id: memo for memo in memos.find_condensed_memos(session, dependents)}
    for subject_key in {memo.subject_key for memo in dependents.values() if memo.kind == MemoKind.LORE_NOTE}:
        entries = memos.list_by_subject(session, space, MemoKind.LORE, subject_key)
        dependents |= {
            e.id: e for e in entries if e.origin != MemoOrigin.USER and e.ended != RetirementReason.DISMISSED
        }
    citation_links = memos.list_links(session, dependents, LinkRelation.CITED)
    dependents |= memos.load_memos(
        session, {link.other_id for link in citation_links if link.memo_id in dependents}
    )
    return [
        memo for memo in dependents.values() if memo.space == space and memo.ended != RetirementReason.ERASED
    ]


def erase_selection(tx: SpaceTransaction, selection: ErasureSet, add_tombstones: bool = True) -> None:
    """Erase the turns, memos and chat names in `selection`, and the memos that depend on them."""
    withdrawals.dismiss_memos(tx, memos.load_memos(tx.session, selection.withdrawn_memo_ids).values())
    _erase_memos(tx, find_dependent_memos(tx.session, tx.space, selection), selection, add_tombstones)
    _erase_cues(tx, selection.cues, add_tombstones)
    affected_chats = _erase_turns(tx, selection.turns, add_tombstones)
    for turn in turns.load_turns(
        tx.session, selection.trimmed_turns.keys() - selection.turns.keys()
    ).values():
        tx.execute(sa.update(_messages).where(_messages.c.id == turn.id).values(content=turn.text))
    if selection.everything:
        affected_chats = set(chat_names.list_chat_names(tx.session, tx.space))
        tx.update_space(prompt={}, reads=[], instructions=None)
        for history_table in (get_table(Run), get_table(Injection)):
            tx.execute(sa.delete(history_table).where(history_table.c.space == tx.space))
    chat_names.erase_chat_names(tx, selection.chat_names, affected_chats)
    _invalidate_derived_state(tx)


def erase_in_batches(db: Database, space: str, selection: ErasureSet) -> None:
    """Erase a whole chat or space like `erase_selection`.

    Uses short transactions, which do not starve other writers. Turns are erased in reverse order: a retry
    finds copies through their originals, so copies must be erased first.
    """
    if selection.derived_memo_ids or selection.withdrawn_memo_ids:
        with db.write(space) as tx:
            erase_selection(
                tx,
                ErasureSet(
                    derived_memo_ids=selection.derived_memo_ids,
                    withdrawn_memo_ids=selection.withdrawn_memo_ids,
                ),
            )
    for ids in batched(reversed(selection.turns), _TURN_BATCH_SIZE):
        with db.write(space) as tx:
            if moved_turns := tx.execute(
                sa.select(_turns.c.id).where(_turns.c.id.in_(ids), _turns.c.space != space)
            ).all():
                raise InvalidInputError(
                    f"{len(moved_turns)} message(s) were moved to another space meanwhile. Forget them there."
                )
            memos_to_erase = find_dependent_memos(tx.session, space, ErasureSet(turns=dict.fromkeys(ids, "")))
            _erase_memos(tx, memos_to_erase, selection, add_tombstones=True)
            chat_names.erase_chat_names(tx, (), _erase_turns(tx, ids, add_tombstones=True))
            _invalidate_derived_state(tx)
    if not selection.everything:
        return
    with db.read() as session:
        remaining_ids = [memo.id for memo in texts.stream_memos(session, space, "id")]
    for ids in batched(remaining_ids, _MEMO_BATCH_SIZE):
        with db.write(space) as tx:
            remaining_memos = [
                m
                for m in memos.load_memos(tx.session, ids).values()
                if m.space == space and m.ended != RetirementReason.ERASED
            ]
            _erase_memos(tx, remaining_memos, selection, add_tombstones=True)
            _invalidate_derived_state(tx)
    with db.write(space) as tx:
        erase_selection(tx, ErasureSet(everything=True))


def _invalidate_derived_state(tx: SpaceTransaction) -> None:
    tx.update_members(profile_basis="")
    tx.invalidate_indexes()


def _erase_memos(
    tx: SpaceTransaction, memos_to_erase: Collection[Memo], selection: ErasureSet, add_tombstones: bool
) -> None:
    # The profile of an identity may be stored in any of its spaces.
    citation_links = memos.list_links(tx.session, (m.id for m in memos_to_erase), LinkRelation.CITED)
    citing_lines = memos.load_memos(tx.session, {link.other_id for link in citation_links}).values()
    memos_to_erase = [*memos_to_erase, *(line for line in citing_lines if line.space != tx.space)]
    if add_tombstones:
        # A derived memo gets no tombstone, because it may be derived again from other messages.
        tombstoned_memos = (
            m
            for m in memos_to_erase
            if m.id in selection.memos or m.origin in (MemoOrigin.USER, MemoOrigin.AGENT)
        )
        tombstones.add_tombstones(tx, [tombstones.TombstoneKey(memo.text) for memo in tombstoned_memos])
    active_memos = [memo for memo in memos_to_erase if memo.id not in selection.memos and not memo.ended]
    turns.requeue_remaining_sources(tx, active_memos, selection.turns)
    _strip_lorebook_copies(
        tx, {get_book_name(memo.data) for memo in memos_to_erase if memo.kind == MemoKind.LORE}
    )
    _clear_memos(tx, memos_to_erase)


def _erase_cues(tx: SpaceTransaction, cues_by_fact: Mapping[int, list[str]], add_tombstones: bool) -> None:
    for fact in memos.load_memos(tx.session, cues_by_fact).values():
        erased_cues = cues_by_fact[fact.id]
        set_cues(tx, fact, [cue for cue in fact.data.get("cues", ()) if cue not in erased_cues])
        if add_tombstones:
            tombstones.add_tombstones(tx, map(tombstones.build_cue_key, erased_cues))


def _strip_lorebook_copies(tx: SpaceTransaction, book_names: Collection[str | None]) -> None:
    """Remove `originalData`, a character card's copy of every entry, from the books in `book_names`."""
    for lorebook in views.list_memos(tx.session, tx.space, MemoKind.LOREBOOK):
        if lorebook.subject in book_names and isinstance(fields := lorebook.data["book"], dict):
            book = {key: value for key, value in fields.items() if key != "originalData"}
            lorebook.data, lorebook.revision = lorebook.data | {"book": book}, tx.revision


def _clear_memos(tx: SpaceTransaction, memos_to_erase: Collection[Memo]) -> None:
    ids = [memo.id for memo in memos_to_erase]
    subject_keys = {
        memo.subject_key for memo in memos_to_erase if memo.kind in (MemoKind.LORE, MemoKind.LORE_NOTE)
    }
    for memo in memos_to_erase:
        memos.retire_memo(tx, memo, RetirementReason.ERASED, "")
        memo.text, memo.subject, memo.subject_key, memo.data, memo.reason = "", "", "", {}, None
        memo.pinned, memo.expires_at, memo.audience = False, None, None
    delete_vectors(tx, "memo", ids)
    evidence_table = get_table(Evidence)
    for chunk in iter_chunks(ids):
        tx.execute(sa.delete(evidence_table).where(evidence_table.c.memo_id.in_(chunk)))
    memos.update_statuses(tx, ids)
    for subject_key in sorted(subject_keys):
        memos.compose_lore_entry(tx, subject_key)


def _erase_turns(tx: SpaceTransaction, ids: Iterable[int], add_tombstones: bool) -> set[str]:
    """Erase the turns with `ids` and return the names of their chats."""
    chats = set[str]()
    erase_statement = sa.update(_turns).values(
        **turns.build_cleared_values(tx, TurnState.ERASED), name=None, audience=None, narrowed_audience=None
    )
    for chunk in iter_chunks(ids):
        turn_texts = list(stream_message_texts(tx.session, chunk))
        if add_tombstones:
            tombstones.add_tombstones(tx, [turn.tombstone_key for turn in turn_texts])
        chats.update(turn.chat for turn in turn_texts)
        tx.execute(erase_statement.where(_turns.c.id.in_(chunk)))
        delete_vectors(tx, "turn", chunk)
        delete_rows_without_ingestion(tx, chunk)
    return chats


def delete_rows_without_ingestion(tx: SpaceTransaction, ids: Collection[int]) -> None:
    """Delete the `message` rows with `ids` and their queue entries, so that ingestion ignores this."""
    tx.execute(sa.delete(_messages).where(_messages.c.id.in_(ids)))
    tx.execute(sa.delete(_changes).where(_changes.c.message_id.in_(ids)))


def find_tombstoned(
    session: Session, space: str, candidate_turns: Iterable[MessageText], candidate_memos: Iterable[Memo]
) -> ErasureSet:
    """Return those of `candidate_turns` and `candidate_memos` that match a tombstone of `space`."""
    selection = ErasureSet()
    for turn_chunk in iter_chunks(candidate_turns):
        indexes = tombstones.find_forgotten_indexes(
            session, space, [turn.tombstone_key for turn in turn_chunk]
        )
        selection.turns |= {turn_chunk[index].id: "was forgotten" for index in indexes}
    for memo_chunk in iter_chunks(candidate_memos):
        indexes = tombstones.find_forgotten_indexes(
            session, space, [tombstones.TombstoneKey(memo.text) for memo in memo_chunk]
        )
        selection.memos |= {memo_chunk[index].id: "was forgotten" for index in indexes}
        if forgotten_cues := tombstones.find_forgotten_cues(session, space, memo_chunk):
            selection.cues |= {
                memo.id: matching_cues
                for memo in memo_chunk
                if (matching_cues := [cue for cue in memo.data.get("cues", ()) if cue in forgotten_cues])
            }
    return selection


def _select_memo_versions(*spaces: str) -> sa.Select[*tuple[Any, ...]]:
    return sa.select(*get_table(Memo).c["id", "created_at", "ended", "text"]).where(
        get_table(Memo).c.space.in_(spaces)
    )


def replay_erasures(tx: SpaceTransaction, newer_session: Session) -> bool:
    """Erase from an old copy of a space what `newer_session` has forgotten.

    Return True if anything was erased.
    """
    tombstone_table = get_table(ForgetMark)
    # A chat that was moved after the copy was made is forgotten in the space that it was moved to.
    newer_spaces = [tx.space, *moves.find_moved_turns(tx.session, tx.space, newer_session)]
    newer_tombstones = (
        newer_session.connection()
        .execute(tombstone_table.select().where(tombstone_table.c.space.in_(newer_spaces)))
        .mappings()
    )
    erased_memos = select(Memo.id).where(Memo.space == tx.space, Memo.ended == RetirementReason.ERASED)
    if rows := [{**row, "space": tx.space} for row in newer_tombstones]:
        tx.execute(build_upsert(tx.session, ForgetMark).on_conflict_do_nothing(), rows)
    elif not newer_session.exec(erased_memos.limit(1)).first() and not any(
        chat_names.is_untitled(chat)
        for name in newer_spaces
        for chat in chat_names.list_chat_names(newer_session, name)
    ):
        return False
    selection = ErasureSet()
    # Compare timestamps as well as ids, because the copy may come from another installation.
    for chunk in iter_chunks(list_turn_ids(tx.session, tx.space)):
        newer_turns = {turn.id: turn for turn in stream_message_texts(newer_session, chunk)}
        changed_turns = []
        for old_turn in stream_message_texts(tx.session, chunk):
            if (new_turn := newer_turns.get(old_turn.id)) == old_turn:
                continue
            new_turn = new_turn if new_turn and new_turn.said_at == old_turn.said_at else None
            if new_turn and new_turn.chat != old_turn.chat and chat_names.is_untitled(new_turn.chat):
                selection.chat_names.add(old_turn.chat)
            if old_turn.state == TurnState.ERASED:
                continue
            if new_turn and new_turn.state == TurnState.ERASED:
                selection.turns[old_turn.id] = "was forgotten"
            elif not new_turn or new_turn.digest != old_turn.digest:
                changed_turns.append(old_turn)
            elif old_turn.hidden_content and not new_turn.hidden_content and old_turn.text:
                selection.trimmed_turns[old_turn.id] = "was forgotten"
        selection.turns |= find_tombstoned(tx.session, tx.space, changed_turns, ()).turns
    newer_memos = {
        (memo_id, created_at): (ended, text)
        for memo_id, created_at, ended, text in texts.stream_rows(
            newer_session, _select_memo_versions(*newer_spaces)
        )
    }
    old_memos = list(texts.stream_rows(tx.session, _select_memo_versions(tx.space)))
    for memo_id, created_at, ended, text in old_memos:
        if ended != RetirementReason.ERASED and (newer_memo := newer_memos.get((memo_id, created_at))):
            if newer_memo[0] == RetirementReason.ERASED:
                selection.memos[memo_id] = "was forgotten"
            elif newer_memo[1] == text:
                selection.preserved_memo_ids.add(memo_id)
    changed_memos = memos.load_memos(
        tx.session, (m.id for m in old_memos if m.id not in selection.preserved_memo_ids)
    )
    selection.memos |= find_tombstoned(tx.session, tx.space, (), changed_memos.values()).memos
    facts = texts.list_unerased_memos(tx.session, tx.space, [MemoKind.FACT])
    selection.cues = find_tombstoned(tx.session, tx.space, (), (f for f in facts if f.data.get("cues"))).cues
    if selection:
        erase_selection(tx, selection, add_tombstones=False)
    return bool(selection)
