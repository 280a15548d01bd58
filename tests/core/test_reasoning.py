"""Reasoning is removed from replies, and messages that revision 0001 stored with it are still identified."""

import pytest

from memoryd.core.text import hash_text, strip_reasoning_and_memory
from memoryd.core.types import Message
from memoryd.llm.responses import parse_response_object
from memoryd.server.proxy.transcript import RequestType, build_exchange
from memoryd.sources import changes, sync
from memoryd.sources.changes import SyncContext
from memoryd.sources.chat import ParsedChat, SourceCompleteness
from memoryd.store.erasure import tombstones
from memoryd.store.messages import messages
from tests.helpers.database import get_database
from tests.helpers.extraction import execute_sql
from tests.helpers.source_files import get_turn_texts, write_jsonl

DELIMITERS = [
    ("<think>", "</think>"),
    ("", "\n</think>\n"),
    ("<Thought>", "</Thought>"),
    ('<thinking level="high">', "</thinking>"),
    ("<reason>", "</reason>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>\n<|begin_of_solution|>"),
    ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
    ('<details type="reasoning" done="true">', "</details>"),
]


@pytest.mark.parametrize(("opening_tag", "closing_tag"), DELIMITERS)
def test_reasoning_is_removed_from_messages_and_llm_replies(opening_tag, closing_tag):
    reasoning = f'{opening_tag}Is `</think>` a tag? Draft: {{"facts": [1]}}{closing_tag}'
    assert strip_reasoning_and_memory(f"{reasoning}Hello") == "Hello"
    reply = {"choices": [{"message": {"content": reasoning + '{"facts": ["<think>a</think>"]}'}}]}
    assert parse_response_object(reply, {}) == {"facts": ["<think>a</think>"]}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("[THINK]truncated", ""),
        ("They greet me. </think> Hello", "Hello"),
        ("<think>an unclosed fence\n```\n</think>Hello", "Hello"),
        ("One.\n<think>a</think>Two.", "One.\nTwo."),
        ("<think>a</think>Use `<think>` and `</think>`.", "Use `<think>` and `</think>`."),
    ],
)
def test_only_reasoning_is_removed(content, expected):
    assert strip_reasoning_and_memory(content) == expected


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize(
    "content",
    [
        "`<think>` opens it and `</think>` closes it",
        "Like this:\n```xml\n<think>\nplan\n</think>\n```\nSee?",
        "~~~\n[THINK]plan[/THINK]\n~~~",
        "Put it between <think> and </think>, always.",
        "It writes **<think>** and then **</think>** around it.",
        "Put it in <think></think> tags.",
        "Send <error><reason>late</reason></error>",
        "What is `<recalled_memory>` for? And <memory_context>?",
    ],
)
def test_quoted_delimiters_are_preserved(content, role):
    assert strip_reasoning_and_memory(content, role) == content


def test_reasoning_is_stripped_only_from_assistant_messages(memory):
    question = "Why does it print <think>plan</think> first?"
    with get_database(memory).write("default") as tx:
        messages.add_messages(
            tx, "main", [Message("user", question), Message("assistant", "[THINK]a[/THINK]Habit")]
        )
    assert get_turn_texts(memory) == [question, "Habit"]


# Each message's role, raw content, and text in revision 0001.
LEGACY_CHAT = [
    ("user", "Is `<think>` closed by `</think>` in my logs?", "Is `` in my logs?"),
    ("assistant", "<thought>Their logs</thought>It is.", "<thought>Their logs</thought>It is."),
]
FILES_MESSAGE = '<attached_files>\n<file id="7"/>\n</attached_files>\n\nI owe the bank 4000 euros'


def resend_through_proxy(memory, chat):
    resent_messages = [{"role": role, "content": content} for role, content, _ in chat]
    parsed_exchange = build_exchange(
        [*resent_messages, {"role": "user", "content": "Thanks"}], RequestType.CHAT, "Welcome"
    )
    memory.recorder.record_window("default", parsed_exchange.window, parsed_exchange.reply)


def resend_through_import(memory, chat):
    resent_messages = [*(Message(role, content) for role, content, _ in chat), Message("user", "Thanks")]
    whole_chat = ParsedChat(
        "main", [*resent_messages, Message("assistant", "Welcome")], SourceCompleteness.COMPLETE
    )
    sync.sync_chat(get_database(memory), sync.build_source_chat("default", "main"), whole_chat, SyncContext())


RESEND_CASES = [
    (resend_through_proxy, [("user", FILES_MESSAGE, FILES_MESSAGE), *reversed(LEGACY_CHAT)]),
    (resend_through_import, LEGACY_CHAT),
]


@pytest.mark.parametrize(("resend_history", "chat"), RESEND_CASES)
def test_legacy_digests_match_resent_history(memory, resend_history, chat):
    with get_database(memory).write("default") as tx:
        ids = messages.add_messages(tx, "main", [Message(role, content) for role, content, _ in chat])
    for turn_id, (_, _, text) in zip(ids, chat, strict=True):
        statement = "UPDATE turn SET text = :text, digest = :digest WHERE id = :id"
        execute_sql(memory, statement, text=text, digest=hash_text(text), id=turn_id)
    resend_history(memory, chat)
    expected = [*(text for _, _, text in chat), "Thanks", "Welcome"]
    assert get_turn_texts(memory) == expected
    execute_sql(memory, "UPDATE message SET external_id = CAST(id AS TEXT)")
    memory.ingestion.ingest_pending_changes()
    assert get_turn_texts(memory) == expected


@pytest.mark.parametrize(("resend_history", "chat"), RESEND_CASES)
def test_legacy_tombstones_match_resent_history(memory, resend_history, chat):
    with get_database(memory).write("default") as tx:
        tombstones.add_tombstones(tx, [tombstones.TombstoneKey(text) for _, _, text in chat])
    resend_history(memory, chat)
    for role, content, _ in chat:
        execute_sql(
            memory, "INSERT INTO message (role, content) VALUES (:role, :content)", role=role, content=content
        )
    memory.ingestion.ingest_pending_changes()
    assert get_turn_texts(memory) == ["Thanks", "Welcome"]


@pytest.mark.parametrize("filename", ["log", "renamed"])
def test_unnamed_file_matches_the_chat_stored_as_legacy_text(memory, tmp_path, monkeypatch, filename):
    rows = [{"role": role, "content": content} for role, content, _ in LEGACY_CHAT]
    legacy_texts = {content: text for _, content, text in LEGACY_CHAT}
    with monkeypatch.context() as patch:
        patch.setattr(changes, "strip_reasoning_and_memory", lambda content, _: legacy_texts[content])
        memory.importer.import_path(write_jsonl(tmp_path / "log", rows))
    for turn_id, text in enumerate(legacy_texts.values(), 1):
        statement = "UPDATE turn SET text = :text, digest = :digest WHERE id = :id"
        execute_sql(memory, statement, text=text, digest=hash_text(text), id=turn_id)
    report = memory.importer.import_path(write_jsonl(tmp_path / filename, rows))
    assert (report.added_count, report.chats) == (0, {("default", "log")})
