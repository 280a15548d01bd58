"""An extractive implementation of the extractor protocol: it selects and quotes sentences."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from memoryd.core.types import MemoOrigin
from memoryd.learn.builtin.claims import Claim
from memoryd.learn.builtin.classifier import get_classifier
from memoryd.learn.builtin.facts import FactFinder, build_fact_claim
from memoryd.learn.builtin.lore import extract_lore_notes
from memoryd.learn.builtin.roleplay import build_scene_lines
from memoryd.learn.builtin.summaries import condense_texts, select_diverse_texts, summarize_lines
from memoryd.learn.builtin.supersession import compare_facts
from memoryd.learn.protocol import (
    ExtractionBatch,
    ExtractionResult,
    ProfileLine,
    Recap,
    ReviewDecision,
    StoredFact,
)
from memoryd.llm.embedders import Embedder

_DURATION_WEIGHTS = {"lasting": 1.0, "ongoing": 1.0, "event": 0.3, "passing": 0.1}
_LIFE_EVENT_WEIGHT = 1.5
_MIN_PROFILE_CONFIDENCE = 0.1


class BuiltinExtractor:
    origin = MemoOrigin.BUILTIN
    batch_tokens = 4_000

    def __init__(self, embedder: Callable[[], Embedder | None], languages: Sequence[str]) -> None:
        self._get_embedder = embedder
        self._languages = languages

    def _create_fact_finder(self) -> FactFinder:
        return FactFinder(get_classifier(None), get_classifier(self._get_embedder()), self._languages)

    def extract_batch(self, batch: ExtractionBatch) -> ExtractionResult:
        scene_lines = build_scene_lines(batch, self._languages)
        facts = self._create_fact_finder().find_facts(batch, scene_lines)
        fact_source_ids = {source_id for fact in facts for source_id in fact.source_ids}
        earlier_lines = build_scene_lines(replace(batch, messages=batch.earlier, context=[]), self._languages)
        return ExtractionResult(
            facts,
            extract_lore_notes(batch, earlier_lines, scene_lines, self._get_embedder()),
            summarize_lines(scene_lines, fact_source_ids),
        )

    def review_pairs(self, pairs: Sequence[tuple[StoredFact, StoredFact, float]]) -> list[ReviewDecision]:
        """Compare `pairs` by fact text only. Their surrounding messages were evaluated at extraction."""
        claims = {fact: build_fact_claim(fact, self._languages) for a, b, _ in pairs for fact in (a, b)}
        decisions = []
        for a, b, _ in pairs:
            old, new = sorted(
                (a, b), key=lambda fact: (fact.timestamp.timestamp() if fact.timestamp else 0, fact.id)
            )
            relation = compare_facts(new, claims[new], old, claims[old])
            if relation in ("conflicts", "doubtful"):  # embed only the few suspected conflicts
                new_claim, old_claim = self._create_fact_finder().classify_claims([claims[new], claims[old]])
                relation = compare_facts(new, new_claim, old, old_claim)
                relation = (
                    "doubtful" if relation == "conflicts" and new.duration != old.duration else relation
                )
            if relation:
                decisions.append(ReviewDecision(new, old, relation))
        return decisions

    def build_profile(self, facts: Sequence[StoredFact], token_budget: int) -> list[ProfileLine]:
        claims = self._create_fact_finder().classify_claims(
            [build_fact_claim(fact, self._languages) for fact in facts], use_cache=True
        )
        weights = [
            _compute_profile_weight(fact, claim) * (2 + index / len(facts))
            for index, (fact, claim) in enumerate(zip(facts, claims, strict=True))
        ]
        stem_sets = [claim.stems | claim.topics or frozenset([claim.text]) for claim in claims]
        selected_indexes = select_diverse_texts(
            [fact.text for fact in facts], stem_sets, weights, token_budget
        )
        # The most important lines go first, because a full stable block omits the last ones.
        selected_indexes.sort(key=lambda index: -weights[index])
        return [ProfileLine(facts[index].text, [facts[index].id]) for index in selected_indexes]

    def condense_notes(self, title: str, notes: Sequence[str], token_budget: int) -> str:
        return condense_texts(notes, token_budget, self._languages)

    def build_recap(self, previous_recap: Recap | None, summaries: Sequence[str], token_budget: int) -> Recap:
        previous_texts = [previous_recap.text] if previous_recap else []
        return Recap(condense_texts([*previous_texts, *summaries], token_budget, self._languages))


def _compute_profile_weight(fact: StoredFact, claim: Claim) -> float:
    """Return the profile priority of `fact`: highest for a short fact about identity, 0 for a remark."""
    confidence = min(1, max(0.1, 1 - 2 * claim.classification.chatter_score)) if claim.classification else 0.7
    is_essential = fact.pinned or fact.is_life_event or claim.topics or claim.has_cue("vital")
    is_remark = claim.classification and (confidence <= _MIN_PROFILE_CONFIDENCE or not claim.is_personal)
    if is_remark and claim.text != fact.text and not is_essential:  # only a quotation can be a remark
        return 0
    features = [
        (20, fact.pinned),
        (2, bool(claim.topics) or claim.has_cue("vital")),
        (1.3, bool(claim.name_stems)),
        (0.4, claim.has_cue("dangling") or claim.has_cue("past") or claim.has_cue("musing")),
    ]
    factors = math.prod(factor for factor, applies in features if applies)
    duration_weight = _LIFE_EVENT_WEIGHT if fact.is_life_event else _DURATION_WEIGHTS[fact.duration]
    return duration_weight * confidence * factors / (1 + len(fact.text) / 100)
