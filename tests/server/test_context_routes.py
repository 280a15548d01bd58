"""Tests of the context, lore and space routes, and of their CLI commands."""

import json
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from memoryd.context.assembler import PromptRequest
from memoryd.core.types import Message
from memoryd.formats.cards import extract_prompt_parts
from memoryd.store.system import tokens
from tests.helpers.database import get_database
from tests.helpers.lore_files import CHARACTER, WORLD_INFO, build_card, encode_json, encode_png
from tests.helpers.prompts import strip_date_block

CAR_CHAT = [
    "I need a new car. I test drove a Honda CR-V and a Subaru Forester at Lakeside Motors today.",
    "Which did you prefer?",
    "The Forester, by a mile. But Mike, the salesman, kept pushing the extra warranty on it.",
    "You can always say no to that.",
    "I did. I bought the Subaru Forester from Mike, without the warranty.",
    "Congratulations!",
]


def post_context(api, text, **fields):
    response = api.post("/v1/context", json={"messages": [{"role": "user", "content": text}], **fields})
    assert response.status_code == 200, response.text
    return response.json()


def respond_with_car_lore(request):
    if request.name != "extraction":
        return {"text": "They talked about chess.", "threads": []}
    cited_numbers = re.findall(r"^(\d+) .*(?:Forester|Mike)", request.user, re.MULTILINE)
    text = "A Subaru Forester, bought at Lakeside Motors, where Mike pushed the extra warranty."
    entry = {
        "title": "Subaru Forester",
        "keys": ["Subaru", "Forester"],
        "text": text,
        "from": ",".join(cited_numbers),
    }
    return {"facts": [], "lore": [entry] if cited_numbers else [], "summary": ""}


@pytest.mark.parametrize("extractor", ["memory", "llm_memory"])
def test_lore_is_injected_2000_messages_after_its_source(request, llm, extractor):
    memory = request.getfixturevalue(extractor)
    llm.respond = respond_with_car_lore
    texts = [*CAR_CHAT, *(f"pawn to {n}" for n in range(2000))]
    start, roles = datetime(2026, 1, 1, tzinfo=UTC), ("user", "assistant")
    messages = [
        Message(roles[n % 2], text, created_at=start + timedelta(minutes=n)) for n, text in enumerate(texts)
    ]
    memory.ingestion.add_messages("s", "main", messages)
    memory.consolidation.compact_spaces()
    question = {"role": "user", "content": "I'm taking my Subaru in for maintenance"}
    prompt = memory.context.assemble_prompt(PromptRequest("s", [question], 2048, stored_chat=True))
    assert prompt.messages[-2]["content"] == "pawn to 1999"
    assert any(item.cause == "key" and "Subaru" in item.reason for item in prompt.injected)
    lore = " ".join(item.text for item in prompt.injected if item.kind == "lore")
    assert "Forester" in lore
    assert "Mike" in lore


def test_lore_changes_apply_to_next_prompt_and_injection_is_logged(api):
    entry = api.post("/v1/lore", json={"text": "Brine is a cat.", "keys": ["Brine"]}).json()
    [item] = post_context(api, "Brine!")["injected"]
    assert (item["kind"], item["id"]) == ("lore", entry["id"])
    assert item["tokens"] > 0
    api.patch(f"/v1/lore/{entry['id']}", json={"text": "Brine is a dog."})
    blocks = post_context(api, "Brine!", blocks_only=True, preview=True)
    assert blocks["messages"] == []
    assert "a dog" in blocks["turn_block"]
    assert post_context(api, "Brine!", budget_tokens=40, preview=True)["lore_left_out"] == [entry["id"]]
    api.post(f"/v1/memos/{entry['id']}/withdraw", json={})
    assert post_context(api, "Brine!", preview=True)["injected"] == []
    [injection] = api.get("/v1/injections").json()["injections"]
    assert injection["route"] == "api"
    assert injection["injected"][0]["id"] == entry["id"]


def test_rows_just_inserted_by_sql_appear_in_window(api, memory):
    if not get_database(memory).path:
        pytest.skip("writes with SQLite's own client")
    with closing(sqlite3.connect(get_database(memory).path)) as connection, connection:
        connection.execute("INSERT INTO message (role, content) VALUES ('user', 'Hi'), ('assistant', 'Ahoy')")
    assert [message["content"] for message in post_context(api, "Bye")["messages"][1:]] == [
        "Hi",
        "Ahoy",
        "Bye",
    ]
    assert len(post_context(api, "Bye", stored_chat=False)["messages"][1:]) == 1


