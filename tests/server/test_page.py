"""The web UI: views, forms, HTML escaping and charts."""

from datetime import UTC, date, datetime, timedelta
from urllib.parse import parse_qs, urlsplit
from zoneinfo import ZoneInfo

import pytest

from memoryd.context.assembler import PromptRequest
from memoryd.core.types import ExtractionState, Message
from memoryd.formats.entry import LorebookEntry
from memoryd.server.ui import charts
from memoryd.store.messages import turns
from memoryd.store.system import usage
from tests.helpers.database import get_database
from tests.helpers.page_client import PageClient

AELA_MESSAGE = "I prefer Aela as my companion in Skyrim."
SERANA_MESSAGE = "Actually I usually have Serana as my companion in Skyrim."
MARKUP = "</textarea></title>\"'><script>alert(1)</script><marquee>{{ 7*7 }}"


@pytest.fixture
def owner_client(memory):
    return PageClient(memory)


def add_message(memory, text, days_ago, space="default", chat="main", name=None):
    timestamp = datetime.now(UTC) - timedelta(days=days_ago)
    return memory.ingestion.add_messages(space, chat, [Message("user", text, name, timestamp)])[0]


@pytest.fixture
def companion_facts(memory):
    for text, days_ago in ((AELA_MESSAGE, 20), (SERANA_MESSAGE, 2)):
        add_message(memory, text, days_ago)
        memory.consolidation.compact_spaces()


def get_fact_texts(memory, **options):
    return [fact.text for fact in memory.queries.list_facts("default", **options)]


def test_empty_install_shows_connection_instructions(owner_client, memory):
    assert "http://localhost:8765/spaces/default/v1" in owner_client.open_path("/ui/").text
    for view in ("Facts", "Lore", "Story", "Prompt", "Activity", "Forget", "All spaces (0)", "API"):
        assert owner_client.follow_link(view).response.status_code == 200
    assert memory.spaces.list_space_names() == []


@pytest.mark.usefixtures("companion_facts")
def test_fact_detail_shows_source_and_superseded_fact(owner_client, memory):
    overview = owner_client.open_path("/ui").text
    assert "2 learned" in overview
    assert "1 retired" in overview
    assert "Aela" not in owner_client.follow_link("Facts").text
    detail = owner_client.follow_link(get_fact_texts(memory)[0]).text
    assert (
        detail.index("Aela") < detail.index("Replaced by a later statement") < detail.index("From 1 message")
    )
    assert SERANA_MESSAGE in detail.partition("From 1 message")[2]
    owner_client.open_path("/ui/facts", show="retired")
    owner_client.submit_form("Restore")
    assert len(get_fact_texts(memory)) == 2


def test_facts_are_added_edited_pinned_withdrawn_and_restored(owner_client, memory):
    owner_client.open_path("/ui/facts")
    assert "Added." in owner_client.submit_form("Remember", text="I like tea.").text
    owner_client.follow_link("I like tea.")
    owner_client.follow_link("Edit")
    assert "Corrected by hand" in owner_client.submit_form("Save", text="I like green\r\ntea.").text
    owner_client.submit_form("Pin")
    assert [(fact.text, fact.pinned) for fact in memory.queries.list_facts("default")] == [
        ("I like green tea.", True)
    ]
    owner_client.submit_form("Unpin")
    owner_client.submit_form("Withdraw")
    assert "I like green tea." not in get_fact_texts(memory)
    owner_client.submit_form("Restore")
    assert "I like green tea." in get_fact_texts(memory)


def test_profile_line_is_edited_withdrawn_and_restored(owner_client, memory):
    add_message(memory, "Hello.", 0)
    owner_client.open_path("/ui")
    owner_client.submit_form("Add", text="Call me Sam.")
    owner_client.follow_link("Edit")
    owner_client.submit_form("Save", text="Call me Samira.")
    owner_client.submit_form("Withdraw")
    assert memory.queries.get_profile("default").text == ""
    owner_client.submit_form("Restore")
    assert memory.queries.get_profile("default").text == "Call me Samira."


def test_editing_lore_preserves_fields_missing_from_form(owner_client, memory):
    keys = ["well", "/a{1,2}/i"]
    entry = LorebookEntry(
        title="Well", text="\nDeep.\nCold.", keys=keys, secondary_keys=["moon"], order=7, constant=True
    )
    original_entry = memory.lorebooks.add_entry("default", entry)
    assert "1 entry" in owner_client.open_path("/ui/lore", q="A{1,2}").text
    owner_client.follow_link("Edit")
    owner_client.submit_form("Save", title="Moonwell")
    assert memory.lorebooks.list_entries("default") == [
        original_entry.model_copy(update={"title": "Moonwell"})
    ]
    owner_client.submit_form("Add", title="Inn", text="Warm.\r\nLoud.", keys="inn\r\n\r\n tavern ")
    added_entry = memory.lorebooks.list_entries("default")[1]
    assert (added_entry.text, added_entry.keys) == ("Warm.\nLoud.", ["inn", "tavern"])


