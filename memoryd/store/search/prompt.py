"""Queries for prompt assembly. They run for every prompt, so their statements are built at import time."""

from collections.abc import Collection, Generator, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlmodel import Session, select

from memoryd.core.text import hash_text
from memoryd.core.types import (
    DEFAULT_CHAT,
    ESTABLISHED_STORY_SCORE,
    MemoKind,
    MemoOrigin,
    MemoStatus,
    Role,
    TurnState,
)
from memoryd.store.memos import visibility
from memoryd.store.search.queries import IS_CHANGED_MEMO, TURN_WITNESSES, match_changed_rows
from memoryd.store.tables import Evidence, Memo, Turn, get_table

_turns, _memos, _evidence = get_table(Turn), get_table(Memo), get_table(Evidence)
_MAX_EXCHANGE_MESSAGES = 20
_MAX_UNSCORED_MESSAGES = 100


class StoredMessage(NamedTuple):
    id: int
    role: str
    name: str | None
    text: str
    audience: str | None
    said_at: float
    utc_offset: int | None


class SourceText(NamedTuple):
    turn_id: int
    text: str


class ChangedMemo(NamedTuple):
    id: int
    kind: str
    origin: str


_in_space = _turns.c.space == sa.bindparam("space")
_is_visible = (_turns.c.state == TurnState.LIVE) | (_turns.c.state == TurnState.COPY)
_NEWEST_FIRST = (
    sa.select(*_turns.c["id", "role", "name", "text"], TURN_WITNESSES, *_turns.c["said_at", "utc_offset"])
    .where(_in_space, _turns.c.chat == sa.bindparam("chat"), _is_visible)
    .order_by(_turns.c.said_at.desc(), _turns.c.id.desc())
    .limit(sa.bindparam("limit"))
)
_LAST_WRITTEN_CHAT = (
    sa.select(_turns.c.chat).where(_in_space, _is_visible).order_by(_turns.c.revision.desc()).limit(1)
)
_LATEST_STORY_SCORES = (
    sa.select(_turns.c.story_score)
    .where(_in_space, _turns.c.chat == sa.bindparam("chat"), _is_visible)
    .order_by(_turns.c.said_at.desc(), _turns.c.id.desc())
    .limit(_MAX_UNSCORED_MESSAGES)
)
_TURNS_BY_DIGEST = sa.select(_turns.c.id, _turns.c.chat).where(
    _in_space, _turns.c.digest == sa.bindparam("digest")
)
_CHANGED_MEMOS = sa.select(_memos.c.id, _memos.c.kind, _memos.c.origin).where(IS_CHANGED_MEMO)
_PROFILE_AND_RECAP_COUNT = sa.select(sa.func.count()).where(
    visibility.match_visible_memos(sa.bindparam("space")),
    (_memos.c.kind == MemoKind.PROFILE) | (_memos.c.kind == MemoKind.RECAP),
    _memos.c.status == MemoStatus.CURRENT,
)
_CHANGED_TURNS = (
    sa.select(_turns.c.id, _turns.c.text).where(match_changed_rows(_turns)).limit(sa.bindparam("limit"))
)
_boundary_turn_ids = [
    sa.select(edge(_evidence.c.turn_id))
    .where(_evidence.c.memo_id == _memos.c.id)
    .correlate(_memos)
    .scalar_subquery()
    for edge in (sa.func.min, sa.func.max)
]
_BOUNDARY_SOURCES = (
    sa.select(_memos.c.id, _turns.c.id, _turns.c.text)
    .join_from(_memos, _turns, _turns.c.id.in_(_boundary_turn_ids))
    .where(_memos.c.id.in_(sa.bindparam("ids", expanding=True)), _memos.c.origin != MemoOrigin.USER)
)


def stream_newest_messages(session: Session, space: str, chat: str, limit: int) -> Generator[StoredMessage]:
    with session.connection().execute(_NEWEST_FIRST, {"space": space, "chat": chat, "limit": limit}) as rows:
        for page in rows.partitions(50):
            yield from map(StoredMessage._make, page)


def resolve_default_chat(session: Session, space: str) -> str:
    """Return `DEFAULT_CHAT` if it has messages, else the chat that was written last."""
    if list(stream_newest_messages(session, space, DEFAULT_CHAT, 1)):
        return DEFAULT_CHAT
    return session.connection().execute(_LAST_WRITTEN_CHAT, {"space": space}).scalar() or DEFAULT_CHAT


def is_story_chat(session: Session, space: str, chat: str | None) -> bool:
    """Return whether extraction last judged `chat` to be role-play. None means the chat last written."""
    connection = session.connection()
    chat = chat or connection.execute(_LAST_WRITTEN_CHAT, {"space": space}).scalar()
    scores = connection.execute(_LATEST_STORY_SCORES, {"space": space, "chat": chat}).scalars().all()
    return next((score >= ESTABLISHED_STORY_SCORE for score in scores if score is not None), False)


def find_last_exchange_ids(session: Session, space: str, text: str) -> set[int]:
    """Return the ids of the user message `text` and its replies, if it is its chat's last user message."""
    matches = (
        session.connection().execute(_TURNS_BY_DIGEST, {"space": space, "digest": hash_text(text)}).all()
    )
    if not matches:
        return set()
    _, chat = max(matches)
    ids = set()
    for message in list(stream_newest_messages(session, space, chat, _MAX_EXCHANGE_MESSAGES)):
        ids.add(message.id)
        if message.role == Role.USER:
            return ids if message.text == text else set()
    return set()


def list_changed_memos(session: Session, space: str, revision: int) -> list[ChangedMemo]:
    rows = session.connection().execute(_CHANGED_MEMOS, {"space": space, "since": revision})
    return list(map(ChangedMemo._make, rows))


def count_profile_and_recap(session: Session, space: str) -> int:
    """Count current profile lines and recaps.

    They can be deleted, which a revision query would not detect.
    """
    count: int = session.connection().execute(_PROFILE_AND_RECAP_COUNT, {"space": space}).scalar_one()
    return count


def list_changed_turns(session: Session, space: str, revision: int, limit: int) -> list[SourceText]:
    rows = session.connection().execute(_CHANGED_TURNS, {"space": space, "since": revision, "limit": limit})
    return list(map(SourceText._make, rows))


def list_changed_lore(session: Session, space: str, revision: int) -> Sequence[Memo]:
    """Return the lore entries changed after `revision`, in any status."""
    return session.exec(
        select(Memo).where(Memo.space == space, Memo.revision > revision, Memo.kind == MemoKind.LORE)
    ).all()


def get_boundary_sources(session: Session, memo_ids: Collection[int]) -> dict[int, list[SourceText]]:
    """Map each of `memo_ids` to the first and last message that it cites.

    A memo that the user edited has none, since they no longer contain its text.
    """
    sources_by_memo: dict[int, list[SourceText]] = {}
    if memo_ids:
        for memo_id, turn_id, text in session.connection().execute(
            _BOUNDARY_SOURCES, {"ids": list(memo_ids)}
        ):
            sources_by_memo.setdefault(memo_id, []).append(SourceText(turn_id, text))
    return sources_by_memo
