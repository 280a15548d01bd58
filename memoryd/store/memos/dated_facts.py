"""The query behind the agenda."""

from typing import NamedTuple

import sqlalchemy as sa
from sqlmodel import Session

from memoryd.core.audience import Audience
from memoryd.core.types import MemoKind, MemoOrigin, MemoStatus
from memoryd.store.memo_data import MemoData
from memoryd.store.memos.visibility import match_visible_memos
from memoryd.store.tables import Memo, Turn, get_table

_memos, _turns = get_table(Memo), get_table(Turn)
_is_written = _memos.c.origin.in_([MemoOrigin.USER, MemoOrigin.AGENT])


class DatedFact(NamedTuple):
    space: str  # the space that it was read through
    id: int
    owner_space: str
    audience: Audience
    text: str
    said_at: float
    data: MemoData
    is_written: bool  # by the user or a tool call, so its date is in `text` instead of `data`
    utc_offset: int | None  # of its latest source message


_DATED_FACTS = (
    sa.select(
        *_memos.c["id", "space", "audience", "text", "said_at", "data"], _is_written, _turns.c.utc_offset
    )
    .outerjoin_from(_memos, _turns, _turns.c.id == _memos.c.said_in)
    .where(
        match_visible_memos(sa.bindparam("space"), MemoKind.FACT),
        _memos.c.status == MemoStatus.CURRENT,
        _memos.c.frame == "real",
        _is_written | _memos.c.data["day"].as_string().is_not(None),
    )
)


def list_dated_facts(session: Session, space: str) -> list[DatedFact]:
    """Return the current real facts that `space` can read and that may have a date."""
    rows = session.connection().execute(_DATED_FACTS, {"space": space})
    return [DatedFact._make((space, *row)) for row in rows]
