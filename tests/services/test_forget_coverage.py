"""`forget` covers every stored field, a moved chat's former space, and every backup."""

import json

import pytest

from memoryd.core.types import Message
from memoryd.services.forgetting.plan import ErasureTarget
from memoryd.services.spaces import SpaceChange
from memoryd.store.messages import messages
from tests.helpers.database import get_database
from tests.helpers.extraction import (
    add_messages,
    build_extraction,
    build_fact,
    build_llm_response,
    execute_sql,
    get_current_facts,
    get_fact_id,
)
from tests.helpers.sample_memory import (
    SECRET,
    build_response_with_lore,
    find_files_containing,
    populate_memory,
)
from tests.helpers.source_files import get_turn_texts

pytestmark = pytest.mark.postgres


def dump_tables(memory):
    return str([execute_sql(memory, f"SELECT * FROM {name}") for name in ("message", "turn", "memo")])


def test_name_is_erased_from_subjects_speakers_and_unreadable_rows(api, memory, home):
    api.post("/v1/facts", json={"text": "Is allergic to walnuts", "subject": "Ottilie"}).raise_for_status()
    named_messages = [
        Message("user", "See you at noon", "Ottilie"),
        Message("user", "Never mind", "Ottilie Brandt"),
    ]
    _, retracted_id, _ = memory.ingestion.add_messages(
        "default", "main", [*named_messages, Message("user", "Hello", "Jonas")]
    )
    with get_database(memory).write("default") as tx:
        messages.retract_messages(tx, [retracted_id])
    execute_sql(memory, "INSERT INTO message (role, content) VALUES ('Ottilie', 'Wrong column')")
    memory.archive.create_backup()
    plan = memory.forgetting.erase_target("default", ErasureTarget(text="ottilie"))
    assert plan.counts == {"fact": 1, "message": 3}
    assert execute_sql(memory, "SELECT content FROM message") == [("Hello",)]
    assert "Ottilie" not in dump_tables(memory)
    assert find_files_containing(home, "Ottilie") == []


def test_forget_matches_imported_fields_of_lore_entry(memory, home):
    entries = {0: {"uid": 0, "key": ["town"], "content": "A town", "group": "Ottilie"}}
    memory.lorebooks.import_book("default", json.dumps({"entries": entries}).encode(), "Towns")
    assert "Ottilie" in dump_tables(memory)
    memory.forgetting.erase_target("default", ErasureTarget(text="Ottilie"))
    assert "Ottilie" not in dump_tables(memory)
    assert find_files_containing(home, "Ottilie") == []


def test_matches_that_are_not_erased_are_listed(memory, cli):
    memory.editor.add_fact("shared", "Ottilie is my sister")
    memory.editor.add_fact("unread", "Ottilie is my aunt")
    add_messages(memory, "Good morning all", id="ottilie-1")
    memory.spaces.update_space("default", SpaceChange(persona="Brother of Ottilie", reads=["shared"]))
    output = " ".join(cli("forget", "Ottilie").stdout.split())
    for expected in ("stored prompt", "'shared', which this one reads", "id of a message"):
        assert expected in output
    assert "Nothing matches" not in output
    assert "space 'unread'" not in output
    plan = memory.forgetting.plan_erasure(
        "default", ErasureTarget(text="Ottilie"), lambda space: space == "default"
    )
    assert "shared" not in plan.model_dump_json()


@pytest.mark.parametrize("target_kind", ["text", "id", "chat", "everything", "text without citations"])
def test_forget_erases_moved_chat_from_former_space_and_backups(
    extracting_memory, llm, home, tmp_path, open_memory, target_kind
):
    llm.respond = build_response_with_lore
    memory = populate_memory(extracting_memory)
    add_messages(memory, "My tea is green", chat="other", day=6)
    memory.consolidation.compact_spaces()
    external_backup = memory.archive.create_backup(tmp_path / "external.db")
    memory.archive.create_backup(home.backup_directory / "weekly" / "before-move.db")
    memory.spaces.move_chat("default", "main", "private")
    if target_kind == "text without citations":  # the state after a move under schema version 0001
        execute_sql(
            memory, "DELETE FROM evidence WHERE memo_id IN (SELECT id FROM memo WHERE kind = 'profile')"
        )
    memory.archive.create_backup()
    target = {
        "id": ErasureTarget(ids=[get_fact_id(memory, "User's medicine is Zorblaxin", "private")]),
        "chat": ErasureTarget(chat="main"),
        "everything": ErasureTarget(everything=True),
    }.get(target_kind, ErasureTarget(text="Zorblaxin"))
    memory.forgetting.erase_target("private", target)
    assert "Zorblaxin" not in dump_tables(memory)
    assert find_files_containing(home, "Zorblaxin") == []
    assert get_current_facts(memory) == ["User's tea is green"]
    memory.archive.restore_backup(external_backup)
    restored = open_memory()
    assert "Zorblaxin" not in dump_tables(restored)
    assert find_files_containing(home, "Zorblaxin") == []
    assert add_messages(restored, f"{SECRET}, I keep it at the Quay") == [None]
    assert "User's tea is green" in get_current_facts(restored)


def test_forget_erases_edited_then_moved_message_from_backup(memory, home):
    add_messages(memory, SECRET, id="m", day=0)
    memory.archive.create_backup()
    add_messages(memory, "My tea is green", id="m", day=0)
    memory.spaces.move_chat("default", "main", "private")
    memory.forgetting.erase_target("private", ErasureTarget(text="Zorblaxin"))
    assert find_files_containing(home, "Zorblaxin") == []


def test_export_of_former_space_can_be_imported(extracting_memory, llm, tmp_path):
    llm.respond = build_response_with_lore
    memory = populate_memory(extracting_memory)
    add_messages(memory, "My tea is green", chat="other", day=6)
    memory.consolidation.compact_spaces()
    memory.spaces.move_chat("default", "main", "private")
    (path := tmp_path / "export.jsonl").write_text("".join(memory.archive.export_spaces(["default"])))
    memory.archive.import_export_file(path, "copy")
    assert get_current_facts(memory, "copy") == ["User's tea is green"]


def test_forgetting_in_a_former_space_names_a_moved_source_and_keeps_it(llm_memory, llm):
    memory, moved_text = llm_memory, "The pharmacy had my pills"
    llm.respond = lambda request: (
        build_extraction(build_fact("User takes Zorblaxin"))
        if request.name == "extraction"
        else build_llm_response(request)
    )
    add_messages(memory, "I take Zorblaxin", chat="kept", day=1)
    memory.consolidation.compact_spaces()
    (moved_id,) = add_messages(memory, moved_text, chat="moved", day=2)
    fact_id = get_fact_id(memory, "User takes Zorblaxin")
    execute_sql(memory, f"INSERT INTO evidence (memo_id, turn_id) VALUES ({fact_id}, {moved_id})")
    execute_sql(memory, "UPDATE turn SET arrived_at = 0")
    memory.spaces.move_chat("default", "moved", "private")
    plan = memory.forgetting.erase_target("default", ErasureTarget(text="Zorblaxin"))
    assert "Zorblaxin" not in dump_tables(memory)
    assert get_turn_texts(memory, "private") == [moved_text]
    assert "'private', to which a source message was moved" in plan.remaining_matches[0]
