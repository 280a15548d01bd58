"""Data stored by the first release (revision 0001, export version 1) opens with all of its content.

Commit 4a9475d wrote the files in data/release_0001 from a model-written chat. Never regenerate them.
They are a SQLite database with rows in every table, a pg_dump of the same content, its export, and the
responses of some GET routes.
"""

import json
import lzma
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.helpers.extraction import execute_sql

pytestmark = pytest.mark.postgres

DATA_DIRECTORY = Path(__file__).parents[1] / "data" / "release_0001"
SCOPED_TOKEN = "md_U8UgEzEYPRunPUlQZKY4Gpx6rHt-MlPcZ-rY4BM7qDo"
QUEUED_TEXT = "My river is Tiber"  # inserted with SQL after the export, and still in message_change
REFERENCED_TYPES = {
    **dict.fromkeys(("said_in", "sources"), "message"),
    **dict.fromkeys(("run_id", "ended_run_id"), "run"),
    **dict.fromkeys(("memo_id", "other_id", "successor_id"), "memo"),
}


def read_fixture(name):
    return lzma.decompress((DATA_DIRECTORY / f"{name}.xz").read_bytes())


def extract_fixture(name, directory):
    directory.mkdir(exist_ok=True)
    (directory / name).write_bytes(read_fixture(name))
    return directory / name


def parse_export(content):
    """Group the records in `content` by (space, type), omitting the record for `QUEUED_TEXT`."""
    groups, space = defaultdict(list), None
    for record in map(json.loads, content.splitlines()[:-1]):
        space = record["name"] if record["type"] == "space" else space
        record.pop("exported_at", None)
        record.pop("version", None)
        if record.get("text") != QUEUED_TEXT:
            groups[space, record["type"]].append(record)
    return dict(groups)


def normalize_ids(groups):
    """Replace each id by its record's index, since an import assigns new ids."""
    indexes = {
        (record["type"], record["id"]): index
        for records in groups.values()
        for index, record in enumerate(records)
        if "id" in record
    }
    for record in (record for records in groups.values() for record in records):
        for fields in (record, *record.get("changes", ())):
            record_types = REFERENCED_TYPES | {"id": fields.get("type", "memo")}
            for name in fields.keys() & record_types.keys():
                ids = fields[name] if name == "sources" else [fields[name]]
                fields[name] = [indexes.get((record_types[name], old_id)) for old_id in ids]
    return groups


def select_fields(actual, expected):
    """Return `actual` without the dictionary keys that `expected` lacks, which later versions may add."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_fields(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_fields, actual, expected, strict=True))
    return actual


def assert_export_matches(api, expected, normalize=lambda groups: groups):
    actual, expected = normalize(parse_export(api.get("/v1/export").content)), normalize(expected)
    assert select_fields(actual, expected) == expected


def assert_tombstones_apply(api):
    message = {"role": "user", "content": "The door code word is periwinkle"}
    assert api.post("/v1/messages", json={"messages": [message]}).json() == {"ids": [None]}


def assert_database_is_complete(api, memory):
    assert_export_matches(api, parse_export(read_fixture("export.jsonl")))
    for path, expected in json.loads(read_fixture("responses.json")).items():
        assert select_fields(api.get(path).json(), expected) == expected, path
    assert execute_sql(
        memory, "SELECT job, calls, prompt_tokens, completion_tokens FROM usage ORDER BY job"
    ) == [
        ("extraction", 8, 800, 160),
        ("recap", 2, 200, 40),
    ]
    headers = {"Authorization": f"Bearer {SCOPED_TOKEN}"}
    for space, status_code in {"default": 200, "Wren/Überland": 200, "imported": 403}.items():
        assert api.get("/v1/facts", params={"space": space}, headers=headers).status_code == status_code

    # This test embeds no messages, so a semantic match must come from a stored vector.
    assert api.get("/v1/status").json()["unindexed"] == 1
    for query, expected in {"bicycle colour": "My bike is red", "Tiber": QUEUED_TEXT}.items():
        hits = api.post("/v1/recall", json={"query": query, "kinds": ["message"]}).json()["hits"]
        assert hits[0]["text"].startswith(expected)

    assert_tombstones_apply(api)
    execute_sql(memory, "INSERT INTO message (role, content) VALUES ('user', 'I live in Lisbon.')")
    api.post("/v1/compact", json={"space": "default"}).raise_for_status()
    assert api.get("/v1/status", params={"space": "default"}).json()["pending"] == 0
    assert "Lisbon" in api.get("/v1/facts", params={"all": True}).text


@pytest.fixture
def released_database(home, database_url):
    if database_url is None:
        extract_fixture("memoryd.db", home.database_path.parent)
        return
    with closing(psycopg.connect(database_url.replace("+psycopg", ""), autocommit=True)) as connection:
        [schema] = connection.execute("SELECT current_schema()").fetchone()
        connection.execute(read_fixture("postgres.sql").decode().replace("released_schema", schema))


@pytest.fixture
def restored_backup(cli, tmp_path):
    cli("restore", extract_fixture("memoryd.db", tmp_path), "--yes")


@pytest.fixture
def imported_export(cli, tmp_path):
    cli("import", extract_fixture("export.jsonl", tmp_path))


def test_released_database_opens(released_database, api, memory):
    assert_database_is_complete(api, memory)


def test_released_backup_is_restored(restored_backup, api, memory):
    assert_database_is_complete(api, memory)


def test_released_export_is_imported(imported_export, api):
    expected = parse_export(read_fixture("export.jsonl"))
    for message in expected["default", "message"]:
        if message["work"] == "pending":  # an import queues it as history
            del message["work"], message["backlog"]
    assert_export_matches(api, expected, normalize_ids)
    assert_tombstones_apply(api)
