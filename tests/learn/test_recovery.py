"""Recovery from LLM outages, and bounded starvation of extraction on a GPU that is shared with chat."""

import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from memoryd.learn.budget import throttle
from tests.helpers.extraction import (
    add_messages,
    build_llm_response,
    execute_sql,
    get_current_facts,
    parse_chat_lines,
)
from tests.helpers.page_client import PageClient
from tests.helpers.processes import wait_until
from tests.helpers.scripted_llm import Reply, build_error_reply, build_hanging_reply

OUTAGE_REPLY = build_error_reply(503, headers={"Retry-After": "300"})


@pytest.fixture
def memory(extracting_memory):
    return extracting_memory


@pytest.fixture
def clock(monkeypatch):
    """Replace the throttle's clock with one that a test advances through `now`."""
    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)
    monkeypatch.setattr(throttle, "time", clock)
    return clock


def start_outage(memory, llm):
    llm.queue_replies(OUTAGE_REPLY)
    add_messages(memory, "My cat is Miso")
    memory.learner.extract_due_chats()


def test_status_shows_next_attempt_and_retry_ends_backoff(memory, api, llm):
    start_outage(memory, llm)
    status = api.get("/v1/status").json()
    retry_at = datetime.fromisoformat(status["retry_at"])
    assert 200 < (retry_at - datetime.now(UTC)).total_seconds() <= 301
    assert f"{retry_at:%H:%M:%S}" in status["paused"]
    assert api.post("/v1/backlog", json={"which": "failed"}).json() == {"queued": 0, "resumed": True}
    memory.learner.extract_due_chats()
    status = api.get("/v1/status").json()
    assert (status["pending"], status["problems"], status["retry_at"]) == (0, {}, None)


def test_problem_is_not_shown_after_llm_is_removed(memory, llm, open_memory):
    start_outage(memory, llm)
    assert "llm" in memory.status.get_status().problems
    assert open_memory().status.get_status().problems == {}


def test_page_has_retry_button_during_backoff(memory, llm):
    start_outage(memory, llm)
    client = PageClient(memory)
    assert "The next is at" in client.open_path("/ui/activity").text
    assert "The next is at" not in client.submit_form("Retry now").text
    memory.learner.extract_due_chats()
    assert get_current_facts(memory) == ["User's cat is Miso"]


def test_retry_command_ends_backoff_of_daemon(start_daemon, cli, llm):
    llm.respond = build_llm_response
    llm.queue_replies(OUTAGE_REPLY)
    daemon = start_daemon(LLM__BASE_URL=llm.url, LEARN__IDLE_SECONDS="0")
    daemon.http.post("/v1/messages", json={"messages": [{"role": "user", "content": "My cat is Miso"}]})
    wait_until(lambda: daemon.http.get("/v1/status").json()["problems"])
    assert "Retrying now" in cli("retry").stdout
    wait_until(lambda: not daemon.http.get("/v1/status").json()["pending"])


def test_problem_clears_when_no_message_is_queued(memory, llm, clock):
    start_outage(memory, llm)
    execute_sql(memory, "UPDATE message SET content = ''")
    assert "llm" in memory.status.get_status().problems
    clock.now += 301
    memory.learner.extract_due_chats()
    memory.learner.extract_due_chats()
    assert memory.status.get_status().problems == {}
    assert [parse_chat_lines(request)[0][2] for request in llm.requests[1:]] == ["Hello."]


def test_batch_finishes_after_repeated_cancellations(open_memory, llm, clock):
    memory = open_memory(llm={"base_url": llm.url}, learn={"idle_seconds": 0})

    def respond_during_chat(request):
        memory.learner.throttle.record_chat_activity()
        is_fourth_call = len(llm.requests) % 4 == 0
        return Reply(build_llm_response(request), delay=0.3) if is_fourth_call else build_hanging_reply()

    llm.respond = respond_during_chat
    for attribute in ("cat", "dog"):
        add_messages(memory, f"My {attribute} is Miso")
        for _ in range(4):
            assert memory.status.get_status().pending == 1
            problems = memory.status.get_status().problems
            memory.learner.extract_due_chats()
        assert "shared GPU" in problems
        assert f"User's {attribute} is Miso" in get_current_facts(memory)
    assert memory.status.get_status().problems == {}


def test_continuous_chat_defers_extraction_for_a_bounded_time(open_memory, llm, clock, monkeypatch):
    monkeypatch.setattr("memoryd.learn.scheduler._TIME_SLICE_SECONDS", 0)
    llm.respond = build_llm_response
    memory = open_memory(llm={"base_url": llm.url})
    add_messages(memory, *(f"{number} " + "Some talk of nothing much. " * 20 for number in range(60)))
    request_counts = []
    for _ in range(62):
        clock.now += 30
        memory.learner.throttle.record_chat_activity()
        memory.learner.extract_due_chats()
        request_counts.append(len(llm.requests))
    assert request_counts[58] == 0 < request_counts[60] == request_counts[61]
    assert "shared GPU" in memory.status.get_status().problems
