"""Parser for conversations in Claude's data export."""

from datetime import tzinfo

from memoryd.core.errors import InvalidInputError
from memoryd.core.parsing import parse_time
from memoryd.core.types import DEFAULT_SPACE
from memoryd.sources.chat import (
    ParsedChat,
    RawRecord,
    SourceCompleteness,
    build_message,
    extract_content_text,
    find_newest_leaf,
    get_path_to_leaf,
    parse_epoch_seconds,
    parse_label,
    parse_message_role,
)
from memoryd.sources.files.json_reader import iter_list_objects
from memoryd.sources.files.rows import read_user_id


def parse_conversation(conversation: RawRecord, zone: tzinfo) -> ParsedChat:
    rows = [row for _, row in iter_list_objects(conversation, "chat_messages")]
    messages = [
        build_message(
            parse_message_role(row.get("sender")),
            # When blocks are present, `text` may contain placeholders for the unsupported ones.
            extract_content_text(row.get("content") or row.get("text")),
            created_at=parse_time(row.get("created_at"), zone),
            external_id=row.get("uuid"),
        )
        for row in rows
    ]
    messages_by_id = {
        parsed_message.external_id: parsed_message
        for parsed_message in messages
        if parsed_message.external_id
    }
    parents = {
        parsed_message.external_id: parse_label(row.get("parent_message_uuid"))
        for parsed_message, row in zip(messages, rows, strict=True)
        if parsed_message.external_id
    }
    if any(parent in parents for parent in parents.values()):
        # The export does not record which branch was active.
        leaf_id = find_newest_leaf(
            parents,
            {node_id: parsed_message.created_at for node_id, parsed_message in messages_by_id.items()},
        )
        messages = [messages_by_id[node_id] for node_id in get_path_to_leaf(parents, leaf_id)]
    if not (name := parse_label(conversation.get("uuid"))):
        raise InvalidInputError('a Claude conversation needs its "uuid".')
    return ParsedChat(
        f"claude/{name}",
        messages,
        SourceCompleteness.COMPLETE,
        space=DEFAULT_SPACE,  # explicit, so that it is split only if the export has several accounts
        user_id=read_user_id({"user_id": conversation.get("account")}),
        saved_at=parse_epoch_seconds(conversation.get("updated_at"), zone),
    )
