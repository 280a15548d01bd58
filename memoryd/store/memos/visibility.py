"""Which memos a space can read: its own, and the shared memos of the other spaces with its identity.

A shared memo is stored once, in the space that created it. A query that uses `Memo.space` instead of
`match_visible_memos` omits shared memos, but never exposes one.
"""

import sqlalchemy as sa
from sqlmodel import Session, select

from memoryd.core.types import MemoKind
from memoryd.store.tables import Memo, Space, get_table

type SpaceName = str | sa.BindParameter[str]

_SHAREABLE_KINDS = (MemoKind.FACT, MemoKind.PROFILE)
_memos, _spaces = get_table(Memo), get_table(Space)
_own_space = _spaces.alias("own_space")
IS_SHAREABLE = (
    sa.or_(*(_memos.c.kind == kind.value for kind in _SHAREABLE_KINDS))
    & (_memos.c.frame == "real")
    & ~_memos.c.private
)


def is_shareable(memo: Memo) -> bool:
    """The Python equivalent of `IS_SHAREABLE`."""
    return memo.kind in _SHAREABLE_KINDS and memo.frame == "real" and not memo.private


def select_member_names(space: SpaceName) -> sa.Select[str]:
    """Select the names of `space` and of the other spaces with its identity."""
    identity = sa.select(_own_space.c.identity).where(_own_space.c.name == space).scalar_subquery()
    is_member = (_spaces.c.name == space) | (_spaces.c.identity == identity)
    return sa.select(_spaces.c.name).where(is_member).correlate(None)


def list_member_names(session: Session, space: str) -> list[str]:
    return sorted(session.connection().scalars(select_member_names(space)))


def match_visible_memos(space: SpaceName, kind: MemoKind | None = None) -> sa.ColumnElement[bool]:
    """Return the condition for the memos that `space` can read, restricted to `kind` if it is given."""
    is_visible = _memos.c.space == space
    if kind is None or kind in _SHAREABLE_KINDS:
        is_visible = _memos.c.space.in_(select_member_names(space)) & (is_visible | IS_SHAREABLE)
    return is_visible if kind is None else is_visible & (_memos.c.kind == kind)


def is_visible(session: Session, space: str, memo: Memo) -> bool:
    return memo.space == space or (is_shareable(memo) and memo.space in list_member_names(session, space))


def get_identities(session: Session) -> dict[str, str | None]:
    """Map each space that has an identity to it."""
    return dict(session.exec(select(Space.name, Space.identity).where(_spaces.c.identity.is_not(None))).all())
