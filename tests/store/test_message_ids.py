"""Ids in the `message` table when external programs reset the sequence or supply explicit ids."""

import pytest
import sqlalchemy as sa

from memoryd.core.types import Message
from memoryd.store.messages import messages
from tests.helpers.database import get_database
from tests.helpers.extraction import add_messages, execute_sql, get_current_facts, get_fact_statuses

pytestmark = pytest.mark.postgres

INITIAL_MESSAGES = ["My cat is Miso", "My job is baker", "My car is red"]
INITIAL_FACTS = sorted(text.replace("My", "User's") for text in INITIAL_MESSAGES)


def insert_message(memory, text, **columns):
    values = {"role": "user", "content": text} | columns
    execute_sql(memory, f"INSERT INTO message ({', '.join(values)}) VALUES (:{', :'.join(values)})", **values)


def extract_initial_messages(memory):
    for message_id, text in enumerate(INITIAL_MESSAGES, 1):
        insert_message(memory, text, id=message_id)
        memory.consolidation.compact_spaces()


def truncate_and_reset_sequence(memory):
    if get_database(memory).path:
        execute_sql(memory, "DELETE FROM message")
        execute_sql(memory, "DELETE FROM sqlite_sequence WHERE name = 'message'")
    else:
        execute_sql(memory, "TRUNCATE message RESTART IDENTITY")


def test_deleted_row_id_is_not_reused(extracting_memory):
    add_messages(extracting_memory, "one", "two")
    execute_sql(extracting_memory, "DELETE FROM message WHERE id = 2")
    insert_message(extracting_memory, "three")
    assert execute_sql(extracting_memory, "SELECT id FROM message ORDER BY id") == [(1,), (3,)]


@pytest.mark.parametrize("should_ingest", [True, False])
@pytest.mark.parametrize("space", ["default", "bob"])
@pytest.mark.parametrize("write_message", [insert_message, add_messages])
def test_sequence_reset_does_not_overwrite_or_move_messages(
    extracting_memory, write_message, space, should_ingest
):
    extract_initial_messages(extracting_memory)
    truncate_and_reset_sequence(extracting_memory)
    if should_ingest:
        extracting_memory.ingestion.ingest_pending_changes()
    write_message(extracting_memory, "My city is Oslo", space=space)
    write_message(extracting_memory, "My tea is green", space=space)
    extracting_memory.consolidation.compact_spaces()
    new_facts = ["User's city is Oslo", "User's tea is green"]
    expected = (
        {"default": INITIAL_FACTS, "bob": new_facts}
        if space == "bob"
        else {"default": INITIAL_FACTS + new_facts}
    )
    for name, facts in expected.items():
        assert get_fact_statuses(extracting_memory, name) == dict.fromkeys(facts, "current")


def test_returned_ids_are_valid_after_sequence_reset(extracting_memory):
    extract_initial_messages(extracting_memory)
    truncate_and_reset_sequence(extracting_memory)
    insert_sql = "INSERT INTO message (role, content) VALUES ('user', 'Hi'), ('assistant', '') RETURNING id"
    first_id, second_id = sorted(row.id for row in execute_sql(extracting_memory, insert_sql))
    extracting_memory.ingestion.ingest_pending_changes()
    execute_sql(extracting_memory, "UPDATE message SET content = 'Streamed' WHERE id = :id", id=second_id)
    extracting_memory.ingestion.ingest_pending_changes()
    assert execute_sql(extracting_memory, "SELECT id, text FROM turn WHERE id > 3 ORDER BY id") == [
        (first_id, "Hi"),
        (second_id, "Streamed"),
    ]


def test_reinserting_chat_with_same_ids_changes_nothing(extracting_memory, llm):
    extract_initial_messages(extracting_memory)
    request_count = len(llm.requests)
    execute_sql(extracting_memory, "DELETE FROM message")
    for message_id, text in enumerate(INITIAL_MESSAGES, 1):
        insert_message(extracting_memory, text, id=message_id)
    extracting_memory.consolidation.compact_spaces()
    assert get_current_facts(extracting_memory) == INITIAL_FACTS
    assert len(llm.requests) == request_count
    assert execute_sql(extracting_memory, "SELECT id FROM message WHERE fact_processed ORDER BY id") == [
        (1,),
        (2,),
        (3,),
    ]


