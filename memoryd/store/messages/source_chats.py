"""The mapping from each source's chats to stored chats, and the queries that synchronization needs."""

from collections.abc import Collection, Iterable, Sequence
from itertools import count
from typing import NamedTuple, Unpack

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core import limits
from memoryd.core.text import truncate_text
from memoryd.core.types import ExtractionState, MemoKind, TurnState
from memoryd.store.database import SpaceTransaction, iter_chunks
from memoryd.store.messages import turns
from memoryd.store.source_chat_data import SourceChatData
from memoryd.store.system import spaces, state
from memoryd.store.tables import Memo, MessageRow, SourceChat, Space, Turn, get_table

_turns = get_table(Turn)


class TurnMetadata(NamedTuple):
    """A turn without its text."""

    id: int
    role: str
    digest: str
    external_id: str | None
    said_at: float
    work: str
    audience: str | None


def get_source_chat(session: Session, source: str, key: str) -> SourceChat | None:
    return session.get(SourceChat, (source, key), populate_existing=True)


def list_source_chats(session: Session, source: str) -> Sequence[SourceChat]:
    return session.exec(select(SourceChat).where(SourceChat.source == source).order_by(SourceChat.key)).all()


def find_by_key_prefix(
    session: Session, source: str, prefix: str, **any_of: str | None
) -> Sequence[SourceChat]:
    """Return the records whose key starts with `prefix`.

    With `any_of`, only those whose data matches one item.
    """
    query = select(SourceChat).where(
        SourceChat.source == source, col(SourceChat.key).startswith(prefix, autoescape=True)
    )
    if any_of:
        data = get_table(SourceChat).c.data
        query = query.where(
            sa.or_(sa.false(), *(data[name].as_string() == value for name, value in any_of.items() if value))
        )
    # SQLite's LIKE ignores case.
    return [
        record for record in session.exec(query.order_by(SourceChat.key)) if record.key.startswith(prefix)
    ]


def update_source_chat(session: Session, record: SourceChat, **data: Unpack[SourceChatData]) -> None:
    """Merge `data` into `record.data` and store `record`."""
    record.data = record.data | data
    session.add(record)


def save_source_chat(session: Session, record: SourceChat) -> None:
    """Insert `record`, or replace the row that has its source and key."""
    session.merge(record)


def change_key(session: Session, record: SourceChat, key: str) -> None:
    """Store `record` under `key` at once, so that its old key can be reused in the same transaction."""
    record.key = key
    session.add(record)
    session.flush()


def list_turn_metadata(
    session: Session, space: str, chat: str, external_ids: Collection[str] | None = None
) -> list[TurnMetadata]:
    """Return the visible turns of `chat` in order; with `external_ids`, only those turns."""
    query = sa.select(*(_turns.c[name] for name in TurnMetadata._fields)).where(
        _turns.c.space == space, _turns.c.chat == chat, _turns.c.state.in_(turns.VISIBLE_STATES)
    )
    query = query if external_ids is None else query.where(_turns.c.external_id.in_(external_ids))
    session.flush()
    return [TurnMetadata(*row) for row in session.connection().execute(query.order_by(*turns.CHAT_ORDER))]


def find_unextracted_messages(session: Session, space: str) -> set[tuple[str, str | None]]:
    """Return (chat, external id) for each pending, held or failed turn in `space`."""
    is_unextracted = col(Turn.work).in_(
        (ExtractionState.PENDING, ExtractionState.HELD, ExtractionState.FAILED)
    )
    return set(session.exec(select(Turn.chat, Turn.external_id).where(is_unextracted, Turn.space == space)))


def list_erased_turns(session: Session, space: str, chat: str) -> Sequence[tuple[str, float]]:
    """Return (role, said_at) for each erased turn in `chat`. An erased turn has no text to compare."""
    query = select(Turn.role, Turn.said_at).where(Turn.space == space, Turn.chat == chat)
    return session.exec(query.where(Turn.state == TurnState.ERASED)).all()


def generate_numbered_names(name: str) -> Iterable[str]:
    """Yield `name`, then "name (2)", "name (3)" and so on."""
    name = truncate_text(name, limits.NAME_CHARS - 10)
    return (name if number == 1 else f"{name} ({number})" for number in count(1))


def find_unused_chat_name(session: Session, space: str, name: str) -> str:
    def is_used(chat: str) -> bool:
        queries = (
            select(Turn.chat).where(Turn.space == space, Turn.chat == chat),
            select(SourceChat.chat).where(SourceChat.space == space, SourceChat.chat == chat),
        )
        return any(session.exec(query.limit(1)).first() for query in queries)

    return next(chat for chat in generate_numbered_names(name) if not is_used(chat))


def find_unused_space_name(session: Session, name: str) -> str:
    return next(space for space in generate_numbered_names(name) if session.get(Space, space) is None)


def claim_recorder(tx: SpaceTransaction, requested_recorder: str) -> str:
    """Return the space's recorder, first setting it to `requested_recorder` if it has none."""
    if recorder := spaces.get_space(tx.session, tx.space).recorder:
        return recorder
    tx.update_space(recorder=requested_recorder)
    return requested_recorder


def clear_external_ids(tx: SpaceTransaction, turn_ids: Iterable[int]) -> None:
    """Clear the external ids of `turn_ids`, after their source has reused those ids for new messages."""
    for chunk in iter_chunks(turn_ids):
        tx.execute(
            sa.update(_turns).where(_turns.c.id.in_(chunk)).values(external_id=None, revision=tx.revision)
        )
        tx.execute(
            sa.update(get_table(MessageRow))
            .where(get_table(MessageRow).c.id.in_(chunk))
            .values(external_id=None)
        )


def skip_extraction(tx: SpaceTransaction, turn_ids: Iterable[int], extractor: str | None) -> None:
    """Mark the live turns in `turn_ids` as already extracted by `extractor`."""
    for chunk in iter_chunks(turn_ids):
        rows = sa.update(_turns).where(_turns.c.id.in_(chunk), _turns.c.state == TurnState.LIVE)
        tx.execute(rows.values(work=ExtractionState.DONE, extractor=extractor))
        turns.set_processed(tx, chunk, True)


def reserve_undated_range(session: Session, duration_seconds: float) -> float:
    """Reserve `duration_seconds` of timestamps for undated history and return the first.

    The range follows all earlier undated history and precedes every dated message.
    """
    start = state.UNDATED_CLOCK.get_value(session) or 1.0
    state.UNDATED_CLOCK.set_value(session, "", start + duration_seconds + 1)
    return start


def list_fact_texts(session: Session, space: str) -> Sequence[tuple[str, str]]:
    """Return (subject key, text) of all facts.

    Retired ones are included, so that a reimport restores none of them.
    """
    return session.exec(
        select(Memo.subject_key, Memo.text).where(Memo.space == space, Memo.kind == MemoKind.FACT)
    ).all()


def get_watch_state(session: Session, source: str) -> tuple[float, bool] | None:
    """Return when `source` was first seen and whether it has been read completely, or None if it is new."""
    value = state.WATCHED_SOURCES.get_value(session, source)
    return (value["since"], value["read"]) if value else None


def set_watch_state(session: Session, source: str, first_seen_at: float, is_fully_read: bool) -> None:
    state.WATCHED_SOURCES.set_value(session, source, {"since": first_seen_at, "read": is_fully_read})
