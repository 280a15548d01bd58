"""Routes for spaces and their settings. The space is passed in the body, since its name may be any text."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from memoryd.server.auth import AccessDep, MemoryDep
from memoryd.server.validation import RequestBody
from memoryd.services.spaces import SpaceChange, SpaceView

router = APIRouter(prefix="/v1/spaces", tags=["spaces"])


class SpaceList(BaseModel):
    spaces: list[SpaceView]


class SpaceChangeBody(SpaceChange, RequestBody):
    space: str | None = None


class MoveChatBody(RequestBody):
    space: str | None = None
    chat: str
    to: str = Field(min_length=1)


class MoveChatResponse(BaseModel):
    messages: int


@router.get("")
def list_spaces(memory: MemoryDep, access: AccessDep) -> SpaceList:
    """The spaces in the token's scope."""
    memory.ingestion.ingest_before_read()
    return SpaceList(spaces=memory.spaces.list_spaces(access.can_access_space))


@router.patch("")
def change_space(body: SpaceChangeBody, memory: MemoryDep, access: AccessDep) -> SpaceView:
    """Set the static prompt or any of the settings of a space. Omitted fields keep their values."""
    for other_space in body.reads or ():
        access.authorize_space(other_space)
    memory.ingestion.ingest_before_read()
    return memory.spaces.update_space(access.authorize_space(body.space), body, access.can_access_space)


@router.post("/move-chat")
def move_chat(body: MoveChatBody, memory: MemoryDep, access: AccessDep) -> MoveChatResponse:
    """Move a chat to another space, with what was learned from it."""
    memory.ingestion.ingest_before_read()
    return MoveChatResponse(
        messages=memory.spaces.move_chat(
            access.authorize_space(body.space), body.chat, access.authorize_space(body.to)
        )
    )
