"""The extractor protocol and its input and output types.

Extractors only propose; the caller validates and stores.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time
from typing import Literal, Protocol

from memoryd.core.types import DatePrecision, Duration, FactCategory, Frame, MemoOrigin, Recurrence

# The subject of facts about a user who has no name.
UNNAMED_USER = "User"
MAX_NOTE_CHARS = 600  # a longer `LoreDraft.text` is truncated


@dataclass(frozen=True, slots=True)
class ExtractionMessage:
    """A message, or a chunk of a long one, with secrets redacted."""

    id: int
    role: str  # user, assistant or narrator
    speaker: str  # its name, or "User", "Assistant" or "Narrator"
    text: str
    timestamp: datetime | None  # in the speaker's time zone; None if undated
    story_score: int | None = None  # see `builtin.frames`


@dataclass(frozen=True, slots=True)
class StoredFact:
    """A stored fact."""

    id: int
    text: str
    subject: str
    frame: Frame
    duration: Duration
    timestamp: datetime | None
    pinned: bool = False
    is_life_event: bool = False  # a birth, a move or the like; set only for `build_profile`
    is_constraint: bool = False

    def get_sort_key(self) -> tuple[float, int]:
        return self.timestamp.timestamp() if self.timestamp else 0, self.id


# For each text, the space's nearest current facts with their cosine similarity, best first.
RelatedFactSearch = Callable[[Sequence[str], int], list[list[tuple[StoredFact, float]]]]


@dataclass(frozen=True)
class ExtractionBatch:
    """Consecutive messages of one chat."""

    messages: Sequence[ExtractionMessage]
    context: Sequence[ExtractionMessage]  # preceding messages; nothing is extracted from them
    frame: Literal["auto", "real", "story"]  # the space's frame setting
    speakers: frozenset[str]  # the space's regular speakers
    lore_titles: Sequence[str]  # existing entries that these messages mention
    related: RelatedFactSearch
    earlier: Sequence[ExtractionMessage] = ()  # a longer context, which only lore may quote and cite
    characters: Sequence[str] = ()  # who can hear `messages`
    absent: Sequence[str] = ()  # those of `characters` who did not hear the preceding message
    instructions: str = ""  # what the user wants remembered or omitted

    @classmethod
    def from_text(cls, text: str) -> ExtractionBatch:
        """Build a batch of one undated user message, without context or stored facts."""
        return cls(
            [ExtractionMessage(0, "user", UNNAMED_USER, text, None)],
            [],
            "auto",
            frozenset(),
            [],
            lambda texts, _: [[] for _ in texts],
        )


@dataclass(eq=False)
class FactDraft:
    text: str
    subject: str
    frame: Frame
    source_ids: list[int]  # ExtractionMessage.id
    duration: Duration = "lasting"
    day: date | None = None  # an event's date or a state's end; the first day of a week or month
    precision: DatePrecision = "day"
    time_of_day: time | None = None
    recurrence: Recurrence | None = None
    is_planned: bool = False  # an event that has not happened; a later `day` implies it
    category: FactCategory | None = None
    cues: list[str] = field(default_factory=list)  # situations in which the fact matters
    conflicts: list[StoredFact | FactDraft] = field(default_factory=list)  # contradicting facts
    duplicates: list[StoredFact | FactDraft] = field(default_factory=list)  # equivalent facts
    doubts: list[StoredFact | FactDraft] = field(default_factory=list)  # facts that it may make outdated


@dataclass
class LoreDraft:
    """A proposed lore note about one subject. Notes with the same title form one entry."""

    title: str
    keys: list[str]
    text: str
    frame: Frame
    source_ids: list[int]


@dataclass
class ExtractionResult:
    facts: list[FactDraft] = field(default_factory=list)
    lore: list[LoreDraft] = field(default_factory=list)
    summary: str = ""
    witnesses: dict[int, list[str]] = field(default_factory=dict)  # by message id, if not all `characters`


@dataclass(frozen=True, slots=True)
class ReviewDecision:
    """The relation of two facts.

    "same" merges `fact` into `other`. "conflicts" is a contradiction, and "doubtful" a possible one.
    """

    fact: StoredFact
    other: StoredFact
    relation: Literal["same", "conflicts", "doubtful"]


@dataclass(frozen=True, slots=True)
class ProfileLine:
    text: str
    fact_ids: Sequence[int]  # StoredFact.id


@dataclass(frozen=True, slots=True)
class Recap:
    text: str
    threads: Sequence[str] = ()


class Extractor(Protocol):
    origin: MemoOrigin

    @property
    def batch_tokens(self) -> int:
        """The maximum tokens of chat text per `extract_batch` call."""

    def extract_batch(self, batch: ExtractionBatch) -> ExtractionResult: ...

    def review_pairs(self, pairs: Sequence[tuple[StoredFact, StoredFact, float]]) -> list[ReviewDecision]:
        """Classify `pairs` of similar facts (with their cosine) that share a subject and a frame."""

    def build_profile(self, facts: Sequence[StoredFact], token_budget: int) -> list[ProfileLine]:
        """Build profile lines within `token_budget` from the current real `facts`, ordered oldest first."""

    def condense_notes(self, title: str, notes: Sequence[str], token_budget: int) -> str:
        """Merge `notes`, ordered oldest first, into one lore text within `token_budget`."""

    def build_recap(self, previous_recap: Recap | None, summaries: Sequence[str], token_budget: int) -> Recap:
        """Build a recap from `previous_recap` and the dated `summaries` that follow it."""
