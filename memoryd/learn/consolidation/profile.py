"""The consolidation step that rewrites the profile when its source facts have changed."""

from collections.abc import Collection
from dataclasses import replace
from operator import itemgetter

from memoryd.core import limits
from memoryd.core.audience import intersect_audiences
from memoryd.core.redaction import has_secret
from memoryd.core.text import collapse_whitespace, estimate_tokens
from memoryd.core.types import LinkRelation, MemoKind, MemoOrigin, RetirementReason
from memoryd.learn.budget.tokens import take_within_budget
from memoryd.learn.consolidation.run import ConsolidationChange, ConsolidationRun
from memoryd.learn.extraction import batches
from memoryd.learn.protocol import ProfileLine
from memoryd.store.database import Session
from memoryd.store.memos import memos, profile, runs
from memoryd.store.memos.status import get_chronological_key
from memoryd.store.system import spaces
from memoryd.store.tables import Memo

_MAX_FACTS, _MAX_EVENTS = 400, 100
_BATCH_FRACTION = 0.7
_FACTS_PER_EVENT = 3
# The facts nearest to these queries are major life events, which newer trivia must not displace.
_LIFE_EVENT_QUERIES = (
    "is pregnant, expecting a baby",
    "had a baby",
    "is moving to another city",
    "moved to a new home",
    "got engaged or married",
    "broke up or divorced",
    "started a new job",
    "lost their job or retired",
    "a family member died",
    "was diagnosed with an illness",
    "is having surgery",
    "graduated from university",
)
_MATCHES_PER_QUERY = 2
_MIN_LIFE_EVENT_SIMILARITY = 0.4


def _find_life_event_ids(consolidation: ConsolidationRun) -> set[int]:
    match_lists = consolidation.recall.find_similar_facts(
        consolidation.space, _LIFE_EVENT_QUERIES, _MATCHES_PER_QUERY
    )
    return {fact_id for row in match_lists for fact_id, score in row if score >= _MIN_LIFE_EVENT_SIMILARITY}


def _rank_facts(session: Session, space: str) -> list[Memo]:
    """Return the facts that are eligible for the profile, with one event after every `_FACTS_PER_EVENT`."""
    facts = runs.list_profile_facts(session, space, _MAX_FACTS, events=False)
    events = runs.list_profile_facts(session, space, _MAX_EVENTS, events=True)
    positions = [
        *enumerate(facts),
        *((_FACTS_PER_EVENT * index, event) for index, event in enumerate(events)),
    ]
    return [fact for _, fact in sorted(positions, key=itemgetter(0))]


def _select_source_facts(
    consolidation: ConsolidationRun, session: Session, life_event_ids: Collection[int]
) -> tuple[list[Memo], int]:
    """Return the facts to build the profile from, and the remaining token budget.

    User-written and pinned lines are deducted from the budget.
    """
    space = consolidation.space
    lines = profile.list_profile_lines(session, space)
    excluded_ids = {fact.id for line, facts in lines if line.is_user_controlled for fact in facts}
    excluded_ids |= profile.get_dismissed_fact_ids(session, space)
    cited_ids = {fact.id for _, facts in lines for fact in facts}
    ranked_facts = _rank_facts(session, space)
    facts_by_priority = (
        *(fact for fact in ranked_facts if fact.is_user_controlled),
        *(fact for fact in ranked_facts if fact.data.get("category") == "constraint"),
        *runs.list_profile_facts(session, space, _MAX_FACTS, ids=life_event_ids),
        # Facts that the profile already cites take priority over newer ones.
        *runs.list_profile_facts(session, space, _MAX_FACTS, ids=cited_ids),
        *ranked_facts,
    )
    input_budget = (
        consolidation.extractor.batch_tokens * _BATCH_FRACTION
        if consolidation.extractor.origin == MemoOrigin.LLM
        else float("inf")
    )
    candidates = {fact.id: fact for fact in facts_by_priority if fact.id not in excluded_ids}
    selected_facts = take_within_budget(
        candidates.values(), lambda fact: estimate_tokens(fact.text) + 1, input_budget
    )
    user_line_tokens = sum(estimate_tokens(line.text) + 1 for line, _ in lines if line.is_user_controlled)
    token_budget = consolidation.settings.profile_tokens - user_line_tokens
    return sorted(selected_facts, key=get_chronological_key), token_budget


