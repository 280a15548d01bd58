"""Tests of manual edits, pins, withdrawals and restores, which take precedence over extraction."""

import pytest

from memoryd.core.errors import ForbiddenError, InvalidInputError, NotFoundError
from memoryd.core.types import LinkRelation, MemoOrigin
from memoryd.store.memos import memos
from memoryd.store.tables import Memo
from tests.helpers.database import get_database
from tests.helpers.extraction import (
    add_messages,
    build_extraction,
    get_current_facts,
    get_fact_id,
    get_fact_statuses,
)

pytestmark = pytest.mark.postgres

OSLO, ROME = "User's city is Oslo", "User's city is Rome"


def add_and_compact(memory, text, **options):
    add_messages(memory, text, **options)
    memory.consolidation.compact_spaces()


def test_pinned_fact_is_not_superseded_until_unpinned(extracting_memory):
    extracting_memory.editor.add_fact("default", OSLO, pinned=True)
    add_and_compact(extracting_memory, "My city is Rome")
    assert get_current_facts(extracting_memory) == [OSLO, ROME]
    extracting_memory.editor.set_pinned("default", get_fact_id(extracting_memory, OSLO), False)
    assert get_current_facts(extracting_memory) == [ROME]


def test_user_written_fact_is_superseded_only_by_later_user_statement(extracting_memory):
    extracting_memory.editor.add_fact("default", OSLO)
    extracting_memory.editor.add_fact("default", "User's city is Bern", origin=MemoOrigin.AGENT)
    add_and_compact(extracting_memory, "My city is Graz", day=1)
    assert get_fact_statuses(extracting_memory)[OSLO] == "current"
    assert "Bern" not in extracting_memory.queries.get_profile("default").text
    add_and_compact(extracting_memory, "My city is Rome")
    assert get_fact_statuses(extracting_memory)[OSLO] == "superseded"


def test_edited_fact_persists_after_source_changes_and_keeps_history(extracting_memory):
    add_and_compact(extracting_memory, "My city is Oslo", id="m")
    edited = extracting_memory.editor.edit_memo(
        "default", get_fact_id(extracting_memory, OSLO), "User lives near Oslo"
    )
    add_and_compact(extracting_memory, "Never mind", id="m")
    assert get_current_facts(extracting_memory) == ["User lives near Oslo"]
    assert [
        memo.text for memo in extracting_memory.queries.get_memo_detail("default", edited.id).history
    ] == [
        OSLO,
        "User lives near Oslo",
    ]


def test_restored_fact_and_its_successor_both_stay_current(extracting_memory):
    add_and_compact(extracting_memory, "My city is Oslo")
    add_and_compact(extracting_memory, "My city is Rome")
    extracting_memory.editor.restore_memo("default", get_fact_id(extracting_memory, OSLO))
    extracting_memory.consolidation.compact_spaces()
    assert get_current_facts(extracting_memory) == [OSLO, ROME]


def test_withdrawal_includes_duplicates_and_is_reversible(extracting_memory):
    add_and_compact(extracting_memory, "My city is Oslo")
    add_and_compact(extracting_memory, "As I said, my city is Oslo")
    [merged_fact] = extracting_memory.queries.list_facts("default")
    extracting_memory.editor.withdraw_memo("default", merged_fact.id)
    assert get_current_facts(extracting_memory) == []
    assert extracting_memory.queries.get_profile("default").text == ""
    extracting_memory.editor.restore_memo("default", merged_fact.id)
    assert get_current_facts(extracting_memory) == [OSLO]


def test_consolidation_does_not_rewrite_edited_profile_line(extracting_memory):
    add_and_compact(extracting_memory, "My city is Oslo")
    extracting_memory.editor.edit_memo(
        "default", extracting_memory.queries.get_profile("default").lines[0].id, "Lives by the fjord"
    )
    add_and_compact(extracting_memory, "My cat is Miso")
    assert extracting_memory.queries.get_profile("default").text == "Lives by the fjord\nUser's cat is Miso"


