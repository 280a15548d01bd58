"""Full scans of the text of a space, without a search index."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.text import strip_reasoning_and_memory
from memoryd.core.types import MemoKind, RetirementReason
from memoryd.store.database import iter_chunks
from memoryd.store.erasure import tombstones
from memoryd.store.memos import visibility
from memoryd.store.messages import rows
from memoryd.store.messages.rows import cast_to_raw
from memoryd.store.messages.turns import CHAT_ORDER
from memoryd.store.tables import Memo, MessageRow, Turn, get_table

_turns, _messages, _memos = get_table(Turn), get_table(MessageRow), get_table(Memo)
_IS_NOT_ERASED = _memos.c.ended.is_distinct_from(RetirementReason.ERASED)
_PAGE_SIZE = 500


class MessageText(NamedTuple):
    """A read-only turn, small enough that all turns of a space fit in memory."""

    id: int
    chat: str
    role: str
    text: str
    digest: str
    said_at: float
    arrived_at: float
    external_id: str | None
    state: str
    hidden_content: str  # `message.content` if it adds reasoning, tool output or injected memory

    @property
    def tombstone_key(self) -> tombstones.TombstoneKey:
        return tombstones.TombstoneKey(
            self.text or strip_reasoning_and_memory(self.hidden_content, self.role),
            self.said_at,
            self.external_id,
        )


def stream_rows(session: Session, query: sa.Executable) -> Iterator[Any]:
    rows = session.connection().execute(query, execution_options={"yield_per": _PAGE_SIZE})
    with rows:
        for page in rows.partitions(_PAGE_SIZE):
            yield from page


def select_differing_content(session: Session) -> sa.ColumnElement[Any]:
    """Return an expression for the raw `message.content`, which is NULL if that equals `turn.text`."""
    return sa.case((_messages.c.content != _turns.c.text, cast_to_raw(session, _messages.c.content)))


def _select_with_content(session: Session, *column_names: str) -> sa.Select[*tuple[Any, ...]]:
    joined = _turns.outerjoin(_messages, _messages.c.id == _turns.c.id)
    return sa.select(*_turns.c[column_names], select_differing_content(session)).select_from(joined)


def _get_hidden_content(text: str, content: bytes | str) -> str:
    full_content = (rows.decode_value(content) or "").strip()
    return "" if full_content == text else full_content


def stream_message_texts(session: Session, ids: Iterable[int]) -> Iterator[MessageText]:
    """Yield the turns with `ids` in that order, skipping ids that do not exist."""
    query = _select_with_content(session, *MessageText._fields[:-1])
    for chunk in iter_chunks(ids):
        rows = session.connection().execute(query.where(_turns.c.id.in_(chunk))).all()
        texts_by_id = {
            row[0]: MessageText._make((*row[:-1], _get_hidden_content(row[3], row[-1]) if row[-1] else ""))
            for row in rows
        }
        yield from (texts_by_id[turn_id] for turn_id in chunk if turn_id in texts_by_id)


def stream_turns(session: Session, space: str, *column_names: str) -> Iterator[tuple[Any, str, str]]:
    """Yield (row, text, hidden content) for each non-empty turn in chat order.

    `row` has the id and `column_names`.
    """
    query = _select_with_content(session, "id", *column_names, "text").where(_turns.c.space == space)
    for row in stream_rows(session, query.order_by(_turns.c.chat, *CHAT_ORDER)):
        text, content = row[-2], row[-1]
        hidden_content = _get_hidden_content(text, content) if content else ""
        if text or hidden_content:
            yield row, text, hidden_content


def stream_memos(
    session: Session, space: str, *column_names: str, include_shared: bool = False
) -> Iterator[Any]:
    """Yield `column_names` of each memo that is not erased, oldest first."""
    is_in_scope = visibility.match_visible_memos(space) if include_shared else _memos.c.space == space
    query = sa.select(*_memos.c[column_names]).where(is_in_scope, _IS_NOT_ERASED)
    return stream_rows(session, query.order_by(_memos.c.id))


def list_unerased_memos(session: Session, space: str, kinds: Iterable[MemoKind] = MemoKind) -> list[Memo]:
    query = select(Memo).where(Memo.space == space, col(Memo.kind).in_(list(kinds)), _IS_NOT_ERASED)
    return sorted(session.exec(query), key=lambda memo: memo.id)
