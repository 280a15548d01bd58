"""The log of the memories that were injected into prompts, excluding previews."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import structlog

from memoryd.context.blocks import InjectedItem, format_reason, redact_with_cache
from memoryd.core.errors import MemorydError
from memoryd.core.text import truncate_text
from memoryd.core.types import MemoStatus
from memoryd.core.write_behind import WriteBehindQueue
from memoryd.recall.search.situations import SITUATION_NAMES
from memoryd.store.database import Database
from memoryd.store.memos import memos
from memoryd.store.messages import turns
from memoryd.store.search import injections
from memoryd.store.tables import Injection, Memo, Turn

log = structlog.get_logger()

_MAX_QUEUED_RECORDS = 200
_WRITE_DELAY_SECONDS = 0.25  # an immediate write would compete with the reply
_MAX_DISPLAY_CHARS = 2000
_RECORDED_FIELDS = ("kind", "id", "space", "tokens", "tier", "cause", "key", "score")
DELETED_PLACEHOLDER = "(no longer in memory)"


@dataclass(frozen=True)
class LoggedPrompt:
    """A logged prompt. Its texts are loaded on each read, so they reflect later edits and erasures."""

    id: int
    at: float
    route: str
    budget_tokens: int | None
    tokens: dict[str, int]
    injected: list[InjectedItem]


class InjectionLog:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._writer = WriteBehindQueue("injections")
        self._queue: deque[Injection] = deque(maxlen=_MAX_QUEUED_RECORDS)
        self._is_write_scheduled = False
        self._flush_event = threading.Event()

    def enqueue_record(
        self,
        space: str,
        route: str,
        budget: int | None,
        tokens: dict[str, int],
        items: Sequence[InjectedItem],
    ) -> None:
        """Queue a record without blocking.

        While the database is blocked, only the newest `_MAX_QUEUED_RECORDS` are retained.
        """
        item_records = [{name: getattr(item, name) for name in _RECORDED_FIELDS} for item in items]
        record = {"budget_tokens": budget, "tokens": tokens, "injected": item_records}
        self._queue.append(Injection(space=space, at=time.time(), route=route, record=record))
        if not self._is_write_scheduled:
            self._is_write_scheduled = True
            self._writer.submit_write(self._write_queued_records)

    def list_latest(self, space: str, limit: int) -> list[LoggedPrompt]:
        """Return the last `limit` logged prompts of `space`, newest first."""
        with self._db.read() as session:
            rows = injections.list_recent_injections(session, space, limit)
            items = [item for row in rows for item in row.record["injected"]]
            turns_by_id = turns.load_turns(
                session, {item["id"] for item in items if item["kind"] == "message"}
            )
            memos_by_id = memos.load_memos(
                session, {item["id"] for item in items if item["kind"] != "message"}
            )
        return [
            LoggedPrompt(
                row.id,
                row.at,
                row.route,
                row.record["budget_tokens"],
                row.record["tokens"],
                [
                    _to_injected_item(
                        item, (turns_by_id if item["kind"] == "message" else memos_by_id).get(item["id"])
                    )
                    for item in row.record["injected"]
                ],
            )
            for row in rows
        ]

    def flush(self) -> None:
        self._flush_event.set()
        self._writer.submit_write(self._flush_event.clear)
        self._writer.flush()

    def close(self) -> None:
        self._flush_event.set()
        self._writer.close()

    def _write_queued_records(self) -> None:
        self._flush_event.wait(_WRITE_DELAY_SECONDS)
        self._is_write_scheduled = False
        if not (records := [self._queue.popleft() for _ in range(len(self._queue))]):
            return
        try:
            with self._db.transaction() as session:
                injections.add_injections(session, records)
        except MemorydError as error:
            log.warning("injection_not_recorded", cause=str(error))


def _to_injected_item(item: dict[str, Any], row: Memo | Turn | None) -> InjectedItem:
    text, key, keys = "", None, list[str]()
    if row is not None and row.space == item["space"]:
        if isinstance(row, Turn):
            text = row.text
        elif row.status not in (MemoStatus.WITHDRAWN, MemoStatus.ERASED):
            text, keys = row.text, row.data.get("cues") or row.data.get("keys", [])
    if item["cause"] == "situation":
        keys = SITUATION_NAMES
    if item["key"] is not None and item["key"] < len(keys):
        key = redact_with_cache(keys[item["key"]])
    display_text = truncate_text(redact_with_cache(text), _MAX_DISPLAY_CHARS) or DELETED_PLACEHOLDER
    return InjectedItem(**item, text=display_text, reason=format_reason(item["cause"], key))
