"""Recording of proxy traffic: the window of recent messages that each request resends, and its reply."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

from memoryd.core import limits
from memoryd.core.legacy_text import find_stored_text, list_text_variants
from memoryd.core.text import hash_text, sanitize_text, strip_reasoning_and_memory
from memoryd.core.types import Message, Role
from memoryd.sources.changes import MAX_LATE_MESSAGES
from memoryd.sources.proxy import corrections, notes
from memoryd.sources.proxy.alignment import WindowEntry, WindowMatch, find_matches
from memoryd.store.database import Database, SpaceTransaction
from memoryd.store.erasure import tombstones
from memoryd.store.messages import messages, source_chats, turns
from memoryd.store.messages.window import (
    TurnNode,
    add_recurring_note,
    find_chats_by_digests,
    find_stored_digests,
    get_recurring_notes,
    list_recent_replies,
    list_retracted_replies,
    list_turn_nodes,
    record_fork,
)
from memoryd.store.system import spaces

RECORDER = "proxy"

_MAX_CANDIDATE_CHATS = 6
_MAX_REWIND_TURNS = 500  # how many turns before its end a chat may be resumed
_UNDATED_TIMESTAMP = 1.0
_QUOTABLE_REPLY_COUNT = 8
_QUOTE_MIN_CHARS = 20  # a user may repeat a shorter reply by coincidence
_FIRST_SWIPE_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class WindowMessage(Message):
    raw_content: str = ""  # `content` as the frontend sent it, with attachments and reasoning


@dataclass(frozen=True)
class _AppendPosition:
    """The point in a stored chat that a window continues. Without a `match`, the whole window is new."""

    chat: str
    outline: Sequence[TurnNode] = ()
    match: WindowMatch | None = None
    opening: Sequence[TurnNode] = ()  # the turns of another chat that began the same way


class _WindowComparison(NamedTuple):
    """A window and its candidate chats, both with recurring notes removed."""

    window: list[Message]
    entries: list[WindowEntry]
    outlines: dict[str, list[TurnNode]]

    def drop_messages(self, indexes: Collection[int]) -> _WindowComparison:
        return self._replace(
            window=[message for index, message in enumerate(self.window) if index not in indexes],
            entries=[entry for index, entry in enumerate(self.entries) if index not in indexes],
        )


def _normalize_messages(window: Sequence[Message]) -> list[Message]:
    normalized_messages = (
        WindowMessage(
            message.role,
            strip_reasoning_and_memory(sanitize_text(message.content[: limits.MESSAGE_CHARS]), message.role),
            message.name,
            raw_content=sanitize_text(_get_raw_content(message)[: limits.MESSAGE_CHARS]),
        )
        for message in window
    )
    return [message for message in normalized_messages if message.content]


def _get_raw_content(message: Message) -> str:
    return message.raw_content if isinstance(message, WindowMessage) else message.content


def _build_lines(tx: SpaceTransaction, window: Sequence[Message]) -> list[WindowEntry]:
    """A message that was stored as legacy text gets the digest of that text."""
    pairs = [(message.content, _get_raw_content(message)) for message in window]
    variants = (list_text_variants(*pair) for pair in pairs)
    candidates = {hash_text(text) for texts in variants if len(texts) > 1 for text in texts}
    stored_digests = find_stored_digests(tx.session, tx.space, candidates)
    return [
        WindowEntry(message.role, hash_text(find_stored_text(*pair, stored_digests)), len(message.content))
        for message, pair in zip(window, pairs, strict=True)
    ]


def _is_repeated_opening(match: WindowMatch, entries: Sequence[WindowEntry], now: float) -> bool:
    """Return whether `match` is an old chat's opening message sent again: a new chat, not a swipe."""
    matches_only_opening = (
        match.user_message_count == 1
        and match.window_index == len(entries) - 1
        and match.node.role == Role.USER
    )
    return matches_only_opening and now - match.node.said_at > _FIRST_SWIPE_SECONDS


def _find_merged_turn_edit(
    tx: SpaceTransaction, window: Sequence[Message], match: WindowMatch
) -> dict[int, Message]:
    """Return {turn id: corrected message} if the user turn before `match` contains a merged instruction.

    A frontend merges instructions only into the newest message, so the next `window` has the original text.
    """
    parent_id = match.node.parent
    if not (parent_id and match.is_leaf and match.window_index and match.consecutive_count == 1):
        return {}
    message, turn = window[match.window_index - 1], turns.load_turns(tx.session, [parent_id]).get(parent_id)
    if turn and turn.role == message.role == Role.USER and f"\n{message.content}\n" in f"\n{turn.text}\n":
        return {parent_id: message} if turn.text != message.content else {}
    return {}


