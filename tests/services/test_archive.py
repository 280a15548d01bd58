"""Tests of backup, restore, export and import of an export."""

import json
from contextlib import closing

import pytest

from memoryd.core.config import Settings
from memoryd.core.errors import InvalidInputError, NotFoundError
from memoryd.core.paths import HomePaths
from memoryd.formats.entry import LorebookEntry
from memoryd.memory import Memory
from memoryd.services.archive.service import ArchiveService
from memoryd.services.database import open_database
from memoryd.services.forgetting.plan import ErasureTarget
from memoryd.services.spaces import SpaceChange
from memoryd.store import migrate
from memoryd.store.memos import views
from memoryd.store.system import state, tokens
from memoryd.store.transfer import files
from tests.helpers.database import get_database
from tests.helpers.extraction import (
    add_messages,
    execute_sql,
    get_current_facts,
    get_fact_id,
    get_fact_statuses,
)
from tests.helpers.sample_memory import (
    SECRET,
    build_response_with_lore,
    find_files_containing,
    populate_memory,
)

pytestmark = pytest.mark.postgres


@pytest.fixture
def populated_memory(extracting_memory, llm, tmp_path):
    llm.respond = build_response_with_lore
    memory = populate_memory(extracting_memory)
    memory.editor.edit_memo("default", get_fact_id(memory, "User's job is baker"), "Bakes for a living")
    memory.editor.set_pinned("default", get_fact_id(memory, "User's city is Rome"))
    memory.lorebooks.add_entry("default", LorebookEntry(keys=["glade"], text="The glade is safe"))
    add_messages(memory, "<think>Hm.</think>Très bien 👍\u2028yes", role="assistant", day=6)
    add_messages(memory, "The code word is periwinkle", day=7)
    memory.forgetting.erase_target("default", ErasureTarget(text="periwinkle"))
    memory.consolidation.compact_spaces()
    execute_sql(memory, "DELETE FROM message WHERE external_id = 'm0.0'")
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": "From a file"}]))
    memory.importer.import_path(tmp_path / "chat.json", "other")
    memory.spaces.update_space("default", SpaceChange(persona="Tall", reads=["other"]))
    return memory


@pytest.fixture
def other_memory(tmp_path, embedder):
    """Yield a second installation, always on SQLite, in which the first ids are already in use."""
    settings = Settings().model_copy(update={"database_url": None})
    with closing(Memory(HomePaths.from_directory(tmp_path / "elsewhere"), settings, embedder)) as memory:
        assert get_database(memory).path
        add_messages(memory, "One", "Two", "Three", space="own")
        memory.editor.add_fact("own", "Likes tea")
        yield memory


def write_export(memory, path, *space_names):
    path.write_text("".join(memory.archive.export_spaces(space_names or None)), "utf-8")
    return path


def get_normalized_export(memory, *space_names):
    """Return the export records of `space_names`, with each id replaced by the index of its record."""
    records = [
        json.loads(record) for record in "".join(memory.archive.export_spaces(space_names)).split("\n")[1:-1]
    ]
    indexes = {
        (record["type"], record["id"]): index for index, record in enumerate(records) if "id" in record
    }
    referenced_types = {"said_in": "message", "sources": "message", "run_id": "run", "ended_run_id": "run"}
    for record in records:
        for part in (record, *record.get("changes", ())):
            for name in part.keys() & {"id", "memo_id", "other_id", "successor_id", *referenced_types}:
                record_type = referenced_types.get(name, part.get("type", "memo") if name == "id" else "memo")
                ids = part[name] if name == "sources" else [part[name]]
                part[name] = [indexes.get((record_type, record_id)) for record_id in ids]
    return records


def test_export_round_trip_is_lossless_and_idempotent(populated_memory, other_memory, tmp_path):
    export_path = write_export(populated_memory, tmp_path / "all.jsonl")
    expected = get_normalized_export(populated_memory, "default", "other")
    assert {record["type"] for record in expected} == {
        "space",
        "message",
        "run",
        "memo",
        "link",
        "source",
        "mark",
        "end",
    }
    assert "Restored 2 spaces" in str(other_memory.importer.import_path(export_path).restore_result)
    assert get_normalized_export(other_memory, "default", "other") == expected
    for memory in (other_memory, populated_memory):
        assert "adds nothing" in str(memory.archive.import_export_file(export_path))
        assert get_normalized_export(memory, "default", "other") == expected
    assert other_memory.status.get_status(["default"]).pending == 0
    assert "Miso" in other_memory.recall.search("default", "cat")[0].text
    assert add_messages(other_memory, "The code word is periwinkle") == [None]
    other_memory.consolidation.undo_run("default")


def test_an_export_from_sqlite_loads_into_the_database_under_test(memory, other_memory, tmp_path):
    other_memory.editor.edit_memo("own", get_fact_id(other_memory, "Likes tea", "own"), "Likes coffee")
    other_memory.consolidation.compact_spaces()
    memory.archive.import_export_file(write_export(other_memory, tmp_path / "own.jsonl", "own"))
    assert get_normalized_export(memory, "own") == get_normalized_export(other_memory, "own")


