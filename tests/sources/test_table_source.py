"""The table source: polling a message table in an external SQLite or PostgreSQL database."""

import os
import sqlite3
import time
from contextlib import closing

import pytest
import sqlalchemy as sa

from memoryd.core.types import ExtractionState, Message
from memoryd.sources import diff
from memoryd.sources.table import change_detection
from memoryd.store.messages import messages
from memoryd.store.transfer.external import ExternalDatabase
from tests.helpers.database import get_database
from tests.helpers.source_files import (
    create_source_poller,
    get_live_turns,
    get_memo_texts,
    get_problem_messages,
    get_turn_texts,
    record_extraction,
)

COLUMNS = {"role": "who", "content": "body", "created_at": "at", "chat": "room"}


@pytest.fixture
def external_db(tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.db", isolation_level=None)) as db:
        db.execute("PRAGMA journal_mode=WAL")
        db.execute(
            "CREATE TABLE log (id INTEGER PRIMARY KEY, room, who DEFAULT 'user', body, at, done DEFAULT 0)"
        )
        yield db


def insert_rows(external_db, *contents, chat="a"):
    external_db.executemany("INSERT INTO log (room, body) VALUES (?, ?)", [(chat, text) for text in contents])


@pytest.fixture
def attach_source(memory, external_db, tmp_path):
    def create_watcher(columns=COLUMNS, **settings):
        return create_source_poller(
            memory, kind="table", url=f"sqlite:///{tmp_path}/app.db", table="log", columns=columns, **settings
        )

    return create_watcher


def test_existing_rows_await_approval_new_rows_are_queued_and_table_is_unmodified(
    memory, external_db, attach_source
):
    with get_database(memory).write("default") as tx:
        messages.add_messages(tx, "a", [Message("user", "Came by the API")])
    poll_source = attach_source()
    insert_rows(external_db, "Old")
    poll_source()
    insert_rows(external_db, "New")
    insert_rows(external_db, "Elsewhere", chat="b")
    poll_source()
    assert {turn.text: turn.work for turn in get_live_turns(memory)} == {
        "Came by the API": ExtractionState.PENDING,
        "Old": ExtractionState.HELD,
        "New": ExtractionState.PENDING,
        "Elsewhere": ExtractionState.PENDING,
    }
    assert external_db.execute("SELECT sum(done) FROM log").fetchone() == (0,)


@pytest.mark.parametrize(
    ("change_sql", "expected_texts"),
    [
        ("UPDATE log SET body = 'B' WHERE id = 2", "aBcd"),
        ("DELETE FROM log WHERE id = 2", "acd"),
        ("DELETE FROM log WHERE id = 4; INSERT INTO log (room, body) VALUES ('a', 'e')", "abce"),
        ("DELETE FROM log WHERE id < 3", "abcd"),
        ("DELETE FROM log", "abcd"),
        ("DELETE FROM log; INSERT INTO log (room, body) VALUES ('a', 'x'), ('a', 'y')", "abcdxy"),
        ("UPDATE log SET who = 'wizard' WHERE id = 2", "abcd"),
    ],
    ids=["edit", "delete", "reused id", "prune", "clear", "clear and start again", "unreadable"],
)
def test_edits_and_deletions_apply_but_pruning_preserves_messages(
    memory, external_db, attach_source, change_sql, expected_texts
):
    poll_source = attach_source()
    insert_rows(external_db, *"abcd")
    poll_source()
    external_db.executescript(change_sql)
    poll_source()
    assert get_turn_texts(memory) == list(expected_texts)
    insert_rows(external_db, "z")
    attach_source()()
    assert get_turn_texts(memory) == [*expected_texts, "z"]


def test_late_row_is_ordered_by_time_and_does_not_affect_prune_detection(memory, external_db, attach_source):
    poll_source = attach_source()
    insert_sql = "INSERT INTO log (id, room, body, at) VALUES (?, 'a', ?, ?)"
    external_db.executemany(
        insert_sql, [(1, "a", "2024-01-02"), (3, "c", "2024-01-04"), (5, "e", "2024-01-06")]
    )
    poll_source()
    external_db.executemany(insert_sql, [(2, "b", "2024-01-03"), (6, "oldest", "2024-01-01")])
    poll_source()
    external_db.execute("DELETE FROM log WHERE id < 4")
    poll_source()
    assert get_turn_texts(memory) == ["oldest", "a", "b", "c", "e"]


def test_mapped_fact_processed_column_is_read_and_updated(memory, external_db, attach_source):
    poll_source = attach_source(COLUMNS | {"fact_processed": "done"})
    external_db.execute("INSERT INTO log (room, body, done) VALUES ('a', 'Theirs', 1)")
    external_db.execute("INSERT INTO log (room, body, who) VALUES ('a', 'Be kind', 'system')")
    insert_rows(external_db, "I knit", "Not read yet")
    poll_source()
    assert [turn.work for turn in get_live_turns(memory)] == [
        ExtractionState.DONE,
        ExtractionState.HELD,
        ExtractionState.HELD,
    ]
    record_extraction(memory, "default", "I knit", "User knits")
    poll_source()
    poll_source()
    assert external_db.execute("SELECT done FROM log").fetchall() == [(1,), (1,), (1,), (0,)]
    external_db.execute("UPDATE log SET body = 'I sew' WHERE body = 'I knit'")
    poll_source()
    poll_source()
    assert get_memo_texts(memory) == []
    assert get_live_turns(memory)[1].work == ExtractionState.PENDING


def test_processed_flag_is_respected_unless_set_before_edit(memory, external_db, attach_source):
    poll_source = attach_source(COLUMNS | {"fact_processed": "done"})
    poll_source()
    insert_rows(external_db, "I knit", "I ski", "Oops")
    poll_source()
    external_db.execute("UPDATE log SET done = 1")
    poll_source()
    for change_sql in ("UPDATE log SET body = 'I sew' WHERE id = 1", "DELETE FROM log WHERE id = 3"):
        external_db.execute(change_sql)
        poll_source()
    assert [(turn.text, turn.work) for turn in get_live_turns(memory)] == [
        ("I sew", ExtractionState.PENDING),
        ("I ski", ExtractionState.DONE),
    ]


def test_new_rows_and_flag_updates_do_not_trigger_diff(memory, external_db, attach_source, monkeypatch):
    poll_source = attach_source(COLUMNS | {"fact_processed": "done"})
    insert_rows(external_db, *"ab")
    poll_source()
    monkeypatch.delattr(diff, "compare_chats")
    for text in "cd":
        insert_rows(external_db, text)
        poll_source()
        record_extraction(memory, "default", text)
        poll_source()
    assert get_problem_messages(memory) == []
    assert get_turn_texts(memory) == list("abcd")
    assert external_db.execute("SELECT done FROM log").fetchall() == [(0,), (0,), (1,), (1,)]


def test_new_row_can_reuse_id_of_forgotten_row(memory, external_db, attach_source):
    poll_source = attach_source()
    insert_rows(external_db, "Hello", "My secret")
    poll_source()
    memory.forgetting.erase_turns("default", [get_live_turns(memory)[1].id])
    external_db.execute("DELETE FROM log WHERE id = 2")
    poll_source()
    insert_rows(external_db, "Harmless")
    poll_source()
    assert get_turn_texts(memory) == ["Hello", "Harmless"]


def test_unchanged_file_is_not_reread_despite_invalid_row(
    memory, external_db, attach_source, tmp_path, monkeypatch
):
    external_db.execute("INSERT INTO log (room, body, at) VALUES ('a', 'b', 'soon')")
    external_db.close()
    poll_source = attach_source()
    poll_source()
    for file in tmp_path.glob("app.db*"):
        os.utime(file, (1e9, 1e9))
    poll_source()
    monkeypatch.delattr(ExternalDatabase, "stream_values")
    poll_source()
    assert "'soon' is not a date" in get_problem_messages(memory)[0]


def test_old_short_chats_inserted_later_await_approval(memory, external_db, attach_source):
    poll_source = attach_source()
    poll_source()
    external_db.executemany(
        "INSERT INTO log (room, body, at) VALUES (?, ?, '2020-01-01')", zip("abc", "xyz", strict=True)
    )
    poll_source()
    assert [turn.work for turn in get_live_turns(memory)] == [ExtractionState.HELD] * 3


def test_on_delete_withdraw_retracts_pruned_rows(memory, external_db, attach_source):
    poll_source = attach_source(on_delete="withdraw", space="notes")
    insert_rows(external_db, *"abc")
    poll_source()
    external_db.execute("DELETE FROM log WHERE id = 1")
    poll_source()
    assert get_turn_texts(memory, "notes") == ["b", "c"]


def test_source_errors_are_reported_lose_no_data_and_clear_automatically(
    memory, external_db, attach_source, tmp_path
):
    insert_rows(external_db, "a")
    attach_source(COLUMNS | {"content": "Text Body"})()
    assert "has no column 'Text Body'" in get_problem_messages(memory)[0]
    poll_source = attach_source(on_delete="withdraw")
    external_db.execute("INSERT INTO log (room, body, at) VALUES ('a', 'b', 'soon')")
    poll_source()
    assert "row 2: 'soon' is not a date" in get_problem_messages(memory)[0]
    external_db.execute("ALTER TABLE log RENAME TO away")
    poll_source()
    assert "no such table" in get_problem_messages(memory)[0]
    external_db.executescript("ALTER TABLE away RENAME TO log; UPDATE log SET at = NULL")
    poll_source()
    assert get_problem_messages(memory) == []
    assert get_turn_texts(memory) == ["a", "b"]
    create_source_poller(memory, kind="table", url=f"sqlite:///{tmp_path}/none.db", table="log")()
    assert "unable to open" in get_problem_messages(memory)[0]
    assert not (tmp_path / "none.db").exists()


@pytest.mark.postgres
@pytest.mark.parametrize("flag_column_type", ["boolean DEFAULT false", "integer DEFAULT 0"])
def test_postgresql_table_with_native_column_types_is_supported(
    memory, database_url, flag_column_type, monkeypatch
):
    if not database_url:
        pytest.skip("needs TEST_POSTGRES_URL")
    engine = sa.create_engine(database_url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    columns = COLUMNS | {"fact_processed": "done", "space": "User Id"}
    poll_source = create_source_poller(
        memory, kind="table", url=database_url, table="log", columns=columns, space="app"
    )
    with engine.connect() as external_db:
        external_db.exec_driver_sql(
            "CREATE TYPE speaker AS ENUM ('human', 'ai');"
            'CREATE TABLE log (id bigserial, room uuid, "User Id" int, who speaker, body text, '
            f"done {flag_column_type},"
            " at timestamptz DEFAULT now());"
            'INSERT INTO log (room, "User Id", who, body) VALUES'
            " (gen_random_uuid(), 7, 'human', 'I knit'), (NULL, 8, 'ai', 'Hello')"
        )
        poll_source()
        record_extraction(memory, "app/7", "I knit")
        poll_source()
        assert get_problem_messages(memory) == []
        assert get_turn_texts(memory, "app/8") == ["Hello"]
        assert external_db.exec_driver_sql("SELECT done FROM log ORDER BY id").scalars().all() == [
            True,
            False,
        ]
        external_db.exec_driver_sql("UPDATE log SET body = 'Hi' WHERE id = 2")
        poll_source()
        monkeypatch.delattr(ExternalDatabase, "stream_values")  # an unchanged table is not fetched
        poll_source()
        assert get_problem_messages(memory) == []
        assert get_turn_texts(memory, "app/8") == ["Hi"]


@pytest.fixture
def slow_view(memory, database_url, monkeypatch):
    """Yield a PostgreSQL connection, a function that polls a slow view, and the computed checksums."""
    if not database_url:
        pytest.skip("needs TEST_POSTGRES_URL")
    checksums, checksum = [], ExternalDatabase.compute_checksum
    monkeypatch.setattr(
        ExternalDatabase,
        "compute_checksum",
        lambda *arguments: checksums.append(checksum(*arguments)) or checksums[-1],
    )
    with sa.create_engine(
        database_url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT"
    ).connect() as external_db:
        external_db.exec_driver_sql(
            "CREATE TABLE log (id serial, role text DEFAULT 'user', content text);"
            "INSERT INTO log (content) VALUES ('a'), ('b'), ('c');"
            "CREATE VIEW slow AS SELECT log.* FROM log, pg_sleep(0.3)"
        )
        yield (
            external_db,
            create_source_poller(memory, kind="table", url=database_url, table="slow"),
            checksums,
        )


@pytest.fixture
def advance_clock(monkeypatch):
    """Return a function that advances the clock that throttles checksums by a number of seconds."""
    offset_seconds = []
    monkeypatch.setattr(change_detection, "monotonic", lambda: time.monotonic() + sum(offset_seconds))
    return offset_seconds.append


@pytest.mark.postgres
def test_slow_checksum_is_throttled_without_missing_changes(memory, slow_view, advance_clock):
    external_db, poll_source, checksums = slow_view
    poll_source()
    external_db.exec_driver_sql("UPDATE log SET content = 'A' WHERE id = 1; DELETE FROM log WHERE id = 2")
    poll_source()
    assert len(checksums) == 1
    advance_clock(60)
    poll_source()
    assert get_problem_messages(memory) == []
    assert get_turn_texts(memory) == ["A", "c"]


@pytest.mark.postgres
def test_idle_server_is_rarely_queried_for_checksum(slow_view, advance_clock):
    external_db, poll_source, checksums = slow_view
    poll_source()
    advance_clock(60)
    initial_snapshot = external_db.exec_driver_sql("SELECT txid_current_snapshot()").scalar()
    poll_source()
    advance_clock(60)
    poll_source()
    if external_db.exec_driver_sql("SELECT txid_current_snapshot()").scalar() != initial_snapshot:
        pytest.skip("another test is writing to the server")
    assert len(checksums) == 2
    advance_clock(3600)  # a view's result can depend on the current time
    poll_source()
    assert len(checksums) == 3


def test_second_user_id_stops_source_until_column_is_mapped(memory, external_db, attach_source):
    external_db.execute("ALTER TABLE log ADD COLUMN user_id")
    insert_sql = "INSERT INTO log (user_id, who, body) VALUES (?, ?, ?)"
    external_db.executemany(insert_sql, [("ann", "user", "I ski"), ("bot", "assistant", "Where?")])
    poll_source = attach_source()
    poll_source()
    external_db.execute(insert_sql, ("bob", "user", "I sail"))
    poll_source()
    assert get_turn_texts(memory) == ["I ski", "Where?"]
    assert 'columns.space = "user_id"' in str(get_problem_messages(memory))
    attach_source(COLUMNS | {"space": "user_id"})()
    assert get_turn_texts(memory, "ann") == ["I ski"]
    assert get_turn_texts(memory, "bob") == ["I sail"]
