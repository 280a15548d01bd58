"""Checks that a proposed fact or profile line is a statement that its sources support."""

import re
from collections.abc import Sequence
from itertools import pairwise

from memoryd.core.text import fold_characters, normalize_text
from memoryd.core.types import Role
from memoryd.learn.builtin.clauses import is_question
from memoryd.learn.builtin.language import split_words
from memoryd.learn.checks import patterns
from memoryd.learn.checks.passages import USER_ALIASES, Passage, SimilarityScorer, to_stem
from memoryd.learn.checks.rejections import RejectionReason
from memoryd.learn.protocol import ExtractionBatch, ExtractionMessage, FactDraft

_MIN_COVERAGE = 0.5  # fraction of a fact's stems in its sources that needs no embedding
_MIN_SCORE, _MIN_SCORE_WITH_SHARED_STEM = 0.2, 0.1
_MIN_NAME_SCORE = 0.4  # of a name with a source word that implies it, such as "NYC" for "New York"
_MAX_EMBEDDED_CLAUSES, _MAX_EMBEDDED_WORDS = 12, 60
_MIN_QUOTATION_WORDS = 5
_STORED_FACTS_PER_NAME = 3
_WEEKDAY = re.compile(r"\w+days?")


def split_clauses(text: str) -> list[str]:
    return [clause for part in patterns.CLAUSE_BOUNDARY.split(text) if (clause := part.strip())]


def is_question_text(claim: Passage) -> bool:
    """Return whether `claim` is a question, or only reports that one was asked."""
    return (
        is_question(claim.text)
        or bool(claim.find_pattern(patterns.REPORTED_QUESTION))
        or bool(claim.find_pattern(patterns.QUESTION_START) and not claim.names_person)
    )


def is_supported(claim: Passage, sources: Sequence[Passage], scorer: SimilarityScorer) -> bool:
    """Return whether `claim` shares enough words or meaning with `sources`, or cannot be compared."""
    shared_count = len(claim.stems & frozenset().union(*(source.stems for source in sources)))
    if shared_count >= _MIN_COVERAGE * len(claim.stems):
        return True
    if _is_translation(claim, sources):
        return True
    clauses = [clause for source in sources for clause in split_clauses(source.content)]
    clauses.sort(key=lambda clause: -len(claim.stems.intersection(map(to_stem, split_words(clause)))))
    texts = [source.content for source in sources]
    score = scorer.compute_best_score(
        claim.content, [" ".join(texts), *texts, *clauses[:_MAX_EMBEDDED_CLAUSES]]
    )
    return score is None or score >= (_MIN_SCORE_WITH_SHARED_STEM if shared_count else _MIN_SCORE)


def _is_translation(claim: Passage, sources: Sequence[Passage]) -> bool:
    return claim.is_english and not all(source.is_english for source in sources)


def inverts_medical_denial(claim: Passage, sources: Sequence[Passage]) -> bool:
    """Return whether `claim` asserts a condition that `sources` mention only to deny it."""
    condition = claim.find_pattern(patterns.MEDICAL)
    if not condition or claim.find_pattern(patterns.NEGATION):
        return False
    text, stem = fold_characters(" ".join(source.text for source in sources)), to_stem(condition[0])
    denials = [match for match in patterns.DENIED_MEDICAL.finditer(text) if to_stem(match["word"]) == stem]
    mention_count = sum(to_stem(match[0]) == stem for match in patterns.MEDICAL.finditer(text))
    # "Not allergic to cats, but to dogs" asserts a condition with one mention.
    denied_clauses = (split_clauses(text[match.end() :].partition(" but ")[0])[:1] for match in denials)
    denied_stems = {to_stem(word) for clauses in denied_clauses for word in split_words("".join(clauses))}
    return 0 < len(denials) == mention_count and claim.stems - {stem} <= denied_stems


