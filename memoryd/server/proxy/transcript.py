"""Classification of a chat request, and extraction of the messages to record."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from memoryd.context.window import ChatMessage, get_message_text, split_system_messages
from memoryd.core import limits
from memoryd.core.reasoning import strip_reasoning
from memoryd.core.text import sanitize_text
from memoryd.core.types import Message, Role
from memoryd.llm.compatibility import filter_objects, get_nested
from memoryd.server.proxy.frontend_text import (
    embeds_transcript,
    extract_user_text,
    is_classifier_prompt,
    is_listed_label,
)
from memoryd.sources.proxy.recorder import WindowMessage


class RequestType(Enum):
    CHAT = auto()
    CONTINUE = auto()  # the reply extends the last assistant message
    UNCONFIRMED = auto()  # the reply is recorded only if a later window contains it
    UNRECORDED = auto()  # gets memory but is not part of the chat: impersonation, a quiet prompt
    FRONTEND_TASK = auto()  # title or tag generation and similar, which get no memory


# SillyTavern's generation types. Any other declared task is an Open WebUI background task.
_TYPES_BY_TASK = {
    "continue": RequestType.CONTINUE,
    "impersonate": RequestType.UNRECORDED,
    "quiet": RequestType.UNRECORDED,
    **dict.fromkeys(("", "chat", "normal", "swipe", "regenerate"), RequestType.CHAT),
}

_CONTINUE_PATTERN = re.compile(r"^\[Continue (your last|the following) message", re.MULTILINE)
_UNRECORDED_PATTERN = re.compile(
    r"^(\[Write your next reply from the point of view of|\[?Pause your roleplay"
    r"|\[?Ignore previous instructions\. Summarize)",
    re.MULTILINE,
)
# Tasks that have no distinctive structure: Open WebUI's tool choice and emoji, and a request for a title.
_SINGLE_TURN_TASK_PATTERN = re.compile(r"\s*(Available Tools:|Your task is to reflect the speaker)")
_TITLE_REQUEST = re.compile(
    r"\s*.{0,80}\b(generate|write|provide|create|suggest)\b.{0,60}\btitle\b.{0,40}\b(conversation|chat)\b",
    re.IGNORECASE,
)
_STREAMED_TASK_PREFIX = "You have been provided with a set of responses"  # Open WebUI merges models' answers
_OVERRIDE = re.compile(r"^\[?Ignore previous instructions", re.MULTILINE)
_EXAMPLES_MARKER = "[Example Chat]"
# In lower case, it is the user message that strict post-processing puts before a greeting.
_CHAT_START = re.compile(r"^\[Start a new (?:[Cc]hat|group chat[^\]\n]{0,500})\]", re.MULTILINE)
_PROJECT_INSTRUCTIONS = "# AGENTS.md\n\n"  # Open WebUI inserts this file before the first user message


def _split_single_turn(messages: list[ChatMessage]) -> tuple[str, str] | None:
    """The system prompt and user text of a request without history, the shape of most tasks."""
    system_messages, chat_messages = split_system_messages(messages)
    if [message.get("role") for message in chat_messages] != [Role.USER]:
        return None
    instruction = "\n\n".join(map(get_message_text, system_messages))
    return (
        None
        if _CHAT_START.search(instruction)
        else (instruction, extract_user_text(get_message_text(chat_messages[0])))
    )


def _is_single_turn_task(instruction: str, text: str) -> bool:
    return (
        embeds_transcript(text)
        or is_classifier_prompt(instruction)
        or any(_SINGLE_TURN_TASK_PATTERN.match(candidate) for candidate in (instruction, text))
        or bool(_TITLE_REQUEST.match(instruction))
    )


def classify_request(body: dict[str, Any], messages: list[ChatMessage], declared_task: str) -> RequestType:
    """Classify a request by `declared_task`, then by its structure and the frontends' default prompts."""
    # SillyTavern's extensions repeat the type of the last generation, so "continue" may be stale.
    request_type = _TYPES_BY_TASK.get(declared_task, RequestType.FRONTEND_TASK)
    if request_type in (RequestType.UNRECORDED, RequestType.FRONTEND_TASK):
        return request_type
    last_message, is_stream = messages[-1], bool(body.get("stream"))
    last_text = (
        "" if last_message.get("role") in (Role.ASSISTANT, Role.TOOL) else get_message_text(last_message)
    )
    instructions = [
        last_text,
        *(get_message_text(m) for m in messages[-3:-1] if m.get("role") == Role.SYSTEM),
    ]
    if any(_UNRECORDED_PATTERN.search(text) for text in instructions):
        return RequestType.UNRECORDED
    if len(messages) == 1 and _CHAT_START.search(last_text):
        return RequestType.UNRECORDED  # the whole prompt is one message, so speakers are unknown
    if last_text.startswith(_STREAMED_TASK_PREFIX):
        return RequestType.FRONTEND_TASK
    if not is_stream and (single_turn := _split_single_turn(messages)) and _is_single_turn_task(*single_turn):
        return RequestType.FRONTEND_TASK
    if not is_stream and _TITLE_REQUEST.match(extract_user_text(last_text)):
        return RequestType.FRONTEND_TASK
    if not is_stream and _OVERRIDE.search(last_text) and is_classifier_prompt(last_text):
        return RequestType.UNRECORDED  # post-processing can give a quiet prompt the user's role
    if (
        request_type is RequestType.CONTINUE
        or last_message.get("role") == Role.ASSISTANT
        or _CONTINUE_PATTERN.search(last_text)
    ):
        return RequestType.CONTINUE
    requests_json = get_nested(body, "response_format", "type") in ("json_object", "json_schema")
    may_be_quiet_prompt = not is_stream and last_message.get("role") in (Role.SYSTEM, "developer")
    return RequestType.UNCONFIRMED if requests_json or may_be_quiet_prompt else RequestType.CHAT


