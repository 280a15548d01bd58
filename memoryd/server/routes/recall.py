"""The search route."""

from datetime import datetime, tzinfo
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from memoryd.context.recalled import can_read_hit
from memoryd.core import limits
from memoryd.core.audience import Viewpoint
from memoryd.core.dates.ranges import get_speaker_zone
from memoryd.core.parsing import parse_as_of, parse_now, parse_period
from memoryd.memory import Memory
from memoryd.recall.engine import Hit
from memoryd.server.auth import AccessDep, MemoryDep
from memoryd.server.search_threads import run_in_search_pool
from memoryd.server.validation import RequestBody
from memoryd.services.views import to_datetime

router = APIRouter(tags=["recall"])

QueryText = Annotated[str, Field(max_length=limits.QUERY_CHARS)]


class RecallBody(RequestBody):
    space: str | None = None
    query: QueryText
    k: int = Field(10, ge=1, le=limits.RECALL_K)
    kinds: list[Literal["fact", "message", "lore", "summary"]] | None = None
    as_of: str | None = Field(None, description="Search what had been said and still held at this date.")
    since: str | None = Field(None, description="Only what was said at or after this time.")
    until: str | None = Field(None, description="Only what was said up to this time, or on this day.")
    now: str | None = Field(None, description="The time that dates in the query are read against.")
    history: list[QueryText] | None = Field(None, description="The turns before the query, oldest first.")
    relevant_only: bool = Field(False, description="Leave out what falls below the relevance floor.")
    for_prompt: bool = Field(False, description="Leave out other spaces' hits that have an audience.")
    explain: bool = False


class HitView(BaseModel):
    kind: str
    id: int
    text: str
    score: float = Field(description="Higher is better. It compares hits of one search only.")
    created_at: datetime | None
    date: str | None = Field(description="The day of `created_at` in the speaker's time zone.")
    sources: list[str] = Field(description="Message ids, the caller's own where it gave them.")
    space: str
    subject: str = Field(description="Whom a fact is about, a lore entry's title, or a message's speaker.")
    role: str | None
    chat: str | None
    frame: str | None
    explain: dict[str, Any] | None


class HitList(BaseModel):
    hits: list[HitView]


def _to_hit_view(hit: Hit, explain: bool, zone: tzinfo) -> HitView:
    created_at = to_datetime(hit.said_at)
    return HitView(
        kind=hit.kind,
        id=hit.id,
        text=hit.text,
        score=round(hit.score, 3),
        created_at=created_at,
        date=str(created_at.astimezone(get_speaker_zone(hit.utc_offset, zone)).date())
        if created_at
        else None,
        sources=hit.sources,
        space=hit.space,
        subject=hit.subject,
        role=hit.role,
        chat=hit.chat,
        frame=hit.frame,
        explain=hit.explain if explain else None,
    )


def _build_response(body: RecallBody, memory: Memory, space: str) -> Response:
    memory.ingestion.ingest_before_read()
    zone = memory.settings.zone
    hits = memory.recall.search(
        space,
        body.query,
        k=body.k,
        kinds=body.kinds,
        as_of=parse_as_of(body.as_of, zone),
        period=parse_period(body.since, body.until, zone),
        now=parse_now(body.now, zone),
        history=body.history or (),
        relevant_only=body.relevant_only,
    )
    if body.for_prompt:
        hits = [hit for hit in hits if can_read_hit(Viewpoint(space), hit)]
    hit_list = HitList(hits=[_to_hit_view(hit, body.explain, zone) for hit in hits])
    return Response(hit_list.model_dump_json(), media_type="application/json")


@router.post("/v1/recall", response_model=HitList)
async def search_memory(body: RecallBody, memory: MemoryDep, access: AccessDep) -> Response:
    """The best `k` facts, messages, lore entries and summaries for a query."""
    space = access.authorize_space(body.space)
    return await run_in_search_pool(space, partial(_build_response, body, memory, space))
