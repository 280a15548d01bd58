"""Routes for the SillyTavern extension and the Open WebUI Filter."""

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from memoryd.core import limits
from memoryd.core.config import load_settings
from memoryd.core.errors import NotFoundError
from memoryd.core.space_names import (
    USERS_SEGMENT,
    get_account_space,
    get_model_space,
    get_sillytavern_identity,
)
from memoryd.core.text import truncate_text
from memoryd.memory import Memory
from memoryd.server.auth import AccessDep, AccessScope, MemoryDep
from memoryd.server.validation import RequestBody
from memoryd.services.spaces import SpaceChange
from memoryd.sources.sillytavern import chat_files

router = APIRouter(prefix="/v1/sources", tags=["sources"])

Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARS)]


class SillyTavernChatBody(RequestBody):
    handle: Name = Field(description="The SillyTavern account.")
    chat: Name = Field(description="The chat's file name, without `.jsonl`.")
    card: Name | None = Field(None, description="The character's card file.")
    group: Name | None = Field(None, description="The group's id, for a group chat.")
    source: Name | None = Field(None, description="Which configured source, if there are several.")


class SyncChatBody(SillyTavernChatBody):
    speaker_card: Name | None = Field(None, description="A group member whose own space is requested.")


class FreshChatBody(SillyTavernChatBody):
    fresh: bool


class SharedChatBody(SillyTavernChatBody):
    shared: bool


class ChatLocation(BaseModel):
    space: str
    chat: str
    fresh: bool
    shared: bool = Field(description="Whether the space has an identity.")
    parent: str | None = Field(description="The space that a branch was forked from.")
    char_space: str | None = Field(None, description="The space of `speaker_card`.")


class OpenWebUiChatBody(RequestBody):
    user_id: Name
    chat_id: str | None = Field(None, max_length=limits.NAME_CHARS)
    messages: list[dict[str, Any]] = Field([], max_length=limits.MESSAGES_PER_CALL)
    space: Name | None = Field(
        None, description="What the account's space starts with; `openwebui` by default."
    )
    model: Name | None = Field(
        None, description="A new chat goes to this model's space, which has the account's identity."
    )
    partial: bool = Field(False, description="The list may be cut, so a missing message is not retracted.")


class SyncResponse(BaseModel):
    space: str
    chat: str
    added: int
    edited: int
    retracted: int


def _sync_open_chat(
    memory: Memory,
    access: AccessScope,
    body: SillyTavernChatBody,
    fresh: bool | None,
    speaker_card: str | None = None,
    shared: bool | None = None,
) -> ChatLocation:
    matching_sources = (
        settings
        for name, settings in memory.settings.sources.items()
        if settings.kind == "sillytavern" and body.source in (None, name)
    )
    settings = next(matching_sources, None)
    # Authorize first, since later errors reveal which accounts and chats exist.
    prefix = (settings.space if settings else body.source) or chat_files.RECORDER
    character_or_group = chat_files.get_character_or_group(body.card, body.group)
    access.authorize_space(truncate_text(f"{prefix}/{body.handle}/{character_or_group}", limits.NAME_CHARS))
    if settings is None:
        raise NotFoundError("No SillyTavern source is configured. Run `memoryd connect sillytavern`.")
    source = memory.sources.open_sillytavern_source(settings)
    file = source.resolve_chat_file(body.handle, body.chat, body.card, body.group)
    source_chat = source.get_source_chat(file)
    access.authorize_space(source_chat.space)
    if fresh is not None:
        access.authorize_space(
            source_chat.data.get("other")
            or truncate_text(f"{source_chat.space}/{file.name}", limits.NAME_CHARS)
        )
    memory.ingestion.record_chat_activity()
    record = source.sync_now(file, fresh)
    access.authorize_space(record.space)
    if shared is not None:
        change = SpaceChange(identity=get_sillytavern_identity(prefix, body.handle) if shared else "")
        # The switch applies to the character with all its branches, unless the chat was started fresh.
        character_space = () if record.data.get("fresh") else (source.get_character_space(file),)
        for space in (*character_space, record.space):
            memory.spaces.update_space(access.authorize_space(space), change, access.can_access_space)
    parent = memory.spaces.get_parent_space(record.space)
    char_space = None
    if speaker_card:
        char_space = access.authorize_space(source.get_card_space(body.handle, speaker_card))
    return ChatLocation(
        char_space=char_space,
        space=record.space,
        chat=record.chat,
        fresh=bool(record.data.get("fresh")),
        parent=parent,
        shared=memory.spaces.get_identity(record.space) is not None,
    )


@router.post("/reload")
def reload_sources(memory: MemoryDep, access: AccessDep) -> list[str]:
    """Reload `[sources]` from the config and watch those sources. Returns their names."""
    access.require_owner()
    memory.settings.sources = load_settings(memory.home).sources
    return list(memory.settings.sources)


@router.post("/sillytavern/sync")
def sync_sillytavern(body: SyncChatBody, memory: MemoryDep, access: AccessDep) -> ChatLocation:
    """Sync a chat's file now, and return its space."""
    return _sync_open_chat(memory, access, body, None, body.speaker_card)


@router.post("/sillytavern/fresh")
def start_fresh(body: FreshChatBody, memory: MemoryDep, access: AccessDep) -> ChatLocation:
    """Move a chat, with what was learned from it, to a space of its own, or back to its character's."""
    return _sync_open_chat(memory, access, body, body.fresh)


@router.post("/sillytavern/share")
def set_sharing(body: SharedChatBody, memory: MemoryDep, access: AccessDep) -> ChatLocation:
    """Add the chat's character or group to the account's identity, or remove it."""
    return _sync_open_chat(memory, access, body, None, shared=body.shared)


@router.post("/openwebui/sync")
def sync_openwebui(body: OpenWebUiChatBody, memory: MemoryDep, access: AccessDep) -> SyncResponse:
    """Record a chat's open thread in its account's space."""
    space = access.authorize_space(get_account_space(body.user_id, body.space or USERS_SEGMENT))
    model_space = access.authorize_space(get_model_space(space, body.model)) if body.model else None
    memory.ingestion.record_chat_activity()
    result = memory.sources.record_openwebui_chat(
        space, body.chat_id or "", body.messages, is_partial=body.partial, model_space=model_space
    )
    return SyncResponse(
        space=result.space,
        chat=result.chat,
        added=result.added_count,
        edited=result.edited_count,
        retracted=result.retracted_count,
    )
