"""Extraction of fact drafts from the scene lines of a batch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from memoryd.core.types import Role
from memoryd.learn.builtin import frames, plans, relevance
from memoryd.learn.builtin.claims import Claim
from memoryd.learn.builtin.classifier import SentenceClassifier
from memoryd.learn.builtin.clauses import extract_presupposition
from memoryd.learn.builtin.constraints import find_instructions, infer_category
from memoryd.learn.builtin.language import detect_language
from memoryd.learn.builtin.roleplay import SceneLine
from memoryd.learn.builtin.statements import Statement, extract_statements, format_fact, strip_attribution
from memoryd.learn.builtin.supersession import AnyFact, FactCandidate, drop_old_values, link_candidate
from memoryd.learn.protocol import ExtractionBatch, FactDraft, StoredFact

_MAX_FACTS_PER_MESSAGE = 8
_NEIGHBOR_COUNT = 8
_PERSONA_MESSAGE_COUNT = 4
_MAX_CONTEXT_CHARS = 220  # a more distant change cue is probably unrelated


def build_fact_claim(fact: StoredFact, languages: Sequence[str]) -> Claim:
    text = strip_attribution(fact.text)
    return Claim(text, detect_language(text, languages))


def _build_statement_claim(statement: Statement) -> Claim:
    context_options = (statement.line.text, statement.clauses[0].sentence)
    context_text = next((text for text in context_options if len(text) <= _MAX_CONTEXT_CHARS), "")
    return Claim(
        statement.classifier_text,
        statement.line.language,
        context_text=context_text,
        old_value=" ".join(statement.old_values),
    )


def _build_candidate(
    statement: Statement, claim: Claim, batch: ExtractionBatch, should_store: bool
) -> FactCandidate:
    message, duration = statement.line.message, relevance.infer_duration(claim)
    frame = relevance.infer_frame(statement, claim.classification, allow_inference=batch.frame == "auto")
    if (category := infer_category(statement, claim, frame)) == "instruction":
        duration = "lasting"
    draft = FactDraft(format_fact(statement, duration), message.speaker, frame, [message.id], duration)
    draft.category = category
    plans.apply_schedule(draft, statement, claim)
    return FactCandidate(statement, claim, draft, should_store)


def _extract_permanent_part(candidate: FactCandidate, batch: ExtractionBatch) -> Iterator[FactCandidate]:
    """Yield the permanent fact within a temporary `candidate`.

    In "my dog Rex is ill", the illness expires but the name does not.
    """
    line = candidate.statement.line
    text = (
        extract_presupposition(candidate.statement.text, line.language)
        if candidate.draft.duration == "passing"
        else ""
    )
    if line.language.has_cue("kin", text) and text.split()[-1].istitle():
        permanent_statement = Statement(
            line, [replace(candidate.statement.clauses[0], text=text)], is_personal=True
        )
        yield _build_candidate(
            permanent_statement, _build_statement_claim(permanent_statement), batch, should_store=True
        )


def _build_search_queries(candidate: FactCandidate) -> list[str]:
    """Return queries for the facts that `candidate` may supersede. Duplicates are left to consolidation."""
    claim, draft = candidate.claim, candidate.draft
    if not (claim.signals_change or claim.topics or claim.slots):
        return []
    # Add topic queries, since "we moved to Cork" may not be a near neighbor of "I live in Leeds".
    topic_queries = claim.language.cues.get("probes", {})
    phrases = [claim.old_value, *(topic_queries.get(topic) for topic in sorted(claim.topics))]
    return [draft.text, *(f'{draft.subject}: "{phrase}"' for phrase in phrases if phrase)]


def _extend_story(statement_claims: Sequence[tuple[Statement, Claim]]) -> Iterator[tuple[Statement, Claim]]:
    """Yield `statement_claims`, with the statements of a fictional persona marked as role-play.

    The persona covers the message that states it and the next few, but no message from an everyday cue on.
    """
    persona_ids = {
        s.line.message.id for s, c in statement_claims if relevance.is_fictional_persona(s, c.classification)
    }
    remaining_count = 0
    for message, pairs in groupby(statement_claims, key=lambda pair: pair[0].line.message):
        if message.role == Role.USER:
            remaining_count = _PERSONA_MESSAGE_COUNT if message.id in persona_ids else remaining_count - 1
            remaining_count = 0 if frames.has_everyday_cue(message) else remaining_count
        for statement, claim in pairs:
            if remaining_count > 0 and statement.line.may_be_in_character:
                yield replace(statement, line=replace(statement.line, roleplay="yes")), claim
            else:
                yield statement, claim


def _is_comparable(draft: FactDraft, other: AnyFact) -> bool:
    return (draft.subject, draft.frame) == (other.subject, other.frame)


@dataclass(frozen=True)
class FactFinder:
    word_classifier: SentenceClassifier
    embedding_classifier: SentenceClassifier
    languages: Sequence[str]

    def classify_claims(self, claims: Sequence[Claim], use_cache: bool = False) -> list[Claim]:
        """Return `claims` with a classification added to the English ones."""
        classifier = self.embedding_classifier
        classify = classifier.classify_cached if use_cache else classifier.classify_texts
        classifications = iter(classify([claim.text for claim in claims if claim.language.code == "en"]))
        return [
            replace(c, classification=next(classifications)) if c.language.code == "en" else c for c in claims
        ]

    def _find_candidates_by_message(
        self, batch: ExtractionBatch, lines: Sequence[SceneLine]
    ) -> list[list[FactCandidate]]:
        statement_claims = [
            (statement, _build_statement_claim(statement))
            for line in lines
            for statement in extract_statements(line)
        ]
        word_classifications = self.word_classifier.classify_texts(
            [claim.text for _, claim in statement_claims]
        )
        statement_claims = [
            pair
            for pair, classification in zip(statement_claims, word_classifications, strict=True)
            if relevance.should_embed(*pair, classification)
        ]
        candidates_by_message: dict[int, list[FactCandidate]] = defaultdict(list)
        statements = [statement for statement, _ in statement_claims]
        claims = self.classify_claims([claim for _, claim in statement_claims])
        for statement, claim in _extend_story(list(zip(statements, claims, strict=True))):
            should_store = relevance.should_store(statement, claim)
            if claim.stems and (should_store or relevance.can_be_correction(claim)):
                candidate = _build_candidate(statement, claim, batch, should_store)
                candidates_by_message[statement.line.message.id] += [
                    candidate,
                    *_extract_permanent_part(candidate, batch),
                ]
        return [
            sorted(message_candidates, key=lambda c: not c.should_store)[:_MAX_FACTS_PER_MESSAGE]
            for message_candidates in candidates_by_message.values()
        ]

    def _find_related_facts(
        self, batch: ExtractionBatch, candidates: Sequence[FactCandidate]
    ) -> dict[FactCandidate, dict[AnyFact, Claim]]:
        queries_by_candidate = {candidate: _build_search_queries(candidate) for candidate in candidates}
        texts = list(dict.fromkeys(text for group in queries_by_candidate.values() for text in group))
        matches_by_query = dict(
            zip(texts, batch.related(texts, _NEIGHBOR_COUNT) if texts else [], strict=True)
        )
        facts_by_candidate = {
            candidate: [
                fact
                for text in group
                for fact, _ in matches_by_query[text]
                if _is_comparable(candidate.draft, fact)
            ]
            for candidate, group in queries_by_candidate.items()
        }
        facts = list(dict.fromkeys(fact for group in facts_by_candidate.values() for fact in group))
        fact_claims = self.classify_claims([build_fact_claim(fact, self.languages) for fact in facts])
        claims = dict(zip(facts, fact_claims, strict=True))
        return {candidate: {f: claims[f] for f in group} for candidate, group in facts_by_candidate.items()}

    def find_facts(self, batch: ExtractionBatch, lines: Sequence[SceneLine]) -> list[FactDraft]:
        candidate_groups = self._find_candidates_by_message(batch, lines)
        related_facts = self._find_related_facts(
            batch, [candidate for message_candidates in candidate_groups for candidate in message_candidates]
        )
        accepted_candidates: list[FactCandidate] = []
        for message_candidates in candidate_groups:
            for candidate in message_candidates:
                earlier_drafts = {
                    c.draft: c.claim for c in accepted_candidates if _is_comparable(candidate.draft, c.draft)
                }
                link_candidate(candidate, related_facts[candidate] | earlier_drafts)
                plans.link_changed_plan(candidate, related_facts[candidate] | earlier_drafts)
            accepted_candidates += [
                c
                for c in drop_old_values(message_candidates)
                if c.should_store or c.draft.conflicts or c.draft.doubts
            ]
        drafts = [candidate.draft for candidate in accepted_candidates]
        instruction_texts = [strip_attribution(d.text) for d in drafts if d.category == "instruction"]
        return drafts + [
            draft
            for draft in find_instructions(lines, self.word_classifier, self.embedding_classifier)
            if not any(text in draft.text for text in instruction_texts)
        ]
