"""Changes to what is shared: a space's identity and a fact's `private` flag.

Invariant: both ends of a link are visible to the same spaces. A reader can therefore follow any link or
`successor_id` without a visibility check.
"""

import uuid
from collections.abc import Iterable
from dataclasses import replace

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.errors import InvalidInputError
from memoryd.core.space_names import SILLYTAVERN_PREFIX, Account, parse_account
from memoryd.core.types import LinkRelation, MemoKind, MemoStatus, RetirementReason
from memoryd.store.database import SpaceTransaction
from memoryd.store.memos import memos, visibility
from memoryd.store.system import spaces
from memoryd.store.tables import Link, Memo, SourceChat, Space, get_table

_OVERDUE_DATE = "1970-01-01"  # a `consolidated_on` that schedules a consolidation immediately
_memos, _spaces = get_table(Memo), get_table(Space)


def list_identity_spaces(session: Session, identity: str) -> list[str]:
    return sorted(session.exec(select(Space.name).where(Space.identity == identity)))


def find_accounts(session: Session, space_names: Iterable[str]) -> list[Account]:
    """Return the frontend account of each of `space_names` that belongs to one."""
    source_prefix = f"{SILLYTAVERN_PREFIX}:"
    query = select(SourceChat.source).where(col(SourceChat.source).startswith(source_prefix)).distinct()
    prefixes = {SILLYTAVERN_PREFIX, *(source.removeprefix(source_prefix) for source in session.exec(query))}
    return [account for name in space_names if (account := parse_account(name, prefixes))]


def set_identity(tx: SpaceTransaction, identity: str | None) -> SpaceTransaction:
    """Set or clear the identity of `tx.space`. Return the transaction to use from here on."""
    if identity == tx.identity:
        return tx
    if tx.identity:
        tx = _leave_identity(tx)
    return _join_identity(tx, identity) if identity else tx


def _join_identity(tx: SpaceTransaction, identity: str) -> SpaceTransaction:
    members = list_identity_spaces(tx.session, identity)
    for account in find_accounts(tx.session, [tx.space]):
        if any(
            other.frontend == account.frontend and other.name != account.name
            for other in find_accounts(tx.session, members)
        ):
            raise InvalidInputError(
                f"The space {tx.space!r} cannot join the identity {identity!r}, "
                "which has a space of another account."
            )
    revision = max(tx.revision, tx.lock_space(members[0]).revision if members else 0) + 1
    tx.update_space(identity=identity)
    tx = replace(tx, identity=identity, revision=revision)
    tx.update_members(revision=revision)
    tx.update_space(epoch=uuid.uuid4().hex)
    is_contributed = (_memos.c.space == tx.space) & visibility.IS_SHAREABLE
    # The review links the duplicates and conflicts between the facts of this space and those of the others.
    if members and tx.execute(sa.update(_memos).where(is_contributed).values(reviewed=False)).rowcount:
        tx.update_space(consolidated_on=_OVERDUE_DATE)
        tx.invalidate_indexes()
    elif members:  # the identity's profile needs no rebuild
        tx.update_space(profile_basis=spaces.get_space(tx.session, members[0]).profile_basis)
    return tx


def _leave_identity(tx: SpaceTransaction) -> SpaceTransaction:
    query = select(Memo.id).where(Memo.space == tx.space, visibility.IS_SHAREABLE)
    tx.invalidate_indexes()
    tx.update_members(profile_basis="")
    tx.update_space(identity=None)
    if delete_invalid_links(tx, tx.session.exec(query).all()):
        tx.update_members(consolidated_on=_OVERDUE_DATE)  # rebuilds the deleted profile lines
    return replace(tx, identity=None)


def set_private(tx: SpaceTransaction, fact: Memo, private: bool) -> None:
    """Set `private` on `fact`, its duplicates and its other versions. Each stays in its own space."""
    if fact.private == private:
        return
    versions, _ = memos.load_connected_memos(tx.session, [fact.id])
    for version in versions.values():
        version.private, version.revision = private, tx.revision
        version.reviewed &= private
    delete_invalid_links(tx, versions)
    tx.invalidate_indexes()


def delete_invalid_links(tx: SpaceTransaction, memo_ids: Iterable[int]) -> bool:
    """Restore the link invariant for the memos with `memo_ids`. Return whether a profile line was deleted.

    A profile line repeats the facts that it cites, so it is deleted with such a link. If the user edited or
    pinned it, it takes the visibility of the fact instead.
    """
    links = memos.list_links(tx.session, memo_ids)
    ends = memos.load_memos(tx.session, {i for link in links for i in (link.memo_id, link.other_id)})
    identities = visibility.get_identities(tx.session)

    def get_scope(memo: Memo) -> tuple[str | None, str | None, bool]:
        identity = identities.get(memo.space) if visibility.is_shareable(memo) else None
        return identity, None if identity else memo.space, memo.private

    def list_invalid_links() -> list[Link]:
        return [link for link in links if get_scope(ends[link.memo_id]) != get_scope(ends[link.other_id])]

    deleted_ids = set()
    for link in list_invalid_links():
        fact, line = ends[link.memo_id], ends[link.other_id]
        if link.relation != LinkRelation.CITED or line.ended == RetirementReason.ERASED:
            continue
        if line.is_user_controlled:
            line.space, line.private, line.revision = fact.space, fact.private, tx.revision
        else:
            deleted_ids.add(line.id)
    user_line_ids = {m.id for m in ends.values() if m.kind == MemoKind.PROFILE} - deleted_ids
    links = list({link.id: link for link in (*links, *memos.list_links(tx.session, user_line_ids))}.values())
    ends |= memos.load_memos(tx.session, {link.memo_id for link in links})
    invalid_links = list_invalid_links()
    memos.delete_links(tx, invalid_links)
    memos.delete_memos(tx, deleted_ids)
    for line_id in deleted_ids:
        tx.session.expunge(ends[line_id])
    unlinked_ids = {i for link in invalid_links for i in (link.memo_id, link.other_id)} - deleted_ids
    memos.update_statuses(tx, unlinked_ids)
    return any(ends[line_id].status == MemoStatus.CURRENT for line_id in deleted_ids)
