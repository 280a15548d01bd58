"""Resent history that differs from what was stored: injected notes and rewritten text."""

import re

import pytest

from memoryd.core.types import Message
from memoryd.sources.proxy.recorder import WindowRecorder
from tests.helpers.database import get_database
from tests.helpers.extraction import execute_sql
from tests.helpers.source_files import get_turn_texts

pytestmark = pytest.mark.postgres

NOTE = Message("user", "[Write in the present tense.]")
REPEATED_MESSAGE = "I took my insulin this morning"
OSLO_MESSAGE, ROME_MESSAGE = "Since last spring my city is Oslo", "Since last spring my city is Rome"


class SimulatedFrontend:
    """Holds a chat and, on each reply, records the messages that `build_prompt` returns for it."""

    def __init__(self, memory, build_prompt=list):
        self.memory, self.build_prompt, self.chat = memory, build_prompt, []

    def record_reply(self, text=None):
        reply = Message("assistant", text or f"Reply number {len(self.chat)} of the evening")
        self.memory.recorder.record_window("default", self.build_prompt(self.chat), reply)
        self.chat.append(reply)

    def send_messages(self, *user_texts):
        for text in user_texts:
            self.chat.append(Message("user", text))
            self.record_reply()

    def swipe_reply(self):
        self.record_reply(f"{self.chat.pop().content}, once more")

    @property
    def texts(self):
        return [message.content for message in self.chat]


def make_note_injector(depth, window_size=9):
    def build_prompt(chat):
        index = max(0, len(chat[-window_size:]) - depth)
        return [*chat[-window_size:][:index], NOTE, *chat[-window_size:][index:]]

    return build_prompt


@pytest.mark.parametrize("depth", range(5))
@pytest.mark.parametrize("template", ["Message {}", "go on"])
def test_note_at_any_depth_is_stored_once_across_swipes_and_restarts(memory, depth, template):
    frontend = SimulatedFrontend(memory, make_note_injector(depth))
    for index in range(10):
        frontend.send_messages(template.format(index))
        frontend.swipe_reply()
        memory.recorder = WindowRecorder(get_database(memory))
    stored_texts = get_turn_texts(memory)
    stored_texts.remove(NOTE.content)
    assert stored_texts == frontend.texts


def test_enabling_note_later_does_not_drop_repeated_messages(memory):
    frontend = SimulatedFrontend(memory)
    frontend.send_messages("Hello", "go on")
    frontend.build_prompt = make_note_injector(1)
    frontend.send_messages("go on", "go on")
    assert get_turn_texts(memory) == [*frontend.texts[:4], NOTE.content, *frontend.texts[4:]]


def test_detected_note_is_not_stored_in_other_chats(memory):
    SimulatedFrontend(memory, make_note_injector(0)).send_messages("Hello", "Goodbye")
    other_frontend = SimulatedFrontend(memory, make_note_injector(0))
    other_frontend.send_messages("Good evening")
    assert get_turn_texts(memory)[5:] == other_frontend.texts


def test_deleted_and_resent_text_is_not_classified_as_note(memory):
    frontend = SimulatedFrontend(memory)
    frontend.send_messages("Hello")
    frontend.chat.append(Message("user", "I keep bees"))
    frontend.send_messages("Tell me more about that, please", "Thanks")
    del frontend.chat[3]
    frontend.send_messages("Tell me more about that, please")
    assert get_turn_texts(memory)[-2:] == frontend.texts[-2:]


def test_text_repeated_next_to_another_message_is_stored_as_user_text(memory):
    frontend = SimulatedFrontend(memory, lambda chat: chat[-6:])
    for user_texts in (
        ["Hello"],
        [REPEATED_MESSAGE, "What shall I cook?"],
        ["Thanks"],
        [REPEATED_MESSAGE, "And for dinner?"],
        [REPEATED_MESSAGE],
    ):
        frontend.chat += [Message("user", text) for text in user_texts]
        frontend.record_reply()
    assert get_turn_texts(memory) == frontend.texts


def test_detected_note_text_is_stored_when_sent_alone(memory):
    frontend = SimulatedFrontend(memory, make_note_injector(0))
    frontend.send_messages("Hello", "Goodbye")
    frontend.build_prompt = list
    frontend.send_messages(NOTE.content)
    assert get_turn_texts(memory)[-2:] == frontend.texts[-2:]


