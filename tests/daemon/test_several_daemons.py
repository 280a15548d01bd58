"""Daemons that share one PostgreSQL."""

import os
import threading
from collections import Counter
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from memoryd.core.paths import HomePaths
from memoryd.services.forgetting.plan import ErasureTarget
from memoryd.store.messages import ingestion
from tests.helpers.database import get_database
from tests.helpers.extraction import add_messages, build_llm_response, execute_sql, parse_chat_lines
from tests.helpers.processes import Daemon, wait_until
from tests.helpers.scripted_llm import Reply

pytestmark = [
    pytest.mark.postgres,
    pytest.mark.skipif(not os.environ.get("TEST_POSTGRES_URL"), reason="needs PostgreSQL"),
]


def test_killed_worker_batch_is_reassigned_and_space_order_is_preserved(memory, llm, tmp_path):
    release_event = threading.Event()
    llm.respond = lambda request: Reply(build_llm_response(request), hold=release_event)
    with ExitStack() as stack:
        settings = {"LLM__BASE_URL": llm.url, "LLM__SHARES_GPU": "false"}
        workers = [
            stack.enter_context(Daemon(HomePaths.from_directory(tmp_path / f"worker{n}"), **settings))
            for n in range(3)
        ]
        for space in range(6):
            add_messages(
                memory,
                *(f"My thing{space}x{n} is here. " + "And so on. " * 450 for n in range(3)),
                space=str(space),
            )
        wait_until(lambda: len(llm.requests) == 3)
        workers[0].process.kill()
        release_event.set()
        wait_until(lambda: not memory.status.get_status().pending, 120)
    fact_counts = Counter(
        text for (text,) in execute_sql(memory, "SELECT text FROM memo WHERE kind = 'fact'")
    )
    assert len(fact_counts) == 18
    assert set(fact_counts.values()) == {1}
    requested_subjects = [
        line[2].split()[1] for request in llm.requests for line in parse_chat_lines(request)
    ]
    assert len(requested_subjects) == 19
    for space in range(6):
        space_subjects = [subject for subject in requested_subjects if subject.startswith(f"thing{space}")]
        assert space_subjects == sorted(space_subjects)


def test_recall_sees_rows_committed_out_of_order(open_memory):
    first_memory, second_memory = open_memory(), open_memory()
    insert_sql = "INSERT INTO message (role, content) VALUES ('user', :text)"
    with get_database(first_memory).engine.begin() as open_transaction:
        open_transaction.execute(sa.text(insert_sql), {"text": "an early albatross"})
        execute_sql(first_memory, insert_sql, text="a late lapwing")
        first_memory.ingestion.ingest_pending_changes()
        assert [hit.text for hit in second_memory.recall.search("default", "lapwing")] == ["a late lapwing"]
    first_memory.ingestion.ingest_pending_changes()
    assert second_memory.recall.search("default", "albatross")[0].text == "an early albatross"


def test_writes_and_erasures_are_immediately_visible_to_other_daemons(memory, tmp_path):
    def search_texts(daemon, keyword):
        return [
            hit["text"] for hit in daemon.post("/v1/recall", query=keyword)["hits"] if keyword in hit["text"]
        ]

    with (
        Daemon(HomePaths.from_directory(tmp_path / "one")) as writer_daemon,
        Daemon(HomePaths.from_directory(tmp_path / "other")) as reader_daemon,
    ):
        for keyword in ("albatross", "lapwing"):
            writer_daemon.post(
                "/v1/messages", messages=[{"role": "assistant", "content": f"an early {keyword}"}]
            )
            assert search_texts(reader_daemon, keyword) == [f"an early {keyword}"]
        writer_daemon.post("/v1/forget", text="albatross", confirm=True)
        assert search_texts(reader_daemon, "albatross") == []
        assert search_texts(reader_daemon, "lapwing") == ["an early lapwing"]


def test_daemons_embed_disjoint_batches_without_blocking_edits(open_memory, embedder, monkeypatch):
    first_memory, second_memory = open_memory(), open_memory()
    add_messages(first_memory, *(f"bird {n}" for n in range(10)))
    embed, batches = embedder.embed, []

    def embed_with_concurrent_edit(texts):
        batches.append(list(texts))
        if len(batches) == 1:
            assert [second_memory.recall.index_pending(), second_memory.recall.index_pending()] == [6, 0]
            execute_sql(second_memory, "UPDATE message SET content = 'a wren' WHERE content = 'bird 9'")
            second_memory.ingestion.ingest_pending_changes()
        return embed(texts)

    monkeypatch.setattr(embedder, "embed", embed_with_concurrent_edit)
    assert first_memory.recall.index_pending(4) == 4
    assert second_memory.recall.index_pending() == 1
    assert batches == [
        [f"bird {n}" for n in (9, 8, 7, 6)],
        [f"bird {n}" for n in range(5, -1, -1)],
        ["a wren"],
    ]
    assert first_memory.recall.count_unindexed() == 0


def test_each_space_is_consolidated_once_per_day(open_memory, monkeypatch):
    daemons, consolidated_spaces = [open_memory() for _ in range(3)], []
    for space in range(12):
        add_messages(daemons[0], "hello", space=str(space))
    monkeypatch.setattr(
        "memoryd.learn.consolidation.review.review_facts", lambda run: consolidated_spaces.append(run.space)
    )
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    threads = [
        threading.Thread(target=memory.learner.consolidate_due_spaces, args=[tomorrow]) for memory in daemons
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(consolidated_spaces, key=int) == [str(space) for space in range(12)]


def test_externally_locked_row_does_not_block_other_spaces(memory, monkeypatch):
    monkeypatch.setattr(ingestion, "_BATCH_SIZE", 1)
    insert_sql = "INSERT INTO message (space, role, content) VALUES (:space, 'assistant', :text)"
    execute_sql(memory, insert_sql, space="streaming", text="")
    with get_database(memory).engine.begin() as open_transaction:
        open_transaction.execute(sa.text("UPDATE message SET content = 'a whole reply'"))
        execute_sql(memory, insert_sql, space="other", text="a plover")
        memory.ingestion.ingest_pending_changes(wait_for_lock=False)
        assert execute_sql(memory, "SELECT text FROM turn") == [("a plover",)]
        assert memory.status.get_status().problems == {}
    memory.ingestion.ingest_pending_changes(wait_for_lock=False)
    assert memory.recall.search("streaming", "reply")[0].text == "a whole reply"


def test_forget_reports_leftover_sqlite_file(memory, home):
    add_messages(memory, "My city is Zanzibar")

    def is_sqlite_file_reported():
        plan = memory.forgetting.plan_erasure("default", ErasureTarget(text="Zanzibar"))
        return any(home.database_path.name in location for location in plan.out_of_reach)

    assert not is_sqlite_file_reported()
    home.data_directory.mkdir(exist_ok=True)
    home.database_path.touch()
    assert is_sqlite_file_reported()
