"""The search index of one space, synchronized with the database by revision.

Each version of a message or memo gets a new slot, and the slot of the previous version is disabled.
"""

import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memoryd.core.blobs import replace_blobs
from memoryd.core.types import MemoKind, MemoOrigin, MemoStatus, Role, TurnState
from memoryd.recall.index.postings import InvertedIndex
from memoryd.recall.index.statements import get_statement_parser
from memoryd.recall.index.terms import Lexicon, tokenize_text
from memoryd.recall.index.vectors import IndexArray, VectorRows, ensure_capacity
from memoryd.store.database import Database, Session
from memoryd.store.search import queries as store

KINDS = ("message", MemoKind.FACT.value, MemoKind.LORE.value, MemoKind.SUMMARY.value)
MESSAGE_KIND = KINDS.index("message")
FACT = KINDS.index(MemoKind.FACT.value)
ROLES = tuple(Role)
NO_SLOT = -1

_SESSION_GAP_SECONDS = 3600
_PARSED_CHARS = 2000  # a message's statements are counted in this prefix
_OVERHEAD_BYTES = 20_000


class ItemFlag(IntEnum):
    QUESTION = 1
    FIRST_PERSON = 2
    MENTIONS_TIME = 4
    RETIRED_FACT = 8  # a fact from this message has been replaced at some time
    ABOUT_SELF = 16  # it has a statement in the first person
    WRITTEN_FACT = 32  # a fact that an LLM or a person wrote, unlike the built-in extractor's quotations


# The first nine fields come from the database; the others are computed. Index files store these names:
# "sitting" is the first slot of the item's session, and "cues" holds `ItemFlag` bits.
ITEM_DTYPE = np.dtype(
    [
        *[("id", "i8"), ("said_at", "f8"), ("until", "f8"), ("digest", "u4"), ("chat", "u4")],
        *[("speaker", "u4"), ("kind", "u1"), ("role", "u1"), ("cues", "u1"), ("length", "u2")],
        *[("before", "i4"), ("after", "i4"), ("sitting", "i4"), ("position", "i4"), ("source", "i4")],
        *[("first_row", "i4"), ("rows", "i4"), ("relation", "u4"), ("relative", "u4")],
        ("statement_terms", "u1"),
    ],
    align=True,
)
_UNLINKED = (NO_SLOT, NO_SLOT, NO_SLOT, 0, NO_SLOT, 0, 0, 0, 0, 0)
_DISABLED = -np.inf  # the `until` value of an item that is excluded from every search


def compute_crc32(text: str | None) -> int:
    return zlib.crc32((text or "").encode())


def get_searchable_text(memo: store.Row) -> str:
    """Return the indexed text of `memo`. It includes a fact's cues, and a lore entry's title and keys."""
    if memo.kind != MemoKind.LORE:
        return "\n".join([memo.text, *memo.data.get("cues", ())])
    return " ".join([*dict.fromkeys([memo.subject, *memo.data.get("keys", ())]), memo.text])


def _get_valid_until(memo: store.Row) -> float:
    if memo.data.get("disable") or memo.status in (MemoStatus.WITHDRAWN, MemoStatus.ERASED):
        return _DISABLED
    # A summary that was merged into the recap stays searchable, since it has more detail.
    if memo.status == MemoStatus.CURRENT or (memo.kind, memo.status) == (MemoKind.SUMMARY, MemoStatus.MERGED):
        return np.inf
    return memo.retired_at or _DISABLED


class _SlotsById:
    def __init__(self, ids: NDArray[np.int64], slots: IndexArray) -> None:
        unique_ids, indexes = np.unique(ids[::-1], return_index=True)
        self._ids, self._slots = unique_ids, slots[::-1][indexes]

    def get_slots(self, ids: Sequence[int] | NDArray[np.int64]) -> IndexArray:
        if not len(self._ids):
            return np.full(len(ids), NO_SLOT)
        indexes = np.minimum(self._ids.searchsorted(ids), len(self._ids) - 1)
        return np.where(self._ids[indexes] == ids, self._slots[indexes], NO_SLOT)

    def set_slots(self, ids: NDArray[np.int64], slots: IndexArray) -> None:
        is_indexed = self.get_slots(ids) != NO_SLOT
        self._slots[self._ids.searchsorted(ids[is_indexed])] = slots[is_indexed]
        order = np.argsort(ids[~is_indexed])
        ids, slots = ids[~is_indexed][order], slots[~is_indexed][order]
        indexes = self._ids.searchsorted(ids)
        self._ids, self._slots = np.insert(self._ids, indexes, ids), np.insert(self._slots, indexes, slots)


