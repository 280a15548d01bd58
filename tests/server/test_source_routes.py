"""Entry points of the sources: `memoryd import`, the frontend sync routes and the daemon's watcher."""

import time

from memoryd.core.config import SourceSettings
from memoryd.core.types import ExtractionState
from memoryd.store.system import tokens
from tests.helpers.database import get_database
from tests.helpers.processes import wait_until
from tests.helpers.source_files import (
    MIRA_SPACE,
    build_dialogue,
    build_webui_row,
    get_live_turns,
    get_turn_texts,
    save_chat,
    write_json,
    write_jsonl,
)

SYNC_REQUEST_BODY = {"handle": "default-user", "card": "Mira.png", "chat": "one"}


def test_only_approved_history_is_queued_for_extraction(memory, cli, llm, tmp_path, monkeypatch):
    monkeypatch.setenv("MEMORYD_LLM__BASE_URL", llm.url)
    age_days_by_text = {"Last year": 365, "Yesterday": 1}
    rows = [
        {"role": "user", "content": text, "created_at": time.time() - age_days * 86400}
        for text, age_days in age_days_by_text.items()
    ]
    output = cli("import", write_jsonl(tmp_path / "log.jsonl", rows), input="").stdout
    assert "2 new" in output
    assert "2 messages, about 1 call" in output
    assert [turn.work for turn in get_live_turns(memory)] == [ExtractionState.HELD, ExtractionState.HELD]
    cli("import", "--held", "--days", 7)
    assert [turn.work for turn in get_live_turns(memory)] == [ExtractionState.HELD, ExtractionState.PENDING]
    other_row = {"role": "user", "content": "Another file", "created_at": time.time()}
    cli("import", write_jsonl(tmp_path / "other.jsonl", [other_row]), "--yes")
    assert [turn.work for turn in get_live_turns(memory)] == [
        ExtractionState.HELD,
        ExtractionState.PENDING,
        ExtractionState.PENDING,
    ]


def test_daemon_watches_data_directory_added_at_runtime(start_daemon, home, tmp_path):
    save_chat(tmp_path / "data", "one", build_dialogue("Welcome", "I am allergic to walnuts."))
    daemon = start_daemon()
    home.config_path.write_text(
        f"[sources.st]\nkind = 'sillytavern'\npath = '{tmp_path}/data'\npoll_seconds = 0.1"
    )
    assert daemon.post("/v1/sources/reload") == ["st"]
    wait_until(lambda: "walnuts" in str(daemon.get("/v1/facts", space=MIRA_SPACE)))
    save_chat(tmp_path / "data", "one", build_dialogue("Welcome", "Hello."))
    wait_until(lambda: "walnuts" not in str(daemon.get("/v1/facts", space=MIRA_SPACE)))


def test_extension_routes_sync_chat_and_start_it_fresh(memory, api, tmp_path):
    def post_action(action, **overrides):
        return api.post(f"/v1/sources/sillytavern/{action}", json=SYNC_REQUEST_BODY | overrides)

    assert post_action("sync").status_code == 404
    memory.settings.sources["st"] = SourceSettings(kind="sillytavern", path=tmp_path / "data")
    save_chat(tmp_path / "data", "one", build_dialogue("Welcome", "Hello"))
    assert post_action("sync").json() == {
        "space": MIRA_SPACE,
        "chat": "one",
        "fresh": False,
        "shared": False,
        "parent": None,
        "char_space": None,
    }
    assert get_turn_texts(memory, MIRA_SPACE) == ["Welcome", "Hello"]
    assert post_action("sync", chat="not saved yet").json()["space"] == MIRA_SPACE
    save_chat(tmp_path / "data", "fork", build_dialogue("Welcome"), main_chat="one")
    assert post_action("sync", chat="fork").json()["parent"] == MIRA_SPACE
    assert post_action("fresh", fresh=True).json() == {
        "space": f"{MIRA_SPACE}/one",
        "chat": "one",
        "fresh": True,
        "shared": False,
        "parent": None,
        "char_space": None,
    }
    assert post_action("sync").json()["fresh"]
    assert [
        post_action("sync", **invalid_fields).status_code
        for invalid_fields in ({"chat": "../x"}, {"card": ".."}, {"handle": "bo"})
    ] == [400, 400, 404]


