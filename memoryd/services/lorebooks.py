"""Listing, adding, editing, importing and exporting the lore entries of a space."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from pydantic import ValidationError

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError, NotFoundError, TooLargeError
from memoryd.core.input_checks import validate_label
from memoryd.core.text import hash_text, sanitize_text
from memoryd.core.types import MemoKind, MemoOrigin, MemoStatus
from memoryd.core.validation import get_first_error
from memoryd.formats.books import (
    LorebookFormat,
    LorebookMetadata,
    OriginalEntry,
    ParsedLorebook,
    list_unsupported_features,
    parse_lorebook,
    serialize_lorebook,
)
from memoryd.formats.cards import read_document
from memoryd.formats.entry import LorebookEntry
from memoryd.store.database import Database, SpaceTransaction
from memoryd.store.erasure import tombstones
from memoryd.store.memo_data import MemoData, get_book_name
from memoryd.store.memos import memos, views
from memoryd.store.system import spaces
from memoryd.store.tables import Memo


@dataclass
class LorebookImportReport:
    book: str
    added: int = 0
    updated: int = 0
    unchanged: int = 0
    forgotten: int = 0  # skipped because they match a tombstone
    not_acted_on: Sequence[str] = ()


class LoreEntry(LorebookEntry):
    id: int
    origin: str
    book: str | None  # the imported book that it belongs to
    sources: list[str]


class LorebookService:
    def __init__(self, db: Database) -> None:
        self._db = db

    def list_entries(self, space: str) -> list[LoreEntry]:
        """Return the current entries of `space`, including disabled ones, oldest first."""
        with self._db.read() as session:
            lore_memos = _sort_by_id(views.list_memos(session, space, MemoKind.LORE))
            sources = views.get_source_ids(session, lore_memos)
        return [_to_lore_entry(memo, sources[memo.id]) for memo in lore_memos]

    def add_entry(self, space: str, entry: LorebookEntry) -> LoreEntry:
        """Add a user-written `entry`. Without keys or `constant`, only semantic search activates it."""
        validate_label("space", space)
        _validate_entry(entry)
        with self._db.write(space) as tx:
            return _to_lore_entry(memos.add_memo(tx, _build_memo(tx, entry, {})), [])

    def edit_entry(self, space: str, entry_id: int, changes: Mapping[str, Any]) -> LoreEntry:
        """Apply `changes` to an entry's fields and mark it as user-written, so that no job rewrites it."""
        with self._db.write(space) as tx:
            memo = views.get_memo(tx.session, space, entry_id)
            if memo.kind != MemoKind.LORE:
                raise NotFoundError(f"The space {space!r} has no lore entry with the id {entry_id}.")
            entry = _apply_changes(_to_entry(memo), changes)
            _validate_entry(entry)
            _overwrite_memo(tx, memo, entry, {})
            return _to_lore_entry(memo, views.get_source_ids(tx.session, [memo])[memo.id])

    def import_book(self, space: str, data: bytes, name: str) -> LorebookImportReport:
        """Atomically import the entries in the file contents `data` as the book `name`."""
        validate_label("space", space)
        validate_label("book name", name)
        book = parse_lorebook(read_document(data))
        for entry, original in book.entries:
            _validate_size(entry, f"Entry {original.slot!r}")
        with self._db.write(space) as tx:
            report = _merge_book(tx, book, name)
            if report.added or report.updated or not book.entries:
                _store_book_metadata(tx, book.metadata, name)
        report.not_acted_on = list_unsupported_features(book)
        return report

    def export_book(
        self, space: str, format: LorebookFormat = "world-info", book: str | None = None
    ) -> bytes:
        """Return all entries of `space`, or those of the imported `book`, as the contents of a JSON file."""
        with self._db.read() as session:
            # Reject an unknown space, so that a typo cannot overwrite a file with an empty book.
            if not spaces.get_space(session, space).revision:
                raise NotFoundError(f"There is no space {space!r}. See `memoryd space list`.")
            lore_memos = _sort_by_id(views.list_memos(session, space, MemoKind.LORE))
            book_memos = [
                book_memo
                for book_memo in views.list_memos(session, space, MemoKind.LOREBOOK)
                if book in (None, book_memo.subject)
            ]
        if book is not None:
            lore_memos = [memo for memo in lore_memos if memo.data.get("book") == book]
            if not lore_memos and not book_memos:
                raise NotFoundError(f"The space {space!r} has no imported book named {book!r}.")
        export_entries = [(_to_entry(memo), _get_original(memo)) for memo in lore_memos]
        metadata = LorebookMetadata.model_validate(book_memos[0].data) if len(book_memos) == 1 else None
        return serialize_lorebook(export_entries, metadata, format, book or space)


def _sort_by_id(lore_memos: Sequence[Memo]) -> list[Memo]:
    return sorted(lore_memos, key=lambda memo: memo.id)


def _to_entry(memo: Memo) -> LorebookEntry:
    return LorebookEntry.model_validate(memo.data | {"title": memo.subject, "text": memo.text})


def _get_original(memo: Memo) -> OriginalEntry | None:
    return OriginalEntry.model_validate(memo.data["original"]) if "original" in memo.data else None


def _to_lore_entry(memo: Memo, sources: list[str]) -> LoreEntry:
    fields = _to_entry(memo).model_dump()
    return LoreEntry(**fields, id=memo.id, origin=memo.origin, book=get_book_name(memo.data), sources=sources)