def test_exported_space_can_be_imported_under_new_name(populated_memory, tmp_path):
    populated_memory.archive.import_export_file(
        write_export(populated_memory, tmp_path / "one.jsonl", "default"), "copy"
    )
    assert get_fact_statuses(populated_memory, "copy") == get_fact_statuses(populated_memory)
    with pytest.raises(InvalidInputError, match="holds 3 spaces"):
        populated_memory.archive.import_export_file(
            write_export(populated_memory, tmp_path / "all.jsonl"), "copy"
        )
    with pytest.raises(NotFoundError):
        populated_memory.archive.export_spaces(["none"])


def test_import_does_not_revert_later_changes(populated_memory, home, tmp_path):
    export_path = write_export(populated_memory, tmp_path / "all.jsonl")
    add_messages(populated_memory, "My job is pilot", id="m3.0", day=3)
    populated_memory.consolidation.undo_run("default")
    populated_memory.forgetting.erase_target("default", ErasureTarget(text="Zorblaxin"))
    before = get_normalized_export(populated_memory, "default")
    populated_memory.archive.import_export_file(export_path)
    assert get_normalized_export(populated_memory, "default") == before
    assert find_files_containing(home, "Zorblaxin") == []


def test_import_skips_text_forgotten_in_target(populated_memory, other_memory, tmp_path):
    add_messages(other_memory, f"{SECRET}, I keep it at the Quay", chat="another")
    other_memory.forgetting.erase_target("default", ErasureTarget(chat="another"))
    assert other_memory.archive.import_export_file(
        write_export(populated_memory, tmp_path / "all.jsonl")
    ).forgotten_count
    assert "User's cat is Miso" in get_current_facts(other_memory)
    assert find_files_containing(other_memory.home, "Zorblaxin") == []


def test_export_round_trip_retains_fork_state(populated_memory, other_memory, tmp_path):
    fork = state.ForkState("parent", "", "branch", until=1_700_000_000.5, waiting=3, queued=True)
    with get_database(populated_memory).transaction() as session:
        state.set_fork(session, "default", fork)
    other_memory.archive.import_export_file(write_export(populated_memory, tmp_path / "all.jsonl"))
    with get_database(other_memory).read() as session:
        assert state.get_fork(session, "default") == fork


def test_corrupt_export_reports_line_number_and_imports_nothing(populated_memory, other_memory, tmp_path):
    export_path = write_export(populated_memory, tmp_path / "all.jsonl")
    lines = export_path.read_bytes().splitlines(keepends=True)
    content_by_error = {
        "line 9: the file is cut short": lines[:9],
        "line 9: it is not valid JSON": [*lines[:8], lines[8][:30]],
        "line 3: bad role": [*lines[:2], lines[2].replace(b'"user"', b'"ghost"'), *lines[3:]],
        "line 2: bad fork": [lines[0], lines[1].replace(b"{", b'{"fork":{"parent":7},', 1), *lines[2:]],
        "line 2: a message line cannot": [lines[0], *lines[2:]],
        f"line {len(lines) - 1}: it counts": [*lines[:4], *lines[5:]],
        "line 1: it has version 7": [lines[0].replace(b'"version":2', b'"version":7'), *lines[1:]],
    }
    for expected_error, content in content_by_error.items():
        export_path.write_bytes(b"".join(content))
        with pytest.raises(InvalidInputError, match=expected_error):
            other_memory.archive.import_export_file(export_path)
    assert other_memory.spaces.list_space_names() == ["own"]


def test_fact_sources_are_identical_for_long_and_short_listings(populated_memory, monkeypatch):
    expected = populated_memory.queries.list_facts("default", history=True)
    assert ["m2.1", "m4.0"] in [fact.sources for fact in expected]
    monkeypatch.setattr(views, "_MAX_IDS_PER_QUERY", 0)
    assert populated_memory.queries.list_facts("default", history=True) == expected


def test_markdown_export_lists_facts_and_escapes_markup(populated_memory, api):
    add_messages(populated_memory, "# Look\n![x](http://example.com/x) <b>")
    response = api.get("/v1/export", params={"space": "default", "format": "markdown"})
    assert "- User's city is Rome (2025-01-03, pinned)\n" in response.text
    assert "Oslo (2025-01-01, superseded 2025-01-03" in response.text
    assert "> \\# Look  \n> !\\[x\\](http://example.com/x) \\<b\\>" in response.text


def restore_backup(memory, path):
    memory.close()
    with closing(open_database(memory.home, memory.settings)) as db:
        return ArchiveService(db, memory.home).restore_backup(path)


