"""The schema. Times are seconds since the epoch, except in the public `message` table."""

from collections.abc import Iterable
from datetime import datetime, tzinfo
from typing import Annotated, Any

import sqlalchemy as sa
from pydantic import GetPydanticSchema
from sqlmodel import Field, SQLModel

from memoryd.core.dates.ranges import get_speaker_zone
from memoryd.core.types import (
    DEFAULT_CHAT,
    DEFAULT_SPACE,
    UNDATED_BEFORE,
    ExtractionState,
    MemoKind,
    MemoOrigin,
    MemoStatus,
    TurnState,
)
from memoryd.store.memo_data import MemoData
from memoryd.store.source_chat_data import SourceChatData

# SQLite numbers rows by itself only for a column declared INTEGER.
Id: Any = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
NEVER_REUSE_IDS = {"sqlite_autoincrement": True}
# For a JSON column with a TypedDict annotation: pydantic must copy keys that the TypedDict does not list.
_AS_PLAIN_DICT = GetPydanticSchema(lambda _, generate_schema: generate_schema(dict[str, Any]))


def _define_id_field() -> Any:
    return Field(default=None, primary_key=True, sa_type=Id)


def _define_json_field(default_factory: type) -> Any:
    return Field(default_factory=default_factory, sa_type=sa.JSON)


def _define_text_field(default: str | None, **column_options: Any) -> Any:
    return Field(default=None, sa_column=sa.Column(sa.Text, server_default=default, **column_options))


def get_table(model: type[SQLModel]) -> sa.Table:
    """Return the SQLAlchemy Core table of `model`, for bulk statements that need no ORM objects."""
    return SQLModel.metadata.tables[str(model.__tablename__)]


class MessageRow(SQLModel, table=True):
    """The public table. Any program may write to it, so its values must be validated."""

    __tablename__ = "message"
    __table_args__ = NEVER_REUSE_IDS

    id: int = _define_id_field()
    space: str | None = _define_text_field(DEFAULT_SPACE)
    chat: str | None = _define_text_field(DEFAULT_CHAT)
    role: str | None = _define_text_field(None)
    name: str | None = _define_text_field(None)
    content: str | None = _define_text_field(None)
    external_id: str | None = _define_text_field(None)
    created_at: str | None = _define_text_field(None)
    fact_processed: bool | None = Field(default=False, sa_column_kwargs={"server_default": sa.false()})
    audience: str | None = _define_text_field(None)  # a JSON array of character names; None means everyone


class MessageChange(SQLModel, table=True):
    """The change queue: filled by triggers on `message`, drained by ingestion.

    Unlike a cursor, it misses no late commit.
    """

    __tablename__ = "message_change"

    id: int = _define_id_field()
    message_id: int = Field(sa_type=Id, index=True)
    cleared: bool  # `fact_processed` was reset, which requests a new extraction
    at: float


class Space(SQLModel, table=True):
    name: str = Field(primary_key=True)
    # Incremented by every write under the space lock, so a reader of revision N has seen all earlier ones.
    revision: int = Field(default=0, sa_type=Id)
    # Replaced when text is erased or rows leave the space, which invalidates existing search indexes.
    epoch: str = ""
    created_at: float = 0.0
    frame: str = "auto"  # or "real" or "story"
    reads: list[str] = _define_json_field(list)  # other spaces that recall may also search
    prompt: dict[str, str] = _define_json_field(dict)  # system, scenario, card, persona, char, user
    parent: str | None = None  # the space that this one was forked from
    recorder: str | None = None  # the only integration that stores messages; others only inject
    consolidated_on: str | None = None  # local date of the last nightly consolidation
    profile_basis: str = ""  # fingerprint of the facts that the profile was built from
    served_at: float = 0.0  # time of the last lease, for fair scheduling
    lease_owner: str | None = None
    lease_until: float = 0.0
    identity: str | None = Field(
        default=None, index=True
    )  # spaces with one value share the user's real facts
    instructions: str | None = None  # what extraction should keep or omit; None uses the configured default


