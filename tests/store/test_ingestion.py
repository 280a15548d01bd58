"""Ingestion of rows that external programs insert, update and delete in the public `message` table."""

import random

import pytest

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError
from memoryd.core.parsing import parse_time
from memoryd.formats.entry import LorebookEntry
from memoryd.store.messages import ingestion, messages, turns
from tests.helpers.database import get_database
from tests.helpers.extraction import (
    add_messages,
    day_to_datetime,
    execute_sql,
    get_current_facts,
    get_fact_statuses,
    get_requests,
    parse_chat_lines,
)

pytestmark = pytest.mark.postgres

INSERT_SQL = "INSERT INTO message (role, content) VALUES ('user', :text)"


def insert_and_compact(memory, *texts):
    for text in texts:
        execute_sql(memory, INSERT_SQL, text=text)
        memory.consolidation.compact_spaces()


def test_plain_sql_insert_is_extracted(extracting_memory):
    execute_sql(extracting_memory, INSERT_SQL, text="My city is Oslo")
    assert not execute_sql(extracting_memory, "SELECT fact_processed FROM message")[0][0]
    extracting_memory.consolidation.compact_spaces()
    assert execute_sql(extracting_memory, "SELECT fact_processed FROM message")[0][0]
    assert [(fact.text, fact.sources) for fact in extracting_memory.queries.list_facts("default")] == [
        ("User's city is Oslo", ["1"])
    ]


def test_clearing_fact_processed_triggers_reextraction(extracting_memory, llm):
    insert_and_compact(extracting_memory, "My city is Oslo")
    execute_sql(extracting_memory, "UPDATE message SET fact_processed = false")
    extracting_memory.consolidation.compact_spaces()
    assert len(get_requests(llm, "extraction")) == 2
    assert get_current_facts(extracting_memory) == ["User's city is Oslo"]


def test_update_hides_old_fact_immediately(extracting_memory):
    insert_and_compact(extracting_memory, "My king is dead")
    execute_sql(extracting_memory, "UPDATE message SET content = 'My king is alive'")
    extracting_memory.ingestion.ingest_pending_changes()
    assert get_current_facts(extracting_memory) == []
    assert extracting_memory.queries.get_profile("default").text == ""
    extracting_memory.consolidation.compact_spaces()
    assert get_fact_statuses(extracting_memory) == {
        "User's king is dead": "withdrawn",
        "User's king is alive": "current",
    }


@pytest.mark.parametrize(("deleted_ids", "expected_city"), [("3", "Rome"), ("2", "Bern"), ("2, 3", "Oslo")])
def test_retraction_recomputes_current_fact_from_remaining_messages(
    extracting_memory, deleted_ids, expected_city
):
    insert_and_compact(extracting_memory, "My city is Oslo", "My city is Rome", "My city is Bern")
    execute_sql(extracting_memory, f"DELETE FROM message WHERE id IN ({deleted_ids})")
    extracting_memory.ingestion.ingest_pending_changes()
    assert get_current_facts(extracting_memory) == [f"User's city is {expected_city}"]


@pytest.mark.parametrize("delete_sql", ["DELETE FROM message WHERE id <= 2", "DELETE FROM message"])
def test_pruning_or_deleting_chat_preserves_memory(extracting_memory, delete_sql):
    insert_and_compact(extracting_memory, "My city is Oslo", "My cat is Miso", "My job is baker")
    execute_sql(extracting_memory, delete_sql)
    extracting_memory.consolidation.compact_spaces()
    assert len(get_current_facts(extracting_memory)) == 3
    assert "Oslo" in extracting_memory.recall.search("default", "Oslo", kinds=["message"])[0].text


def test_invalid_rows_fail_with_reason_and_do_not_block_others(extracting_memory):
    execute_sql(
        extracting_memory,
        "INSERT INTO message (role, content) VALUES ('wizard', 'x'), ('user', NULL), ('Human', :text)",
        text="My cat is Miso",
    )
    execute_sql(
        extracting_memory, "INSERT INTO message (role, content, created_at) VALUES ('user', 'x', 'soon')"
    )
    extracting_memory.consolidation.compact_spaces()
    status = extracting_memory.status.get_status()
    assert (status.messages, status.pending, status.failed) == (4, 0, 2)
    assert ["not a date" in status.failures[0].cause, "role" in status.failures[1].cause] == [True, True]
    assert get_current_facts(extracting_memory) == ["User's cat is Miso"]
    execute_sql(extracting_memory, "UPDATE message SET created_at = '2025-01-01' WHERE created_at = 'soon'")
    assert extracting_memory.status.get_status().failed == 1


def test_invalid_utf8_row_is_marked_failed(extracting_memory):
    if not get_database(extracting_memory).path:
        pytest.skip("PostgreSQL rejects invalid UTF-8 on insert")
    execute_sql(
        extracting_memory, "INSERT INTO message (role, content) VALUES ('user', CAST(x'ff41' AS TEXT))"
    )
    assert "UTF-8" in extracting_memory.status.get_status().failures[0].cause


