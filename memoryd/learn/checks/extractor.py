"""An LLM extractor that returns only the proposals that pass the checks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import structlog

from memoryd.core.text import fold_characters, normalize_text
from memoryd.core.types import MemoOrigin, Role
from memoryd.learn.builtin.clauses import is_question
from memoryd.learn.builtin.language import split_words
from memoryd.learn.checks import patterns
from memoryd.learn.checks.facts import (
    FactChecker,
    inverts_medical_denial,
    is_question_text,
    is_supported,
    split_clauses,
)
from memoryd.learn.checks.passages import Passage, SimilarityScorer
from memoryd.learn.checks.quality import QualityLog, QualitySample
from memoryd.learn.checks.rejections import ProposalKind, Rejection, RejectionReason
from memoryd.learn.checks.relations import ProposedConflict, check_merge
from memoryd.learn.protocol import (
    ExtractionBatch,
    ExtractionResult,
    Extractor,
    FactDraft,
    ProfileLine,
    Recap,
    ReviewDecision,
    StoredFact,
)
from memoryd.llm.embedders import Embedder

log = structlog.get_logger()

_MAX_CONFLICTS_WITHOUT_CHANGE = 2
_MAX_WHOLE_EVIDENCE_CHARS = 500  # of longer messages, only clauses that share a stem with the fact count

_CheckedConflict = tuple[ProposedConflict, RejectionReason | None]


@dataclass
class CheckedExtractor:
    """Wraps `extractor`. Rejected proposals are appended to `rejections` and counted in `quality_log`."""

    extractor: Extractor
    get_embedder: Callable[[], Embedder | None]
    languages: Sequence[str]
    quality_log: QualityLog
    rejections: list[Rejection] = field(default_factory=list)
    origin: MemoOrigin = MemoOrigin.LLM

    @property
    def batch_tokens(self) -> int:
        return self.extractor.batch_tokens

    def extract_batch(self, batch: ExtractionBatch) -> ExtractionResult:
        result = self.extractor.extract_batch(batch)
        scorer, sample = SimilarityScorer(self.get_embedder()), QualitySample(fact_count=len(result.facts))
        checker = FactChecker(batch, self.languages, scorer)
        conflicts_by_draft: dict[FactDraft, list[_CheckedConflict]] = {}
        for draft in result.facts:
            if reason := checker.check_draft(draft):
                sample.fact_error_count += 1
                self._record_rejection("fact", reason, draft.text)
                continue
            conflicts_by_draft[draft] = self._check_conflicts(draft, checker, scorer, sample)
            claim = checker.parse_fact(draft.text, draft.subject)
            draft.duplicates = [
                fact
                for fact in _filter_comparable(draft, draft.duplicates)
                if self._accept_merge(claim, checker.parse_fact(fact.text, fact.subject), scorer, sample)
            ]
        is_unreliable = (self.quality_log.get_totals() + sample).has_unreliable_links
        for draft, conflicts in conflicts_by_draft.items():
            relations = [(c.old_fact, self._resolve_relation(c, r, is_unreliable)) for c, r in conflicts]
            draft.conflicts = [fact for fact, relation in relations if relation == "conflicts"]
            draft.doubts = [fact for fact, relation in relations if relation == "doubtful"]
            if is_unreliable:
                del draft.doubts[1:]
        if not conflicts_by_draft:
            sample.missed_statement_count = _count_plain_statements(batch)
        self.quality_log.add_sample(sample)
        return replace(result, facts=list(conflicts_by_draft))

    def _check_conflicts(
        self, draft: FactDraft, checker: FactChecker, scorer: SimilarityScorer, sample: QualitySample
    ) -> list[_CheckedConflict]:
        """Return the conflicts of `draft`, most similar first, each with its rejection reason if any."""
        if not (old_facts := _filter_comparable(draft, draft.conflicts)):
            return []
        claim = checker.parse_fact(draft.text, draft.subject)
        evidence = self._select_evidence(draft, claim, checker)
        prompt_stems = frozenset[str]().union(*(s.stems for s in checker.list_sources(draft.source_ids)[:-1]))
        conflicts = [
            ProposedConflict(claim, checker.parse_fact(f.text, f.subject), f, evidence, prompt_stems, scorer)
            for f in old_facts
        ]
        checked_conflicts = []
        for conflict in sorted(conflicts, key=lambda conflict: -conflict.score):
            reason = conflict.find_rejection_reason()
            is_explained = conflict.states_change or conflict.has_same_attribute or conflict.is_explicit
            if len(conflicts) > _MAX_CONFLICTS_WITHOUT_CHANGE and not is_explained:
                reason = reason if reason == RejectionReason.UNRELATED else RejectionReason.TOO_MANY
            checked_conflicts.append((conflict, reason))
            _count_link(sample, reason)
        implicit_count = sum(not conflict.is_explicit for conflict in conflicts)
        sample.retirement_count += implicit_count
        sample.retiring_fact_count += implicit_count > 0
        return checked_conflicts

    def _select_evidence(self, draft: FactDraft, claim: Passage, checker: FactChecker) -> Passage:
        """Return the statements in the messages that `draft` cites; for a real fact, only the user's."""
        messages = checker.list_cited_messages(draft)
        user_messages = [m for m in messages if m.role == Role.USER and draft.frame == "real"]
        text = "\n".join(message.text for message in user_messages or messages)
        clauses = [
            clause
            for clause in split_clauses(text)
            if not patterns.HYPOTHESIS.search(folded_clause := fold_characters(clause))
            and not (is_question(clause) and patterns.QUESTION_START.search(folded_clause))
            and (
                len(text) <= _MAX_WHOLE_EVIDENCE_CHARS or Passage(clause, self.languages).stems & claim.stems
            )
        ]
        return Passage(" ".join(clauses), self.languages)

    def _resolve_relation(
        self, conflict: ProposedConflict, reason: RejectionReason | None, is_unreliable: bool
    ) -> Literal["conflicts", "doubtful"] | None:
        """Return the relation to store for `conflict`, and record its rejection, if any."""
        if not reason and is_unreliable and not conflict.is_explicit:
            reason = RejectionReason.UNRELIABLE_MODEL
        if not reason:
            return "conflicts"
        self._record_rejection("retirement", reason, conflict.new.text, conflict.old.text)
        return None if reason == RejectionReason.UNRELATED else "doubtful"

    def _accept_merge(
        self, duplicate: Passage, retained: Passage, scorer: SimilarityScorer, sample: QualitySample
    ) -> bool:
        _count_link(sample, reason := check_merge(duplicate, retained, scorer))
        if reason:
            self._record_rejection("merge", reason, duplicate.text, retained.text)
        return not reason

    def review_pairs(self, pairs: Sequence[tuple[StoredFact, StoredFact, float]]) -> list[ReviewDecision]:
        proposals = self.extractor.review_pairs(pairs)
        scorer, sample = SimilarityScorer(self.get_embedder()), QualitySample()
        decisions, conflicts = [], []
        for proposal in proposals:
            if proposal.relation == "same":
                if self._accept_merge(
                    self._parse(proposal.fact), self._parse(proposal.other), scorer, sample
                ):
                    decisions.append(proposal)
                continue
            old_fact, new_fact = sorted((proposal.fact, proposal.other), key=StoredFact.get_sort_key)
            new = self._parse(new_fact)
            conflict = ProposedConflict(new, self._parse(old_fact), old_fact, new, frozenset(), scorer)
            reason = conflict.find_rejection_reason()
            if proposal.relation == "doubtful" and reason != RejectionReason.UNRELATED:
                decisions.append(proposal)
            else:
                _count_link(sample, reason)
                conflicts.append((proposal, conflict, reason))
        is_unreliable = (self.quality_log.get_totals() + sample).has_unreliable_links
        for proposal, conflict, reason in conflicts:
            if relation := self._resolve_relation(conflict, reason, is_unreliable):
                decisions.append(replace(proposal, relation=relation))
        self.quality_log.add_sample(sample)
        return decisions

    def build_profile(self, facts: Sequence[StoredFact], token_budget: int) -> list[ProfileLine]:
        """Build the profile, replacing each line that its facts do not support by those facts' own texts."""
        facts_by_id, scorer = {fact.id: fact for fact in facts}, SimilarityScorer(self.get_embedder())
        lines, fallback_facts, sample = [], list[StoredFact](), QualitySample()
        for line in self.extractor.build_profile(facts, token_budget):
            cited_facts = [facts_by_id[fact_id] for fact_id in line.fact_ids]
            if line.text in (fact.text for fact in cited_facts):
                lines.append(line)
                continue
            sample.fact_count += 1
            if reason := self._check_profile_line(line, cited_facts, scorer):
                sample.fact_error_count += 1
                self._record_rejection("profile_line", reason, line.text)
                fallback_facts += cited_facts
            else:
                lines.append(line)
        self.quality_log.add_sample(sample)
        cited_ids = {fact_id for line in lines for fact_id in line.fact_ids}
        return lines + [
            ProfileLine(fact.text, [fact.id])
            for fact in dict.fromkeys(fallback_facts)
            if fact.id not in cited_ids
        ]

    def _check_profile_line(
        self, line: ProfileLine, cited_facts: Sequence[StoredFact], scorer: SimilarityScorer
    ) -> RejectionReason | None:
        claim = Passage(line.text, self.languages, (fact.subject for fact in cited_facts))
        sources = [self._parse(fact) for fact in cited_facts]
        if is_question_text(claim):
            return RejectionReason.QUESTION
        if len(split_words(claim.text)) < 2:
            return RejectionReason.FRAGMENT
        source_stems = frozenset[str]().union(*(source.stems for source in sources))
        is_faithful = (
            sources
            and claim.value_stems <= source_stems
            and is_supported(claim, sources, scorer)
            and not inverts_medical_denial(claim, sources)
            and (
                not claim.find_pattern(patterns.DENIED_MEDICAL)
                or any(source.find_pattern(patterns.NEGATION) for source in sources)
            )
        )
        return None if is_faithful else RejectionReason.UNSUPPORTED

    def condense_notes(self, title: str, notes: Sequence[str], token_budget: int) -> str:
        return self.extractor.condense_notes(title, notes, token_budget)

    def build_recap(self, previous_recap: Recap | None, summaries: Sequence[str], token_budget: int) -> Recap:
        return self.extractor.build_recap(previous_recap, summaries, token_budget)

    def _parse(self, fact: StoredFact) -> Passage:
        return Passage(fact.text, self.languages, [fact.subject])

    def _record_rejection(
        self, kind: ProposalKind, reason: RejectionReason, text: str, other_text: str = ""
    ) -> None:
        self.rejections.append(Rejection(kind, reason, text, other_text))
        log.info("proposal_rejected", kind=kind, reason=reason.value)


def _filter_comparable(draft: FactDraft, others: Sequence[StoredFact | FactDraft]) -> list[StoredFact]:
    """Return the stored facts among `others` that may have the subject of `draft`."""
    subject = normalize_text(draft.subject)
    return [
        fact
        for fact in others
        if isinstance(fact, StoredFact) and subject in ("user", "i", "me", normalize_text(fact.subject))
    ]


def _count_link(sample: QualitySample, reason: RejectionReason | None) -> None:
    sample.link_count += 1
    sample.link_error_count += bool(reason and reason.is_model_error)


def _count_plain_statements(batch: ExtractionBatch) -> int:
    """Count the facts that short user messages in `batch` state plainly. A long one may be pasted text."""
    return sum(
        len(patterns.PLAIN_STATEMENT.findall(fold_characters(clause)))
        for message in batch.messages
        if message.role == Role.USER
        and batch.frame != "story"
        and len(message.text) <= _MAX_WHOLE_EVIDENCE_CHARS
        for clause in split_clauses(message.text)
        if not is_question(clause)
    )
