"""Heuristics for whether a statement is stored, and for its duration and frame."""

import re

from memoryd.core.types import Duration, Frame, Role
from memoryd.learn.builtin.claims import Claim
from memoryd.learn.builtin.classifier import Classification
from memoryd.learn.builtin.dates import has_relative_date
from memoryd.learn.builtin.plans import has_future_date
from memoryd.learn.builtin.statements import Statement

# Upper limits on the chatter (small talk) score. The first applies to the word-only classifier.
_MAX_CHATTER_TO_EMBED = 0.9
_MAX_CHATTER_TO_STORE = 0.64
_MAX_CHATTER_TO_CORRECT = 0.7
_GROUP_CHAT_PENALTY = 0.28  # chats between people contain far more incidental self-reference
# Minimum story scores: when the other speaker is role-playing, and without that evidence.
_STORY_THRESHOLD_IN_ROLEPLAY = 0.15
_STORY_THRESHOLD = 0.45
# A relationship between the speaker and the character that is addressed.
_CHARACTER_RELATIONSHIP = re.compile(
    r"\b(?:you(?:['’]re| are) my|i(?:['’]?m| am) your|you and (?:i|me)(?=[.,!]| (?:are|were|got|have|live)\b)"
    r"|marr(?:y|ied|ying)(?: to)? you)\b",
    re.IGNORECASE,
)


def _compute_chatter_adjustment(statement: Statement, claim: Claim) -> float:
    """Return the amount to add to the chatter score of `claim` for the syntactic features of `statement`."""
    first_clause = statement.clauses[0].text
    has_named_subject = bool(claim.name_stems) or claim.has_cue("kin")
    has_date = has_relative_date(claim.text, claim.language) and not claim.has_cue("today")
    reference_match = claim.language.find_cue("dangling", first_clause)
    has_unresolved_reference = (
        reference_match is not None
        and len(claim.language.extract_stems(first_clause[: reference_match.start()])) < 2
    )
    is_impersonal = not statement.is_personal and not has_date
    features = [
        (0.45, claim.has_cue("musing") and not statement.question),
        (0.15, has_unresolved_reference and not has_named_subject and not statement.question),
        (0.15, len(first_clause.split()) > 20),
        (0.2, claim.has_cue("possession_only")),
        (0.4, claim.has_cue("possession_only") and claim.has_cue("kin") and len(claim.stems) < 2),
        (0.1, is_impersonal),
        (0.25, is_impersonal and not claim.subject and not claim.has_cue("vital")),
        (0.15, statement.line.message.role != Role.USER),
        (_GROUP_CHAT_PENALTY, statement.line.is_group_chat),
        (-0.15, has_named_subject),
        (-0.1, claim.has_cue("habit") or claim.has_cue("vital") or bool(claim.topics)),
        (-0.1, has_date),
        (-0.25, has_future_date(statement)),
    ]
    return sum(weight for weight, applies in features if applies)


def _has_correction_cue(claim: Claim) -> bool:
    return (
        bool(claim.old_value)
        or any(map(claim.has_cue_nearby, ("replace", "retraction")))
        or any(map(claim.has_cue, ("ended", "present", "adjust", "cancelled", "rescheduled")))
    )


def should_embed(statement: Statement, claim: Claim, word_classification: Classification) -> bool:
    if claim.language.code != "en" or _has_correction_cue(claim):
        return True
    adjustment = 0 if claim.has_cue("noun_phrase") else _compute_chatter_adjustment(statement, claim)
    return word_classification.chatter_score + adjustment < _MAX_CHATTER_TO_EMBED


def should_store(statement: Statement, claim: Claim) -> bool:
    classification = claim.classification
    if classification is None:
        is_informative = len(claim.stems) > 1 or any(len(stem) > 5 for stem in claim.stems) or claim.topics
        return bool((statement.is_personal or claim.has_cue("kin")) and is_informative)
    if classification.kind == "story" and claim.has_cue("noun_phrase"):
        return classification.chatter_score < _MAX_CHATTER_TO_STORE - _GROUP_CHAT_PENALTY
    chatter_score = classification.chatter_score + _compute_chatter_adjustment(statement, claim)
    return chatter_score < _MAX_CHATTER_TO_STORE and (statement.is_personal or not _is_fragment(claim))


def _is_fragment(claim: Claim) -> bool:
    """Return whether the impersonal `claim` is a bare phrase, such as "free parking"."""
    has_content = claim.subject or claim.topics or has_relative_date(claim.text, claim.language)
    return not (has_content or any(map(claim.has_cue, ("finite_verb", "vital", "past", "habit"))))


def can_be_correction(claim: Claim) -> bool:
    is_small_talk = claim.classification is not None and (
        claim.classification.chatter_score > _MAX_CHATTER_TO_CORRECT or claim.has_cue("musing")
    )
    return _has_correction_cue(claim) and not is_small_talk


def infer_duration(claim: Claim) -> Duration:
    kind = claim.classification.kind if claim.classification else "lasting"
    has_date = has_relative_date(claim.text, claim.language)
    is_past = claim.has_cue("past") and not claim.has_cue("future")
    if kind == "story":
        return "lasting"
    if (
        claim.has_cue("temporary")
        and not is_past
        and (kind != "event" or not has_date or claim.has_cue("until"))
    ):
        return "passing"
    if has_date and (
        is_past or claim.classification is None or (kind == "passing" and not claim.has_cue("today"))
    ):
        return "event"
    return "passing" if kind == "passing" else "event" if kind == "event" else "lasting"


def is_fictional_persona(statement: Statement, classification: Classification | None) -> bool:
    """Return whether the user tells a character something about themselves that is clearly fiction."""
    is_fiction = classification is not None and classification.story_score > _STORY_THRESHOLD
    return statement.line.may_be_in_character and statement.is_personal and is_fiction


def infer_frame(statement: Statement, classification: Classification | None, allow_inference: bool) -> Frame:
    roleplay = statement.line.roleplay
    if statement.line.may_be_in_character and _CHARACTER_RELATIONSHIP.search(statement.clauses[0].sentence):
        return "story"
    if classification is None or roleplay == "yes":
        return "real" if roleplay == "no" else "story"
    if roleplay == "perhaps":
        return "story" if classification.story_score > _STORY_THRESHOLD_IN_ROLEPLAY else "real"
    is_narration = classification.kind == "story" and (
        not statement.is_personal or classification.story_score > _STORY_THRESHOLD
    )
    return "story" if allow_inference and is_narration else "real"
