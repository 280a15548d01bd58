"""Form handlers that edit facts, lore, the profile and a space's settings."""

from typing import Annotated, Any, Literal

from fastapi import Depends, Form, Response

from memoryd.core import limits
from memoryd.core.errors import TooLargeError
from memoryd.core.input_checks import validate_label
from memoryd.core.types import FactCategory, Frame
from memoryd.formats.entry import LorebookEntry
from memoryd.server.ui.page_context import FormCheckbox, FormText, PageContextDep
from memoryd.server.ui.rendering import build_ui_url
from memoryd.server.ui.security import create_owner_router
from memoryd.services.spaces import SpaceChange

router = create_owner_router()

FormCategory = Annotated[Literal[FactCategory, "none"] | None, Form()]


async def _parse_entry_form(
    title: FormText = "",
    text: FormText = "",
    keys: FormText = "",
    constant: FormCheckbox = False,
    disable: FormCheckbox = False,
) -> dict[str, Any]:
    # One key per line, since a regular expression may contain commas.
    key_list = [key.strip() for key in keys.split("\n") if key.strip()]
    return {"title": title.strip(), "text": text, "keys": key_list, "constant": constant, "disable": disable}


EntryFields = Annotated[dict[str, Any], Depends(_parse_entry_form)]


@router.post("/facts")
def add_fact(
    page_context: PageContextDep,
    text: FormText = "",
    subject: FormText = "",
    frame: Annotated[Frame, Form()] = "real",
    pinned: FormCheckbox = False,
    category: FormCategory = None,
) -> Response:
    fact = page_context.memory.editor.add_fact(
        page_context.space,
        text,
        subject=subject.strip(),
        frame=frame,
        pinned=pinned,
        category=None if category == "none" else category,
    )
    return page_context.redirect_with_notice("added", fact.id, url=page_context.build_url("facts"))


@router.post("/profile")
def add_profile_line(page_context: PageContextDep, text: FormText = "") -> Response:
    return page_context.redirect_with_notice(
        "added", page_context.memory.editor.add_profile_line(page_context.space, text).id
    )


@router.post("/settings")
def change_settings(
    page_context: PageContextDep,
    shared: FormCheckbox = False,
    identity: FormText = "",
    instructions: FormText = "",
) -> Response:
    spaces, space = page_context.memory.spaces, page_context.space
    validate_label("identity", identity)
    if len(instructions) > limits.INSTRUCTIONS_CHARS:
        raise TooLargeError(f"instructions is over the limit of {limits.INSTRUCTIONS_CHARS:,} characters.")
    identity = (identity.strip() or spaces.get_default_identity(space)) if shared else ""
    spaces.update_space(space, SpaceChange(identity=identity, instructions=instructions))
    return page_context.redirect_with_notice("settings")


@router.post("/lore")
def add_entry(page_context: PageContextDep, fields: EntryFields) -> Response:
    entry = page_context.memory.lorebooks.add_entry(page_context.space, LorebookEntry(**fields))
    return page_context.redirect_with_notice("added", url=page_context.build_url(f"memo/{entry.id}"))


@router.post("/lore/{entry_id}")
def edit_entry(page_context: PageContextDep, entry_id: int, fields: EntryFields) -> Response:
    return page_context.redirect_with_notice(
        "saved", page_context.memory.lorebooks.edit_entry(page_context.space, entry_id, fields).id
    )


@router.post("/memo/{memo_id}")
def edit_memo(
    page_context: PageContextDep, memo_id: int, text: FormText = "", category: FormCategory = None
) -> Response:
    """Save `text` and `category`. An edited fact gets a new id, so its detail page redirects to that id."""
    editor = page_context.memory.editor
    new_id = editor.edit_memo(page_context.space, memo_id, text).id
    if category:
        new_id = editor.set_category(page_context.space, new_id, None if category == "none" else category).id
    is_on_detail_page = page_context.back_url.partition("?")[0] == build_ui_url(f"memo/{memo_id}")
    return page_context.redirect_with_notice(
        "saved", new_id, url=page_context.build_url(f"memo/{new_id}") if is_on_detail_page else None
    )


@router.post("/audience/{memo_id}")
def set_audience(
    page_context: PageContextDep, memo_id: int, names: FormText = "", nobody: FormCheckbox = False
) -> Response:
    """Set who knows a fact: the characters in `names`, one per line, or else everyone, unless `nobody`."""
    name_list = [name for name in names.split("\n") if name.strip()]
    page_context.memory.editor.set_audience(page_context.space, memo_id, [] if nobody else name_list or None)
    return page_context.redirect_with_notice("saved", memo_id)


@router.post("/memo/{memo_id}/{action}")
def change_memo(
    page_context: PageContextDep,
    memo_id: int,
    action: Literal["pin", "unpin", "withdraw", "restore", "private", "share"],
) -> Response:
    editor = page_context.memory.editor
    if action == "withdraw":
        revived_ids = [fact.id for fact in editor.withdraw_memo(page_context.space, memo_id)]
        return page_context.redirect_with_notice(action, memo_id, revived_ids=revived_ids)
    if action == "restore":
        editor.restore_memo(page_context.space, memo_id)
    elif action in ("private", "share"):
        editor.set_private(page_context.space, memo_id, action == "private")
    else:
        editor.set_pinned(page_context.space, memo_id, action == "pin")
    return page_context.redirect_with_notice(action, memo_id)
