"""The autoescaping Jinja environment, its filters, and URL helpers."""

from collections.abc import Callable
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi.responses import HTMLResponse
from jinja2.runtime import Context

from memoryd.context.injections import DELETED_PLACEHOLDER
from memoryd.core import limits
from memoryd.core.text import format_count, hash_text, sanitize_text, truncate_text
from memoryd.server.middleware import UI_PATH
from memoryd.services.views import to_datetime

_PACKAGE_DIRECTORY = Path(__file__).parent
STYLE = (_PACKAGE_DIRECTORY / "style.css").read_text("utf-8")
ICON = (_PACKAGE_DIRECTORY / "icon.svg").read_text("utf-8")


def build_ui_url(view: str, /, **params: object) -> str:
    """Return the URL of `view`, with the non-empty `params` as its query.

    A space name may be any text, so it is always passed in the query, never in the path.
    """
    query_params = {name: value for name, value in params.items() if value not in (None, "")}
    return f"{UI_PATH}/{view}".rstrip("/") + (
        f"?{urlencode(query_params, errors='replace')}" if query_params else ""
    )


def _create_time_filter(format_datetime: Callable[[datetime], str]) -> Callable[..., str]:
    @jinja2.pass_context
    def format_time(context: Context, value: datetime | float | None) -> str:
        zone: tzinfo = context["page_context"].zone
        timestamp = value if isinstance(value, datetime) else to_datetime(value)
        return format_datetime(timestamp.astimezone(zone)) if timestamp else "undated"

    return format_time


def _abbreviate_number(count: int) -> str:
    divisor, suffix = next(
        ((divisor, suffix) for divisor, suffix in ((10**6, "M"), (1000, "k")) if count >= divisor), (1, "")
    )
    return f"{count / divisor:g}{suffix}"


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_PACKAGE_DIRECTORY / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    build_ui_url=build_ui_url,
    zip=zip,
    limits=limits,
    deleted_placeholder=DELETED_PLACEHOLDER,
    style_version=hash_text(STYLE),
)
_templates.filters.update(
    format_date=_create_time_filter(lambda at: f"{at.day} {at:%b %Y}"),
    format_datetime=_create_time_filter(lambda at: f"{at.day} {at:%b %Y, %H:%M}"),
    format_number="{:,}".format,
    format_count=format_count,
    abbreviate_number=_abbreviate_number,
    truncate_text=truncate_text,
)


def render_html(template: str, status_code: int = 200, /, **values: Any) -> HTMLResponse:
    return HTMLResponse(
        sanitize_text(_templates.get_template(f"{template}.html").render(values)), status_code
    )


def restrict_to_ui(url: str) -> str:
    """Return `url` if it is inside the web UI, or else the UI's root. This prevents open redirects."""
    return url if url.startswith((f"{UI_PATH}/", f"{UI_PATH}?")) else UI_PATH
