"""The date fields of fact drafts, and the links from a moved or cancelled plan to the original."""

from collections.abc import Mapping
from datetime import date, timedelta

from memoryd.core.dates.parser import DateContext, get_date_parser
from memoryd.core.dates.ranges import DateRange
from memoryd.core.dates.schedule import Schedule, find_time_of_day, find_weekdays
from memoryd.core.dates.vocabulary import get_date_vocabulary
from memoryd.learn.builtin.claims import Claim
from memoryd.learn.builtin.dates import find_statement_schedule, has_relative_date, is_future_tense
from memoryd.learn.builtin.statements import Statement, strip_attribution
from memoryd.learn.builtin.supersession import AnyFact, FactCandidate
from memoryd.learn.protocol import FactDraft


def _set_schedule(draft: FactDraft, schedule: Schedule) -> None:
    draft.day, draft.precision = schedule.day, schedule.precision
    draft.time_of_day, draft.recurrence = schedule.time_of_day, schedule.recurrence


def _find_schedule(statement: Statement, claim: Claim, today: date, is_lasting: bool) -> Schedule | None:
    text, language = statement.text, claim.language
    vocabulary = get_date_vocabulary(language.code)
    is_habit = is_lasting and claim.has_cue("routine")
    schedule = find_statement_schedule(text, today, language, is_single_occurrence=not is_habit)
    if (
        not schedule
        and is_habit
        and is_future_tense(text, language)
        and (weekdays := find_weekdays(text, vocabulary))
    ):
        next_day = today + timedelta((weekdays[0] - today.weekday()) % 7)
        return Schedule(next_day, "day", find_time_of_day(text, vocabulary), "weekly")
    return schedule


def apply_schedule(draft: FactDraft, statement: Statement, claim: Claim) -> None:
    """Set the date fields of `draft` from `statement`, and correct its duration to match them."""
    if draft.duration == "lasting" and claim.has_cue("ongoing") and not claim.is_negated:
        draft.duration = "ongoing"
    today = statement.line.message_date
    if not today or claim.has_cue("cancelled") or (claim.has_cue("ended") and not has_future_date(statement)):
        return
    if not (schedule := _find_schedule(statement, claim, today, draft.duration == "lasting")):
        return
    if schedule.recurrence:
        if claim.is_negated:
            return
        draft.duration = "lasting"
    elif draft.duration == "lasting":
        if schedule.day <= today or claim.has_cue("this_period"):
            return
        # A calendar date often qualifies a lasting fact, as in "I start at Acme on 4 May".
        draft.duration = "event" if has_relative_date(statement.text, claim.language) else "lasting"
    _set_schedule(draft, schedule)
    is_current = DateRange.from_unit(schedule.day, schedule.precision).last >= today
    has_intent = bool(schedule.time_of_day) or claim.has_cue("future") or claim.has_cue("appointment")
    draft.is_planned = is_current and has_intent and is_future_tense(statement.text, claim.language)


def has_future_date(statement: Statement) -> bool:
    """Return whether `statement` names a later day or a recurring one, which makes it worth storing."""
    if not (today := statement.line.message_date):
        return False
    schedule = find_statement_schedule(statement.text, today, statement.line.language)
    return schedule is not None and bool(
        schedule.recurrence or schedule.day > today or (schedule.day == today and schedule.time_of_day)
    )


def _extract_plan_stems(claim: Claim, today: date) -> frozenset[str]:
    """Return the stems that say what the plan in `claim` is, without its date, time and change cues."""
    text, language = claim.text, claim.language
    for mention in reversed(get_date_parser(language.code).find_dates(text, DateContext(today, True))):
        text = text[: mention.start] + text[mention.end :]
    words = (
        word for word in text.split() if not word[0].isdigit() and not language.has_cue("plan_filler", word)
    )
    return claim.extract_content_stems(" ".join(words))


def _get_plan_schedule(fact: AnyFact, claim: Claim) -> Schedule | None:
    if isinstance(fact, FactDraft):
        return Schedule(fact.day, fact.precision, fact.time_of_day, fact.recurrence) if fact.day else None
    if not fact.timestamp:
        return None
    return find_statement_schedule(strip_attribution(fact.text), fact.timestamp.date(), claim.language)


def link_changed_plan(candidate: FactCandidate, others: Mapping[AnyFact, Claim]) -> None:
    """If `candidate` moves or cancels exactly one pending plan among `others`, supersede that plan."""
    claim, draft, timestamp = candidate.claim, candidate.draft, candidate.statement.line.message.timestamp
    vocabulary, is_cancelled = get_date_vocabulary(claim.language.code), claim.has_cue("cancelled")
    time_of_day = find_time_of_day(claim.text, vocabulary)
    is_moved = claim.has_cue("rescheduled") and bool(draft.day or time_of_day)
    if (
        not timestamp
        or not (today := candidate.statement.line.message_date)
        or not (is_cancelled or is_moved)
    ):
        return
    stems, plans = _extract_plan_stems(claim, today), list[tuple[AnyFact, Schedule]]()
    cancelled_schedule = find_statement_schedule(claim.text, today, claim.language) if is_cancelled else None
    for other, other_claim in others.items():
        schedule = _get_plan_schedule(other, other_claim)
        is_earlier = isinstance(other, FactDraft) or bool(other.timestamp and other.timestamp <= timestamp)
        if (
            schedule
            and is_earlier
            and not schedule.recurrence
            and len(other_claim.dates) <= 1  # a fact with two plans is still true in part
            and DateRange.from_unit(schedule.day, schedule.precision).last >= today
            and (not cancelled_schedule or cancelled_schedule.day.weekday() == schedule.day.weekday())
            and 2 * len(stems & _extract_plan_stems(other_claim, today)) > len(stems)
        ):
            plans.append((other, schedule))
    if len(plans) != 1:
        return
    plan, schedule = plans[0]
    if plan not in draft.conflicts:
        draft.conflicts.append(plan)
    draft.duration = "event"  # an expiry would leave neither version
    if is_moved:
        if not draft.day:
            _set_schedule(draft, schedule)
        draft.time_of_day = time_of_day or (
            schedule.time_of_day if claim.has_cue_nearby("same_time") else None
        )
        draft.is_planned = True
