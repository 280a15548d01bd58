"""Linking of a new fact to the facts that it duplicates or supersedes.

Also removes old values from the new fact's text.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from memoryd.learn.builtin.claims import Claim
from memoryd.learn.builtin.relations import LinkType, classify_relation, compute_similarity
from memoryd.learn.builtin.statements import Statement, format_fact, strip_attribution
from memoryd.learn.protocol import FactDraft, StoredFact

_MAX_SUPERSEDED, _MAX_DOUBTS = 2, 2

AnyFact = StoredFact | FactDraft


@dataclass(eq=False)
class FactCandidate:
    statement: Statement
    claim: Claim
    draft: FactDraft
    should_store: bool  # if False, it is stored only if it is linked to a fact

    @property
    def sentence(self) -> str:
        return self.statement.clauses[0].sentence

    def add_conflict(self, other: AnyFact) -> None:
        if other not in self.draft.conflicts:
            self.draft.conflicts.append(other)
        if other.duration in ("lasting", "ongoing"):  # otherwise no value would remain after it expires
            self.draft.duration = "lasting"


def compare_facts(new: AnyFact, new_claim: Claim, old: AnyFact, old_claim: Claim) -> LinkType | None:
    """Return the relation of the fact `new` to the earlier fact `old`, given their durations."""
    link_type = classify_relation(new_claim, old_claim)
    if link_type is None or link_type == "same":
        is_repeatable = old.duration == new.duration in ("lasting", "ongoing")
        return link_type if is_repeatable or old.text == new.text else None
    if link_type == "doubtful" and (old.duration == "passing" or not old_claim.is_personal):
        return None  # not worth a question to the user
    is_explicit = new_claim.has_cue("replace") or new_claim.has_cue("ended")
    if (
        new.duration == "passing"
        and old.duration != "passing"
        and (new_claim.has_cue("temporary") or not is_explicit)
    ):
        return None
    # A past event stays true, unless it set an attribute that has now changed.
    is_past_event = old.duration == "event" and old_claim.has_cue("past")
    return None if is_past_event and not old_claim.topics & new_claim.topics else link_type


def link_candidate(candidate: FactCandidate, others: Mapping[AnyFact, Claim]) -> None:
    """Record in the draft of `candidate` which of `others` it duplicates, supersedes or may supersede."""
    draft, timestamp = candidate.draft, candidate.statement.line.message.timestamp
    is_planned = bool(draft.duration == "event" and draft.day and timestamp and draft.day > timestamp.date())
    is_planned = is_planned and not candidate.claim.has_cue("this_period")
    for other, claim in sorted(
        others.items(), key=lambda entry: -compute_similarity(candidate.claim, entry[1])
    ):
        # An import of old chats may bring the value that a stored fact has already corrected.
        is_older = (
            isinstance(other, StoredFact)
            and other.timestamp is not None
            and (timestamp is None or timestamp < other.timestamp)
        )
        candidate_pair, other_pair = (draft, candidate.claim), (other, claim)
        link_type = (
            compare_facts(*other_pair, *candidate_pair)
            if is_older
            else compare_facts(*candidate_pair, *other_pair)
        )
        if link_type == "same":
            draft.duplicates.append(other)
        elif link_type == "conflicts" and not (is_planned and other.duration == "lasting"):
            if len(draft.conflicts) < _MAX_SUPERSEDED:
                candidate.add_conflict(other)
        elif link_type and len(draft.doubts) < _MAX_DOUBTS:
            draft.doubts.append(other)


def _states_new_value(candidate: FactCandidate, ending_candidates: Sequence[FactCandidate]) -> bool:
    claim = candidate.claim
    if candidate in ending_candidates or claim.is_negated:
        return False
    # For example, the second clause of "sold the Canon and went Sony".
    follows_ending = any(e.draft.conflicts and e.sentence == candidate.sentence for e in ending_candidates)
    has_cue = claim.has_cue("present") or claim.has_cue("replace")
    return bool(
        candidate.draft.conflicts
        or has_cue
        or claim.topics
        or (follows_ending and (claim.name_stems or claim.category not in (None, "work")))
    )


def drop_old_values(message_candidates: Sequence[FactCandidate]) -> list[FactCandidate]:
    """Return `message_candidates` without statements of an old value, if one states the new value."""
    ending_candidates = [
        c
        for c in message_candidates
        if (c.claim.has_cue("ended") or c.claim.has_cue("disowning")) and not c.claim.old_value
    ]
    new_value_candidates = [
        candidate for candidate in message_candidates if _states_new_value(candidate, ending_candidates)
    ]
    if not new_value_candidates:
        return list(message_candidates)
    successor = max(
        new_value_candidates, key=lambda c: (bool(c.draft.conflicts), c.should_store, bool(c.claim.topics))
    )
    for old in (old for ending in ending_candidates for old in ending.draft.conflicts):
        successor.add_conflict(old)
    statement, extract_stems = successor.statement, successor.claim.language.extract_stems
    old_stems = extract_stems(" ".join(strip_attribution(old.text) for old in successor.draft.conflicts))
    old_stems -= extract_stems(statement.clauses[0].text)
    if old_stems:
        statement.clauses = [
            clause for clause in statement.clauses if not old_stems & extract_stems(clause.text)
        ]
        successor.draft.text = format_fact(statement, successor.draft.duration)

    def states_old_value(other: FactCandidate) -> bool:
        if other in ending_candidates:
            return bool(
                successor.draft.conflicts
                or other.claim.has_cue("used_to")
                or other.claim.topics & successor.claim.topics
            )
        shared_stems = old_stems & (
            other.claim.stems if other.claim.has_cue("past") else other.claim.name_stems
        )
        return (
            bool(shared_stems)
            and other is not successor
            and set(other.draft.conflicts) <= set(successor.draft.conflicts)
        )

    return [candidate for candidate in message_candidates if not states_old_value(candidate)]