def test_unusual_messages_are_returned_unchanged(api):
    api.post("/v1/lore", json={"text": "Unused.", "keys": ["zzz"]})
    unusual_messages = [
        {"role": "user", "name": "\ud83d", "content": "cut \ud83d \0"},
        {"role": "assistant", "content": [1]},
    ]
    for messages in (unusual_messages, [], [{"role": "system", "content": "Only this."}]):
        body = json.dumps({"messages": messages})
        response = api.post("/v1/context", content=body, headers={"Content-Type": "application/json"})
        assert strip_date_block(response.json()["messages"]) == messages


@pytest.mark.parametrize(
    ("body", "status", "expected_error"),
    [
        ({"messages": [{"content": "x"}]}, 422, "needs a role"),
        ({"messages": [{"role": "user", "content": 3}]}, 422, "text or a list"),
        ({"messages": [], "budget_tokens": 0}, 422, "budget_tokens"),
        ({"messages": [{"role": "user", "content": "猫" * 99}], "budget_tokens": 99}, 413, "newest message"),
    ],
)
def test_invalid_request_error_states_cause(api, body, status, expected_error):
    response = api.post("/v1/context", json=body)
    assert response.status_code == status
    assert expected_error in response.json()["error"]["message"]


def test_scoped_token_cannot_access_other_spaces(api, memory):
    for space in ("mine", "theirs"):
        memory.ingestion.add_messages(space, "main", [Message("user", f"Said in {space}.")])
    entry = api.post("/v1/lore", json={"space": "theirs", "text": "Private."}).json()
    with get_database(memory).transaction() as session:
        secret = tokens.create_token(session, "scoped", ["mine"], None)
    api.headers["Authorization"] = f"Bearer {secret}"
    assert [space["name"] for space in api.get("/v1/spaces").json()["spaces"]] == ["mine"]
    responses = [
        api.patch("/v1/spaces", json={"reads": ["theirs"]}),
        api.post("/v1/spaces/move-chat", json={"chat": "main", "to": "theirs"}),
        api.post("/v1/spaces/move-chat", json={"space": "theirs", "chat": "main", "to": "mine"}),
        api.post("/v1/context", json={"space": "theirs", "messages": []}),
        api.post("/v1/lore/import?space=theirs", content=encode_json(WORLD_INFO)),
        *(api.get(f"/v1/{path}?space=theirs") for path in ("lore", "lore/export", "injections")),
    ]
    assert {response.status_code for response in responses} == {403}
    assert api.patch(f"/v1/lore/{entry['id']}", json={"text": "Changed."}).status_code == 404


def test_a_chat_moves_to_another_space(api, memory):
    memory.ingestion.add_messages("a/b", "trip", [Message("user", "We sail at dawn.")])
    response = api.post("/v1/spaces/move-chat", json={"space": "a/b", "chat": "trip", "to": "c"})
    assert response.json() == {"messages": 1}
    assert [space["chats"] for space in api.get("/v1/spaces").json()["spaces"]] == [{}, {"trip": 1}]
    assert api.patch("/v1/spaces", json={"space": "c", "reads": ["typo"]}).status_code == 400


def test_card_without_data_wrapper_is_parsed():
    assert extract_prompt_parts(CHARACTER)["card"].endswith("{{char}}'s personality: dry")


def test_cli_imports_card_prints_context_and_exports_lore(cli, tmp_path):
    (tmp_path / "Ilse.png").write_bytes(encode_png(ccv3=build_card(3)))
    assert "2 added" in cli("space", "set", "--card", tmp_path / "Ilse.png", "--user", "Sam").stdout
    output = cli("context", "Where is Brine?").stdout
    assert "Ilse keeps a lighthouse and distrusts Sam." in output
    assert "one-eyed cat" in output
    assert 'the key "Brine"' in output
    assert "@@" not in output
    cli("lore", "export", tmp_path / "out.json", "--format", "card-v3")
    assert json.loads((tmp_path / "out.json").read_bytes()) == build_card(3)
