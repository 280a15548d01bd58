"""Read-only queries of memos, messages and runs for the API, the CLI and the web UI."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from memoryd.context.blocks import append_corrections, format_dated_text
from memoryd.core.audience import Viewpoint
from memoryd.core.config import Settings
from memoryd.core.types import LinkRelation, MemoKind, MemoStatus
from memoryd.services.views import (
    PAGE_SIZE,
    ConflictView,
    MemoDetail,
    MemoListItem,
    MemoView,
    ProfileView,
    ResultPage,
    RunExcerpt,
    RunView,
    build_list_items,
    build_memo_views,
    build_message_view,
    build_run_excerpt,
    build_run_view,
    paginate,
)
from memoryd.store.database import Database
from memoryd.store.memos import browsing, doubts, memos, runs, views, visibility
from memoryd.store.memos.browsing import MemoFilter, StatusFilter
from memoryd.store.memos.profile import read_profile
from memoryd.store.messages import turns
from memoryd.store.system import usage

__all__ = ["MemoFilter", "MemoQueries", "StatusFilter"]

_RUNS_PER_PAGE, _CHANGES_PER_RUN = 8, 5
_MAX_SUBJECTS = 60


class MemoQueries:
    def __init__(self, db: Database, settings: Settings) -> None:
        self._db, self._settings = db, settings

    def list_facts(
        self,
        space: str,
        history: bool = False,
        as_of: float | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[MemoView]:
        with self._db.read() as session:
            listed_memos = views.list_memos(
                session,
                space,
                MemoKind.FACT,
                history=history,
                as_of=as_of,
                limit=limit,
                offset=offset,
                read_only=True,
            )
            return build_memo_views(session, listed_memos)

    def get_memo_detail(self, space: str, memo_id: int) -> MemoDetail:
        with self._db.read() as session:
            memo = views.get_memo(session, space, memo_id)
            history = build_memo_views(session, views.list_memo_history(session, memo))
            source_messages = [
                build_message_view(turn)
                for turn in views.list_source_turns(session, memo)
                if turn.space == space
            ]
        memo_view = next(view for view in history if view.id == memo.id)
        return MemoDetail(**dict(memo_view), messages=source_messages, history=history)

    def list_conflicts(self, space: str) -> list[ConflictView]:
        """Return the doubtful links that the user has not settled, newest first."""
        with self._db.read() as session:
            pairs = doubts.DoubtGraph(session, doubts.list_linked_ids(session, space)).list_open_pairs()
            facts = {fact.id: fact for pair in pairs for fact in pair}
            views_by_id = {view.id: view for view in build_memo_views(session, list(facts.values()))}
        return [ConflictView(earlier=views_by_id[a.id], later=views_by_id[b.id]) for a, b in pairs]

    def get_profile(self, space: str, for_prompt: bool = False) -> ProfileView:
        """Return the profile of `space`. `for_prompt` omits what a prompt without `char` may not contain."""
        with self._db.read() as session:
            profile = read_profile(session, space, self._settings.learn.profile_tokens)
            if for_prompt:
                filter_records = Viewpoint(space).filter_records
                known_updates = {i: filter_records(facts) for i, facts in profile.updates.items()}
                profile = replace(profile, lines=filter_records(profile.lines), updates=known_updates)
            zone = self._settings.zone
            text = "\n".join(
                format_dated_text(line, zone)
                if line.id in profile.linked_ids
                else append_corrections(line.text, profile.updates.get(line.id, ()), zone)
                for line in profile.lines
            )
            updates = {
                line_id: build_memo_views(session, facts) for line_id, facts in profile.updates.items()
            }
            return ProfileView(text=text, lines=build_memo_views(session, profile.lines), updates=updates)

    def list_current_memos(self, space: str, ids: Sequence[int]) -> list[MemoView]:
        """Return those of the memos with `ids` that are current in `space`."""
        with self._db.read() as session:
            loaded_memos = browsing.load_memos_in_order(session, ids)
            return build_memo_views(
                session,
                [
                    m
                    for m in loaded_memos
                    if m.status == MemoStatus.CURRENT and visibility.is_visible(session, space, m)
                ],
            )

    def list_runs(self, space: str | None, limit: int = 30) -> list[RunView]:
        with self._db.read() as session:
            return [build_run_view(session, run) for run in runs.list_recent_runs(session, space, limit)]

    def get_token_usage(self) -> dict[str, tuple[int, int]]:
        with self._db.read() as session:
            return usage.get_usage_totals(session)

    def list_space_names(self) -> list[str]:
        with self._db.read() as session:
            return browsing.list_space_names(session)

    def get_last_active_space(self) -> str | None:
        with self._db.read() as session:
            return browsing.get_last_active_space(session)

    def count_by_space(self, spaces: Sequence[str]) -> dict[str, dict[str, int]]:
        with self._db.read() as session:
            return browsing.count_by_space(session, spaces)

    def count_messages_by_chat(self, space: str) -> dict[str, int]:
        with self._db.read() as session:
            return turns.count_messages_by_chat(session, space)

    def list_memos(
        self,
        space: str,
        kind: MemoKind,
        memo_filter: MemoFilter | None = None,
        page_number: int = 1,
        page_size: int = PAGE_SIZE,
    ) -> ResultPage[MemoListItem]:
        with self._db.read() as session:
            id_page = paginate(
                browsing.find_memo_ids(session, space, kind, memo_filter or MemoFilter()),
                page_number,
                page_size,
            )
            items = build_list_items(session, browsing.load_memos_in_order(session, id_page.items))
        return ResultPage(items, id_page.total, id_page.number, id_page.pages)

    def get_memo(self, space: str, memo_id: int) -> MemoListItem:
        with self._db.read() as session:
            return build_list_items(session, [views.get_memo(session, space, memo_id)])[0]

    def list_titles(self, ids: Sequence[int]) -> list[tuple[int, str, str]]:
        """Return (id, space, title) for each lore entry in `ids`."""
        with self._db.read() as session:
            return [
                (memo.id, memo.space, memo.subject) for memo in browsing.load_memos_in_order(session, ids)
            ]

    def list_cited_facts(self, line_id: int) -> list[MemoListItem]:
        """Return the facts that the profile line `line_id` cites."""
        with self._db.read() as session:
            links = memos.list_links(session, [line_id], LinkRelation.CITED)
            facts = browsing.load_memos_in_order(session, [link.memo_id for link in links])
            return build_list_items(session, [fact for fact in facts if fact.status != MemoStatus.ERASED])

    def list_recently_superseded(self, space: str, limit: int) -> list[MemoListItem]:
        with self._db.read() as session:
            ids = browsing.list_recently_superseded_ids(session, space, limit)
            return build_list_items(session, browsing.load_memos_in_order(session, ids))

    def list_top_subjects(self, space: str) -> list[str]:
        with self._db.read() as session:
            return browsing.list_top_subjects(session, space, _MAX_SUBJECTS)

    def list_fact_times(self, space: str) -> tuple[list[float], list[float]]:
        with self._db.read() as session:
            return browsing.list_fact_times(session, space)

    def list_run_page(self, page_number: int) -> ResultPage[RunExcerpt]:
        with self._db.read() as session:
            total = runs.count_runs(session)
            page_runs = runs.list_recent_runs(
                session, None, _RUNS_PER_PAGE, (page_number - 1) * _RUNS_PER_PAGE
            )
            excerpts = [build_run_excerpt(session, run, run.changes[:_CHANGES_PER_RUN]) for run in page_runs]
        return ResultPage(
            excerpts, total, page_number, paginate(range(total), page_number, _RUNS_PER_PAGE).pages
        )

    def get_run(
        self, space: str, run_id: int, page_number: int
    ) -> tuple[RunExcerpt, ResultPage[dict[str, Any]]]:
        with self._db.read() as session:
            run = browsing.get_run(session, space, run_id)
            changes = paginate(run.changes, page_number)
            return build_run_excerpt(session, run, changes.items), changes
