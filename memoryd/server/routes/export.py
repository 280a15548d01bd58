"""The export route."""

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from memoryd.server.auth import AccessDep, MemoryDep
from memoryd.server.downloads import build_export_response
from memoryd.services.archive.service import ExportFormat

router = APIRouter(tags=["export"])


@router.get("/v1/export", response_class=StreamingResponse)
def export_memory(
    memory: MemoryDep, access: AccessDep, space: str | None = None, format: ExportFormat = "jsonl"
) -> StreamingResponse:
    """A space, or all that the token reaches. `memoryd import` restores the JSON Lines."""
    return build_export_response(memory, access.list_accessible_spaces(memory, space), format)
