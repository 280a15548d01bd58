"""Tests of the message, fact and job routes, and of the request guard middleware."""

import pytest
from fastapi.testclient import TestClient

from memoryd.core import limits
from memoryd.server.app import create_app
from tests.helpers.database import get_database
from tests.helpers.processes import TOKEN


def post_message(api, content, **fields):
    return api.post(
        "/v1/messages", json={"space": None, "messages": [{"role": "user", "content": content, **fields}]}
    )


def test_posted_message_yields_fact_that_cites_its_external_id(api):
    assert (
        post_message(
            api, "I live in Oslo.", id="first", name=None, created_at="2025-01-01T10:00:00Z"
        ).status_code
        == 200
    )
    assert api.get("/v1/status").json()["pending"] == 1
    assert api.post("/v1/compact", json={}).json()["extracted"] == 1
    [fact] = api.get("/v1/facts").json()["facts"]
    assert (fact["sources"], fact["frame"]) == (["first"], "real")
    assert "Oslo" in api.get("/v1/profile").json()["text"]
    assert [
        len(api.get("/v1/facts", params={"as_of": day}).json()["facts"])
        for day in ("2024-12-31", "2025-01-01")
    ] == [0, 1]
    edited = api.patch(f"/v1/memos/{fact['id']}", json={"text": "Lives in Bergen", "pinned": True}).json()
    assert edited["pinned"] is True
    assert len(edited["history"]) == 2
    assert edited["messages"][0]["id"] == "first"


def test_invalid_message_rejects_request_and_error_gives_its_index(api):
    valid_message = {"role": "user", "content": "fine"}
    response = api.post(
        "/v1/messages", json={"messages": [valid_message, valid_message | {"created_at": "01/02/2025"}]}
    )
    assert response.status_code == 400
    assert "messages.1" in response.json()["error"]["message"]
    assert api.get("/v1/status").json()["messages"] == 0


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Host": "rebound.example"}, 403),
        ({"Origin": "http://localhost:9999"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost"}, 200),
    ],
)
def test_token_host_and_origin_are_validated(api, headers, status):
    assert api.get("/v1/status", headers=headers).status_code == status


def test_requests_over_size_or_depth_limit_are_rejected(api):
    json_headers = {"Content-Type": "application/json"}
    assert api.post("/v1/messages", content=b"[" * 100 + b"]" * 100, headers=json_headers).status_code == 413
    assert (
        api.post("/v1/messages", content=b" " * (limits.REQUEST_BYTES + 1), headers=json_headers).status_code
        == 413
    )
    for encoding, status in (("utf-8-sig", 413), ("utf-16", 400)):
        assert (
            api.post("/v1/messages", content=("[" * 100).encode(encoding), headers=json_headers).status_code
            == status
        )
    assert post_message(api, "x" * (limits.MESSAGE_CHARS + 1)).status_code == 413
    assert post_message(api, '\\"' + "[" * 500).status_code == 200


def test_metrics_report_pending_messages_and_recall_latency(api):
    post_message(api, "hello")
    api.post("/v1/recall", json={"query": "hello"})
    lines = api.get("/metrics").text.splitlines()
    assert {"memoryd_pending_messages 1.0", 'memoryd_recall_seconds_count{route="/v1/recall"} 1.0'} <= set(
        lines
    )


def test_metrics_report_unavailable_database_and_embedder(open_memory, tmp_path):
    memory = open_memory(embedding={"model": str(tmp_path)})
    app, owner_headers = create_app(memory, [TOKEN]), {"Authorization": f"Bearer {TOKEN}"}
    with TestClient(app, base_url="http://localhost", headers=owner_headers) as client:
        assert "memoryd_database_up 1.0" in client.get("/metrics").text
        get_database(memory).close()
        get_database(memory).path.write_bytes(b"not a database" * 100)
        lines = client.get("/metrics").text.splitlines()
    assert {"memoryd_database_up 0.0", "memoryd_embedder_up 0.0"} <= set(lines)


def test_misspelled_space_field_is_rejected(api):
    messages = [{"role": "user", "content": "Hello"}]
    for path, body, name in [
        ("/v1/messages", {"spcae": "aria", "messages": messages}, "spcae"),
        ("/v1/messages", {"messages": [messages[0] | {"space": "aria"}]}, "messages.0.space"),
        ("/v1/facts", {"txet": "Likes tea."}, "txet"),
        ("/v1/facts?space=aria", {"text": "Likes tea."}, "space"),
    ]:
        response = api.post(path, json=body)
        assert response.status_code == 422, response.text
        assert repr(name) in response.text, response.text
    assert api.get("/v1/spaces").json() == {"spaces": []}


def test_anthropic_request_is_rejected_with_explanation(api):
    body = {"model": "claude", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}
    for path, headers in [
        ("/v1/messages", {}),
        ("/v1/messages?beta=true", {"anthropic-version": "2023-06-01"}),
    ]:
        response = api.post(path, json=body, headers=headers)
        assert response.status_code == 400
        assert "Anthropic" in response.text
        assert "/v1/chat/completions" in response.text
    assert api.get("/v1/status").json()["messages"] == 0
