"""Tests of extracting messages again with `redo`."""

import pytest

from tests.helpers.extraction import (
    add_messages,
    build_extraction,
    build_fact,
    get_current_facts,
    get_fact_id,
    get_requests,
    parse_chat_lines,
)

pytestmark = pytest.mark.postgres


def redo_period(memory, api, **period):
    response = api.post("/v1/backlog", json={"which": "extracted", **period})
    memory.consolidation.compact_spaces()
    return response.json()["queued"]


@pytest.fixture
def memory(extracting_memory):
    return extracting_memory


def test_redo_of_period_links_to_facts_outside_it(memory, api, llm):
    for day, city in enumerate(["Oslo", "Rome"]):
        add_messages(memory, f"My city is {city}", day=10 * day)
        memory.consolidation.compact_spaces()
    add_messages(memory, "My cat is Miso", day=20)
    memory.consolidation.compact_spaces()
    period = {"since": "2025-01-10", "until": "2025-01-12"}
    estimate = api.get("/v1/backlog", params={"which": "extracted", **period}).json()
    assert (estimate["messages"], estimate["calls"]) == (1, 1)
    assert estimate["completion_tokens"] > 0
    assert redo_period(memory, api, **period) == 1
    request = get_requests(llm, "extraction")[-1]
    assert [text for _, _, text in parse_chat_lines(request)] == ["My city is Rome"]
    assert "User's city is Oslo" in request.user
    assert get_current_facts(memory) == ["User's cat is Miso", "User's city is Rome"]


def test_redo_adds_cues_and_keeps_pins_edits_and_withdrawn_profile_lines(memory, api, llm):
    add_messages(memory, "My cat is Miso", "My job is baker", "My car is Volvo", day=1)
    memory.consolidation.compact_spaces()
    pinned_id = memory.editor.set_pinned("default", get_fact_id(memory, "User's cat is Miso")).id
    memory.editor.edit_memo("default", get_fact_id(memory, "User's job is baker"), "User is a chef")
    [car_line] = [line for line in memory.queries.get_profile("default").lines if "Volvo" in line.text]
    memory.editor.withdraw_memo("default", car_line.id)
    texts = ["User's cat is Miso", "User's job is baker", "User's car is Volvo"]
    llm.queue_replies(
        build_extraction(*(build_fact(text, n, cues=f"cue {n}") for n, text in enumerate(texts, 1)))
    )
    assert redo_period(memory, api) == 3
    facts = memory.queries.list_facts("default")
    assert {fact.text: fact.cues for fact in facts} == {
        texts[0]: ["cue 1"],
        "User is a chef": [],
        texts[2]: ["cue 3"],
    }
    assert [fact.id for fact in facts if fact.pinned] == [pinned_id]
    assert "Volvo" not in memory.queries.get_profile("default").text


def test_redo_without_llm_skips_what_an_llm_extracted(memory, open_memory):
    add_messages(memory, "My cat is Miso")
    memory.consolidation.compact_spaces()
    builtin_memory = open_memory()
    add_messages(builtin_memory, "I live in Oslo.")
    builtin_memory.consolidation.compact_spaces()
    assert builtin_memory.backlog.approve_messages(None, which="extracted") == 1


@pytest.mark.parametrize(
    "period",
    [{"since": "2025-02-01", "until": "2025-01-01"}, {"since": "2025-01-01", "days": 3}, {"until": "soon"}],
)
def test_invalid_period_is_rejected(api, period):
    assert api.post("/v1/backlog", json={"which": "extracted", **period}).is_client_error