def _generate_lines(
    consolidation: ConsolidationRun, facts: list[Memo], life_event_ids: Collection[int], token_budget: int
) -> list[ProfileLine]:
    if not facts or token_budget <= 0:
        return []
    fact_ids = {fact.id for fact in facts}
    stored_facts = [
        replace(batches.to_stored_fact(fact, consolidation.zone), is_life_event=fact.id in life_event_ids)
        for fact in facts
        if fact.audience is None
    ]
    proposed_lines = consolidation.extractor.build_profile(stored_facts, token_budget) if stored_facts else []
    valid_lines = [
        ProfileLine(collapse_whitespace(line.text), line.fact_ids)
        for line in proposed_lines
        if 0 < len(line.text) <= 2 * limits.FACT_CHARS
        and line.fact_ids
        and fact_ids.issuperset(line.fact_ids)
    ]
    lines = []
    # Without a valid line from an LLM, fall back to the text of the newest facts.
    needs_fallback = not valid_lines and consolidation.extractor.origin == MemoOrigin.LLM
    # A fact with an audience is never blended with others, so that its line has the same audience.
    verbatim_facts = (fact for fact in reversed(facts) if fact.audience is not None or needs_fallback)
    for line in (*valid_lines, *(ProfileLine(fact.text, [fact.id]) for fact in verbatim_facts)):
        if (line_tokens := estimate_tokens(line.text) + 1) <= token_budget and not has_secret(line.text):
            lines.append(line)
            token_budget -= line_tokens
    return lines


def rewrite_profile(consolidation: ConsolidationRun) -> None:
    with consolidation.db.read() as session:
        basis = runs.compute_profile_basis(session, consolidation.space)
        has_changed = basis != spaces.get_space(session, consolidation.space).profile_basis
    if consolidation.dry_run:
        if has_changed or any(change.action in ("merged", "superseded") for change in consolidation.changes):
            consolidation.changes.append(ConsolidationChange("profile"))
        return
    if not has_changed:
        return
    life_event_ids = _find_life_event_ids(consolidation)
    with consolidation.db.read() as session:
        facts, token_budget = _select_source_facts(consolidation, session, life_event_ids)
    lines = _generate_lines(consolidation, facts, life_event_ids, token_budget)
    with consolidation.begin_step() as tx:
        if consolidation.reload_if_unchanged(tx, facts) is None:
            return
        tx.update_members(profile_basis=basis)
        old_lines = [
            (line, cited_facts)
            for line, cited_facts in profile.list_profile_lines(tx.session, consolidation.space)
            if not line.is_user_controlled
        ]
        if [(line.text, {f.id for f in cited_facts}) for line, cited_facts in old_lines] == [
            (n.text, set(n.fact_ids)) for n in lines
        ]:
            return
        run_id = consolidation.get_or_create_run_id(tx)
        for line, _ in old_lines:
            memos.retire_memo(tx, line, RetirementReason.WITHDRAWN, "the profile was rewritten", run_id)
        memos.update_statuses(tx, (line.id for line, _ in old_lines))
        runs.delete_old_profiles(tx)
        for new_line in lines:
            memo = Memo(
                space=consolidation.space,
                kind=MemoKind.PROFILE,
                text=new_line.text,
                said_at=tx.now,
                run_id=run_id,
            )
            memo.origin = consolidation.extractor.origin
            memo.audience = intersect_audiences(f.audience for f in facts if f.id in new_line.fact_ids)
            memos.add_memo(tx, memo)
            for fact_id in set(new_line.fact_ids):
                memos.add_link(tx, fact_id, memo.id, LinkRelation.CITED, run_id)
        consolidation.changes.append(ConsolidationChange("profile"))
