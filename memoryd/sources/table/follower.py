"""Synchronization with another application's message table.

Ids can be reused, rows edited and commits delayed, so no cursor is used. Each read scans the whole table and
diffs the chats whose hash has changed. If a chat's old rows hash as before, its new rows are appended without
a diff.
"""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC
from itertools import batched
from typing import Any

from memoryd.core.config import SourceSettings
from memoryd.core.errors import InvalidInputError
from memoryd.core.parsing import parse_role
from memoryd.core.text import hash_text
from memoryd.core.types import DEFAULT_SPACE, ExtractionState, Role
from memoryd.sources import sync, tracking
from memoryd.sources.changes import MAX_LATE_MESSAGES, SyncContext, to_diff_entry
from memoryd.sources.chat import ParsedChat, RawRecord, SourceCompleteness, error_location, parse_label
from memoryd.sources.files.rows import find_user_id_column, is_true, parse_message
from memoryd.sources.table.change_detection import TableChangeDetector
from memoryd.sources.tracking import PruneHandler
from memoryd.store.database import Database, Session
from memoryd.store.erasure import tombstones
from memoryd.store.messages import source_chats
from memoryd.store.messages.naive_times import NaiveTimeRule
from memoryd.store.messages.source_chats import TurnMetadata
from memoryd.store.source_chat_data import SourceChatData
from memoryd.store.system import spaces
from memoryd.store.tables import SourceChat
from memoryd.store.transfer.external import ExternalDatabase

RECORDER = "table"

GroupKey = tuple[tuple[str, Any], ...]  # the (column, value) pairs that identify a row's chat

_FLAG_FIELD = "fact_processed"


@dataclass
class _ChatScan:
    """A summary of one chat's rows, built during a table scan."""

    record: SourceChat | None
    hash: hashlib.blake2b = field(default_factory=lambda: hashlib.blake2b(digest_size=12))
    row_count: int = 0
    previous_row_count: int = 0
    appended_rows: list[RawRecord] | None = None  # set only if there are few and the old rows are unchanged
    unflagged_ids: set[Any] = field(default_factory=set)

    @property
    def source_state(self) -> SourceChatData:
        return {"stamp": self.hash.hexdigest(), "rows": self.row_count}

    @property
    def is_unchanged(self) -> bool:
        return self.record is not None and self.record.data.get("stamp") == self.hash.hexdigest()


