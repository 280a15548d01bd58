"""The review and expiry steps of a consolidation."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched

from memoryd.core.text import normalize_text
from memoryd.core.types import LinkRelation, MemoKind, MemoOrigin, MemoStatus, RetirementReason
from memoryd.learn import exclusions
from memoryd.learn.consolidation.run import ConsolidationChange, ConsolidationRun
from memoryd.learn.extraction import batches
from memoryd.learn.extraction.runner import raise_if_endpoint_failed
from memoryd.learn.guards import RetirementLimit, can_link
from memoryd.learn.protocol import ReviewDecision, StoredFact
from memoryd.llm.client import (
    ContextOverflowError,
    InvalidResponseError,
    LlmError,
    LlmUnavailableError,
)
from memoryd.store.database import SpaceTransaction
from memoryd.store.memos import doubts, memos, runs
from memoryd.store.system import spaces
from memoryd.store.tables import Memo

_FACTS_PER_STEP = 200
_NEIGHBOR_COUNT = 5
_MIN_SIMILARITY = 0.45  # cosine
_MAX_BISECTIONS = 8  # per review; bounds the cost of a model that fails every call

FactPair = tuple[StoredFact, StoredFact, float]


@dataclass
class _PairReviewer:
    """Requests review decisions and bisects a failing request, so that one bad pair blocks few others."""

    consolidation: ConsolidationRun
    remaining_bisections: int = _MAX_BISECTIONS
    last_error: LlmError | None = None
    deferred_ids: set[int] = field(default_factory=set)  # facts deferred to the next review

    def request_decisions(self, pairs: Sequence[FactPair]) -> list[ReviewDecision]:
        self.consolidation.raise_if_stopping()
        try:
            return self.consolidation.extractor.review_pairs(pairs) if pairs else []
        except (InvalidResponseError, ContextOverflowError, LlmUnavailableError) as error:
            if isinstance(error, LlmUnavailableError):
                raise_if_endpoint_failed(self.consolidation.extractor, error)
            if (midpoint := len(pairs) // 2) and self.remaining_bisections:
                self.remaining_bisections -= 1
                return self.request_decisions(pairs[:midpoint]) + self.request_decisions(pairs[midpoint:])
            self.last_error = error
            self.deferred_ids.update(fact.id for pair in pairs for fact in pair[:2])
            return []


def review_facts(consolidation: ConsolidationRun) -> None:
    """Compare each unreviewed fact with its nearest neighbors.

    The cost is thus proportional to the number of new facts.
    """
    with consolidation.db.read() as session:
        unreviewed_ids = runs.list_unreviewed_ids(session, consolidation.space, MemoKind.FACT)
    compared_pairs: set[frozenset[int]] = set()
    reviewer = _PairReviewer(consolidation)
    for fact_ids in batched(unreviewed_ids, _FACTS_PER_STEP):
        consolidation.raise_if_stopping()
        with consolidation.db.read() as session:
            epoch = spaces.get_space(session, consolidation.space).epoch
            new_facts = [
                m
                for m in memos.load_memos(session, fact_ids).values()
                if m.status == MemoStatus.CURRENT and not _is_expired(m)
            ]
        pairs = list(_iter_similar_pairs(consolidation, new_facts, compared_pairs))
        exact_duplicates = [
            ReviewDecision(a, b, "same")
            for a, b, _ in pairs
            if normalize_text(a.text) == normalize_text(b.text)
        ]
        differing_pairs = [
            pair for pair in pairs if normalize_text(pair[0].text) != normalize_text(pair[1].text)
        ]
        decisions = reviewer.request_decisions(differing_pairs)
        with consolidation.begin_step() as tx:
            if spaces.get_space(tx.session, consolidation.space).epoch != epoch:
                return
            _apply_decisions(consolidation, tx, exact_duplicates, None)
            _apply_decisions(consolidation, tx, decisions, RetirementLimit(tx.session, consolidation.space))
            for fact in memos.load_memos(tx.session, set(fact_ids) - reviewer.deferred_ids).values():
                fact.reviewed = True
    if reviewer.last_error:
        raise reviewer.last_error


def _is_expired(fact: Memo) -> bool:
    return fact.expires_at is not None and fact.expires_at <= time.time() and not fact.pinned


def _iter_similar_pairs(
    consolidation: ConsolidationRun, new_facts: list[Memo], compared_pairs: set[frozenset[int]]
) -> Iterator[FactPair]:
    texts = [fact.text for fact in new_facts]
    is_llm = consolidation.extractor.origin == MemoOrigin.LLM  # only an LLM detects an implicit conflict
    neighbor_lists = batches.find_similar_facts(
        consolidation.db,
        consolidation.recall,
        consolidation.zone,
        consolidation.space,
        texts,
        exclusions.SEARCH_DEPTH if is_llm else _NEIGHBOR_COUNT,
        fact_ids=[fact.id for fact in new_facts],
    )
    for memo, neighbors in zip(new_facts, neighbor_lists, strict=True):
        fact = batches.to_stored_fact(memo, consolidation.zone)
        matches = [match for match in neighbors[:_NEIGHBOR_COUNT] if match[1] >= _MIN_SIMILARITY]
        matches += exclusions.select_implicit_conflicts(fact.text, neighbors) if is_llm else []
        for other, cosine in matches:
            pair = frozenset((fact.id, other.id))
            is_comparable = (other.frame, normalize_text(other.subject)) == (fact.frame, memo.subject_key)
            if is_comparable and len(pair) == 2 and pair not in compared_pairs:
                compared_pairs.add(pair)
                later, earlier = sorted((fact, other), key=lambda stored_fact: -stored_fact.id)
                yield later, earlier, cosine


def _apply_decisions(
    consolidation: ConsolidationRun,
    tx: SpaceTransaction,
    decisions: Sequence[ReviewDecision],
    retirement_limit: RetirementLimit | None,
) -> None:
    stored_facts = memos.load_memos(
        tx.session,
        {stored_fact.id for decision in decisions for stored_fact in (decision.fact, decision.other)},
    )
    for decision in decisions:
        pair = (stored_facts[decision.fact.id], stored_facts[decision.other.id])
        relation = LinkRelation(decision.relation)
        current_facts = [fact for fact in pair if fact.status == MemoStatus.CURRENT]
        # A fact just retired by this review may still retire an older one.
        if not current_facts or any(fact.ended for fact in pair) or not can_link(*pair, relation):
            continue
        graph = doubts.DoubtGraph(tx.session, [pair[0].id])
        if graph.is_settled(pair[0].id, pair[1].id) or (
            relation != LinkRelation.CONFLICTS and len(current_facts) < 2
        ):
            continue
        if relation == LinkRelation.DOUBTFUL or (retirement_limit and not retirement_limit.try_consume(1)):
            if (
                relation != LinkRelation.SAME
                and can_link(*pair, LinkRelation.DOUBTFUL)
                and not graph.list_direct_links(pair[0].id, pair[1].id)
            ):
                doubts.add_doubtful_link(tx, *pair, consolidation.get_or_create_run_id(tx))
                consolidation.changes.append(
                    ConsolidationChange("linked", pair[1].id, pair[1].text, pair[0].id, pair[0].text)
                )
            continue
        memos.add_link(tx, pair[0].id, pair[1].id, relation, consolidation.get_or_create_run_id(tx))
        memos.update_statuses(tx, [pair[0].id])
        for fact, other in (pair, pair[::-1]):
            if fact.status != MemoStatus.CURRENT and fact.id in (memo.id for memo in current_facts):
                consolidation.changes.append(
                    ConsolidationChange(fact.status, fact.id, fact.text, other.id, other.text)
                )


def expire_facts(consolidation: ConsolidationRun) -> None:
    with consolidation.db.read() as session:
        if not runs.list_expired_facts(session, consolidation.space, time.time()):
            return
    with consolidation.begin_step() as tx:
        expired_facts = runs.list_expired_facts(tx.session, consolidation.space, tx.now)
        for fact in expired_facts:
            memos.retire_memo(
                tx,
                fact,
                RetirementReason.EXPIRED,
                "it was a passing state",
                consolidation.get_or_create_run_id(tx),
            )
            consolidation.changes.append(ConsolidationChange("expired", fact.id, fact.text))
        memos.update_statuses(tx, (fact.id for fact in expired_facts))
