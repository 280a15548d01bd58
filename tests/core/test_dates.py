"""The date parser, schedules, and the interpretation of questions about time."""

from datetime import date, time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memoryd.core.dates.parser import DateContext, get_date_parser
from memoryd.core.dates.schedule import Schedule, find_schedule
from memoryd.recall.search.dates import PeriodParser

TODAY = date(2027, 1, 5)  # a Tuesday


def format_range(days):
    return days and (f"{days.first}" if days.first == days.last else f"{days.first}/{days.last}")


@pytest.mark.parametrize(
    ("text", "is_future", "expected"),
    [
        ("on Tuesday 12th at 3pm", True, ["2027-01-12"]),
        ("Friday the 12th", True, ["2027-02-12"]),
        ("moved me to Thursday 14th", False, ["2027-01-14"]),
        ("pushed it to Friday", False, ["2027-01-08"]),
        ("Tuesday 19 Jan", True, ["2027-01-19"]),
        ("Friday next week", True, ["2027-01-15"]),
        ("on Sunday and again yesterday", False, ["2027-01-03", "2027-01-04"]),
        ("last Monday", False, ["2026-12-28"]),
        ("next weekend", True, ["2027-01-16/2027-01-17"]),
        ("in two weeks", True, ["2027-01-18/2027-01-24"]),
        ("the next 3 days", True, ["2027-01-05/2027-01-08"]),
        ("in March", True, ["2027-03-01/2027-03-31"]),
        ("in March", False, ["2026-03-01/2026-03-31"]),
        ("last January", False, ["2026-01-01/2026-01-31"]),
        ("29 February", True, ["2028-02-29"]),
        ("31 February 2027 or 2027-13-45", True, ["2027-02-01/2027-02-28", "2027-01-01/2027-12-31"]),
        ("we may sit in the sun with June on the 2nd floor", True, []),
        ("this may be the 3rd time", True, []),
    ],
)
def test_dates_resolve_to_ranges(text, is_future, expected):
    mentions = get_date_parser("en").find_dates(text, DateContext(TODAY, is_future))
    assert [format_range(mention.days) for mention in mentions] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("jabs this Saturday at 10", Schedule(date(2027, 1, 9), time_of_day=time(10))),
        ("dinner tomorrow at 7:30", Schedule(date(2027, 1, 6), time_of_day=time(19, 30))),
        ("a table tomorrow at 8", Schedule(date(2027, 1, 6))),
        ("tomorrow at 12 Elm Street", Schedule(date(2027, 1, 6))),
        ("yoga on Thursdays at 6.15am", Schedule(date(2027, 1, 7), "day", time(6, 15), "weekly")),
        ("her birthday is 2 May", Schedule(date(2027, 5, 2), recurrence="yearly")),
        ("her birthday party is 2 May", Schedule(date(2027, 5, 2))),
        ("I fly next week", Schedule(date(2027, 1, 11), "week")),
        ("it expires in February", Schedule(date(2027, 2, 1), "month")),
        ("I drive a 2012 Corsa", None),
    ],
)
def test_schedule_keeps_precision_time_and_recurrence(text, expected):
    assert find_schedule(text, get_date_parser("en"), DateContext(TODAY, True)) == expected


@pytest.mark.parametrize(
    ("text", "past_days", "future_days", "asks_for_all"),
    [
        ("what did we talk about on Friday?", "2027-01-01", None, False),
        ("what did I tell you on Tuesday?", "2026-12-29", None, False),
        ("what did I tell you on Tuesday 5th?", "2027-01-05", None, False),
        ("what have I done since Tuesday?", "2026-12-29/2027-01-05", None, False),
        ("am I free on Tuesday?", None, "2027-01-05", False),
        ("anything before April?", None, "2027-01-05/2027-04-01", False),
        ("any birthdays next month?", None, "2027-02-01/2027-02-28", False),
        ("what was on my calendar last week?", "2026-12-28/2027-01-03", None, False),
        ("what were my plans for Friday?", None, "2027-01-08", False),
        ("I was ill yesterday, what's coming up?", None, "2027-01-05/2027-01-19", False),
        ("what did I say the week before last?", "2026-12-21/2026-12-27", None, False),
        ("where did I work before April?", None, None, False),
        ("how many times did I run before December?", None, None, True),
        ("am I free on Friday?", None, "2027-01-08", False),
        ("what have I done since Sunday?", "2027-01-03/2027-01-05", None, False),
        ("anything I must do before April?", None, "2027-01-05/2027-04-01", False),
        ("what's coming up?", None, "2027-01-05/2027-01-19", False),
        ("how many times did I run in December?", "2026-12-01/2026-12-31", None, True),
        ("list all the films I've seen", None, None, True),
        ("I fell yesterday. What should I do?", None, None, False),
        ("which fruit is ripe in August?", None, None, False),
        ("how many times does 7 go into 91?", None, None, False),
        ("how often should I water a cactus?", None, None, False),
        ("worüber haben wir gestern gesprochen?", "2027-01-04", None, False),
        ("was steht nächste Woche an?", None, "2027-01-11/2027-01-17", False),
    ],
)
def test_time_questions_are_recognized(text, past_days, future_days, asks_for_all):
    question = PeriodParser(["en", "de"]).parse_time_question(text, TODAY)
    actual = (format_range(question.past_days), format_range(question.future_days), question.asks_for_all)
    assert actual == (past_days, future_days, asks_for_all)


WORDS = """did I since before last next on the 0 31st 99 29 feb may weeks ago in Friday at noon 25:61 every İ
13月 ?"""


@given(
    st.lists(st.sampled_from(WORDS.split()), max_size=10).map(" ".join),
    st.dates(date(1973, 1, 1), date(6000, 1, 1)),
)
def test_any_text_yields_ordered_ranges(text, today):
    question = PeriodParser(["en", "zh"]).parse_time_question(text, today)
    find_schedule(text, get_date_parser("en"), DateContext(today, True))
    assert all(days.first <= days.last for days in (question.past_days, question.future_days) if days)
