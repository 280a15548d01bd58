"""Queries that match a request's window of messages to a stored chat."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, cast

import sqlalchemy as sa
from sqlmodel import Session

from memoryd.core.text import hash_text
from memoryd.core.types import Role, TurnState
from memoryd.store.database import SpaceTransaction, iter_chunks
from memoryd.store.messages import turns
from memoryd.store.source_chat_data import SourceChatData
from memoryd.store.tables import SourceChat, Turn, get_table

FORKS_SOURCE = "proxy:forks"
_RECURRING_NOTES_CHAT = ""  # not a valid chat name; its fork record lists the recurring notes
_MAX_TURNS_PER_DIGEST = 8  # "ok" may be in every chat
_turns = get_table(Turn)
# The recorder sets `said_at` of a live turn to its `arrived_at`, and an edit updates only `arrived_at`.
_IS_EDITED = ~_turns.c.backlog & (_turns.c.arrived_at > _turns.c.said_at + 0.001)


class TurnNode(NamedTuple):
    """A turn without its text. A rewound chat is a tree, so `parent` is the id of the preceding turn."""

    id: int
    role: str
    digest: str
    said_at: float
    parent: int | None
    is_edited: bool = False  # its row changed after it was recorded


def find_chats_by_digests(session: Session, space: str, digests: Iterable[str], limit: int) -> list[str]:
    """Return the `limit` chats that contain the most `digests`; ties go to the chat with the newest match."""
    matches_by_chat: dict[str, dict[str, int]] = defaultdict(dict)
    recency_rank = sa.func.row_number().over(partition_by=_turns.c.digest, order_by=_turns.c.id.desc())
    for chunk in iter_chunks(set(digests)):
        ranked_turns = (
            sa.select(_turns.c.id, recency_rank.label("age"))
            .where(_turns.c.space == space, _turns.c.digest.in_(chunk))
            .subquery()
        )
        newest_ids = sa.select(ranked_turns.c.id).where(ranked_turns.c.age <= _MAX_TURNS_PER_DIGEST)
        query = sa.select(_turns.c.chat, _turns.c.digest, _turns.c.id).where(_turns.c.id.in_(newest_ids))
        for chat, text_digest, turn_id in session.connection().execute(query.order_by(_turns.c.id)):
            matches_by_chat[chat][text_digest] = turn_id
    return sorted(
        matches_by_chat,
        key=lambda chat: (len(matches_by_chat[chat]), max(matches_by_chat[chat].values())),
        reverse=True,
    )[:limit]


def find_stored_digests(session: Session, space: str, digests: Iterable[str]) -> set[str]:
    query = sa.select(_turns.c.digest).where(_turns.c.space == space).distinct()
    results = (
        session.connection().execute(query.where(_turns.c.digest.in_(chunk)))
        for chunk in iter_chunks(digests)
    )
    return {text_digest for result in results for text_digest in result.scalars()}


def list_retracted_replies(session: Session, space: str, chat: str, since: float) -> list[int]:
    """Return the ids of the retracted assistant turns of `chat` whose `said_at` is at least `since`."""
    query = sa.select(_turns.c.id).where(
        _turns.c.space == space,
        _turns.c.chat == chat,
        _turns.c.said_at >= since,
        _turns.c.role == Role.ASSISTANT,
        _turns.c.state == TurnState.RETRACTED,
    )
    return list(session.connection().execute(query).scalars())


def list_recent_replies(session: Session, space: str, limit: int) -> list[str]:
    query = sa.select(_turns.c.text).where(
        _turns.c.space == space, _turns.c.role == Role.ASSISTANT, _turns.c.state.in_(turns.VISIBLE_STATES)
    )
    return list(session.connection().execute(query.order_by(_turns.c.revision.desc()).limit(limit)).scalars())


def _build_forks_key(space: str, chat: str) -> tuple[str, str]:
    return FORKS_SOURCE, hash_text(f"{space}\0{chat}")


def _get_parent_ids(record: SourceChat) -> dict[str, int | None]:
    """Return the data of a `FORKS_SOURCE` record, which maps a turn id to its parent's id."""
    return cast(dict[str, int | None], record.data)


def list_turn_nodes(session: Session, space: str, chat: str, limit: int) -> list[TurnNode]:
    """Return the last `limit` turns of `chat`, oldest first."""
    query = (
        sa.select(_turns.c.id, _turns.c.role, _turns.c.digest, _turns.c.said_at, _IS_EDITED)
        .where(_turns.c.space == space, _turns.c.chat == chat, _turns.c.state.in_(turns.VISIBLE_STATES))
        .order_by(_turns.c.said_at.desc(), _turns.c.id.desc())
        .limit(limit)
    )
    record = session.get(SourceChat, _build_forks_key(space, chat))
    forks = _get_parent_ids(record) if record else {}
    nodes: list[TurnNode] = []
    for turn_id, role, text_digest, said_at, is_edited in reversed(session.connection().execute(query).all()):
        parent = forks.get(str(turn_id), nodes[-1].id if nodes else None)
        nodes.append(TurnNode(turn_id, role, text_digest, said_at, parent, bool(is_edited)))
    return nodes


def record_fork(tx: SpaceTransaction, chat: str, turn_id: int, parent: int) -> None:
    """Record that `turn_id` follows `parent` instead of the turn stored before it."""
    source, key = _build_forks_key(tx.space, chat)
    record = tx.session.get(SourceChat, (source, key))
    record = record or SourceChat(source=source, key=key, space=tx.space, chat=chat)
    record.data = cast(SourceChatData, _get_parent_ids(record) | {str(turn_id): parent})
    tx.session.add(record)


def get_recurring_notes(session: Session, space: str) -> dict[int, str]:
    """Map turn id to digest for each turn identified as a note that the frontend repeats."""
    if not (record := session.get(SourceChat, _build_forks_key(space, _RECURRING_NOTES_CHAT))):
        return {}
    turns_by_id = turns.load_turns(session, filter(None, _get_parent_ids(record).values()))
    return {turn.id: turn.digest for turn in turns_by_id.values()}


def add_recurring_note(tx: SpaceTransaction, turn_id: int) -> None:
    record_fork(tx, _RECURRING_NOTES_CHAT, turn_id, turn_id)