def _build_comparison(
    tx: SpaceTransaction, window: Sequence[Message], chat_name: str | None
) -> _WindowComparison:
    session, space = tx.session, tx.space
    entries = _build_lines(tx, window)
    digests = [entry.digest for entry in entries]
    chats = [chat_name] if chat_name else find_chats_by_digests(session, space, digests, _MAX_CANDIDATE_CHATS)
    outlines = {
        chat: list_turn_nodes(session, space, chat, len(entries) + _MAX_REWIND_TURNS) for chat in chats
    }
    note_digests = get_recurring_notes(session, space)
    group_notes = [note for outline in outlines.values() for note in notes.find_group_notes(entries, outline)]
    moved_notes = [note for outline in outlines.values() for note in notes.find_moved_notes(entries, outline)]
    for note in (*group_notes, *moved_notes):
        if note.id not in note_digests:
            note_digests[note.id] = note.digest
            add_recurring_note(tx, note.id)
    outlines = (
        {chat: notes.remove_notes(note_digests, outline) for chat, outline in outlines.items()}
        if note_digests
        else outlines
    )
    in_group = bool(group_notes) or any(map(notes.is_group_chat, outlines.values()))
    comparison = _WindowComparison(list(window), entries, outlines)
    return _apply_corrections(
        tx, comparison.drop_messages(notes.find_note_indexes(set(note_digests.values()), entries, in_group))
    )


def _apply_corrections(tx: SpaceTransaction, comparison: _WindowComparison) -> _WindowComparison:
    """Keeps resent history from undoing an edit or a deletion of a reply in the `message` table."""
    entries, outlines, deleted = comparison.entries, {}, set[int]()
    digests = {node.digest for outline in comparison.outlines.values() for node in outline}
    for chat, outline in comparison.outlines.items():
        outlines[chat] = corrections.match_edited_replies(entries, outline, digests)
        if outline:
            retracted_ids = list_retracted_replies(tx.session, tx.space, chat, outline[0].said_at)
            deleted |= corrections.find_deleted_replies(entries, outlines[chat], retracted_ids, digests)
    return comparison._replace(outlines=outlines).drop_messages(deleted)


def _find_append_position(
    tx: SpaceTransaction, comparison: _WindowComparison, chat_name: str | None
) -> _AppendPosition:
    window, entries, outlines = comparison
    candidates = [
        (match, chat)
        for chat, outline in outlines.items()
        for match in find_matches(entries, outline)
        if (match.is_same_chat and not _is_repeated_opening(match, entries, tx.now))
        or (chat_name and match.is_reliable and len(entries) > 1)
        or _find_merged_turn_edit(tx, window, match)
    ]
    if candidates:
        match, chat = max(candidates, key=lambda pair: pair[0].sort_key)
        return _AppendPosition(chat, outlines[chat], match)
    if chat_name:
        return _AppendPosition(chat_name, outlines[chat_name])
    history_digests = [entry.digest for entry in entries[: _count_history_messages(window)]]
    openings = (outline[: len(history_digests)] for outline in outlines.values())
    opening = next((nodes for nodes in openings if [node.digest for node in nodes] == history_digests), ())
    return _AppendPosition(f"chat-{secrets.token_hex(4)}", opening=opening)


def _count_history_messages(window: Sequence[Message]) -> int:
    """Return the number of messages in `window` before its trailing user messages."""
    return max((index + 1 for index, message in enumerate(window) if message.role != Role.USER), default=0)


def _get_new_messages(window: Sequence[Message], position: _AppendPosition) -> list[Message]:
    """Return the messages of `window` after `position`, without notes that follow each user turn.

    This handles windows that are too short for `find_moved_notes` to detect the note.
    """
    start = position.match.window_index + 1 if position.match else 0
    note_digests = {
        node.digest
        for previous_node, node in pairwise(position.outline)
        if previous_node.role == node.role == Role.USER
    }
    return [
        message
        for index, message in enumerate(window[start:], start)
        if not (
            index
            and window[index - 1].role == message.role == Role.USER
            and hash_text(message.content) in note_digests
        )
    ]