class Turn(SQLModel, table=True):
    """The parsed form of a `message` row, with the same id. It remains after that row is pruned."""

    __table_args__ = (
        sa.Index("turn_order", "space", "chat", "said_at", "id"),
        sa.Index("turn_revision", "space", "revision"),
        sa.Index("turn_digest", "space", "digest"),
        sa.Index("turn_external", "space", "external_id", "chat"),
        sa.Index("turn_work", "work", "space", "chat", "backlog", "said_at", "id"),
    )

    id: int = Field(primary_key=True, sa_type=Id, sa_column_kwargs={"autoincrement": False})
    space: str
    chat: str
    role: str
    name: str | None = None
    text: str  # without reasoning or injected memory; blank once retracted or erased
    digest: str  # hash_text(text)
    external_id: str | None = None
    said_at: float
    utc_offset: int | None = None  # minutes, when the message named a zone other than UTC
    arrived_at: float = 0.0
    state: str = TurnState.LIVE
    pruned: bool = False  # its `message` row was deleted without retracting it
    revision: int = Field(default=0, sa_type=Id)
    work: str = ExtractionState.PENDING
    backlog: bool = False  # old or imported; extracted after new messages
    extractor: str | None = None
    owes: str | None = None  # comma-separated memo kinds to rebuild; None means all kinds
    narrowed_audience: str | None = _define_text_field(None)  # a subset, set by the LLM or the user
    story_score: int | None = None  # evidence of role-play up to this turn; set by extraction
    attempts: int = 0
    problem: str | None = None
    audience: str | None = _define_text_field(None)  # a JSON array of character names; None means everyone

    @property
    def witnesses(self) -> str | None:
        """The audience that applies to this turn."""
        return self.narrowed_audience or self.audience

    def owes_kind(self, kind: MemoKind) -> bool:
        """Return whether the next extraction of this turn must produce memos of `kind`."""
        return not self.owes or kind in self.owes.split(",")

    def add_owed_kinds(self, kinds: Iterable[str]) -> None:
        """Add `kinds` to `owes`, unless the turn still awaits an extraction of all kinds."""
        if self.owes or self.work == ExtractionState.DONE:
            self.owes = ",".join(sorted({*kinds, *(self.owes or "").split(",")} - {""}))

    def get_local_time(self, default_zone: tzinfo) -> datetime | None:
        """Return `said_at` in the message's time zone, or else in `default_zone`; None if it is undated."""
        speaker_zone = get_speaker_zone(self.utc_offset, default_zone)
        return datetime.fromtimestamp(self.said_at, speaker_zone) if self.said_at >= UNDATED_BEFORE else None


class Memo(SQLModel, table=True):
    """A derived or user-written record: a fact, lore, a summary, the recap or a profile line."""

    __table_args__ = (
        sa.Index("memo_listing", "space", "kind", "status", "said_at"),
        sa.Index("memo_revision", "space", "revision"),
        sa.Index("memo_subject", "space", "kind", "subject_key"),
        sa.Index("memo_unreviewed", "space", "reviewed"),
        NEVER_REUSE_IDS,
    )

    id: int = _define_id_field()
    space: str
    kind: str
    text: str
    subject: str = ""  # whom a fact is about; a lore entry's title; a summary's chat
    subject_key: str = ""  # the subject in lower case, set by the store
    frame: str = "real"
    origin: str = MemoOrigin.LLM
    pinned: bool = False
    # Excluded from the profile and from the other spaces of the identity.
    private: bool = Field(default=False, sa_column_kwargs={"server_default": sa.false()})
    audience: str | None = _define_text_field(None)  # who knows it; see `store.memos.audiences`
    said_at: float  # the time of its latest source message
    said_in: int = Field(default=0, sa_type=Id)  # that message's id; breaks ties in `said_at`
    users_word: bool = False  # stated or written by the user, not by a model
    created_at: float = 0.0
    expires_at: float | None = None
    data: Annotated[MemoData, _AS_PLAIN_DICT] = _define_json_field(dict)
    reviewed: bool = False  # processed by consolidation
    run_id: int | None = Field(default=None, sa_type=Id, index=True)  # the run that created it
    ended: str | None = None  # a RetirementReason; if set, the memo no longer counts as evidence
    ended_run_id: int | None = Field(default=None, sa_type=Id, index=True)
    # The following fields are computed from `ended`, the links and the timestamps by `resolve_statuses`.
    status: str = MemoStatus.CURRENT
    successor_id: int | None = Field(default=None, sa_type=Id, index=True)
    retired_at: float | None = None
    reason: str | None = None
    revision: int = Field(default=0, sa_type=Id)

    @property
    def is_user_controlled(self) -> bool:
        """Whether the user wrote, edited or pinned this memo."""
        return self.origin == MemoOrigin.USER or self.pinned

    @property
    def is_regenerable(self) -> bool:
        """Whether a new extraction of its source messages replaces this memo."""
        is_extracted = self.origin in (MemoOrigin.LLM, MemoOrigin.BUILTIN)
        return is_extracted and not (
            self.pinned or self.data.get("has_user_audience") or "restored_at" in self.data
        )