def test_facts_are_searched_filtered_and_paginated(owner_client, memory):
    for number in range(41):
        memory.editor.add_fact("default", f"Ann owns boat {number}.", subject="Ann")
    memory.editor.add_fact("default", "Éowyn rides 100% alone.", subject="Éowyn", frame="story", pinned=True)
    for filters in (
        {"q": "ALONE éowyn"},
        {"q": "%"},
        {"about": "Éowyn"},
        {"frame": "story"},
        {"show": "pinned"},
    ):
        page_text = owner_client.open_path("/ui/facts", **filters).text
        assert "rides" in page_text, filters
        assert "boat" not in page_text, filters
    assert "41 facts" in owner_client.open_path("/ui/facts", q="boat").text
    assert owner_client.follow_link("Next").text.count("owns boat") == 1
    assert "Page 2 of 2" in owner_client.submit_form("Pin").text
    assert owner_client.submit_form("Withdraw").text.count("owns boat") == 40


def test_rejected_fact_form_shows_reason_and_preserves_input(owner_client, memory):
    owner_client.open_path("/ui/facts")
    error_page = owner_client.submit_form("Remember", text="word " * 70)
    assert error_page.response.status_code == 413
    assert "300 characters" in error_page.text
    assert "word " * 70 in error_page.text
    assert not get_fact_texts(memory)


def test_rejected_lore_form_preserves_title_and_keys(owner_client):
    owner_client.open_path("/ui/lore")
    error_page = owner_client.submit_form("Add", title="Old well", text=" ", keys="bucket")
    assert all(part in error_page.text for part in ("needs a text", "Old well", "bucket"))


def test_form_applies_to_displayed_space(owner_client, memory):
    add_message(memory, "Hello.", 0, space="first\nline")
    for space_parameter in ("", "first\r\nline"):  # the second is how a browser's search form sends the name
        add_message(memory, "Hello again.", 0, space="first\nline")
        owner_client.open_path("/ui/facts", space=space_parameter)
        add_message(memory, "Hello.", 0, space="busier")
        assert (
            owner_client.submit_form("Remember", text=f"I count {len(space_parameter)}.").response.status_code
            == 200
        )
    assert len(memory.queries.list_facts("first\nline")) == 2
    assert sorted(memory.spaces.list_space_names()) == ["busier", "first\nline"]


def test_omitted_lore_entry_links_to_its_own_space(owner_client, memory):
    memory.lorebooks.add_entry(
        "world", LorebookEntry(title="The well", text="Deep. " * 2000, keys=["Moonwell"])
    )
    with get_database(memory).write("default") as tx:
        tx.update_space(reads=["world"])
    owner_client.open_path("/ui/prompt", space="default")
    owner_client.submit_form("Show the prompt", text="Where is the Moonwell?", budget="900")
    assert "Deep. Deep." in owner_client.follow_link("The well").text


def test_invalid_urls_do_not_cause_server_errors(owner_client, memory):
    other_space_fact = memory.editor.add_fact("other", "A private matter.")
    oversized_id = 10**30
    for path in (
        f"memo/{other_space_fact.id}",
        f"memo/{oversized_id}",
        f"run/{oversized_id}",
        f"forget/review?memo={oversized_id}&space=other",
    ):
        assert (
            owner_client.open_path(
                f"/ui/{path}{'' if '?' in path else '?space=default'}"
            ).response.status_code
            == 404
        )
    for path in ("facts?space=%00", "facts?page=0", "facts?show=x", "forget/review", "export?format=x"):
        assert owner_client.open_path(f"/ui/{path}").response.status_code in (400, 422)
    assert owner_client.follow_link("Go back").response.status_code == 200
    for path in ("facts?q=%00&about=%00%ff&self=1&view=1&edit=-1", "activity?page=999", "lore?page=999"):
        assert owner_client.open_path(f"/ui/{path}").response.status_code == 200