@pytest.mark.parametrize(
    "raw_timestamp",
    [1735689600, "1735689600.0", 1735689600000, 1735689600000000, "2025-01-01", "2025-01-01 00:00:00",
     "2025-01-01T01:00:00+01:00", "Wed, 01 Jan 2025 00:00:00 GMT", "January 1, 2025 12:00am",
     "Wed Jan 01 2025 01:00:00 GMT+0100 (Central European Standard Time)", "2025-01-01 02:00 UTC+2",
     "2024-12-31 16:00 PST", "2025-01-01 08:00:00 +0800 CST", "Wed Jan  1 00:00:00 2025",
     20250101, 202501010000, 20250101000000, 20250101000000000, 638712864000000000,
     20250101000000.0, "20250101000000.000000", 6.38712864e17],
)  # fmt: skip
def test_all_timestamp_formats_parse_to_same_value(raw_timestamp):
    assert parse_time(raw_timestamp) == day_to_datetime(0)


@pytest.mark.parametrize(
    "raw_timestamp",
    [
        "01/02/2025",
        "March",
        "12",
        "0001-01-01",
        "9" * 30,
        "20251301000000",
        "133801632000000000",
        "2025-01-01 08:00 CST",
        "2025-01-01T02:00:00 02:00",
    ],
)
def test_ambiguous_or_invalid_timestamp_is_rejected(raw_timestamp):
    with pytest.raises(InvalidInputError):
        parse_time(raw_timestamp)


def test_existing_id_edits_message_and_preserves_timestamp(extracting_memory):
    original_ids = add_messages(extracting_memory, "My city is Oslo", id="a", day=3)
    assert add_messages(extracting_memory, "My city is Rome", id="a") == original_ids
    assert add_messages(extracting_memory, "My city is Rome", id="a", chat="other") != original_ids
    with get_database(extracting_memory).read() as session:
        assert [(turn.text, turn.said_at) for turn in turns.list_chat_turns(session, "default", "main")] == [
            ("My city is Rome", day_to_datetime(3).timestamp())
        ]


def test_messages_copied_into_branch_are_not_extracted_or_recalled_twice(extracting_memory, llm):
    texts = [f"Line {n} about the harbour" for n in range(49)] + ["My ship is Tern"]
    add_messages(extracting_memory, *texts, day=1)
    extracting_memory.consolidation.compact_spaces()
    request_count = len(get_requests(llm, "extraction"))
    add_messages(extracting_memory, *texts, day=1, chat="branch")
    extracting_memory.consolidation.compact_spaces()
    assert len(get_requests(llm, "extraction")) == request_count
    assert [hit.text for hit in extracting_memory.recall.search("default", "Tern", kinds=["message"])].count(
        texts[-1]
    ) == 1
    execute_sql(
        extracting_memory, "DELETE FROM message WHERE chat = 'main' AND content = :text", text=texts[-1]
    )
    extracting_memory.ingestion.ingest_pending_changes()
    assert get_current_facts(extracting_memory) == ["User's ship is Tern"]


def test_moving_chat_moves_its_facts(extracting_memory, llm):
    add_messages(extracting_memory, "My city is Oslo", day=1)
    extracting_memory.consolidation.compact_spaces()
    add_messages(extracting_memory, "My city is Rome", day=2, chat="story")
    extracting_memory.consolidation.compact_spaces()
    request_count = len(llm.requests)
    execute_sql(extracting_memory, "UPDATE message SET space = 'tale' WHERE chat = 'story'")
    extracting_memory.consolidation.compact_spaces()
    assert get_current_facts(extracting_memory) == ["User's city is Oslo"]
    assert get_current_facts(extracting_memory, "tale") == ["User's city is Rome"]
    assert "Rome" not in extracting_memory.queries.get_profile("default").text
    assert not any("Rome" in hit.text for hit in extracting_memory.recall.search("default", "Rome"))
    assert len(llm.requests) == request_count


def search_message_texts(memory, space, word):
    return [hit.text for hit in memory.recall.search(space, word, kinds=["message"]) if word in hit.text]


@pytest.mark.parametrize("moved_chat", ["main", "branch"])
def test_moving_branch_keeps_shared_messages_in_both_spaces(extracting_memory, moved_chat):
    for chat in ("main", "branch"):
        add_messages(extracting_memory, "My ship is Tern", day=1, chat=chat)
        extracting_memory.consolidation.compact_spaces()
    with get_database(extracting_memory).write("default") as tx:
        messages.move_chat(tx, moved_chat, "tale")
    extracting_memory.consolidation.compact_spaces()
    for space in ("default", "tale"):
        assert search_message_texts(extracting_memory, space, "Tern") == ["My ship is Tern"]
        assert get_current_facts(extracting_memory, space) == ["User's ship is Tern"]


