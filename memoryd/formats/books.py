"""Parsing and serialization of lorebooks.

The formats are World Info, a card's embedded book, a standalone character book and lorebook_v3.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.core.text import format_count, normalize_text
from memoryd.core.types import Json
from memoryd.core.validation import get_first_error
from memoryd.formats.cards import get_card_fields
from memoryd.formats.dialects import (
    ID_FIELD,
    EntryDialect,
    convert_passthrough_fields,
    get_field_names,
    parse_entry,
    serialize_entry,
)
from memoryd.formats.entry import LorebookEntry, split_decorators
from memoryd.formats.keys import looks_like_regex, parse_regex

LorebookFormat = Literal["world-info", "card-v2", "card-v3", "lorebook-v3", "character-book"]

_NUMBER = re.compile("0|[1-9][0-9]{0,8}")
_REQUIRED_CARD_TEXT = (
    *("description", "personality", "scenario", "first_mes", "mes_example", "creator_notes"),
    *("system_prompt", "post_history_instructions", "creator", "character_version"),
)


class LorebookMetadata(BaseModel):
    """The contents of a lorebook file other than its entries."""

    format: LorebookFormat
    book: Json = {}  # the book's own fields
    wrapper: Json = {}  # the card or lorebook_v3 object around the book


class OriginalEntry(BaseModel):
    """An entry as it appeared in the imported file. The text is omitted, so that it is stored only once."""

    dialect: EntryDialect
    slot: str  # its key in World Info's `entries`, or its index in a card's list
    fields: Json


ExportEntry = tuple[LorebookEntry, OriginalEntry | None]


@dataclass(frozen=True)
class ParsedLorebook:
    metadata: LorebookMetadata
    entries: list[tuple[LorebookEntry, OriginalEntry]]


def parse_lorebook(document: Json) -> ParsedLorebook:
    metadata, book = _unwrap_lorebook(document)
    raw_entries = book["entries"]
    keyed_entries = list(raw_entries.items() if isinstance(raw_entries, dict) else enumerate(raw_entries))
    if len(keyed_entries) > limits.LORE_ENTRIES:
        raise TooLargeError(f"A lorebook may have {limits.LORE_ENTRIES:,} entries at most.")
    metadata.book = {name: value for name, value in book.items() if name != "entries"}
    return ParsedLorebook(
        metadata, [_parse_keyed_entry(str(entry_key), fields) for entry_key, fields in keyed_entries]
    )


def _unwrap_lorebook(document: Json) -> tuple[LorebookMetadata, Json]:
    if (card := get_card_fields(document)) is not None:
        book = card.get("character_book")
        if not book:
            raise InvalidInputError(
                "The card has no lorebook. To use the card itself, run `memoryd space set --card`."
            )
        card = {name: value for name, value in card.items() if name != "character_book"}
        metadata = LorebookMetadata(
            format="card-v3" if document.get("spec") == "chara_card_v3" else "card-v2",
            wrapper=document | {"data": card} if "spec" in document else {"data": card},
        )
    elif document.get("spec") == "lorebook_v3":
        book = document.get("data")
        metadata = LorebookMetadata(format="lorebook-v3", wrapper=document | {"data": None})
    else:
        has_entry_list = isinstance(document.get("entries"), list)
        book = document
        metadata = LorebookMetadata(format="character-book" if has_entry_list else "world-info")
    if not isinstance(book, dict) or not isinstance(book.get("entries"), dict | list):
        raise InvalidInputError(
            "The file is not World Info, a character card or a lorebook_v3: it has no entries."
        )
    return metadata, book


def _parse_keyed_entry(entry_key: str, fields: Any) -> tuple[LorebookEntry, OriginalEntry]:
    if not isinstance(fields, dict) or not fields.keys() & {"content", "key", "keys", "uid"}:
        raise InvalidInputError(
            f"Entry {entry_key!r} is not a World Info or card entry: it has no content or keys."
        )
    is_world_info = "key" in fields or ("keys" not in fields and "insertion_order" not in fields)
    dialect: EntryDialect = "world_info" if is_world_info else "card"
    try:
        entry = parse_entry(fields, dialect)
    except ValidationError as error:
        first_error = get_first_error(error.errors())
        name = get_field_names(first_error.location[0], dialect)[0]
        raise InvalidInputError(f"Entry {entry_key!r} has a bad {name}: {first_error.reason}.") from None
    if fields.get("content") == entry.text:
        fields = fields | {"content": ""}
    return entry, OriginalEntry(dialect=dialect, slot=entry_key, fields=fields)


def list_unsupported_features(book: ParsedLorebook) -> list[str]:
    """Return one line for each feature that `book` uses and that memoryd stores but does not implement."""
    feature_counts = Counter(
        feature for entry, original in book.entries for feature in _iter_unsupported_features(entry, original)
    )
    notes = [
        f"{feature} ({format_count(entry_count, 'entry')})" for feature, entry_count in feature_counts.items()
    ]
    if any(book.metadata.book.get(name) for name in ("scan_depth", "token_budget", "recursive_scanning")):
        notes.append("the book's own scan depth, budget and recursion: the [lore] settings apply")
    return notes


def _get_character_filter(fields: Json) -> Json:
    """Return the `characterFilter` in `fields`. An entry converted to a card has it under `extensions`."""
    extensions = fields.get("extensions")
    character_filter = (extensions | fields if isinstance(extensions, dict) else fields).get(
        "characterFilter"
    )
    return character_filter if isinstance(character_filter, dict) else {}


def matches_character_filter(original: Json, char: str) -> bool:
    """Return whether the entry with the stored `OriginalEntry` `original` applies to the character `char`."""
    character_filter = _get_character_filter(original["fields"])
    if not isinstance(names := character_filter.get("names"), list) or not names:
        return True
    is_listed = normalize_text(char) in (normalize_text(str(name)) for name in names)
    return is_listed != bool(character_filter.get("isExclude"))


def _iter_unsupported_features(entry: LorebookEntry, original: OriginalEntry) -> Iterator[str]:
    fields = convert_passthrough_fields(original.fields, original.dialect, "world_info")
    if fields.get("useProbability", True) and fields.get("probability") not in (None, 100):
        yield "probability: a match always fires"
    if fields.get("group"):
        yield "inclusion groups: every member may fire"
    if any(fields.get(name) for name in ("sticky", "cooldown", "delay")):
        yield "timers: sticky, cooldown and delay"
    if fields.get("position") not in (None, 0, 1):
        yield "insertion position: lore goes in the memory block"
    if fields.get("triggers") or _get_character_filter(original.fields).get("tags"):
        yield "tag and generation filters"
    if any(value for name, value in fields.items() if name.startswith("match")):
        yield "matching keys in the card or persona"
    if set(split_decorators(entry.text)[0]) - {"activate", "dont_activate"}:
        yield "@@ decorators other than activate and dont_activate"
    regex_keys = filter(looks_like_regex, entry.keys + entry.secondary_keys)
    if not all(parse_regex(key.strip()) for key in regex_keys):
        yield "invalid or oversized regex keys: matched as plain text"


def serialize_lorebook(
    export_entries: Sequence[ExportEntry],
    metadata: LorebookMetadata | None,
    format: LorebookFormat,
    name: str,
) -> bytes:
    dialect: EntryDialect = "world_info" if format == "world-info" else "card"
    entries = _assign_entry_ids(export_entries, dialect)
    book = metadata.book if metadata else {}
    if format == "world-info":
        document = book | {"entries": entries}
    else:
        if not metadata or metadata.format == "world-info":
            book = {"name": name, "extensions": {}} | book
        document = _wrap_lorebook(book | {"entries": list(entries.values())}, metadata, format, name)
    # A lone surrogate can only be encoded as an escape, which is also how it was imported.
    return json.dumps(document, ensure_ascii=False, indent=4).encode(errors="backslashreplace")


def _assign_entry_ids(export_entries: Sequence[ExportEntry], dialect: EntryDialect) -> dict[str, Json]:
    """Serialize `export_entries` by key.

    Imported entries retain their ids; new and colliding ones get unused ids.
    """
    used_ids = {
        str(value) for _, o in export_entries if o for value in (o.slot, o.fields.get(ID_FIELD[o.dialect]))
    }
    unused_ids = (number for number in count() if str(number) not in used_ids)
    entries: dict[str, Json] = {}
    for entry, original in export_entries:
        if original is None:
            raw_entry, entry_key = serialize_entry(entry, dialect, None, "world_info"), ""
        else:
            raw_entry = serialize_entry(entry, dialect, original.fields, original.dialect)
            entry_key = original.slot
        if original is None or entry_key in entries or original.dialect != dialect:
            number = (
                int(entry_key)
                if _NUMBER.fullmatch(entry_key) and entry_key not in entries
                else next(unused_ids)
            )
            raw_entry[ID_FIELD[dialect]], entry_key = number, str(number)
        entries[entry_key] = raw_entry
    return entries


def _wrap_lorebook(book: Json, metadata: LorebookMetadata | None, format: LorebookFormat, name: str) -> Json:
    if format == "character-book":
        return book
    if format == "lorebook-v3":
        wrapper: Json = (
            metadata.wrapper if metadata and metadata.format == format else {"spec": "lorebook_v3"}
        )
        return wrapper | {"data": book}
    wrapper = metadata.wrapper if metadata and metadata.format.startswith("card") else {"data": {}}
    version = format[-1]
    if wrapper.get("spec") != f"chara_card_v{version}":
        default_fields: Json = dict.fromkeys(_REQUIRED_CARD_TEXT, "")
        default_fields |= {"name": name, "alternate_greetings": [], "tags": [], "extensions": {}}
        if version == "3":
            default_fields["group_only_greetings"] = []
        spec = {"spec": f"chara_card_v{version}", "spec_version": f"{version}.0"}
        wrapper = wrapper | spec | {"data": default_fields | wrapper["data"]}
    return wrapper | {"data": wrapper["data"] | {"character_book": book}}
