"""Restoring while another connection has the database open."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from memoryd.core.errors import UnavailableError
from memoryd.store.transfer import files
from tests.helpers.database import get_database
from tests.helpers.extraction import add_messages, execute_sql

pytestmark = pytest.mark.postgres

INSERT_SQL = "INSERT INTO message (role, content) VALUES ('user', ?)"
HOLD_CONNECTION_SCRIPT = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
print(connection.execute("SELECT count(*) FROM message").fetchall(), flush=True)
sys.stdin.read()
connection.close()
"""


@pytest.fixture
def sqlite_backup(memory, tmp_path):
    if not get_database(memory).path:
        pytest.skip("needs a SQLite file")
    add_messages(memory, "Before the backup")
    return memory.archive.create_backup(tmp_path / "backup.db")


@pytest.mark.parametrize("has_written", [True, False])
def test_inserts_on_open_connection_are_ingested_after_restore(
    memory, sqlite_backup, open_memory, has_written
):
    expected = [f"Row {index}" for index in range(20)]
    with closing(sqlite3.connect(get_database(memory).path, autocommit=True)) as connection:
        if has_written:
            connection.execute(INSERT_SQL, ["After the backup"])
        replaced_path = memory.archive.restore_backup(sqlite_backup).previous_database_path
        connection.executemany(INSERT_SQL, zip(expected))
    restored_memory = open_memory()
    restored_memory.ingestion.ingest_pending_changes()
    assert [text for (text,) in execute_sql(restored_memory, "SELECT text FROM turn ORDER BY id")] == [
        "Before the backup",
        *expected,
    ]
    assert (b"After the backup" in replaced_path.read_bytes()) == has_written


def test_restore_is_rejected_during_write_transaction(memory, sqlite_backup, monkeypatch):
    monkeypatch.setattr(files, "LOCK_TIMEOUT_SECONDS", 0.05)
    with closing(sqlite3.connect(get_database(memory).path)) as connection, connection:
        connection.execute(INSERT_SQL, ["Uncommitted"])
        with pytest.raises(UnavailableError, match="write lock"):
            memory.archive.restore_backup(sqlite_backup)
    assert len(execute_sql(memory, "SELECT id FROM message")) == 2


def test_corrupt_database_is_not_replaced_while_open(memory, sqlite_backup):
    files.purge_deleted_data(get_database(memory))
    get_database(memory).close()
    # A separate process, since closing any descriptor of a file releases the process's own locks on it.
    command = [sys.executable, "-W", "error", "-c", HOLD_CONNECTION_SCRIPT, get_database(memory).path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        get_database(memory).path.write_bytes(b"damaged" * 1000)
        with pytest.raises(UnavailableError, match="has it open"):
            memory.archive.restore_backup(sqlite_backup)


def test_restore_is_rejected_while_another_process_uses_postgres(memory, open_memory, tmp_path):
    if get_database(memory).path:
        pytest.skip("needs PostgreSQL")
    backup = memory.archive.create_backup(tmp_path / "backup.db")
    other_memory = open_memory()
    add_messages(other_memory, "After the backup")
    with pytest.raises(UnavailableError, match="Another memoryd"):
        memory.archive.restore_backup(backup)
    assert len(execute_sql(other_memory, "SELECT id FROM message")) == 1
    other_memory.close()
    memory.archive.restore_backup(backup)
    assert execute_sql(memory, "SELECT id FROM message") == []
