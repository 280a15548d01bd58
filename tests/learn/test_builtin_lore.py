"""Tests of the built-in extractor's lore when related messages arrive in separate batches."""

import pytest

from memoryd.context.assembler import PromptRequest
from memoryd.services.forgetting.plan import ErasureTarget
from tests.helpers.extraction import add_messages

STORIES = {
    "over days": [
        "Our old hatchback died, so we looked at a Mazda CX-5 and a Kia Sportage.",
        "Today we drove out to Hillcrest Autos.",
        "Mike, the salesman, would not let go of the extended warranty.",
        "The coffee there was awful.",
        "We chose the Subaru Forester.",
    ],
    "the salesman comes last": [
        "Big news: I'm going with the Subaru Forester!",
        "It beat the Toyota RAV4 on visibility.",
        "Paperwork takes forever.",
        "Should I take the extra warranty that Mike is pushing?",
    ],
    "make and model apart": [
        "I test drove a Honda and a Subaru this morning.",
        "Mike really pushed the extra warranty.",
        "I said no to that.",
        "Anyway, I bought the Forester.",
    ],
}
UNRELATED_MESSAGES = [
    "I met Priya for lunch at the Olive Tree and we talked about her new job for hours.",
    "My sister flew to Madrid for a conference about bridges and tunnels.",
    "We watched Casablanca again because nothing else was on that evening.",
    "I finished reading Middlemarch after three whole months of trying.",
    "Yesterday Tobias fixed the kitchen tap that had dripped since spring.",
    "We booked a cottage near Keswick for the last week of the summer.",
]


def add_one_message_per_day(memory, texts):
    for day, text in enumerate(texts):
        add_messages(memory, text, day=day, id=f"m{day}")
        add_messages(memory, "I see. Tell me more.", role="assistant", day=day + 0.001)
        memory.consolidation.compact_spaces()


def get_injected_lore(memory, text):
    request = PromptRequest("default", [{"role": "user", "content": text}], 2048)
    return [item for item in memory.context.assemble_prompt(request).injected if item.kind == "lore"]


@pytest.mark.parametrize("story", STORIES)
def test_an_episode_is_joined_across_batches(memory, story):
    add_one_message_per_day(memory, [*STORIES[story], *UNRELATED_MESSAGES])
    activated_texts = [
        item.text
        for item in get_injected_lore(memory, "I'm taking my Subaru in for maintenance")
        if item.cause == "key"
    ]
    assert any("Forester" in text and text.count("Mike") == 1 for text in activated_texts), activated_texts


@pytest.mark.parametrize("change", ["edit", "forget"])
def test_quotation_is_removed_when_its_message_is_edited_or_forgotten(memory, change):
    add_one_message_per_day(memory, STORIES["over days"])
    # The episode's other entries are omitted as duplicates.
    [entry] = get_injected_lore(memory, "My Subaru is due")
    assert "Mike" in entry.text
    if change == "edit":
        add_messages(memory, "Nobody bothered us there.", day=2, id="m2")
    else:
        memory.forgetting.erase_target("default", ErasureTarget(messages=["m2"]))
    assert not any("Mike" in entry.text for entry in memory.lorebooks.list_entries("default"))
    memory.consolidation.compact_spaces()
    lore_text = " ".join(item.text for item in get_injected_lore(memory, "My Subaru is due"))
    assert "Forester" in lore_text
    assert "Hillcrest" in lore_text
    assert "Mike" not in lore_text


def test_later_mention_does_not_replace_episode_in_lore_entry(memory):
    add_messages(memory, *STORIES["over days"], day=0)
    memory.consolidation.compact_spaces()
    later_mention = "I'm taking my Subaru in for maintenance"
    add_messages(memory, *UNRELATED_MESSAGES, later_mention, day=90)
    memory.consolidation.compact_spaces()
    [entry] = [entry for entry in memory.lorebooks.list_entries("default") if "Subaru" in entry.keys]
    assert "Mike" in entry.text
    assert "Keswick" not in entry.text


def test_entry_does_not_quote_adjacent_sentences_about_other_subjects(memory):
    add_one_message_per_day(memory, UNRELATED_MESSAGES)
    entries = {entry.title: entry.text for entry in memory.lorebooks.list_entries("default")}
    assert entries.keys() >= {"Casablanca", "Keswick"}
    assert [title for title, text in entries.items() if text.count('"') != 2 or title not in text] == []


def test_pasted_document_yields_no_lore_or_facts(memory):
    clauses = [
        f"Under the Harbour Works Act, the Contractor submitted claim {n} to Brightwater Council."
        for n in range(8)
    ]
    add_messages(memory, " ".join([*clauses, "I visited Tromso in the winter with my brother."]))
    memory.consolidation.compact_spaces()
    assert [entry.title for entry in memory.lorebooks.list_entries("default")] == ["Tromso"]
    assert not any("Contractor" in fact.text for fact in memory.queries.list_facts("default"))
