"""The per-request context of the web UI: current space, URL builders and responses."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

from fastapi import Depends, Form, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import AfterValidator

from memoryd.core.text import sanitize_text
from memoryd.core.types import DEFAULT_SPACE
from memoryd.server.auth import AccessScope, MemoryDep
from memoryd.server.middleware import UI_PATH
from memoryd.server.ui import sessions
from memoryd.server.ui.rendering import build_ui_url, render_html, restrict_to_ui
from memoryd.services.views import MemoView

PageNumber = Annotated[int, Query(ge=1, le=10**6)]
# Browsers send every line break as CR LF.
FormText = Annotated[str, Form(), AfterValidator(lambda text: sanitize_text(text).replace("\r\n", "\n"))]
FormCheckbox = Annotated[bool, Form()]

# A URL contains only a key of this table, so that a link cannot inject text into the page.
_NOTICES = {
    "added": "Added.",
    "saved": "Saved. No job rewrites what you write.",
    "pin": "Pinned. Nothing will replace it.",
    "unpin": "Unpinned.",
    "withdraw": "Withdrawn. It stays in the history, where you can restore it.",
    "restore": "Restored.",
    "private": "Kept to this space, and out of the profile.",
    "share": "No longer private.",
    "settings": "Settings saved.",
    "queued": "Queued. The work goes on in the background.",
    "undone": "Undone. Later nights will not repeat those changes.",
}


class PageContext:
    def __init__(
        self, request: Request, memory: MemoryDep, key: str, space: str = "", back: str = ""
    ) -> None:
        memory.ingestion.ingest_before_read()
        self.key = key
        self.request, self.memory, self.zone = request, memory, memory.settings.zone
        self.queries = memory.queries
        self.spaces = self.queries.list_space_names()
        self.space = AccessScope(is_owner=True).authorize_space(
            self._resolve_space_name(space) if space else self._get_default_space()
        )
        self.form_token = sessions.get_form_token(request)
        self.notice = _NOTICES.get(request.query_params.get("done", ""))
        self.back_url = restrict_to_ui(back) if back else self.build_url("")

    def _resolve_space_name(self, space: str) -> str:
        """Return the stored name for `space`, whose line breaks a form may have converted to CR LF."""
        if "\r\n" not in space or space in self.spaces:
            return space
        return next((name for name in self.spaces if re.sub(r"\r\n?|\n", "\r\n", name) == space), space)

    def _get_default_space(self) -> str:
        last_active = self.queries.get_last_active_space()
        return (
            last_active
            if last_active and last_active in self.spaces
            else next(iter(self.spaces), DEFAULT_SPACE)
        )

    def list_revived_facts(self) -> list[MemoView]:
        """Return the facts that the preceding withdrawal made current again, if they still are."""
        ids = re.findall(r"[0-9]{1,18}", self.request.query_params.get("revived", ""))
        return self.queries.list_current_memos(self.space, [*map(int, ids)]) if ids else []

    def build_url(self, view: str, /, **params: object) -> str:
        """Return the URL of `view`.

        It always names a space, since the default may change before it is used.
        """
        return build_ui_url(
            view, space=params.pop("space", None) or self.space, **{**params, "key": self.key}
        )

    def build_current_url(self, **overrides: object) -> str:
        """Return the current URL with `overrides` applied, and without the one-time parameters."""
        view = self.request.scope["path"].removeprefix(UI_PATH).lstrip("/")
        params = {
            **self.request.query_params,
            "space": self.space,
            "done": None,
            "revived": None,
            "edit": None,
        }
        return self.build_url(view, **{**params, **overrides})

    @cached_property
    def identity_spaces(self) -> list[str]:
        """The other spaces that have this space's identity."""
        return [name for name in self.memory.spaces.list_member_names(self.space) if name != self.space]

    @cached_property
    def _current_url(self) -> str:
        return self.build_current_url()

    def build_action_url(self, view: str, /, **params: object) -> str:
        """Return the URL of the action `view`, which redirects back to the current page."""
        return self.build_url(view, back=self._current_url, **params)

    def render_page(self, template: str, /, **values: Any) -> Response:
        return render_html(template, page_context=self, **values)

    def redirect_with_notice(
        self, notice: str, memo_id: int | None = None, url: str | None = None, revived_ids: Sequence[int] = ()
    ) -> Response:
        """Redirect to `url` or the referring page, showing `notice` and scrolling to `memo_id`."""
        redirect_url = url or self.back_url
        suffix = f"#m{memo_id}" if memo_id else ""
        if revived_ids:  # they are listed at the top of the page
            suffix = f"&revived={','.join(map(str, revived_ids))}"
        return RedirectResponse(
            f"{redirect_url}{'&' if '?' in redirect_url else '?'}done={notice}{suffix}", 303
        )


PageContextDep = Annotated[PageContext, Depends()]
