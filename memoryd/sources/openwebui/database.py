"""Reading Open WebUI's `webui.db`: every account's chats and memories, except accounts that opted out."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import tzinfo

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError
from memoryd.core.parsing import parse_time
from memoryd.core.space_names import get_account_space
from memoryd.core.text import CHARS_PER_TOKEN, sanitize_text, split_by_tokens
from memoryd.core.types import MemoOrigin
from memoryd.sources.chat import (
    ImportedFact,
    ParsedChat,
    RawRecord,
    error_location,
    extract_content_text,
    get_object_field,
    parse_label,
)
from memoryd.sources.files.json_reader import iter_list_objects, parse_json_text
from memoryd.sources.openwebui.chats import get_author_id, read_for_author, read_nodes
from memoryd.store.transfer.external import ExternalDatabase

_FILTER_ID = "memoryd"
_FILTER_SIGNATURE = "/v1/sources/openwebui/sync"  # identifies a Filter installed under another id
# Open WebUI labels what these tools write as "manual", like what the user types.
_MEMORY_TOOLS = ("add_memory", "replace_memory_content")


def _decode_json_columns(row: RawRecord, *columns: str) -> RawRecord:
    return row | {name: parse_json_text(row[name]) for name in columns if isinstance(row.get(name), str)}


def _row_to_node(row: RawRecord) -> RawRecord:
    row = _decode_json_columns(row, "content", "output", "meta")
    fields = {name: row.get(name) for name in ("role", "content", "output", "user_id", "meta")} | {
        "parentId": row.get("parent_id"),
        "done": None if row.get("done") is None else bool(row["done"]),
    }
    return {name: value for name, value in fields.items() if value is not None}


def is_openwebui_database(database: ExternalDatabase) -> bool:
    return {"id", "user_id", "chat"} <= set(database.list_tables().get("chat", ()))


def _find_opted_out(database: ExternalDatabase) -> dict[str, str]:
    """The ids of the accounts to skip, each with the reason."""
    tables = database.list_tables()
    functions = database.stream_rows("function") if "function" in tables else ()
    filter_ids = {
        _FILTER_ID,
        *(row["id"] for row in functions if _FILTER_SIGNATURE in str(row.get("content"))),
    }
    reasons = {}
    for row in database.stream_rows("user") if "user" in tables else ():
        with error_location(f"user {row.get('id')}"):
            settings = get_object_field(_decode_json_columns(row, "settings"), "settings")
            valves_by_id = get_object_field(get_object_field(settings, "functions"), "valves")
        for valves in filter(None, map(valves_by_id.get, filter_ids)):
            if not isinstance(valves, dict):
                reasons[str(row.get("id"))] = (
                    "its Filter valves are encrypted. Import its chat export instead"
                )
            elif not valves.get("enabled", True):
                reasons[str(row.get("id"))] = "it has disabled the Filter"
    return reasons


def _find_tool_memories(nodes: dict[str, RawRecord]) -> Iterator[str]:
    """The texts that a model passed to Open WebUI's memory tools."""
    for node in nodes.values():
        for _, item in iter_list_objects(node, "output") if isinstance(node.get("output"), list) else ():
            if item.get("type") == "function_call" and item.get("name") in _MEMORY_TOOLS:
                with suppress(InvalidInputError):  # a call with malformed arguments stored nothing
                    yield extract_content_text(
                        get_object_field(_decode_json_columns(item, "arguments"), "arguments").get("content")
                    ).strip()


def _read_memory(row: RawRecord, zone: tzinfo, tool_memories: set[str]) -> Iterator[ImportedFact]:
    with error_location("table memory"):
        timestamp = parse_time(row.get("updated_at"), zone)
        text = sanitize_text(extract_content_text(row["content"]))
        creator = get_object_field(_decode_json_columns(row, "meta"), "meta").get("created_by", "manual")
    origin = (
        MemoOrigin.USER if creator == "manual" and text.strip() not in tool_memories else MemoOrigin.AGENT
    )
    space = get_account_space(str(row["user_id"]))
    for fact_text in split_by_tokens(text, limits.FACT_CHARS // CHARS_PER_TOKEN):
        yield ImportedFact(fact_text.strip(), space, said_at=timestamp, origin=origin)


def read_database(
    database: ExternalDatabase, zone: tzinfo, notices: list[str]
) -> Iterator[ParsedChat | ImportedFact]:
    """Appends a line to `notices` for each account that is skipped."""
    tables, opted_out, tool_memories = database.list_tables(), _find_opted_out(database), set[str]()
    notices += (f"Skipped the account {user_id}: {reason}." for user_id, reason in opted_out.items())
    for row in database.stream_rows("chat"):
        if str(row["user_id"]).startswith("shared-"):
            continue  # a published copy of someone's chat
        with error_location(f"chat {row['id']}"):
            rows = (
                database.stream_rows("chat_message", {"chat_id": row["id"]})
                if "chat_message" in tables
                else ()
            )
            message_rows = {
                str(message_row["id"]).removeprefix(f"{row['id']}-"): {
                    "timestamp": message_row.get("created_at")
                }
                | _row_to_node(message_row)
                for message_row in rows
            }
            decoded_row = _decode_json_columns(row, "chat", "meta")
            if not isinstance(decoded_row["chat"], dict | None):
                raise InvalidInputError("its JSON is not an object.")
            nodes = read_nodes(decoded_row, message_rows)
            tool_memories.update(_find_tool_memories(nodes))
            author_ids = dict.fromkeys(
                [
                    parse_label(row["user_id"]),
                    *filter(None, map(get_author_id, nodes.values())),
                ]
            )
            chats = [
                read_for_author(decoded_row, nodes, author_id, zone)
                for author_id in author_ids
                if author_id not in opted_out
            ]
        yield from filter(None, chats)
    if {"user_id", "content"} <= set(tables.get("memory", ())):
        for row in database.stream_rows("memory"):
            if str(row["user_id"]) not in opted_out:
                yield from _read_memory(row, zone, tool_memories)