def test_editor_rejects_unauthorized_and_invalid_changes(memory):
    fact = memory.editor.add_fact("default", OSLO)
    with pytest.raises(ForbiddenError):
        memory.editor.withdraw_memo("default", fact.id, MemoOrigin.AGENT)
    with pytest.raises(NotFoundError):
        memory.editor.edit_memo("other", fact.id, ROME)
    for text in (" ", "x" * 301, "my password is hunter2!x"):
        with pytest.raises(InvalidInputError):
            memory.editor.add_fact("default", text)
    assert memory.editor.add_fact("default", OSLO).id == fact.id


def test_restore_works_when_conflicting_fact_is_newer_through_duplicate(extracting_memory):
    with get_database(extracting_memory).write("default") as tx:
        conflicting_id, superseded_id, duplicate_id = (
            memos.add_memo(tx, Memo(space="", kind="fact", text=text, said_at=timestamp)).id
            for timestamp, text in enumerate((ROME, OSLO, ROME))
        )
        memos.add_link(tx, superseded_id, conflicting_id, LinkRelation.CONFLICTS)
        memos.add_link(tx, duplicate_id, conflicting_id, LinkRelation.SAME)
        memos.update_statuses(tx, [superseded_id])
    assert get_current_facts(extracting_memory) == [ROME]
    extracting_memory.editor.restore_memo("default", superseded_id)
    assert get_current_facts(extracting_memory) == [OSLO, ROME]


def test_restored_lore_entry_omits_text_whose_source_was_edited(extracting_memory, llm):
    for text in ("Whiterun has walls.", "Whiterun has a dragon."):
        llm.queue_replies(
            build_extraction(lore=[{"title": "Whiterun", "keys": [], "text": text, "from": "1"}])
        )
        add_and_compact(extracting_memory, text, id=text)
    [entry] = extracting_memory.lorebooks.list_entries("default")
    extracting_memory.editor.withdraw_memo("default", entry.id)
    add_and_compact(extracting_memory, "Never mind", id="Whiterun has a dragon.")
    assert extracting_memory.editor.restore_memo("default", entry.id).text == "Whiterun has walls."


def test_withdrawing_edited_fact_withdraws_all_its_versions(extracting_memory):
    add_and_compact(extracting_memory, "My city is Oslo", id="first")
    add_and_compact(extracting_memory, "As I said, my city is Oslo")
    [fact] = extracting_memory.queries.list_facts("default")
    for text in ("User lives near Oslo", "User lives in Bærum"):
        fact = extracting_memory.editor.edit_memo("default", fact.id, text)
    add_and_compact(extracting_memory, "Never mind", id="first")
    extracting_memory.editor.withdraw_memo("default", fact.id)
    assert get_current_facts(extracting_memory) == []
    assert extracting_memory.queries.get_profile("default").text == ""
    extracting_memory.editor.restore_memo("default", fact.id)
    assert get_current_facts(extracting_memory) == ["User lives in Bærum"]


def test_withdrawing_edited_fact_restores_fact_it_superseded(extracting_memory):
    add_and_compact(extracting_memory, "My city is Oslo")
    add_and_compact(extracting_memory, "My city is Rome")
    edited = extracting_memory.editor.edit_memo(
        "default", get_fact_id(extracting_memory, ROME), "User lives near Rome"
    )
    extracting_memory.editor.withdraw_memo("default", edited.id)
    assert get_current_facts(extracting_memory) == [OSLO]


def test_withdrawing_old_version_keeps_edited_version(extracting_memory):
    add_and_compact(extracting_memory, "My city is Graz")
    extracting_memory.editor.edit_memo(
        "default", old_version_id := get_fact_id(extracting_memory, "User's city is Graz"), OSLO
    )
    add_and_compact(extracting_memory, "My city is Rome")
    for memo_id in (old_version_id, get_fact_id(extracting_memory, ROME)):
        extracting_memory.editor.withdraw_memo("default", memo_id)
    assert get_current_facts(extracting_memory) == [OSLO]
