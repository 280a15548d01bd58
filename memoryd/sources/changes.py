"""The changes that a source chat makes to the stored chat: messages, timestamps and backfill status."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import groupby

from memoryd.core.audience import encode_message_audience
from memoryd.core.legacy_text import find_stored_text, has_markup
from memoryd.core.text import hash_text, strip_reasoning_and_memory
from memoryd.core.types import ExtractionState, Message, Role
from memoryd.sources import diff
from memoryd.sources.chat import ParsedChat
from memoryd.sources.diff import DiffEntry
from memoryd.store.database import SpaceTransaction
from memoryd.store.erasure import tombstones
from memoryd.store.messages import messages, source_chats
from memoryd.store.messages.source_chats import TurnMetadata
from memoryd.store.tables import SourceChat

_BATCH_MESSAGES, _BATCH_CHARS = 250, 2_000_000
# Up to this many messages with old timestamps count as live. A larger number is backfill.
MAX_LATE_MESSAGES = 20
_CLOCK_TOLERANCE_SECONDS = 86_400  # a source's timestamps may be in an unexpected time zone

VisibleEntries = tuple[list[Message], list[DiffEntry]]


@dataclass(frozen=True)
class SyncContext:
    """The circumstances of a sync, which decide which messages are backfill and need the user's approval."""

    recorder: str | None = None  # the name of the continuous recorder; None for an import
    live_since: float = float("inf")
    first_read: bool = True


@dataclass
class SyncResult:
    space: str
    chat: str
    added_count: int = 0
    edited_count: int = 0
    retracted_count: int = 0
    pruned_ids: list[int] = field(default_factory=list)  # ids of turns that the source has pruned


def to_diff_entry(message: Message, stored_digests: Container[str] = ()) -> DiffEntry | None:
    """Convert `message` to a diff entry. Return None for a system, tool or empty message."""
    if message.role in (Role.SYSTEM, Role.TOOL):
        return None
    if not (text := strip_reasoning_and_memory(message.content, message.role)):
        return None
    timestamp = message.created_at.timestamp() if message.created_at else None
    return DiffEntry(
        message.role,
        hash_text(find_stored_text(text, message.content, stored_digests)),
        message.external_id,
        timestamp,
    )


def get_visible_entries(chat: ParsedChat) -> VisibleEntries:
    """Return the visible messages of `chat`, without exact duplicates, and their diff entries."""
    visible_messages, entries, entries_by_id = [], [], dict[str, DiffEntry]()
    for message in chat.messages:
        if not (entry := to_diff_entry(message)):
            continue
        if (
            entry.external_id
            and (first_entry := entries_by_id.setdefault(entry.external_id, entry)) is not entry
        ):
            if first_entry == entry:
                continue
            # Different messages with the same id are both kept; the second loses its id.
            message, entry = replace(message, external_id=None), entry._replace(external_id=None)
        visible_messages.append(message)
        entries.append(entry)
    return visible_messages, entries


def to_diff_entries(stored_turns: list[TurnMetadata]) -> list[DiffEntry]:
    return [DiffEntry(turn.role, turn.digest, turn.external_id, turn.said_at) for turn in stored_turns]


def match_stored_digests(
    visible_entries: VisibleEntries, stored_turns: list[TurnMetadata]
) -> list[DiffEntry]:
    """Return the diff entries of `visible_entries`, with the stored digest for legacy text."""
    digests = {turn.digest for turn in stored_turns}
    return [
        (to_diff_entry(message, digests) or entry) if has_markup(message.content) else entry
        for message, entry in zip(*visible_entries, strict=True)
    ]


