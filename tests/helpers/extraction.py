"""Helpers that add messages, read facts and build responses for the scripted LLM."""

import re
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from memoryd.core.types import Message
from tests.helpers.database import get_database

START_TIME = datetime(2025, 1, 1, tzinfo=UTC)
STATEMENT_PATTERN = re.compile(r"[Mm]y (\w+) is (\w+)")


def day_to_datetime(day):
    return START_TIME + timedelta(days=day)


def add_messages(memory, *texts, day=None, role="user", name=None, space="default", chat="main", id=None):
    """Add one message for each of `texts`, dated `day` days after START_TIME, and return their ids."""
    created_at = None if day is None else day_to_datetime(day)
    return memory.ingestion.add_messages(
        space, chat, [Message(role, text, name, created_at, id) for text in texts]
    )


def execute_sql(memory, statement, **parameters):
    """Execute `statement` directly, as an external program would, and return its rows or None."""
    with get_database(memory).engine.begin() as connection:
        result = connection.execute(sa.text(statement), parameters)
        return result.all() if result.returns_rows else None


def get_current_facts(memory, space="default", **options):
    """Return the sorted texts of the current facts in `space`."""
    return sorted(fact.text for fact in memory.queries.list_facts(space, **options))


def get_fact_statuses(memory, space="default"):
    """Return the status of every fact in `space`, including retired ones, by fact text."""
    return {fact.text: fact.status for fact in memory.queries.list_facts(space, history=True)}


def get_fact_id(memory, text, space="default"):
    return next(fact.id for fact in memory.queries.list_facts(space, history=True) if fact.text == text)


def build_fact(text, source=1, about="User", kind="lasting", date="", conflicts="", repeats="", cues=""):
    """Build one fact of an extraction response. `source` is the number of the cited message in the prompt."""
    fields = {"about": about, "kind": kind, "date": date, "conflicts": conflicts, "repeats": repeats}
    return {"text": text, "from": str(source), "cues": cues, **fields}


def build_extraction(*facts, lore=(), summary=""):
    return {"facts": list(facts), "lore": list(lore), "summary": summary}


def parse_chat_lines(request):
    """Return (number, speaker, text) for each message in the extraction `request`."""
    return re.findall(r"^(\d+) (.+?): (.*)$", request.user.partition("CHAT\n")[2], re.MULTILINE)


def get_requests(llm, job_name):
    return [request for request in llm.requests if request.name == job_name]


def build_llm_response(request):
    """Build a valid response to `request` for any background job.

    Extraction turns "My city is Oslo" into a fact that conflicts with any stored fact that names another
    city.
    """
    if request.name == "extraction":
        stored_facts = re.findall(r"^(K\d+) .+?'s (\w+) is (\w+)", request.user, re.MULTILINE)
        return build_extraction(
            *(
                build_fact(
                    f"{speaker}'s {attribute} is {value}",
                    number,
                    about=speaker,
                    conflicts=",".join(
                        label
                        for label, stored_attribute, stored_value in stored_facts
                        if stored_attribute == attribute and stored_value != value
                    ),
                    repeats=",".join(
                        label
                        for label, stored_attribute, stored_value in stored_facts
                        if (stored_attribute, stored_value) == (attribute, value)
                    ),
                )
                for number, speaker, text in parse_chat_lines(request)
                for attribute, value in STATEMENT_PATTERN.findall(text)
            )
        )
    if request.name == "review":
        latest_by_attribute, changes = {}, []
        for number, attribute, value in re.findall(
            r"^(\d+) .+?'s (\w+) is (\w+)", request.user, re.MULTILINE
        ):
            if attribute in latest_by_attribute:
                verdict = "duplicate" if latest_by_attribute[attribute][1] == value else "outdated"
                changes.append({"fact": latest_by_attribute[attribute][0], "verdict": verdict, "by": number})
            latest_by_attribute[attribute] = (number, value)
        return {"changes": changes}
    if request.name == "profile":
        return {
            "lines": [
                {"text": text, "from": number}
                for number, text in re.findall(r"^(\d+) (.*)$", request.user, re.MULTILINE)
            ]
        }
    return {"text": " ".join(re.findall(r"^(?:-|SO FAR) (.*)$", request.user, re.MULTILINE)), "threads": []}
