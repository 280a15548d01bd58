"""Tests that the user's edits, withdrawals and restores hold in prompts, in later runs and in the history."""

import time

import pytest

from memoryd.context.assembler import PromptRequest
from memoryd.services.forgetting.plan import ErasureTarget
from tests.helpers.extraction import (
    add_messages,
    build_extraction,
    build_fact,
    execute_sql,
    get_current_facts,
    get_fact_id,
    get_fact_statuses,
)
from tests.helpers.page_client import PageClient

pytestmark = pytest.mark.postgres

OSLO, ROME, BERN = (f"User's city is {city}" for city in ("Oslo", "Rome", "Bern"))
BOYFRIEND = "User has a boyfriend called Jonas."


@pytest.fixture
def memory(extracting_memory):
    return extracting_memory


def add_and_compact(memory, *texts, **options):
    for text in texts:
        add_messages(memory, text, **options)
        memory.consolidation.compact_spaces()


def assemble_prompt(memory, *texts, **options):
    messages = [{"role": "user", "content": text} for text in texts]
    while memory.recall.index_pending():
        pass
    return memory.context.assemble_prompt(PromptRequest("default", messages, **options))


def get_history(memory, text):
    return [m.text for m in memory.queries.get_memo_detail("default", get_fact_id(memory, text)).history]


def edit_first_line(memory, text):
    return memory.editor.edit_memo("default", memory.queries.get_profile("default").lines[0].id, text)


def test_edited_profile_line_stays_with_update_until_edited_again(memory):
    add_and_compact(memory, "My city is Oslo", day=1)
    edit_first_line(memory, "Lives by the fjord, and swims daily")
    add_and_compact(memory, "My city is Rome", day=2)
    expected_line = f"Lives by the fjord, and swims daily [Update, 2025-01-03: {ROME}]"
    assert expected_line in assemble_prompt(memory, "Hello").stable_block
    assert expected_line in memory.queries.get_profile("default").text
    assert f"Changed since you wrote this: {ROME}" in PageClient(memory).open_path("/ui").text
    edit_first_line(memory, "Swims daily")
    assert "- Swims daily\n" in assemble_prompt(memory, "Hello").stable_block


def test_undo_keeps_withdrawn_profile_line_out(memory):
    add_and_compact(memory, "My city is Oslo", "My cat is Miso")
    memory.editor.withdraw_memo("default", memory.queries.get_profile("default").lines[0].id)
    memory.consolidation.undo_run("default")
    assert "Oslo" not in memory.queries.get_profile("default").text
    memory.consolidation.compact_spaces()
    assert memory.queries.get_profile("default").text == "User's cat is Miso"


@pytest.fixture
def boyfriend_id(memory, llm):
    lore = {"title": "Jonas", "keys": ["Jonas"], "text": "The user's partner, a pilot.", "from": "1"}
    llm.queue_replies(build_extraction(build_fact(BOYFRIEND), lore=[lore], summary="User is dating Jonas."))
    add_and_compact(memory, "I have a boyfriend called Jonas. He is a pilot.", day=1)
    add_and_compact(memory, "Jonas, my boyfriend, hates airports", "Jonas Gahr was on the news", day=2)
    return get_fact_id(memory, BOYFRIEND)


def test_withdrawn_fact_is_marked_in_every_block_until_restored(memory, boyfriend_id):
    question = "Who is my boyfriend Jonas, and was he on the news?"
    assemble_prompt(memory, question)  # fills the cache, which the withdrawal must update
    memory.editor.withdraw_memo("default", boyfriend_id)
    items = assemble_prompt(memory, question).injected
    assert {item.kind for item in items} == {"lore", "recap", "message"}
    for item in items:
        assert ("[Withdrawn" in item.text) == ("on the news" not in item.text), item.text
    memory.editor.restore_memo("default", boyfriend_id)
    assert not any("[Withdrawn" in item.text for item in assemble_prompt(memory, question).injected)


def test_withdrawn_fact_is_marked_in_stored_window(memory, boyfriend_id):
    memory.editor.withdraw_memo("default", boyfriend_id)
    window = assemble_prompt(memory, "Hello", stored_chat=True, budget_tokens=4000).messages[-4:-1]
    assert ["[Withdrawn" in message["content"] for message in window] == [True, True, False]


def test_edited_fact_reaches_prompt_while_its_source_is_visible(memory, llm):
    source = "I have a cold and my voice is gone"
    llm.queue_replies(build_extraction(build_fact("User has a cold.", kind="passing")))
    add_and_compact(memory, source)
    memory.editor.edit_memo("default", get_fact_id(memory, "User has a cold."), "User has laryngitis.")
    assert "User has laryngitis." in assemble_prompt(memory, source, "Is laryngitis contagious?").turn_block
    window = assemble_prompt(memory, "Hello", stored_chat=True, budget_tokens=4000).messages
    assert window[-2]["content"].endswith("User has laryngitis.]")


