"""Builders for the files that frontends write, and queries for what memoryd imported from them."""

import json
import threading
from datetime import UTC, datetime, timedelta

from sqlmodel import select

from memoryd.core.config import SourceSettings
from memoryd.core.types import ExtractionState, LinkRelation, MemoKind
from memoryd.store.memos import memos, views
from memoryd.store.messages import turns
from memoryd.store.system import state
from memoryd.store.tables import Memo, Turn
from tests.helpers.database import get_database

CHAT_START_TIME = datetime(2024, 5, 1, 12, tzinfo=UTC)
MIRA_SPACE = "sillytavern/default-user/Mira"


def get_live_turns(memory, space="default"):
    query = select(Turn).where(Turn.space == space, Turn.state == "live").order_by(*turns.CHAT_ORDER)
    with get_database(memory).read() as session:
        return session.exec(query).all()


def get_turn_texts(memory, space="default"):
    return [turn.text for turn in get_live_turns(memory, space)]


def get_memo_texts(memory, space="default", kind=MemoKind.FACT):
    with get_database(memory).read() as session:
        return sorted(memo.text for memo in views.list_memos(session, space, kind))


def get_problem_messages(memory):
    with get_database(memory).read() as session:
        return [problem["message"] for problem in state.get_problems(session).values()]


def record_extraction(memory, space, message_text, fact_text=None, replaces=None, **fields):
    """Mark the message with `message_text` as extracted.

    If `fact_text` is given, store it as a fact that cites the message and conflicts with the fact whose text
    is `replaces`.
    """
    turn = next(turn for turn in get_live_turns(memory, space) if turn.text == message_text)
    with get_database(memory).write(space) as tx:
        tx.session.get_one(Turn, turn.id).work = ExtractionState.DONE
        if fact_text:
            values = {"space": space, "kind": MemoKind.FACT, "text": fact_text, "said_at": 0} | fields
            memo = memos.add_memo(tx, Memo(**values), [turn])
            if replaces:
                replaced_memo = tx.session.exec(
                    select(Memo).where(Memo.space == space, Memo.text == replaces)
                ).one()
                memos.add_link(tx, memo.id, replaced_memo.id, LinkRelation.CONFLICTS)
            memos.update_statuses(tx, [memo.id])


def create_source_poller(memory, **settings):
    """Configure a source, and return a function that polls it once."""
    memory.settings.sources["app"] = SourceSettings(**settings)
    watcher = memory.sources.create_watcher("app", memory.settings.sources["app"])
    return lambda: watcher.poll_source(threading.Event())


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1), "utf-8")
    return path


def write_jsonl(path, records):
    """Write `records` to `path` as SillyTavern does: atomically, and without a trailing newline."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".draft")
    temporary_path.write_text(
        "\n".join(json.dumps(record, ensure_ascii=False) for record in records), "utf-8"
    )
    return temporary_path.replace(path)


def build_chat_line(text, minute, user=True, **extra_fields):
    send_date = (CHAT_START_TIME + timedelta(minutes=minute)).isoformat()
    return {
        "name": "Ann" if user else "Mira",
        "is_user": user,
        "send_date": send_date,
        "mes": text,
    } | extra_fields


def build_dialogue(*message_texts, start=0):
    """Build chat lines from `message_texts`: a greeting, then user and character alternately."""
    return [
        build_chat_line(text, start + index, user=index % 2 == 1) for index, text in enumerate(message_texts)
    ]


def save_chat(data_directory, name, lines, card="Mira", account="default-user", **metadata):
    header = {"user_name": "unused", "character_name": "unused", "chat_metadata": metadata}
    return write_jsonl(data_directory / account / "chats" / card / f"{name}.jsonl", [header, *lines])


def build_chatgpt_node(parent, role, text, time=None, kind="text", **extra_fields):
    content = {"content_type": kind, "parts": text if isinstance(text, list) else [text]}
    return {
        "parent": parent,
        "message": {"author": {"role": role}, "create_time": time, "content": content} | extra_fields,
    }


def build_chatgpt_conversation():
    voice_parts = [
        {"content_type": "image_asset_pointer"},
        {"content_type": "audio_transcription", "text": "And Oslo?"},
    ]
    mapping = {
        "root": {"parent": None, "message": None},
        "rules": build_chatgpt_node("root", "user", "Be brief", kind="user_editable_context"),
        "hidden": build_chatgpt_node(
            "rules", "user", "Context", metadata={"is_visually_hidden_from_conversation": True}
        ),
        "ask": build_chatgpt_node("hidden", "user", "Is Bergen wet?", 1_700_000_000),
        "abandoned": build_chatgpt_node("ask", "assistant", "No.", 1_700_000_005),
        "thought": build_chatgpt_node("ask", "assistant", "Hmm", 1_700_000_006, "thoughts"),
        "note": build_chatgpt_node("thought", "assistant", "Asks about rain", 1_700_000_007, recipient="bio"),
        "tool": build_chatgpt_node("note", "tool", "Saved", 1_700_000_008),
        "answer": build_chatgpt_node(
            "tool", "assistant", "Very \ue200cite\ue202turn0\ue201【3†source】.", None
        ),
        "voice": build_chatgpt_node("answer", "user", voice_parts, 1_700_000_020, "multimodal_text"),
    }
    return {
        "id": "c1",
        "title": None,
        "update_time": 1_700_000_020,
        "current_node": "voice",
        "mapping": mapping,
    }


def build_claude_conversation():
    def build_message(uuid, parent, sender, second, *blocks):
        created_at = f"2025-01-01T00:00:{second:02}Z"
        fields = {"uuid": uuid, "parent_message_uuid": parent, "sender": sender, "created_at": created_at}
        return fields | {"text": "This block is not supported", "content": list(blocks)}

    thinking = {"type": "thinking", "thinking": "They keep bees"}
    messages = [
        build_message("a", "00000000", "human", 1, {"type": "text", "text": "I keep bees"}),
        build_message("b", "a", "assistant", 2, {"type": "text", "text": "First try"}),
        build_message("c", "a", "assistant", 9, thinking, {"type": "text", "text": "How many hives?"}),
    ]
    return {"uuid": "k1", "name": "", "updated_at": "2025-01-01T00:00:09Z", "chat_messages": messages}


def build_webui_row(chat_id="w1", user="ann", text="I row on Sundays"):
    details = '<details type="reasoning" done="true"><summary>Thought</summary>Hmm</details>\nOn which lake?'
    messages = {
        "q": {"parentId": None, "role": "user", "content": text, "timestamp": 1_700_000_000},
        "old": {
            "parentId": "q",
            "role": "assistant",
            "content": "Regenerated away",
            "timestamp": 1_700_000_001,
        },
        "a": {
            "parentId": "q",
            "role": "assistant",
            "content": details,
            "timestamp": 1_700_000_000,
            "done": True,
        },
    }
    history = {"messages": messages, "currentId": "a"}
    return {
        "id": chat_id,
        "user_id": user,
        "updated_at": 1_700_000_002,
        "chat": {"history": history},
        "meta": {},
    }
