"""Connections and transactions, with one interface for SQLite and PostgreSQL."""

import sqlite3
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, tzinfo
from itertools import batched
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlmodel import Session as Session  # re-exported, for annotations outside the store
from sqlmodel import SQLModel

from memoryd.core.errors import InvalidInputError, UnavailableError, describe_missing_extra
from memoryd.store.tables import Space, get_table
from memoryd.store.write_lock import SqliteWriteQueue

LOCK_TIMEOUT_SECONDS = 10
_MAX_IN_CLAUSE_VALUES = 2000
_SHORT_LOCK_TIMEOUT_SQL = "SET LOCAL lock_timeout = '50ms'"
_LOCK_NOT_AVAILABLE = "55P03"
# Every PostgreSQL connection of memoryd holds this advisory lock shared; a restore takes it exclusively.
_USAGE_LOCK_KEY = "1835363695, hashtext(current_schema())"
_SQLITE_ERROR_MESSAGES = {
    "locked": "another program has held its write lock for too long; work resumes when it is released",
    "full": "the disk is full; free some space and work resumes",
    "readonly": "it is read-only; check the owner and permissions of the file and its directory",
    "unable to open": "it cannot be opened; check that its directory exists and may be written",
    "disk i/o": "the disk refused a read or write; check that it is not full or failing",
    "malformed": "it is damaged; restore a backup with `memoryd restore`",
    "not a database": "the file is damaged or is not a database; restore a backup with `memoryd restore`",
}


class LockTimeoutError(Exception):
    """A transaction opened with `wait_for_lock=False` could not acquire a lock."""


def iter_chunks[T](items: Iterable[T]) -> Iterator[tuple[T, ...]]:
    """Yield `items` in chunks that fit one IN clause."""
    return batched(items, _MAX_IN_CLAUSE_VALUES)


def get_sqlite_path(url: str | sa.URL) -> Path | None:
    parsed_url = sa.make_url(url)
    return (
        Path(parsed_url.database).absolute()
        if parsed_url.get_backend_name() == "sqlite" and parsed_url.database
        else None
    )


def is_sqlite(session: Session) -> bool:
    return session.get_bind().dialect.name == "sqlite"


def build_upsert(session: Session, model: type[SQLModel]) -> sqlite.Insert | postgresql.Insert:
    """Return an INSERT for `model` that supports `on_conflict_do_update` and `on_conflict_do_nothing`."""
    return sqlite.insert(get_table(model)) if is_sqlite(session) else postgresql.insert(get_table(model))


@dataclass(frozen=True)
class SpaceTransaction:
    """A write transaction that locks one space until the commit. Changed rows are given its `revision`.

    The spaces of an identity are locked together and have one revision counter, so the transaction may also
    change their shared memos.
    """

    session: Session
    space: str
    revision: int
    now: float
    identity: str | None = None

    @classmethod
    def begin(cls, session: Session, space: str) -> SpaceTransaction:
        """Lock `space`, creating it if necessary, and increment its revision."""
        columns = get_table(Space).c
        if not is_sqlite(session):  # a fixed lock order prevents deadlocks within an identity
            identity = sa.select(columns.identity).where(columns.name == space).correlate(None)
            members = sa.select(columns.name).where(columns.identity == identity.scalar_subquery())
            session.connection().execute(members.order_by(columns.name).with_for_update())
        statement = (
            build_upsert(session, Space)
            .values(name=space, revision=1, epoch=uuid.uuid4().hex, created_at=time.time())
            .on_conflict_do_update(index_elements=["name"], set_={"revision": columns.revision + 1})
            .returning(columns.revision, columns.identity)
        )
        row = session.connection().execute(statement).one()
        tx = cls(session, space, row.revision, time.time(), row.identity)
        if tx.identity:
            tx.update_members(revision=tx.revision)
        return tx

    def lock_space(self, space: str) -> SpaceTransaction:
        """Lock another `space` in the same database transaction."""
        return SpaceTransaction.begin(self.session, space)

    def execute(self, statement: sa.Executable, rows: Any = None) -> sa.CursorResult[Any]:
        """Flush pending ORM changes, then execute `statement` with `rows` as its parameters."""
        self.session.flush()
        return self.session.connection().execute(statement, rows)

    def update_space(self, **values: Any) -> None:
        self.execute(
            sa.update(get_table(Space)).where(get_table(Space).c.name == self.space).values(**values)
        )

    def update_members(self, **values: Any) -> None:
        """Set `values` on this space and on the other spaces of its identity."""
        table = get_table(Space)
        is_member = table.c.name == self.space
        if self.identity:
            is_member |= table.c.identity == self.identity
        self.execute(sa.update(table).where(is_member).values(**values))

    def invalidate_indexes(self) -> None:
        """Make every process rebuild the indexes of this space and of the other spaces of its identity."""
        self.update_members(epoch=uuid.uuid4().hex)


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # transactions are begun by `Database`, not by the driver
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "secure_delete=ON", "journal_size_limit=16777216"):
        connection.execute(f"PRAGMA {pragma}")
    connection.execute("PRAGMA legacy_alter_table=ON")  # lets migrations rebuild a table that triggers read


def _configure_postgres(connection: Any, _: object) -> None:
    """Set timeouts, so that a hung daemon releases its space lock and blocked writers get an error."""
    connection.execute(f"SET lock_timeout = '{3 * LOCK_TIMEOUT_SECONDS}s'")
    connection.execute("SET idle_in_transaction_session_timeout = '5min'")
    connection.execute(f"SELECT pg_advisory_lock_shared({_USAGE_LOCK_KEY})")
    connection.commit()


