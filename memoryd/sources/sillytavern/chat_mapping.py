"""Mapping of SillyTavern chat files to spaces and chats, across renames, branches and fresh starts."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from memoryd.core import limits
from memoryd.core.space_names import get_sillytavern_identity
from memoryd.core.text import hash_text, truncate_text
from memoryd.sources import diff
from memoryd.sources.changes import (
    SyncContext,
    SyncResult,
    get_visible_entries,
    match_stored_digests,
    to_diff_entries,
)
from memoryd.sources.diff import DiffEntry
from memoryd.sources.sillytavern.chat_files import RECORDER, ChatFile, SillyTavernChat
from memoryd.sources.sync import sync_chat
from memoryd.store.database import Database, Session, SpaceTransaction
from memoryd.store.erasure import tombstones
from memoryd.store.memos import sharing
from memoryd.store.messages import messages, source_chats
from memoryd.store.source_chat_data import SourceChatData
from memoryd.store.tables import SourceChat
from memoryd.store.transfer import fork

# A file counts as renamed if it contains at least this fraction of the stored chat's messages.
_MIN_RENAME_OVERLAP = 0.8


@dataclass(frozen=True)
class _IncomingChat:
    """A parsed chat file that is to be mapped to a space and chat."""

    file: ChatFile
    parsed_file: SillyTavernChat
    entries: list[DiffEntry]

    @property
    def identity_hints(self) -> SourceChatData:
        opening_digest = hash_text(repr(self.entries[0])) if self.entries else None
        return {
            "integrity": self.parsed_file.integrity,
            "parent": self.parsed_file.parent,
            "opening": opening_digest,
        }


class ChatMapper:
    """Maps the chats of one SillyTavern installation. With `target_space`, all but branches go there."""

    def __init__(
        self,
        db: Database,
        prefix: str = RECORDER,
        target_space: str | None = None,
        share_identity: bool = False,
    ) -> None:
        self._share_identity = share_identity
        self._db, self._prefix, self._target_space = db, prefix, target_space
        self.source = f"{RECORDER}:{prefix}" if target_space is None else f"{RECORDER} into {target_space}"

    def list_records(self) -> Sequence[SourceChat]:
        with self._db.read() as session:
            return source_chats.list_source_chats(session, self.source)

    def get_record(self, file: ChatFile) -> SourceChat | None:
        with self._db.read() as session:
            return source_chats.get_source_chat(session, self.source, file.key)

    def get_character_space(self, file: ChatFile) -> str:
        """Return the space of the character or group of `file`. A renamed character keeps its space."""
        with self._db.read() as session:
            character_record = source_chats.get_source_chat(
                session, f"{self.source} casts", file.character_key
            )
        return self._target_space or (
            character_record.space
            if character_record
            else _build_space_name(self._prefix, file.character_key)
        )

    def sync_file(
        self,
        file: ChatFile,
        parsed_file: SillyTavernChat,
        sync_context: SyncContext,
        signature: list[int] | None = None,
        on_progress: Callable[[int], None] = lambda count: None,
    ) -> SyncResult:
        incoming = _IncomingChat(file, parsed_file, get_visible_entries(parsed_file.chat)[1])
        record = self._resolve_record(incoming)
        if (
            not sync_context.recorder
            and record.data.get("origin", parsed_file.path_digest) != parsed_file.path_digest
        ):
            with self._db.read() as session:
                if _is_older_copy(session, record, incoming):
                    return SyncResult(record.space, record.chat)
        source_state = incoming.identity_hints | {
            "stamp": signature,
            "path": str(file.path) if file.path else None,
            "origin": parsed_file.path_digest,
        }
        if sync_context.recorder:
            source_state["watched"] = parsed_file.path_digest
        return sync_chat(
            self._db,
            record,
            parsed_file.chat,
            sync_context,
            source_state=source_state,
            on_progress=on_progress,
        )

    def set_fresh(self, file: ChatFile, fresh: bool) -> SourceChat:
        """Move the chat of `file` and its memos to a separate space, or back if `fresh` is False."""
        record = self.get_record(file) or self._resolve_record(
            _IncomingChat(file, SillyTavernChat.create_empty(file.name), [])
        )
        with self._db.write(record.space) as tx:
            record = source_chats.get_source_chat(tx.session, self.source, file.key) or record
            if record.space != tx.space or bool(record.data.get("fresh")) == fresh:
                return record
            previous_space = record.data.get("other")
            target_tx = tx.lock_space(
                previous_space
                or source_chats.find_unused_space_name(tx.session, _build_space_name(tx.space, file.name))
            )
            if not previous_space:
                fork.copy_settings_and_lore(target_tx, tx.space)
            tombstones.copy_tombstones(target_tx, tx.space)
            if source_chats.list_turn_metadata(tx.session, tx.space, record.chat):
                messages.move_chat(tx, record.chat, target_tx.space)
            record.space = target_tx.space
            source_chats.update_source_chat(tx.session, record, fresh=fresh, other=tx.space)
        return record

    def _resolve_record(self, incoming: _IncomingChat) -> SourceChat:
        with self._db.read() as session:
            record = source_chats.get_source_chat(session, self.source, incoming.file.key)
            if record and not _is_different_chat(session, record, incoming):
                return record
        # Lock the character's space, so that two processes do not both map the file.
        with self._db.write(self.get_character_space(incoming.file)) as tx:
            if record := source_chats.get_source_chat(tx.session, self.source, incoming.file.key):
                if not _is_different_chat(tx.session, record, incoming):
                    return record
                source_chats.update_source_chat(tx.session, record, path=None)
                source_chats.change_key(tx.session, record, f"{record.key}\n{uuid.uuid4().hex}")
            record = self._find_renamed_record(tx, incoming) or self._create_record(tx, incoming)
            source_chats.update_source_chat(tx.session, record, **incoming.identity_hints)
            # Only a space created by this transaction joins, so that a character's opt-out persists.
            if self._share_identity and tx.revision == 1:
                sharing.set_identity(tx, get_sillytavern_identity(self._prefix, incoming.file.account))
        return record

    def _find_renamed_record(self, tx: SpaceTransaction, incoming: _IncomingChat) -> SourceChat | None:
        file, hints = incoming.file, incoming.identity_hints
        hint_filter = {"integrity": hints["integrity"], "opening": hints["opening"]}
        for candidate in source_chats.find_by_key_prefix(
            tx.session, self.source, f"{file.account}/", **hint_filter
        ):
            hint_name: Literal["integrity", "opening"] = (
                "integrity" if hints["integrity"] and candidate.data.get("integrity") else "opening"
            )
            if (
                not hints[hint_name]
                or candidate.data.get(hint_name) != hints[hint_name]
                or candidate.data.get("parent") != hints["parent"]
                or ((path := candidate.data.get("path")) and Path(path).exists())
            ):
                continue
            stored_entries = to_diff_entries(
                source_chats.list_turn_metadata(tx.session, candidate.space, candidate.chat)
            )
            common_count = diff.count_common_entries(stored_entries, incoming.entries)
            if common_count < _MIN_RENAME_OVERLAP * len(stored_entries):
                continue
            if (old_path := candidate.data.get("path")) and not Path(old_path).parent.exists():
                self._record_character_rename(tx, file, "/".join(candidate.key.split("/")[:2]))
            candidate.key = file.key
            return candidate
        return None

    def _record_character_rename(self, tx: SpaceTransaction, file: ChatFile, old_character_key: str) -> None:
        character_source = f"{self.source} casts"
        if old_character_key != file.character_key and not source_chats.get_source_chat(
            tx.session, character_source, file.character_key
        ):
            character_record = source_chats.get_source_chat(tx.session, character_source, old_character_key)
            space = (
                character_record.space
                if character_record
                else _build_space_name(self._prefix, old_character_key)
            )
            source_chats.update_source_chat(
                tx.session, SourceChat(source=character_source, key=file.character_key, space=space, chat="")
            )

    def _create_record(self, tx: SpaceTransaction, incoming: _IncomingChat) -> SourceChat:
        file = incoming.file
        space, chat = tx.space, source_chats.find_unused_chat_name(tx.session, tx.space, file.name)
        if incoming.parsed_file.parent:
            sibling_records = source_chats.find_by_key_prefix(
                tx.session, self.source, f"{file.character_key}/"
            )
            parent, common_turn_ids, fork_time = _find_fork_point(tx, incoming, sibling_records)
            # A branch file imported alone, with no stored parent, is treated as an ordinary chat.
            if parent or file.path:
                parent_space = parent.space if parent else space
                chat = source_chats.find_unused_chat_name(tx.session, parent_space, file.name)
                fork_point = fork.ForkState(parent_space, parent.chat if parent else "", chat, fork_time)
                space = source_chats.find_unused_space_name(
                    tx.session, _build_space_name(parent_space, file.name)
                )
                fork.create_branch(tx.lock_space(space), fork_point, common_turn_ids)
        return SourceChat(source=self.source, key=file.key, space=space, chat=chat)


def _build_space_name(parent_space: str, name: str) -> str:
    return truncate_text(f"{parent_space}/{name}", limits.NAME_CHARS)


def _is_older_copy(session: Session, record: SourceChat, incoming: _IncomingChat) -> bool:
    """Return whether `incoming` is an older copy of the stored chat, which must not undo later changes."""
    path = record.data.get("path")
    if path and record.data.get("watched") == record.data["origin"] and Path(path).exists():
        return True
    stored_turns = source_chats.list_turn_metadata(session, record.space, record.chat)
    newest_time = max((entry.time or 0 for entry in incoming.entries), default=0)
    return len(incoming.entries) < len(stored_turns) and newest_time <= stored_turns[-1].said_at


def _is_different_chat(session: Session, record: SourceChat, incoming: _IncomingChat) -> bool:
    """Return whether the filename of `record` now holds a different chat, which must not alter the first."""
    changed_hints = {
        hint
        for hint, value in incoming.identity_hints.items()
        if value and record.data.get(hint) not in (None, value)
    }
    if not changed_hints or not incoming.entries:
        return False
    stored_entries = to_diff_entries(source_chats.list_turn_metadata(session, record.space, record.chat))
    if "integrity" in changed_hints or record.data.get("gone") or incoming.file.path is None:
        return (
            2 * diff.count_common_entries(stored_entries, incoming.entries)
            <= min(len(stored_entries), len(incoming.entries)) + 1
            < 2 * len(stored_entries)
        )
    return False


def _find_fork_point(
    tx: SpaceTransaction, incoming: _IncomingChat, sibling_records: Sequence[SourceChat]
) -> tuple[SourceChat | None, list[int], float]:
    """Return the parent of the branch `incoming`, their common turn ids and the time of the fork."""
    best_match: tuple[SourceChat | None, list[int], float] = (
        None,
        [],
        _get_first_timestamp(incoming.entries),
    )
    visible_entries = get_visible_entries(incoming.parsed_file.chat)
    tombstone_keys = [
        tombstones.build_tombstone_key(message)._replace(external_id=None) for message in visible_entries[0]
    ]
    # The parent may have been renamed since the header was written, so try all the character's chats.
    named_parents = [
        candidate
        for candidate in sibling_records
        if candidate.key == f"{incoming.file.character_key}/{incoming.parsed_file.parent}"
    ]
    for candidate in [*named_parents, *sibling_records]:
        forgotten_indexes = tombstones.find_forgotten_indexes(tx.session, candidate.space, tombstone_keys)
        stored_turns = source_chats.list_turn_metadata(tx.session, candidate.space, candidate.chat)
        entries = [
            entry
            for index, entry in enumerate(match_stored_digests(visible_entries, stored_turns))
            if index not in forgotten_indexes
        ]
        stored_entries = to_diff_entries(stored_turns)
        start = next(
            (i for i, entry in enumerate(stored_entries) if entries and entry.content == entries[0].content),
            len(stored_entries),
        )
        pairs = zip(stored_entries[start:], entries, strict=False)
        common_count = next(
            (
                n
                for n, (stored_entry, branch_entry) in enumerate(pairs)
                if stored_entry.content != branch_entry.content
            ),
            None,
        )
        common_count = (
            min(len(stored_entries) - start, len(entries)) if common_count is None else common_count
        )
        # Every chat opens with the same greeting, but only a copy has it at the same time.
        common_pairs = zip(stored_entries[start : start + common_count], entries, strict=False)
        is_copy = any(
            branch_entry.time is None or abs((stored_entry.time or 0) - branch_entry.time) < 1
            for stored_entry, branch_entry in common_pairs
        )
        if candidate in named_parents or (is_copy and common_count > len(best_match[1])):
            end = start + common_count if common_count else 0
            divergence_time = min(
                _get_first_timestamp(stored_entries[end:]), _get_first_timestamp(entries[common_count:])
            )
            fork_time = (
                max(divergence_time, stored_turns[end - 1].said_at + diff.TIME_STEP_SECONDS / 2)
                if end
                else divergence_time
            )
            best_match = (candidate, [turn.id for turn in stored_turns[:end]], fork_time)
        if candidate in named_parents:
            break
    return best_match


def _get_first_timestamp(entries: list[DiffEntry]) -> float:
    return next((entry.time for entry in entries if entry.time is not None), time.time())