def test_markup_is_escaped_in_every_linked_view(owner_client, memory):
    space = f"../a/b?c=d&e#f %41\n日本{MARKUP}"
    add_message(memory, f"I live in Oslo. {MARKUP}", 1, space, chat=MARKUP, name=MARKUP)
    memory.editor.add_fact(space, MARKUP, subject=MARKUP)
    memory.editor.add_profile_line(space, MARKUP)
    memory.lorebooks.add_entry(space, LorebookEntry(title=MARKUP, text=MARKUP, keys=[MARKUP], constant=True))
    memory.consolidation.compact_spaces()
    memory.context.assemble_prompt(PromptRequest(space, [{"role": "user", "content": "Oslo?"}], route="api"))
    pending_links, visited_routes, views = [f"/ui?key={owner_client.key}"], set(), []
    while pending_links:
        url = urlsplit(link := pending_links.pop())
        params = parse_qs(url.query)
        if url.path.startswith("/ui") and (route_key := (url.path, *sorted(params))) not in visited_routes:
            visited_routes.add(route_key)
            assert params.get("space", [space]) == [space]
            if "html" in (view := owner_client.open_link(link)).response.headers["content-type"]:
                views.append(view)
                pending_links += [link["to"] for link in view.links]
    owner_client.open_path("/ui/prompt")
    views.append(owner_client.submit_form("Show the prompt", text=MARKUP))
    owner_client.follow_link("Forget")
    views.append(owner_client.submit_form("Find the matches", text=MARKUP))
    assert len(views) > 20
    for view in views:
        assert view.response.status_code == 200, view.response.url
        assert MARKUP in view.text
        assert not view.tags & {"script", "marquee"}


def test_prompt_preview_shows_reasons_and_is_not_recorded(owner_client, memory):
    memory.lorebooks.add_entry(
        "default", LorebookEntry(title="Well", text="It heals any wound.", keys=["Moonwell"])
    )
    owner_client.open_path("/ui/prompt")
    page_text = owner_client.submit_form("Show the prompt", text="Where is the Moonwell?", budget="900").text
    assert all(
        part in page_text for part in ('key "Moonwell"', "of 900 tokens", "<recalled_memory>", "None yet")
    )
    assert "cannot hold" in owner_client.submit_form("Show the prompt", budget="1").text
    memory.context.assemble_prompt(
        PromptRequest("default", [{"role": "user", "content": "Moonwell!"}], route="proxy")
    )
    assert "It heals any wound." in owner_client.open_path("/ui/prompt").text


@pytest.mark.usefixtures("companion_facts")
def test_forget_shows_plan_before_erasing(owner_client, memory):
    owner_client.open_path("/ui/forget")
    review_page = owner_client.submit_form("Find the matches", text="Serana")
    assert SERANA_MESSAGE in review_page.text
    assert "cannot reach" in review_page.text
    assert "Serana" not in str(review_page.response.url)
    assert "Serana" in get_fact_texts(memory)[0]
    assert "Serana" not in owner_client.submit_form("Forget for good").text
    owner_client.follow_link("Done")
    for view in ("Overview", "Facts", "Story", "Activity"):
        assert "Serana" not in owner_client.follow_link(view).text
    assert not any("Serana" in text for text in get_fact_texts(memory, history=True))


def test_forget_aborts_if_matches_changed_after_review(owner_client, memory):
    add_message(memory, "The code word is heron.", 2)
    owner_client.open_path("/ui/forget")
    owner_client.submit_form("Find the matches", text="heron")
    add_message(memory, "I saw a heron today.", 1)
    assert "Nothing was erased" in owner_client.submit_form("Forget for good").text
    assert memory.status.get_status().messages == 2


@pytest.mark.usefixtures("companion_facts")
def test_fact_message_chat_and_space_can_be_forgotten(owner_client, memory):
    def confirm_forget(link_label):
        owner_client.follow_link(link_label)
        owner_client.submit_form("Forget for good")
        assert owner_client.follow_link("Done").response.status_code == 200

    owner_client.open_path("/ui/facts")
    owner_client.follow_link(get_fact_texts(memory)[0])
    confirm_forget("Forget message")
    assert memory.status.get_status().messages == 1
    fact = memory.editor.add_fact("default", "I keep bees.")
    owner_client.open_path(f"/ui/memo/{fact.id}")
    owner_client.view.links.reverse()  # the fact's own link, not the tab
    confirm_forget("Forget")
    assert fact.text not in get_fact_texts(memory, history=True)
    add_message(memory, "Good morning to you.", 0, chat="other")
    owner_client.open_path("/ui/forget")
    confirm_forget("Review")
    export_text = owner_client.follow_link("Markdown").response.text
    assert "Good morning" in export_text
    assert "Aela" not in export_text
    owner_client.open_path("/ui/forget")
    confirm_forget("Review the space")
    assert memory.status.get_status().messages == 0