def test_withdrawal_reports_revived_facts_and_can_include_them(memory, api):
    add_and_compact(memory, "My city is Oslo", "My city is Rome", "My city is Bern")
    path = f"/v1/memos/{get_fact_id(memory, BERN)}"
    assert [fact["text"] for fact in api.post(f"{path}/withdraw", json={}).json()["revived"]] == [ROME]
    api.post(f"{path}/restore", json={})
    assert api.post(f"{path}/withdraw", json={"with_replaced": True}).json()["revived"] == []
    assert get_fact_statuses(memory) == dict.fromkeys((OSLO, ROME, BERN), "withdrawn")


def test_page_offers_to_withdraw_revived_fact(memory):
    add_and_compact(memory, "My city is Oslo", "My city is Rome")
    client = PageClient(memory)
    client.open_path("/ui/facts")
    assert f"This is current again: {OSLO}" in client.submit_form("Withdraw").text
    assert "current again" not in client.submit_form("Withdraw it too").text
    assert get_current_facts(memory) == []


@pytest.mark.parametrize("with_replaced", [False, True])
@pytest.mark.parametrize("selector", [{"text": "Rome"}, {"chat": "later"}])
def test_forget_plan_lists_revived_facts_and_can_withdraw_them(memory, selector, with_replaced):
    add_and_compact(memory, "My city is Oslo")
    add_and_compact(memory, "My city is Rome", chat="later")
    target = ErasureTarget(**selector, with_replaced=with_replaced)
    plan = memory.forgetting.plan_erasure("default", target)
    assert [item.text for item in (plan.withdrawn if with_replaced else plan.revived)] == [OSLO]
    assert get_current_facts(memory) == [ROME]
    memory.forgetting.erase_target("default", target)
    assert get_fact_statuses(memory) == {OSLO: "withdrawn" if with_replaced else "current"}


def test_restored_fact_keeps_history_and_survives_new_extraction(memory):
    add_and_compact(memory, "My city is Oslo", "My city is Rome")
    memory.editor.restore_memo("default", get_fact_id(memory, OSLO))
    assert get_history(memory, OSLO) == [OSLO, ROME]
    execute_sql(memory, "UPDATE message SET fact_processed = false")
    memory.consolidation.compact_spaces()
    assert get_current_facts(memory) == [OSLO, ROME]
    add_and_compact(memory, "My city is Bern")
    assert get_current_facts(memory) == [BERN]


def test_restored_duplicate_keeps_history_and_is_independent(memory):
    add_and_compact(memory, "My city is Oslo", "As I said, my city is Oslo")
    duplicate, original = memory.queries.list_facts("default", history=True)
    memory.editor.restore_memo("default", duplicate.id)
    memory.editor.withdraw_memo("default", original.id)
    assert [fact.id for fact in memory.queries.list_facts("default")] == [duplicate.id]
    assert len(memory.queries.get_memo_detail("default", duplicate.id).history) == 2


@pytest.mark.parametrize("action", ["edit", "restore", "undo"])
def test_temporary_fact_stays_temporary(memory, llm, action):
    llm.queue_replies(build_extraction(build_fact("User has a cold.", kind="passing")))
    add_and_compact(memory, "I have a cold", day=None if action == "edit" else 1)
    fact_id = get_fact_id(memory, "User has a cold.")
    if action == "edit":
        memory.editor.edit_memo("default", fact_id, "User has a bad cold.")
    elif action == "restore":
        memory.editor.restore_memo("default", fact_id)
    else:
        memory.consolidation.undo_run("default")
    memory.consolidation.compact_spaces()
    [fact] = memory.queries.list_facts("default")
    assert 13 < (fact.expires_at.timestamp() - time.time()) / 86_400 <= 14
    assert memory.queries.get_profile("default").text == ""


def test_edit_keeps_event_date_unless_it_changes_a_number(memory, llm):
    text = "User sees the dentist on 2025-03-12."
    llm.queue_replies(build_extraction(build_fact(text, kind="plan", date="2025-03-12")))
    add_and_compact(memory, "I see the dentist on 12 March", day=1)
    fact = memory.editor.edit_memo("default", get_fact_id(memory, text), text.replace("dentist", "hygienist"))
    assert fact.data["day"] == "2025-03-12"
    assert "day" not in memory.editor.edit_memo("default", fact.id, text.replace("12", "14")).data