def _set_timestamps(window: Sequence[Message], timestamps: Sequence[float]) -> list[Message]:
    return [
        replace(message, created_at=datetime.fromtimestamp(timestamp, UTC))
        for message, timestamp in zip(window, timestamps, strict=True)
    ]


def _extract_alphanumerics(text: str) -> str:
    return "".join(filter(str.isalnum, strip_reasoning_and_memory(text)))


class WindowRecorder:
    def __init__(self, db: Database) -> None:
        self._db = db

    def quotes_recent_reply(self, space: str, text: str) -> bool:
        """Whether `text` has the same letters and digits as one of the newest replies in `space`."""
        expected = _extract_alphanumerics(text)
        if len(expected) < _QUOTE_MIN_CHARS:
            return False
        with self._db.read() as session:
            replies = list_recent_replies(session, space, _QUOTABLE_REPLY_COUNT)
        return expected in map(_extract_alphanumerics, replies)

    def record_window(
        self, space: str, window: Sequence[Message], reply: Message | None = None, chat: str | None = None
    ) -> bool:
        """Store the new messages in `window`, and `reply`. Return False if `space` has a different recorder.

        A window is partial, so only a replaced reply or a merged instruction is ever retracted.
        """
        with self._db.read() as session:
            recorder = spaces.get_space(session, space).recorder
        if recorder not in (None, RECORDER):
            return False
        window, replies = _normalize_messages(window), _normalize_messages([reply] if reply else [])
        with self._db.write(space) as tx:
            if recorder is None and source_chats.claim_recorder(tx, RECORDER) != RECORDER:
                return False
            comparison = _build_comparison(tx, _exclude_forgotten(tx, window), chat)
            window, position = comparison.window, _find_append_position(tx, comparison, chat)
            if position.match:
                messages.edit_messages(tx, _find_merged_turn_edit(tx, window, position.match))
            _append_messages(tx, position, window, replies)
        return True


def _exclude_forgotten(tx: SpaceTransaction, window: Sequence[Message]) -> list[Message]:
    """Remove forgotten messages from `window`. They have no turn to match, so they would always look new."""
    history_length = _count_history_messages(window)
    timestamps = [_UNDATED_TIMESTAMP] * history_length + [tx.now] * (len(window) - history_length)
    tombstone_keys = [
        tombstones.TombstoneKey(message.content, timestamp, content=_get_raw_content(message))
        for message, timestamp in zip(window, timestamps, strict=True)
    ]
    forgotten_indexes = tombstones.find_forgotten_indexes(tx.session, tx.space, tombstone_keys)
    return [message for index, message in enumerate(window) if index not in forgotten_indexes]


def _append_messages(
    tx: SpaceTransaction, position: _AppendPosition, window: Sequence[Message], replies: list[Message]
) -> None:
    new_messages, match, outline = _get_new_messages(window, position), position.match, position.outline
    first_message = next(iter(new_messages + replies), None)
    if first_message is None:
        return
    if match and match.is_reliable and match.replies and first_message.role == Role.ASSISTANT:
        swiped_reply = match.replies[-1]
        if not new_messages and swiped_reply.digest == hash_text(first_message.content):
            return
        messages.retract_messages(tx, [swiped_reply.id])
        outline = [node for node in outline if node != swiped_reply]

    # A greeting or a swiped reply is live. Complete exchanges that the proxy did not see are backfill.
    history_length = _count_history_messages(new_messages)
    is_backfill = any(message.role == Role.USER for message in new_messages[:history_length])
    newest_time = outline[-1].said_at if outline else _UNDATED_TIMESTAMP
    now = max(tx.now, newest_time)
    timestamps = [node.said_at for node in position.opening] or [
        newest_time if is_backfill else now
    ] * history_length
    live_messages = new_messages[history_length:] + replies
    # A short gap in a known chat comes from a failed recording, and needs no accepted estimate.
    is_held = is_backfill and not (match and match.is_leaf and history_length <= MAX_LATE_MESSAGES)
    batches = [
        (_set_timestamps(new_messages[:history_length], timestamps), is_held),
        (_set_timestamps(live_messages, [now] * len(live_messages)), False),
    ]
    turn_ids = [
        turn_id
        for batch, batch_is_backfill in batches
        for turn_id in messages.add_messages(tx, position.chat, batch, batch_is_backfill)
        if turn_id
    ]
    if turn_ids and match and match.node != outline[-1]:
        record_fork(tx, position.chat, turn_ids[0], match.node.id)
