"""Consolidation queries: the memos to process, the run history, and undo."""

from collections.abc import Collection, Iterable, Sequence
from datetime import date, timedelta
from typing import Any

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.errors import NotFoundError
from memoryd.core.types import LinkRelation, MemoKind, MemoOrigin, MemoStatus, RetirementReason
from memoryd.store.database import SpaceTransaction
from memoryd.store.memos import memos, visibility
from memoryd.store.tables import Link, Memo, Run, Space

_PROFILE_RETENTION_SECONDS = 30 * 86_400
NON_PROFILE_CATEGORIES = ("instruction", "decision")  # they do not describe a person
FACT_CATEGORY = sa.func.coalesce(col(Memo.data)["category"].as_string(), "")


def match_current_memos(space: str, kind: MemoKind) -> tuple[sa.ColumnElement[bool], ...]:
    return visibility.match_visible_memos(space, kind), col(Memo.status) == MemoStatus.CURRENT


def list_due_spaces(session: Session, consolidation_date: date, scheduled_at: float) -> Sequence[str]:
    """Return the spaces not yet consolidated for `consolidation_date`.

    A stored date far in the future came from a wrong clock, so it counts as overdue.
    """
    consolidated_on = col(Space.consolidated_on)
    is_overdue = ~consolidated_on.between(
        consolidation_date.isoformat(), (consolidation_date + timedelta(days=1)).isoformat()
    )
    is_first_run = consolidated_on.is_(None) & ~col(Space.created_at).between(
        scheduled_at, scheduled_at + 2 * 86_400
    )
    return session.exec(select(Space.name).where(is_overdue | is_first_run)).all()


def list_unreviewed_ids(session: Session, space: str, kind: MemoKind) -> list[int]:
    query = select(Memo.id).where(*match_current_memos(space, kind), col(Memo.reviewed).is_(False))
    return sorted(session.exec(query.where(Memo.space == space)))


def list_expired_facts(session: Session, space: str, now: float) -> Sequence[Memo]:
    """Return the unpinned, unretired facts whose `expires_at` is at or before `now`."""
    query = select(Memo).where(Memo.space == space, Memo.kind == MemoKind.FACT, col(Memo.expires_at) <= now)
    return session.exec(query.where(col(Memo.ended).is_(None), col(Memo.pinned).is_(False))).all()


def count_current_memos(session: Session, space: str, kind: MemoKind, limit: int | None = None) -> int:
    limited_query = select(Memo.id).where(*match_current_memos(space, kind)).limit(limit).subquery()
    return session.connection().execute(sa.select(sa.func.count()).select_from(limited_query)).scalar_one()


def _match_profile_facts(space: str) -> tuple[sa.ColumnElement[bool], ...]:
    is_permanent = col(Memo.expires_at).is_(None) | col(Memo.pinned)
    return (
        *match_current_memos(space, MemoKind.FACT),
        visibility.IS_SHAREABLE,
        col(Memo.users_word).is_(True),
        is_permanent,
        FACT_CATEGORY.not_in(NON_PROFILE_CATEGORIES),
    )


def compute_profile_basis(session: Session, space: str) -> str:
    """Return a fingerprint that changes whenever the facts eligible for the profile change."""
    pinned_ids = sa.func.sum(sa.case((col(Memo.pinned), col(Memo.id)), else_=0))
    query = sa.select(sa.func.count(), sa.func.sum(Memo.id), sa.func.max(Memo.id), pinned_ids)
    totals = session.connection().execute(query.where(*_match_profile_facts(space))).one()
    return ":".join(map(str, totals)) if totals[0] else ""


def list_profile_facts(
    session: Session,
    space: str,
    limit: int,
    *,
    events: bool | None = None,
    ids: Collection[int] | None = None,
) -> Sequence[Memo]:
    """Return up to `limit` facts that are eligible for the profile, optionally only those with `ids`.

    `events` selects only events, or only other facts. Pinned and user-written facts come first, then
    constraints and ongoing states, then the others; each group newest first.
    """
    span = sa.func.coalesce(col(Memo.data)["span"].as_string(), "")
    query = select(Memo).where(*_match_profile_facts(space))
    if events is not None:
        query = query.where(span == "event" if events else span != "event")
    if ids is not None:
        query = query.where(col(Memo.id).in_(ids))
    is_user_controlled = col(Memo.pinned) | (col(Memo.origin) == MemoOrigin.USER)
    is_essential = (FACT_CATEGORY == "constraint") | (span == "ongoing")
    order = (is_user_controlled.desc(), is_essential.desc(), col(Memo.said_at).desc(), col(Memo.id).desc())
    return session.exec(query.order_by(*order).limit(limit)).all()


