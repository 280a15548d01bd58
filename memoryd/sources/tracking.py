"""State shared by all watched sources: when watching began, and which chats were deleted."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from memoryd.sources.changes import SyncContext
from memoryd.store.database import Database
from memoryd.store.messages import source_chats
from memoryd.store.tables import SourceChat

# Called with a space and the ids of the turns that its source has pruned.
PruneHandler = Callable[[str, list[int]], None]


def mark_chat_deleted(db: Database, source_chat: SourceChat, prune_handler: PruneHandler) -> None:
    """Record that `source_chat` was deleted from its source, so that its name and ids can be reused."""
    with db.read() as session:
        turn_ids = [
            turn.id for turn in source_chats.list_turn_metadata(session, source_chat.space, source_chat.chat)
        ]
    prune_handler(source_chat.space, turn_ids)
    with db.write(source_chat.space) as tx:
        if record := source_chats.get_source_chat(tx.session, source_chat.source, source_chat.key):
            last_turns = source_chats.list_turn_metadata(tx.session, record.space, record.chat)[-1:]
            last_pruned_key = [last_turns[0].said_at, last_turns[0].id] if last_turns else None
            source_chats.update_source_chat(tx.session, record, gone=True, stamp=None, tidied=last_pruned_key)


def summarize_errors(error_messages: list[str]) -> str | None:
    """Return the first of `error_messages` as one line for `memoryd status`, or None if there are none."""
    return (
        f"{error_messages[0]}{' There are others.' if error_messages[1:] else ''}" if error_messages else None
    )


def load_sync_context(db: Database, recorder: str, source: str) -> SyncContext:
    """Return the sync context of `source`, registering it if new. Its initial content is backfill."""
    with db.read() as session:
        watch_state = source_chats.get_watch_state(session, source)
    live_since, was_read = watch_state or (time.time(), False)
    if not watch_state:
        with db.transaction() as session:
            source_chats.set_watch_state(session, source, live_since, was_read)
    return SyncContext(recorder, live_since, first_read=not was_read)


def finish_first_read(db: Database, source: str, sync_context: SyncContext) -> SyncContext:
    """Record that `source` has been read completely, and return the updated `sync_context`."""
    if sync_context.first_read:
        with db.transaction() as session:
            source_chats.set_watch_state(session, source, sync_context.live_since, is_fully_read=True)
    return replace(sync_context, first_read=False)


def get_file_signature(path: Path | None) -> list[int] | None:
    """Return the modification time, size and inode of `path`, or None if it is inaccessible."""
    with suppress(OSError):
        if path:
            stat_result = path.stat()
            return [stat_result.st_mtime_ns, stat_result.st_size, stat_result.st_ino]
    return None
