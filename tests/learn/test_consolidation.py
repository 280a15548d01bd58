"""Tests of the nightly consolidation job."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from memoryd.core.errors import JobFailedError
from memoryd.core.text import estimate_tokens
from memoryd.core.types import MemoKind
from memoryd.store.memos import views
from tests.helpers.database import get_database
from tests.helpers.extraction import (
    add_messages,
    build_extraction,
    build_fact,
    build_llm_response,
    execute_sql,
    get_current_facts,
    get_fact_statuses,
    get_requests,
    parse_chat_lines,
)
from tests.helpers.scripted_llm import Reply, build_error_reply

pytestmark = pytest.mark.postgres

OSLO, ROME = "User's city is Oslo", "User's city is Rome"


@pytest.fixture
def memory_with_conflict(extracting_memory, llm):
    """Return a memory with two conflicting facts that extraction did not link."""
    for day, text in enumerate((OSLO, ROME)):
        add_messages(extracting_memory, text, day=day)
        llm.queue_replies(build_extraction(build_fact(text)))
        extracting_memory.learner.extract_due_chats()
    return extracting_memory


def get_change_actions(report):
    return [change.action for change in report.changes["default"]]


def test_dry_run_changes_nothing_and_undo_reverts_real_run(memory_with_conflict):
    memory = memory_with_conflict
    assert get_change_actions(memory.consolidation.compact_spaces(dry_run=True)) == ["superseded", "profile"]
    assert get_current_facts(memory) == [OSLO, ROME]
    assert memory.queries.list_runs("default") == []
    assert get_change_actions(memory.consolidation.compact_spaces()) == ["superseded", "profile"]
    assert get_current_facts(memory) == [ROME]
    assert memory.queries.get_profile("default").text == ROME
    memory.consolidation.undo_run("default")
    assert get_current_facts(memory) == [OSLO, ROME]
    assert memory.queries.get_profile("default").text == ""
    memory.consolidation.compact_spaces()
    assert get_current_facts(memory) == [OSLO, ROME]


def test_undo_restores_previous_profile(extracting_memory):
    for text in ("My cat is Miso", "My job is baker"):
        add_messages(extracting_memory, text)
        extracting_memory.consolidation.compact_spaces()
    extracting_memory.consolidation.undo_run("default")
    assert extracting_memory.queries.get_profile("default").text == "User's cat is Miso"


def test_a_reply_with_an_invalid_replacement_changes_nothing(memory_with_conflict, llm):
    llm.queue_replies(
        {
            "changes": [
                {"fact": "1", "verdict": "outdated", "by": "2"},
                {"fact": "2", "verdict": "outdated", "by": "9"},
            ]
        }
    )
    with pytest.raises(JobFailedError):
        memory_with_conflict.consolidation.compact_spaces()
    assert get_current_facts(memory_with_conflict) == [OSLO, ROME]
    assert "consolidation of default" in memory_with_conflict.status.get_status().problems


def test_compatible_facts_both_stay_current(extracting_memory, llm):
    add_messages(extracting_memory, "Sam is the CTO of Acme", "Sam runs Acme's servers")
    llm.queue_replies(
        build_extraction(
            build_fact("Sam is the CTO of Acme", 1, "Sam"), build_fact("Sam runs Acme's servers", 2, "Sam")
        )
    )
    extracting_memory.consolidation.compact_spaces()
    assert len(get_current_facts(extracting_memory)) == 2


def test_merged_duplicate_stays_current_when_one_source_is_deleted(extracting_memory, llm):
    add_messages(extracting_memory, "hello", day=0)
    for day in (1, 2):
        add_messages(extracting_memory, "I live in Oslo", day=day)
        llm.queue_replies(build_extraction(build_fact(OSLO, 3 - day)))
        extracting_memory.learner.extract_due_chats()
    extracting_memory.consolidation.compact_spaces()
    assert [(f.text, f.sources) for f in extracting_memory.queries.list_facts("default")] == [
        (OSLO, ["2", "3"])
    ]
    execute_sql(extracting_memory, "DELETE FROM message WHERE id = 2")
    extracting_memory.ingestion.ingest_pending_changes()
    assert [(f.text, f.sources) for f in extracting_memory.queries.list_facts("default")] == [(OSLO, ["3"])]


def test_temporary_facts_expire_but_events_and_story_facts_do_not(extracting_memory, llm):
    add_messages(extracting_memory, "cold, dentist, curse", day=0)
    llm.queue_replies(
        build_extraction(
            build_fact("User has a cold", kind="passing"),
            build_fact("User sees the dentist on 2025-01-03", kind="event", date="2025-01-03"),
            build_fact("User is cursed tonight", kind="story", date="2025-01-02"),
        )
    )
    extracting_memory.consolidation.compact_spaces()
    assert [text for text, status in get_fact_statuses(extracting_memory).items() if status != "current"] == [
        "User has a cold"
    ]


def test_run_without_new_facts_makes_no_llm_call_and_keeps_profile(extracting_memory, llm):
    add_messages(extracting_memory, *(f"My thing{n} is value{n}" for n in range(80)))
    extracting_memory.consolidation.compact_spaces()
    profile, request_count = extracting_memory.queries.get_profile("default"), len(llm.requests)
    assert 0 < estimate_tokens(profile.text) <= extracting_memory.settings.learn.profile_tokens
    assert get_change_actions(extracting_memory.consolidation.compact_spaces()) == []
    assert extracting_memory.queries.get_profile("default") == profile
    assert len(llm.requests) == request_count


def test_review_prompt_size_depends_on_new_facts_only(extracting_memory, llm):
    add_messages(extracting_memory, *(f"My thing{n} is value{n}" for n in range(60)))
    extracting_memory.consolidation.compact_spaces()
    llm.requests.clear()
    add_messages(extracting_memory, "My thing900 is value900")
    extracting_memory.consolidation.compact_spaces()
    assert sum(request.user.count("\n") for request in get_requests(llm, "review")) < 6


def test_profile_omits_superseded_fact_before_next_consolidation(extracting_memory):
    add_messages(extracting_memory, "My city is Oslo", "My cat is Miso")
    extracting_memory.consolidation.compact_spaces()
    add_messages(extracting_memory, "My city is Rome")
    extracting_memory.learner.extract_due_chats()
    assert sorted(extracting_memory.queries.get_profile("default").text.splitlines()) == [
        "User's cat is Miso",
        ROME,
    ]


def test_old_summaries_merge_into_recap_that_is_rebuilt_after_edit(extracting_memory, llm):
    def respond_with_summary(request):
        return (
            build_extraction(summary=parse_chat_lines(request)[0][2])
            if request.name == "extraction"
            else build_llm_response(request)
        )

    def get_recap_texts():
        with get_database(extracting_memory).read() as session:
            return [memo.text for memo in views.list_memos(session, "default", MemoKind.RECAP)]

    llm.respond = respond_with_summary
    for day in range(5):
        add_messages(extracting_memory, f"Scene {day}", day=day, id=str(day))
        extracting_memory.learner.extract_due_chats()
    extracting_memory.consolidation.compact_spaces()
    assert get_recap_texts() == ["2025-01-01: Scene 0 2025-01-02: Scene 1 2025-01-03: Scene 2"]
    add_messages(extracting_memory, "Scene one", id="1")
    assert get_recap_texts() == []
    extracting_memory.consolidation.compact_spaces()
    assert "Scene one" in get_recap_texts()[0]


def test_long_lore_entry_is_condensed_and_undo_restores_it(extracting_memory, llm):
    for n in range(4):
        text = f"Note {n} on Whiterun. " + "Walls and towers. " * 14
        llm.queue_replies(
            build_extraction(lore=[{"title": "Whiterun", "keys": [], "text": text, "from": "1"}])
        )
        add_messages(extracting_memory, text)
        extracting_memory.learner.extract_due_chats()
    llm.queue_replies({"text": "Whiterun is walled."})
    extracting_memory.consolidation.compact_spaces()
    assert [entry.text for entry in extracting_memory.lorebooks.list_entries("default")] == [
        "Whiterun is walled."
    ]
    extracting_memory.consolidation.undo_run("default")
    assert "Note 3" in extracting_memory.lorebooks.list_entries("default")[0].text


@pytest.mark.parametrize("first_day", ["2031-03-28", "2031-10-24"])
def test_consolidation_runs_once_per_day_across_dst_changes_and_downtime(open_memory, monkeypatch, first_day):
    memory, berlin, run_times = open_memory(timezone="Europe/Berlin"), ZoneInfo("Europe/Berlin"), []
    add_messages(memory, "hello")
    start = datetime.fromisoformat(first_day).replace(hour=12, tzinfo=UTC)
    memory.learner.consolidate_due_spaces(start.astimezone(berlin))
    monkeypatch.setattr("memoryd.learn.consolidation.review.review_facts", lambda _: run_times.append(now))
    for half_hours in [*range(4 * 48), *range(9 * 48, 9 * 48 + 4)]:
        now = (start + timedelta(minutes=30 * half_hours)).astimezone(berlin)
        memory.learner.consolidate_due_spaces(now)
    assert [(run_time.date() - start.date()).days for run_time in run_times] == [1, 2, 3, 4, 9]
    assert {run_time.hour for run_time in run_times[:4]} <= {2, 3}


def test_new_space_is_not_consolidated_before_next_scheduled_time(extracting_memory):
    add_messages(extracting_memory, "My cat is Miso")
    extracting_memory.learner.extract_due_chats()
    extracting_memory.learner.consolidate_due_spaces()
    assert extracting_memory.queries.list_runs("default") == []
    extracting_memory.learner.consolidate_due_spaces(datetime.now(UTC) + timedelta(days=1))
    assert [run.nightly for run in extracting_memory.queries.list_runs("default")] == [True]


def get_tomorrow():
    return datetime.now(UTC) + timedelta(days=1)


@pytest.mark.parametrize("failure", [Reply(""), build_error_reply(500)])
def test_failing_review_is_deferred_to_next_day_and_profile_is_still_built(
    memory_with_conflict, llm, failure
):
    llm.respond = lambda request: failure if request.name == "review" else build_llm_response(request)
    for _ in range(4):
        memory_with_conflict.learner.throttle.reset_backoff()
        memory_with_conflict.learner.consolidate_due_spaces(get_tomorrow())
    assert 0 < len(get_requests(llm, "review")) <= 2
    assert ROME in memory_with_conflict.queries.get_profile("default").text
    assert list(memory_with_conflict.status.get_status().problems) == ["consolidation of default"]


@pytest.mark.parametrize("failure", [Reply(""), build_error_reply(500)])
@pytest.mark.parametrize("facts_per_step", [2, 200])
def test_facts_with_failing_review_do_not_block_other_facts(
    extracting_memory, llm, monkeypatch, failure, facts_per_step
):
    monkeypatch.setattr("memoryd.learn.consolidation.review._FACTS_PER_STEP", facts_per_step)
    for day, (speaker, city) in enumerate([("Ann", "Oslo"), ("Ann", "Rome"), ("Bo", "Graz"), ("Bo", "Bern")]):
        add_messages(extracting_memory, city, day=day, name=speaker)
        llm.queue_replies(build_extraction(build_fact(f"{speaker}'s city is {city}", about=speaker)))
        extracting_memory.learner.extract_due_chats()
    llm.respond = lambda request: (
        failure if request.name == "review" and "Ann" in request.user else build_llm_response(request)
    )
    extracting_memory.learner.consolidate_due_spaces(get_tomorrow())
    assert get_current_facts(extracting_memory) == [
        "Ann's city is Oslo",
        "Ann's city is Rome",
        "Bo's city is Bern",
    ]
    assert list(extracting_memory.status.get_status().problems) == ["consolidation of default"]
    llm.respond = build_llm_response
    extracting_memory.consolidation.compact_spaces()
    assert get_current_facts(extracting_memory) == ["Ann's city is Rome", "Bo's city is Bern"]
    assert extracting_memory.status.get_status().problems == {}


def test_review_calls_are_bounded_when_every_review_fails(extracting_memory, llm):
    add_messages(extracting_memory, *(f"My thing{n} is value{n}" for n in range(60)))
    extracting_memory.learner.extract_due_chats()
    llm.respond = lambda request: Reply("") if request.name == "review" else build_llm_response(request)
    extracting_memory.learner.consolidate_due_spaces(get_tomorrow())
    assert 0 < len(get_requests(llm, "review")) < 20


def test_consolidation_is_retried_after_outage_and_problem_is_cleared(memory_with_conflict, llm):
    for respond in (lambda _: build_error_reply(500), build_llm_response):
        llm.respond = respond
        memory_with_conflict.learner.throttle.reset_backoff()
        memory_with_conflict.learner.consolidate_due_spaces(get_tomorrow())
    assert get_current_facts(memory_with_conflict) == [ROME]
    assert memory_with_conflict.status.get_status().problems == {}


def test_failing_space_does_not_block_other_spaces(memory_with_conflict, llm):
    llm.respond = lambda request: Reply("") if request.name == "review" else build_llm_response(request)
    add_messages(memory_with_conflict, "My cat is Miso", space="other")
    with pytest.raises(JobFailedError):
        memory_with_conflict.consolidation.compact_spaces()
    assert memory_with_conflict.queries.get_profile("other").text == "User's cat is Miso"


def test_cancelled_plan_stays_superseded_after_cancellation_expires(extracting_memory, llm):
    plan = build_fact("User flies to Oslo on 2025-03-01", kind="event", date="2025-03-01")
    for day, extracted_fact in enumerate(
        (plan, build_fact("User's flight is cancelled", kind="passing", conflicts="K1"))
    ):
        add_messages(extracting_memory, extracted_fact["text"], day=day)
        llm.queue_replies(build_extraction(extracted_fact))
        extracting_memory.learner.extract_due_chats()
    extracting_memory.consolidation.compact_spaces()
    assert get_fact_statuses(extracting_memory) == {
        plan["text"]: "superseded",
        "User's flight is cancelled": "expired",
    }
