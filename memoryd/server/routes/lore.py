"""Routes for lore entries and lorebook files."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel

from memoryd.formats.books import LorebookFormat
from memoryd.formats.entry import LorebookEntry
from memoryd.server.auth import AccessDep, MemoryDep
from memoryd.server.validation import RequestBody
from memoryd.services.lorebooks import LorebookImportReport, LoreEntry

router = APIRouter(prefix="/v1/lore", tags=["lore"])

_FILE_BODY = {"requestBody": {"required": True, "content": {"application/octet-stream": {"schema": {}}}}}


class LoreEntryList(BaseModel):
    entries: list[LoreEntry]


class EntryBody(LorebookEntry, RequestBody):
    space: str | None = None


async def _read_body(request: Request) -> bytes:
    return await request.body()


@router.get("")
def list_entries(memory: MemoryDep, access: AccessDep, space: str | None = None) -> LoreEntryList:
    """The current entries, disabled ones included."""
    return LoreEntryList(entries=memory.lorebooks.list_entries(access.authorize_space(space)))


@router.post("")
def add_entry(body: EntryBody, memory: MemoryDep, access: AccessDep) -> LoreEntry:
    """Write an entry that no job rewrites."""
    return memory.lorebooks.add_entry(
        access.authorize_space(body.space), LorebookEntry(**body.model_dump(exclude={"space"}))
    )


@router.patch("/{entry_id}")
def edit_entry(entry_id: int, body: EntryBody, memory: MemoryDep, access: AccessDep) -> LoreEntry:
    """Change the fields that are given. A learned entry becomes the user's own."""
    changes = body.model_dump(exclude={"space"}, exclude_unset=True)
    return memory.lorebooks.edit_entry(access.authorize_space(body.space), entry_id, changes)


@router.post("/import", openapi_extra=_FILE_BODY)
def import_book(
    data: Annotated[bytes, Depends(_read_body)],
    memory: MemoryDep,
    access: AccessDep,
    space: str | None = None,
    name: Annotated[str, Query(min_length=1)] = "lorebook",
) -> LorebookImportReport:
    """The body is a World Info file, a lorebook_v3, or a card as JSON, PNG or CHARX."""
    return memory.lorebooks.import_book(access.authorize_space(space), data, name)


@router.get("/export")
def export_book(
    memory: MemoryDep,
    access: AccessDep,
    space: str | None = None,
    format: LorebookFormat = "world-info",
    book: str | None = None,
) -> Response:
    """All entries as one file, or only those of an imported `book`."""
    return Response(
        memory.lorebooks.export_book(access.authorize_space(space), format, book),
        media_type="application/json",
    )
