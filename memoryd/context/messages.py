"""The chat messages of a prompt that come from the store: the static tier and the stored chat.

The static tier is the system prompt, scenario, character card and persona. The stored chat is the window
for a client that sends only the new message.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import tzinfo

from memoryd.context.blocks import escape_memory_text, format_correction, redact_with_cache
from memoryd.context.snapshot import SpaceSnapshot
from memoryd.context.tokens import MESSAGE_TOKENS, count_tokens_cached
from memoryd.context.window import ChatMessage, add_message_text, get_message_text
from memoryd.core.audience import Viewpoint
from memoryd.core.blobs import replace_blobs
from memoryd.core.types import Role
from memoryd.formats.entry import expand_name_macros
from memoryd.store.database import Session
from memoryd.store.search import prompt

_HEADINGS = {"system": "", "scenario": "Scenario: ", "card": "", "persona": "About {{user}}: "}


def get_macro_names(parts: Mapping[str, str]) -> tuple[str, str]:
    """Return the values of `{{char}}` and `{{user}}` from `parts`."""
    return parts.get("char") or "Assistant", parts.get("user") or "User"


def build_static_tier(client_messages: Sequence[ChatMessage], parts: Mapping[str, str]) -> list[ChatMessage]:
    """Return `client_messages` plus the other `parts` that they lack.

    The stored system prompt replaces empty `client_messages`.
    """
    char, user = get_macro_names(parts)
    system_messages = [
        message | {"content": expand_name_macros(content, char, user)}
        if isinstance(content := message.get("content"), str)
        else message
        for message in client_messages
    ]
    existing_text = "\n".join(map(get_message_text, system_messages))
    texts = []
    for part, heading in _HEADINGS.items():
        # In a card's system prompt, this macro refers to the frontend's default prompt.
        text = expand_name_macros(parts.get(part, "").replace("{{original}}", ""), char, user).strip()
        if text and text not in existing_text and not (part == "system" and client_messages):
            texts.append(expand_name_macros(heading, char, user) + text)
    return append_system_text(system_messages, "\n\n".join(texts))


def append_system_text(system_messages: list[ChatMessage], text: str) -> list[ChatMessage]:
    """Append `text` to the last of `system_messages`, or create one.

    Some chat templates accept only one system message.
    """
    if not text:
        return system_messages
    return [
        *system_messages[:-1],
        add_message_text(system_messages[-1] if system_messages else {"role": "system"}, text, prepend=False),
    ]


def load_stored_chat(
    session: Session, viewpoint: Viewpoint, chat: str | None, budget: int, excluded_ids: set[int]
) -> list[prompt.StoredMessage]:
    """Return the last messages of `chat`, oldest first, up to and including the one that exceeds `budget`."""
    space = viewpoint.space
    chat = chat or prompt.resolve_default_chat(session, space)
    messages = []
    with closing(
        prompt.stream_newest_messages(session, space, chat, budget // MESSAGE_TOKENS + 20)
    ) as stored_messages:
        for message in stored_messages:
            if budget < 0:
                break
            if message.id not in excluded_ids and viewpoint.can_read(message.audience, space):
                messages.append(message._replace(text=replace_blobs(message.text)))
                budget -= MESSAGE_TOKENS + count_tokens_cached(redact_with_cache(messages[-1].text))
    return messages[::-1]


def annotate_stored_message(
    message: prompt.StoredMessage, snapshot: SpaceSnapshot, zone: tzinfo
) -> prompt.StoredMessage:
    """Append a note for each fact in `message` that the user has since edited or withdrawn."""
    facts = snapshot.corrections.list_user_corrections(message.id)
    facts += snapshot.withdrawals.find_withdrawn_facts(message.text, turn_id=message.id, is_complete=True)
    notes = (escape_memory_text(format_correction(fact, zone)) for fact in facts)
    return message._replace(text=" ".join([message.text, *notes]))


def to_chat_messages(stored_messages: Sequence[prompt.StoredMessage]) -> list[ChatMessage]:
    """Convert `stored_messages` to OpenAI format.

    The speaker's name is prefixed where a role has several speakers.
    """
    speakers = defaultdict(set)
    for message in stored_messages:
        speakers[message.role].add(message.name)
    messages = []
    for _, role, name, text, *_ in stored_messages:
        if role == Role.NARRATOR:
            role, text = Role.USER.value, f"Narrator: {text}"
        elif name and len(speakers[role] - {None}) > 1:
            text = f"{name}: {text}"
        messages.append({"role": role, "content": redact_with_cache(text)})
    return messages
