"""The proxy over real sockets, in front of a scripted upstream."""

import base64
import json
import socket
import threading
from contextlib import ExitStack

import httpx
import openai
import pytest
import uvicorn
from sqlmodel import select

from memoryd.context.tokens import count_message_tokens
from memoryd.llm.client import LlmClient, LlmUnavailableError
from memoryd.server.app import create_app
from memoryd.store.messages import turns
from memoryd.store.system import tokens
from memoryd.store.tables import Turn
from tests.helpers.database import get_database
from tests.helpers.processes import TOKEN, wait_until
from tests.helpers.prompts import strip_date_block
from tests.helpers.scripted_llm import (
    Reply,
    build_error_reply,
    build_hanging_reply,
    encode_delta,
    encode_event,
)

CAT_MESSAGE = "My cat is called Miso and she sleeps on the piano."
QUESTION = "What is my cat called?"
COMPLETIONS_PATH = "/spaces/aria/v1/chat/completions"
DONE_EVENT = b"data: [DONE]\n\n"


def build_user_message(text):
    return {"role": "user", "content": text}


class ProxyServer:
    """Serves `memory` on `listener` in a thread, and provides an HTTP client with the owner's token."""

    def __init__(self, memory, listener):
        self.memory, self.url = memory, get_listener_url(listener)
        config = uvicorn.Config(create_app(memory, [TOKEN]), log_config=None, timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=30)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """Stop the server and wait until all pending recordings are written."""
        self.http.close()
        self._server.should_exit = True
        self._thread.join()

    def post_chat(self, *messages, path=COMPLETIONS_PATH, headers=None, **fields):
        messages = [
            build_user_message(message) if isinstance(message, str) else message for message in messages
        ]
        return self.http.post(
            path, json={"model": "scripted", "messages": messages, **fields}, headers=headers
        )

    def add_indexed_fact(self, text, space="aria"):
        self.memory.editor.add_fact(space, text)
        self.memory.recall.index_pending()

    def create_token_headers(self, *spaces, prefix=None):
        with get_database(self.memory).transaction() as session:
            secret = tokens.create_token(session, f"{spaces}{prefix}", spaces, prefix)
        return {"Authorization": f"Bearer {secret}"}

    def stop_and_get_texts(self):
        self.stop()
        by_space = {}
        with get_database(self.memory).read() as session:
            for turn in session.exec(select(Turn).order_by(Turn.id)):
                if turn.state in turns.VISIBLE_STATES:
                    by_space.setdefault(turn.space, []).append(turn.text)
        return by_space

    def stop_and_get_status(self):
        self.stop()
        return self.memory.status.get_status()


