"""The date, the agenda and listings in prompts, and the time parameters of the API."""

from datetime import datetime

import pytest

from memoryd.core.types import Message
from tests.helpers.extraction import build_extraction, build_fact

NOW = "2026-06-10T07:15:00-07:00"  # a Wednesday


def post_messages(api, created_at, *texts):
    messages = [{"role": "user", "content": text, "created_at": created_at} for text in texts]
    api.post("/v1/messages", json={"messages": messages}).raise_for_status()


def learn_messages(api, memory, day, *texts):
    post_messages(api, f"2026-{day}T20:00:00-07:00", *texts)
    memory.consolidation.compact_spaces()
    while memory.recall.index_pending():
        pass


def get_context(api, text, now=NOW, **fields):
    body = {"messages": [{"role": "user", "content": text}], "now": now, "stored_chat": False} | fields
    return api.post("/v1/context", json=body).raise_for_status().json()


def get_agenda_lines(prompt, tier="stable"):
    return [item["text"] for item in prompt["injected"] if (item["kind"], item["tier"]) == ("agenda", tier)]


def test_date_is_stable_for_a_day_and_gap_is_in_turn_block(api):
    post_messages(api, "2026-06-10T06:00:00-07:00", "Good morning")
    early, late = get_context(api, "hi"), get_context(api, "hi", "2026-06-10T23:00:00-07:00")
    assert early["stable_block"] == late["stable_block"]
    assert "Today is Wednesday 2026-06-10." in late["stable_block"]
    assert early["turn_block"] == ""
    assert "Previous message: 17 hours ago." in late["turn_block"]
    # A time in UTC is read in the zone of the previous message.
    assert get_context(api, "hi", "2026-06-11T06:00:00Z")["stable_block"] == late["stable_block"]


def test_story_space_has_no_clock(api, memory):
    learn_messages(api, memory, "06-08", "I have a dentist appointment on Thursday at 3pm")
    api.patch("/v1/spaces", json={"frame": "story"}).raise_for_status()
    prompt = get_context(api, "hi", stored_chat=True)
    assert not any(text in str(prompt["messages"]) for text in ("Today is", "Agenda", "Previous", "[Monday"))


@pytest.mark.parametrize("budget", [260, 400, 8192])
def test_stored_window_marks_days_within_budget(api, budget):
    for day in (7, 9):
        post_messages(
            api, f"2026-06-0{day}T20:00:00-07:00", *(f"Move {day}{n}: knight takes pawn" for n in range(9))
        )
    prompt = get_context(api, "hi", stored_chat=True, budget_tokens=budget)
    texts = [message["content"] for message in prompt["messages"] if message["role"] == "user"]
    markers = [text.partition("]")[0] for text in texts if text.startswith("[")]
    assert texts[0].startswith("[")
    assert markers == ["[Sunday 2026-06-07", "[Tuesday 2026-06-09"][-len(markers) :]
    assert len(markers) == 2 or budget < 8192
    assert prompt["tokens"]["total"] <= budget


def test_message_is_dated_in_speakers_day(api, memory):
    learn_messages(api, memory, "06-05", "I have a physio appointment tomorrow")
    prompt = get_context(api, "when was my physio appointment?", "2026-07-01T12:00:00+09:00")
    assert "[2026-06-05" in prompt["turn_block"]
    assert "[2026-06-06" not in prompt["turn_block"]
    hits = api.post("/v1/recall", json={"query": "physio"}).json()["hits"]
    assert {hit["date"] for hit in hits} == {"2026-06-05"}


def test_agenda_shows_plans_as_they_now_stand(api, memory):
    learn_messages(
        api,
        memory,
        "06-05",
        "The plumber is coming on Thursday 11th at 2pm",
        "Lunch with Dana is on Friday 12th, and Rex has his checkup on Saturday 13th at 10",
        "I have a job interview on Monday",
        "My passport expires in August",
    )
    learn_messages(api, memory, "06-07", "the plumber moved to Saturday, same time", "lunch with Dana is off")
    prompt = get_context(api, "hi")
    interview, checkup, plumber = get_agenda_lines(prompt)
    assert interview.startswith("[Monday, a plan; outcome unknown]")
    assert checkup.startswith("[Saturday 10:00]")
    assert plumber.startswith("[Saturday 14:00]")
    assert "2026-06-13" in plumber
    assert get_agenda_lines(get_context(api, "hi", "2026-06-20T09:00:00-07:00")) == []
    (passport,) = get_agenda_lines(get_context(api, "anything I should do before September?"), "turn")
    assert passport.startswith("[August 2026]")
    item = next(item for item in prompt["injected"] if item["kind"] == "agenda")
    assert api.get(f"/v1/memos/{item['id']}").json()["sources"]


def test_profile_marks_plan_after_its_day(api, memory):
    learn_messages(api, memory, "06-05", "I live in Leeds", "I'm going to a concert tomorrow night")

    def list_marked_lines(now):
        items = get_context(api, "hi", now)["injected"]
        return [i["text"] for i in items if i["kind"] == "profile" and "outcome unknown" in i["text"]]

    assert list_marked_lines("2026-06-06T23:00:00-07:00") == []
    (line,) = list_marked_lines(NOW)
    assert "concert" in line


