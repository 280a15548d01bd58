"""Stores messages and memos in the space "s", and assembles prompts from it."""

import re
from datetime import UTC, datetime, timedelta

from memoryd.context.assembler import PromptRequest
from memoryd.core.types import LinkRelation, MemoKind, Message
from memoryd.store.memos import memos
from memoryd.store.messages import messages, turns
from memoryd.store.tables import Memo
from tests.helpers.database import get_database

START_TIME = datetime(2026, 1, 10, 12, tzinfo=UTC)
DATE_BLOCK = re.compile(r"\s*<recalled_memory>\nToday is [^\n]*\n</recalled_memory>")
SYSTEM_MESSAGE = {"role": "system", "content": "Be brief."}


def build_user_message(text):
    return {"role": "user", "content": text}


def strip_date_block(chat_messages):
    """Return `chat_messages` without a stable block that holds only the date."""
    stripped_messages = [
        message | {"content": DATE_BLOCK.sub("", message["content"])}
        if message["role"] == "system"
        else message
        for message in chat_messages
    ]
    return [message for message in stripped_messages if message != {"role": "system", "content": ""}]


def build_filler_messages(count):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": f"Move {n}: the knight takes a pawn."} for n in range(count)]


def store_messages(memory, *chat_messages, days=0, chat="main"):
    created_at = START_TIME + timedelta(days=days)
    with get_database(memory).write("s") as tx:
        return messages.add_messages(
            tx, chat, [Message(m["role"], m["content"], m.get("name"), created_at) for m in chat_messages]
        )


def add_memo(memory, text, turn_ids, kind=MemoKind.FACT, replaces=None, **data):
    with get_database(memory).write("s") as tx:
        memo = Memo(space="s", kind=kind, text=text, subject="User", said_at=0, data=data)
        memos.add_memo(tx, memo, list(turns.load_turns(tx.session, turn_ids).values()))
        if replaces:
            memos.add_link(tx, memo.id, replaces, LinkRelation.CONFLICTS)
        memos.update_statuses(tx, [memo.id])
        return memo.id


def assemble_prompt(memory, *chat_messages, budget=None, **options):
    while memory.recall.index_pending():
        pass
    options.setdefault("now", START_TIME)
    return memory.context.assemble_prompt(PromptRequest("s", chat_messages, budget, **options))