class Evidence(SQLModel, table=True):
    memo_id: int = Field(primary_key=True, sa_type=Id)
    turn_id: int = Field(primary_key=True, sa_type=Id, index=True)


class Link(SQLModel, table=True):
    id: int = _define_id_field()
    memo_id: int = Field(sa_type=Id, index=True)
    other_id: int = Field(sa_type=Id, index=True)
    relation: str
    run_id: int | None = Field(default=None, sa_type=Id, index=True)


class Vectors(SQLModel, table=True):
    """The embedding of one turn or memo: a row of int8 for each chunk of its text."""

    __table_args__ = (
        sa.Index("vectors_revision", "space", "revision"),
        sa.Index("vectors_waiting", "model", "of", "item_id"),
    )

    of: str = Field(primary_key=True)  # "turn" or "memo"
    item_id: int = Field(primary_key=True, sa_type=Id)
    space: str
    # Both are null until the item is embedded, and are reset when its text changes.
    model: str | None = None
    data: bytes | None = None
    revision: int = Field(default=0, sa_type=Id)


class Run(SQLModel, table=True):
    """One consolidation of one space. Its memos and links store its id, by which undo finds them."""

    __table_args__ = NEVER_REUSE_IDS

    id: int = _define_id_field()
    space: str = Field(index=True)
    at: float
    nightly: bool = False
    changes: list[dict[str, Any]] = _define_json_field(list)  # {action, id, other_id}: no text to erase
    undone: bool = False


class ForgetMark(SQLModel, table=True):
    """A tombstone: the keyed hash of a forgotten text."""

    __tablename__ = "forget_mark"

    space: str = Field(primary_key=True)
    key: str = Field(primary_key=True)
    digest: str = Field(primary_key=True)
    at: float


class Injection(SQLModel, table=True):
    """The items injected into a recent prompt. It stores ids and no text, so forgetting need not erase it."""

    id: int = _define_id_field()
    space: str = Field(index=True)
    at: float
    route: str
    record: dict[str, Any] = _define_json_field(dict)


class Usage(SQLModel, table=True):
    day: str = Field(primary_key=True)
    job: str = Field(primary_key=True)
    calls: int = 0
    prompt_tokens: int = Field(default=0, sa_type=Id)
    completion_tokens: int = Field(default=0, sa_type=Id)


class Token(SQLModel, table=True):
    name: str = Field(primary_key=True)
    digest: str = Field(unique=True)
    spaces: list[str] = _define_json_field(list)
    prefix: str | None = None
    created_at: float


class SourceChat(SQLModel, table=True):
    """Maps a source's chat to a stored chat, and records the state of the source at the last read."""

    __tablename__ = "source_chat"

    source: str = Field(primary_key=True)
    key: str = Field(primary_key=True)
    space: str = Field(index=True)
    chat: str
    data: Annotated[SourceChatData, _AS_PLAIN_DICT] = _define_json_field(dict)  # never message text


class State(SQLModel, table=True):
    """Installation-wide key-value entries shared between processes, such as active problems."""

    key: str = Field(primary_key=True)
    value: Any = Field(default=None, sa_type=sa.JSON)
