"""Markdown export. Chat text is escaped, so that it never renders as markup, a link or an image."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby

from memoryd.core.text import collapse_whitespace
from memoryd.core.types import UNDATED_BEFORE, MemoKind, MemoOrigin, MemoStatus
from memoryd.store.database import Session
from memoryd.store.erasure import texts
from memoryd.store.memos import views
from memoryd.store.memos.profile import read_profile
from memoryd.store.messages.turns import VISIBLE_STATES
from memoryd.store.system import spaces
from memoryd.store.tables import Memo

_MARKUP = re.compile(r"[\\`*_\[\]<>#|~&]")
_LIST_MARKER = re.compile(r"[-+=]|\d\d?[.)]")
_CONTROL = re.compile("[\0-\x08\x0e-\x1f\x7f-\x9f]")
_UNLIMITED_TOKENS = 10**9


def _escape_inline(text: str) -> str:
    line = collapse_whitespace(text if text.isprintable() else _CONTROL.sub("\ufffd", text))
    line = _MARKUP.sub(lambda match: f"\\{match[0]}", line)
    if marker := _LIST_MARKER.match(line):
        return f"{line[: marker.end() - 1]}\\{line[marker.end() - 1 :]}"
    return line


def _format_blockquote(text: str) -> str:
    return "".join(f"> {_escape_inline(line)}".rstrip() + "  \n" for line in text.splitlines()) + "\n"


def _format_time(timestamp: float | None, time_format: str = "%Y-%m-%d") -> str:
    is_dated = timestamp is not None and timestamp >= UNDATED_BEFORE
    return datetime.fromtimestamp(timestamp or 0, UTC).strftime(time_format) if is_dated else "undated"


def _format_fact(fact: Memo) -> str:
    notes = [_format_time(fact.said_at)]
    notes += ["story"] * (fact.frame == "story") + ["pinned"] * fact.pinned
    notes += ["written by hand"] * (fact.origin == MemoOrigin.USER)
    if fact.status != MemoStatus.CURRENT:
        notes.append(f"{fact.status} {_format_time(fact.retired_at)}: {_escape_inline(fact.reason or '')}")
    return f"- {_escape_inline(fact.text)} ({', '.join(notes)})\n"


def _format_lore_entry(entry: Memo) -> str:
    keys = _escape_inline(", ".join(entry.data.get("keys", []))) or "none"
    title = _escape_inline(entry.subject) or "Untitled"
    return f"### {title}\n\nKeys: {keys}\n\n{_format_blockquote(entry.text)}"


def _format_section(title: str, parts: Sequence[str]) -> str:
    return f"## {title}\n\n{''.join(parts).rstrip()}\n\n" if parts else ""


def stream_markdown(session: Session, space: str) -> Iterator[str]:
    def list_oldest_first(kind: MemoKind, history: bool = False) -> Sequence[Memo]:
        return views.list_memos(session, space, kind, history=history, read_only=True)[::-1]

    facts, prompt = list_oldest_first(MemoKind.FACT, history=True), spaces.get_space(session, space).prompt
    profile = read_profile(session, space, _UNLIMITED_TOKENS)
    profile_lines = [
        _format_fact(line) if line.id in profile.linked_ids else f"- {_escape_inline(line.text)}\n"
        for line in profile.lines
    ]
    recaps_and_summaries = [*list_oldest_first(MemoKind.RECAP), *list_oldest_first(MemoKind.SUMMARY)]
    yield f"# {_escape_inline(space)}\n\n"
    yield _format_section("Profile", profile_lines)
    yield _format_section(
        "Facts", [_format_fact(fact) for fact in facts if fact.status == MemoStatus.CURRENT]
    )
    yield _format_section(
        "Retired facts", [_format_fact(fact) for fact in facts if fact.status != MemoStatus.CURRENT]
    )
    yield _format_section("Lore", [_format_lore_entry(entry) for entry in list_oldest_first(MemoKind.LORE)])
    yield _format_section(
        "The story so far", [f"{_escape_inline(part.text)}\n\n" for part in recaps_and_summaries]
    )
    yield _format_section(
        "Stored prompt",
        [f"### {_escape_inline(name)}\n\n{_format_blockquote(prompt[name])}" for name in prompt],
    )
    turns = texts.stream_turns(session, space, "chat", "state", "role", "name", "said_at")
    visible_turns = (turn for turn, _, _ in turns if turn.state in VISIBLE_STATES)
    for chat, chat_turns in groupby(visible_turns, lambda turn: turn.chat):
        yield f"## Chat: {_escape_inline(chat)}\n\n"
        for _, _, _, role, name, said_at, text, _ in chat_turns:
            time_text = _format_time(said_at, "%Y-%m-%d %H:%M UTC")
            yield f"**{_escape_inline(name or role)}**, {time_text}\n\n{_format_blockquote(text)}"
