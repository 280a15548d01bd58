"""Whole-database operations: copying, integrity checks and purging deleted data."""

import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlmodel import Session

from memoryd.core.errors import UnavailableError
from memoryd.store import migrate
from memoryd.store.database import (
    LOCK_TIMEOUT_SECONDS,
    Database,
    is_sqlite,
    iter_chunks,
    lock_out_other_processes,
)
from memoryd.store.erasure import texts
from memoryd.store.messages.rows import cast_to_raw, decode_value
from memoryd.store.tables import MessageRow, Space, Token, Turn, get_table
from memoryd.store.transfer.sequences import advance_sequences, get_last_ids


def open_sqlite_file(path: Path) -> Database:
    return Database(sa.URL.create("sqlite", database=str(path)).render_as_string())


def list_database_files(path: Path) -> list[Path]:
    """Return `path` followed by the paths of its SQLite journal files."""
    return [path.with_name(path.name + suffix) for suffix in ("", "-wal", "-shm", "-journal")]


def read_schema_version(db: Database) -> str | None:
    with db.read() as session:
        return migrate.get_schema_version(session)


def passes_integrity_check(db: Database) -> bool:
    with db.read() as session:
        return bool(session.connection().exec_driver_sql("PRAGMA integrity_check(1)").scalar() == "ok")


def begin_snapshot_read(session: Session) -> None:
    """Make all reads in `session` see one snapshot, as SQLite does by default. Call it before any query."""
    if not is_sqlite(session):
        session.connection(execution_options={"isolation_level": "REPEATABLE READ"})


def purge_deleted_data(db: Database, vacuum: bool = True) -> bool:
    """Remove deleted text from a SQLite file and its WAL. Return False if a reader blocks the checkpoint."""
    with db.translate_errors(), db.acquire_write_lock(), closing(db.engine.raw_connection()) as connection:
        cursor = connection.cursor()
        if vacuum:
            # secure_delete does not cover other programs' deletions or data left by page splits.
            cursor.execute("VACUUM")
        cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return not cursor.fetchall()[0][0]


def copy_sqlite_file(source: Path, target: Path) -> None:
    """Write a consistent copy of the SQLite file `source`, without free pages, to the empty file `target`."""
    with closing(sqlite3.connect(source)) as connection:
        connection.execute("SELECT count(*) FROM sqlite_master")  # detects a corrupt source first
        connection.execute("VACUUM INTO ?", (str(target),))


def overwrite_database(source: Path, target: Path, on_locked: Callable[[], None]) -> None:
    """Copy `source` over `target` in one SQLite transaction, so that open connections to `target` stay valid.

    `on_locked` is called once, under the write lock, while `target` still reads as before.
    """
    is_locked = False

    def check_step(status: int, _remaining: int, _total: int) -> None:
        nonlocal is_locked
        if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise UnavailableError(f"Another program holds the write lock of {target}. Nothing was changed.")
        if not is_locked:
            is_locked = True
            on_locked()

    with (
        closing(sqlite3.connect(source)) as reader,
        closing(sqlite3.connect(target, timeout=LOCK_TIMEOUT_SECONDS)) as writer,
    ):
        reader.backup(writer, pages=1, progress=check_step)


def has_open_connections(path: Path) -> bool:
    """Return True if another process holds a POSIX lock on `path`.

    SQLite cannot detect that for a corrupt file.
    """
    with path.open("rb+") as file:
        try:
            if sys.platform != "win32":
                import fcntl

                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError, PermissionError:
            return True
    return False


def write_snapshot(db: Database, target: Path) -> None:
    """Write a consistent copy of `db` to the SQLite file `target`, with the same schema version."""
    if db.path:
        with db.translate_errors():
            copy_sqlite_file(db.path, target)
        return
    with closing(open_sqlite_file(target)) as copy:
        migrate.upgrade_schema(copy, read_schema_version(db) or "head")
        replace_contents(copy, db)


def _stream_table_rows(session: Session, source_table: sa.Table) -> Iterator[dict[str, Any]]:
    """Yield the rows of `source_table`, decoding `message` columns.

    SQLite stores any bytes, PostgreSQL only text.
    """
    is_message_table = source_table.name == get_table(MessageRow).name
    raw_column_names = [
        column.name for column in source_table.c if is_message_table and isinstance(column.type, sa.Text)
    ]
    columns = (
        cast_to_raw(session, c).label(c.name) if c.name in raw_column_names else c for c in source_table.c
    )
    for row in texts.stream_rows(session, sa.select(*columns)):
        values = row._asdict()
        yield values | {
            name: decode_value(values[name]) or "" for name in raw_column_names if values[name] is not None
        }


def replace_contents(db: Database, source: Database) -> None:
    """Replace all rows of `db` with those of `source` in one transaction.

    One of them must be SQLite, and both must have the same schema version.
    """
    metadata = sa.MetaData()
    with db.transaction() as write_session, source.read() as read_session:
        if not db.path:
            lock_out_other_processes(write_session)
        begin_snapshot_read(read_session)
        metadata.reflect((write_session if db.path else read_session).connection())
        used_ids = get_last_ids(read_session)
        # Copy `message` first: its triggers reject ids that are in `turn`, and fill `message_change`.
        write_session.connection().execute(get_table(Turn).delete())
        message_table_name = get_table(MessageRow).name
        ordered_tables = sorted(metadata.tables.values(), key=lambda table: table.name != message_table_name)
        for copied_table in ordered_tables:
            if copied_table.name == "alembic_version":
                continue
            write_session.connection().execute(copied_table.delete())
            for chunk in iter_chunks(_stream_table_rows(read_session, copied_table)):
                write_session.connection().execute(copied_table.insert(), chunk)
        advance_sequences(write_session, used_ids)


def clear_leases(session: Session) -> None:
    """Clear all leases. Used on a copied database, whose lease owners no longer run."""
    session.connection().execute(sa.update(get_table(Space)).values(lease_owner=None, lease_until=0))


def copy_tokens(session: Session, newer_session: Session) -> list[str]:
    """Replace the tokens with those of `newer_session`, so that a restore reinstates no revoked token.

    Do nothing if that database is unused. Return the names of the tokens that were removed.
    """
    tokens = get_table(Token)
    rows = [dict(row) for row in newer_session.connection().execute(tokens.select()).mappings()]
    if not (rows or newer_session.connection().execute(get_table(Space).select().limit(1)).first()):
        return []
    deleted_tokens = (
        session.connection().execute(tokens.delete().returning(tokens.c.name, tokens.c.digest)).all()
    )
    if rows:
        session.connection().execute(tokens.insert(), rows)
    retained_digests = {row["digest"] for row in rows}
    return sorted(token.name for token in deleted_tokens if token.digest not in retained_digests)
