"""Queries on the columns of a message other than its content."""

from collections.abc import Callable, Iterator

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.types import TurnState
from memoryd.store.database import iter_chunks
from memoryd.store.erasure.texts import stream_rows
from memoryd.store.messages import rows
from memoryd.store.messages.rows import cast_to_raw
from memoryd.store.tables import MessageRow, Turn, get_table

_turns, _messages = get_table(Turn), get_table(MessageRow)


def find_turns_by_speaker(session: Session, space: str, is_match: Callable[[str], bool]) -> Iterator[int]:
    """Yield the ids of the turns, in any state, whose speaker name satisfies `is_match`."""
    names = session.exec(select(Turn.name).where(Turn.space == space).distinct()).all()
    for chunk in iter_chunks(name for name in names if name and is_match(name)):
        yield from session.exec(select(Turn.id).where(Turn.space == space, col(Turn.name).in_(chunk))).all()


def find_unreadable_turns(session: Session, space: str, is_match: Callable[[str], bool]) -> Iterator[int]:
    """Yield the ids of unreadable `message` rows with a column that satisfies `is_match`.

    `turn` lacks the values.
    """
    columns = (
        cast_to_raw(session, column)
        for column in _messages.c["chat", "role", "name", "created_at", "audience"]
    )
    query = sa.select(_turns.c.id, *columns).join_from(_turns, _messages, _messages.c.id == _turns.c.id)
    query = query.where(_turns.c.space == space, _turns.c.state == TurnState.UNREADABLE)
    for turn_id, *values in stream_rows(session, query):
        if any(is_match(rows.decode_value(value) or "") for value in values if value):
            yield turn_id


def list_external_ids(session: Session, space: str) -> Iterator[str]:
    query = sa.select(_turns.c.external_id).where(_turns.c.space == space, _turns.c.external_id.is_not(None))
    return (external_id for (external_id,) in stream_rows(session, query))
