"""Queries for recall: changed rows for the search indexes, and the text of hits."""

import json
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite
from sqlmodel import Session

from memoryd.core.blobs import replace_blobs
from memoryd.core.types import UNDATED_BEFORE, MemoStatus, TurnState
from memoryd.store.database import Database
from memoryd.store.memos import visibility
from memoryd.store.memos.memos import SEARCHED_KINDS
from memoryd.store.tables import Evidence, Memo, Space, Turn, Vectors, get_table

Row = sa.Row[*tuple[Any, ...]]
Select = sa.Select[*tuple[Any, ...]]

_PAGE_SIZE = 2000
_space, _turn, _memo, _vectors = get_table(Space), get_table(Turn), get_table(Memo), get_table(Vectors)
_evidence = get_table(Evidence)
_IDS: sa.BindParameter[list[int]] = sa.bindparam("ids", expanding=True)


def _get_columns(source_table: sa.Table, column_names: str) -> list[sa.Column[Any]]:
    return [source_table.c[name] for name in column_names.split()]


def match_changed_rows(source_table: sa.Table) -> sa.ColumnElement[bool]:
    """Return the condition for rows in the bound `space` written after the bound revision `since`."""
    return (source_table.c.space == sa.bindparam("space")) & (source_table.c.revision > sa.bindparam("since"))


IS_CHANGED_MEMO = visibility.match_visible_memos(sa.bindparam("space")) & (
    _memo.c.revision > sa.bindparam("since")
)


def _select_changes(
    source_table: sa.Table, column_names: str, condition: sa.ColumnElement[bool] | None = None
) -> Select:
    query = sa.select(*_get_columns(source_table, column_names)).order_by(source_table.c.revision)
    return query.where(match_changed_rows(source_table) if condition is None else condition)


_VERSION = sa.select(_space.c.epoch, _space.c.revision, sa.cast(_space.c.reads, sa.Text)).where(
    _space.c.name == sa.bindparam("name")
)
_CHANGE_TOKEN = sa.select(sa.func.count(), sa.func.sum(_space.c.revision))
_CHANGED_TURNS = _select_changes(_turn, "id chat role name text said_at state")
_CHANGED_MEMOS = _select_changes(
    _memo, "id kind text subject data said_at said_in status retired_at users_word origin", IS_CHANGED_MEMO
).where(_memo.c.kind.in_(SEARCHED_KINDS))
_CHANGED_VECTORS = _select_changes(_vectors, "of item_id model data")
# An index ignores the vectors of memos that it does not contain.
_CHANGED_MEMBER_VECTORS = _select_changes(
    _vectors,
    "of item_id model data",
    _vectors.c.space.in_(
        visibility.select_member_names(sa.bindparam("space")).where(_space.c.name != sa.bindparam("space"))
    )
    & (_vectors.c.revision > sa.bindparam("since"))
    & (_vectors.c.of + "" == "memo"),
)
TURN_WITNESSES = sa.func.coalesce(_turn.c.narrowed_audience, _turn.c.audience)
_TURNS = sa.select(
    *_get_columns(_turn, "id text said_at utc_offset external_id name role chat space"), TURN_WITNESSES
).where(_turn.c.id.in_(_IDS), _turn.c.state == TurnState.LIVE.value)
_MEMOS = (
    sa.select(
        *_get_columns(_memo, "id kind text said_at subject frame status successor_id space audience"),
        sa.cast(_memo.c.data, sa.Text),
        _turn.c.id.label("turn_id"),
        _turn.c.external_id,
        _turn.c.utc_offset,
        (_turn.c.id == _memo.c.said_in).label("is_latest_source"),
    )
    .select_from(_memo.outerjoin(_evidence, _evidence.c.memo_id == _memo.c.id))
    .outerjoin(_turn, _turn.c.id == _evidence.c.turn_id)
    .where(
        _memo.c.id.in_(_IDS) | (_memo.c.successor_id.in_(_IDS) & (_memo.c.status == MemoStatus.MERGED.value))
    )
)
_successor = _memo.alias("successor")
_SUPERSEDED = (
    sa.select(_evidence.c.turn_id)
    .join(_memo, _memo.c.id == _evidence.c.memo_id)
    .join(_successor, _successor.c.id == _memo.c.successor_id)
    .where(_evidence.c.turn_id.in_(_IDS))
    .where(
        (_memo.c.status == MemoStatus.SUPERSEDED.value) | (_successor.c.status == MemoStatus.SUPERSEDED.value)
    )
)


class SpaceVersion(NamedTuple):
    name: str
    epoch: str
    revision: int
    reads: list[str]