def _drop_example_messages(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Return `messages` from the start of the chat, without the example dialogue.

    Post-processing can merge the start marker, and everything before it, into a user message.
    """
    for index, message in reversed(list(enumerate(messages))):
        if message.get("role") != Role.ASSISTANT and _CHAT_START.search(text := get_message_text(message)):
            return [message | {"content": _CHAT_START.split(text)[-1]}, *messages[index + 1 :]]
    marker_indexes = [
        index
        for index, message in enumerate(messages)
        if get_message_text(message).strip() == _EXAMPLES_MARKER
    ]
    if not marker_indexes:
        return messages
    remaining = messages[marker_indexes[-1] + 1 :]
    # The user reworded the opening marker, so the examples end at the next system message.
    end_indexes = (
        index for index, m in enumerate(remaining) if m.get("role") == Role.SYSTEM and not _is_example(m)
    )
    return remaining[next(end_indexes, -1) :]


def _is_example(message: ChatMessage) -> bool:
    return message.get("name") in ("example_user", "example_assistant")


@dataclass(frozen=True)
class ChatExchange:
    window: list[Message]
    reply: Message | None
    task_input: str = ""  # the only user text of a request that may be a task about an earlier reply


def _to_recorded_message(message: ChatMessage) -> Message | None:
    role, name = message.get("role"), message.get("name")
    if role not in (Role.USER, Role.ASSISTANT) or _is_example(message) or message.get("tool_calls"):
        return None
    raw_content = get_message_text(message)
    text = extract_user_text(raw_content) if role == Role.USER else strip_reasoning(raw_content)
    speaker = sanitize_text(name[: limits.NAME_CHARS]) if isinstance(name, str) else None
    return WindowMessage(str(role), text, speaker, raw_content=raw_content) if text.strip() else None


def _drop_generated_messages(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Skips the user messages that a frontend creates for a tool's images or for project instructions."""
    roles = [None, *(message.get("role") for message in messages), None]
    for index, message in enumerate(messages):
        has_image = any(part.get("type") == "image_url" for part in filter_objects(message.get("content")))
        is_tool_output = roles[index] == Role.TOOL and has_image
        is_instructions = roles[index + 2] == Role.USER and get_message_text(message).startswith(
            _PROJECT_INSTRUCTIONS
        )
        if message.get("role") != Role.USER or not (is_tool_output or is_instructions):
            yield message


def _join_continuation(prefix: str, continuation: str) -> str:
    if continuation.lstrip().startswith(prefix.strip()):  # llama.cpp repeats a prefill
        return continuation
    return (
        f"{prefix} {continuation}"
        if continuation[0].isalnum() and not prefix[-1].isspace()
        else prefix + continuation
    )


def build_exchange(messages: list[ChatMessage], request_type: RequestType, reply: str) -> ChatExchange:
    """Return the messages to record for a request. `reply` is empty unless the upstream completed it."""
    window = [
        recorded_message
        for message in _drop_generated_messages(_drop_example_messages(messages))
        if (recorded_message := _to_recorded_message(message))
    ]
    window, reply = window[-limits.MESSAGES_PER_CALL :], strip_reasoning(reply)
    instruction, text = _split_single_turn(messages) or ("", "")
    if is_listed_label(reply, instruction):
        return ChatExchange([], None)
    if request_type is RequestType.CONTINUE and window and window[-1].role == Role.ASSISTANT:
        partial_reply = window.pop()
        full_reply = (
            Message(Role.ASSISTANT, _join_continuation(partial_reply.content, reply), partial_reply.name)
            if reply
            else None
        )
        return ChatExchange(window, full_reply)
    reply_message = (
        Message(Role.ASSISTANT, reply) if reply and request_type is not RequestType.UNCONFIRMED else None
    )
    return ChatExchange(window, reply_message, task_input=text if instruction else "")