@pytest.mark.parametrize("should_ingest", [True, False])
@pytest.mark.parametrize(("space", "text"), [("default", "My city is Oslo"), ("bob", INITIAL_MESSAGES[0])])
def test_reusing_id_of_pruned_message_is_rejected(extracting_memory, space, text, should_ingest):
    extract_initial_messages(extracting_memory)
    execute_sql(extracting_memory, "DELETE FROM message WHERE id = 1")
    if should_ingest:
        extracting_memory.ingestion.ingest_pending_changes()
    with pytest.raises(sa.exc.IntegrityError, match="leave the id out"):
        insert_message(extracting_memory, text, id=1, space=space)
    with pytest.raises(sa.exc.IntegrityError, match="leave the id out"):
        execute_sql(extracting_memory, "UPDATE message SET id = 1 WHERE id = 2")
    extracting_memory.consolidation.compact_spaces()
    assert get_current_facts(extracting_memory) == INITIAL_FACTS


def test_retracted_id_is_reusable_only_in_same_space(extracting_memory):
    extract_initial_messages(extracting_memory)
    execute_sql(extracting_memory, "DELETE FROM message WHERE id = 3")
    extracting_memory.ingestion.ingest_pending_changes()
    with pytest.raises(sa.exc.IntegrityError, match="leave the id out"):
        insert_message(extracting_memory, "My car is blue", id=3, space="bob")
    insert_message(extracting_memory, "My car is blue", id=3)
    extracting_memory.consolidation.compact_spaces()
    assert "User's car is blue" in get_current_facts(extracting_memory)


def test_upsert_edits_message_and_replace_cannot_change_space(extracting_memory):
    insert_message(extracting_memory, INITIAL_MESSAGES[0], id=1, space="alice")
    extracting_memory.consolidation.compact_spaces()
    upsert_sql = (
        "INSERT INTO message (id, content) VALUES (1, 'My cat is Tom') ON CONFLICT (id) DO UPDATE SET "
    )
    execute_sql(extracting_memory, upsert_sql + "content = excluded.content")
    extracting_memory.consolidation.compact_spaces()
    assert get_current_facts(extracting_memory, "alice") == ["User's cat is Tom"]
    if get_database(extracting_memory).path:
        with pytest.raises(sa.exc.IntegrityError, match="leave the id out"):
            execute_sql(
                extracting_memory,
                "REPLACE INTO message (id, space, role, content) VALUES (1, 'bob', 'user', 'Hi')",
            )


def test_pruned_message_can_be_edited_internally(extracting_memory):
    extract_initial_messages(extracting_memory)
    truncate_and_reset_sequence(extracting_memory)
    with get_database(extracting_memory).write("default") as tx:
        messages.edit_messages(tx, {1: Message("user", "My cat is Tom")})
    extracting_memory.consolidation.compact_spaces()
    assert get_current_facts(extracting_memory) == [
        "User's car is red",
        "User's cat is Tom",
        "User's job is baker",
    ]


def test_postgres_writer_needs_privileges_only_on_message_table(extracting_memory):
    if get_database(extracting_memory).path:
        pytest.skip("needs PostgreSQL")
    [(schema,)] = execute_sql(extracting_memory, "SELECT current_schema()")
    with get_database(
        extracting_memory
    ).engine.connect() as connection:  # rolled back, since roles outlive a schema
        connection.exec_driver_sql(
            f"CREATE ROLE {schema}; GRANT USAGE ON SCHEMA {schema} TO {schema}; "
            f"GRANT INSERT ON message TO {schema}; SET LOCAL ROLE {schema}; "
            "INSERT INTO message (role, content) VALUES ('user', 'Hi'); RESET ROLE"
        )
        assert connection.exec_driver_sql("SELECT message_id FROM message_change").all() == [(1,)]


def test_explicit_ids_do_not_collide_with_api_ids(extracting_memory):
    extract_initial_messages(extracting_memory)
    add_messages(extracting_memory, "My city is Oslo")
    assert execute_sql(extracting_memory, "SELECT max(id) FROM message") == [(4,)]
