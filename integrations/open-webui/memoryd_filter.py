"""
title: memoryd
description: Long-term memory. Records each account's chats in memoryd and recalls what is relevant.
version: 0.2.0
required_open_webui_version: 0.11.2
"""

import asyncio
import logging
from fnmatch import fnmatchcase

import httpx
from pydantic import BaseModel, Field

log = logging.getLogger("memoryd")

_BLOCKS_KEY = "memoryd_blocks"
_EXCLUDED_KEY = "memoryd_excluded"  # also read by `memoryd import`
_MAX_MESSAGES = 5000  # the daemon's limit for one request
_THREAD_FIELDS = ("id", "role", "content", "output", "timestamp", "done")


class RequestRejectedError(Exception):
    """An error response from memoryd. The argument is its one-line message."""


def _get_text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def _insert_block(message, block, prepend):
    content = message.get("content") or ""
    if isinstance(content, list):
        part = {"type": "text", "text": block}
        message["content"] = [part, *content] if prepend else [*content, part]
    else:
        message["content"] = "\n\n".join(filter(None, (block, content) if prepend else (content, block)))


def _is_private(user, metadata):
    """Return whether `user` is an account and the request is neither from a channel nor internal."""
    in_channel = (metadata.get("chat_id") or "").startswith("channel:")
    return bool(user.get("id")) and not in_channel and not metadata.get("internal")


def _get_leaf_id(metadata):
    """Return the id of the turn's last message, or None for an API call outside a chat."""
    return (
        metadata.get("assistant_message_id") or metadata.get("message_id") or metadata.get("user_message_id")
    )


async def _accepts_replies(chat):
    """Return whether `chat` or its folder is shared with "Allow replies" (Open WebUI 0.12.0 and later)."""
    from open_webui.models.folders import Folders

    folder = chat.folder_id and await Folders.get_folder_by_id(chat.folder_id)
    if folder and (folder.data or {}).get("share_mode") == "continue":
        return True
    if not chat.share_id:
        return False
    from open_webui.models.shared_chats import SharedChats

    share = await SharedChats.get_by_chat_id(chat.id)
    return bool(share) and share.chat.get("share_mode") == "continue"


def _has_other_author(user, messages):
    return any(message.get("user_id") not in (None, user["id"]) for message in messages)


def _remove_excluded(chat, saved_messages, thread):
    """Return `thread` without internal messages, cloned messages and turns made with the Filter disabled."""
    from open_webui.utils.misc import get_message_list

    disabled_ids = set((chat.meta or {}).get(_EXCLUDED_KEY, ()))
    # Cloning attributes the original owner's messages to the new owner.
    copied_ids = {
        message["id"] for message in get_message_list(saved_messages, chat.chat.get("branchPointMessageId"))
    }

    def is_excluded(message):
        saved_message = saved_messages.get(message.get("id"), {})
        return (
            (saved_message.get("meta") or {}).get("internal")
            or message.get("id") in disabled_ids
            or message.get("id") in copied_ids
            or (message.get("role") != "user" and saved_message.get("parentId") in disabled_ids)
        )

    return [message for message in thread if not is_excluded(message)]


async def _load_private_thread(user, metadata, thread=None):
    """Return the messages to record, or None if the chat is not private to `user`.

    Hooks receive messages without `user_id` and `meta`, so this reads the saved chat.
    """
    if _has_other_author(user, thread or ()):
        return None
    if not (leaf_id := _get_leaf_id(metadata)):
        return thread or []
    from open_webui.models.chats import Chats
    from open_webui.utils.misc import get_message_list

    saved_messages = await Chats.get_messages_map_by_chat_id(metadata.get("chat_id")) or {}
    if _has_other_author(user, saved_messages.values()):
        return None
    thread = get_message_list(saved_messages, leaf_id) if thread is None else thread
    if not (chat := await Chats.get_chat_by_id(metadata.get("chat_id"))):
        return thread
    if chat.user_id != user["id"] or (chat.meta or {}).get("internal") or await _accepts_replies(chat):
        return None
    return _remove_excluded(chat, saved_messages, thread)


