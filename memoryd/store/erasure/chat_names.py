"""Erasure of chat names. Forgotten messages remain blocked after their chat is renamed."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.text import hash_text
from memoryd.core.types import DEFAULT_CHAT, MemoKind, TurnState
from memoryd.store.database import SpaceTransaction
from memoryd.store.messages.window import FORKS_SOURCE
from memoryd.store.system import state
from memoryd.store.tables import Memo, MessageChange, MessageRow, SourceChat, Turn, get_table

UNTITLED_PREFIX = "untitled "  # followed by a number, replaces an erased chat name
is_untitled = re.compile(rf"{UNTITLED_PREFIX}\d+").fullmatch

_turns, _messages, _changes = get_table(Turn), get_table(MessageRow), get_table(MessageChange)
_memos, _source_chats = get_table(Memo), get_table(SourceChat)


def get_erased_chat_alias(chat: str) -> str:
    """Return the name that a caller-named `chat` gets once emptied.

    Its forgotten ids are looked up under it.
    """
    return f"{UNTITLED_PREFIX}{int(hash_text(chat)[:12], 16)}"


def list_chat_names(session: Session, space: str) -> list[str]:
    """Return the names of all chats in `space`, including emptied ones."""
    return sorted(session.exec(select(Turn.chat).where(Turn.space == space).distinct()))


def _is_emptied(session: Session, space: str, chat: str, turn_ids_to_erase: Collection[int] = ()) -> bool:
    remaining_query = select(Turn.id).where(
        Turn.space == space,
        Turn.chat == chat,
        col(Turn.state).not_in((TurnState.ERASED, TurnState.RETRACTED)),
    )
    return all(
        turn_id in turn_ids_to_erase
        for turn_id in session.exec(remaining_query.limit(len(turn_ids_to_erase) + 1))
    )


def _list_source_chats(session: Session, space: str, names: Collection[str]) -> list[SourceChat]:
    query = select(SourceChat).where(SourceChat.space == space, SourceChat.source != FORKS_SOURCE)
    return [record for record in session.exec(query) if record.chat in names]


def find_erasable_names(
    session: Session, space: str, names: Collection[str], turn_ids_to_erase: Collection[int] = ()
) -> set[str]:
    """Return the chat `names` that can be erased once `turn_ids_to_erase` are.

    A source's chat can always be renamed, because its `SourceChat` maps a rescan to the new name. Any other
    name is the caller's only key for editing messages, so it is kept while the chat has any.
    """
    source_chat_names = {record.chat for record in _list_source_chats(session, space, names)}
    return {
        name
        for name in names
        if name != DEFAULT_CHAT
        and not is_untitled(name)
        and (name in source_chat_names or _is_emptied(session, space, name, turn_ids_to_erase))
    }


def list_file_names(session: Session, space: str) -> list[str]:
    """Return the file names of the SillyTavern chats that were read into `space`."""
    source_chats = session.exec(select(SourceChat).where(SourceChat.space == space))
    return [record.key.split("/", 2)[-1] for record in source_chats if _is_file_source(record)]


def _is_file_source(record: SourceChat) -> bool:
    return "opening" in record.data


def erase_chat_names(
    tx: SpaceTransaction, requested_names: Collection[str], affected_names: Iterable[str]
) -> None:
    """Rename the erasable chats in `requested_names` and the now empty chats in `affected_names`."""
    emptied_names = {
        name for name in {*requested_names, *affected_names} if _is_emptied(tx.session, tx.space, name)
    }
    for record in _list_source_chats(tx.session, tx.space, emptied_names) if emptied_names else ():
        _erase_file_name(tx, record)
    candidate_names = {*requested_names, *emptied_names}
    erasable_names = find_erasable_names(tx.session, tx.space, candidate_names) if candidate_names else ()
    for name in sorted(erasable_names):
        _rename_chat(tx, name)


def _build_untitled_name(tx: SpaceTransaction, chat: str) -> str | None:
    result = tx.execute(
        sa.select(sa.func.min(_turns.c.id)).where(_turns.c.space == tx.space, _turns.c.chat == chat)
    )
    return f"{UNTITLED_PREFIX}{first_turn_id}" if (first_turn_id := result.scalar()) else None


def _erase_file_name(tx: SpaceTransaction, record: SourceChat) -> None:
    """Erase the name of a deleted file from `record`. If the file reappears, it is matched by content."""
    path = record.data.get("path")
    if _is_file_source(record) and not (path and Path(path).exists()):
        account, character_or_group, _ = record.key.split("/", 2)
        record.key = f"{account}/{character_or_group}/{_build_untitled_name(tx, record.chat) or record.chat}"
        record.data = record.data | {"path": None, "stamp": None}


def _rename_chat(tx: SpaceTransaction, old_name: str) -> None:
    has_source_chat = bool(_list_source_chats(tx.session, tx.space, [old_name]))
    new_name = _build_untitled_name(tx, old_name) if has_source_chat else get_erased_chat_alias(old_name)
    if not new_name:
        return
    turn_ids_query = sa.select(_turns.c.id).where(_turns.c.space == tx.space, _turns.c.chat == old_name)
    last_change_id = tx.execute(sa.select(sa.func.max(_changes.c.id))).scalar() or 0
    tx.execute(sa.update(_messages).where(_messages.c.id.in_(turn_ids_query)).values(chat=new_name))
    tx.execute(
        sa.delete(_changes).where(_changes.c.id > last_change_id, _changes.c.message_id.in_(turn_ids_query))
    )
    for chat_table in (_turns, _source_chats):
        tx.execute(
            sa.update(chat_table)
            .where(chat_table.c.space == tx.space, chat_table.c.chat == old_name)
            .values(chat=new_name)
        )
    summary_conditions = (
        _memos.c.space == tx.space,
        _memos.c.kind.in_((MemoKind.SUMMARY, MemoKind.RECAP)),
        _memos.c.subject == old_name,
    )
    tx.execute(sa.update(_memos).where(*summary_conditions).values(subject=new_name, subject_key=new_name))
    for branch, fork in state.get_forks(tx.session).items():
        if (branch, fork.chat) == (tx.space, old_name):
            state.set_fork(tx.session, branch, replace(fork, chat=new_name))
        if (fork.parent, fork.parent_chat) == (tx.space, old_name):
            state.set_fork(tx.session, branch, replace(fork, parent_chat=new_name))


def get_replacement_name(session: Session, source: str, key: str) -> str | None:
    """Return the stored name of a source's chat if its original name was erased, else None."""
    record = session.get(SourceChat, (source, key))
    return record.chat if record and is_untitled(record.chat) else None
