"""Tests of LLM cost limits, and of the priority of live chat over background jobs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from memoryd.core.errors import UnavailableError
from memoryd.core.types import Message
from memoryd.store.messages import messages
from memoryd.store.system import usage
from tests.helpers.database import get_database
from tests.helpers.extraction import (
    add_messages,
    build_extraction,
    build_fact,
    build_llm_response,
    day_to_datetime,
    get_current_facts,
    get_fact_id,
    get_requests,
    parse_chat_lines,
)
from tests.helpers.processes import wait_until
from tests.helpers.scripted_llm import Reply, build_hanging_reply

pytestmark = pytest.mark.postgres

FILLER = "Some talk of nothing much, which goes on for a while. " * 10


def test_short_message_is_searchable_immediately_and_extracted_when_idle(open_memory, llm):
    llm.respond = build_llm_response
    memory = open_memory(llm={"base_url": llm.url, "shares_gpu": False})
    add_messages(memory, "My cat is Miso")
    memory.learner.extract_due_chats()
    assert llm.requests == []
    assert memory.recall.search("default", "Miso")[0].text == "My cat is Miso"
    memory.settings.learn.idle_seconds = 0
    memory.learner.extract_due_chats()
    assert get_current_facts(memory) == ["User's cat is Miso"]


def test_full_batch_is_extracted_without_idle_delay(open_memory, llm):
    llm.respond = build_llm_response
    memory = open_memory(llm={"base_url": llm.url, "shares_gpu": False})
    add_messages(memory, *(f"{n} {FILLER}" for n in range(20)))
    memory.learner.extract_due_chats()
    assert len(llm.requests) == 1
    assert 0 < memory.status.get_status().pending < 20


def test_only_approved_imported_history_is_sent_to_llm(extracting_memory, llm):
    history = [
        Message("user", "My cat is Miso", created_at=day_to_datetime(0)),
        Message("user", "My job is baker", created_at=datetime.now(UTC)),
    ]
    with get_database(extracting_memory).write("default") as tx:
        messages.add_messages(tx, "old", history, is_backfill=True)
    extracting_memory.consolidation.compact_spaces()
    assert llm.requests == []
    assert extracting_memory.status.get_status().held == 2
    assert extracting_memory.backlog.estimate_cost(None).messages == 2
    extracting_memory.backlog.approve_messages(None, days=7)
    extracting_memory.consolidation.compact_spaces()
    assert get_current_facts(extracting_memory) == ["User's job is baker"]


def test_daily_token_cap_pauses_background_jobs_and_is_reported(open_memory, llm):
    llm.respond = build_llm_response
    memory = open_memory(llm={"base_url": llm.url, "daily_token_cap": 200}, learn={"idle_seconds": 0})
    add_messages(memory, *(f"{n} {FILLER}" for n in range(60)))
    memory.learner.extract_due_chats()
    status = memory.status.get_status()
    assert [(row.job, row.calls, row.prompt_tokens) for row in status.usage] == [("extraction", 2, 200)]
    assert "cap" in status.paused
    memory.consolidation.compact_spaces()
    assert memory.status.get_status().pending == 0


def test_new_messages_have_priority_and_backlogs_run_round_robin(extracting_memory, llm, monkeypatch):
    monkeypatch.setattr("memoryd.learn.scheduler._TIME_SLICE_SECONDS", 0)
    for space in "ab":
        add_messages(extracting_memory, *(f"{space} {n} {FILLER}" for n in range(40)), space=space, day=1)
    add_messages(extracting_memory, "news", space="b")
    extracting_memory.learner.extract_due_chats()
    assert [parse_chat_lines(request)[0][2].split()[0] for request in llm.requests][:5] == [
        "news",
        "a",
        "b",
        "a",
        "b",
    ]


def test_live_chat_cancels_background_call_but_not_manual_compact(open_memory, llm):
    memory = open_memory(llm={"base_url": llm.url}, learn={"idle_seconds": 0})
    add_messages(memory, "My cat is Miso")
    release_event = threading.Event()
    llm.queue_replies(
        build_hanging_reply(), Reply(build_extraction(build_fact("User has a cat")), hold=release_event)
    )
    with ThreadPoolExecutor() as pool:
        background_future = pool.submit(memory.learner.extract_due_chats)
        wait_until(lambda: llm.requests)
        memory.ingestion.record_chat_activity()
        background_future.result(30)
        assert llm.requests[0].disconnected.wait(30)
        assert (memory.status.get_status().pending, memory.status.get_status().problems) == (1, {})
        compact_future = pool.submit(memory.consolidation.compact_spaces)
        wait_until(lambda: len(llm.requests) == 2)
        memory.ingestion.record_chat_activity()
        release_event.set()
        assert compact_future.result(30).extracted == 1


def test_redo_replaces_builtin_facts_and_keeps_user_edits(memory, open_memory, llm):
    add_messages(memory, "I live in Oslo.", "I work as a baker.", "I am allergic to sesame.", day=1)
    memory.consolidation.compact_spaces()
    ids = {
        word: get_fact_id(memory, text)
        for text in get_current_facts(memory)
        for word in ("baker", "sesame")
        if word in text
    }
    memory.editor.edit_memo("default", ids["baker"], "User is a pastry chef")
    memory.editor.withdraw_memo("default", ids["sesame"])
    memory_with_llm = open_memory(llm={"base_url": llm.url})
    llm.respond = build_llm_response
    llm.queue_replies(
        build_extraction(
            build_fact("User lives in Oslo", 1),
            build_fact("User works as a baker", 2),
            build_fact("User is allergic to sesame", 3),
        )
    )
    assert memory_with_llm.backlog.approve_messages(None, which="builtin") == 3
    memory_with_llm.consolidation.compact_spaces()
    assert get_current_facts(memory_with_llm) == ["User is a pastry chef", "User lives in Oslo"]
    assert len(get_requests(llm, "extraction")) == 1


def test_unusable_model_gets_one_probe_call_per_retry(extracting_memory, llm):
    llm.respond = lambda _: Reply("")
    add_messages(extracting_memory, "My cat is Miso", *(f"{n} {FILLER}" for n in range(8)))
    extracting_memory.learner.extract_due_chats()
    llm.requests.clear()
    extracting_memory.learner.throttle.reset_backoff()
    extracting_memory.learner.extract_due_chats()
    assert [parse_chat_lines(request)[0][2] for request in llm.requests] == ["Hello."]
    llm.respond = build_llm_response
    extracting_memory.learner.throttle.reset_backoff()
    extracting_memory.learner.extract_due_chats()
    assert get_current_facts(extracting_memory) == ["User's cat is Miso"]
    assert extracting_memory.status.get_status().problems == {}


def test_failure_to_store_llm_response_pauses_extraction(extracting_memory, llm, monkeypatch):
    def raise_disk_full(*_):
        raise UnavailableError("The disk is full.")

    monkeypatch.setattr("memoryd.learn.extraction.commit.BatchCommit.store_result", raise_disk_full)
    add_messages(extracting_memory, "My cat is Miso")
    with pytest.raises(UnavailableError):
        extracting_memory.learner.extract_due_chats()
    assert not extracting_memory.learner.throttle.can_work


def test_backfill_reserves_part_of_daily_cap_for_new_messages(open_memory, llm):
    llm.respond = build_llm_response
    memory = open_memory(llm={"base_url": llm.url, "daily_token_cap": 1000}, learn={"idle_seconds": 0})
    with get_database(memory).transaction() as session:
        usage.record_usage(session, datetime.now(UTC).date(), "extraction", 900, 0)
    add_messages(memory, "My job is baker", day=1)
    memory.learner.extract_due_chats()
    assert llm.requests == []
    assert "cap" in memory.status.get_status().problems["history"]
    add_messages(memory, "My cat is Miso")
    memory.learner.extract_due_chats()
    assert get_current_facts(memory) == ["User's cat is Miso"]
    memory.settings.llm.daily_token_cap = 0
    memory.learner.extract_due_chats()
    assert len(get_current_facts(memory)) == 2
    assert memory.status.get_status().problems == {}


def test_compact_terminates_while_messages_keep_arriving(extracting_memory, llm):
    def add_message_and_respond(request):
        assert len(llm.requests) < 10
        add_messages(extracting_memory, "and another thing")
        return build_llm_response(request)

    llm.respond = add_message_and_respond
    add_messages(extracting_memory, "My cat is Miso")
    assert extracting_memory.consolidation.compact_spaces().extracted == 1
    assert extracting_memory.status.get_status().pending == 1