class FactChecker:
    """Checks the facts that were proposed for `batch`."""

    def __init__(self, batch: ExtractionBatch, languages: Sequence[str], scorer: SimilarityScorer) -> None:
        self._batch, self._languages, self._scorer = batch, languages, scorer
        messages = [*batch.context, *batch.messages]
        self._speakers = {*batch.speakers, *(message.speaker for message in messages)}
        self._passages = {m.id: Passage(m.text, languages, self._speakers) for m in messages}
        self._previous_ids = {message.id: previous.id for previous, message in pairwise(messages)}
        texts = (*(message.text for message in (*batch.earlier, *messages)), *batch.lore_titles)
        self._chat_stems = set(map(to_stem, split_words(" ".join([*texts, *self._speakers]))))

    def parse_fact(self, text: str, subject: str) -> Passage:
        return Passage(text, self._languages, {subject, *self._speakers})

    def list_cited_messages(self, draft: FactDraft) -> list[ExtractionMessage]:
        return [message for message in self._batch.messages if message.id in draft.source_ids]

    def list_sources(self, message_ids: Sequence[int]) -> list[Passage]:
        """Return the messages with `message_ids`, each after the message that it answers."""
        ids = (i for message_id in message_ids for i in (self._previous_ids.get(message_id), message_id))
        return [self._passages[i] for i in dict.fromkeys(ids) if i in self._passages]

    def check_draft(self, draft: FactDraft) -> RejectionReason | None:
        """Return why `draft` must be rejected, if it must. Correct a wrong citation or subject in place."""
        claim = self.parse_fact(draft.text, draft.subject)
        if is_question_text(claim):
            return RejectionReason.QUESTION
        if self._is_fragment(draft, claim):
            return RejectionReason.FRAGMENT
        if not self._resolve_subject(draft):
            return RejectionReason.UNKNOWN_SUBJECT
        if not (self._is_supported_by(claim, draft.source_ids) or self._correct_citation(draft, claim)):
            return RejectionReason.UNSUPPORTED
        sources = self.list_sources(draft.source_ids)
        if self._has_only_invented_names(claim, sources) or inverts_medical_denial(claim, sources[-1:]):
            return RejectionReason.UNSUPPORTED
        return RejectionReason.NOT_ASSERTED if self._is_unasserted(draft, claim) else None

    def _is_supported_by(self, claim: Passage, message_ids: Sequence[int]) -> bool:
        return is_supported(claim, self.list_sources(message_ids), self._scorer)

    def _correct_citation(self, draft: FactDraft, claim: Passage) -> bool:
        """Make `draft` cite the message that contains most of its stems, if one contains enough."""
        roles = {message.role for message in self.list_cited_messages(draft)} | {Role.USER}
        shared_counts = {
            message.id: len(claim.stems & self._passages[message.id].stems)
            for message in self._batch.messages
            if message.role in roles
        }
        best_id = max(shared_counts, key=shared_counts.__getitem__)
        if is_found := shared_counts[best_id] >= _MIN_COVERAGE * len(claim.stems):
            draft.source_ids = [best_id]
        return is_found

    def _is_fragment(self, draft: FactDraft, claim: Passage) -> bool:
        words = split_words(claim.content)
        if not words or draft.category == "instruction":
            return not words and len(split_words(claim.text)) < 3
        if claim.names_person or claim.has_cue("me"):
            return False
        is_quotation = any(
            normalize_text(claim.text).rstrip(".") in normalize_text(message.text)
            for message in self.list_cited_messages(draft)
        )
        return len(words) < (_MIN_QUOTATION_WORDS if is_quotation else 2)

    def _is_known_name(self, name: str) -> bool:
        """Return whether a word of `name` occurs in the chat or in a stored fact."""
        stems = set(map(to_stem, split_words(name)))
        return not stems.isdisjoint(self._chat_stems) or any(
            not stems.isdisjoint(map(to_stem, split_words(f"{fact.subject} {fact.text}")))
            for neighbors in self._batch.related([name], _STORED_FACTS_PER_NAME)
            for fact, _ in neighbors
        )

    def _resolve_subject(self, draft: FactDraft) -> bool:
        """Return whether the subject of `draft` is known. An alias or a topic becomes a speaker."""
        subject = fold_characters(draft.subject)
        messages = sorted(self.list_cited_messages(draft), key=lambda message: message.role != Role.USER)
        if subject.rpartition(" ")[2].removeprefix("l'") in USER_ALIASES:
            draft.subject = draft.subject if draft.subject in self._speakers else "User"
            return True
        if subject in ("i", "me") or self._is_known_name(draft.subject):
            return True
        if speaker := next((m.speaker for m in messages if m.speaker in draft.text), None):
            draft.subject = speaker
        return bool(speaker)

    def _has_only_invented_names(self, claim: Passage, sources: Sequence[Passage]) -> bool:
        """Return whether `claim` has proper names, none of which the chat or a stored fact accounts for."""
        # A weekday may be a resolved relative date, and an acronym may be a paraphrase.
        names = [name for name in claim.proper_names if name.istitle() and not _WEEKDAY.fullmatch(name)]
        if not names or _is_translation(claim, sources) or any(map(self._is_known_name, names)):
            return False
        words = [word for source in reversed(sources) for word in source.content_words][:_MAX_EMBEDDED_WORDS]
        score = self._scorer.compute_best_score(" ".join(names), words)
        return score is not None and score < _MIN_NAME_SCORE

    def _is_unasserted(self, draft: FactDraft, claim: Passage) -> bool:
        """Return whether a speaker's real fact occurs in its messages only in questions or hypotheses."""
        messages = self.list_cited_messages(draft)
        is_story = "story" in (draft.frame, self._batch.frame)
        if is_story or draft.category in ("instruction", "decision") or draft.subject not in self._speakers:
            return False
        clauses = (Passage(c, self._languages) for m in messages for c in split_clauses(m.text))
        matching_clauses = [clause for clause in clauses if clause.stems & claim.stems]
        return (
            bool(matching_clauses)
            and not claim.find_pattern(patterns.HEDGE)
            and all(map(_is_unasserted_clause, matching_clauses))
        )


def _is_unasserted_clause(clause: Passage) -> bool:
    """Return whether `clause` is a hypothesis, or a question that presupposes nothing about its speaker."""
    if clause.find_pattern(patterns.HYPOTHESIS) or clause.find_pattern(patterns.SELF_QUESTION):
        return True
    is_interrogative = clause.find_pattern(patterns.QUESTION_START) or (
        is_question(clause.text) and clause.is_english and clause.has_cue("ask")
    )
    return bool(is_interrogative) and not clause.has_cue("me")