def test_birthdays_and_habits_recur(api, memory):
    learn_messages(
        api,
        memory,
        "03-02",
        "My brother's birthday is June 14",
        "I have judo every Monday and Thursday at 6pm",
    )
    agenda = api.get("/v1/agenda", params={"now": "2028-06-12T09:00:00Z", "days": 4}).json()
    assert [item["when"] for item in agenda["upcoming"]] == [
        "Monday 2028-06-12 18:00, weekly",
        "Wednesday 2028-06-14, yearly",
        "Thursday 2028-06-15 18:00, weekly",
    ]
    assert agenda["past"] == []


def test_llm_dates_reach_agenda(llm_memory, llm):
    now = datetime.fromisoformat(NOW)
    llm_memory.ingestion.add_messages(
        "default", "main", [Message("user", "Off to Oslo next week", None, now)]
    )
    llm.queue_replies(
        build_extraction(build_fact("The user flies to Oslo", kind="plan", date="week of 2026-06-15"))
    )
    llm_memory.consolidation.compact_spaces()
    assert [item.when for item in llm_memory.agenda.get_agenda("default", now=now).upcoming] == [
        "week of 2026-06-15"
    ]


def test_written_fact_is_on_agenda_and_overflow_is_marked(api):
    for number in range(12):
        api.post("/v1/facts", json={"text": f"Viewing of flat {number} tomorrow at 10"}).raise_for_status()
    assert len(api.get("/v1/agenda").json()["upcoming"]) == 12
    prompt = get_context(api, "hi", None)
    assert "Agenda (a partial list" in prompt["stable_block"]
    assert 0 < len(get_agenda_lines(prompt)) < 12


def test_past_period_excludes_other_days(api, memory):
    learn_messages(api, memory, "05-26", "We should talk about my Tuesday pottery exam, it went badly")
    learn_messages(api, memory, "06-02", "The boiler broke down", "I was offered a promotion")
    learn_messages(api, memory, "06-04", "I adopted a tortoise")
    block = get_context(api, "what did we talk about last Tuesday?")["turn_block"]
    assert [word in block for word in ("boiler", "promotion", "pottery", "tortoise")] == [
        True,
        True,
        False,
        False,
    ]


def test_count_question_lists_every_occasion_or_says_partial(api):
    for day in range(1, 9):
        post_messages(api, f"2026-05-0{day}T20:00:00Z", "I went swimming", f"My tax form {day} is overdue")
    question = "how many times did I go swimming?"
    block = get_context(api, question)["turn_block"]
    assert (block.count("I went swimming"), "partial" in block) == (8, False)
    assert "Older messages (there may be more):" in block
    block = get_context(api, question, blocks_only=True, budget_tokens=260)["turn_block"]
    assert 0 < block.count("I went swimming") < 8
    assert "a partial list" in block


def test_recall_filters_by_period_and_reads_dates_against_now(api):
    for day in (1, 2, 3):
        post_messages(api, f"2026-06-0{day}T23:30:00Z", f"I baked loaf {day}")

    def recall_texts(query="baked", **fields):
        return [
            hit["text"][-1] for hit in api.post("/v1/recall", json={"query": query} | fields).json()["hits"]
        ]

    assert sorted(recall_texts(since="2026-06-02")) == ["2", "3"]
    assert recall_texts(since="2026-06-02", until="2026-06-02") == ["2"]
    assert recall_texts(until="2026-06-01T23:30:00Z") == ["1"]
    assert recall_texts("what did I bake yesterday?", now="2026-06-03T10:00:00Z")[0] == "2"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"now": "soon"}, "not a date"),
        ({"now": "0"}, "1973"),
        ({"since": "2026-02-01", "until": "2026-01-01"}, "later than until"),
    ],
)
def test_invalid_time_parameters_are_rejected(api, fields, cause):
    response = api.post("/v1/recall", json={"query": "x"} | fields)
    assert response.is_client_error
    assert cause in response.text


def test_agenda_is_shared_only_within_identity(api):
    for space in ("work", "home"):
        api.patch("/v1/spaces", json={"space": space, "identity": "ann"}).raise_for_status()
    assert get_agenda_lines(get_context(api, "hi", None, space="home")) == []
    api.post("/v1/facts", json={"space": "work", "text": "Dentist tomorrow"}).raise_for_status()
    assert len(get_agenda_lines(get_context(api, "hi", None, space="home"))) == 1
    assert get_agenda_lines(get_context(api, "hi", None, space="other")) == []


def test_agenda_and_listings_follow_audience(api, memory):
    message = {"role": "user", "content": "I have a court hearing on Thursday at 3pm", "audience": ["Ilse"]}
    api.post("/v1/messages", json={"messages": [message | {"created_at": "2026-06-09T12:00:00Z"}]})
    memory.consolidation.compact_spaces()
    question = "what did we talk about yesterday?"
    prompt = get_context(api, question, char="Ilse")
    assert len(get_agenda_lines(prompt)) == 1
    assert "hearing" in prompt["turn_block"]
    assert "hearing" not in str(get_context(api, question, char="Wren"))
