"""Routes that read and edit facts and the profile."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel

from memoryd.core.parsing import parse_as_of
from memoryd.core.types import FactCategory, Frame, MemoOrigin
from memoryd.server.auth import AccessDep, MemoryDep
from memoryd.server.validation import RequestBody
from memoryd.services.views import ConflictView, MemoDetail, MemoView, ProfileView, WithdrawalView

router = APIRouter(tags=["facts"])

CountQuery = Annotated[int, Query(ge=0, lt=2**31)]


class FactList(BaseModel):
    facts: list[MemoView]


class SpaceBody(RequestBody):
    space: str | None = None


class NewProfileLine(SpaceBody):
    text: str


class OriginBody(SpaceBody):
    origin: Literal["user", "agent"] = "user"


class WithdrawBody(OriginBody):
    with_replaced: bool = False


class NewFact(NewProfileLine, OriginBody):
    subject: str | None = None
    frame: Frame = "real"
    pinned: bool = False
    private: bool = False
    category: FactCategory | None = None


class MemoChange(SpaceBody):
    text: str | None = None
    pinned: bool | None = None
    private: bool | None = None
    category: FactCategory | None = None  # null clears it; omit the field to keep it
    audience: list[str] | None = None  # null means everyone; omit the field to keep it


class ConflictList(BaseModel):
    conflicts: list[ConflictView]


class SettleBody(SpaceBody):
    other_id: int
    keep_both: bool = False


@router.get("/v1/facts")
def list_facts(
    memory: MemoryDep,
    access: AccessDep,
    space: str | None = None,
    history: Annotated[bool, Query(alias="all")] = False,
    as_of: str | None = None,
    limit: CountQuery = 0,
    offset: CountQuery = 0,
) -> FactList:
    """Current facts, newest first. `all` adds the retired; `as_of` gives what was believed then."""
    space = access.authorize_space(space)
    memory.ingestion.ingest_before_read()
    as_of_time = parse_as_of(as_of, memory.settings.zone)
    return FactList(facts=memory.queries.list_facts(space, history, as_of_time, limit or None, offset))


@router.post("/v1/facts")
def add_fact(body: NewFact, memory: MemoryDep, access: AccessDep) -> MemoDetail:
    """Add a fact. One with the origin `agent` does not count as stated by the user."""
    space = access.authorize_space(body.space)
    fact = memory.editor.add_fact(
        space,
        body.text,
        subject=body.subject,
        frame=body.frame,
        pinned=body.pinned,
        private=body.private,
        origin=MemoOrigin(body.origin),
        category=body.category,
    )
    return memory.queries.get_memo_detail(space, fact.id)


@router.get("/v1/profile")
def get_profile(
    memory: MemoryDep, access: AccessDep, space: str | None = None, for_prompt: bool = False
) -> ProfileView:
    space = access.authorize_space(space)
    memory.ingestion.ingest_before_read()
    return memory.queries.get_profile(space, for_prompt)


@router.post("/v1/profile")
def add_profile_line(body: NewProfileLine, memory: MemoryDep, access: AccessDep) -> MemoDetail:
    """Add a line that no job rewrites."""
    space = access.authorize_space(body.space)
    return memory.queries.get_memo_detail(space, memory.editor.add_profile_line(space, body.text).id)


@router.get("/v1/memos/{memo_id}")
def get_memo(memo_id: int, memory: MemoryDep, access: AccessDep, space: str | None = None) -> MemoDetail:
    """A fact, lore entry, summary or profile line, with its source messages and history."""
    return memory.queries.get_memo_detail(access.authorize_space(space), memo_id)


@router.patch("/v1/memos/{memo_id}")
def change_memo(memo_id: int, body: MemoChange, memory: MemoryDep, access: AccessDep) -> MemoDetail:
    """Edit, categorize, pin or set who knows it. An edited fact gets a new id and keeps its history."""
    space = access.authorize_space(body.space)
    if body.private is not None:
        memory.editor.set_private(space, memo_id, body.private)
    if "audience" in body.model_fields_set:
        memory.editor.set_audience(space, memo_id, body.audience)
    if body.text is not None:
        memo_id = memory.editor.edit_memo(space, memo_id, body.text).id
    if "category" in body.model_fields_set:
        memo_id = memory.editor.set_category(space, memo_id, body.category).id
    if body.pinned is not None:
        memory.editor.set_pinned(space, memo_id, body.pinned)
    return memory.queries.get_memo_detail(space, memo_id)


@router.post("/v1/memos/{memo_id}/withdraw")
def withdraw_memo(memo_id: int, body: WithdrawBody, memory: MemoryDep, access: AccessDep) -> WithdrawalView:
    """Retire a memo without erasing it. `revived` lists the facts that are current again as a result."""
    space = access.authorize_space(body.space)
    revived_facts = memory.editor.withdraw_memo(space, memo_id, MemoOrigin(body.origin), body.with_replaced)
    return WithdrawalView(
        **dict(memory.queries.get_memo_detail(space, memo_id)),
        revived=[memory.queries.get_memo(space, fact.id) for fact in revived_facts],
    )


@router.post("/v1/memos/{memo_id}/restore")
def restore_memo(memo_id: int, body: SpaceBody, memory: MemoryDep, access: AccessDep) -> MemoDetail:
    """Make a retired memo current again."""
    space = access.authorize_space(body.space)
    return memory.queries.get_memo_detail(space, memory.editor.restore_memo(space, memo_id).id)


@router.get("/v1/conflicts")
def list_conflicts(memory: MemoryDep, access: AccessDep, space: str | None = None) -> ConflictList:
    """Pairs of current facts that may contradict each other, newest first."""
    space = access.authorize_space(space)
    memory.ingestion.ingest_before_read()
    return ConflictList(conflicts=memory.queries.list_conflicts(space))


@router.post("/v1/memos/{memo_id}/settle")
def settle_conflict(memo_id: int, body: SettleBody, memory: MemoryDep, access: AccessDep) -> MemoDetail:
    """Settle a conflict: keep this fact and retire `other_id`, or keep both."""
    space = access.authorize_space(body.space)
    memory.editor.settle_conflict(space, memo_id, body.other_id, body.keep_both)
    return memory.queries.get_memo_detail(space, memo_id)
