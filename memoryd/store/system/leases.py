"""Leases that assign each space to one worker at a time.

A lease only avoids duplicate work. Every commit checks its own preconditions, so an expired lease is
harmless.
"""

import threading
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from memoryd.core.errors import UnavailableError
from memoryd.store.database import Database
from memoryd.store.tables import Space, get_table

LEASE_SECONDS = 10
_MAX_CANDIDATES = 5000
_spaces = get_table(Space)


@contextmanager
def hold_lease(db: Database, candidates: Collection[str]) -> Iterator[str | None]:
    """Lease and yield the least recently served free space in `candidates`; yield None if all are leased."""
    owner = uuid.uuid4().hex
    space = _acquire_lease(db, list(candidates)[:_MAX_CANDIDATES], owner) if candidates else None
    if space is None:
        yield None
        return
    update_statement = sa.update(_spaces).where(_spaces.c.name == space, _spaces.c.lease_owner == owner)
    released = threading.Event()

    def update_lease(**values: object) -> None:
        with suppress(UnavailableError), db.transaction() as session:
            session.connection().execute(update_statement.values(**values))

    def renew_lease() -> None:
        while not released.wait(LEASE_SECONDS / 3):
            update_lease(lease_until=time.time() + LEASE_SECONDS)

    threading.Thread(target=renew_lease, name="lease", daemon=True).start()
    try:
        yield space
    finally:
        released.set()
        update_lease(lease_owner=None, lease_until=0)


def _acquire_lease(db: Database, candidates: list[str], owner: str) -> str | None:
    with db.transaction() as session:
        now = time.time()
        # A lease that expires too far in the future was acquired before the clock was set back.
        is_free = ~_spaces.c.lease_until.between(now, now + 3 * LEASE_SECONDS)
        next_space_query = (
            sa.select(_spaces.c.name)
            .where(_spaces.c.name.in_(candidates), is_free)
            .order_by(_spaces.c.served_at)
            .limit(1)
            .with_for_update(skip_locked=True)
        )
        space: str | None = session.connection().scalar(next_space_query)
        update_statement = sa.update(_spaces).values(
            lease_owner=owner, lease_until=now + LEASE_SECONDS, served_at=now
        )
        if space is not None:
            session.connection().execute(update_statement.where(_spaces.c.name == space))
    return space


def release_all_leases(db: Database) -> None:
    """Release every lease. Only for the start of a sole daemon, when any owner is a terminated process."""
    with suppress(UnavailableError), db.transaction() as session:
        update_statement = sa.update(_spaces).where(_spaces.c.lease_owner.is_not(None))
        session.connection().execute(update_statement.values(lease_owner=None, lease_until=0))
