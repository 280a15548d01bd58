"""Checks that a fact may retire another, or be merged into it."""

from dataclasses import dataclass
from functools import cached_property

from memoryd.learn.builtin.language import split_words
from memoryd.learn.checks import patterns
from memoryd.learn.checks.passages import Passage, SimilarityScorer, to_stem
from memoryd.learn.checks.rejections import RejectionReason
from memoryd.learn.protocol import StoredFact

# Scores from which two facts without a shared stem are about one matter: possibly, and probably.
_MIN_RELATED_SCORE, _MIN_SAME_MATTER_SCORE = 0.15, 0.22
_PREDICATE_PENALTY = 0.1  # shorter texts score higher
_MIN_ATTRIBUTE_SCORE = 0.45
_MIN_DUPLICATE_SCORE, _MIN_DUPLICATE_SCORE_WITH_SHARED_NAME = 0.85, 0.7
_MIN_PLAUSIBLE_DUPLICATE_SCORE = 0.4
_GENERIC_STEMS = frozenset(map(to_stem, ("favourite", "named", "called", "year", "old", "enjoys", "prefers")))


def _is_negative(fact: Passage) -> bool:
    if fact.is_english:
        return bool(fact.find_pattern(patterns.NEGATION))
    return fact.has_cue("negative", "ended")


def check_merge(duplicate: Passage, retained: Passage, scorer: SimilarityScorer) -> RejectionReason | None:
    """Return why merging `duplicate` into `retained` could lose information, if it could."""
    new_stems = duplicate.stems - retained.stems - _GENERIC_STEMS
    if duplicate.value_stems & new_stems or not duplicate.dates <= retained.dates:
        return RejectionReason.DIFFERENT_VALUE
    verbs = [fact.find_pattern(patterns.MULTI_VALUED) for fact in (duplicate, retained)]
    dislikes = {bool(verb and verb[0] in ("dislikes", "hates")) for verb in verbs}
    is_same_polarity = _is_negative(duplicate) == _is_negative(retained) and len(dislikes) == 1
    if is_same_polarity and not new_stems:
        return None
    score = scorer.compute_best_score(duplicate.content, [retained.content])
    if score is None:
        return RejectionReason.ADDS_DETAIL
    if score < _MIN_PLAUSIBLE_DUPLICATE_SCORE:
        return RejectionReason.UNRELATED
    min_score = _MIN_DUPLICATE_SCORE_WITH_SHARED_NAME if duplicate.value_stems else _MIN_DUPLICATE_SCORE
    # The default embedder scores any two texts in another language as similar.
    is_paraphrase = duplicate.is_english and is_same_polarity and score >= min_score
    return (
        None
        if is_paraphrase and not duplicate.find_pattern(patterns.MEDICAL)
        else RejectionReason.ADDS_DETAIL
    )


