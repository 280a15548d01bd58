"""Queries for the profile and the constraints and instructions.

Each profile line cites its facts, so an outdated line can be omitted immediately.
"""

from collections import defaultdict
from dataclasses import dataclass

from sqlmodel import Session, col, select

from memoryd.core.text import estimate_tokens
from memoryd.core.types import (
    CONSTRAINT_CATEGORIES,
    LinkRelation,
    MemoKind,
    MemoOrigin,
    MemoStatus,
    RetirementReason,
)
from memoryd.store.memos import doubts, memos, runs, views, visibility
from memoryd.store.memos.status import get_chronological_key
from memoryd.store.tables import Memo

_MAX_CONSTRAINTS = 200


@dataclass(frozen=True)
class Profile:
    lines: list[Memo]  # a fact may replace an outdated line until the next consolidation
    linked_ids: set[int]  # of the facts in `lines` that have a doubtful link, and so need their dates
    updates: dict[int, list[Memo]]  # by the id of a user-written line; see `_list_updates`
    cited_ids: dict[int, list[int]]  # the current facts of each valid line, by its id


def list_profile_lines(session: Session, space: str) -> list[tuple[Memo, list[Memo]]]:
    """Return each profile line with its cited facts: user-written and pinned lines first, then by id."""
    lines = sorted(
        views.list_memos(session, space, MemoKind.PROFILE),
        key=lambda m: (not m.is_user_controlled, m.id),
    )
    links = memos.list_links(session, (line.id for line in lines), LinkRelation.CITED)
    facts = memos.load_memos(session, {link.memo_id for link in links})
    facts_by_line = defaultdict(list)
    for link in sorted(links, key=lambda link: link.id):
        facts_by_line[link.other_id].append(facts[link.memo_id])
    return [(line, facts_by_line[line.id]) for line in lines]


def _list_updates(line: Memo, resolved_facts: list[tuple[Memo, bool]]) -> list[Memo]:
    """Return the withdrawn facts of the user-written `line`, and the successors of its superseded ones.

    Only changes since its last edit count. `resolved_facts` has the results of `resolve_successor`.
    """
    updates = {
        fact.id: fact
        for fact, is_corrected in resolved_facts
        if (is_corrected and fact.status == MemoStatus.CURRENT and fact.created_at >= line.said_at)
        or (fact.ended == RetirementReason.DISMISSED and (fact.retired_at or 0) >= line.said_at)
    }
    return [] if line.pinned else list(updates.values())


def read_profile(session: Session, space: str, token_budget: int) -> Profile:
    """Return the profile lines that are still valid and fit `token_budget`.

    User-written lines are always included. Facts with a doubtful link are included together or not at all.
    """
    valid_lines, replacement_facts, covered_ids = list[Memo](), dict[int, Memo](), set[int]()
    facts_by_line, updates = dict[int, list[Memo]](), dict[int, list[Memo]]()
    for line, facts in list_profile_lines(session, space):
        resolved_facts = [views.resolve_successor(session, fact) for fact in facts]
        current_facts = {fact.id: fact for fact, _ in resolved_facts if fact.status == MemoStatus.CURRENT}
        is_user_written = line.origin == MemoOrigin.USER
        if is_user_written and (line_updates := _list_updates(line, resolved_facts)):
            updates[line.id] = [fact for fact in line_updates if visibility.is_visible(session, space, fact)]
        if is_user_written or all(f.id in current_facts and not changed for f, changed in resolved_facts):
            valid_lines.append(line)
            facts_by_line[line.id] = list(current_facts.values())
            covered_ids |= current_facts.keys()
        else:
            replacement_facts |= {
                fact_id: fact
                for fact_id, fact in current_facts.items()
                if fact.data.get("category") not in runs.NON_PROFILE_CATEGORIES
            }
    entries = [*valid_lines, *(fact for fact in replacement_facts.values() if fact.id not in covered_ids)]
    graph = doubts.DoubtGraph(session, covered_ids | replacement_facts.keys())
    selected_lines, linked_ids = dict[int, Memo](), set[int]()
    for entry in entries:
        facts = facts_by_line.get(entry.id, [entry])
        linked_facts = {m.id: m for fact in facts for m in graph.list_linked_facts(fact.id)}
        is_user_line = entry.kind == MemoKind.PROFILE and entry.origin == MemoOrigin.USER
        group = [entry]
        if linked_facts:  # a generated line has no date, so its facts replace it
            group = group if is_user_line else [fact for fact in facts if fact.id not in linked_facts]
            group += linked_facts.values()
        token_count = sum(estimate_tokens(m.text) + 1 for m in group if m.id not in selected_lines)
        if token_count <= token_budget or is_user_line:
            selected_lines |= {memo.id: memo for memo in group}
            linked_ids |= linked_facts.keys()
            token_budget -= token_count
    dated_facts = sorted((selected_lines.pop(fact_id) for fact_id in linked_ids), key=get_chronological_key)
    cited_ids = {line_id: [fact.id for fact in facts] for line_id, facts in facts_by_line.items()}
    return Profile([*selected_lines.values(), *dated_facts], linked_ids, updates, cited_ids)


def list_constraints(session: Session, space: str) -> list[Memo]:
    """Return the current constraints and instructions that the user stated or pinned, newest first."""
    query = select(Memo).where(
        *runs.match_current_memos(space, MemoKind.FACT),
        runs.FACT_CATEGORY.in_(CONSTRAINT_CATEGORIES),
        col(Memo.users_word) | col(Memo.pinned),
    )
    order = (col(Memo.said_at).desc(), col(Memo.id).desc())
    return list(session.exec(query.order_by(*order).limit(_MAX_CONSTRAINTS)))


def get_dismissed_fact_ids(session: Session, space: str) -> set[int]:
    """Return the ids of the facts cited by lines that the user dismissed. Later profiles omit them."""
    query = select(Memo.id).where(
        visibility.match_visible_memos(space, MemoKind.PROFILE), Memo.ended == RetirementReason.DISMISSED
    )
    return {link.memo_id for link in memos.list_links(session, session.exec(query).all(), LinkRelation.CITED)}
