"""Application of a chat diff to the store, in short transactions that do not delay live chat."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError
from memoryd.core.text import hash_text, truncate_text
from memoryd.sources.changes import ChatChanges, SyncContext, SyncResult, add_messages, get_visible_entries
from memoryd.sources.chat import ParsedChat, SourceCompleteness
from memoryd.store.database import Database
from memoryd.store.messages import source_chats
from memoryd.store.source_chat_data import SourceChatData
from memoryd.store.tables import SourceChat


class RecorderConflictError(InvalidInputError):
    """The space is assigned to a different recorder."""


def try_append_messages(
    db: Database, source_chat: SourceChat, tail: ParsedChat, recorder: str, source_state: SourceChatData
) -> bool:
    """Append the messages of `tail` without reading the stored chat.

    Return False if a full diff is needed.
    """
    new_messages = get_visible_entries(tail)[0]
    external_ids = {message.external_id for message in new_messages if message.external_id}
    with db.write(source_chat.space) as tx:
        record = source_chats.get_source_chat(tx.session, source_chat.source, source_chat.key)
        if (
            not record
            or (record.space, record.data) != (source_chat.space, source_chat.data)
            or source_chats.claim_recorder(tx, recorder) != recorder
            or len(external_ids) < len(new_messages)
            or source_chats.list_turn_metadata(tx.session, record.space, record.chat, external_ids)
        ):
            return False
        now = datetime.fromtimestamp(tx.now, UTC)
        new_messages = [replace(message, created_at=message.created_at or now) for message in new_messages]
        add_messages(tx, record.chat, new_messages, tail.processed_ids, is_backfill=False)
        source_chats.update_source_chat(tx.session, record, **source_state | {"version": tx.revision})
    return True


def sync_chat(
    db: Database,
    source_chat: SourceChat,
    chat: ParsedChat,
    sync_context: SyncContext,
    *,
    source_state: SourceChatData | None = None,
    on_progress: Callable[[int], None] = lambda count: None,
) -> SyncResult:
    """Update the stored chat to match `chat`. `source_chat` gives the space and name for a new chat.

    `source_state` is saved on the record after the last batch. Concurrent calls are safe: each batch checks
    the record's version, and the diff is recomputed if it has changed.
    """
    result = SyncResult(source_chat.space, source_chat.chat)
    visible_entries = get_visible_entries(chat)  # before the lock is taken
    changes, batches, version, reported_count = None, list[list[int]](), None, 0
    while changes is None or batches:
        start_time = time.monotonic()
        with db.read() as session:
            space = (
                source_chats.get_source_chat(session, source_chat.source, source_chat.key) or source_chat
            ).space
        with db.write(space) as tx:
            record = source_chats.get_source_chat(
                tx.session, source_chat.source, source_chat.key
            ) or SourceChat(**source_chat.model_dump())
            result.space, result.chat = record.space, record.chat
            if record.space != space:
                changes = None  # it has just moved
                continue
            if (
                sync_context.recorder
                and (recorder := source_chats.claim_recorder(tx, sync_context.recorder))
                != sync_context.recorder
            ):
                raise RecorderConflictError(
                    f"The space {space!r} is recorded by {recorder}. "
                    f"Hand it over with `memoryd space set --recorder {sync_context.recorder}`."
                )
            if not sync_context.recorder and chat.saved_at and chat.saved_at < record.data.get("saved_at", 0):
                break
            if changes is None or record.data.get("version") != version:
                changes = ChatChanges(tx, record, chat, visible_entries, sync_context)
                changes.apply_removals(tx, record, result)
                batches = changes.get_batches()[::-1]
            batch = batches.pop()
            changes.write_batch(tx, batch, result)
            version = tx.revision
            source_chats.update_source_chat(tx.session, record, version=version, stamp=None)
            if not batches:
                final_state: SourceChatData = {"gone": False}
                if chat.saved_at and chat.completeness is not SourceCompleteness.PARTIAL:
                    final_state["saved_at"] = chat.saved_at
                source_chats.update_source_chat(tx.session, record, **final_state | (source_state or {}))
        reported_count += len(batch)
        on_progress(len(batch))
        if batches or not sync_context.recorder:
            # Pause, since other processes acquire SQLite's write lock only by polling.
            time.sleep((time.monotonic() - start_time) / 3)
    on_progress(max(0, len(chat.messages) - reported_count))
    return result


def build_source_chat(space: str, name: str) -> SourceChat:
    name = truncate_text(name, limits.NAME_CHARS)
    # A digest, since two long names together can be too much for PostgreSQL's index.
    return SourceChat(source="chat", key=hash_text(f"{space}\n{name}"), space=space, chat=name)