def test_move_across_batches_preserves_supersession(extracting_memory, llm, monkeypatch):
    insert_and_compact(extracting_memory, "My city is Oslo", "My city is Rome")
    request_count = len(llm.requests)
    monkeypatch.setattr(ingestion, "_BATCH_SIZE", 1)
    execute_sql(extracting_memory, "UPDATE message SET space = 'tale'")
    extracting_memory.ingestion.ingest_pending_changes()
    assert get_current_facts(extracting_memory, "tale") == ["User's city is Rome"]
    assert extracting_memory.status.get_status().pending == 0
    assert len(llm.requests) == request_count


def test_undo_does_not_restore_profile_line_of_moved_chat(extracting_memory):
    for chat, text in (("story", "My ship is Tern"), ("main", "My cat is Miso")):
        add_messages(extracting_memory, text, chat=chat)
        extracting_memory.consolidation.compact_spaces()
    execute_sql(extracting_memory, "UPDATE message SET space = 'tale' WHERE chat = 'story'")
    extracting_memory.ingestion.ingest_pending_changes()
    extracting_memory.consolidation.undo_run("default")
    assert "Tern" not in extracting_memory.queries.get_profile("default").text


def test_deleted_and_reinserted_chat_is_not_extracted_or_recalled_twice(extracting_memory, llm):
    def rewrite_chat(*texts):
        execute_sql(extracting_memory, "DELETE FROM message")
        for day, text in enumerate(texts, 1):
            insert_sql = "INSERT INTO message (role, content, created_at) VALUES ('user', :text, :at)"
            execute_sql(extracting_memory, insert_sql, text=text, at=f"2025-01-0{day}")
        extracting_memory.consolidation.compact_spaces()

    rewrite_chat("hello", "My ship is Tern")
    rewrite_chat("hello", "My ship is Tern", "My cat is Miso")
    assert [len(parse_chat_lines(request)) for request in get_requests(llm, "extraction")] == [2, 1]
    assert search_message_texts(extracting_memory, "default", "Tern") == ["My ship is Tern"]
    assert execute_sql(extracting_memory, "SELECT count(*) FROM message WHERE NOT fact_processed") == [(0,)]
    execute_sql(extracting_memory, "DELETE FROM message WHERE content = 'My ship is Tern'")
    extracting_memory.ingestion.ingest_pending_changes()
    assert get_current_facts(extracting_memory) == ["User's cat is Miso"]


def test_edit_without_name_preserves_speaker(extracting_memory):
    add_messages(extracting_memory, "My city is Oslo", id="a", name="Ada")
    add_messages(extracting_memory, "My city is Rome", id="a")
    extracting_memory.consolidation.compact_spaces()
    assert get_current_facts(extracting_memory) == ["Ada's city is Rome"]


def test_oversized_space_name_does_not_block_other_rows(extracting_memory):
    oversized_name = "".join(str(n * n) for n in range(3000))
    execute_sql(
        extracting_memory,
        "INSERT INTO message (space, role, content) VALUES (:space, 'user', 'x')",
        space=oversized_name,
    )
    insert_and_compact(extracting_memory, "My cat is Miso")
    assert get_current_facts(extracting_memory) == ["User's cat is Miso"]
    assert extracting_memory.status.get_status().failed == 1


def test_moving_chat_moves_its_pruned_messages(extracting_memory):
    insert_and_compact(extracting_memory, "My ship is Tern", "My cat is Miso")
    execute_sql(extracting_memory, "DELETE FROM message WHERE id = 1")
    extracting_memory.ingestion.ingest_pending_changes()
    execute_sql(extracting_memory, "UPDATE message SET space = 'tale'")
    extracting_memory.ingestion.ingest_pending_changes()
    assert get_current_facts(extracting_memory) == []
    assert len(get_current_facts(extracting_memory, "tale")) == 2


def test_maximum_length_names_are_accepted_in_multibyte_characters(extracting_memory):
    rng = random.Random(1)
    space, chat, name, title = (
        "".join(chr(rng.randrange(0x20000, 0x2A000)) for _ in range(size))
        for size in (*3 * [limits.NAME_BYTES // 4], 5000)
    )
    insert_sql = (
        "INSERT INTO message (space, chat, external_id, role, content) VALUES (:s, :c, :n, 'user', 'Hi')"
    )
    execute_sql(extracting_memory, insert_sql, s=space, c=chat, n=name)
    execute_sql(extracting_memory, insert_sql, s=space, c=chat * 2, n=name)
    extracting_memory.lorebooks.add_entry(
        space, LorebookEntry(title=title, keys=["ferry"], text="It leaves at dawn.")
    )
    extracting_memory.ingestion.ingest_pending_changes()
    assert execute_sql(extracting_memory, "SELECT state FROM turn ORDER BY id") == [
        ("live",),
        ("unreadable",),
    ]
