"""A message time without a zone is in the configured zone on every path, and stored times do not move."""

import json
import lzma
import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from memoryd.server.app import create_app
from tests.helpers.extraction import execute_sql
from tests.helpers.processes import TOKEN
from tests.helpers.source_files import create_source_poller

NAIVE_TIME = "2026-06-05 20:00:00"
INSERT = "INSERT INTO message (role, content, created_at) VALUES ('user', :content, :created_at)"


def get_times(memory):
    memory.ingestion.ingest_pending_changes()
    return dict(execute_sql(memory, "SELECT text, said_at FROM turn"))


def to_timestamp(offset, value=NAIVE_TIME):
    return datetime.fromisoformat(value + offset).timestamp()


def post_message(memory, **message):
    with TestClient(create_app(memory, [TOKEN]), base_url="http://localhost") as client:
        body, headers = {"messages": [{"role": "user"} | message]}, {"Authorization": f"Bearer {TOKEN}"}
        client.post("/v1/messages", json=body, headers=headers).raise_for_status()


@pytest.mark.parametrize(("source_settings", "table_offset"), [({}, "-07:00"), ({"timezone": "UTC"}, "Z")])
def test_every_path_uses_configured_zone(open_memory, tmp_path, source_settings, table_offset):
    memory = open_memory(timezone="America/Los_Angeles")
    execute_sql(memory, INSERT, content="sql", created_at=NAIVE_TIME)
    post_message(memory, content="api", created_at=NAIVE_TIME)
    path = tmp_path / "chat.jsonl"
    path.write_text(json.dumps({"role": "user", "content": "file", "created_at": NAIVE_TIME}))
    memory.importer.import_path(path)
    with closing(sqlite3.connect(tmp_path / "app.db", isolation_level=None)) as db:
        db.execute(
            f"CREATE TABLE log AS SELECT 1 AS id, 'user' AS role, 'table' AS content, '{NAIVE_TIME}' AS at"
        )
    create_source_poller(
        memory,
        kind="table",
        url=f"sqlite:///{tmp_path}/app.db",
        table="log",
        columns={"created_at": "at"},
        **source_settings,
    )()
    expected = dict.fromkeys(("sql", "api", "file"), to_timestamp("-07:00"))
    assert get_times(memory) == expected | {"table": to_timestamp(table_offset)}


def test_edit_keeps_time_after_zone_change(open_memory):
    memory = open_memory(timezone="Asia/Tokyo")
    execute_sql(memory, INSERT, content="before", created_at=NAIVE_TIME)
    get_times(memory)
    memory = open_memory(timezone="Europe/Berlin")
    execute_sql(memory, "UPDATE message SET content = 'after'")
    assert get_times(memory) == {"after": to_timestamp("+09:00")}


def test_times_from_before_upgrade_stay_in_utc(open_memory, home):
    home.data_directory.mkdir()
    released_path = Path(__file__).parents[1] / "data" / "release_0001" / "memoryd.db.xz"
    home.database_path.write_bytes(lzma.decompress(released_path.read_bytes()))
    memory = open_memory(timezone="Asia/Tokyo", database_url=f"sqlite:///{home.database_path}")
    post_message(memory, content="resent", created_at="2020-01-01 09:00")
    post_message(memory, content="new", created_at="2099-01-01 09:00")
    times = get_times(memory)
    assert times["resent"] == to_timestamp("Z", "2020-01-01 09:00")
    assert times["new"] == to_timestamp("+09:00", "2099-01-01 09:00")
