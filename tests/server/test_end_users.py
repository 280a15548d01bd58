"""Tests of end-user identification in requests, and of token scopes."""

import threading

import pytest

from memoryd.core.types import Message
from memoryd.formats.entry import LorebookEntry
from memoryd.services.forgetting.plan import ErasureTarget
from memoryd.services.spaces import SpaceChange
from memoryd.store.end_users import SINGLE_USE_THRESHOLD
from tests.helpers.extraction import add_messages, build_extraction, execute_sql
from tests.helpers.processes import wait_until
from tests.server import test_proxy
from tests.server.test_proxy import CAT_MESSAGE, QUESTION

listener, start_proxy, proxy = test_proxy.listener, test_proxy.start_proxy, test_proxy.proxy

IDENTIFIERS = {
    "user": lambda name: {"user": name},
    "safety_identifier": lambda name: {"safety_identifier": name, "user": "the-application"},
    "metadata": lambda name: {"metadata": {"user_id": name}},
    "pipeline_object": lambda name: {"user": {"id": name, "role": "user"}},
    "memoryd_user": lambda name: {"memoryd_user": name, "safety_identifier": "the-application"},
    "id_header": lambda name: {"headers": {"X-OpenWebUI-User-Id": name}, "user": "the-application"},
    "email_header": lambda name: {"headers": {"X-OpenWebUI-User-Email": name}},
    "name_header": lambda name: {"headers": {"X-OpenWebUI-User-Name": name}},
}


def is_cat_in_last_prompt(llm):
    return "Miso" in str(llm.requests[-1].messages)


def test_every_identifier_separates_users_by_the_same_rule(proxy, llm):
    proxy.add_indexed_fact(CAT_MESSAGE, "aria/openwebui/alice")
    for source, build_fields in IDENTIFIERS.items():
        for name, expected in (("alice", True), ("bob", False)):
            proxy.post_chat(QUESTION, **build_fields(name)).raise_for_status()
            assert is_cat_in_last_prompt(llm) == expected, (source, name)
    assert llm.requests[0].body["user"] == "alice"
    assert set(proxy.stop_and_get_texts()) == {"aria/openwebui/alice", "aria/openwebui/bob"}


def test_forgetting_a_user_erases_an_exchange_that_is_still_queued(proxy, monkeypatch):
    record_window, has_forgotten = proxy.memory.recorder.record_window, threading.Event()

    def record_late(*arguments):
        has_forgotten.wait(1)  # times out only if `forget` waits for this write
        return record_window(*arguments)

    monkeypatch.setattr(proxy.memory.recorder, "record_window", record_late)
    headers = {"X-Memoryd-User": "alice"}
    proxy.post_chat(CAT_MESSAGE, headers=headers).raise_for_status()
    body = {"space": "aria", "everything": True, "confirm": True}
    proxy.http.post("/v1/forget", json=body, headers=headers).raise_for_status()
    has_forgotten.set()
    assert proxy.stop_and_get_texts() == {}


def test_blank_numeric_and_oversized_ids_do_not_break_a_chat(proxy):
    for user_id in (None, "", " ", 0, "猫" * 100 + "a", "猫" * 100 + "b"):
        proxy.post_chat("Hi", user=user_id, prompt_cache_key="conversation-1").raise_for_status()
    shared, numeric, *hashed = proxy.stop_and_get_texts()
    assert shared == "aria"
    assert numeric == "aria/openwebui/0"
    assert len(hashed) == 2


def test_single_use_ids_are_reported_until_the_field_is_ignored(proxy, llm):
    proxy.add_indexed_fact(CAT_MESSAGE)
    for index in range(SINGLE_USE_THRESHOLD):
        proxy.post_chat(QUESTION, user=f"request-{index}")
    problem = wait_until(lambda: proxy.memory.status.get_status().problems.get("proxy_user:aria"))
    assert "`memoryd space set --space aria --ignore-field user`" in problem
    proxy.http.patch("/v1/spaces", json={"space": "aria", "ignore_fields": ["user"]}).raise_for_status()
    proxy.post_chat(QUESTION, user="request-99")
    assert is_cat_in_last_prompt(llm)
    proxy.post_chat(QUESTION, user="request-100", safety_identifier="bob")
    assert not is_cat_in_last_prompt(llm)
    assert proxy.stop_and_get_status().problems == {}


