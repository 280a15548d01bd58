"""Limits on which facts, and how many, an extractor may retire. A rejected link leaves both facts current."""

from memoryd.core.types import LinkRelation, MemoKind
from memoryd.store.database import Session
from memoryd.store.memos import runs, visibility
from memoryd.store.tables import Memo

_MAX_RETIRED_PER_RESPONSE = 50


def can_link(memo: Memo, other: Memo, relation: LinkRelation) -> bool:
    """Return whether `memo` and `other` may be linked by `relation`.

    They must have the same visibility, frame and subject. Both must come from one space's search index.
    """
    if memo.id == other.id or (memo.frame, memo.subject_key) != (other.frame, other.subject_key):
        return False
    if memo.private != other.private or (memo.space != other.space and not visibility.is_shareable(memo)):
        return False
    if relation == LinkRelation.DOUBTFUL:
        # Otherwise the link would bring a model's own statement into the user's profile.
        return memo.frame == "story" or memo.users_word == other.users_word
    earlier, later = sorted((memo, other), key=lambda fact: fact.said_at)
    if relation == LinkRelation.SAME:
        event_days = {fact.data.get("day") for fact in (memo, other) if fact.data.get("span") == "event"} - {
            None
        }
        return len(event_days) < 2
    # A temporary fact (a holiday) must not supersede a permanent one (an address).
    return later.expires_at is None or earlier.expires_at is not None or earlier.data.get("span") == "event"


class RetirementLimit:
    """The number of stored facts that one response may retire.

    It is a quarter of the space, and at most 4 per new fact.
    """

    def __init__(self, session: Session, space: str) -> None:
        quarter = (
            runs.count_current_memos(session, space, MemoKind.FACT, limit=4 * _MAX_RETIRED_PER_RESPONSE) // 4
        )
        self._remaining_count, self._max_per_fact = max(3, quarter), max(2, min(4, quarter))

    def try_consume(self, count: int) -> bool:
        is_allowed = count <= min(self._remaining_count, self._max_per_fact)
        self._remaining_count -= count * is_allowed
        return is_allowed
