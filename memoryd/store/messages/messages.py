"""memoryd's own writes to the `message` table."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import batched
from typing import Any

import sqlalchemy as sa
from sqlmodel import select

from memoryd.core.audience import encode_audience
from memoryd.core.errors import NotFoundError
from memoryd.core.input_checks import validate_label, validate_message
from memoryd.core.parsing import parse_role
from memoryd.core.text import sanitize_text
from memoryd.core.types import ExtractionState, Message, TurnState
from memoryd.store.database import SpaceTransaction, build_upsert
from memoryd.store.erasure import chat_names, tombstones
from memoryd.store.messages import turns
from memoryd.store.messages.ingestion import ingest_pending_deletes, ingest_rows
from memoryd.store.tables import MessageRow, SourceChat, Turn, get_table

_BATCH_SIZE = 1000
_messages = get_table(MessageRow)


def add_messages(
    tx: SpaceTransaction, chat: str, messages: Sequence[Message], is_backfill: bool = False
) -> list[int | None]:
    """Store `messages` and return their ids, with None for forgotten ones.

    An `external_id` that already exists in `chat` edits that message. If `is_backfill` is set, the messages
    are not sent to an LLM until the user approves a cost estimate.
    """
    validate_label("space", tx.space)
    validate_label("chat", chat)
    return [
        message_id
        for batch in batched(messages, _BATCH_SIZE)
        for message_id in _add_batch(tx, chat, batch, is_backfill)
    ]


def _add_batch(
    tx: SpaceTransaction, chat: str, messages: Sequence[Message], is_backfill: bool
) -> list[int | None]:
    forgotten_indexes = _validate_and_find_forgotten(tx, messages)
    turns_by_external_id = _find_turns_by_external_ids(
        tx, chat, {message.external_id for message in messages if message.external_id}
    )
    ids_by_key: dict[str | int, int] = {
        i: t.id for i, t in turns_by_external_id.items() if t.state != TurnState.ERASED
    }
    for index, message in enumerate(messages):
        # Reject an edit of a forgotten message, but accept a new message that reuses its id.
        if (turn := turns_by_external_id.get(message.external_id or "")) and turn.state == TurnState.ERASED:
            said_at = message.created_at.timestamp() if message.created_at else turn.said_at
            forgotten_indexes |= {index} if abs(said_at - turn.said_at) < 0.001 else set()
    # An id that occurs twice in one call is an edit too, so its last version is stored.
    keys = [message.external_id or index for index, message in enumerate(messages)]
    accepted_messages = {
        key: messages[index] for index, key in enumerate(keys) if index not in forgotten_indexes
    }
    edit_messages(
        tx,
        {ids_by_key[key]: message for key, message in accepted_messages.items() if key in ids_by_key},
        is_backfill,
    )
    now = datetime.fromtimestamp(tx.now, UTC)
    new_rows = {
        key: _build_row(tx, chat, message, now)
        for key, message in accepted_messages.items()
        if key not in ids_by_key
    }
    if new_rows:
        insert = sa.insert(_messages).returning(_messages.c.id, sort_by_parameter_order=True)
        ids = tx.execute(insert, list(new_rows.values())).scalars().all()
        ingest_rows(tx, ids, is_backfill)
        ids_by_key.update(zip(new_rows, ids, strict=True))
    return [None if index in forgotten_indexes else ids_by_key[key] for index, key in enumerate(keys)]


def _find_turns_by_external_ids(
    tx: SpaceTransaction, chat: str, external_ids: set[str]
) -> dict[str, sa.Row[Any]]:
    """Map each of `external_ids` to its newest turn in `chat`."""
    if not external_ids:
        return {}
    columns = get_table(Turn).c
    query = sa.select(columns.id, columns.external_id, columns.state, columns.said_at)
    query = query.where(columns.space == tx.space, columns.external_id.in_(external_ids))
    in_chat = (columns.chat == chat) | (columns.state == TurnState.ERASED)
    rows = tx.execute(query.where(columns.chat.in_((chat, chat_names.get_erased_chat_alias(chat))), in_chat))
    return {row.external_id: row for row in sorted(rows)}


def _validate_and_find_forgotten(tx: SpaceTransaction, messages: Sequence[Message]) -> set[int]:
    """Validate `messages` and return the indexes of those that match a tombstone."""
    for message in messages:
        validate_message(message)
    keys = [
        tombstones.build_tombstone_key(m, m.created_at.timestamp() if m.created_at else tx.now)
        for m in messages
    ]
    return tombstones.find_forgotten_indexes(tx.session, tx.space, keys)


def _build_row(
    tx: SpaceTransaction, chat: str, message: Message, default_time: datetime | None
) -> dict[str, Any]:
    created_at = message.created_at or default_time
    return {
        "space": tx.space,
        "chat": chat,
        "role": parse_role(message.role).value,
        "name": message.name,
        "content": sanitize_text(message.content),
        "external_id": message.external_id,
        "audience": encode_audience(message.audience),
        "created_at": created_at.isoformat() if created_at else None,
    }


def edit_messages(
    tx: SpaceTransaction, messages_by_id: Mapping[int, Message], is_backfill: bool = False
) -> None:
    """Replace messages by turn id. A missing time, name, id or audience keeps its stored value."""
    for batch in batched(messages_by_id, _BATCH_SIZE):
        ingest_pending_deletes(tx, batch)
        stored_turns = turns.load_turns(tx.session, batch)
        forgotten_ids = {
            batch[index]
            for index in _validate_and_find_forgotten(tx, [messages_by_id[turn_id] for turn_id in batch])
        }
        retract_messages(tx, forgotten_ids)
        rows = []
        for turn in (stored_turns[turn_id] for turn_id in batch if turn_id not in forgotten_ids):
            row = _build_row(tx, turn.chat, messages_by_id[turn.id], None)
            row["external_id"] = row["external_id"] or turn.external_id
            row["audience"] = row["audience"] or turn.audience
            row["name"] = row["name"] or (turn.name if row["role"] == turn.role else None)
            rows.append(row | {"id": turn.id, "fact_processed": turn.work == ExtractionState.DONE})
        if rows:
            insert = build_upsert(tx.session, MessageRow)
            # A trigger accepts the reinsertion of a pruned row only with its original text.
            original_rows = [row | {"content": stored_turns[row["id"]].text} for row in rows]
            tx.execute(insert.on_conflict_do_nothing(), original_rows)
            changes = {
                name: insert.excluded[name] for name in ("role", "name", "content", "external_id", "audience")
            }
            created_at = sa.func.coalesce(insert.excluded.created_at, _messages.c.created_at)
            tx.execute(
                insert.on_conflict_do_update(
                    index_elements=["id"], set_=changes | {"created_at": created_at}
                ),
                rows,
            )
            ingest_rows(tx, [row["id"] for row in rows], is_backfill)


def retract_messages(tx: SpaceTransaction, ids: Iterable[int]) -> None:
    """Delete the messages with `ids`, at any position in their chat, and withdraw their derived memos."""
    for batch in batched(ids, _BATCH_SIZE):
        stored_turns = turns.load_turns(tx.session, batch).values()
        retracted_turns = [
            turn for turn in stored_turns if turn.space == tx.space and turn.state != TurnState.ERASED
        ]
        turns.retract_turns(tx, retracted_turns)
        delete_rows(tx, [turn.id for turn in retracted_turns])


def delete_rows(tx: SpaceTransaction, ids: Iterable[int]) -> None:
    """Delete the `message` rows with `ids`. The text of their turns must already be cleared."""
    for batch in batched(ids, _BATCH_SIZE):
        tx.execute(sa.delete(_messages).where(_messages.c.id.in_(batch)))
        ingest_rows(tx, batch)


def move_chat(tx: SpaceTransaction, chat: str, space: str) -> int:
    """Move `chat` and the memos derived from it to `space`. Return its message count."""
    validate_label("space", space)
    chat_turns = tx.session.exec(select(Turn).where(Turn.space == tx.space, Turn.chat == chat)).all()
    if not chat_turns:
        raise NotFoundError(f"The space {tx.space!r} has no chat {chat!r}.")
    if space != tx.space:
        target = turns.move_turns(tx, chat_turns, space)
        for batch in batched((turn.id for turn in chat_turns), _BATCH_SIZE):
            tx.execute(sa.update(_messages).where(_messages.c.id.in_(batch)).values(space=space))
            ingest_rows(
                target, [turn_id for turn_id in batch if not tx.session.get_one(Turn, turn_id).pruned]
            )
        source_table = get_table(SourceChat)
        tx.execute(
            sa.update(source_table)
            .where(source_table.c.space == tx.space, source_table.c.chat == chat)
            .values(space=space)
        )
    return sum(turn.state in turns.VISIBLE_STATES for turn in chat_turns)
