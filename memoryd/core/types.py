"""Enums, constants and value types shared by all layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, get_args

DEFAULT_SPACE = "default"
DEFAULT_CHAT = "main"

# Undated history gets timestamps early in 1970, so that every dated message is later.
UNDATED_BEFORE = 100_000_000.0

Json = dict[str, Any]  # a parsed JSON object

Frame = Literal["real", "story"]
# From this `Turn.story_score`, a chat counts as role-play in prompts and for an LLM's proposals.
ESTABLISHED_STORY_SCORE = 5
# A "lasting" fact is valid until superseded, and so is an "ongoing" one (a goal, a project or a state of
# months). A "passing" fact expires, and an "event" stays true of its date.
Duration = Literal["lasting", "ongoing", "passing", "event"]
# A "constraint" bears on safety, an "instruction" applies to every reply, and a "decision" was settled with
# the assistant. A fact without a category is biography.
FactCategory = Literal["constraint", "instruction", "decision"]
CONSTRAINT_CATEGORIES: tuple[FactCategory, ...] = ("constraint", "instruction")  # always in the stable block
DatePrecision = Literal["day", "week", "month"]
Recurrence = Literal["weekly", "yearly"]
# The fields of a chat request that identify its end user, in order of precedence.
EndUserField = Literal["safety_identifier", "user", "metadata.user_id"]
END_USER_FIELDS: tuple[EndUserField, ...] = get_args(EndUserField)


class Role(StrEnum):
    USER = "user"
    ASSISTANT = "assistant"
    NARRATOR = "narrator"
    SYSTEM = "system"
    TOOL = "tool"


class TurnState(StrEnum):
    LIVE = "live"  # the only state that is searched and learned from
    COPY = "copy"  # the same message is live in another chat of the space
    IGNORED = "ignored"  # a system prompt, tool output or nothing but reasoning
    UNREADABLE = "unreadable"
    RETRACTED = "retracted"
    ERASED = "erased"


class ExtractionState(StrEnum):
    PENDING = "pending"
    HELD = "held"  # imported history; sent to an LLM only after the user approves an estimate
    DONE = "done"
    FAILED = "failed"


class MemoKind(StrEnum):
    FACT = "fact"
    LORE = "lore"  # one entry per subject; a learned one is composed from its notes
    LORE_NOTE = "lore_note"
    LOREBOOK = "lorebook"  # an imported file's fields other than its entries
    SUMMARY = "summary"
    RECAP = "recap"
    PROFILE = "profile"  # one line of the profile


class MemoOrigin(StrEnum):
    USER = "user"  # written, edited or imported by the user: no job rewrites it
    AGENT = "agent"  # written by a model through a tool call
    LLM = "llm"
    BUILTIN = "builtin"


class MemoStatus(StrEnum):
    CURRENT = "current"
    SUPERSEDED = "superseded"
    MERGED = "merged"
    EXPIRED = "expired"
    WITHDRAWN = "withdrawn"
    ERASED = "erased"  # an empty row that keeps successor chains connected


class RetirementReason(StrEnum):
    EXPIRED = "expired"
    WITHDRAWN = "withdrawn"  # its sources changed
    DISMISSED = "dismissed"  # withdrawn manually, so it must not be extracted again
    ERASED = "erased"


class LinkRelation(StrEnum):
    CONFLICTS = "conflicts"  # mutually exclusive; the timestamps decide which is current
    DOUBTFUL = "doubtful"  # possibly exclusive; both stay current and are shown together
    SETTLED = "settled"  # the user decided between them, so no job links them again
    SAME = "same"  # `memo` repeats `other`
    FOLDED = "folded"  # `memo` was condensed into `other`
    CITED = "cited"  # `memo` is a fact that the profile line `other` cites


@dataclass(frozen=True, slots=True)
class Message:
    """An incoming message. `created_at` defaults to the time at which it is stored."""

    role: str
    content: str
    name: str | None = None
    created_at: datetime | None = None
    external_id: str | None = None
    audience: Sequence[str] | None = None  # the characters who witnessed it; None means everyone