def _apply_changes(entry: LorebookEntry, changes: Mapping[str, Any]) -> LorebookEntry:
    if unknown_fields := changes.keys() - LorebookEntry.model_fields.keys():
        raise InvalidInputError(f"A lore entry has no field {min(unknown_fields)!r}.")
    try:
        return LorebookEntry.model_validate(entry.model_dump() | dict(changes))
    except ValidationError as error:
        first_error = get_first_error(error.errors())
        raise InvalidInputError(f"Bad {first_error.location[0]}: {first_error.reason}.") from None


def _validate_size(entry: LorebookEntry, label: str) -> None:
    keys = entry.keys + entry.secondary_keys
    if len(entry.text) > limits.LORE_CHARS or len(entry.title) + sum(map(len, keys)) > limits.LORE_CHARS:
        raise TooLargeError(f"{label} is over the limit of {limits.LORE_CHARS:,} characters.")


def _validate_entry(entry: LorebookEntry) -> None:
    _validate_size(entry, "The entry")
    if not entry.text.strip():
        raise InvalidInputError("A lore entry needs a text.")
    entry_texts = (entry.title, entry.text, *entry.keys, *entry.secondary_keys)
    if any(text != sanitize_text(text) for text in entry_texts):
        raise InvalidInputError("The entry contains a NUL or an invalid Unicode character.")


def _dump_activation_rules(entry: LorebookEntry) -> MemoData:
    rules = entry.model_dump(mode="json", exclude={"title", "text"}, exclude_defaults=True)
    return cast(MemoData, {"keys": entry.keys} | rules)


def _build_memo(tx: SpaceTransaction, entry: LorebookEntry, extra_data: MemoData) -> Memo:
    return Memo(
        space=tx.space,
        kind=MemoKind.LORE,
        subject=entry.title,
        text=entry.text,
        origin=MemoOrigin.USER,
        said_at=tx.now,
        data=_dump_activation_rules(entry) | extra_data,
    )


def _overwrite_memo(tx: SpaceTransaction, memo: Memo, entry: LorebookEntry, extra_data: MemoData) -> None:
    retained_data = {
        name: value for name, value in memo.data.items() if name not in LorebookEntry.model_fields
    }
    memo.data = cast(MemoData, retained_data) | _dump_activation_rules(entry) | extra_data
    memo.origin = MemoOrigin.USER
    memo.said_at = tx.now
    memos.update_memo_text(tx, memo, entry.text, entry.title)


def _compute_fingerprint(entry: LorebookEntry) -> str:
    return hash_text(entry.model_dump_json())


def _merge_book(tx: SpaceTransaction, book: ParsedLorebook, name: str) -> LorebookImportReport:
    """Skip the entries of `book` that already exist, update those that changed, and add the others."""
    report = LorebookImportReport(name)
    existing_memos = views.list_memos(tx.session, tx.space, MemoKind.LORE, history=True)
    # Match both the current and the imported fingerprint, so that a reimport reverts no edit or removal.
    fingerprint_counts: Counter[str | None] = Counter()
    for memo in existing_memos:
        current_fingerprint = (
            _compute_fingerprint(_to_entry(memo)) if memo.status == MemoStatus.CURRENT else None
        )
        fingerprint_counts.update({current_fingerprint, memo.data.get("imported_as")})
    memos_by_slot = {
        m.data["original"]["slot"]: m for m in _sort_by_id(existing_memos) if m.data.get("book") == name
    }
    forgotten_indexes = tombstones.find_forgotten_indexes(
        tx.session, tx.space, [tombstones.TombstoneKey(entry.text) for entry, _ in book.entries]
    )
    incoming_fingerprints = {_compute_fingerprint(entry) for entry, _ in book.entries}
    new_memos = []
    for index, (entry, original) in enumerate(book.entries):
        fingerprint = _compute_fingerprint(entry)
        extra_data: MemoData = {"book": name, "original": original.model_dump(), "imported_as": fingerprint}
        existing_memo = memos_by_slot.get(original.slot)
        if index in forgotten_indexes:
            report.forgotten += 1
        elif fingerprint_counts[fingerprint]:
            fingerprint_counts[fingerprint] -= 1
            if (
                existing_memo
                and existing_memo.data["imported_as"] == fingerprint
                and existing_memo.data | extra_data != existing_memo.data
            ):
                existing_memo.data = existing_memo.data | extra_data  # only pass-through fields changed
                report.updated += 1
            else:
                report.unchanged += 1
        elif (
            existing_memo
            and existing_memo.data["imported_as"] not in incoming_fingerprints
            and _has_same_subject(existing_memo, entry)
        ):
            _overwrite_memo(tx, existing_memo, entry, extra_data)
            report.updated += 1
        else:
            new_memos.append(_build_memo(tx, entry, extra_data))
    report.added = len(memos.add_memos(tx, [(memo, ()) for memo in new_memos]))
    return report


def _has_same_subject(memo: Memo, entry: LorebookEntry) -> bool:
    """Return True if `memo` and `entry` share a title, text or keys.

    Unrelated files may share a name and slots.
    """
    is_similar = (entry.title and entry.title == memo.subject) or entry.text == memo.text
    return memo.status == MemoStatus.CURRENT and bool(
        is_similar or (entry.keys and entry.keys == memo.data["keys"])
    )


def _store_book_metadata(tx: SpaceTransaction, metadata: LorebookMetadata, name: str) -> None:
    memos.delete_memos(
        tx,
        [
            old_memo.id
            for old_memo in views.list_memos(tx.session, tx.space, MemoKind.LOREBOOK)
            if old_memo.subject == name
        ],
    )
    memo = Memo(
        space=tx.space, kind=MemoKind.LOREBOOK, subject=name, text="", said_at=tx.now, origin=MemoOrigin.USER
    )
    memo.data = cast(MemoData, metadata.model_dump())
    memos.add_memo(tx, memo)
