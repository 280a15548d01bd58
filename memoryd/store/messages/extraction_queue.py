"""The queue of turns that await extraction."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.types import ExtractionState, MemoOrigin, TurnState
from memoryd.store.database import SpaceTransaction, iter_chunks
from memoryd.store.messages import turns
from memoryd.store.tables import MessageRow, Space, Turn, get_table

_turns, _messages = get_table(Turn), get_table(MessageRow)

_LONG_TEXT_BYTES = 2000

SpaceFilter = Collection[str] | None  # None selects all spaces
TurnFilter = sa.ColumnElement[bool]


class QueuedChat(NamedTuple):
    """A summary of either the new or the backlog turns that are queued in one chat."""

    space: str
    chat: str
    backlog: bool
    first_said_at: float
    last_arrived_at: float
    char_count: int


class TurnSize(NamedTuple):
    space: str
    chat: str
    role: str
    name: str | None
    frame: str  # of the space
    char_count: int
    byte_count: int
    long_text: str | None  # loaded only above `_LONG_TEXT_BYTES`, where extraction may skip much of it


def _match_spaces(spaces: SpaceFilter) -> sa.ColumnElement[bool]:
    return sa.true() if spaces is None else _turns.c.space.in_(spaces)


def list_queued_chats(
    session: Session, states: Collection[ExtractionState], spaces: SpaceFilter = None
) -> list[QueuedChat]:
    """Return the chats that have turns in one of `states`, ordered by their oldest such turn."""
    group_columns = (_turns.c.space, _turns.c.chat, _turns.c.backlog)
    char_count = sa.func.sum(sa.func.length(_turns.c.text))
    query = sa.select(
        *group_columns, sa.func.min(_turns.c.said_at), sa.func.max(_turns.c.arrived_at), char_count
    )
    rows = session.connection().execute(
        query.where(_turns.c.work.in_(states), _match_spaces(spaces)).group_by(*group_columns)
    )
    return sorted((QueuedChat(*row) for row in rows), key=lambda chat: chat.first_said_at)


def list_next_turns(
    session: Session, chat: QueuedChat, states: Collection[ExtractionState], limit: int
) -> list[Turn]:
    query = select(Turn).where(Turn.space == chat.space, Turn.chat == chat.chat, Turn.backlog == chat.backlog)
    # One query per state, because only then does the index provide the order.
    results = (
        session.exec(query.where(Turn.work == state).order_by(*turns.CHAT_ORDER).limit(limit))
        for state in states
    )
    return sorted((turn for result in results for turn in result), key=lambda t: (t.said_at, t.id))[:limit]


def mark_extracted(tx: SpaceTransaction, extracted_turns: Sequence[Turn], extractor: MemoOrigin) -> None:
    for turn in extracted_turns:
        turn.work, turn.extractor, turn.owes, turn.problem = ExtractionState.DONE, extractor, None, None
    turns.set_processed(tx, (turn.id for turn in extracted_turns), True)


def list_failed_turns(session: Session, spaces: SpaceFilter = None, limit: int = 100) -> Sequence[Turn]:
    query = select(Turn).where(Turn.work == ExtractionState.FAILED, _match_spaces(spaces))
    return session.exec(query.order_by(col(Turn.id).desc()).limit(limit)).all()


def count_by_state(session: Session, spaces: SpaceFilter = None) -> dict[str, int]:
    """Count all messages and the pending, held and failed ones. `pending` includes `held`."""

    def count_turns(*conditions: sa.ColumnElement[bool]) -> int:
        return (
            session.connection()
            .execute(sa.select(sa.func.count()).select_from(_turns).where(_match_spaces(spaces), *conditions))
            .scalar_one()
        )

    held_count = count_turns(_turns.c.work == ExtractionState.HELD)
    # Retracted and erased turns have an empty digest, which the (space, digest) index finds quickly.
    blank_conditions = _turns.c.space.in_(sa.select(get_table(Space).c.name)), _turns.c.digest == ""
    return {
        "messages": count_turns()
        - count_turns(*blank_conditions, _turns.c.state.in_([TurnState.RETRACTED, TurnState.ERASED])),
        "pending": count_turns(_turns.c.work == ExtractionState.PENDING) + held_count,
        "held": held_count,
        "failed": count_turns(_turns.c.work == ExtractionState.FAILED),
    }


IS_HELD = _turns.c.work == ExtractionState.HELD
IS_FAILED = (_turns.c.work == ExtractionState.FAILED) & (_turns.c.state == TurnState.LIVE)
IS_EXTRACTED = (_turns.c.work == ExtractionState.DONE) & (_turns.c.state == TurnState.LIVE)
IS_EXTRACTED_BY_BUILTIN = IS_EXTRACTED & (_turns.c.extractor == MemoOrigin.BUILTIN)


def build_id_filters(turn_ids: Collection[int] | None) -> list[sa.ColumnElement[bool]]:
    """Return conditions that together select `turn_ids`, each short enough for one query.

    None selects all.
    """
    return (
        [sa.true()]
        if turn_ids is None
        else [_turns.c.id.in_(chunk) for chunk in iter_chunks(sorted(turn_ids))]
    )


def match_period(since: float | None, until: float | None) -> sa.ColumnElement[bool]:
    """Return the condition that a turn was sent from `since` to `until`. None leaves that end open."""
    return sa.and_(
        sa.true() if since is None else _turns.c.said_at >= since,
        sa.true() if until is None else _turns.c.said_at <= until,
    )


def stream_turn_sizes(
    session: Session, condition: sa.ColumnElement[bool], spaces: SpaceFilter
) -> Iterator[TurnSize]:
    """Yield the size of each turn that matches `condition` and `spaces`, in id order."""
    byte_count: Any = sa.func.octet_length(_turns.c.text)
    if session.get_bind().dialect.name == "sqlite":
        byte_count = sa.func.length(sa.cast(_turns.c.text, sa.LargeBinary))
    space_table = get_table(Space)
    query = (
        sa.select(
            *_turns.c["space", "chat", "role", "name"],
            space_table.c.frame,
            sa.func.length(_turns.c.text),
            byte_count,
            sa.case((byte_count > _LONG_TEXT_BYTES, _turns.c.text)),
        )
        .join_from(_turns, space_table, space_table.c.name == _turns.c.space)
        .where(condition, _match_spaces(spaces))
        .order_by(_turns.c.id)
    )
    with session.connection().execute(query, execution_options={"yield_per": 100}) as rows:
        yield from map(TurnSize._make, rows)


def release_turns(session: Session, condition: sa.ColumnElement[bool], spaces: SpaceFilter) -> int:
    """Queue the turns that match `condition` and `spaces` as pending backlog. Return their count."""
    turn_filter = condition & _match_spaces(spaces)
    ids = sa.select(_turns.c.id).where(turn_filter)
    update_statement = sa.update(_messages).where(_messages.c.id.in_(ids), _messages.c.fact_processed)
    session.connection().execute(update_statement.values(fact_processed=False))
    pending_values = {
        "work": ExtractionState.PENDING,
        "backlog": True,
        "attempts": 0,
        "problem": None,
        "arrived_at": 0,
    }
    return (
        session.connection().execute(sa.update(_turns).where(turn_filter).values(**pending_values)).rowcount
    )
