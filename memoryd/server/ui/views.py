"""Read-only views of a space's facts, lore, summaries and profile."""

from typing import Annotated, Literal

from fastapi import Depends, Query, Response

from memoryd.core import limits
from memoryd.core.text import normalize_text, sanitize_text
from memoryd.core.types import MemoKind
from memoryd.server.ui import charts
from memoryd.server.ui.page_context import PageContextDep, PageNumber
from memoryd.server.ui.security import create_owner_router
from memoryd.services.queries import MemoFilter, StatusFilter
from memoryd.services.views import paginate

router = create_owner_router()

_RECENT_CHANGE_COUNT = 4

SearchText = Annotated[str, Query(max_length=limits.NAME_CHARS)]


async def _parse_filter(
    q: SearchText = "",
    show: StatusFilter = "current",
    about: SearchText = "",
    frame: Literal["", "real", "story"] = "",
) -> MemoFilter:
    return MemoFilter(show, q, sanitize_text(about), frame)


FilterDep = Annotated[MemoFilter, Depends(_parse_filter)]


@router.get("")
def show_overview(page_context: PageContextDep, edit: int = 0) -> Response:
    queries, space = page_context.queries, page_context.space
    if not page_context.spaces:
        return page_context.render_page("connect")
    return page_context.render_page(
        "overview",
        edit=edit,
        size=queries.count_by_space([space])[space],
        space_view=page_context.memory.spaces.get_space(space),
        default_identity=page_context.memory.spaces.get_default_identity(space),
        profile=queries.get_profile(space),
        dismissed=queries.list_memos(space, MemoKind.PROFILE, MemoFilter("dismissed")).items,
        timeline=charts.build_timeline_chart(*queries.list_fact_times(space), page_context.zone),
        agenda=page_context.memory.agenda.get_agenda(space).upcoming,
        replaced=queries.list_recently_superseded(space, _RECENT_CHANGE_COUNT),
        story=[
            *queries.list_memos(space, MemoKind.RECAP, page_size=1).items,
            *queries.list_memos(space, MemoKind.SUMMARY, page_size=1).items,
        ],
    )


@router.get("/facts")
def show_facts(
    page_context: PageContextDep, memo_filter: FilterDep, page: PageNumber = 1, edit: int = 0
) -> Response:
    results = page_context.queries.list_memos(page_context.space, MemoKind.FACT, memo_filter, page)
    subjects = page_context.queries.list_top_subjects(page_context.space)
    return page_context.render_page(
        "facts", results=results, memo_filter=memo_filter, subjects=subjects, edit=edit
    )


@router.get("/lore")
def show_lore(
    page_context: PageContextDep, memo_filter: FilterDep, page: PageNumber = 1, edit: int = 0
) -> Response:
    results = page_context.queries.list_memos(page_context.space, MemoKind.LORE, memo_filter, page)
    return page_context.render_page("lore", results=results, memo_filter=memo_filter, edit=edit)


@router.get("/story")
def show_story(page_context: PageContextDep, page: PageNumber = 1) -> Response:
    recaps = page_context.queries.list_memos(page_context.space, MemoKind.RECAP).items
    summaries = page_context.queries.list_memos(
        page_context.space, MemoKind.SUMMARY, MemoFilter("standing"), page
    )
    return page_context.render_page("story", recaps=recaps, summaries=summaries)


@router.get("/memo/{memo_id}")
def show_memo(page_context: PageContextDep, memo_id: int, page: PageNumber = 1, edit: int = 0) -> Response:
    detail = page_context.queries.get_memo_detail(page_context.space, memo_id)
    return page_context.render_page(
        "memo",
        memo=page_context.queries.get_memo(page_context.space, memo_id),
        messages=paginate(detail.messages, page),
        history=detail.history,
        cited=page_context.queries.list_cited_facts(memo_id) if detail.kind == MemoKind.PROFILE else [],
        edit=edit,
    )


@router.get("/spaces")
def show_spaces(page_context: PageContextDep, q: SearchText = "", page: PageNumber = 1) -> Response:
    results = paginate(
        [name for name in page_context.spaces if normalize_text(q) in normalize_text(name)], page
    )
    return page_context.render_page(
        "spaces", results=results, sizes=page_context.queries.count_by_space(results.items), q=q
    )