@dataclass
class ProposedConflict:
    """The proposal that the fact `new` retires the fact `old`, whose record is `old_fact`."""

    new: Passage
    old: Passage
    old_fact: StoredFact
    evidence: Passage  # what the cited messages assert; in a review, the new fact itself
    prompt_stems: frozenset[str]  # of the messages that the cited ones answer, to which a pronoun may refer
    scorer: SimilarityScorer

    @cached_property
    def score(self) -> float:
        """The similarity of the two facts, with or without the names in which they differ."""
        score = self.scorer.compute_best_score(self.new.content, [self.old.content])
        predicate_score = self.scorer.compute_best_score(self.new.predicate, [self.old.predicate])
        if score is None or predicate_score is None:
            score = _MIN_RELATED_SCORE
        else:
            score = max(score, predicate_score - _PREDICATE_PENALTY)
        texts = (self.new.content.lower(), self.old.content.lower())
        has_shared_topic = any(all(map(topic.search, texts)) for topic in patterns.TOPICS)
        return max(score, _MIN_SAME_MATTER_SCORE) if has_shared_topic else score

    @cached_property
    def _shared_stems(self) -> frozenset[str]:
        return (self.new.stems & self.old.stems) - _GENERIC_STEMS

    @cached_property
    def _old_value_stems(self) -> frozenset[str]:
        """The stems that identify the old fact: "walnuts" in "is allergic to walnuts"."""
        words = (word for word in self.old.content_words if not patterns.CONDITION_TYPE.match(word))
        return frozenset(map(to_stem, words)) - _GENERIC_STEMS or self.old.stems

    @cached_property
    def _states_end(self) -> bool:
        return self.evidence.has_cue("ended", "replace") or any(
            self.evidence.find_pattern(pattern) for pattern in (patterns.SELF_CORRECTION, patterns.RECOVERY)
        )

    @cached_property
    def states_change(self) -> bool:
        return self._states_end or self.evidence.has_cue("change", "retraction", "adjust")

    @cached_property
    def _attributes(self) -> set[str]:
        """The attribute of each fact, if both have the form "Ada's city is Oslo"."""
        matches = [fact.find_pattern(patterns.ATTRIBUTE) for fact in (self.new, self.old)]
        return {match["name"] for match in matches if match} if all(matches) else set()

    @property
    def has_same_attribute(self) -> bool:
        return len(self._attributes) == 1

    @cached_property
    def is_explicit(self) -> bool:
        """Whether the evidence refers to the old fact and ends it, or the new fact includes the old one."""
        is_same_polarity = _is_negative(self.new) == _is_negative(self.old)
        if is_same_polarity and self.old.stems <= self.new.stems:
            return True
        if is_same_polarity and self.evidence.find_pattern(patterns.ADDITION):
            return False
        if self._shared_stems and self.evidence.find_pattern(patterns.SELF_CORRECTION):
            return True
        if self.old.find_pattern(patterns.PREGNANCY) and self.evidence.find_pattern(patterns.PREGNANCY_END):
            return True
        value_stems = self._old_value_stems
        if is_same_polarity and not (self._has_new_number or self.evidence.find_pattern(patterns.RECOVERY)):
            value_stems -= self.new.stems  # the evidence for the new fact would match them
        is_mentioned = not value_stems.isdisjoint(self.evidence.stems | self.prompt_stems)
        is_denied = not is_same_polarity and (
            self.evidence.find_pattern(patterns.DENIED_MEDICAL)
            or (not self.evidence.is_english and self.evidence.has_cue("negative"))
        )
        return is_mentioned and bool(self._states_end or is_denied or self.evidence.has_cue("adjust"))

    @property
    def _has_new_number(self) -> bool:
        return any(stem[0].isdigit() for stem in self.new.stems - self.old.stems)

    def find_rejection_reason(self) -> RejectionReason | None:
        """Return why the old fact must stay current, if it must."""
        is_mentioned = not self._old_value_stems.isdisjoint(self.evidence.stems)
        is_linked_by_words = bool(self._shared_stems) or self.has_same_attribute
        if not (is_linked_by_words or is_mentioned or self.score >= _MIN_RELATED_SCORE):
            return RejectionReason.UNRELATED
        if self.is_explicit:
            return None
        is_diet = self.old.find_pattern(patterns.DIET)
        if self.old.find_pattern(patterns.MEDICAL) or (self.old_fact.is_constraint and not is_diet):
            return RejectionReason.SAFETY
        is_reversal = _is_negative(self.new) != _is_negative(self.old)
        if is_diet and not (self.states_change or (is_reversal and is_linked_by_words)):
            return RejectionReason.SAFETY
        if not (is_reversal and is_linked_by_words) and self._can_both_hold():
            return RejectionReason.COMPATIBLE
        expects_change = self.states_change or is_reversal or self.old_fact.duration != "lasting"
        # The default embedder cannot score other languages precisely.
        is_same_matter = self.score >= _MIN_SAME_MATTER_SCORE or not self.evidence.is_english
        if is_linked_by_words or (expects_change and is_same_matter):
            return None
        return RejectionReason.NO_STATED_CHANGE

    def _can_both_hold(self) -> bool:
        """Return whether the facts have different attributes, or one predicate that takes several objects."""
        if len(self._attributes) == 2:
            first, second = self._attributes
            if not self.states_change or (self.scorer.compute_best_score(first, [second]) or 0) < (
                _MIN_ATTRIBUTE_SCORE
            ):
                return True
        new_verb, old_verb = (fact.find_pattern(patterns.MULTI_VALUED) for fact in (self.new, self.old))
        if not (new_verb and old_verb and new_verb[0] == old_verb[0]):
            return False
        if not self.states_change or self.evidence.find_pattern(patterns.ADDITION):
            return True
        has_shared_object = self._shared_stems - set(map(to_stem, split_words(new_verb[0])))
        return not (self._states_end or new_verb["possession"] or has_shared_object)
