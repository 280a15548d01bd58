"""Lore activation: key matching, secondary keys, scan depth, recursion and the token budget."""

import random
import re

import pytest

from memoryd.context.activation import Lorebook
from memoryd.core.audience import Viewpoint
from memoryd.core.config import LoreSettings
from memoryd.store.tables import Memo


def build_lorebook(*entries, **settings):
    memos = [
        Memo(
            id=index,
            space="s",
            kind="lore",
            origin=entry.get("origin", "user"),
            said_at=0,
            text=entry.get("text", "-"),
            data=entry,
        )
        for index, entry in enumerate(entries)
    ]
    return Lorebook(memos, LoreSettings(**settings), Viewpoint("s"), "Aela", "Sam")


def get_activated_ids(lorebook, *messages, budget=10_000):
    return [hit.entry.id for hit in lorebook.activate_entries(messages, budget) if hit.fits]


@pytest.mark.parametrize(
    ("key", "options", "text", "should_activate"),
    [
        ("cat", {}, "The CAT's bowl", True),
        ("cat", {}, "two cats, a bobcat", False),
        ("cat", {}, "cats and a cat", True),
        ("cat", {"whole_words": False}, "two cats", True),
        ("black cat", {}, "black cats", True),
        ("Rose", {"case_sensitive": True}, "a rose", False),
        ("Rose", {"case_sensitive": True}, "ask Rose", True),
        ("猫", {}, "我的猫很好", True),
        ("Кот", {}, "который", True),
        ("c++", {}, "I write C++.", True),
        ("{{char}}'s bow", {}, "where is aela's bow", True),
        (" ", {}, "a b", False),
        ("/dragons?/", {}, "Dragons", False),
        ("/dragons?/i", {"case_sensitive": True}, "SnapDragons", True),
        ("/дракон/i", {}, "ДРАКОН", True),
        (r"/\bкот/", {}, "мой кот", False),
        (r"/^[\w]+$/m", {}, "x\nкот", False),
        (r"/(?<a>ha)\k<a>/", {}, "haha", True),
        (r"/\u{1F409}[^]x/u", {}, "🐉\nx", True),
        (r"/\x01Sam:[^\x01]*hello/", {}, "Sam: oh hello", True),
        ("/wolfs?/", {}, "wolf", True),
        ("/(?:dire |grey )?wolf/", {}, "wolf", True),
        (r"/\b(wyrm|Drake)s?\b/", {}, "two Drakes", True),
        ("/wyrm|drake/", {}, "drake", True),
        ("/a(/", {}, "see /a(/ here", True),
        ("/((a{999}){999}){999}/", {}, "aaa", False),
        ("cat", {"disable": True}, "cat", False),
        ("cat", {"constant": True}, "dog", True),
        ("cat", {"text": "@@activate\nx"}, "dog", True),
        ("cat", {"text": "@@dont_activate\nx"}, "cat", False),
    ],
)
def test_key_matching_follows_entry_options(key, options, text, should_activate):
    assert get_activated_ids(build_lorebook({"keys": [key], **options}), text) == (
        [0] if should_activate else []
    )


@pytest.mark.parametrize(("logic", "expected"), [(0, "011"), (1, "110"), (2, "100"), (3, "001")])
def test_secondary_keys_follow_selective_logic(logic, expected):
    entry = {"keys": ["gate"], "secondary_keys": ["north", "/op[e]n/"], "logic": logic}
    texts = ["gate", "north gate", "open north gate"]
    assert "".join(str(len(get_activated_ids(build_lorebook(entry), text))) for text in texts) == expected
    assert not get_activated_ids(build_lorebook(entry), "open north")
    assert all(get_activated_ids(build_lorebook(entry | {"selective": False}), text) for text in texts)


def test_entry_scan_depth_overrides_global_setting():
    entries = [{"keys": [key], "scan_depth": depth} for key in ("orc", "/orc/") for depth in (None, 3, 1, 0)]
    assert get_activated_ids(build_lorebook(*entries), "orc", "b", "c") == [1, 5]
    assert get_activated_ids(build_lorebook(*entries), "a", "orc", "c") == [0, 1, 4, 5]


def test_recursive_activation_follows_entry_options():
    castle_entry = {"keys": ["castle"], "text": "The king lives here."}
    king_entry = {"keys": ["king"], "text": "He wears a crown in his castle."}
    crown_entry = {"keys": ["crown"]}
    assert get_activated_ids(build_lorebook(castle_entry, king_entry, crown_entry), "castle") == [0, 1, 2]
    assert get_activated_ids(
        build_lorebook(castle_entry, king_entry, crown_entry, recursive=False), "castle"
    ) == [0]
    assert get_activated_ids(
        build_lorebook(castle_entry, king_entry | {"prevent_recursion": True}, crown_entry), "castle"
    ) == [0, 1]
    assert get_activated_ids(
        build_lorebook(castle_entry, king_entry | {"exclude_recursion": True}, crown_entry), "castle"
    ) == [0]
    assert get_activated_ids(
        build_lorebook(castle_entry, king_entry | {"delay_until_recursion": 1}), "castle"
    ) == [0, 1]
    assert (
        get_activated_ids(build_lorebook(castle_entry, king_entry | {"delay_until_recursion": 1}), "king")
        == []
    )
    assert get_activated_ids(
        build_lorebook(castle_entry, king_entry | {"origin": "llm"}, crown_entry), "castle"
    ) == [0, 1]


def test_activation_stops_at_first_entry_over_budget():
    def build_entry(order, text_length, **options):
        return {"keys": ["x"], "order": order, "text": "!" * text_length, **options}

    lorebook = build_lorebook(
        build_entry(1, 1), build_entry(5, 60), build_entry(9, 60), build_entry(0, 500, ignore_budget=True)
    )
    assert get_activated_ids(lorebook, "x", budget=100) == [2, 3]


def test_timed_out_regex_is_disabled_and_other_keys_still_activate():
    lorebook = build_lorebook({"keys": ["/(a|aa)+$/"]}, {"keys": ["orc"]})
    assert get_activated_ids(lorebook, "aa") == [0]
    assert get_activated_ids(lorebook, "orc " + "a" * 80 + "!") == [1]
    assert get_activated_ids(lorebook, "aa") == []


def test_plain_key_matching_equals_reference_regex():
    rng = random.Random(5)

    def generate_text(length):
        return "".join(rng.choices("abA_ -я", k=length))

    for _ in range(200):
        keys = [generate_text(rng.randint(1, 3)).strip() or "a" for _ in range(8)]
        chat_text = generate_text(25)
        patterns = [re.escape(key) if " " in key else rf"(?<!\w){re.escape(key)}(?!\w)" for key in keys]
        expected = [
            index for index, pattern in enumerate(patterns) if re.search(pattern, chat_text, re.A | re.I)
        ]
        assert (
            get_activated_ids(build_lorebook(*({"keys": [key]} for key in keys), recursive=False), chat_text)
            == expected
        )
