"""The route that stores messages."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from memoryd.core import limits
from memoryd.core.audience import parse_audience
from memoryd.core.errors import InvalidInputError
from memoryd.core.input_checks import validate_message
from memoryd.core.types import DEFAULT_CHAT, Message
from memoryd.server.auth import AccessDep, MemoryDep
from memoryd.server.validation import RequestBody
from memoryd.services.ingestion import NaiveTimeRule

router = APIRouter(tags=["messages"])


class NewMessage(RequestBody):
    id: str | int | None = Field(None, description="The caller's own id. One that the chat has is an edit.")
    role: str
    name: str | None = None
    content: str | None
    created_at: str | float | None = Field(None, description="ISO 8601 or epoch; now if absent.")
    audience: list[str] | None = Field(None, description="The characters who witnessed it. Default: all.")


class NewMessages(RequestBody):
    space: str | None = None
    chat: str | int | None = None
    messages: list[NewMessage] = Field(max_length=limits.MESSAGES_PER_CALL)


class StoredMessageIds(BaseModel):
    ids: list[int | None] = Field(description="Row ids, with null for a message that was forgotten.")


def _parse_message(index: int, new_message: NewMessage, time_rule: NaiveTimeRule) -> Message:
    external_id = None if new_message.id is None else str(new_message.id)
    try:
        message = Message(
            new_message.role,
            new_message.content or "",
            new_message.name,
            time_rule.parse_time(new_message.created_at),
            external_id,
            parse_audience(new_message.audience),
        )
        validate_message(message)
    except InvalidInputError as error:
        raise type(error)(f"Bad messages.{index}: {error}") from None
    return message


@router.post("/v1/messages")
def add_messages(body: NewMessages, memory: MemoryDep, access: AccessDep) -> StoredMessageIds:
    """Store messages. They are durable before the reply."""
    space = access.authorize_space(body.space)
    chat = DEFAULT_CHAT if body.chat in (None, "") else str(body.chat)
    time_rule = memory.ingestion.load_time_rule()
    return StoredMessageIds(
        ids=memory.ingestion.add_messages(
            space, chat, [_parse_message(*pair, time_rule) for pair in enumerate(body.messages)]
        )
    )
