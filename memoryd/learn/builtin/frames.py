"""Judgement of whether a chat is role-play, for both extractors.

Each message raises or lowers the story score that the previous one left. The score is stored on the turn, so
it carries across batches, sessions and restarts.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache
from typing import NamedTuple

from memoryd.core.text import fold_characters
from memoryd.core.types import ESTABLISHED_STORY_SCORE, Role
from memoryd.learn.builtin.language import detect_language
from memoryd.learn.builtin.narration import Narration, classify_narration, remove_speech
from memoryd.learn.protocol import ExtractionBatch, ExtractionMessage

OUT_OF_CHARACTER = re.compile(r"\(\(.{1,500}?\)\)|[(\[]ooc\b[^)\]]{0,500}[)\]]", re.IGNORECASE)
MAX_ANALYZED_CHARS = 6_000  # longer text is not analyzed, but stays searchable
STORY_SCORE = 3  # from this score, the built-in extractor treats a message as fiction

_MIN_SCORE, _MAX_SCORE = -4, 9
_SESSION_GAP = timedelta(hours=6)
# Subjects and spellings of a person who writes about their own day.
_EVERYDAY_CUE = re.compile(
    r"\b(?:today|tomorrow|yesterday|(?:this|last|next) (?:morning|week|month|year)|weekend|(?:mon|tues|"
    r"wednes|thurs|fri|satur|sun)day|(?:at|from|after|to|for) work|work was|my (?:boss|job|shift|manager|"
    r"landlord|therapist|doctor|dentist|flat|apartment|phone|car|commute|mum|mom|dad|boyfriend|girlfriend)|"
    r"coworkers?|colleagues?|appointment|interview|exams?|deadline|groceries|allergic|\d+ ?(?:am|pm|mins?)|"
    r"im|ive|cant|dont|didnt|lol|lmao|btw|tbh|pls|ugh|omg|idk)\b"
)
# Reality cues that a character may equally say.
_AMBIGUOUS_REALITY_CUES = frozenset(("seriously", "for real", "in reality"))


class _Evidence(NamedTuple):
    narration: Narration
    everyday_count: int  # distinct everyday cues outside speech, up to 2
    starts_story: bool
    leaves_story: bool
    has_aside: bool  # an out-of-character remark in brackets


@lru_cache(256)
def _find_evidence(text: str) -> _Evidence:
    text, aside_count = OUT_OF_CHARACTER.subn("\n", text)
    language, unquoted_text = detect_language(text, ()), fold_characters(remove_speech(text))
    reality_cues = {cue[0] for cue in language.get_pattern("reality").finditer(unquoted_text)}
    return _Evidence(
        classify_narration(text),
        min(2, len(reality_cues.union(_EVERYDAY_CUE.findall(unquoted_text)))),
        language.has_cue("play", unquoted_text),
        bool(reality_cues - _AMBIGUOUS_REALITY_CUES),
        bool(aside_count),
    )


def _get_evidence(message: ExtractionMessage) -> _Evidence:
    return _find_evidence(message.text[:MAX_ANALYZED_CHARS])


def _score_user_message(score: int, evidence: _Evidence) -> int:
    is_established = score >= ESTABLISHED_STORY_SCORE
    if evidence.leaves_story:
        return min(score, 0)
    if evidence.starts_story:
        return _MAX_SCORE
    if evidence.narration == Narration.SCENE and (score > 0 or not evidence.everyday_count):
        return max(score, 0) + 4
    if evidence.narration and is_established:
        return score + 1
    if evidence.everyday_count:
        return score - 2 * evidence.everyday_count
    if evidence.narration:  # gestures alone never establish a story
        return min(score + (STORY_SCORE if score >= 0 else 1), ESTABLISHED_STORY_SCORE - 1)
    return score


def _score_reply(score: int, evidence: _Evidence, is_character: bool) -> int:
    """Return the score after an assistant's message. A character may narrate in any chat."""
    if evidence.narration == Narration.SCENE and score >= STORY_SCORE:
        return score + 1
    if evidence.narration:
        return max(score, 1) if score >= 0 else score
    # A plain reply shows that the user's narration was no role-play, unless a named character gives it.
    is_undecided = 0 < score < (STORY_SCORE if is_character else ESTABLISHED_STORY_SCORE)
    return max(0, score - 2) if is_undecided else score


def is_character_message(message: ExtractionMessage) -> bool:
    return message.role == Role.ASSISTANT and message.speaker != "Assistant"


def _starts_session(previous: ExtractionMessage, message: ExtractionMessage) -> bool:
    return bool(
        previous.timestamp and message.timestamp and message.timestamp - previous.timestamp > _SESSION_GAP
    )


def _compute_score(chat: Sequence[ExtractionMessage], index: int, score: int) -> int:
    message, evidence = chat[index], _get_evidence(chat[index])
    if index and _starts_session(chat[index - 1], message):
        # A story continues in a new session if the exchange that opens it, or else the last one, narrates.
        exchange = chat[index : index + 2] if index + 1 < len(chat) else chat[index - 1 :]
        has_character = any(map(is_character_message, exchange))
        if not has_character and not any(_get_evidence(other).narration for other in exchange):
            score = min(score, 0)
    if message.role == Role.NARRATOR:
        return _MAX_SCORE
    if message.role == Role.USER:
        score = _score_user_message(score, evidence)
    else:
        score = _score_reply(score, evidence, is_character_message(message))
    return max(_MIN_SCORE, min(_MAX_SCORE, score))


def add_story_scores(chat: Sequence[ExtractionMessage]) -> list[ExtractionMessage]:
    """Return the consecutive messages `chat` with a `story_score` on each one that lacks it."""
    scores: list[int] = []
    for index, message in enumerate(chat):
        stored_score = message.story_score
        scores.append(
            _compute_score(chat, index, scores[-1] if scores else 0) if stored_score is None else stored_score
        )
    # The undecided opening of a scene belongs to the story that it turns into.
    is_before_story = False
    for index in reversed(range(len(chat))):
        evidence = _get_evidence(chat[index])
        if scores[index] >= ESTABLISHED_STORY_SCORE:
            is_before_story = not evidence.starts_story
        elif scores[index] <= 0 or (chat[index].role == Role.USER and evidence.everyday_count):
            is_before_story = False
        elif is_before_story and chat[index].story_score is None:
            scores[index] = max(scores[index], STORY_SCORE)
        if index and _starts_session(chat[index - 1], chat[index]):
            is_before_story = False
    return [replace(message, story_score=score) for message, score in zip(chat, scores, strict=True)]


def has_narration(message: ExtractionMessage) -> bool:
    return bool(_get_evidence(message).narration)


def has_everyday_cue(message: ExtractionMessage) -> bool:
    return bool(_get_evidence(message).everyday_count)


def is_about_real_life(message: ExtractionMessage) -> bool:
    """Return whether `message` says so, as "irl" does."""
    return _get_evidence(message).leaves_story


def _is_certain_fiction(message: ExtractionMessage) -> bool:
    """Return whether no part of `message` can be about real life, whatever an extractor proposes."""
    evidence = _get_evidence(message)
    return (
        (message.story_score or 0) >= ESTABLISHED_STORY_SCORE
        and not (evidence.has_aside or evidence.starts_story)
        and (bool(evidence.narration) or not evidence.everyday_count)
    )


def list_fictional_ids(batch: ExtractionBatch) -> set[int]:
    """Return the ids of the messages of `batch` from which no real fact may be stored."""
    return {
        message.id
        for message in batch.messages
        if batch.frame == "story" or (batch.frame == "auto" and _is_certain_fiction(message))
    }
