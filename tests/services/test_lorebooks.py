"""Lorebook import, export and editing in every supported format."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memoryd.core.errors import InvalidInputError, NotFoundError
from memoryd.formats.books import parse_lorebook, serialize_lorebook
from memoryd.formats.cards import read_document
from memoryd.formats.entry import LorebookEntry
from memoryd.store.erasure import tombstones
from tests.helpers.database import get_database
from tests.helpers.lore_files import (
    CHARACTER,
    CHARACTER_BOOK,
    LOREBOOK_V3,
    WORLD_INFO,
    build_card,
    encode_charx,
    encode_json,
    encode_png,
)

FORMATS = ["world-info", "card-v2", "card-v3", "lorebook-v3", "character-book"]


@pytest.fixture
def lorebooks(memory):
    return memory.lorebooks


def export_document(lorebooks, *args):
    return json.loads(lorebooks.export_book("s", *args))


@pytest.mark.parametrize(
    ("data", "format", "document"),
    [
        (encode_json(WORLD_INFO), "world-info", WORLD_INFO),
        (b"\xef\xbb\xbf" + encode_json(build_card(2)), "card-v2", build_card(2)),
        (encode_png(chara=build_card(2)), "card-v2", build_card(2)),
        (encode_png(chara=build_card(2), CCV3=build_card(3)), "card-v3", build_card(3)),
        (encode_charx(build_card(3)), "card-v3", build_card(3)),
        (b"\xff\xd8cover" + encode_charx(build_card(3)), "card-v3", build_card(3)),
        (encode_json(LOREBOOK_V3), "lorebook-v3", LOREBOOK_V3),
        (encode_json(CHARACTER_BOOK), "character-book", CHARACTER_BOOK),
    ],
    ids=range(8),
)
def test_round_trip_is_lossless_and_reimport_adds_nothing(lorebooks, data, format, document):
    first_report = lorebooks.import_book("s", data, "book")
    assert export_document(lorebooks, format) == document
    for name in ("book", "renamed"):
        second_report = lorebooks.import_book("s", data, name)
        assert (second_report.added, second_report.updated, second_report.unchanged) == (
            0,
            0,
            first_report.added,
        )
    assert export_document(lorebooks, format) == document


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_exports_all_entries(lorebooks, format):
    lorebooks.import_book("s", encode_json(WORLD_INFO), "one")
    lorebooks.import_book("s", encode_json(build_card(3)), "two")
    lorebooks.add_entry("s", LorebookEntry(title="Mine", text="By hand.", keys=["mine"], whole_words=False))
    data = lorebooks.export_book("s", format)
    assert lorebooks.import_book("t", data, "all").added == 9
    fields = set(LorebookEntry.model_fields)
    assert [entry.model_dump(include=fields) for entry in lorebooks.list_entries("t")] == [
        entry.model_dump(include=fields) for entry in lorebooks.list_entries("s")
    ]
    assert lorebooks.import_book("s", data, "all").added == 0
    assert all(name in data for name in (b"x_colour", b"x_entry", b"x_tool", b"priority"))
    assert export_document(lorebooks, "world-info", "one") == WORLD_INFO


def test_world_info_settings_survive_card_round_trip(lorebooks):
    lorebooks.import_book("s", encode_json(WORLD_INFO), "one")
    card_entry = export_document(lorebooks, "card-v3")["data"]["character_book"]["entries"][0]
    assert card_entry["enabled"] is True
    assert card_entry["insertion_order"] == 7
    assert card_entry["extensions"]["sticky"] == 3
    lorebooks.import_book("t", lorebooks.export_book("s", "card-v3"), "card")
    world_info_entry = json.loads(lorebooks.export_book("t"))["entries"]["0"]
    assert all(
        world_info_entry[name] == WORLD_INFO["entries"]["0"][name]
        for name in ("position", "depth", "group", "key")
    )


def test_import_reports_stored_but_unsupported_features(lorebooks):
    notes = " ".join(lorebooks.import_book("s", encode_json(WORLD_INFO), "book").not_acted_on)
    assert all(word in notes for word in ("probability", "groups", "timers", "position"))
    assert "filters" not in notes


def test_edit_changes_only_given_fields_and_survives_reimport(lorebooks):
    lorebooks.import_book("s", encode_json(WORLD_INFO), "book")
    lorebooks.edit_entry("s", lorebooks.list_entries("s")[0].id, {"text": "Dark now.", "disable": True})
    assert lorebooks.import_book("s", encode_json(WORLD_INFO), "book").unchanged == 6
    expected = copy.deepcopy(WORLD_INFO)
    expected["entries"]["0"] |= {"content": "Dark now.", "disable": True}
    assert export_document(lorebooks) == expected


def test_changed_file_updates_entries_but_unrelated_file_with_same_name_does_not(lorebooks):
    lorebooks.import_book("s", encode_json(WORLD_INFO), "book")
    changed_document = copy.deepcopy(WORLD_INFO)
    changed_document["entries"]["0"]["content"] = "Rebuilt."
    changed_document["entries"]["7"]["sticky"] = 2
    changed_document["x_editor"] = None
    report = lorebooks.import_book("s", encode_json(changed_document), "book")
    assert (report.added, report.updated) == (0, 2)
    assert export_document(lorebooks) == changed_document
    unrelated_document = {"entries": {"0": {"uid": 0, "key": ["moon"], "content": "Another world."}}}
    assert lorebooks.import_book("s", encode_json(unrelated_document), "book").added == 1
    assert len(export_document(lorebooks)["entries"]) == 7


def test_forgotten_text_is_not_reimported(memory, lorebooks):
    with get_database(memory).write("s") as tx:
        tombstones.add_tombstones(tx, [tombstones.TombstoneKey("The ferry sank.")])
    assert lorebooks.import_book("s", encode_json(WORLD_INFO), "book").forgotten == 2
    assert b"ferry" not in lorebooks.export_book("s")


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        (b"", "not valid JSON"),
        (b"\x80\x81 binary", "not UTF-8"),
        (b"[1]", "not an object"),
        (b'{"entries": 3}', "no entries"),
        (b'{"entries": {"0": {"content": "x", "order": NaN}}}', "NaN"),
        (
            b'{"entries": [{"content": "fine"}, {"content": "x", "key": [], "order": "soon"}]}',
            "'1' has a bad order",
        ),
        (b'{"entries": [{"text": "another program"}]}', "no content or keys"),
        (b'{"entries": [], "x": ' + b"[" * 200 + b"]" * 200 + b"}", "nested"),
        (b"[" * 100_000, "not valid JSON"),
        (encode_json({"entries": [{"content": "x" * 100_001}]}), "over the limit"),
        (encode_json(CHARACTER), "no lorebook"),
        (encode_png(), "no character card"),
        (encode_png(chara=build_card(2))[:200], "truncated"),
        (encode_charx(build_card(3))[:100], "cannot be read"),
    ],
    ids=range(14),
)
def test_invalid_file_is_rejected_without_partial_import(lorebooks, data, expected_error):
    with pytest.raises(InvalidInputError, match=expected_error):
        lorebooks.import_book("s", data, "book")
    assert lorebooks.list_entries("s") == []


def test_invalid_edits_are_rejected(lorebooks):
    entry = lorebooks.add_entry("s", LorebookEntry(text="Kept."))
    for changes in ({"text": " "}, {"logic": 9}, {"colour": "red"}, {"keys": ["\0"]}):
        with pytest.raises(InvalidInputError):
            lorebooks.edit_entry("s", entry.id, changes)
    with pytest.raises(NotFoundError):
        lorebooks.edit_entry("other", entry.id, {"text": "x"})
    assert lorebooks.list_entries("s") == [entry]


FIELD_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5), st.lists, max_leaves=3
)
FIELD_NAMES = st.sampled_from(
    ["key", "keys", "comment", "name", "order", "enabled", "extensions", "uid", "x", "position"]
)


@settings(max_examples=100)
@given(st.lists(st.dictionaries(FIELD_NAMES, FIELD_VALUES, max_size=3), max_size=2), st.text(max_size=5))
def test_arbitrary_entry_is_rejected_or_round_trips(entries, content):
    document = {"entries": {str(n): entry | {"content": content} for n, entry in enumerate(entries)}}
    try:
        book = parse_lorebook(read_document(encode_json(document)))
    except InvalidInputError:
        return
    for format in FORMATS:
        reparsed_book = parse_lorebook(
            read_document(serialize_lorebook(book.entries, book.metadata, format, "name"))
        )
        assert [entry for entry, _ in reparsed_book.entries] == [entry for entry, _ in book.entries]
