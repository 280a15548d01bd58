"""Computation of memo statuses from the remaining evidence.

Links record only that two facts agree or conflict. The direction is derived from their timestamps on every
call, so neither processing order nor a later retraction can leave a stale status.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from memoryd.core.audience import covers_audience
from memoryd.core.types import LinkRelation, MemoOrigin, MemoStatus, RetirementReason
from memoryd.store.tables import Link, Memo

_STATUS_BY_RETIREMENT_REASON: dict[str, MemoStatus] = {
    RetirementReason.EXPIRED: MemoStatus.EXPIRED,
    RetirementReason.WITHDRAWN: MemoStatus.WITHDRAWN,
    RetirementReason.DISMISSED: MemoStatus.WITHDRAWN,
    RetirementReason.ERASED: MemoStatus.ERASED,
}


@dataclass(frozen=True)
class ResolvedStatus:
    status: MemoStatus
    successor: Memo | None = None
    retired_at: float | None = None


def get_chronological_key(memo: Memo) -> tuple[float, int, int]:
    return memo.said_at, memo.said_in, memo.id


def is_merge_overruled(link: Link, memos: Mapping[int, Memo]) -> bool:
    """Return whether the user restored one end of the `same` link `link` after the other was stated."""
    first, second = memos[link.memo_id], memos[link.other_id]
    return any(
        a.data.get("unmerged_at", -math.inf) >= b.said_at for a, b in ((first, second), (second, first))
    )


class _DuplicateGroup:
    """Memos that state the same thing. The group sorts by its latest active member."""

    def __init__(self, members: list[Memo], duplicate_ids: set[int]) -> None:
        self.active_memos = [memo for memo in members if memo.ended is None]
        self.effective_memos = self.active_memos or [
            memo for memo in members if memo.ended == RetirementReason.EXPIRED
        ]
        self.sort_key = max(map(get_chronological_key, self.effective_memos or members))
        self.representative = max(
            self.effective_memos or members,
            key=lambda m: (
                m.pinned,
                m.origin == MemoOrigin.USER,
                m.users_word,
                m.id not in duplicate_ids,
                -m.id,
            ),
        )
        self.first_said_at = min(memo.said_at for memo in members)
        self.restored_at = max(memo.data.get("restored_at", -math.inf) for memo in members)
        self.later_conflicts: list[_DuplicateGroup] = []

    def can_merge(self, memo: Memo) -> bool:
        """Return whether the representative can stand for `memo`, with all characters who know `memo`."""
        return (
            memo is not self.representative
            and not memo.pinned
            and covers_audience(self.representative.audience, memo.audience)
        )

    def is_superseded_by(self, conflicting_group: _DuplicateGroup) -> bool:
        if not conflicting_group.effective_memos or any(memo.pinned for memo in self.active_memos):
            return False
        # An expired memo still supersedes a temporary fact or an event, but not a permanent fact.
        if not conflicting_group.active_memos and any(
            m.expires_at is None and m.data.get("span") != "event" for m in self.active_memos
        ):
            return False
        # In a story, the narrator may supersede the user's chat statements, but not user-written memos.
        is_user_stated = any(
            m.origin == MemoOrigin.USER or (m.users_word and m.frame == "real") for m in self.active_memos
        )
        return not is_user_stated or any(memo.users_word for memo in conflicting_group.effective_memos)

    def find_successor(self) -> _DuplicateGroup | None:
        """Return the earliest conflicting group that supersedes this one, searching past retracted groups.

        A conflict that the user overruled by restoring this group is ignored.
        """
        candidates, visited, queue = [], set(), list(self.later_conflicts)
        while queue:
            conflicting_group = queue.pop()
            if conflicting_group not in visited and conflicting_group.first_said_at > self.restored_at:
                visited.add(conflicting_group)
                if self.is_superseded_by(conflicting_group):
                    candidates.append(conflicting_group)
                else:
                    queue += conflicting_group.later_conflicts
        return min(candidates, key=lambda duplicate_group: duplicate_group.sort_key, default=None)


def _group_duplicates(memos: Mapping[int, Memo], links: list[Link]) -> dict[int, _DuplicateGroup]:
    groups = {memo_id: [memo] for memo_id, memo in memos.items()}
    duplicate_ids = set()
    for link in links:
        if link.relation != LinkRelation.SAME or is_merge_overruled(link, memos):
            continue
        if memos[link.other_id].ended is None:
            duplicate_ids.add(link.memo_id)
        smaller_group, larger_group = sorted((groups[link.memo_id], groups[link.other_id]), key=len)
        if smaller_group is not larger_group:
            larger_group += smaller_group
            groups.update((memo.id, larger_group) for memo in smaller_group)
    groups_by_id: dict[int, _DuplicateGroup] = {}
    for memo_id, group in groups.items():
        if memo_id not in groups_by_id:
            groups_by_id.update(
                dict.fromkeys((memo.id for memo in group), _DuplicateGroup(group, duplicate_ids))
            )
    for link in links:
        earlier, later = sorted(
            (groups_by_id[link.memo_id], groups_by_id[link.other_id]),
            key=lambda candidate: candidate.sort_key,
        )
        if link.relation == LinkRelation.CONFLICTS and earlier is not later:
            earlier.later_conflicts.append(later)
    return groups_by_id


def resolve_statuses(
    memos: Mapping[int, Memo], links: Iterable[Link], merged_into: Mapping[int, Memo]
) -> dict[int, ResolvedStatus]:
    """Return each memo's status by id. `memos` must contain both ends of every link in `links`.

    `merged_into` maps a memo id to the active memo that it was condensed into.
    """
    groups_by_id = _group_duplicates(memos, list(links))
    statuses = {}
    for memo in memos.values():
        duplicate_group = groups_by_id[memo.id]
        if memo.ended:
            statuses[memo.id] = ResolvedStatus(
                _STATUS_BY_RETIREMENT_REASON[memo.ended], retired_at=memo.retired_at
            )
        elif merged_memo := merged_into.get(memo.id):
            statuses[memo.id] = ResolvedStatus(MemoStatus.MERGED, merged_memo, merged_memo.said_at)
        elif duplicate_group.can_merge(memo):
            statuses[memo.id] = ResolvedStatus(
                MemoStatus.MERGED,
                duplicate_group.representative,
                max(memo.said_at, duplicate_group.representative.said_at),
            )
        elif conflicting_group := duplicate_group.find_successor():
            retired_at = min(
                m.said_at
                for m in conflicting_group.effective_memos
                if get_chronological_key(m) > duplicate_group.sort_key
            )
            statuses[memo.id] = ResolvedStatus(
                MemoStatus.SUPERSEDED, conflicting_group.representative, retired_at
            )
        else:
            statuses[memo.id] = ResolvedStatus(MemoStatus.CURRENT)
    return statuses