def test_returning_users_are_not_reported(proxy):
    for index in [*range(SINGLE_USE_THRESHOLD), 1]:
        proxy.post_chat("Hi", user=f"person-{index}")
    assert proxy.stop_and_get_status().problems == {}


def test_the_ignored_fields_survive_export_and_import(memory, cli, tmp_path):
    cli("space", "set", "--space", "aria", "--ignore-field", "user")
    export_path = tmp_path / "aria.jsonl"
    export_path.write_text("".join(memory.archive.export_spaces(["aria"], "jsonl")))
    cli("import", export_path, "--space", "copy")
    assert [space.ignore_fields for space in memory.spaces.list_spaces(bool)] == [["user"], ["user"]]


def test_the_upgrade_step_copies_a_shared_memory_to_its_user(proxy, llm, cli, tmp_path):
    proxy.post_chat(CAT_MESSAGE)
    wait_until(lambda: proxy.memory.status.get_status().messages == 2)
    cli("export", tmp_path / "aria.jsonl", "--space", "aria")
    cli("import", tmp_path / "aria.jsonl", "--space", "aria/openwebui/alice")
    proxy.memory.recall.index_pending()
    proxy.post_chat(QUESTION, user="alice")
    assert is_cat_in_last_prompt(llm)
    assert QUESTION in proxy.stop_and_get_texts()["aria/openwebui/alice"]


def create_token_header(api, **scope):
    token = api.post("/v1/tokens", json={"name": "client", **scope}).json()["token"]
    return {"Authorization": f"Bearer {token}"}


@pytest.mark.parametrize(
    ("scope", "allowed", "forbidden"),
    [
        ({"spaces": ["aria"]}, ["aria", "aria/openwebui/al"], ["aria/notes", "aria/openwebui/al/x", "arias"]),
        ({"spaces": ["aria/openwebui/al"]}, ["aria/openwebui/al"], ["aria", "aria/openwebui/alice"]),
        ({"prefix": "ann"}, ["ann", "ann/x"], ["anna", "anna/x", "ann-marie", "ann b", "Ann/x"]),
        ({"prefix": "bot_"}, ["bot_1"], ["bot", "bots"]),
    ],
)
def test_token_can_access_exactly_the_spaces_in_its_scope(api, memory, scope, allowed, forbidden):
    headers = create_token_header(api, **scope)
    for space in allowed + forbidden:
        memory.ingestion.add_messages(space, "main", [Message("user", "Hello")])
        response = api.get("/v1/facts", params={"space": space}, headers=headers)
        assert response.status_code == (200 if space in allowed else 403), space
    assert {space["name"] for space in api.get("/v1/spaces", headers=headers).json()["spaces"]} == set(
        allowed
    )
    assert api.get("/v1/status", headers=headers).json()["messages"] == len(allowed)


def test_a_user_header_selects_the_users_space_on_the_other_routes(api):
    token = create_token_header(api, spaces=["aria"])
    alice, bob = (token | {"X-OpenWebUI-User-Id": name} for name in ("alice", "bob"))
    api.post("/v1/facts", json={"text": CAT_MESSAGE}, headers=alice).raise_for_status()
    for params in ({}, {"space": "aria"}, {"space": "aria/openwebui/alice"}):
        assert "Miso" in api.get("/v1/facts", params=params, headers=alice).text
        for path in ("/v1/facts", "/v1/export"):
            assert "Miso" not in api.get(path, params=params, headers=bob).text
    assert api.get("/v1/spaces", headers=bob).json() == {"spaces": []}
    assert api.get("/v1/facts", headers=token | {"X-Memoryd-User": "{{USER_ID}}"}).status_code == 400


def test_space_header_selects_the_space_on_the_other_routes(api, memory):
    header = {"X-Memoryd-Space": "my%20diary"}
    api.post("/v1/facts", json={"text": CAT_MESSAGE}, headers=header).raise_for_status()
    assert memory.spaces.list_space_names() == ["my diary"]
    assert api.get("/v1/facts", headers=header | create_token_header(api, spaces=["aria"])).status_code == 403
    assert api.get("/v1/facts", headers={"X-Memoryd-Space": "{{char}}"}).status_code == 400


