"""Recording chats from the message windows that frontends resend: deduplication, swipes and chat identity."""

import random
from datetime import UTC, datetime, timedelta

import pytest
from sqlmodel import select

from memoryd.core.types import UNDATED_BEFORE, Message
from memoryd.sources.proxy.recorder import WindowRecorder
from memoryd.store.erasure import tombstones
from memoryd.store.messages import messages, turns
from memoryd.store.tables import Turn
from tests.helpers.database import get_database

SPACE = "aria"


def build_window(*texts):
    """Build messages with alternating roles, ending with the user. An "A:" or "U:" prefix sets the role."""
    roles = {"A:": "assistant", "U:": "user"}
    return [
        Message(roles.get(text[:2], "user" if (len(texts) - index) % 2 else "assistant"), text)
        for index, text in enumerate(texts)
    ]


class WindowSender:
    def __init__(self, db):
        self.db, self.recorder = db, WindowRecorder(db)

    def send_window(self, *texts, reply=None, chat=None):
        return self.recorder.record_window(
            SPACE, build_window(*texts), reply and Message("assistant", reply), chat
        )

    def list_turns(self):
        with self.db.read() as session:
            stored_turns = session.exec(select(Turn).order_by(*turns.CHAT_ORDER))
            return [turn for turn in stored_turns if turn.state in turns.VISIBLE_STATES]

    def list_chats(self):
        by_chat = {}
        for turn in self.list_turns():
            by_chat.setdefault(turn.chat, []).append(turn.text)
        return sorted(by_chat.values())


@pytest.fixture
def frontend(memory):
    return WindowSender(get_database(memory))


def test_resent_history_is_stored_once_with_sliding_window(frontend):
    chat = []
    for index in range(12):
        chat += [f"u{index}"]
        frontend.send_window(*chat[-5:], reply=f"r{index}")
        chat += [f"r{index}"]
    assert frontend.list_chats() == [chat]
    assert not any(turn.backlog for turn in frontend.list_turns())


def test_repeated_identical_messages_are_all_stored(frontend):
    chat = []
    for _ in range(25):
        frontend.send_window(*chat, "go on", reply="ok")
        chat += ["go on", "ok"]
    assert frontend.list_chats() == [chat]


def test_swipe_replaces_reply_and_next_request_determines_selected_reply(frontend):
    frontend.send_window("u1", reply="r1")
    frontend.send_window("u1", "r1", "u2", reply="first")
    frontend.send_window("u1", "r1", "u2", reply="second")
    assert frontend.list_chats() == [["u1", "r1", "u2", "second"]]
    frontend.send_window("u1", "r1", "u2", "first", "u3", reply="r3")
    assert frontend.list_chats() == [["u1", "r1", "u2", "first", "u3", "r3"]]
    assert not any(turn.backlog for turn in frontend.list_turns())


def test_same_first_message_on_another_day_starts_new_chat(frontend):
    yesterday = datetime.now(UTC) - timedelta(days=1)
    with frontend.db.write(SPACE) as tx:
        old_messages = [
            Message("user", "Good morning", None, yesterday),
            Message("assistant", "r1", None, yesterday),
        ]
        messages.add_messages(tx, "old", old_messages)
    frontend.send_window("Good morning", reply="s1")
    frontend.send_window("Good morning", reply="s2")
    assert frontend.list_chats() == [["Good morning", "r1"], ["Good morning", "s2"]]


def test_failed_swipe_preserves_reply(frontend):
    frontend.send_window("u1", reply="r1")
    frontend.send_window("u1")
    assert frontend.list_chats() == [["u1", "r1"]]


@pytest.mark.parametrize("other_window", [("yes",), ("v1", "s1", "yes")])
def test_same_last_message_with_different_history_is_not_swipe(frontend, other_window):
    frontend.send_window("u1", "r1", "yes", reply="r2")
    frontend.send_window(*other_window, reply="s2")
    assert frontend.list_chats() == sorted([["u1", "r1", "yes", "r2"], [*other_window, "s2"]])


def test_chats_with_same_greeting_are_stored_separately(frontend):
    greeting = "Welcome, traveller. " * 10 + "Sit."
    frontend.send_window(greeting, "u1", reply="ok")
    frontend.send_window(greeting, "v1", reply="ok")
    frontend.send_window(greeting, "u1", "ok", "u2", reply="r2")
    frontend.send_window(greeting, "v1", "ok", "v2", reply="s2")
    assert frontend.list_chats() == [[greeting, "u1", "ok", "u2", "r2"], [greeting, "v1", "ok", "v2", "s2"]]
    assert [turn.state for turn in frontend.list_turns() if turn.text == greeting] == ["live", "copy"]


def test_chats_with_same_first_exchange_split_when_they_diverge(frontend):
    frontend.send_window("hi", reply="Hello")
    frontend.send_window("hi", reply="Hello")
    frontend.send_window("hi", "Hello", "u2", reply="r2")
    frontend.send_window("hi", "Hello", "v2", reply="s2")
    assert frontend.list_chats() == [["hi", "Hello", "u2", "r2"], ["hi", "Hello", "v2", "s2"]]