def delete_old_profiles(tx: SpaceTransaction) -> None:
    withdrawn_query = select(Memo.id).where(
        Memo.space == tx.space, Memo.kind == MemoKind.PROFILE, Memo.ended == RetirementReason.WITHDRAWN
    )
    memos.delete_memos(
        tx,
        tx.session.exec(
            withdrawn_query.where(col(Memo.retired_at) < tx.now - _PROFILE_RETENTION_SECONDS)
        ).all(),
    )


def create_run(tx: SpaceTransaction, nightly: bool) -> int:
    """Insert a run without changes, and return its id."""
    run = Run(space=tx.space, at=tx.now, nightly=nightly)
    tx.session.add(run)
    tx.session.flush()
    return run.id


def append_changes(tx: SpaceTransaction, run_id: int, changes: Iterable[dict[str, Any]]) -> None:
    run = tx.session.get_one(Run, run_id)
    run.changes = [*run.changes, *changes]


def list_recent_runs(session: Session, space: str | None, limit: int = 30, offset: int = 0) -> Sequence[Run]:
    """Return one page of the runs of `space`, or of all spaces if it is None, newest first."""
    query = select(Run) if space is None else select(Run).where(Run.space == space)
    return session.exec(query.order_by(col(Run.id).desc()).limit(limit).offset(offset)).all()


def count_runs(session: Session) -> int:
    return session.exec(select(sa.func.count()).select_from(Run)).one()


def _find_overruled_line_ids(session: Session, space: str) -> set[int]:
    """Return the ids of the profile lines that share a fact with one that the user edited or withdrew."""
    is_changed_by_user = (col(Memo.origin) == MemoOrigin.USER) | (
        col(Memo.ended) == RetirementReason.DISMISSED
    )
    query = select(Memo.id).where(visibility.match_visible_memos(space, MemoKind.PROFILE), is_changed_by_user)
    fact_ids = {link.memo_id for link in memos.list_links(session, session.exec(query), LinkRelation.CITED)}
    return {link.other_id for link in memos.list_links(session, fact_ids, LinkRelation.CITED)}


def undo_run(tx: SpaceTransaction, run_id: int | None = None) -> Run:
    """Revert the run `run_id`, by default the latest one not yet undone.

    Later runs do not repeat its decisions. The user's edits and withdrawals since then remain.
    """
    active_runs_query = select(Run).where(Run.space == tx.space, col(Run.undone).is_(False))
    run_query = (
        active_runs_query if run_id is None else active_runs_query.where(Run.id == min(run_id, 2**63 - 1))
    )
    if (run := tx.session.exec(run_query.order_by(col(Run.id).desc())).first()) is None:
        raise NotFoundError(f"The space {tx.space!r} has no such consolidation to undo.")
    run_memos = tx.session.exec(select(Memo).where(Memo.run_id == run.id)).all()
    created_memos = [
        m for m in run_memos if m.origin != MemoOrigin.USER and m.ended != RetirementReason.DISMISSED
    ]
    overruled_line_ids = _find_overruled_line_ids(tx.session, tx.space)
    created_ids = {memo.id for memo in created_memos}
    is_profile_replaced = any(memo.kind == MemoKind.PROFILE and memo.ended_run_id for memo in created_memos)
    memos.withdraw_memos(
        tx, memos.find_condensed_memos(tx.session, created_ids), "an earlier consolidation was undone"
    )
    affected_ids = set()
    for link in tx.session.exec(select(Link).where(Link.run_id == run.id)).all():
        if link.other_id in created_ids or link.relation != LinkRelation.CITED:
            affected_ids |= {link.memo_id, link.other_id}
            tx.session.delete(link)
    for memo in tx.session.exec(
        select(Memo).where(Memo.ended_run_id == run.id, visibility.match_visible_memos(tx.space))
    ).all():
        if memo.ended != RetirementReason.ERASED and not (
            memo.kind == MemoKind.PROFILE and (is_profile_replaced or memo.id in overruled_line_ids)
        ):
            memos.restore_memo(tx, memo)
            affected_ids.add(memo.id)
    for memo in created_memos:
        tx.session.expunge(memo)
    memos.delete_memos(tx, created_ids)
    memos.update_statuses(tx, affected_ids - created_ids)
    for memo in memos.load_memos(tx.session, affected_ids).values():
        memo.reviewed, memo.revision = True, tx.revision
    run.undone = True
    tx.update_members(profile_basis="")
    return run
