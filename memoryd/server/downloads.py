"""The export as a file download, for the API and the web UI."""

from collections.abc import Sequence

from fastapi.responses import StreamingResponse

from memoryd.memory import Memory
from memoryd.services.archive.service import ExportFormat

_FILE_TYPES = {"jsonl": ("application/jsonl", "jsonl"), "markdown": ("text/markdown", "md")}


def build_export_response(
    memory: Memory, space_names: Sequence[str] | None, format: ExportFormat
) -> StreamingResponse:
    media_type, suffix = _FILE_TYPES[format]
    return StreamingResponse(
        memory.archive.export_spaces(space_names, format),
        media_type=media_type,
        headers={"Content-Disposition": f'attachment; filename="memoryd.{suffix}"'},
    )