class SpaceIndex:
    """The items, postings and vectors of one space. Hold `lock` to read or modify them."""

    def __init__(self, space: str, epoch: str, lexicon: Lexicon) -> None:
        self.space, self.epoch, self.lexicon = space, epoch, lexicon
        self.lock = threading.Lock()
        self.revision = 0
        self.unsaved_count = 0
        self.postings, self.vectors = InvertedIndex(), VectorRows()
        self.speaker_terms: dict[int, list[int]] = {}  # the terms of each speaker's name, by its CRC-32
        self.set_items(np.empty(0, ITEM_DTYPE))

    def set_items(self, items: NDArray[Any]) -> None:
        self.items = self._item_buffer = items
        self.total_length = int(items["length"].sum())
        self.newest_timestamp = float(items["said_at"].max(initial=0))
        self.name_terms = frozenset(term for terms in self.speaker_terms.values() for term in terms)
        turns = np.flatnonzero(items["kind"] == MESSAGE_KIND)
        memos = np.flatnonzero(items["kind"] != MESSAGE_KIND)
        self.slots = {
            "turn": _SlotsById(items["id"][turns], turns),
            "memo": _SlotsById(items["id"][memos], memos),
        }
        self._last_in_chat: dict[int, int] = {}
        self._cached_values: dict[Hashable, Any] = {}

    @property
    def nbytes(self) -> int:
        items = len(self.items) * (ITEM_DTYPE.itemsize + 32)
        return _OVERHEAD_BYTES + items + self.postings.nbytes + self.vectors.nbytes

    def get_cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, cached under `key` until the items change."""
        if key not in self._cached_values:
            self._cached_values[key] = compute()
        value: T = self._cached_values[key]
        return value

    def apply_changes(self, db: Database, revision: int, model: tuple[str, int] | None) -> None:
        """Apply all changes up to `revision`, and load the vectors of `model`, a (name, width) pair."""
        if model and model != (self.vectors.model, self.vectors.width):
            self.vectors = VectorRows(*model)
            self.items["rows"] = 0
        if revision <= (self.vectors.revision if model else self.revision):
            return
        with db.read() as session:
            for page in store.stream_changed_turns(session, self.space, self.revision):
                self._index_turns(page)
            for page in store.stream_changed_memos(session, self.space, self.revision):
                self._index_memos(session, page)
            self.revision = max(self.revision, revision)
            if model:
                for page in store.stream_changed_vectors(session, self.space, self.vectors.revision):
                    self._index_vectors(page)
                self.vectors.revision = revision

    def _index_turns(self, turns: Sequence[store.Row]) -> None:
        records = [
            (
                *(
                    turn_id,
                    said_at,
                    np.inf if state == TurnState.LIVE else _DISABLED,
                    compute_crc32(text),
                    compute_crc32(chat),
                ),
                *(self._register_speaker(name), MESSAGE_KIND, ROLES.index(role), 0, 0, *_UNLINKED),
            )
            for turn_id, chat, role, name, text, said_at, state in turns
        ]
        added_slots, removed_slots = self._upsert_items(
            "turn", np.array(records, ITEM_DTYPE), [replace_blobs(turn.text) for turn in turns]
        )
        for chat in set(self.items["chat"][removed_slots].tolist()):
            self._last_in_chat.pop(chat, None)
        chats = self.items["chat"][added_slots]
        for chat in {*chats.tolist(), *self.items["chat"][removed_slots].tolist()}:
            self._link_chat_messages(chat, added_slots[chats == chat])

    def _index_memos(self, session: Session, memos: Sequence[store.Row]) -> None:
        texts = [get_searchable_text(memo) for memo in memos]
        records = [
            (
                *(
                    memo.id,
                    memo.said_at,
                    _get_valid_until(memo),
                    compute_crc32(text),
                    0,
                    compute_crc32(memo.subject),
                ),
                KINDS.index(memo.kind),
                ROLES.index(Role.USER if memo.users_word else Role.ASSISTANT),
                (memo.kind == MemoKind.FACT and memo.origin != MemoOrigin.BUILTIN) * ItemFlag.WRITTEN_FACT,
                *(0, *_UNLINKED),
            )
            for memo, text in zip(memos, texts, strict=True)
        ]
        self._upsert_items("memo", np.array(records, ITEM_DTYPE), texts)
        slots = self.slots["memo"].get_slots([memo.id for memo in memos])
        sources = self.slots["turn"].get_slots([memo.said_in for memo in memos])
        self.items["source"][slots[slots != NO_SLOT]] = sources[slots != NO_SLOT]
        retired_statuses = (MemoStatus.SUPERSEDED, MemoStatus.MERGED)
        if retired_ids := [
            memo.id for memo in memos if memo.kind == MemoKind.FACT and memo.status in retired_statuses
        ]:
            source_slots = self.slots["turn"].get_slots(store.list_cited_turn_ids(session, retired_ids))
            self.items["cues"][source_slots[source_slots != NO_SLOT]] |= ItemFlag.RETIRED_FACT.value

    def _register_speaker(self, name: str | None) -> int:
        speaker_hash = compute_crc32(name)
        if name and speaker_hash not in self.speaker_terms:
            self.speaker_terms[speaker_hash] = self.lexicon.extract_terms(name)
            self.name_terms = self.name_terms.union(self.speaker_terms[speaker_hash])
        return speaker_hash

    def _upsert_items(
        self, item_type: str, new_items: NDArray[Any], texts: Sequence[str]
    ) -> tuple[IndexArray, IndexArray]:
        """Insert or replace `new_items`. Return the added slots and the disabled slots."""
        self._cached_values.clear()
        old_slots = self.slots[item_type].get_slots(new_items["id"])
        existing_indexes = np.flatnonzero(old_slots != NO_SLOT)
        old_versions, new_versions = self.items[old_slots[existing_indexes]], new_items[existing_indexes]
        compared_fields = ["digest", "chat", "speaker", "role", "said_at"]
        is_unchanged = old_versions[compared_fields] == new_versions[compared_fields]
        if item_type == "turn":
            is_unchanged &= old_versions["until"] == new_versions["until"]
        self.items["until"][old_slots[existing_indexes]] = np.where(
            is_unchanged, new_versions["until"], _DISABLED
        )
        # The store resets a vector whose text changed, and that change is read next.
        for field in ("first_row", "rows"):
            new_items[field][existing_indexes] = old_versions[field]
        new_items["cues"][existing_indexes] |= old_versions["cues"] & ItemFlag.RETIRED_FACT.value
        # A disabled memo may be restored, so it needs a slot for its vector.
        needs_slot = (new_items["until"] != _DISABLED) | (item_type == "memo")
        needs_slot[existing_indexes[is_unchanged]] = False
        added_slots = self._append_items(
            item_type, new_items[needs_slot], [texts[i] for i in np.flatnonzero(needs_slot).tolist()]
        )
        return added_slots, old_slots[existing_indexes[~is_unchanged]]

    def _append_items(self, item_type: str, new_items: NDArray[Any], texts: list[str]) -> IndexArray:
        start, end, lexicon = len(self.items), len(self.items) + len(new_items), self.lexicon
        slots = np.arange(start, end)
        if not texts:
            return slots
        documents, flags, statement_terms = [], [], []
        parser = get_statement_parser(lexicon)
        for row, indexed_text in enumerate(texts):
            # A fact's cues follow its first line. They add terms, but say nothing about the fact's form.
            text, _, cues = (
                indexed_text.partition("\n") if new_items["kind"][row] == FACT else (indexed_text, "", "")
            )
            text_words = tokenize_text(text)
            sentences = parser.parse_sentences(text[:_PARSED_CHARS], self.name_terms)
            statements = [sentence for sentence in sentences if sentence.is_statement]
            statement_terms.append(min(255, sum(len(sentence.topic_terms) for sentence in statements)))
            if parser.get_relation_terms(text_words) and (
                relative := parser.find_relative(text, self.name_terms)
            ):
                new_items["relation"][row], new_items["relative"][row] = relative
            documents.append(lexicon.convert_words_to_terms(text_words + tokenize_text(cues)))
            flags.append(
                ("?" in text or "？" in text) * ItemFlag.QUESTION
                + (not lexicon.first_person_words.isdisjoint(text_words)) * ItemFlag.FIRST_PERSON
                + (not lexicon.time_words.isdisjoint(text_words)) * ItemFlag.MENTIONS_TIME
                + any(sentence.is_first_person for sentence in statements) * ItemFlag.ABOUT_SELF
            )
        new_items["cues"] |= np.array(flags, np.uint8)
        new_items["statement_terms"] = statement_terms
        new_items["length"] = [min(len(terms), 65535) for terms in documents]
        self.postings.add_documents(start, documents)
        self._item_buffer = ensure_capacity(self._item_buffer, end)
        self._item_buffer[start:end] = new_items
        self.items = self._item_buffer[:end]
        self.slots[item_type].set_slots(new_items["id"], slots)
        self.vectors.item_slots[get_vector_rows(new_items)] = np.repeat(slots, new_items["rows"])
        self.total_length += int(new_items["length"].sum())
        self.newest_timestamp = max(self.newest_timestamp, float(new_items["said_at"].max()))
        self.unsaved_count += len(new_items)
        return slots

    def _link_chat_messages(self, chat: int, added_slots: IndexArray) -> None:
        """Link the messages of `chat` in time order.

        A gap over `_SESSION_GAP_SECONDS` starts a new session.
        """
        items, last_slot = self.items, self._last_in_chat.get(chat)
        if last_slot is not None:
            ordered_slots = self._sort_by_time(np.concatenate((added_slots, [last_slot])))
        if last_slot is None or ordered_slots[0] != last_slot:
            is_live = (
                (items["chat"] == chat) & (items["kind"] == MESSAGE_KIND) & (items["until"] != _DISABLED)
            )
            if not len(ordered_slots := self._sort_by_time(np.flatnonzero(is_live))):
                return
            items["before"][ordered_slots[0]] = NO_SLOT
            items["sitting"][ordered_slots[0]] = ordered_slots[0]
            items["position"][ordered_slots[0]] = 0
        is_session_gap = np.diff(items["said_at"][ordered_slots]) > _SESSION_GAP_SECONDS
        items["before"][ordered_slots[1:]] = ordered_slots[:-1]
        items["after"][ordered_slots[:-1]] = ordered_slots[1:]
        items["before"][ordered_slots[1:][is_session_gap]] = items["after"][
            ordered_slots[:-1][is_session_gap]
        ] = items["after"][ordered_slots[-1]] = NO_SLOT
        offsets: IndexArray = np.arange(len(ordered_slots))
        starts: IndexArray = offsets.copy()
        starts[1:][~is_session_gap] = 0
        session_starts: IndexArray = np.maximum.accumulate(starts)
        continued_slots = ordered_slots[session_starts == 0]
        session_slot, position = items["sitting"][ordered_slots[0]], items["position"][ordered_slots[0]]
        items["sitting"][ordered_slots] = ordered_slots[session_starts]
        items["position"][ordered_slots] = offsets - session_starts
        items["sitting"][continued_slots] = session_slot
        items["position"][continued_slots] += position
        self._last_in_chat[chat] = int(ordered_slots[-1])

    def _sort_by_time(self, slots: IndexArray) -> IndexArray:
        order: IndexArray = np.lexsort((self.items["id"][slots], self.items["said_at"][slots]))
        return slots[order]

    def _index_vectors(self, changed_rows: Sequence[store.Row]) -> None:
        vectors = self.vectors
        for item_type, slots_by_id in self.slots.items():
            if not (rows := [row for row in changed_rows if row[0] == item_type]):
                continue
            slots = slots_by_id.get_slots([row[1] for row in rows])
            blobs = [
                data if model == vectors.model and slot != NO_SLOT else b""
                for (_, _, model, data), slot in zip(rows, slots.tolist(), strict=True)
            ]
            counts = np.array([len(blob) // vectors.width for blob in blobs])
            is_indexed = slots != NO_SLOT
            self.items["first_row"][slots[is_indexed]] = (vectors.count + np.cumsum(counts) - counts)[
                is_indexed
            ]
            self.items["rows"][slots[is_indexed]] = counts[is_indexed]
            stacked = np.frombuffer(b"".join(blobs), np.int8).reshape(-1, vectors.width)
            vectors.append_rows(stacked, np.repeat(slots, counts))
            self.unsaved_count += len(stacked)


def get_vector_rows(items: NDArray[Any]) -> IndexArray:
    """Return the vector row indexes of `items`, concatenated in item order."""
    counts = items["rows"]
    ends = np.cumsum(counts)
    rows: IndexArray = np.repeat(items["first_row"] - (ends - counts), counts)
    return rows + np.arange(len(rows))
