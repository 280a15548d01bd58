"""Parser for Open WebUI chats from its database, export or Filter. Each account has its own space."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, tzinfo

from memoryd.core.errors import InvalidInputError
from memoryd.core.input_checks import validate_label
from memoryd.core.parsing import parse_time
from memoryd.core.space_names import get_account_space
from memoryd.core.types import Message, Role
from memoryd.sources import sync
from memoryd.sources.changes import SyncContext, SyncResult
from memoryd.sources.chat import (
    ParsedChat,
    RawRecord,
    SourceCompleteness,
    build_message,
    error_location,
    extract_content_text,
    find_newest_leaf,
    get_object_field,
    get_path_to_leaf,
    parse_label,
    parse_message_role,
)
from memoryd.sources.files.json_reader import iter_list_objects
from memoryd.store import end_users
from memoryd.store.database import Database
from memoryd.store.memos import sharing
from memoryd.store.messages import source_chats

RECORDER = "openwebui"
_LIVE_SECONDS = 3600
_EXCLUDED_KEY = "memoryd_excluded"  # in a chat's `meta`, written by the Filter


def is_temporary(chat_id: str) -> bool:
    return chat_id.startswith(("temporary:", "local:"))


def parse_messages(nodes: Iterable[RawRecord], zone: tzinfo) -> list[Message]:
    """Parse `nodes`, skipping unfinished ones and internal ones such as timers and subagent results."""
    messages = []
    for node in nodes:
        if node.get("done") is False or not node.get("id") or get_object_field(node, "meta").get("internal"):
            continue
        role = parse_message_role(node.get("role"))
        text = extract_content_text(node.get("content")) or "\n\n".join(
            extract_content_text(item.get("content"), "output_text")
            for _, item in iter_list_objects(node, "output")
            if item.get("type") == "message"
        )
        messages.append(
            build_message(
                role, text, created_at=parse_time(node.get("timestamp"), zone), external_id=node["id"]
            )
        )
    return messages


def get_author_id(node: RawRecord) -> str | None:
    """The account that wrote a message or requested a reply. None means the chat's owner."""
    return parse_label(node.get("user_id")) or parse_label(get_object_field(node, "user").get("id"))


def _select_author_nodes(
    nodes: Iterable[RawRecord], user_id: str | None, owner_id: str | None
) -> Iterator[RawRecord]:
    """The messages of `user_id`. Replies after another account's message are omitted: they may quote it."""
    is_shared = False
    for node in nodes:
        if user_id and (get_author_id(node) or owner_id) != user_id:
            is_shared = True
        elif not is_shared or node.get("role") == Role.USER:
            yield node


def _remove_excluded(
    row: RawRecord, nodes: list[RawRecord], copied_ids: Collection[str]
) -> Iterator[RawRecord]:
    """`nodes` without `copied_ids` and the turns that the Filter marked while it was disabled."""
    marked = get_object_field(row, "meta").get(_EXCLUDED_KEY)
    disabled_ids = set(map(parse_label, marked)) - {None} if isinstance(marked, list) else set()
    for node in nodes:
        answers_disabled = node.get("role") != Role.USER and parse_label(node.get("parentId")) in disabled_ids
        if not (node["id"] in copied_ids or node["id"] in disabled_ids or answers_disabled):
            yield node


def read_nodes(row: RawRecord, message_rows: dict[str, RawRecord]) -> dict[str, RawRecord]:
    """Return the messages of `row` by id, overridden by `message_rows` from the `chat_message` table."""
    history_messages = get_object_field(
        get_object_field(get_object_field(row, "chat") or row, "history"), "messages"
    )
    return {
        node_id: get_object_field(history_messages, node_id) | message_rows.get(node_id, {}) | {"id": node_id}
        for node_id in {**history_messages, **message_rows}
    }