def lock_out_other_processes(session: Session) -> None:
    """Block other memoryd connections to PostgreSQL until `session` ends. Raise an error if one is open."""
    connection = session.connection()
    connection.exec_driver_sql("SET LOCAL lock_timeout = '1s'")
    try:
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_USAGE_LOCK_KEY})")
    except sa.exc.OperationalError as error:
        if getattr(error.orig, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
            raise
        raise UnavailableError(
            "Another memoryd daemon or command is connected to this database. Stop it. Nothing was changed."
        ) from None
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{3 * LOCK_TIMEOUT_SECONDS}s'")


class Database:
    def __init__(self, url: str, zone: tzinfo = UTC) -> None:
        """`zone` applies to a message time that names none."""
        self._zone = zone
        try:
            parsed_url = sa.make_url(url)
        except sa.exc.ArgumentError, ValueError:
            raise InvalidInputError(
                "Bad setting database_url: write it as postgresql://user@host/name."
            ) from None
        self.path = get_sqlite_path(parsed_url)
        self.last_write_error: str | None = None  # None if this process's last write succeeded
        self._write_queue = SqliteWriteQueue()
        options: dict[str, Any] = {"hide_parameters": True, "pool_size": 8, "max_overflow": 64}
        if self.path:
            connect_args = {"timeout": LOCK_TIMEOUT_SECONDS, "check_same_thread": False}
            self.engine = sa.create_engine(
                parsed_url, connect_args=connect_args, pool_use_lifo=True, **options
            )
            sa.event.listen(self.engine, "connect", _configure_sqlite)
        elif parsed_url.get_backend_name() in ("postgres", "postgresql"):
            connect_args = {"connect_timeout": LOCK_TIMEOUT_SECONDS}
            options |= {"max_overflow": 12, "pool_pre_ping": True}
            try:
                self.engine = sa.create_engine(
                    parsed_url.set(drivername="postgresql+psycopg"), connect_args=connect_args, **options
                )
            except ImportError:
                raise InvalidInputError(describe_missing_extra("postgres")) from None
            sa.event.listen(self.engine, "connect", _configure_postgres)
        else:
            raise InvalidInputError("Bad setting database_url: name a SQLite file or a PostgreSQL database.")

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Open a short read transaction. Objects loaded in it remain usable after it ends."""
        with self._open_session("BEGIN") as session:
            yield session

    @contextmanager
    def transaction(self, wait_for_lock: bool = True) -> Iterator[Session]:
        """Open a write transaction that locks no space.

        If `wait_for_lock` is False, a PostgreSQL lock wait of over 50 ms raises `LockTimeoutError`.
        """
        try:
            with self.acquire_write_lock(), self._open_session("BEGIN IMMEDIATE") as session:
                if not (wait_for_lock or self.path):
                    session.connection().exec_driver_sql(_SHORT_LOCK_TIMEOUT_SQL)
                yield session
                session.commit()
        except UnavailableError as error:
            cause = getattr(error.__cause__, "orig", None)
            if not wait_for_lock and getattr(cause, "sqlstate", None) == _LOCK_NOT_AVAILABLE:
                raise LockTimeoutError from error
            self.last_write_error = str(error)
            raise
        self.last_write_error = None

    @contextmanager
    def write(self, space: str) -> Iterator[SpaceTransaction]:
        """Open a write transaction that locks `space`."""
        with self.transaction() as session:
            yield SpaceTransaction.begin(session, space)

    def execute_raw(self, sql: str, parameters: Any = ()) -> Sequence[Any]:
        """Execute driver-level `sql` and return its rows.

        For hot paths: a SQLite session costs five times as much.
        """
        if not self.path:
            with self.read() as session:
                return session.connection().exec_driver_sql(sql, parameters).all()
        with self.translate_errors(), closing(self.engine.raw_connection()) as connection:
            cursor = connection.cursor()
            cursor.execute(sql, parameters)
            return cursor.fetchall()

    def check_integrity(self) -> None:
        with self.read() as session:
            if self.path and session.connection().exec_driver_sql("PRAGMA quick_check").scalar() != "ok":
                raise self._build_unavailable_error(_SQLITE_ERROR_MESSAGES["malformed"])

    @property
    def name(self) -> str:
        """A label that identifies the database and contains no password."""
        url = self.engine.url
        return str(self.path.resolve()) if self.path else f"{url.database} on {url.host or 'this machine'}"

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert operational database errors to a one-line `UnavailableError`. Query errors propagate."""
        try:
            yield
        except (sa.exc.DatabaseError, sa.exc.TimeoutError, sqlite3.DatabaseError) as error:
            driver_error = getattr(error, "orig", error)
            if isinstance(error, sa.exc.IntegrityError | sa.exc.ProgrammingError | sa.exc.DataError):
                raise
            message = str(driver_error).partition("\n")[0]
            explanations = (
                explanation
                for pattern, explanation in _SQLITE_ERROR_MESSAGES.items()
                if self.path and pattern in message.lower()
            )
            raise self._build_unavailable_error(next(explanations, message)) from error

    def _build_unavailable_error(self, reason: str) -> UnavailableError:
        return UnavailableError(f"Cannot use the database {self.path or self.engine.url.database}: {reason}.")

    @contextmanager
    def _open_session(self, begin_statement: str) -> Iterator[Session]:
        with (
            self.translate_errors(),
            Session(self.engine, expire_on_commit=False, info={"zone": self._zone}) as session,
        ):
            if self.path:
                session.connection().exec_driver_sql(begin_statement)
            yield session

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Hold this process's SQLite write lock for the block. Does nothing on PostgreSQL."""
        if not self.path:
            yield
            return
        if not self._write_queue.acquire(3 * LOCK_TIMEOUT_SECONDS):
            raise self._build_unavailable_error(_SQLITE_ERROR_MESSAGES["locked"])
        try:
            yield
        finally:
            self._write_queue.release()
