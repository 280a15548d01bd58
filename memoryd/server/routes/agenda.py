"""The agenda route."""

from typing import Annotated

from fastapi import APIRouter, Query

from memoryd.core.parsing import parse_now
from memoryd.server.auth import AccessDep, MemoryDep
from memoryd.services.agenda import DEFAULT_AGENDA_DAYS, AgendaView

router = APIRouter(tags=["facts"])


@router.get("/v1/agenda")
def get_agenda(
    memory: MemoryDep,
    access: AccessDep,
    space: str | None = None,
    days: Annotated[int, Query(ge=0, le=3660)] = DEFAULT_AGENDA_DAYS,
    now: str | None = None,
) -> AgendaView:
    """Plans and recurring events of today and the next `days`, and plans whose day has just passed."""
    space = access.authorize_space(space)
    memory.ingestion.ingest_before_read()
    return memory.agenda.get_agenda(space, days, parse_now(now, memory.settings.zone))