def parse_conversation(row: RawRecord, zone: tzinfo) -> ParsedChat | None:
    """Parse the owner's messages in `row`, an exported row of the `chat` table or only its JSON."""
    nodes = read_nodes(row, {})
    owner_id = parse_label(row.get("user_id"))
    if not owner_id and len(set(filter(None, map(get_author_id, nodes.values())))) > 1:
        raise InvalidInputError(
            'several accounts wrote in this chat, and it has no "user_id" that names its owner.'
        )
    return read_for_author(row, nodes, owner_id, zone)


def read_for_author(
    row: RawRecord, nodes: dict[str, RawRecord], user_id: str | None, zone: tzinfo
) -> ParsedChat | None:
    """The messages of `user_id` on the open branch of the chat in `row`."""
    body = get_object_field(row, "chat") or row
    name = parse_label(row.get("id")) or next(iter(nodes), "")
    if is_temporary(name) or get_object_field(row, "meta").get("internal"):
        return None
    parents = {node_id: parse_label(nodes[node_id].get("parentId")) for node_id in nodes}
    timestamps = {node_id: parse_time(nodes[node_id].get("timestamp"), zone) for node_id in nodes}
    current_ids = (
        parse_label(row.get("current_message_id")),
        parse_label(get_object_field(body, "history").get("currentId")),
    )
    leaf_id = next((node_id for node_id in current_ids if node_id in nodes), None) or find_newest_leaf(
        parents, timestamps
    )
    owner_id = parse_label(row.get("user_id"))
    author_nodes = list(
        _select_author_nodes(
            (nodes[node_id] for node_id in get_path_to_leaf(parents, leaf_id)), user_id, owner_id
        )
    )
    # Cloning attributes the original owner's messages to the new owner.
    copied_ids = set(get_path_to_leaf(parents, parse_label(body.get("branchPointMessageId"))))
    return ParsedChat(
        # The names differ so that the parts do not retract each other under `--space`.
        name if user_id == owner_id else f"{name}/{user_id}",
        parse_messages(_remove_excluded(row, author_nodes, copied_ids), zone),
        SourceCompleteness.COMPLETE,
        space=get_account_space(user_id) if user_id else None,
        # Some writes do not update `updated_at`.
        saved_at=max(
            (
                timestamp.timestamp()
                for timestamp in (parse_time(row.get("updated_at"), zone), *timestamps.values())
                if timestamp
            ),
            default=None,
        ),
    )


def _create_model_space(db: Database, account_space: str, model_space: str) -> None:
    """Create `model_space` with the identity of `account_space`. An existing space keeps its settings."""
    with db.read() as session:
        if end_users.has_space(session, model_space):
            return
    with db.write(account_space) as tx:
        identity = sharing.set_identity(tx, tx.identity or account_space).identity
        sharing.set_identity(tx.lock_space(model_space), identity)


def record_chat(
    db: Database,
    space: str,
    chat_id: str,
    nodes: list[RawRecord],
    *,
    is_partial: bool,
    model_space: str | None = None,
) -> SyncResult:
    """Sync the chat `chat_id` with `nodes`, the active thread that the Filter sends.

    A new chat is stored in `model_space` if given. Its key is still derived from `space`, so that a change of
    model or a later import finds it instead of storing it twice.
    """
    validate_label("space", space)
    validate_label("chat", chat_id)
    source_chat = sync.build_source_chat(space, chat_id)
    if model_space:
        _create_model_space(db, space, model_space)
        source_chat.space = model_space
    with error_location("messages"):
        messages = [] if not chat_id or is_temporary(chat_id) else parse_messages(nodes, UTC)
    if messages:
        now = time.time()
        chat = ParsedChat(
            chat_id,
            messages,
            SourceCompleteness.PARTIAL if is_partial else SourceCompleteness.COMPLETE,
            saved_at=now,
        )
        with suppress(sync.RecorderConflictError):
            return sync.sync_chat(
                db, source_chat, chat, SyncContext(RECORDER, now - _LIVE_SECONDS, first_read=False)
            )
    with db.read() as session:
        return SyncResult(
            (source_chats.get_source_chat(session, source_chat.source, source_chat.key) or source_chat).space,
            chat_id,
        )
