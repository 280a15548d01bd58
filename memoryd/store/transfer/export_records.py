"""The record types of an export, described in docs/backup.md. A change requires a new `EXPORT_VERSION`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, model_validator

from memoryd.core import limits
from memoryd.core.audience import encode_audience, parse_audience
from memoryd.core.text import sanitize_text
from memoryd.core.types import (
    EndUserField,
    ExtractionState,
    Frame,
    LinkRelation,
    MemoKind,
    MemoOrigin,
    MemoStatus,
    RetirementReason,
    Role,
    TurnState,
)
from memoryd.store.memo_data import FactData

EXPORT_VERSION = 2
_FACT_DATA_ADAPTER = TypeAdapter(FactData)

Text = Annotated[str, AfterValidator(sanitize_text)]
Name = Annotated[Text, Field(max_length=limits.NAME_CHARS)]
Label = Annotated[Name, Field(min_length=1)]
Audience = Annotated[str, AfterValidator(lambda text: encode_audience(parse_audience(text)))]
Id = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Timestamp = Annotated[float, Field(gt=-62_135_596_800, lt=253_402_300_800)]  # the range of `datetime`


class _BaseRecord(BaseModel):
    model_config = ConfigDict(from_attributes=True, extra="forbid", use_enum_values=True)


class HeaderRecord(_BaseRecord):
    type: Literal["memoryd-export"] = "memoryd-export"
    version: int
    exported_at: Timestamp
    state: dict[Text, Any] = {}


class ExportedFork(_BaseRecord):
    """The fields of a `ForkState`."""

    parent: Label
    parent_chat: Text
    chat: Text
    until: float
    waiting: int = 0
    queued: bool = False


class SpaceRecord(_BaseRecord):
    """Starts a space. All records up to the next `SpaceRecord` belong to it."""

    type: Literal["space"] = "space"
    name: Label
    created_at: Timestamp
    frame: Literal["auto", "real", "story"]
    reads: list[Label]
    prompt: dict[Text, Text]
    parent: Label | None = None
    recorder: Name | None = None
    identity: Label | None = None
    instructions: Annotated[Text, Field(max_length=limits.INSTRUCTIONS_CHARS)] | None = None
    consolidated_on: Name | None = None
    profile_current: bool = False  # the profile is up to date with the facts
    fork: ExportedFork | None = None  # set while the branch awaits its parent's extraction
    ignore_fields: list[EndUserField] | None = None


class MessageRecord(_BaseRecord):
    type: Literal["message"] = "message"
    id: Id
    chat: Label
    role: Role
    name: Name | None = None
    text: Annotated[Text, Field(max_length=limits.MESSAGE_CHARS)]
    content: Text | None = None  # `message.content`, if it differs from `text`
    external_id: Name | None = None
    audience: Audience | None = None
    narrowed_audience: Audience | None = None
    said_at: Timestamp
    created_at: Text | None = None  # `message.created_at`, unparsed
    utc_offset: Annotated[int, Field(gt=-1440, lt=1440)] | None = None
    arrived_at: Timestamp
    state: TurnState
    pruned: bool
    work: ExtractionState
    backlog: bool
    extractor: Name | None = None
    owes: Name | None = None
    story_score: Annotated[int, Field(ge=-100, le=100)] | None = None
    problem: Text | None = None


class MemoRecord(_BaseRecord):
    type: Literal["memo"] = "memo"
    id: Id
    kind: MemoKind
    text: Text
    subject: Text
    frame: Frame
    origin: MemoOrigin
    pinned: bool
    private: bool = False
    audience: Audience | None = None
    sources: list[Id] = []
    said_at: Timestamp
    said_in: Id
    users_word: bool
    created_at: Timestamp
    expires_at: Timestamp | None = None
    data: dict[str, Any]
    reviewed: bool
    run_id: Id | None = None
    ended: RetirementReason | None = None
    ended_run_id: Id | None = None
    status: MemoStatus
    successor_id: Id | None = None
    retired_at: Timestamp | None = None
    reason: Text | None = None

    @model_validator(mode="after")
    def validate_fact_data(self) -> MemoRecord:
        if self.kind == MemoKind.FACT:
            _FACT_DATA_ADAPTER.validate_python(self.data, strict=True)
        return self


class LinkRecord(_BaseRecord):
    type: Literal["link"] = "link"
    memo_id: Id
    other_id: Id
    relation: LinkRelation
    run_id: Id | None = None


class RunChangeRecord(_BaseRecord):
    action: Name
    id: Id | None = None
    other_id: Id | None = None


class RunRecord(_BaseRecord):
    type: Literal["run"] = "run"
    id: Id
    at: Timestamp
    nightly: bool
    undone: bool
    changes: list[RunChangeRecord]


class TombstoneRecord(_BaseRecord):
    type: Literal["mark"] = "mark"
    key: Label
    digest: Label
    at: Timestamp


class SourceChatRecord(_BaseRecord):
    type: Literal["source"] = "source"
    source: Text
    key: Text
    chat: Name
    data: dict[str, Any]


class EndRecord(_BaseRecord):
    type: Literal["end"] = "end"
    lines: int  # the number of preceding records


ExportRecord = (
    HeaderRecord
    | SpaceRecord
    | MessageRecord
    | RunRecord
    | MemoRecord
    | LinkRecord
    | SourceChatRecord
    | TombstoneRecord
    | EndRecord
)
# The order within a space. A record depends only on earlier records.
RECORD_ORDER = (
    SpaceRecord,
    MessageRecord,
    RunRecord,
    MemoRecord,
    LinkRecord,
    SourceChatRecord,
    TombstoneRecord,
)
