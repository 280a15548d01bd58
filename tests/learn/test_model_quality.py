"""Tests of extraction with a careless LLM across batches, and of conflicts that share no word."""

import re
from itertools import product

import pytest

from memoryd.learn.endpoint_check import run_trial_cases
from tests.helpers.extraction import (
    add_messages,
    build_extraction,
    build_fact,
    build_llm_response,
    get_current_facts,
    get_requests,
    parse_chat_lines,
)

VERBS = ("cooks", "buys", "sells", "photographs", "paints")
FOODS = "salad, chicken soup, pasta, bread, curry, cheese, apples, rice, pies, fish".split(", ")  # noqa: SIM905
HOBBIES = "chess pottery rowing archery knitting sailing fencing juggling origami karate".split()  # noqa: SIM905


def respond_with_facts(llm, **fields):
    """Make `llm` restate each message "I ..." as a fact with `fields`."""

    def build_response(request):
        if request.name != "extraction":
            return build_llm_response(request)
        lines = parse_chat_lines(request)
        return build_extraction(*(build_fact(f"User {text[2:]}", n, **fields) for n, _, text in lines))

    llm.respond = build_response


def add_and_compact(memory, *texts, **options):
    add_messages(memory, *texts, **options)
    return memory.consolidation.compact_spaces()


@pytest.fixture
def stored_texts(llm_memory, llm):
    """Store 50 facts about food and return their texts."""
    respond_with_facts(llm)
    add_and_compact(llm_memory, *(f"I {verb} {food}" for verb, food in product(VERBS, FOODS)), day=0)
    return set(get_current_facts(llm_memory))


@pytest.mark.parametrize("template", ["I practises {}", "I now buys {} magazines", "I cooks after {}"])
def test_careless_conflicts_retire_no_facts_and_are_reported(llm_memory, llm, stored_texts, template):
    respond_with_facts(llm, conflicts="K1,K2,K3")
    for day in range(1, 4):
        texts = [template.format(hobby) for hobby in HOBBIES[3 * day - 3 : 3 * day]]
        report = add_and_compact(llm_memory, *texts, day=day)
    assert len(stored_texts) == 50 and stored_texts <= set(get_current_facts(llm_memory))
    assert list(report.problems) == list(llm_memory.status.get_status().problems) == ["rejected retirements"]


def test_careless_merges_lose_no_facts_and_are_reported(llm_memory, llm, stored_texts):
    respond_with_facts(llm, repeats="K1")
    for hobby in HOBBIES[:5]:
        add_and_compact(llm_memory, f"I practises {hobby}")
    assert len(get_current_facts(llm_memory)) == 55
    assert "rejected retirements" in llm_memory.status.get_status().problems


def test_rejected_facts_are_reported_until_model_changes(llm_memory, llm, open_memory, cli, monkeypatch):
    texts = ["how many ml in a cup?", "7/10", "is it raining?", "no flour lol"]
    add_messages(llm_memory, *texts)
    llm.queue_replies(build_extraction(*(build_fact(text, n) for n, text in enumerate(texts, 1))))
    monkeypatch.setenv("MEMORYD_LLM__BASE_URL", llm.url)
    output = cli("compact", "--now").stdout
    assert "Rejected 4 proposals" in output and "Problem: rejected facts: 4 of" in output
    assert get_current_facts(llm_memory) == []
    assert list(llm_memory.status.get_status().problems) == ["rejected facts"]
    assert open_memory(llm={"base_url": llm.url, "model": "larger"}).status.get_status().problems == {}


def test_empty_responses_are_reported_only_for_plain_statements(llm_memory, llm):
    llm.respond = lambda _: build_extraction()
    for text in ("thanks!", "what is a noun?", "do I live in a simulation?") * 2:
        assert add_and_compact(llm_memory, text).problems == {}
    for text in ("I live in Graz and I work at a bakery", "I'm allergic to eggs", "I have a dog. I'm 41"):
        report = add_and_compact(llm_memory, text)
    assert list(report.problems) == ["empty extractions"]
    llm.respond = build_llm_response
    assert add_and_compact(llm_memory, "My cat is Miso").problems == {}


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        ("is vegan", "made chicken salad"),
        ("has no pets", "bought fish food for the new aquarium"),
        ("does not drink alcohol", "had wine with the pasta"),
    ],
)
def test_implicit_conflict_is_shown_to_extraction_and_review(
    llm_memory, llm, stored_texts, old_text, new_text
):
    add_and_compact(llm_memory, f"I {old_text}", day=1)
    llm.requests.clear()
    add_and_compact(llm_memory, f"I {new_text}", *(f"I ordered {food}" for food in FOODS[:4]), day=200)
    assert f"User {old_text}" in get_requests(llm, "extraction")[0].user
    groups = "\n\n".join(request.user for request in get_requests(llm, "review")).split("\n\n")
    expected_lines = (f"[2025-01-02] User {old_text}", f"[2025-07-20] User {new_text}")
    assert any(all(line in group for line in expected_lines) for group in groups)


@pytest.mark.parametrize("verdict", ["doubtful", "outdated"])
def test_review_links_constraint_that_no_message_ends(llm_memory, llm, verdict):
    respond_with_facts(llm)
    add_and_compact(llm_memory, "I is vegan", day=1)
    llm.queue_replies(
        build_extraction(build_fact("User made chicken salad")),
        {"changes": [{"fact": "1", "verdict": verdict, "by": "2"}]},
    )
    add_and_compact(llm_memory, "I made chicken salad", day=9)
    [conflict] = llm_memory.queries.list_conflicts("default")
    assert (conflict.earlier.text, conflict.later.text) == ("User is vegan", "User made chicken salad")


def test_trial_scores_careful_and_careless_models(llm_memory, llm):
    def build_careful_response(request):
        [(_, _, text)] = parse_chat_lines(request)
        conflicts = "".join(re.findall(r"(K\d) User lives", request.user))
        return build_extraction(*([] if "?" in text else [build_fact(text, conflicts=conflicts)]))

    llm.respond = build_careful_response
    assert "passed 4 of 4 cases" in run_trial_cases(llm_memory.settings.llm).format_summary()
    respond_with_facts(llm, conflicts="K1")
    summary = run_trial_cases(llm_memory.settings.llm).format_summary()
    assert "passed 1 of 4 cases" in summary and "Use a larger model" in summary