class ChatChanges:
    """The result of comparing a source chat with the stored chat, to be written in batches."""

    def __init__(
        self,
        tx: SpaceTransaction,
        record: SourceChat,
        chat: ParsedChat,
        visible_entries: VisibleEntries,
        sync_context: SyncContext,
    ) -> None:
        self.chat, self.chat_name, self.is_import = chat, record.chat, not sync_context.recorder
        stored_turns = source_chats.list_turn_metadata(tx.session, record.space, record.chat)
        self.stored_turns = [turn for turn in stored_turns if turn.external_id not in chat.unreadable_ids]
        self.messages = visible_entries[0]
        self.entries = match_stored_digests(visible_entries, self.stored_turns)
        last_pruned_key = tuple(record.data.get("tidied") or (float("-inf"),))
        pruned_count = bisect_right(
            self.stored_turns, last_pruned_key, key=lambda turn: (turn.said_at, turn.id)
        )
        self.chat_diff = diff.compare_chats(
            to_diff_entries(self.stored_turns), self.entries, chat.completeness, pruned_count
        )
        self._exclude_forgotten(tx)
        self.backfill_indexes = self._find_backfill_indexes(sync_context)
        self.timestamps = self._assign_timestamps(tx) if self.chat_diff.added or self.chat_diff.edited else []

    def _exclude_forgotten(self, tx: SpaceTransaction) -> None:
        """Remove forgotten messages from the additions. One edited since is matched by role and timestamp."""
        if not self.chat_diff.added:
            return
        if not (erased_turns := source_chats.list_erased_turns(tx.session, tx.space, self.chat_name)):
            return
        erased_counts = Counter((role, round(said_at, 1)) for role, said_at in erased_turns)
        added_indexes = self.chat_diff.added
        tombstone_keys = [
            tombstones.build_tombstone_key(self.messages[i], self.entries[i].time or tx.now)
            for i in added_indexes
        ]
        tombstoned_indexes = {
            added_indexes[position]
            for position in tombstones.find_forgotten_indexes(tx.session, tx.space, tombstone_keys)
        }
        excluded_indexes = set(tombstoned_indexes)
        # Each erased turn excludes one message. Messages that match a tombstone are counted first.
        for index in sorted(added_indexes, key=lambda index: index not in tombstoned_indexes):
            entry = self.entries[index]
            if (
                self.chat.is_ordered
                and entry.time
                and erased_counts[erased_key := (entry.role, round(entry.time, 1))]
            ):
                erased_counts[erased_key] -= 1
                excluded_indexes.add(index)
        self.chat_diff.added = [index for index in added_indexes if index not in excluded_indexes]

    def _find_backfill_indexes(self, sync_context: SyncContext) -> set[int]:
        is_continuation = bool(self.stored_turns) and not sync_context.first_read
        old_indexes = {
            index
            for index in self.chat_diff.added
            if (
                not is_continuation
                if (timestamp := self.entries[index].time) is None
                else timestamp < sync_context.live_since
            )
        }
        if sync_context.first_read:
            return old_indexes
        # A long, previously unknown chat was just updated, so its last exchange is live even if undated.
        newest_indexes = range(len(self.entries) - 2, len(self.entries))
        if len(old_indexes) > MAX_LATE_MESSAGES:
            return old_indexes - {index for index in newest_indexes if self.entries[index].time is None}
        # Old chats copied into the source are backfill at any length, since there may be thousands.
        cutoff_time = sync_context.live_since - _CLOCK_TOLERANCE_SECONDS
        return (
            set()
            if is_continuation
            else {i for i in old_indexes if (self.entries[i].time or cutoff_time) < cutoff_time}
        )

    def _assign_timestamps(self, tx: SpaceTransaction) -> list[float]:
        fixed_times = {
            new_index: self.stored_turns[old_index].said_at
            for new_index, old_index in self.chat_diff.unchanged.items()
        }
        source_times = [entry.time for entry in self.entries]
        for new_index, old_index in self.chat_diff.edited.items():
            stored_time = self.stored_turns[old_index].said_at
            if source_times[new_index] is None or (
                self.chat.is_ordered and abs((source_times[new_index] or 0) - stored_time) < 1
            ):
                fixed_times[new_index] = stored_time
        for index in self.chat_diff.added:
            if (
                source_times[index] is None
                and index not in self.backfill_indexes
                and not self._is_inserted(index)
            ):
                source_times[index] = tx.now
        if self.backfill_indexes and not fixed_times and all(entry.time is None for entry in self.entries):
            source_times[0] = source_chats.reserve_undated_range(
                tx.session, diff.TIME_STEP_SECONDS * len(source_times)
            )
        ordered_times = diff.assign_ordered_times(source_times, fixed_times)
        if self.chat.is_ordered:
            return ordered_times
        return [
            ordered_time if timestamp is None else timestamp
            for timestamp, ordered_time in zip(source_times, ordered_times, strict=True)
        ]

    def _is_inserted(self, index: int) -> bool:
        return self.chat.is_ordered and any(
            later in self.chat_diff.unchanged for later in range(index, len(self.entries))
        )

    def _get_timestamped_message(self, index: int) -> Message:
        message = self.messages[index]
        if message.audience is None and not (
            index in self.backfill_indexes or index in self.chat_diff.edited
        ):
            message = replace(message, audience=self.chat.live_audience)
        zone = message.created_at.tzinfo if message.created_at else UTC
        return replace(message, created_at=datetime.fromtimestamp(self.timestamps[index], zone))

    def _split_into_batches(self, indexes: list[int]) -> Iterator[list[int]]:
        batch, char_count = list[int](), 0
        for index in indexes:
            if len(batch) == _BATCH_MESSAGES or char_count > _BATCH_CHARS:
                yield batch
                batch, char_count = [], 0
            batch.append(index)
            char_count += len(self.messages[index].content)
        yield batch

    def get_batches(self) -> list[list[int]]:
        return list(self._split_into_batches(sorted([*self.chat_diff.edited, *self.chat_diff.added])))

    def apply_removals(self, tx: SpaceTransaction, record: SourceChat, result: SyncResult) -> None:
        """Apply everything except edits and additions: retractions, pruning, audiences and flags."""
        chat_diff, stored_turns = self.chat_diff, self.stored_turns
        messages.retract_messages(tx, [stored_turns[index].id for index in chat_diff.retracted])
        self._apply_audiences(tx)
        result.retracted_count += len(chat_diff.retracted)
        result.pruned_ids = [stored_turns[index].id for index in chat_diff.pruned]
        reused_ids = {self.entries[index].external_id for index in chat_diff.added} - {None}
        source_chats.clear_external_ids(
            tx, (stored_turns[i].id for i in chat_diff.pruned if stored_turns[i].external_id in reused_ids)
        )
        if self.is_import:  # in a watched table, an edited row's flag may refer to its old text
            unprocessed = (
                stored_turns[old_index]
                for old_index in chat_diff.unchanged.values()
                if stored_turns[old_index].work != ExtractionState.DONE
            )
            processed_ids = [turn.id for turn in unprocessed if turn.external_id in self.chat.processed_ids]
            source_chats.skip_extraction(tx, processed_ids, "source")
        last_pruned_turn = stored_turns[chat_diff.pruned_count - 1] if chat_diff.pruned_count else None
        source_chats.update_source_chat(
            tx.session, record, tidied=last_pruned_turn and [last_pruned_turn.said_at, last_pruned_turn.id]
        )

    def _apply_audiences(self, tx: SpaceTransaction) -> None:
        """Store the audience of each message that differs from its stored turn in nothing else."""
        changed_messages = {}
        for new_index, old_index in self.chat_diff.unchanged.items():
            message, turn = self.messages[new_index], self.stored_turns[old_index]
            if encode_message_audience(message.audience, message.role, message.name) not in (
                None,
                turn.audience,
            ):
                changed_messages[turn.id] = replace(message, created_at=None)
        messages.edit_messages(tx, changed_messages)

    def write_batch(self, tx: SpaceTransaction, batch: list[int], result: SyncResult) -> None:
        edited = self.chat_diff.edited
        edited_messages = {
            self.stored_turns[edited[index]].id: self._get_timestamped_message(index)
            for index in batch
            if index in edited
        }
        messages.edit_messages(tx, edited_messages)
        result.edited_count += len(edited_messages)
        unedited_indexes = (index for index in batch if index not in edited)
        for is_backfill, indexes in groupby(unedited_indexes, self.backfill_indexes.__contains__):
            new_messages = [self._get_timestamped_message(index) for index in indexes]
            result.added_count += add_messages(
                tx, self.chat_name, new_messages, self.chat.processed_ids, is_backfill=is_backfill
            )


def add_messages(
    tx: SpaceTransaction,
    chat: str,
    new_messages: list[Message],
    processed_ids: set[str],
    *,
    is_backfill: bool,
) -> int:
    """Store `new_messages`, skipping extraction for `processed_ids`. Return the number added."""
    id_message_pairs = zip(
        messages.add_messages(tx, chat, new_messages, is_backfill=is_backfill), new_messages, strict=True
    )
    external_ids = {turn_id: message.external_id for turn_id, message in id_message_pairs if turn_id}
    source_chats.skip_extraction(tx, (i for i in external_ids if external_ids[i] in processed_ids), "source")
    return len(external_ids)