@lru_cache(512)
def _compile_for_sqlite(statement: Select, id_count: int) -> tuple[str, dict[str, Any]]:
    compiled = statement.compile(dialect=sqlite.dialect(paramstyle="named"))
    expanded = compiled.construct_expanded_state({"ids": [0] * id_count, "name": ""})
    return expanded.statement, dict(expanded.parameters)


def _execute_cached(
    db: Database, statement: Select, ids: Sequence[int] = (), name: str = ""
) -> Sequence[Any]:
    """Execute `statement`, using cached SQL and the raw driver on SQLite.

    This saves 1.3 ms of the 7.4 ms of CPU time that a search takes.
    """
    if not db.path:
        with db.read() as session:
            return session.connection().execute(statement, {"ids": ids, "name": name}).all()
    sql, constants = _compile_for_sqlite(statement, len(ids))
    parameters = constants | {"name": name} | {f"ids_{n}": id_ for n, id_ in enumerate(ids, 1)}
    return db.execute_raw(sql, parameters)


def get_space_version(db: Database, name: str) -> SpaceVersion | None:
    for epoch, revision, reads in _execute_cached(db, _VERSION, name=name):
        return SpaceVersion(name, epoch, revision, json.loads(reads))
    return None


def get_change_token(session: Session) -> tuple[Any, ...]:
    """Return a value that changes after any write to any space."""
    return tuple(session.connection().execute(_CHANGE_TOKEN).one())


def get_space_revisions(session: Session) -> dict[str, int]:
    """Map each space to a revision that changes when its own indexed rows do.

    `space.revision` also advances with every write to another space of the identity.
    """
    own_revision = sa.select(sa.func.max(_vectors.c.revision)).where(_vectors.c.space == _space.c.name)
    revision = sa.case((_space.c.identity.is_(None), _space.c.revision), else_=own_revision.scalar_subquery())
    return dict(session.connection().execute(sa.select(_space.c.name, revision)).all())


def _stream_pages(
    session: Session, statement: Select, space: str, since_revision: int
) -> Iterator[Sequence[Row]]:
    parameters = {"space": space, "since": since_revision}
    yield from (
        session.connection()
        .execute(statement, parameters, execution_options={"yield_per": _PAGE_SIZE})
        .partitions()
    )


def stream_changed_turns(session: Session, space: str, since_revision: int) -> Iterator[Sequence[Row]]:
    return _stream_pages(session, _CHANGED_TURNS, space, since_revision)


def stream_changed_memos(session: Session, space: str, since_revision: int) -> Iterator[Sequence[Row]]:
    return _stream_pages(session, _CHANGED_MEMOS, space, since_revision)


def stream_changed_vectors(session: Session, space: str, since_revision: int) -> Iterator[Sequence[Row]]:
    for statement in (_CHANGED_VECTORS, _CHANGED_MEMBER_VECTORS):
        yield from _stream_pages(session, statement, space, since_revision)


def list_cited_turn_ids(session: Session, memo_ids: Collection[int]) -> Sequence[int]:
    query = sa.select(_evidence.c.turn_id).where(_evidence.c.memo_id.in_(memo_ids))
    return session.connection().scalars(query).all()


def fetch_live_turns(db: Database, ids: list[int]) -> Sequence[tuple[Any, ...]]:
    """Return the columns of `_TURNS` for each live turn in `ids`, without the blobs in its text."""
    rows = _execute_cached(db, _TURNS, ids) if ids else []
    return [(turn_id, replace_blobs(text), *columns) for turn_id, text, *columns in rows]


def get_turn_time(db: Database, turn_id: int) -> tuple[float | None, int | None]:
    """Return the `said_at` and `utc_offset` of a turn, or None twice if it is not live or is undated."""
    for _, _, said_at, utc_offset, *_ in fetch_live_turns(db, [turn_id]):
        if said_at >= UNDATED_BEFORE:
            return said_at, utc_offset
    return None, None


def fetch_memos_with_sources(db: Database, ids: list[int]) -> Sequence[tuple[Any, ...]]:
    """Return one row per message cited by the memos with `ids` or by duplicates merged into them."""
    return _execute_cached(db, _MEMOS, ids) if ids else []


def find_turns_with_superseded_facts(db: Database, ids: list[int]) -> set[int]:
    """Return the turn `ids` cited by a fact that is superseded, or that was merged into a superseded fact."""
    return {turn_id for (turn_id,) in _execute_cached(db, _SUPERSEDED, ids)} if ids else set()


def fetch_memo_rows(session: Session, ids: list[int]) -> Sequence[Row]:
    query = sa.select(*_get_columns(_memo, "id kind text subject data")).where(_memo.c.id.in_(ids))
    return session.connection().execute(query).all() if ids else []