def make_rewriter(rewrite, depths):
    """Return a prompt builder that applies `rewrite` to the messages at `depths` (0 is the newest)."""
    return lambda chat: [
        Message(message.role, rewrite(message.content, len(chat)))
        if len(chat) - 1 - index in depths
        else message
        for index, message in enumerate(chat)
    ]


def make_replacer(old, new):
    return make_rewriter(lambda text, _: text.replace(old, new), range(2, 99))


@pytest.mark.parametrize(
    "build_prompt",
    [
        make_rewriter(lambda text, _: text.replace("dear", "old"), range(4, 99)),
        make_rewriter(lambda text, _: text.replace(" my dear friend", ""), range(4, 99)),
        make_rewriter(lambda text, _: f"{text}\n\nBe brief.", [4]),
        make_rewriter(
            lambda text, message_count: text.replace("day 1 ", f"day 1 at {message_count} "), range(2, 99)
        ),
        make_replacer(
            "This is day 1 of it, my dear friend", "[An earlier message was left out at this point]"
        ),
        make_replacer("1 of it, my dear", "1 of it,"),
        make_replacer("day 1", "day 1 (see the attached calendar for all its dates)"),
        make_replacer("day 1", "day REDACTED"),
        make_replacer("This is day 1", "Ann: This is day 1"),
        make_rewriter(
            lambda text, message_count: (
                re.sub("day ([0-3])", r"night \1", text) if message_count > 9 else text
            ),
            range(99),
        ),
    ],
    ids=[
        "swap",
        "strip",
        "merged note",
        "macro",
        "placeholder",
        "cut",
        "insert",
        "mask",
        "prefix",
        "new script",
    ],
)
def test_frontend_rewrites_do_not_change_stored_text(memory, build_prompt):
    frontend = SimulatedFrontend(memory, build_prompt)
    for index in range(8):
        frontend.send_messages(f"This is day {index} of it, my dear friend")
        frontend.chat.pop()
        frontend.record_reply(f"The sun rises for time number {index}. " * 4 + "All is well.")
        assert get_turn_texts(memory) == frontend.texts


def test_resent_history_does_not_revert_database_edit(memory):
    frontend = SimulatedFrontend(memory)
    frontend.send_messages("Hello", OSLO_MESSAGE, "Well")
    execute_sql(
        memory, "UPDATE message SET content = :new WHERE content = :old", old=OSLO_MESSAGE, new=ROME_MESSAGE
    )
    memory.ingestion.ingest_pending_changes()
    frontend.send_messages("Nice weather", "Is it not?", "Quite")
    assert get_turn_texts(memory)[2] == ROME_MESSAGE


@pytest.mark.parametrize("statement", ["UPDATE message SET content = :new", "DELETE FROM message"])
@pytest.mark.parametrize("earlier_texts", [[], ["Hello"]])
def test_resent_history_does_not_revert_correction_of_latest_reply(memory, earlier_texts, statement):
    frontend = SimulatedFrontend(memory)
    frontend.send_messages(*earlier_texts, "Where do you live?")
    original_reply = frontend.texts[-1]
    execute_sql(memory, f"{statement} WHERE content = :old", old=original_reply, new=ROME_MESSAGE)
    memory.ingestion.ingest_pending_changes()
    for text in ("Nice weather", "Quite"):
        frontend.send_messages(text)
        frontend.swipe_reply()
    corrected_texts = [ROME_MESSAGE if text == original_reply else text for text in frontend.texts]
    assert get_turn_texts(memory) == [
        text for text in corrected_texts if text != ROME_MESSAGE or "UPDATE" in statement
    ]


@pytest.mark.parametrize("depth", range(3))
def test_note_between_group_speakers_is_stored_once(memory, depth):
    frontend = SimulatedFrontend(memory, make_note_injector(depth))
    for index in range(4):
        frontend.send_messages(f"Message {index}")
        frontend.record_reply()
        frontend.record_reply()
        frontend.swipe_reply()
    stored_texts = get_turn_texts(memory)
    stored_texts.remove(NOTE.content)
    assert stored_texts == frontend.texts
