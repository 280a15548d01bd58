"""Parser for conversations in ChatGPT's data export."""

import re
from datetime import tzinfo

from memoryd.core.parsing import parse_time
from memoryd.core.types import Message
from memoryd.sources.chat import (
    ParsedChat,
    RawRecord,
    SourceCompleteness,
    build_message,
    extract_content_text,
    find_newest_leaf,
    get_object_field,
    get_path_to_leaf,
    parse_epoch_seconds,
    parse_label,
)

# An entity link, such as ["city","Bergen",...], whose name is part of the sentence.
_ENTITY = re.compile('\ue200entity\ue202\\["[^"]*", ?"([^"\ue200\ue201]*)"[^\ue200\ue201]*\ue201')
_CITATION = re.compile(" ?(?:\ue200[^\ue200\ue201]*\ue201|【[^【】†]*†[^【】]*】)")


def _parse_message(node_id: str, body: RawRecord, zone: tzinfo) -> Message | None:
    """Parse `body`. Return None for hidden content: reasoning, tool calls and custom instructions."""
    role, content = get_object_field(body, "author").get("role"), get_object_field(body, "content")
    if (
        role not in ("user", "assistant")
        or content.get("content_type") not in ("text", "multimodal_text")
        or body.get("recipient") not in (None, "all")
        or get_object_field(body, "metadata").get("is_visually_hidden_from_conversation")
    ):
        return None
    parts = content.get("parts")
    if isinstance(parts, list):
        # Voice chats store their text in objects, alongside audio and image objects.
        parts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    text = _CITATION.sub("", _ENTITY.sub(r"\1", extract_content_text(parts)))
    return build_message(
        role, text, created_at=parse_time(body.get("create_time"), zone), external_id=node_id
    )


def parse_conversation(conversation: RawRecord, zone: tzinfo) -> ParsedChat | None:
    if conversation.get("is_do_not_remember"):
        return None
    mapping = get_object_field(conversation, "mapping")
    parents = {node_id: parse_label(get_object_field(mapping, node_id).get("parent")) for node_id in mapping}
    bodies = {node_id: get_object_field(get_object_field(mapping, node_id), "message") for node_id in mapping}
    leaf_id = parse_label(conversation.get("current_node"))
    if leaf_id not in parents:
        leaf_id = find_newest_leaf(
            parents, {node_id: parse_time(bodies[node_id].get("create_time"), zone) for node_id in bodies}
        )
    messages = [
        parsed_message
        for node_id in get_path_to_leaf(parents, leaf_id)
        if (parsed_message := _parse_message(node_id, bodies[node_id], zone))
    ]
    conversation_id = parse_label(conversation.get("conversation_id") or conversation.get("id"))
    name = conversation_id or parse_label(conversation.get("create_time")) or next(iter(mapping), "")
    return ParsedChat(
        f"chatgpt/{name}",
        messages,
        SourceCompleteness.COMPLETE,
        saved_at=parse_epoch_seconds(conversation.get("update_time"), zone),
    )