async def _exclude_turn(metadata):
    """Add the turn's message id to the chat's `meta` column, which the browser never overwrites."""
    repeats_reply = metadata.get("regeneration_message_id") or metadata.get("assistant_message_id")
    if not (message_id := _get_leaf_id(metadata) if repeats_reply else metadata.get("user_message_id")):
        return
    from open_webui.internal.db import get_async_db_context
    from open_webui.models.chats import Chat

    async with get_async_db_context() as session:
        if chat := await session.get(Chat, metadata.get("chat_id"), with_for_update=True):
            meta = chat.meta or {}
            chat.meta = meta | {_EXCLUDED_KEY: sorted({*meta.get(_EXCLUDED_KEY, ()), message_id})}
            await session.commit()


class Filter:
    class Valves(BaseModel):
        url: str = Field(
            "http://127.0.0.1:8765", description="URL of memoryd, as seen from Open WebUI's server."
        )
        token: str = Field(
            "",
            description="From `memoryd connect open-webui`.",
            json_schema_extra={"input": {"type": "password"}},
        )
        space: str = Field("openwebui", description="Each account gets the space SPACE/ACCOUNT-ID.")
        memory_per_model: bool = Field(
            False,
            description="Give each model its own space. All share the account's real facts and profile.",
        )
        excluded_models: str = Field(
            "",
            description="Comma-separated ids of models to neither record nor give memory. * is a wildcard.",
        )
        memory_tokens: int = Field(1800, ge=1, description="Maximum tokens that memory adds to a prompt.")
        visible_characters: int = Field(
            16000,
            ge=1,
            description="Number of trailing chat characters that the model sees. Older text can be recalled.",
        )
        timeout_seconds: float = Field(
            3, gt=0, description="After this timeout, the chat continues without memory."
        )
        priority: int = 0

    class UserValves(BaseModel):
        enabled: bool = Field(True, description="Record my chats and recall from them.")

    def __init__(self):
        self.valves = self.Valves()

    async def inlet(self, body, __user__, __metadata__, __event_emitter__=None):
        if self._is_enabled_for(body, __user__, __metadata__):
            await self._run_with_timeout(
                self._fetch_memory_blocks(body, __user__, __metadata__), __event_emitter__
            )
        elif _is_private(__user__, __metadata__):
            try:
                await _exclude_turn(__metadata__)
            except Exception as error:
                log.warning("Could not exclude a turn from recording (%s).", type(error).__name__)
        return body

    async def request(self, body, __metadata__):
        """Insert the recalled blocks into the messages of `body`.

        This happens here and not in `inlet`, so that web searches and tools do not receive memory as part of
        the query.
        """
        # Another Filter may have replaced the model since `inlet`.
        if self._is_model_excluded(body, __metadata__):
            return body
        stable_block, turn_block = __metadata__.get(_BLOCKS_KEY, ("", ""))
        messages = body["messages"] = [dict(message) for message in body["messages"]]
        prompt_text = "\n".join(map(_get_text, messages))
        if stable_block and stable_block not in prompt_text:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system"})
            _insert_block(messages[0], stable_block, prepend=False)
        if turn_block and turn_block not in prompt_text:
            last_user_message = next(
                (message for message in reversed(messages) if message["role"] == "user"), messages[0]
            )
            _insert_block(last_user_message, turn_block, prepend=True)
        return body

    async def outlet(self, body, __user__, __metadata__, __event_emitter__=None):
        if self._is_enabled_for(body, __user__, __metadata__):
            recording = self._record_reply(body, __user__, __metadata__)
            # `memoryd connect` reads this field to check that Open WebUI can reach the daemon.
            body["memoryd"] = {"problem": await self._run_with_timeout(recording, __event_emitter__)}
        return body

    def _is_enabled_for(self, body, user, metadata):
        is_opted_in = getattr(user.get("valves"), "enabled", True)
        return _is_private(user, metadata) and is_opted_in and not self._is_model_excluded(body, metadata)

    def _is_model_excluded(self, body, metadata):
        """Return whether `excluded_models` matches the request's model or the model that it is based on."""
        model = metadata.get("model") or {}
        model_ids = (body.get("model"), model.get("id"), (model.get("info") or {}).get("base_model_id"))
        patterns = self.valves.excluded_models.lower().replace("\n", ",").split(",")
        return any(
            fnmatchcase(model_id.lower(), pattern.strip())
            for model_id in filter(None, model_ids)
            for pattern in patterns
        )

    async def _run_with_timeout(self, coroutine, emit):
        """Await `coroutine` for up to `timeout_seconds` and return an error message, or None on success.

        Errors are logged and sent to `emit` instead of raised, so that a memory failure never breaks a chat.
        """
        try:
            await asyncio.wait_for(coroutine, self.valves.timeout_seconds)
            return None
        except RequestRejectedError as error:
            error_message = f"memoryd refused: {error}"
        except Exception as error:
            error_message = f"No answer from memoryd at {self.valves.url} ({type(error).__name__})."
        log.warning(error_message)
        if emit:
            await emit({"type": "status", "data": {"description": error_message, "done": True}})
        return error_message

    async def _record_reply(self, body, user, metadata):
        if (thread := await _load_private_thread(user, metadata, body["messages"])) is not None:
            await self._sync_thread(user, body.get("chat_id"), thread, body.get("model"))

    async def _fetch_memory_blocks(self, body, user, metadata):
        if (thread := await _load_private_thread(user, metadata)) is None:
            return
        # Sync first, to retract the messages that the user has just edited or deleted.
        sync_result = await self._sync_thread(user, metadata.get("chat_id"), thread, body.get("model"))
        context_request = {
            "space": sync_result["space"],
            "chat": sync_result["chat"] or None,
            "messages": self._select_visible_messages(body["messages"]),
            "budget_tokens": self.valves.memory_tokens,
            "blocks_only": True,
            "route": "openwebui",
        }
        blocks = await self._post_json("/v1/context", context_request)
        metadata[_BLOCKS_KEY] = (blocks["stable_block"], blocks["turn_block"])

    def _select_visible_messages(self, messages):
        """Return the system messages and the last `visible_characters` of `messages`, at least one message.

        Ollama truncates a long chat silently, so older messages must not count as visible to the model.
        """
        visible_messages, remaining_characters = [], self.valves.visible_characters
        for message in reversed(messages):
            remaining_characters -= len(text := _get_text(message))
            if remaining_characters >= 0 or not visible_messages or message["role"] == "system":
                visible_messages.append({"role": message["role"], "content": text})
        return visible_messages[::-1]

    async def _sync_thread(self, user, chat_id, thread, model_id):
        body = {
            "user_id": user["id"],
            "chat_id": chat_id,
            "space": self.valves.space,
            "messages": [
                {name: message.get(name) for name in _THREAD_FIELDS} for message in thread[-_MAX_MESSAGES:]
            ],
            "partial": len(thread) > _MAX_MESSAGES,
        }
        if self.valves.memory_per_model:
            body["model"] = model_id
        return await self._post_json("/v1/sources/openwebui/sync", body)

    async def _post_json(self, path, body):
        headers = {"Authorization": f"Bearer {self.valves.token.strip() or 'none'}"}
        # trust_env=False: chats must not pass through an HTTP proxy set in the environment.
        async with httpx.AsyncClient(base_url=self.valves.url, trust_env=False, timeout=None) as client:
            response = await client.post(path, json=body, headers=headers)
        if response.is_error:
            raise RequestRejectedError(response.json()["error"]["message"])
        return response.json()