def test_activity_view_approves_backlog_retries_failures_and_shows_usage(llm_memory):
    memory, owner_client = llm_memory, PageClient(llm_memory)
    turn_ids = [add_message(memory, f"Message of {days} days ago.", days) for days in (90, 5, 1)]
    with get_database(memory).write("default") as tx:
        old_turn, recent_turn, failed_turn = (
            turns.load_turns(tx.session, turn_ids)[turn_id] for turn_id in turn_ids
        )
        old_turn.work = recent_turn.work = ExtractionState.HELD
        failed_turn.work, failed_turn.problem = ExtractionState.FAILED, "The LLM refused."
        usage.record_usage(tx.session, datetime.now(UTC).date(), "extraction", 1200, 34)
    page_text = owner_client.open_path("/ui/activity").text
    estimate = f"{memory.backlog.estimate_cost(None).prompt_tokens:,} prompt"
    assert all(part in page_text for part in ("The LLM refused.", "1,200 prompt", "34 reply", estimate))
    owner_client.submit_form("Retry")
    assert (memory.status.get_status().failed, memory.status.get_status().held) == (0, 2)
    owner_client.view.buttons.reverse()  # the last 30 days
    owner_client.submit_form("Accept")
    assert memory.status.get_status().held == 1
    with get_database(memory).write("default") as tx:
        turns.load_turns(tx.session, turn_ids)[turn_ids[1]].work = ExtractionState.HELD
    assert "More history has arrived" in owner_client.submit_form("Accept").text
    owner_client.follow_link("Go back")
    owner_client.submit_form("Accept")
    assert memory.status.get_status().held == 0


def test_consolidation_run_can_be_undone(owner_client, memory):
    add_message(memory, "I have a cold this week.", 60)
    memory.consolidation.compact_spaces()
    assert not get_fact_texts(memory)
    assert "expired" in owner_client.open_path("/ui/activity").text
    assert "undone" in owner_client.submit_form("Undo").text
    assert "cold" in get_fact_texts(memory)[0]


def test_api_view_lists_all_routes_and_schema_excludes_ui_routes(owner_client, api):
    paths, page_text = api.get("/openapi.json").json()["paths"], owner_client.open_path("/ui/api").text
    assert "/v1/recall" in paths
    assert "budget_tokens" in page_text
    assert all(path in page_text and path != "/" and not path.startswith("/ui") for path in paths)


@pytest.mark.parametrize(
    ("days", "unit"), [(0, "day"), (44, "day"), (45, "week"), (900, "month"), (17_000, "year")]
)
def test_timeline_counts_each_timestamp_once_for_any_range(days, unit):
    end_time = datetime(2024, 3, 31, 12, tzinfo=UTC).timestamp()
    timestamps = [end_time - days * 86_400 * step / 99 for step in range(100)]
    chart = charts.build_timeline_chart(timestamps, timestamps[:7], ZoneInfo("Europe/Berlin"))
    assert chart.unit == unit
    assert sum(bar.first for bar in chart.bars) == 100
    assert sum(bar.second for bar in chart.bars) == 7
    assert chart.upper_limit >= max(bar.first for bar in chart.bars)


def test_timeline_uses_local_dates_and_tolerates_future_timestamps():
    late_evening_time = datetime(2024, 3, 1, 23, 30, tzinfo=UTC).timestamp()
    assert charts.build_timeline_chart([late_evening_time], [], ZoneInfo("Asia/Tokyo")).bars[
        -1
    ] == charts.ChartBar("2 Mar", 1, 0)
    assert charts.build_timeline_chart([late_evening_time, 2.5e11], [], UTC).bars[-1].first == 1
    assert charts.build_timeline_chart([], [], UTC) is charts.build_usage_chart([], date(2024, 3, 1)) is None


def test_settings_form_shares_facts_and_a_fact_can_be_kept_private(owner_client, memory):
    for space in ("default", "other"):
        owner_client.open_path("/ui", space=memory.editor.add_fact(space, f"Lives in {space}").space)
        view = owner_client.submit_form("Save settings", shared="on", instructions=MARKUP)
    assert "script" not in view.tags
    assert memory.spaces.get_space("other").instructions == MARKUP
    assert "from default" in owner_client.follow_link("Facts").text
    assert get_fact_texts(memory) == ["Lives in other", "Lives in default"]
    owner_client.submit_form("Keep private")
    assert get_fact_texts(memory) == ["Lives in default"]
    owner_client.submit_form("Share")
    assert len(get_fact_texts(memory)) == 2
    owner_client.open_path("/ui", space="other")
    assert "limit of 600" in owner_client.submit_form("Save settings", instructions="x" * 601).text


def test_overview_lists_only_upcoming_plans(owner_client, memory):
    memory.editor.add_fact("default", "Passport renewal in 30 days")
    assert "Coming up" not in owner_client.open_path("/ui/").text
    memory.editor.add_fact("default", "Vet <b>checkup</b> in 3 days at 10:30am")
    text = owner_client.open_path("/ui/").text
    agenda_text = text.partition("Coming up")[2].partition("Learned and retired")[0]
    assert "Vet <b>checkup</b>" in agenda_text
    assert f"{memory.agenda.get_agenda('default').today + timedelta(3)} 10:30" in agenda_text
    assert "Passport" not in agenda_text