def get_listener_url(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        yield server_socket


@pytest.fixture
def start_proxy(open_memory, llm, listener):
    llm.respond = lambda request: "Noted."
    with ExitStack() as stack:

        def start_server(llm_settings=None, **proxy_settings):
            proxy_settings = {"base_url": llm.url, "recall_timeout_seconds": 30, **proxy_settings}
            return stack.enter_context(
                ProxyServer(open_memory(proxy=proxy_settings, llm=llm_settings or {}), listener)
            )

        yield start_server


@pytest.fixture
def proxy(start_proxy):
    return start_proxy()


def test_recorded_message_is_recalled_only_in_same_space(proxy, llm):
    def send_message(space, text):
        client = openai.OpenAI(base_url=f"{proxy.url}/spaces/{space}/v1", api_key=TOKEN)
        assert [model.id for model in client.models.list()] == ["scripted"]
        chunks = client.chat.completions.create(
            model="scripted", messages=[build_user_message(text)], stream=True
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Noted."
        return llm.requests[-1]

    assert strip_date_block(send_message("aria", CAT_MESSAGE).messages) == [build_user_message(CAT_MESSAGE)]
    wait_until(lambda: proxy.memory.status.get_status().messages == 2)
    proxy.memory.recall.index_pending()
    upstream_request = send_message("aria", QUESTION)
    assert len(strip_date_block(upstream_request.messages)) == 1
    assert upstream_request.user.startswith("<recalled_memory>")
    assert "Miso" in upstream_request.user
    assert upstream_request.user.endswith(QUESTION)
    assert strip_date_block(send_message("other", QUESTION).messages) == [build_user_message(QUESTION)]
    assert proxy.stop_and_get_texts() == {
        "aria": [CAT_MESSAGE, "Noted.", QUESTION, "Noted."],
        "other": [QUESTION, "Noted."],
    }
    assert proxy.stop_and_get_status().counters == {"proxy_injected": 1, "proxy_recorded": 3}


def test_stream_is_relayed_incrementally_and_unchanged(proxy, llm):
    split_event = 'data:{"choices":[{"delta":{"content":"猫"},"finish_reason":"stop"}]}\r\n\r\n'.encode()
    chunks = [
        b": ping\n\n",
        encode_delta(reasoning_content="Hmm"),
        encode_delta(index=1, content="B"),
        split_event[:40],
        split_event[40:],
    ]
    chunks += [encode_event({"choices": [], "usage": {}}), DONE_EVENT]
    resume_event = threading.Event()
    llm.queue_replies(chunks=chunks, hold_after_first=resume_event)
    with proxy.http.stream(
        "POST", COMPLETIONS_PATH, json={"messages": [build_user_message("Hi")], "stream": True}
    ) as response:
        response_chunks = response.iter_raw()
        assert next(response_chunks) == chunks[0]
        resume_event.set()
        assert b"".join(response_chunks) == b"".join(chunks[1:])
    assert proxy.stop_and_get_texts() == {"aria": ["Hi", "猫"]}


def test_tools_images_and_unknown_fields_pass_through(proxy, llm):
    proxy.add_indexed_fact(CAT_MESSAGE)
    tool_calls = [{"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}]
    parts = [{"type": "text", "text": QUESTION}, {"type": "image_url", "image_url": {"url": "data:,x"}}]
    extra_fields = {
        "tools": [{"type": "function", "function": {"name": "look"}}],
        "min_p": 0.05,
        "odd": {"a": None},
    }
    llm.queue_replies(Reply(None, message={"tool_calls": tool_calls}, finish_reason="tool_calls"), "Miso.")
    assert proxy.post_chat(build_user_message(parts), **extra_fields).content == llm.requests[0].response_body
    tool_messages = [
        {"role": "assistant", "tool_calls": tool_calls},
        {"role": "tool", "tool_call_id": "1", "content": "fur"},
    ]
    proxy.post_chat(build_user_message(parts), *tool_messages, **extra_fields)
    upstream_request = llm.requests[1]
    assert upstream_request.body == {
        "model": "scripted",
        "messages": upstream_request.messages,
        **extra_fields,
    }
    assert upstream_request.user[1:] == parts
    assert upstream_request.messages[2:] == tool_messages
    assert "Miso" in upstream_request.user[0]["text"]
    assert proxy.stop_and_get_texts() == {"aria": [QUESTION, "Miso."]}


def test_upstream_errors_pass_through_and_are_not_recorded(proxy, llm):
    llm.queue_replies(
        build_error_reply(429, headers={"Retry-After": "9", "Set-Cookie": "a=b"}),
        Reply(body={"error": "busy"}),
    )
    response = proxy.post_chat("Hi")
    assert (response.status_code, response.content) == (429, llm.requests[0].response_body)
    assert response.headers["retry-after"] == "9"
    assert response.headers.get("set-cookie") is None
    assert proxy.post_chat("Hi").json() == {"error": "busy"}
    llm.queue_replies(Reply(drop_connection=True), Reply(drop_connection=True))
    assert proxy.post_chat("Hi").status_code == 502
    llm.queue_replies(
        chunks=[encode_delta(content="Half"), encode_event({"error": {"message": "oops"}}), DONE_EVENT]
    )
    assert b"oops" in proxy.post_chat("Hi", stream=True).content
    assert proxy.stop_and_get_texts() == {}


def test_truncated_stream_fails_for_client_and_partial_reply_is_not_stored(proxy, llm):
    llm.queue_replies("one two three four five", truncate_body=True)
    with pytest.raises(httpx.RemoteProtocolError):
        proxy.post_chat("Hi", stream=True)
    assert proxy.stop_and_get_texts() == {"aria": ["Hi"]}


@pytest.mark.parametrize("mid_stream", [False, True])
def test_client_disconnect_cancels_upstream_request(proxy, llm, listener, mid_stream):
    llm.queue_replies(
        Reply("a b", hold_after_first=threading.Event()) if mid_stream else build_hanging_reply()
    )
    body = json.dumps({"messages": [build_user_message("Hi")], "stream": True})
    request_head = f"POST {COMPLETIONS_PATH} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    with socket.create_connection(listener.getsockname()) as client:
        client.sendall(f"{request_head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        request = llm.wait_for()
        assert not mid_stream or client.recv(100)
    assert request.disconnected.wait(20)


def test_client_credentials_and_extraction_key_are_not_sent_upstream(start_proxy, llm):
    proxy = start_proxy(llm_settings={"base_url": f"{llm.url}/extraction", "api_key": "extraction-key"})
    private_headers = {"X-Key": TOKEN, "Cookie": "a=b", "X-OpenWebUI-User-Email": "a@example.org"}
    proxy.post_chat("Hi", headers={"X-Title": "My app", **private_headers})
    proxy.http.get("/v1/models")
    assert llm.requests[0].headers["x-title"] == "My app"
    for request in llm.requests + llm.lookups:
        assert request.headers.keys().isdisjoint({"authorization", *map(str.lower, private_headers)})


def test_upstream_defaults_to_extraction_llm(start_proxy, llm):
    start_proxy(llm_settings={"base_url": llm.url, "api_key": "sk-1"}, base_url=None).post_chat("Hi")
    assert llm.requests[0].headers["authorization"] == "Bearer sk-1"


def test_chat_request_pauses_background_jobs_but_background_request_does_not(start_proxy, llm):
    proxy = start_proxy(llm_settings={"base_url": llm.url, "shares_gpu": True})
    proxy.post_chat("Hi", headers={"X-Memoryd-Background": "1"})
    assert proxy.memory.status.get_status().paused is None
    assert llm.requests[0].headers["x-memoryd-background"] == "1"
    proxy.post_chat("Hi")
    assert proxy.memory.status.get_status().paused


def test_space_is_resolved_from_path_field_header_or_token(proxy, llm):
    unscoped_path = "/v1/chat/completions"
    proxy.post_chat("Hi", path="/spaces/a/b%20c/v1/chat/completions", space="ignored")
    proxy.post_chat("Hi", path=unscoped_path, space="field", memoryd_chat="one", memoryd_task="normal")
    proxy.post_chat("Hi", path=unscoped_path, memoryd_space="小白")
    proxy.post_chat("Hi", path=unscoped_path, headers={"X-Memoryd-Space": "%E7%8C%AB"})
    proxy.post_chat("Hi", path=unscoped_path, headers=proxy.create_token_headers("bound"))
    assert list(proxy.stop_and_get_texts()) == ["a/b c", "field", "小白", "猫", "bound"]
    for request in llm.requests:
        assert request.body == {"model": "scripted", "messages": [build_user_message("Hi")]}
        assert "x-memoryd-space" not in request.headers


def test_each_forwarded_account_has_separate_space(proxy):
    claims = base64.urlsafe_b64encode(b'{"sub": "bo"}').decode().rstrip("=")
    space_headers = proxy.create_token_headers("aria")
    proxy.post_chat("Hi", headers=space_headers | {"X-OpenWebUI-User-Id": "al/x"})
    proxy.post_chat("Hi", headers=space_headers | {"X-OpenWebUI-User-Jwt": f"e30.{claims}.c2ln"})
    proxy.post_chat("Hi", headers=space_headers | {"X-OpenWebUI-User-Jwt": "unreadable"})
    prefix_headers = proxy.create_token_headers(prefix="openwebui/") | {"X-Memoryd-User": "cy"}
    proxy.post_chat("Hi", path="/spaces/openwebui/v1/chat/completions", headers=prefix_headers)
    assert list(proxy.stop_and_get_texts()) == ["aria/openwebui/al%2Fx", "aria/openwebui/bo", "openwebui/cy"]


def test_token_for_another_space_is_rejected(proxy, llm):
    other_space_headers = proxy.create_token_headers("other")
    assert proxy.post_chat("Hi", headers=other_space_headers).status_code == 403
    assert proxy.post_chat("Hi", headers=other_space_headers | {"X-Memoryd-User": "al"}).status_code == 403
    assert proxy.http.get("/spaces/aria/v1/models", headers=other_space_headers).status_code == 403
    assert proxy.post_chat("Hi", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert llm.requests == llm.lookups == []


@pytest.mark.parametrize(
    ("fields", "expected_error"), [({}, "named no space"), ({"space": "{{char}}"}, "unfilled")]
)
def test_request_without_space_skips_memory_and_reports_reason(proxy, llm, fields, expected_error):
    proxy.add_indexed_fact(CAT_MESSAGE, "default")
    assert proxy.post_chat(QUESTION, path="/v1/chat/completions", **fields).status_code == 200
    assert llm.requests[0].messages == [build_user_message(QUESTION)]
    assert proxy.stop_and_get_texts() == {}
    assert expected_error in proxy.stop_and_get_status().problems["proxy_space"]


def test_frontend_tasks_and_temporary_chats_are_not_recorded(proxy, llm):
    proxy.add_indexed_fact(CAT_MESSAGE)
    proxy.post_chat(QUESTION, headers={"X-OpenWebUI-Chat-Id": "temporary:1"})
    proxy.post_chat(QUESTION, headers={"X-OpenWebUI-Chat-Id": "local:1", "X-Memoryd-Chat": "{{CHAT_ID}}"})
    proxy.post_chat(QUESTION, memoryd_task="impersonate")
    proxy.post_chat(QUESTION, headers={"X-Memoryd-Task": "title_generation"})
    proxy.post_chat(QUESTION, headers={"X-Memoryd-Background": "1"})
    assert ["Miso" in request.user for request in llm.requests] == [True, True, True, False, False]
    assert proxy.stop_and_get_texts() == {}


def test_existing_memory_block_is_not_duplicated_or_stored(proxy, llm):
    proxy.add_indexed_fact(CAT_MESSAGE)
    prompt = proxy.http.post(
        "/v1/context", json={"space": "aria", "messages": [build_user_message(QUESTION)]}
    ).json()
    assert prompt["injected"]
    proxy.post_chat(*prompt["messages"])
    assert llm.requests[0].messages == prompt["messages"]
    assert proxy.stop_and_get_texts() == {"aria": [QUESTION, "Noted."]}


@pytest.mark.parametrize("context_size_source", ["setting", "models", "props", "ollama"])
def test_oldest_messages_are_dropped_to_fit_memory_block(start_proxy, llm, context_size_source):
    llm.models = (
        [{"id": "scripted", "meta": {"n_ctx": 1000}}] if context_size_source == "models" else ["scripted"]
    )
    llm.pages = {
        "props": {"/props": Reply(body={"default_generation_settings": {"n_ctx": 1000}})},
        "ollama": {"/api/ps": Reply(body={"models": [{"name": "scripted:latest", "context_length": 1000}]})},
    }.get(context_size_source, {})
    proxy = start_proxy(context_tokens=1000 if context_size_source == "setting" else None)
    proxy.add_indexed_fact(CAT_MESSAGE)
    system = {"role": "system", "content": "Be brief."}
    history = [
        {"role": ("user", "assistant")[index % 2], "content": f"Step {index} of the road."}
        for index in range(200)
    ]
    proxy.post_chat(system, *history, QUESTION, max_tokens=200)
    upstream_request = llm.requests[0]
    assert sum(map(count_message_tokens, upstream_request.messages)) <= 800
    assert (strip_date_block(upstream_request.messages)[0], upstream_request.messages[-2]) == (
        system,
        history[-1],
    )
    assert "Miso" in upstream_request.user
    assert len(proxy.stop_and_get_texts()["aria"]) == 202


@pytest.mark.parametrize(
    "overflow_reply",
    [
        build_error_reply(400, type="exceed_context_size_error"),
        Reply(body={"error": "Context length exceeded"}),
        Reply(chunks=[encode_event({"error": {"message": "The prompt is too long"}})]),
        Reply(chunks=[b"event: error\n" + encode_event({"error": {"message": "Over the context length"}})]),
        Reply(chunks=[b': ping\n\nerror: {"code": 400, "message": "It exceeds the context size"}\n\n']),
    ],
)
def test_context_overflow_is_retried_without_memory(proxy, llm, overflow_reply):
    proxy.add_indexed_fact(CAT_MESSAGE)
    llm.queue_replies(overflow_reply)
    assert "Noted." in proxy.post_chat(QUESTION).text
    assert ["Miso" in request.user for request in llm.requests] == [True, False]
    assert proxy.stop_and_get_status().counters["proxy_too_long_with_memory"] == 1


def test_profile_moves_to_user_message_if_system_role_is_unsupported(proxy, llm):
    proxy.memory.editor.add_profile_line("aria", "Lives in Oslo.")
    error_reply = build_error_reply(400, "System role not supported")
    llm.respond = lambda request: error_reply if request.messages[0]["role"] == "system" else "Noted."
    assert "Noted." in proxy.post_chat("Hi").text
    assert "Oslo" in llm.requests[-1].user
    assert proxy.post_chat({"role": "system", "content": "Be brief."}, "Hello").status_code == 400
    assert len(llm.requests) == 3


def test_memory_block_echoed_by_model_does_not_disable_injection(proxy, llm):
    proxy.add_indexed_fact(CAT_MESSAGE)
    echoed_message = {
        "role": "assistant",
        "content": "<recalled_memory>\n- Something\n</recalled_memory>\nHello",
    }
    proxy.post_chat("Hi", echoed_message, QUESTION)
    assert "Miso" in llm.requests[0].messages[-1]["content"]


def test_context_size_is_fetched_after_first_request_loads_model(proxy, llm):
    def simulate_model_load(request):
        llm.pages = {"/api/ps": Reply(body={"models": [{"name": "scripted", "context_length": 300}]})}
        return "Noted."

    def is_context_limit_detected():
        proxy.post_chat("A long message. " * 200)
        return "proxy_no_room" in proxy.memory.status.get_status().counters

    llm.respond = simulate_model_load
    wait_until(is_context_limit_detected, timeout=30)


def test_recall_timeout_does_not_block_chat(start_proxy, llm):
    proxy = start_proxy(recall_timeout_seconds=1e-6)
    proxy.add_indexed_fact(CAT_MESSAGE)
    assert "Noted." in proxy.post_chat(QUESTION).text
    assert llm.requests[0].user == QUESTION
    assert proxy.stop_and_get_status().counters["proxy_recall_slow"] == 1


def test_database_error_does_not_fail_chat(proxy, llm):
    with get_database(proxy.memory).transaction() as session:
        session.connection().exec_driver_sql("ALTER TABLE space RENAME TO misplaced")
    assert "Noted." in proxy.post_chat(QUESTION).text
    proxy.stop()
    with get_database(proxy.memory).transaction() as session:
        session.connection().exec_driver_sql("ALTER TABLE misplaced RENAME TO space")
    assert proxy.stop_and_get_status().counters == {"proxy_recall_failed": 1, "proxy_recording_failed": 1}


def test_proxy_loop_is_rejected_and_stores_nothing(start_proxy, listener):
    loop_settings = {
        "base_url": f"{get_listener_url(listener)}/spaces/aria/v1",
        "api_key": TOKEN,
        "model": "any",
    }
    proxy = start_proxy(llm_settings=loop_settings, base_url=None)
    response = proxy.post_chat("Hi")
    assert response.status_code == 508
    assert "proxy.base_url" in response.text
    with pytest.raises(LlmUnavailableError, match="508"):
        LlmClient(proxy.memory.settings.llm).request_json("Find facts.", "Hi", {}, name="facts", max_tokens=9)
    assert proxy.stop_and_get_texts() == {}


def test_invalid_requests_return_400(proxy, llm):
    bodies = [b"", b"\xff", b"[]", b'{"messages": []}', b'{"messages": [1]}', b'{"messages": "x"}']
    for body in [*bodies, json.dumps({"messages": [build_user_message("x")], "space": []})]:
        assert proxy.http.post(COMPLETIONS_PATH, content=body).status_code == 400
    assert proxy.post_chat("Hi", path="/v1/chat/completions", space="a\0").status_code == 400
    assert llm.requests == []


def test_malformed_messages_are_forwarded_upstream(proxy):
    malformed_messages = [
        {"role": "wizard", "content": 3},
        {"role": "user", "name": [], "content": "a\0\ud800"},
    ]
    body = json.dumps({"messages": malformed_messages, "model": {}, "max_tokens": "many", "space": "x"})
    assert proxy.http.post(COMPLETIONS_PATH, content=body).status_code == 200
    assert proxy.stop_and_get_texts() == {"aria": ["a\ufffd\ufffd", "Noted."]}


def test_task_about_latest_reply_is_not_recorded(proxy, llm):
    reply_text = '*smiles* "I am a pilot, and I live in Oslo."'
    llm.queue_replies(reply_text, "She seems content.")
    proxy.post_chat("Who are you?")
    proxy.post_chat(
        {"role": "system", "content": "Describe the mood."}, "smiles I am a pilot, and I live in Oslo."
    )
    assert proxy.stop_and_get_texts() == {"aria": ["Who are you?", reply_text]}
