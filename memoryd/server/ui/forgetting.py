"""Views that preview and confirm an erasure, and download a space's export."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, Form, Response

from memoryd.core.text import collapse_whitespace
from memoryd.server.downloads import build_export_response
from memoryd.server.ui.page_context import FormCheckbox, FormText, PageContextDep, PageNumber
from memoryd.server.ui.rendering import build_ui_url
from memoryd.server.ui.security import create_owner_router
from memoryd.services.archive.service import ExportFormat
from memoryd.services.forgetting.plan import ErasureItem, ErasureTarget
from memoryd.services.views import paginate

router = create_owner_router()


async def _parse_target(
    memo: int | None = None,
    message: str | None = None,
    chat: str | None = None,
    everything: bool = False,
    text: FormText = "",
    with_replaced: FormCheckbox = False,
) -> ErasureTarget:
    """Build the erasure target. `text` is a form field, which keeps it out of the browser's history."""
    return ErasureTarget(
        text=collapse_whitespace(text) or None,
        ids=[] if memo is None else [memo],
        messages=[] if message is None else [message],
        chat=chat,
        everything=everything,
        with_replaced=with_replaced,
    )


TargetDep = Annotated[ErasureTarget, Depends(_parse_target)]


def _group_duplicates(items: Sequence[ErasureItem]) -> list[tuple[ErasureItem, int]]:
    """Return each distinct item with its count, since successive profiles repeat the same lines."""
    groups = defaultdict(list)
    for item in sorted(items, key=lambda item: item.kind not in ("fact", "message")):
        groups[item.space, item.kind, item.text].append(item)
    return [(copies[0], len(copies)) for copies in groups.values()]


@router.get("/forget")
def show_forget_form(page_context: PageContextDep, page: PageNumber = 1) -> Response:
    return page_context.render_page(
        "forget",
        chats=paginate(list(page_context.queries.count_messages_by_chat(page_context.space).items()), page),
    )


@router.api_route("/forget/review", methods=["GET", "POST"])
def review_erasure(page_context: PageContextDep, target: TargetDep) -> Response:
    plan = page_context.memory.forgetting.plan_erasure(page_context.space, target)
    return page_context.render_page(
        "forget_review",
        target=target,
        plan=plan,
        items_to_erase=_group_duplicates(plan.items),
        revived=_group_duplicates(plan.revived),
        similar=_group_duplicates(plan.similar),
    )


@router.post("/forget/erase")
def erase_target(page_context: PageContextDep, target: TargetDep, expect: Annotated[str, Form()]) -> Response:
    plan = page_context.memory.forgetting.erase_target(
        page_context.space, target, expected_fingerprint=expect
    )
    # The referring page may show a memo that was just erased.
    next_url = (
        page_context.build_url("")
        if page_context.back_url.startswith(build_ui_url("memo"))
        else page_context.back_url
    )
    if target.everything:
        next_url = build_ui_url("", key=page_context.key)
    return page_context.render_page("forgotten", plan=plan, next_url=next_url)


@router.get("/export")
def download_export(page_context: PageContextDep, format: ExportFormat = "jsonl") -> Response:
    return build_export_response(page_context.memory, [page_context.space], format)
