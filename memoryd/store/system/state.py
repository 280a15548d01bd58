"""Key-value state shared between processes, including the problems and counters that `status` shows."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.errors import UnavailableError
from memoryd.core.types import EndUserField
from memoryd.store.database import Database, build_upsert
from memoryd.store.tables import State, get_table


@dataclass(frozen=True)
class StateEntries[T]:
    """The entries whose keys are `prefix` followed by a name, and whose values are JSON of type `T`."""

    prefix: str

    def get_value(self, session: Session, name: str = "") -> T | None:
        value: T | None = session.exec(select(State.value).where(State.key == self.prefix + name)).first()
        return value

    def set_value(self, session: Session, name: str, value: T | None) -> None:
        """Set the entry `name` to `value`, or delete it if `value` is None."""
        key = self.prefix + name
        if value is None:
            session.connection().execute(sa.delete(get_table(State)).where(get_table(State).c.key == key))
        else:
            insert = build_upsert(session, State).values(key=key, value=value)
            session.connection().execute(
                insert.on_conflict_do_update(index_elements=["key"], set_={"value": value})
            )

    def get_all(self, session: Session) -> dict[str, T]:
        """Map each name to its value."""
        rows = session.exec(select(State).where(col(State.key).startswith(self.prefix, autoescape=True)))
        return {row.key.removeprefix(self.prefix): row.value for row in rows}


class Problem(TypedDict):
    message: str
    since: float


class WatchState(TypedDict):
    since: float  # when the source was first seen
    read: bool  # it has been read completely


class NewUsers(TypedDict):
    hashes: list[str]  # of the latest user ids that were sent only once
    updated_at: float


class ModelQuality(TypedDict):
    model_key: str
    samples: list[dict[str, int]]  # of `QualitySample`, oldest first


@dataclass
class ForkState:
    """A fork point and the progress of copying. Stored as JSON in `FORKS` and in exports."""

    parent: str
    parent_chat: str
    chat: str  # the name of `parent_chat` in the new space
    until: float  # messages at or after this time are not copied
    waiting: int = 0  # the parent's unextracted turn count at the last check
    queued: bool = False  # some of those turns have since been queued for extraction


# The prefixes are stored and exported, so a rename needs a migration.
_PROBLEMS = StateEntries[Problem]("problem:")  # by topic
_COUNTERS = StateEntries[int]("counter:")
WATCHED_SOURCES = StateEntries[WatchState]("source:")
UNDATED_CLOCK = StateEntries[float]("undated_clock")  # one entry, with an empty name: the next free timestamp
NAIVE_UTC_UNTIL = StateEntries[float]("naive_utc_until")  # one entry: see `NaiveTimeRule`
FORKS = StateEntries[dict[str, Any]]("fork:")  # by branch space; parsed by `get_fork`
IGNORED_USER_FIELDS = StateEntries[list[EndUserField]]("ignored_user_fields:")  # by space
NEW_USERS = StateEntries[NewUsers]("new_users:")  # by "field:space"
MODEL_QUALITY = StateEntries[ModelQuality]("model_quality")  # one entry, with an empty name
PAGE_SESSIONS = StateEntries[float]("page_session:")  # expiry time by session hash


def get_fork(session: Session, space: str) -> ForkState | None:
    return ForkState(**fields) if (fields := FORKS.get_value(session, space)) else None


def get_forks(session: Session) -> dict[str, ForkState]:
    return {space: ForkState(**fields) for space, fields in FORKS.get_all(session).items()}


def set_fork(session: Session, space: str, fork: ForkState | None) -> None:
    FORKS.set_value(session, space, asdict(fork) if fork else None)


def set_problem(db: Database, topic: str, error_message: str | None) -> None:
    """Record `error_message` as the active problem of `topic`, or clear it with None.

    Writes only on a change.
    """
    with suppress(UnavailableError):
        with db.read() as session:
            problem = _PROBLEMS.get_value(session, topic)
        if (problem["message"] if problem else None) == error_message:
            return
        with db.transaction() as session:
            _PROBLEMS.set_value(
                session, topic, {"message": error_message, "since": time.time()} if error_message else None
            )


def get_problems(session: Session) -> dict[str, Problem]:
    return _PROBLEMS.get_all(session)


def increment_counter(db: Database, name: str, amount: int = 1) -> None:
    with suppress(UnavailableError), db.transaction() as session:
        key = _COUNTERS.prefix + name
        session.connection().execute(
            build_upsert(session, State).values(key=key, value=0).on_conflict_do_nothing()
        )
        count = session.exec(select(State.value).where(State.key == key).with_for_update()).one()
        _COUNTERS.set_value(session, name, count + amount)


def get_counters(session: Session) -> dict[str, int]:
    return _COUNTERS.get_all(session)