def test_new_character_joins_the_identity_and_its_opt_out_persists(memory, api, tmp_path):
    def is_shared(action="sync", **overrides):
        return api.post(f"/v1/sources/sillytavern/{action}", json=SYNC_REQUEST_BODY | overrides).json()[
            "shared"
        ]

    memory.settings.sources["st"] = SourceSettings(
        kind="sillytavern", path=tmp_path / "data", share_identity=True
    )
    save_chat(tmp_path / "data", "one", build_dialogue("Welcome", "Hello"))
    save_chat(tmp_path / "data", "fork", build_dialogue("Welcome"), main_chat="one")
    assert [is_shared(), is_shared(chat="fork")] == [True, True]
    assert memory.spaces.get_identity(MIRA_SPACE) == "sillytavern/default-user"
    assert not is_shared("share", chat="fork", shared=False)
    save_chat(tmp_path / "data", "two", build_dialogue("Good morning", "Hi"))
    assert not is_shared(chat="two")
    assert is_shared("share", shared=True)
    assert is_shared(chat="fork")
    assert not is_shared("fresh", fresh=True)


def test_previously_synced_chat_resolves_while_file_is_corrupt(memory, api, tmp_path):
    memory.settings.sources["st"] = SourceSettings(kind="sillytavern", path=tmp_path / "data")
    path = save_chat(tmp_path / "data", "one", build_dialogue("Welcome"))
    valid_content, status_codes = path.read_text(), []
    for text in (valid_content[:-5], valid_content, valid_content[:-5]):
        path.write_text(text)
        status_codes.append(api.post("/v1/sources/sillytavern/sync", json=SYNC_REQUEST_BODY).status_code)
    assert status_codes == [400, 200, 200]


def test_scoped_token_cannot_sync_other_frontends(memory, api, tmp_path):
    memory.settings.sources["st"] = SourceSettings(kind="sillytavern", path=tmp_path / "data")
    save_chat(tmp_path / "data", "one", build_dialogue("Welcome"))
    with get_database(memory).transaction() as session:
        secret = tokens.create_token(session, "other", prefix="elsewhere/")
    scoped_headers = {"Authorization": f"Bearer {secret}"}
    unknown_source_requests = [
        ("sillytavern", SYNC_REQUEST_BODY | change) for change in ({"handle": "bo"}, {"source": "other"})
    ]
    for route, body in (
        ("sillytavern", SYNC_REQUEST_BODY),
        *unknown_source_requests,
        ("openwebui", {"user_id": "ann"}),
    ):
        assert api.post(f"/v1/sources/{route}/sync", json=body, headers=scoped_headers).status_code == 403
    assert get_turn_texts(memory, MIRA_SPACE) == []


def sync_webui_chat(api, *id_text_pairs, chat_id="w1", **extra_fields):
    messages = [
        {"id": id, "role": "user" if id[0] == "q" else "assistant", "content": text}
        for id, text in id_text_pairs
    ]
    body = {
        "user_id": "ann",
        "chat_id": chat_id,
        "messages": [{"role": "system", "content": "Be kind"}, *messages],
    }
    return api.post("/v1/sources/openwebui/sync", json=body | extra_fields).json()


def test_filter_records_regenerations_and_deduplicates_with_import(memory, api, tmp_path):
    memory.importer.import_path(write_json(tmp_path / "export.json", [build_webui_row()]))
    first_exchange = [("q", "I row on Sundays"), ("a", "On which lake?")]
    assert sync_webui_chat(api, *first_exchange, ("q2", "Mjøsa"), ("a2", "Cold"))["added"] == 2
    assert sync_webui_chat(api, *first_exchange, ("q2", "Mjøsa"), ("a3", "Lovely"))["retracted"] == 1
    sync_webui_chat(api, ("q4", "Only the end"), partial=True)
    assert sync_webui_chat(api, ("q", "A secret"), chat_id="temporary:1")["space"] == "openwebui/ann"
    memory.importer.import_path(tmp_path / "export.json")
    assert [(turn.text, turn.work) for turn in get_live_turns(memory, "openwebui/ann")] == [
        *((text, ExtractionState.HELD) for _, text in first_exchange),
        *((text, ExtractionState.PENDING) for text in ("Mjøsa", "Lovely", "Only the end")),
    ]


def test_long_unseen_chat_awaits_approval_except_last_exchange(memory, api):
    sync_webui_chat(api, *((f"{'qa'[number % 2]}{number}", str(number)) for number in range(40)))
    assert get_turn_texts(memory, "openwebui/ann") == [str(number) for number in range(40)]
    assert [
        turn.text for turn in get_live_turns(memory, "openwebui/ann") if turn.work == ExtractionState.PENDING
    ] == ["38", "39"]
