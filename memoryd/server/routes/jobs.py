"""Routes for background jobs: status, manual consolidation, undo and backlog approval."""

from datetime import tzinfo
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from memoryd.core.parsing import parse_as_of, parse_time
from memoryd.learn.budget.backlog import BacklogEstimate, BacklogSelection
from memoryd.learn.scheduler import CompactReport
from memoryd.server.auth import AccessDep, MemoryDep
from memoryd.server.validation import RequestBody
from memoryd.services.status import StatusView
from memoryd.services.views import RunView

router = APIRouter(tags=["work"])


class CompactBody(RequestBody):
    space: str | None = None
    dry_run: bool = False


class UndoBody(RequestBody):
    space: str | None = None
    run_id: int | None = Field(None, ge=1)


class RunList(BaseModel):
    runs: list[RunView]


class BacklogFilter(RequestBody):
    space: str | None = None
    days: float | None = Field(None, gt=0, le=100_000)
    which: BacklogSelection = "held"
    since: str | None = None
    until: str | None = None  # a date without a time includes that day

    def parse_period(self, zone: tzinfo) -> tuple[float | None, float | None]:
        """Return `since` and `until` as epoch seconds."""
        start = parse_time(self.since, zone)
        return start.timestamp() if start else None, parse_as_of(self.until, zone)


class QueuedCount(BaseModel):
    queued: int
    resumed: bool = Field(False, description="Whether a backoff after a failure was ended.")


@router.get("/v1/status")
def get_status(memory: MemoryDep, access: AccessDep, space: str | None = None) -> StatusView:
    return memory.status.get_status(access.list_accessible_spaces(memory, space), access.is_owner)


@router.post("/v1/compact")
def compact_memory(memory: MemoryDep, access: AccessDep, body: CompactBody | None = None) -> CompactReport:
    """Extract what is pending and consolidate, answering when done."""
    body = body or CompactBody()
    return memory.consolidation.compact_spaces(
        access.list_accessible_spaces(memory, body.space), body.dry_run, capped=not access.is_owner
    )


@router.get("/v1/runs")
def list_runs(memory: MemoryDep, access: AccessDep, space: str | None = None) -> RunList:
    """Recent consolidations and what each changed."""
    return RunList(runs=memory.queries.list_runs(access.authorize_space(space)))


@router.post("/v1/undo")
def undo_run(body: UndoBody, memory: MemoryDep, access: AccessDep) -> RunView:
    """Undo a consolidation, by default the space's latest."""
    return memory.consolidation.undo_run(access.authorize_space(body.space), body.run_id)


@router.get("/v1/backlog")
def estimate_backlog(
    choice: Annotated[BacklogFilter, Query()], memory: MemoryDep, access: AccessDep
) -> BacklogEstimate:
    """Estimate the cost of extracting held, failed or already extracted messages."""
    since, until = choice.parse_period(memory.settings.zone)
    return memory.backlog.estimate_cost(
        access.list_accessible_spaces(memory, choice.space),
        choice.days,
        choice.which,
        since=since,
        until=until,
    )


@router.post("/v1/backlog")
def approve_backlog(choice: BacklogFilter, memory: MemoryDep, access: AccessDep) -> QueuedCount:
    """Approve the estimate, and queue the selected messages for extraction.

    With `which` set to `failed`, also end the backoff after an LLM failure.
    """
    access.require_owner()
    since, until = choice.parse_period(memory.settings.zone)
    return QueuedCount(
        queued=memory.backlog.approve_messages(
            access.list_accessible_spaces(memory, choice.space),
            choice.days,
            choice.which,
            since=since,
            until=until,
        ),
        resumed=choice.which == "failed" and memory.learner.retry_now(),
    )
