"""The Open WebUI Filter, called as Open WebUI calls it, against a real daemon."""

import ast
import asyncio
import runpy
from copy import deepcopy

import pytest

from memoryd.connect.openwebui import get_filter_path
from memoryd.core.paths import HomePaths
from tests.helpers.processes import Daemon
from tests.helpers.prompts import strip_date_block
from tests.helpers.scripted_llm import build_hanging_reply

Filter = runpy.run_path(str(get_filter_path()))["Filter"]
QUESTION = [{"role": "user", "content": "What am I allergic to?"}]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, embedder):
    with Daemon(HomePaths.from_directory(tmp_path_factory.mktemp("filter") / "home")) as running_daemon:
        running_daemon.token = running_daemon.post("/v1/tokens", name="filter", prefix="openwebui/")["token"]
        yield running_daemon


@pytest.fixture
def webui_filter(daemon):
    instance = Filter()
    instance.valves = Filter.Valves(url=daemon.url, token=daemon.token, timeout_seconds=60)
    return instance


def record_chat(webui_filter, daemon, user, text="I am allergic to peanuts.", chat="first", model="llama"):
    thread = [
        {"id": "1", "role": "user", "content": text},
        {"id": "2", "role": "assistant", "content": "Noted."},
    ]
    asyncio.run(
        webui_filter.outlet({"chat_id": chat, "messages": thread, "model": model}, user, {"chat_id": chat})
    )
    daemon.post("/v1/compact")


def build_prompt(webui_filter, user, messages=QUESTION, events=None, model_id="llama", **metadata):
    async def emit_event(event):
        events.append(event["data"]["description"])

    async def run_request_hooks():
        body = await webui_filter.inlet(
            {"messages": deepcopy(messages), "model": model_id}, user, metadata, emit_event
        )
        assert body["messages"] == messages, (
            "inlet() must not change messages: web search and tools read them"
        )
        first_result = deepcopy(await webui_filter.request(body, metadata))
        assert await webui_filter.request(body, metadata) == first_result, (
            "request() must be idempotent: it runs again after each tool call"
        )
        return first_result["messages"]

    return asyncio.run(run_request_hooks())


def test_account_recalls_only_its_own_chats(webui_filter, daemon):
    record_chat(webui_filter, daemon, {"id": "ann"})
    assert "peanuts" in str(build_prompt(webui_filter, {"id": "ann"}, chat_id="second"))
    assert strip_date_block(build_prompt(webui_filter, {"id": "bob"}, chat_id="first")) == QUESTION
    assert build_prompt(webui_filter, {}) == QUESTION
    assert build_prompt(webui_filter, {"id": "ann"}, chat_id="channel:general") == QUESTION

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    parts = [{"type": "text", "text": QUESTION[0]["content"]}, image]
    prompt_messages = build_prompt(webui_filter, {"id": "ann"}, [{"role": "user", "content": parts}])
    assert "peanuts" in str(prompt_messages)
    assert prompt_messages[-1]["content"][-2:] == parts


def test_temporary_chats_channels_and_opted_out_accounts_are_not_recorded(webui_filter, daemon):
    for chat in ("temporary:1", "channel:general", ""):
        record_chat(webui_filter, daemon, {"id": "cy"}, chat=chat)
    record_chat(webui_filter, daemon, {"id": "cy", "valves": Filter.UserValves(enabled=False)})
    assert daemon.get("/v1/status", space="openwebui/cy")["messages"] == 0


def test_models_share_the_accounts_facts_but_not_their_messages(webui_filter, daemon):
    user, question = {"id": "gil"}, [{"role": "user", "content": "Where is the brass key hidden?"}]
    record_chat(webui_filter, daemon, user)
    webui_filter.valves.memory_per_model = True
    for model in ("org/bard:7b", "llama"):  # the chat stays with the model that started it
        record_chat(webui_filter, daemon, user, "The brass key is under the flagstone.", "second", model)
    assert "flagstone" in str(build_prompt(webui_filter, user, question, model_id="org/bard:7b"))
    assert "flagstone" not in str(build_prompt(webui_filter, user, question))
    assert "peanuts" in str(build_prompt(webui_filter, user))
    assert strip_date_block(build_prompt(webui_filter, {"id": "hal"})) == QUESTION


def test_excluded_model_gets_no_memory_and_is_not_recorded(webui_filter, daemon):
    user = {"id": "ivy"}
    webui_filter.valves.excluded_models = "claude, GPT-*"
    record_chat(webui_filter, daemon, user)
    record_chat(webui_filter, daemon, user, "I live in Oslo.", "second", "gpt-5")
    assert daemon.get("/v1/status", space="openwebui/ivy")["messages"] == 2
    assert "peanuts" in str(build_prompt(webui_filter, user))
    assert build_prompt(webui_filter, user, model_id="gpt-5") == QUESTION
    preset = {"id": "tutor", "info": {"base_model_id": "claude"}}
    assert build_prompt(webui_filter, user, model_id="tutor", model=preset) == QUESTION


def test_messages_beyond_visible_characters_are_recalled(webui_filter, daemon):
    first_message = "The brass key is hidden under the third flagstone."
    record_chat(webui_filter, daemon, {"id": "di"}, first_message)
    chat = [
        {"role": "user", "content": first_message},
        {"role": "assistant", "content": "Rain fell. " * 100},
        {"role": "user", "content": "Where is the brass key hidden?"},
    ]
    assert "flagstone" not in build_prompt(webui_filter, {"id": "di"}, chat)[-1]["content"]
    webui_filter.valves.visible_characters = 500
    assert "flagstone" in build_prompt(webui_filter, {"id": "di"}, chat)[-1]["content"]


def test_daemon_error_emits_status_event_and_leaves_prompt_unchanged(webui_filter, llm):
    events = []
    webui_filter.valves.token = "wrong"
    assert build_prompt(webui_filter, {"id": "ann"}, events=events) == QUESTION
    llm.queue_replies(build_hanging_reply())
    webui_filter.valves = Filter.Valves(url=llm.url, timeout_seconds=0.2)
    assert build_prompt(webui_filter, {"id": "ann"}, events=events) == QUESTION
    assert "valid token" in events[0]
    assert "No answer" in events[1]


def test_thread_with_another_author_is_not_recorded(webui_filter, daemon):
    thread = [
        {"id": "1", "role": "user", "content": "I am allergic to shellfish.", "user_id": "fay"},
        {"id": "2", "role": "user", "content": "Plan a dinner.", "user_id": "eve"},
    ]
    body = asyncio.run(webui_filter.outlet({"chat_id": "shared", "messages": thread}, {"id": "eve"}, {}))
    assert body["memoryd"] == {"problem": None}
    assert daemon.get("/v1/status", space="openwebui/eve")["messages"] == 0


def test_filter_parses_as_python_3_11():
    assert ast.parse(get_filter_path().read_text("utf-8"), feature_version=(3, 11)).body