def test_rewound_chat_preserves_messages_and_allows_swipes(frontend):
    history = ["u1", "r1", "u2", "r2", "u3", "r3", "u4"]
    frontend.send_window(*history, reply="r4")
    frontend.send_window(*history[:3], reply="again")
    frontend.send_window(*history[:3], reply="once more")
    frontend.send_window(*history[:3], "once more", "v3", reply="s3")
    frontend.send_window(*history, "r4", "u5", reply="r5")
    assert frontend.list_chats() == [[*history, "r4", "once more", "v3", "s3", "u5", "r5"]]


def test_unseen_history_is_undated_and_awaits_approval(frontend):
    frontend.send_window("u1", "r1", "u2", reply="r2")
    assert [(turn.work, turn.said_at < UNDATED_BEFORE) for turn in frontend.list_turns()] == [
        *[("held", True)] * 2,
        *[("pending", False)] * 2,
    ]


def test_note_appended_to_every_request_is_stored_once(frontend):
    frontend.send_window("U:1", "U:note", reply="A:1")
    frontend.send_window("U:1", "A:1", "U:2", "U:note", reply="A:2")
    frontend.send_window("U:1", "A:1", "U:2", "U:note", reply="A:swiped")
    assert frontend.list_chats() == [["U:1", "U:note", "A:1", "U:2", "A:swiped"]]


def test_note_is_stored_once_when_chat_sends_no_history(frontend):
    for index in range(2):
        frontend.send_window(f"U:{index}", "U:note", reply=f"A:{index}", chat="one")
    assert frontend.list_chats() == [["U:0", "U:note", "A:0", "U:1", "A:1"]]


def test_instruction_merged_into_latest_message_is_removed_on_next_request(frontend):
    note, chat = "\n\nStay in character.", []
    for index in range(3):
        frontend.send_window(*chat, f"u{index}{note}", reply="swiped")
        frontend.send_window(*chat, f"u{index}{note}", reply=f"r{index}")
        chat += [f"u{index}", f"r{index}"]
    assert frontend.list_chats() == [["u0", "r0", "u1", "r1", f"u2{note}", "r2"]]
    assert not any(turn.backlog for turn in frontend.list_turns())


def test_named_chat_can_send_only_new_message(frontend):
    for text in ("u1", "yes", "yes"):
        frontend.send_window(text, reply="ok", chat="one")
    frontend.send_window("u1", reply="other", chat="two")
    assert frontend.list_chats() == [["u1", "ok", "yes", "ok", "yes", "ok"], ["u1", "other"]]


def test_forgotten_text_in_resent_history_is_not_stored(frontend):
    secret = "I owe the bank 4000 euros"
    frontend.send_window(secret, reply="r1")
    with frontend.db.write(SPACE) as tx:
        tombstones.add_tombstones(tx, [tombstones.TombstoneKey(secret)])
        messages.retract_messages(tx, [frontend.list_turns()[0].id])
    frontend.send_window(secret, "r1", "u2", reply="r2")
    assert frontend.list_chats() == [["r1", "u2", "r2"]]


def test_space_with_another_recorder_is_not_recorded(frontend):
    with frontend.db.write(SPACE) as tx:
        tx.update_space(recorder="sillytavern")
    assert frontend.send_window("u1", reply="r1") is False
    assert frontend.list_chats() == []


@pytest.mark.parametrize("seed", range(4))
def test_interleaved_chats_with_swipes_match_frontend_state(frontend, seed):
    rng = random.Random(seed)
    chats = [["Greetings"] for _ in range(3)]
    for step in range(50):
        chat = rng.choice(chats)
        if len(chat) > 1 and rng.random() < 0.3:
            chat.pop()
        else:
            chat.append("go on" if len(chat) > 1 and rng.random() < 0.4 else f"u{step}")
        frontend.send_window(*chat[-rng.randint(2, 9) :], reply=f"r{step}")
        chat.append(f"r{step}")
    assert frontend.list_chats() == sorted(chats)


@pytest.mark.parametrize("text", ["u{}", "go on"])
@pytest.mark.parametrize("failed_indexes", [{1}, {3}, {2, 3}])
def test_failed_recording_is_stored_on_next_request(frontend, failed_indexes, text):
    chat = []
    for index in range(6):
        chat.append(text.format(index))
        if index not in failed_indexes:
            frontend.send_window(*chat, reply="ok")
        chat.append("ok")
    assert frontend.list_chats() == [chat]
    assert {turn.work for turn in frontend.list_turns()} == {"pending"}


@pytest.mark.parametrize("window_size", [5, 6, 7])
def test_failed_recording_is_stored_from_sliding_window(frontend, window_size):
    chat = []
    for index in range(24):
        chat.append(f"u{index}")
        if index not in (4, 20):
            frontend.send_window(*chat[-window_size:], reply="ok")
        chat.append("ok")
    assert frontend.list_chats() == [chat]
