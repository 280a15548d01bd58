"""A cache of the query-independent data of a space, such as its profile, recap and lorebook."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from memoryd.context.activation import Lorebook
from memoryd.context.agenda import Agenda
from memoryd.context.corrections import CorrectionIndex
from memoryd.context.withdrawals import WithdrawalIndex
from memoryd.core.audience import Viewpoint
from memoryd.core.cache import LRUCache
from memoryd.core.config import Settings
from memoryd.core.types import MemoKind, MemoOrigin
from memoryd.recall.index.terms import Lexicon
from memoryd.store.database import Session
from memoryd.store.memos import views
from memoryd.store.memos.dated_facts import DatedFact
from memoryd.store.memos.profile import list_constraints, read_profile
from memoryd.store.memos.withdrawals import list_withdrawn_facts
from memoryd.store.search import prompt
from memoryd.store.tables import Memo, Space

_MAX_CACHED_SNAPSHOTS = 16
_MAX_SUMMARIES = 40


@dataclass(frozen=True)
class SpaceSnapshot:
    """Holds only the memos that one `Viewpoint` can read."""

    epoch: str
    revision: int
    profile_and_recap_count: int
    constraint_facts: Sequence[Memo]
    profile: Sequence[Memo]
    recap_memos: Sequence[Memo]  # the recaps, then the summaries since, newest first
    recap_sources: dict[int, list[prompt.SourceText]]
    lorebook: Lorebook
    corrections: CorrectionIndex
    withdrawals: WithdrawalIndex
    profile_updates: Mapping[int, Sequence[Memo]]  # by the id of a user-written line
    agenda: Agenda = field(default_factory=Agenda)
    profile_cited_ids: Mapping[int, Sequence[int]] = field(default_factory=dict)  # fact ids by line id


def get_memo_snapshot(snapshots: Mapping[str, SpaceSnapshot], memo: Memo | DatedFact) -> SpaceSnapshot:
    """Return the snapshot of the space of `memo`, or the first if `memo` is shared by another space."""
    return snapshots.get(memo.space) or next(iter(snapshots.values()))


class SnapshotCache:
    def __init__(self, settings: Settings, lexicon: Lexicon) -> None:
        self._settings, self._lexicon = settings, lexicon
        self._cache: LRUCache[tuple[str, Viewpoint, str, str], SpaceSnapshot] = LRUCache(
            _MAX_CACHED_SNAPSHOTS
        )
        self._lore_cache: LRUCache[tuple[str, Viewpoint, str, str], SpaceSnapshot] = LRUCache(
            _MAX_CACHED_SNAPSHOTS
        )

    def get_snapshot(
        self, session: Session, space: Space, viewpoint: Viewpoint, char: str, user: str
    ) -> SpaceSnapshot:
        key = (space.name, viewpoint, char, user)
        snapshot = self._cache.get(key)
        if snapshot and (snapshot.epoch != space.epoch or snapshot.revision > space.revision):
            snapshot = None
        if not snapshot or snapshot.revision != space.revision:
            snapshot = self._load_snapshot(session, space, viewpoint, char, user, snapshot)
        self._cache.put(key, snapshot)
        return snapshot

    def get_lore_snapshot(
        self, session: Session, space: Space, viewpoint: Viewpoint, char: str, user: str
    ) -> SpaceSnapshot:
        """Return a snapshot with only the authored lore of `space`, for a space that inherits it."""
        key = (space.name, viewpoint, char, user)
        cached = self._lore_cache.get(key)
        if cached and cached.epoch == space.epoch and cached.revision <= space.revision:
            changed_entries = prompt.list_changed_lore(session, space.name, cached.revision)
            if not any(entry.origin == MemoOrigin.USER for entry in changed_entries):
                self._lore_cache.put(key, snapshot := replace(cached, revision=space.revision))
                return snapshot
        lorebook = Lorebook(
            views.list_authored_lore(session, space.name), self._settings.lore, viewpoint, char, user
        )
        snapshot = SpaceSnapshot(
            space.epoch,
            space.revision,
            0,
            [],
            [],
            [],
            {},
            lorebook,
            CorrectionIndex(viewpoint, {}, {}),
            WithdrawalIndex(self._lexicon),
            {},
        )
        self._lore_cache.put(key, snapshot)
        return snapshot

    def _load_snapshot(
        self,
        session: Session,
        space: Space,
        viewpoint: Viewpoint,
        char: str,
        user: str,
        previous: SpaceSnapshot | None,
    ) -> SpaceSnapshot:
        changed_memos = prompt.list_changed_memos(session, space.name, previous.revision) if previous else []
        profile_and_recap_count = prompt.count_profile_and_recap(session, space.name)
        if previous and not changed_memos and previous.profile_and_recap_count == profile_and_recap_count:
            return replace(previous, revision=space.revision)
        if not previous:
            lorebook = Lorebook(
                views.list_memos(session, space.name, MemoKind.LORE),
                self._settings.lore,
                viewpoint,
                char,
                user,
            )
        elif any(memo.kind == MemoKind.LORE for memo in changed_memos):
            entries = prompt.list_changed_lore(session, space.name, previous.revision)
            lorebook = Lorebook(entries, self._settings.lore, viewpoint, char, user, base=previous.lorebook)
        else:
            lorebook = previous.lorebook
        recap_memos = viewpoint.filter_records(
            [
                *views.list_memos(session, space.name, MemoKind.RECAP),
                *views.list_memos(session, space.name, MemoKind.SUMMARY, limit=_MAX_SUMMARIES),
            ]
        )
        if previous and all(memo.kind != MemoKind.FACT for memo in changed_memos):
            agenda = previous.agenda
        else:
            agenda = Agenda.load_for_space(session, space.name, viewpoint, self._settings)
        profile = read_profile(session, space.name, self._settings.learn.profile_tokens)
        withdrawn_facts = list_withdrawn_facts(session, space.name, viewpoint)
        return SpaceSnapshot(
            agenda=agenda,
            epoch=space.epoch,
            revision=space.revision,
            profile_and_recap_count=profile_and_recap_count,
            constraint_facts=previous.constraint_facts
            if previous and all(memo.kind != MemoKind.FACT for memo in changed_memos)
            else viewpoint.filter_records(list_constraints(session, space.name)),
            profile=viewpoint.filter_records(profile.lines),
            profile_cited_ids=profile.cited_ids,
            profile_updates={i: viewpoint.filter_records(facts) for i, facts in profile.updates.items()},
            withdrawals=WithdrawalIndex(self._lexicon, withdrawn_facts),
            recap_memos=recap_memos,
            recap_sources=prompt.get_boundary_sources(session, [memo.id for memo in recap_memos]),
            lorebook=lorebook,
            corrections=previous.corrections.apply_changes(session, changed_memos)
            if previous
            else CorrectionIndex.load_for_space(session, space.name, viewpoint),
        )
