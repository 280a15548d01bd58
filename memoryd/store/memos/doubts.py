"""Doubtful links: facts that may conflict. Both stay current and are shown together until the user decides.

A link follows each end to its successor, and continues past an end that is no longer current, so that a
merge, edit or retraction never separates an outdated fact from the statements after it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from sqlmodel import Session, col, select

from memoryd.core.audience import Viewpoint
from memoryd.core.types import LinkRelation, MemoStatus
from memoryd.store.database import SpaceTransaction
from memoryd.store.memos import memos, views, visibility
from memoryd.store.memos.status import get_chronological_key
from memoryd.store.tables import Link, Memo

_RELATIONS = (LinkRelation.DOUBTFUL, LinkRelation.SETTLED, LinkRelation.SAME, LinkRelation.CONFLICTS)
# Limits on the facts that are shown with one fact. The newest are preferred.
_MAX_EARLIER_FACTS, _MAX_LATER_FACTS = 2, 3

_NeighborIds = Mapping[int, set[int]]


class DoubtGraph:
    """The doubtful links among the facts that are connected to `fact_ids`.

    A fact that `viewpoint` cannot read is skipped like a retired one.
    """

    def __init__(self, session: Session, fact_ids: Iterable[int], viewpoint: Viewpoint | None = None) -> None:
        self._session, self._viewpoint = session, viewpoint
        self.facts, self._links = memos.load_connected_memos(session, fact_ids, _RELATIONS)
        self._settled_pairs = {
            frozenset(map(self._resolve_duplicate, (link.memo_id, link.other_id)))
            for link in self._links
            if link.relation == LinkRelation.SETTLED
        }
        self._earlier_ids: dict[int, set[int]] = defaultdict(set)
        self._later_ids: dict[int, set[int]] = defaultdict(set)
        for link in self._links:
            if link.relation == LinkRelation.DOUBTFUL and len(ends := self._resolve_ends(link)) == 2:
                earlier_id, later_id = sorted(ends, key=self._get_sort_key)
                self._earlier_ids[later_id].add(earlier_id)
                self._later_ids[earlier_id].add(later_id)

    def is_settled(self, fact_id: int, other_id: int) -> bool:
        return {fact_id, other_id} in self._settled_pairs

    def list_direct_links(self, fact_id: int, other_id: int) -> list[Link]:
        """Return the doubtful links whose ends resolve to `fact_id` and `other_id`."""
        doubtful_links = (link for link in self._links if link.relation == LinkRelation.DOUBTFUL)
        return [link for link in doubtful_links if self._resolve_ends(link) == {fact_id, other_id}]

    def list_open_pairs(self) -> list[tuple[Memo, Memo]]:
        """Return each unsettled pair of current facts as (earlier, later), newest first."""
        id_pairs = [
            (fact_id, later_id)
            for fact_id in self._later_ids
            for later_id in self._find_neighbors(fact_id, self._later_ids)
        ]
        id_pairs.sort(key=lambda pair: [self._get_sort_key(fact_id) for fact_id in pair[::-1]], reverse=True)
        return [(self.facts[earlier_id], self.facts[later_id]) for earlier_id, later_id in id_pairs]

    def list_linked_facts(self, fact_id: int) -> list[Memo]:
        """Return the fact `fact_id` and the facts to show with it, oldest first, or [] if there are none."""
        later_ids, frontier = set[int](), {fact_id}
        while frontier:
            frontier = {
                i for each in frontier for i in self._find_neighbors(each, self._later_ids)
            } - later_ids
            later_ids |= frontier
        earlier_ids = self._find_neighbors(fact_id, self._earlier_ids)
        ids = [
            *sorted(earlier_ids, key=self._get_sort_key)[-_MAX_EARLIER_FACTS:],
            fact_id,
            *sorted(later_ids, key=self._get_sort_key)[-_MAX_LATER_FACTS:],
        ]
        return [self.facts[linked_id] for linked_id in ids] if len(ids) > 1 else []

    def _find_neighbors(self, fact_id: int, neighbor_ids: _NeighborIds) -> set[int]:
        """Return the nearest current facts along `neighbor_ids`, except those settled with `fact_id`."""
        if fact_id not in neighbor_ids or not self._is_current(fact_id):
            return set()
        visited_ids, frontier = set[int](), neighbor_ids[fact_id]
        while frontier:
            visited_ids |= frontier
            retired_ids = (each for each in frontier if not self._is_current(each))
            frontier = {i for each in retired_ids for i in neighbor_ids.get(each, ())} - visited_ids
        return {each for each in visited_ids if self._is_current(each) and not self.is_settled(fact_id, each)}

    def _is_current(self, fact_id: int) -> bool:
        fact = self.facts[fact_id]
        is_readable = not self._viewpoint or self._viewpoint.can_read(fact.audience, fact.space)
        return is_readable and fact.status == MemoStatus.CURRENT

    def _get_sort_key(self, fact_id: int) -> tuple[float, int, int]:
        return get_chronological_key(self.facts[fact_id])

    def _resolve_ends(self, link: Link) -> set[int]:
        ends = (self.facts[link.memo_id], self.facts[link.other_id])
        return {views.resolve_successor(self._session, fact)[0].id for fact in ends}

    def _resolve_duplicate(self, fact_id: int) -> int:
        fact = self.facts[fact_id]
        return fact.successor_id if fact.status == MemoStatus.MERGED and fact.successor_id else fact_id


def list_linked_ids(session: Session, space: str) -> list[int]:
    """Return the id of one end of each doubtful link that `space` can read."""
    query = select(Link.memo_id).where(Link.relation == LinkRelation.DOUBTFUL, col(Link.memo_id) == Memo.id)
    return list(session.exec(query.where(visibility.match_visible_memos(space))))


def add_doubtful_link(tx: SpaceTransaction, fact: Memo, other: Memo, run_id: int | None = None) -> None:
    """Link `fact` and `other`, and advance their revisions so that cached prompt data is reloaded."""
    memos.add_link(tx, fact.id, other.id, LinkRelation.DOUBTFUL, run_id)
    fact.revision = other.revision = tx.revision
