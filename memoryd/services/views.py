"""The models that the read services return, and their construction from rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel

from memoryd.core.audience import decode_audience
from memoryd.core.types import UNDATED_BEFORE, DatePrecision, FactCategory, MemoKind, MemoStatus
from memoryd.formats.entry import ActivationRules
from memoryd.learn.consolidation.run import ConsolidationChange
from memoryd.store.database import Session
from memoryd.store.memos import browsing, memos, views, visibility
from memoryd.store.tables import Memo, Run, Turn

PAGE_SIZE = 40


def to_datetime(timestamp: float | None) -> datetime | None:
    """Convert `timestamp` to a UTC datetime; return None if it is missing or undated."""
    return datetime.fromtimestamp(timestamp, UTC) if timestamp and timestamp >= UNDATED_BEFORE else None


class MemoView(BaseModel):
    id: int
    space: str  # where it is stored; a shared fact may be read from another space
    kind: str
    text: str
    subject: str
    frame: str
    origin: str
    pinned: bool
    private: bool
    status: str
    said_at: datetime | None
    category: FactCategory | None
    cues: list[str]
    audience: list[str] | None  # the characters who know it; null means everyone
    date: str | None  # the date of the event, if the fact is one; the first day of a week or month
    date_precision: DatePrecision | None
    expires_at: datetime | None
    retired_at: datetime | None
    reason: str | None
    successor_id: int | None
    sources: list[str]


class MessageView(BaseModel):
    id: str
    chat: str
    role: str
    name: str | None
    text: str
    created_at: datetime | None
    state: str
    audience: list[str] | None


class MemoDetail(MemoView):
    messages: list[MessageView]
    history: list[MemoView]


class ConflictView(BaseModel):
    """Two current facts, of which the later may replace the earlier."""

    earlier: MemoView
    later: MemoView


class WithdrawalView(MemoDetail):
    revived: list[MemoView]  # the facts that it had replaced, which are current again


class ProfileView(BaseModel):
    text: str
    lines: list[MemoView]
    # By the id of a line that the user wrote: the facts that changed or were withdrawn since.
    updates: dict[int, list[MemoView]]


class RunView(BaseModel):
    id: int
    space: str
    at: datetime
    nightly: bool
    undone: bool
    changes: list[ConsolidationChange]


def build_memo_views(session: Session, listed_memos: Sequence[Memo]) -> list[MemoView]:
    sources = views.get_source_ids(session, listed_memos)
    return [
        MemoView(
            id=memo.id,
            space=memo.space,
            kind=memo.kind,
            text=memo.text,
            subject=memo.subject,
            frame=memo.frame,
            origin=memo.origin,
            pinned=memo.pinned,
            private=memo.private,
            status=memo.status,
            said_at=to_datetime(memo.said_at),
            category=memo.data.get("category"),
            audience=decode_audience(memo.audience),
            cues=memo.data.get("cues", []),
            date=memo.data.get("day"),
            date_precision=memo.data.get("precision", "day") if "day" in memo.data else None,
            expires_at=to_datetime(memo.expires_at),
            retired_at=to_datetime(memo.retired_at),
            reason=memo.reason,
            successor_id=memo.successor_id,
            sources=sources[memo.id],
        )
        for memo in listed_memos
    ]


def build_message_view(turn: Turn) -> MessageView:
    return MessageView(
        id=views.get_public_id(turn),
        chat=turn.chat,
        role=turn.role,
        name=turn.name,
        text=turn.text,
        created_at=to_datetime(turn.said_at),
        state=turn.state,
        audience=decode_audience(turn.witnesses),
    )


def build_run_view(session: Session, run: Run) -> RunView:
    changed_memos = memos.load_memos(
        session,
        {change[id_field] for change in run.changes for id_field in ("id", "other_id") if change[id_field]},
    )
    texts = {
        memo.id: memo.text
        for memo in changed_memos.values()
        if visibility.is_visible(session, run.space, memo)
    }
    changes = [
        ConsolidationChange(
            change["action"],
            change["id"],
            texts.get(change["id"], ""),
            change["other_id"],
            texts.get(change["other_id"], ""),
        )
        for change in run.changes
    ]
    run_time = datetime.fromtimestamp(run.at, UTC)
    return RunView(
        id=run.id, space=run.space, at=run_time, nightly=run.nightly, undone=run.undone, changes=changes
    )


@dataclass(frozen=True)
class ResultPage[T]:
    items: Sequence[T]
    total: int
    number: int
    pages: int


def paginate[T](items: Sequence[T], page_number: int, page_size: int = PAGE_SIZE) -> ResultPage[T]:
    """Return page `page_number` of `items`.

    The number is clamped to the last page, because a list may shrink between requests.
    """
    page_count = max(1, -(-len(items) // page_size))
    page_number = min(page_number, page_count)
    return ResultPage(
        items[(page_number - 1) * page_size : page_number * page_size], len(items), page_number, page_count
    )


class MemoListItem(MemoView):
    successor: str | None  # the successor's text
    rules: ActivationRules | None  # of a lore entry
    threads: list[str]  # a recap's open plot threads


@dataclass(frozen=True)
class RunExcerpt:
    run: RunView  # with only some of its changes
    total: int


def build_list_items(session: Session, listed_memos: Sequence[Memo]) -> list[MemoListItem]:
    successors = browsing.load_memos_in_order(
        session, [memo.successor_id for memo in listed_memos if memo.successor_id]
    )
    texts: dict[int | None, str] = {
        memo.id: memo.text for memo in successors if memo.status != MemoStatus.ERASED
    }
    return [
        MemoListItem(
            **dict(view),
            successor=texts.get(memo.successor_id),
            rules=ActivationRules.model_validate(memo.data) if memo.kind == MemoKind.LORE else None,
            threads=memo.data.get("threads", []),
        )
        for memo, view in zip(listed_memos, build_memo_views(session, listed_memos), strict=True)
    ]


def build_run_excerpt(session: Session, run: Run, changes: Sequence[dict[str, Any]]) -> RunExcerpt:
    partial_run = Run(**run.model_dump(exclude={"changes"}), changes=list(changes))
    return RunExcerpt(build_run_view(session, partial_run), len(run.changes))
