"""Vector storage and the queue of items that await embedding."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, Literal

import sqlalchemy as sa
from sqlmodel import Session

from memoryd.store.database import Database, SpaceTransaction, build_upsert, iter_chunks
from memoryd.store.tables import Vectors, get_table

VectorItemType = Literal["turn", "memo"]
VectorKey = sa.Row[*tuple[Any, ...]]

_MAX_CONCURRENT_DAEMONS = 32
_vectors = get_table(Vectors)
_SELECT_KEYS = sa.select(*_vectors.c["of", "item_id", "space", "revision"])
_SELECT_UNEMBEDDED = _SELECT_KEYS.where(
    _vectors.c.model.is_(None), _vectors.c.of == sa.bindparam("of")
).order_by(_vectors.c.item_id.desc())
# Two range conditions, unlike `!=`, can use the index on `model`. Appending "" to a column stops SQLite from
# choosing another index.
_SELECT_OTHER_MODEL = _SELECT_KEYS.where(
    (_vectors.c.model < sa.bindparam("model")) | (_vectors.c.model > sa.bindparam("model")),
    _vectors.c.of + "" == sa.bindparam("of"),
)


def enqueue_embeddings(tx: SpaceTransaction, item_type: VectorItemType, ids: Iterable[int]) -> None:
    """Queue the items with `ids` for embedding, discarding their existing vectors."""
    pending_values = {"space": tx.space, "model": None, "data": None, "revision": tx.revision}
    if rows := [{"of": item_type, "item_id": item_id, **pending_values} for item_id in ids]:
        insert = build_upsert(tx.session, Vectors)
        updated_values = {column: insert.excluded[column] for column in pending_values}
        tx.execute(insert.on_conflict_do_update(index_elements=["of", "item_id"], set_=updated_values), rows)


def delete_vectors(tx: SpaceTransaction, item_type: VectorItemType, ids: Iterable[int]) -> None:
    for chunk in iter_chunks(ids):
        tx.execute(sa.delete(_vectors).where(_vectors.c.of == item_type, _vectors.c.item_id.in_(chunk)))


def move_vectors(target: SpaceTransaction, item_type: VectorItemType, ids: Iterable[int]) -> None:
    for chunk in iter_chunks(ids):
        update_statement = sa.update(_vectors).where(
            _vectors.c.of == item_type, _vectors.c.item_id.in_(chunk)
        )
        target.execute(update_statement.values(space=target.space, revision=target.revision))


def _select_unclaimed(query: sa.Select[*tuple[Any, ...]], limit: int) -> sa.Select[*tuple[Any, ...]]:
    """Restrict `query` to rows whose advisory lock is acquired.

    Row locks would block edits during embedding.
    """
    candidates = query.limit(limit * _MAX_CONCURRENT_DAEMONS).subquery()
    lock_name = sa.func.concat(sa.func.current_schema(), candidates.c.of, candidates.c.item_id)
    return sa.select(candidates).where(
        sa.func.pg_try_advisory_xact_lock(sa.func.hashtextextended(lock_name, 0))
    )


@contextmanager
def claim_pending_embeddings(
    db: Database, model: str, item_types: Sequence[str], space: str | None, limit: int
) -> Iterator[Sequence[VectorKey]]:
    """Yield up to `limit` keys of items without a vector from `model`.

    Never-embedded items first, newest first.

    On PostgreSQL, other daemons skip these items until the block ends, unless they request a specific
    `space`.
    """
    uses_locks = not db.path and space is None
    keys: Sequence[VectorKey] = []
    with db.read() as session:
        for query, item_type in product((_SELECT_UNEMBEDDED, _SELECT_OTHER_MODEL), item_types):
            scoped_query = query if space is None else query.where(_vectors.c.space + "" == space)
            available_query = _select_unclaimed(scoped_query, limit) if uses_locks else scoped_query
            query_parameters = {"of": item_type, "model": model}
            if keys := session.connection().execute(available_query.limit(limit), query_parameters).all():
                break
        if not uses_locks:
            session.close()
        yield keys


def count_by_model(session: Session, spaces: Collection[str] | None) -> dict[str | None, int]:
    query = sa.select(_vectors.c.model, sa.func.count()).group_by(_vectors.c.model)
    if spaces is not None:
        query = query.where(_vectors.c.space.in_(spaces))
    return dict(session.connection().execute(query).all())


def save_vectors(tx: SpaceTransaction, model: str, vectors_by_key: Mapping[VectorKey, bytes]) -> None:
    """Store `vectors_by_key` for keys from `claim_pending_embeddings`, unless the item's text changed."""
    update_statement = sa.update(_vectors).where(
        _vectors.c.of == sa.bindparam("kind"),
        _vectors.c.item_id == sa.bindparam("item"),
        _vectors.c.revision == sa.bindparam("seen"),
        _vectors.c.space == tx.space,
    )
    tx.execute(
        update_statement.values(model=model, data=sa.bindparam("rows"), revision=tx.revision),
        [
            {"kind": k.of, "item": k.item_id, "seen": k.revision, "rows": data}
            for k, data in vectors_by_key.items()
        ],
    )