class TableSource:
    def __init__(
        self, db: Database, name: str, settings: SourceSettings, prune_handler: PruneHandler
    ) -> None:
        location = settings.url.get_secret_value() if settings.url else settings.path
        if not location or not settings.table:
            raise InvalidInputError("A table source needs `url` and `table`.")
        self._db, self._name, self._settings, self._prune_handler = db, name, settings, prune_handler
        self._source, self._table = f"{RECORDER}:{name}", settings.table
        self._external_db = ExternalDatabase(location)
        self._columns: dict[str, str] = settings.columns.model_dump(exclude_none=True)
        self._fields: list[str] = []  # set at each poll
        self._change_detector = TableChangeDetector(self._external_db, self._table, [*self._columns.values()])
        self._change_token: object = None
        self._unflagged_ids: dict[GroupKey, set[Any]] = {}
        self._flagged_revisions: dict[str, int] = {}  # each space's revision when its flags were last set
        self._error_message: str | None = None
        self._user_id_by_space: dict[str, str] = {}  # as seen in the current read

    def poll_changes(self, stop_event: threading.Event) -> str | None:
        """Sync the chats that have changed. Return a message if any errors are unresolved."""
        self._check_columns()
        change_token = self._change_detector.get_change_token()
        if change_token is None or change_token != self._change_token:
            self._change_token = change_token if self._sync_table(stop_event) else None
        if not stop_event.is_set():
            self._set_flags()
        return self._error_message

    def _select_values(self, any_of: Sequence[RawRecord] = ({},)) -> Iterator[tuple[Any, ...]]:
        columns = [self._columns[name] for name in self._fields]
        return self._external_db.stream_values(
            self._table, columns, order_by=self._columns["id"], any_of=any_of
        )

    def _to_record(self, values: tuple[Any, ...]) -> RawRecord:
        return dict(zip(self._fields, map(_decode_bytes, values), strict=True))

    def _check_columns(self) -> None:
        # SQLite would read a quoted name that no column has as a string.
        existing_columns = self._external_db.list_columns(self._table)
        self._map_user_id(existing_columns)
        for name, column in self._columns.items():
            if column not in existing_columns:
                raise InvalidInputError(
                    f"The table {self._table} has no column {column!r}. "
                    f"Set columns.{name} to one of: {', '.join(existing_columns)}."
                )

    def _map_user_id(self, existing_columns: list[str]) -> None:
        """Also read the table's user id column, unless it is mapped as the space or the speaker."""
        self._columns = self._settings.columns.model_dump(exclude_none=True)
        column = find_user_id_column(existing_columns)
        if column and column not in map(self._columns.get, ("space", "id", "role", "name", "content")):
            self._columns["user_id"] = column
        self._fields = sorted(self._columns, key=lambda name: name == _FLAG_FIELD)  # the flag last

    def _check_single_user(self, row: RawRecord) -> None:
        """Raises BadInput if `row` is by a second user of its space."""
        space, user_id = str(row.get("space")), str(row["user_id"])
        if row["user_id"] in (None, "") or self._user_id_by_space.get(space) == user_id:
            return
        is_user_message = False
        with suppress(InvalidInputError):  # `_parse_chat` reports an unknown role
            is_user_message = parse_role(row["role"]) == Role.USER
        if is_user_message and self._user_id_by_space.setdefault(space, user_id) != user_id:
            column = self._columns["user_id"]
            raise InvalidInputError(
                f"The column {column!r} of {self._table} names several users, who would share one memory. "
                f'Set columns.space = "{column}", or attach a view without that column.'
            )

    def _add_to_scan(self, scan: _ChatScan, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if "user_id" in self._columns:
            self._check_single_user(self._to_record(values))
        scan.hash.update(
            repr(values[:-1] if _FLAG_FIELD in self._columns else values).encode(errors="replace")
        )
        scan.row_count += 1
        return values

    def _scan_table(self, records_by_key: dict[str, SourceChat]) -> dict[GroupKey, _ChatScan]:
        """Hash the rows of each chat. The loop runs for every row, so it avoids allocations."""
        key_columns = [
            (self._columns[name], self._fields.index(name))
            for name in ("space", "chat")
            if name in self._columns
        ]
        has_flag, id_index = _FLAG_FIELD in self._columns, self._fields.index("id")
        scans: dict[GroupKey, _ChatScan] = {}
        for values in self._select_values():
            group_key = tuple([(column, values[index]) for column, index in key_columns])
            if (scan := scans.get(group_key)) is None:
                scan = scans[group_key] = _ChatScan(records_by_key.get(_hash_group_key(group_key)))
                scan.previous_row_count = scan.record.data.get("rows", 0) if scan.record else 0
            self._add_to_scan(scan, values)
            if has_flag and not is_true(values[-1]):
                scan.unflagged_ids.add(values[id_index])
            if scan.appended_rows is not None:
                scan.appended_rows = (
                    [*scan.appended_rows, self._to_record(values)]
                    if len(scan.appended_rows) < MAX_LATE_MESSAGES
                    else None
                )
            elif scan.row_count == scan.previous_row_count and scan.is_unchanged:
                scan.appended_rows = []
        return scans

    def _sync_table(self, stop_event: threading.Event) -> bool:
        """Sync every chat.

        Return False if interrupted or a chat failed, so that the next poll reads again.
        """
        with self._db.read() as session:
            records_by_key = {
                record.key: record for record in source_chats.list_source_chats(session, self._source)
            }
        sync_context = tracking.load_sync_context(self._db, RECORDER, self._source)
        self._user_id_by_space = {}
        scans, error_messages, is_complete = self._scan_table(records_by_key), [], True
        for group_key, scan in scans.items():
            records_by_key.pop(_hash_group_key(group_key), None)
            if stop_event.is_set():
                return False
            try:
                self._apply_external_flags(group_key, scan)
                error_messages += self._sync_group(group_key, scan, sync_context)
            except InvalidInputError as error:
                error_messages.append(str(error))
                is_complete = False
        self._unflagged_ids = {
            group_key: scan.unflagged_ids for group_key, scan in scans.items() if scan.unflagged_ids
        }
        self._flagged_revisions = {}
        for record in records_by_key.values():
            if not record.data.get("gone"):
                tracking.mark_chat_deleted(self._db, record, self._prune_handler)
        tracking.finish_first_read(self._db, self._source, sync_context)
        self._error_message = tracking.summarize_errors(error_messages)
        return is_complete

    def _parse_chat(self, rows: Iterable[RawRecord]) -> tuple[ParsedChat, list[str]]:
        """Parse `rows` into a chat. Return it with the error messages of up to three unreadable rows."""
        chat, error_messages = ParsedChat(self._name, [], SourceCompleteness.PRUNABLE, is_ordered=False), []
        with self._db.read() as session:
            time_rule = NaiveTimeRule.load_rule(session)
        time_rule = replace(time_rule, zone=self._settings.timezone or time_rule.zone)
        for row in rows:
            try:
                with error_location(f"row {parse_label(row['id'])}"):
                    chat.space = parse_label(row.get("space"))
                    chat.name = parse_label(row.get("chat")) or self._name
                    message = parse_message(row, UTC)
                    if (zone := time_rule.select_zone(message.created_at)) is not UTC:
                        message = parse_message(row, zone)
            except InvalidInputError as error:
                error_messages.append(str(error))
                chat.unreadable_ids.add(str(row["id"]))
                continue
            chat.messages.append(message)
            if message.external_id and is_true(row.get(_FLAG_FIELD)):
                chat.processed_ids.add(message.external_id)
        return chat, error_messages[:3]

    def _sync_group(self, group_key: GroupKey, scan: _ChatScan, sync_context: SyncContext) -> list[str]:
        record = scan.record
        if record and scan.is_unchanged:
            return list(record.data["problems"])
        if record and scan.appended_rows and not sync_context.first_read:
            tail, error_messages = self._parse_chat(scan.appended_rows)
            if not error_messages and sync.try_append_messages(
                self._db, record, tail, RECORDER, scan.source_state
            ):
                return list(record.data["problems"])
        # The table may have changed since the scan, so hash the rows that are read now.
        scan = _ChatScan(record)
        chat, error_messages = self._parse_chat(
            self._to_record(self._add_to_scan(scan, row)) for row in self._select_values([dict(group_key)])
        )
        if record is None:
            space = "/".join(filter(None, (self._settings.space, chat.space))) or DEFAULT_SPACE
            with self._db.read() as session:
                # Use a new chat: the messages of one from another source would count as missing.
                name = source_chats.find_unused_chat_name(session, space, chat.name)
            record = SourceChat(source=self._source, key=_hash_group_key(group_key), space=space, chat=name)
        result = sync.sync_chat(
            self._db,
            record,
            chat,
            sync_context,
            source_state=scan.source_state | {"problems": error_messages},
        )
        self._prune_handler(result.space, result.pruned_ids)
        return error_messages

    def _select_rows_by_id(self, group_key: GroupKey, ids: Sequence[Any]) -> list[RawRecord]:
        return [
            self._to_record(row)
            for row in self._select_values(
                [{**dict(group_key), self._columns["id"]: row_id} for row_id in ids]
            )
        ]

    def _apply_external_flags(self, group_key: GroupKey, scan: _ChatScan) -> None:
        """Skip extraction for rows that the application has flagged since the last read."""
        for ids in batched(self._unflagged_ids.get(group_key, set()) - scan.unflagged_ids, 200):
            flagged_ids = self._parse_chat(self._select_rows_by_id(group_key, ids))[0].processed_ids
            if flagged_ids and (record := scan.record):
                with self._db.write(record.space) as tx:
                    turns = source_chats.list_turn_metadata(
                        tx.session, record.space, record.chat, flagged_ids
                    )
                    source_chats.skip_extraction(
                        tx, (turn.id for turn in turns if turn.work != ExtractionState.DONE), "source"
                    )

    def _set_flags(self) -> None:
        """Set the mapped `fact_processed` on rows that have nothing left to be extracted."""
        if not self._unflagged_ids:
            return
        chats_by_space = defaultdict(list)
        with self._db.read() as session:
            records = {record.key: record for record in source_chats.list_source_chats(session, self._source)}
        for group_key in self._unflagged_ids:
            if record := records.get(_hash_group_key(group_key)):
                chats_by_space[record.space].append((group_key, record))
        for space, chats in chats_by_space.items():
            with self._db.read() as session:
                revision = spaces.get_space(session, space).revision
                if revision == self._flagged_revisions.get(space):
                    continue
                unextracted_keys = source_chats.find_unextracted_messages(session, space)
            for group_key, record in chats:
                ready_ids = [
                    row_id
                    for row_id in self._unflagged_ids[group_key]
                    if (record.chat, str(row_id)) not in unextracted_keys
                ]
                for ids in batched(ready_ids, 200):
                    self._flag_finished_rows(group_key, record, self._select_rows_by_id(group_key, ids))
            self._flagged_revisions[space] = revision

    def _flag_finished_rows(self, group_key: GroupKey, record: SourceChat, rows: list[RawRecord]) -> None:
        with self._db.read() as session:
            ids = [str(row["id"]) for row in rows]
            stored_turns = {
                turn.external_id: turn
                for turn in source_chats.list_turn_metadata(session, record.space, record.chat, ids)
            }
            finished_rows = [row for row in rows if _is_finished(session, record.space, row, stored_turns)]
        if finished_rows:
            row_conditions = [
                {self._columns[name]: row[name] for name in _get_identifying_fields(row)}
                for row in finished_rows
            ]
            self._external_db.set_flag(self._table, self._columns[_FLAG_FIELD], row_conditions)
            self._unflagged_ids[group_key] -= {row["id"] for row in finished_rows}


def _is_finished(
    session: Session, space: str, row: RawRecord, stored_turns: dict[str | None, TurnMetadata]
) -> bool:
    try:
        message = parse_message(row, UTC)
    except InvalidInputError:
        return False
    turn = stored_turns.get(message.external_id)
    if not (entry := to_diff_entry(message, [turn.digest] if turn else [])):
        return True  # a system prompt or the like
    if turn and turn.digest == entry.digest:
        return turn.work == ExtractionState.DONE
    return bool(tombstones.find_forgotten_indexes(session, space, [tombstones.build_tombstone_key(message)]))


def _get_identifying_fields(row: RawRecord) -> list[str]:
    """Return the fields of `row` that an update checks are unchanged. Some databases cannot compare JSON."""
    return [
        name for name in ("id", "space", "chat", "content") if not isinstance(row.get(name, []), list | dict)
    ]


def _decode_bytes(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _hash_group_key(group_key: GroupKey) -> str:
    return hash_text(repr([str(value) for _, value in group_key]))