def test_proxy_does_not_nest_a_space_that_is_already_the_users(proxy):
    headers = proxy.create_token_headers("aria/openwebui/alice")
    proxy.post_chat("Hi", path="/v1/chat/completions", headers=headers, user="alice").raise_for_status()
    assert list(proxy.stop_and_get_texts()) == ["aria/openwebui/alice"]


def get_prompt_text(api, text, space="aria/openwebui/bob"):
    body = {"space": space, "messages": [{"role": "user", "content": text}]}
    return str(api.post("/v1/context", json=body).raise_for_status().json()["messages"])


def test_user_space_inherits_authored_lore_and_prompt_but_no_personal_memory(api, memory):
    entry = memory.lorebooks.add_entry("aria", LorebookEntry(keys=["Vell"], text="Vell floats on a lake."))
    memory.lorebooks.add_entry("world", LorebookEntry(keys=["Orm"], text="Dragons sleep through the winter."))
    memory.spaces.update_space(
        "aria", SpaceChange(system="Speak in verse.", persona="A nurse in Leeds.", reads=["world"])
    )
    for space in ("aria", "world", "aria/openwebui/alice"):
        memory.editor.add_fact(space, CAT_MESSAGE)
        memory.editor.add_profile_line(space, CAT_MESSAGE)
        add_messages(memory, CAT_MESSAGE, space=space)
    memory.recall.index_pending()
    prompt_text = get_prompt_text(api, f"Tell me about Vell. {QUESTION}")
    assert "Speak in verse" in prompt_text
    assert "floats on a lake" in prompt_text
    assert "Miso" not in prompt_text
    assert "Leeds" not in prompt_text
    assert "the winter" in get_prompt_text(api, "Do dragons sleep in winter?")
    assert "floats" not in get_prompt_text(api, "Tell me about Vell", "aria/notes")

    add_messages(memory, "Hello", space="aria/openwebui/bob")
    plan = memory.forgetting.plan_erasure("aria/openwebui/bob", ErasureTarget(text="Vell"))
    assert "'aria', which this space inherits" in plan.remaining_matches[0]
    memory.lorebooks.edit_entry("aria", entry.id, {"text": "Vell has sunk."})
    memory.spaces.update_space("aria/openwebui/bob", SpaceChange(system="Speak in prose."))
    prompt_text = get_prompt_text(api, "Tell me about Vell")
    assert "has sunk" in prompt_text
    assert "Speak in prose" in prompt_text
    assert "verse" not in prompt_text


def test_learned_lore_is_not_inherited_even_if_pinned(api, memory):
    entry = memory.lorebooks.add_entry("aria", LorebookEntry(keys=["Miso"], text="Sleeps on the piano."))
    (turn_id,) = add_messages(memory, CAT_MESSAGE, space="aria")
    execute_sql(memory, "UPDATE memo SET origin = 'llm'")
    execute_sql(memory, f"INSERT INTO evidence (memo_id, turn_id) VALUES ({entry.id}, {turn_id})")
    assert "piano" not in get_prompt_text(api, "Who is Miso?")
    memory.editor.set_pinned("aria", entry.id)
    assert "piano" not in get_prompt_text(api, "Who is Miso?")


def test_user_space_inherits_the_frame(llm_memory, llm):
    llm.respond = lambda request: build_extraction()
    llm_memory.spaces.update_space("aria", SpaceChange(frame="story"))
    add_messages(llm_memory, "I am the queen of Vell", space="aria/openwebui/bob")
    llm_memory.consolidation.compact_spaces()
    assert "This chat is role-play." in llm.requests[0].user


def test_retrieved_documents_are_not_part_of_the_recall_query(proxy, llm):
    proxy.add_indexed_fact(CAT_MESSAGE)
    template = 'Cite.\n<context>\n<source id="1">{}</source>\n</context>\n\n{}'
    unrelated_text = "How are corporate bonds taxed?"
    proxy.post_chat(template.format(f"{QUESTION} " * 20, unrelated_text))
    assert not is_cat_in_last_prompt(llm)
    proxy.post_chat(template.format(f"{unrelated_text} " * 200, QUESTION))
    assert is_cat_in_last_prompt(llm)