def test_restore_reverts_to_backup_and_reapplies_erasures(populated_memory, open_memory, home, tmp_path):
    backup = populated_memory.archive.create_backup(tmp_path / "outside.db")
    [later_message_id] = add_messages(populated_memory, "Said after the backup")
    populated_memory.forgetting.erase_target("default", ErasureTarget(text="Zorblaxin"))
    expected = get_fact_statuses(populated_memory)
    epochs = execute_sql(populated_memory, "SELECT epoch FROM space")
    restore_result = restore_backup(populated_memory, backup)
    memory = open_memory()
    assert get_fact_statuses(memory) == expected
    assert find_files_containing(home, "Zorblaxin") == []
    assert find_files_containing(home, "Said after the backup") == [
        restore_result.previous_database_path.name
    ]
    assert not set(epochs) & set(execute_sql(memory, "SELECT epoch FROM space"))
    assert add_messages(memory, "A new message")[0] > later_message_id
    assert backup.stat().st_mode & 0o077 == 0


def test_invalid_backup_leaves_database_unchanged(memory, open_memory, tmp_path):
    memory.editor.add_fact("default", "Likes tea")
    backup_bytes = memory.archive.create_backup(tmp_path).read_bytes()
    for content in (
        b"",
        b"hello",
        backup_bytes[: len(backup_bytes) // 2],
        backup_bytes[:4096] + bytes(len(backup_bytes) - 4096),
    ):
        (tmp_path / "bad.db").write_bytes(content)
        with pytest.raises(InvalidInputError):
            restore_backup(open_memory(), tmp_path / "bad.db")
    with pytest.raises(InvalidInputError, match="exists already"):
        memory.archive.create_backup(tmp_path / "bad.db")
    assert get_current_facts(memory) == ["Likes tea"]


@pytest.mark.parametrize("wal_state", ["intact", "damaged"])
def test_restore_replaces_corrupt_database_with_leftover_wal(memory, open_memory, home, tmp_path, wal_state):
    if not get_database(memory).path:
        pytest.skip("damages a SQLite file")
    memory.editor.add_fact("default", "Likes tea")
    backup = memory.archive.create_backup(tmp_path / "copy.db")
    files.purge_deleted_data(get_database(memory))
    add_messages(memory, *(f"Said after the backup, {number}" * 50 for number in range(20)))
    wal_path = files.list_database_files(home.database_path)[1]
    wal_bytes = wal_path.read_bytes() if wal_state == "intact" else b"damaged" * 1000
    memory.close()
    home.database_path.write_bytes(b"damaged" * 1000)
    wal_path.write_bytes(wal_bytes)
    with closing(files.open_sqlite_file(home.database_path)) as db:
        assert ArchiveService(db, home).restore_backup(backup).previous_database_path.exists()
    assert get_current_facts(open_memory()) == ["Likes tea"]


def test_a_backup_is_taken_before_a_migration(memory, open_memory, home, monkeypatch):
    add_messages(memory, "Said before the upgrade")
    formats = migrate.list_schema_versions()
    monkeypatch.setattr(migrate, "list_schema_versions", lambda: [*formats, "9999"])
    open_memory()
    assert any(
        name.startswith("before-migration") for name in find_files_containing(home, "Said before the upgrade")
    )


def test_cli_backs_up_running_daemon_and_restores_corrupt_database(start_daemon, cli, home, tmp_path):
    daemon = start_daemon()
    daemon.post("/v1/facts", text="Likes tea")
    cli("backup", tmp_path / "copy.db")
    assert "already running" in cli("restore", tmp_path / "copy.db", "--yes", check=False).stderr
    daemon.__exit__()
    home.database_path.write_bytes(b"damaged" * 1000)
    assert "is kept in" in cli("restore", tmp_path / "copy.db", "--yes").stdout
    assert "Likes tea" in cli("export").stdout


def test_restore_into_empty_database_keeps_tokens_and_unreadable_rows(memory, other_memory, tmp_path):
    execute_sql(
        other_memory, "INSERT INTO message (role, content) VALUES ('user', CAST(x'636166e9' AS TEXT))"
    )
    other_memory.ingestion.ingest_pending_changes()
    with get_database(other_memory).transaction() as session:
        secret = tokens.create_token(session, "phone", ["aria"])
    memory.archive.restore_backup(other_memory.archive.create_backup(tmp_path / "one.db"))
    with get_database(memory).read() as session:
        assert tokens.find_token(session, secret).name == "phone"
    assert [failure.unreadable for failure in memory.status.get_status().failures] == [True]


def test_restore_lists_revoked_tokens(memory, other_memory, tmp_path, cli):
    add_messages(memory, "Just testing")
    memory.close()
    with get_database(other_memory).transaction() as session:
        tokens.create_token(session, "phone", ["aria"])
    output = cli("restore", str(other_memory.archive.create_backup(tmp_path / "one.db")), "--yes").stdout
    assert "revoked: phone" in " ".join(output.split())


def test_message_with_negative_id_is_exported_and_imported(memory, tmp_path, cli):
    execute_sql(memory, "INSERT INTO message (id, role, content) VALUES (-5, 'user', 'Below zero')")
    cli("export", str(tmp_path / "all.jsonl"))
    cli("import", str(tmp_path / "all.jsonl"), "--space", "copy", "--yes")
    assert execute_sql(memory, "SELECT text FROM turn WHERE space = 'copy'") == [("Below zero",)]
