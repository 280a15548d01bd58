"""The log of recent prompt injections: ids, causes and token costs, never text."""

from collections.abc import Sequence

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.limits import MAX_INJECTIONS_PER_SPACE
from memoryd.store.tables import Injection, get_table


def add_injections(session: Session, injections: Sequence[Injection]) -> None:
    """Store `injections` and delete all but the newest `MAX_INJECTIONS_PER_SPACE` of each space."""
    session.add_all(injections)
    session.flush()
    injection_table = get_table(Injection)
    for space in sorted({injection.space for injection in injections}):
        in_space = injection_table.c.space == space
        retained_ids = (
            sa.select(injection_table.c.id)
            .where(in_space)
            .order_by(injection_table.c.id.desc())
            .limit(MAX_INJECTIONS_PER_SPACE)
        )
        session.connection().execute(
            sa.delete(injection_table).where(in_space, injection_table.c.id.not_in(retained_ids))
        )


def list_recent_injections(session: Session, space: str, limit: int) -> Sequence[Injection]:
    query = select(Injection).where(Injection.space == space).order_by(col(Injection.id).desc())
    return session.exec(query.limit(limit)).all()
