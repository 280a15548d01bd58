"""Activity views: the backlog, failures, token usage and consolidation runs."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

from fastapi import Query, Response

from memoryd.core.errors import InvalidInputError
from memoryd.learn.budget.backlog import BacklogEstimate
from memoryd.server.ui import charts
from memoryd.server.ui.page_context import PageContext, PageContextDep, PageNumber
from memoryd.server.ui.security import create_owner_router

router = create_owner_router()

_RECENT_DAYS = 30


@dataclass(frozen=True)
class BacklogOption:
    """A subset of the messages that await approval, and the estimated cost of extracting it."""

    this_space: bool
    days: int | None
    estimate: BacklogEstimate


def _list_backlog_options(page_context: PageContext) -> list[BacklogOption]:
    choices = [
        (False, None),
        (False, _RECENT_DAYS),
        *([(True, None)] if len(page_context.spaces) > 1 else []),
    ]
    full_option, *partial_options = (
        BacklogOption(
            this_space,
            days,
            page_context.memory.backlog.estimate_cost([page_context.space] if this_space else None, days),
        )
        for this_space, days in choices
    )
    return [
        full_option,
        *(
            option
            for option in partial_options
            if 0 < option.estimate.messages < full_option.estimate.messages
        ),
    ]


@router.get("/activity")
def show_activity(page_context: PageContextDep, page: PageNumber = 1) -> Response:
    status = page_context.memory.status.get_status()
    return page_context.render_page(
        "activity",
        status=status,
        backlog_options=_list_backlog_options(page_context) if status.held else [],
        usage=charts.build_usage_chart(status.usage, datetime.now(page_context.zone).date()),
        runs=page_context.queries.list_run_page(page),
    )


@router.post("/accept")
def approve_backlog(
    page_context: PageContextDep,
    messages: int,
    this_space: bool = False,
    days: Annotated[int | None, Query(ge=1, le=100_000)] = None,
) -> Response:
    """Approve the backlog, unless it has grown beyond `messages`, the count that the user was shown."""
    backlog, spaces = page_context.memory.backlog, [page_context.space] if this_space else None
    if backlog.estimate_cost(spaces, days).messages > messages:
        raise InvalidInputError(
            "More history has arrived since that estimate. Nothing was queued; look again."
        )
    backlog.approve_messages(spaces, days)
    return page_context.redirect_with_notice("queued")


@router.post("/retry")
def retry_failed(page_context: PageContextDep) -> Response:
    page_context.memory.backlog.approve_messages(None, which="failed")
    page_context.memory.learner.retry_now()
    return page_context.redirect_with_notice("queued")


@router.get("/run/{run_id}")
def show_run(page_context: PageContextDep, run_id: int, page: PageNumber = 1) -> Response:
    run_excerpt, changes = page_context.queries.get_run(page_context.space, run_id, page)
    return page_context.render_page("run", run_excerpt=run_excerpt, changes=changes)


@router.post("/run/{run_id}/undo")
def undo_run(page_context: PageContextDep, run_id: int) -> Response:
    page_context.memory.consolidation.undo_run(page_context.space, max(run_id, 0))
    return page_context.redirect_with_notice("undone")
