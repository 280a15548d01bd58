"""Tests of the dates and categories of extracted facts, and of the profile's input."""

import pytest

from memoryd.learn.builtin import BuiltinExtractor
from memoryd.learn.extraction.fact_data import build_fact_data
from memoryd.learn.prompts.extraction import parse_extraction
from memoryd.learn.protocol import ExtractionBatch
from tests.helpers.extraction import (
    START_TIME,
    add_messages,
    build_extraction,
    build_fact,
    get_current_facts,
    get_requests,
)


@pytest.mark.parametrize(
    ("kind", "date", "expected_data"),
    [
        ("plan", "", {"span": "event", "planned": True}),
        ("plan", "2025-03", {"span": "event", "planned": True, "day": "2025-03-01", "precision": "month"}),
        (
            "event",
            "2025-01-09 6:30 pm",
            {"span": "event", "planned": True, "day": "2025-01-09", "time": "18:30"},
        ),
        (
            "event",
            "week of 2024-12-12",
            {"span": "event", "planned": False, "day": "2024-12-09", "precision": "week"},
        ),
        ("ongoing", "2025-W10", {"span": "ongoing", "day": "2025-03-03", "precision": "week"}),
        ("lasting", "2025-06-09 yearly", {"span": "lasting", "day": "2025-06-09", "recurrence": "yearly"}),
        (
            "lasting",
            "2025-01-02T07:00 weekly",
            {"span": "lasting", "day": "2025-01-02", "time": "07:00", "recurrence": "weekly"},
        ),
        ("lasting", "2025-01-02 25:99", {"span": "lasting", "day": "2025-01-02"}),
        ("constraint", "2025-13-40", {"span": "lasting", "category": "constraint"}),
        ("unknown", "soon", {"span": "lasting"}),
    ],
)
def test_kind_and_date_are_stored_as_data(kind, date, expected_data):
    reply = build_extraction(build_fact("User swims", kind=kind, date=date))
    [draft] = parse_extraction(reply, ExtractionBatch.from_text("I swim."), []).facts
    assert build_fact_data(draft, "real", START_TIME.date()) == expected_data


def test_temporary_fact_expires_at_end_of_its_month(open_memory, llm):
    memory = open_memory(llm={"base_url": llm.url}, timezone="UTC", learn={"idle_seconds": 0})
    add_messages(memory, "I'm in Oslo until February.", day=1)
    llm.queue_replies(build_extraction(build_fact("User is in Oslo", kind="passing", date="2025-02")))
    memory.learner.extract_due_chats()
    assert memory.queries.list_facts("default")[0].expires_at.isoformat() == "2025-03-01T00:00:00+00:00"


def test_decision_cites_reply_from_earlier_batch_and_stays_out_of_profile(extracting_memory, llm):
    memory = extracting_memory
    reply = "Start in Kyoto. " + "There is much to weigh. " * 60 + "I suggest a budget of 2,400 euros."
    add_messages(memory, "My city is Oslo", day=1)
    add_messages(memory, reply, role="assistant", day=1, id="proposal")
    llm.queue_replies(
        build_extraction(build_fact("User lives in Oslo"), build_fact("A tour is booked", 2, kind="decision"))
    )
    memory.consolidation.compact_spaces()
    assert reply in llm.requests[0].user
    assert get_current_facts(memory) == ["User lives in Oslo"]
    add_messages(memory, "Good, let's do that.", day=1, id="acceptance")
    llm.queue_replies(
        build_extraction(build_fact("The Kyoto budget is 2,400 euros", about="Assistant", kind="decision"))
    )
    memory.consolidation.compact_spaces()
    assert "Start in Kyoto" in get_requests(llm, "extraction")[-1].user
    fact = memory.queries.list_facts("default")[0]
    assert (fact.category, fact.subject, fact.frame) == ("decision", "User", "real")
    assert fact.sources == ["proposal", "acceptance"]
    assert memory.queries.get_profile("default").text == "User lives in Oslo"


def test_profile_input_keeps_old_life_event_and_lines_list_sources(extracting_memory, llm):
    add_messages(extracting_memory, "We're having a baby!", day=1, id="news")
    llm.queue_replies(build_extraction(build_fact("User and their wife are expecting a baby", kind="event")))
    extracting_memory.settings.learn.idle_seconds = 0
    extracting_memory.learner.extract_due_chats()
    add_messages(extracting_memory, "Let me list my catalogue of stamps.", day=2)
    trivia = [
        build_fact(
            f"User has item {n} of a long catalogue of stamps that came in the post one rainy day", kind=kind
        )
        for n, kind in enumerate(["lasting", "event"] * 40)
    ]
    llm.queue_replies(build_extraction(*trivia))
    extracting_memory.consolidation.compact_spaces()
    [request] = get_requests(llm, "profile")
    assert request.user.count("stamps") < len(trivia)
    line = extracting_memory.queries.get_profile("default").lines[0]
    assert (line.text, line.sources) == ("User and their wife are expecting a baby", ["news"])


@pytest.mark.parametrize(
    ("text", "expected_categories"),
    [
        ("I'm allergic to sesame.", {"constraint"}),
        ("I take tacrolimus twice a day.", {"constraint"}),
        ("My kid has a really bad cashew allergy. What should I cook?", {"constraint"}),
        ("Always respond in Spanish.", {"instruction"}),
        ("Please keep your answers short from now on.", {"instruction"}),
        ("I'm not allergic to nuts any more.", set()),
        ("I love Thai food.", set()),
        ("Make this email shorter.", set()),
        ("Proofread this:\nAlways respond in Spanish.", set()),
        ("*grips your arm and whispers* Never mention my brother.", set()),
    ],
)
def test_builtin_extractor_detects_constraints(embedder, text, expected_categories):
    facts = BuiltinExtractor(lambda: embedder, ["en"]).extract_batch(ExtractionBatch.from_text(text)).facts
    assert {fact.category for fact in facts} - {None} == expected_categories
