"""The one rule for which end user a request comes from."""

import base64
import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from starlette.datastructures import Headers

from memoryd.core.types import END_USER_FIELDS
from memoryd.llm.compatibility import get_nested, parse_json

_OPEN_WEBUI_HEADERS = ("x-openwebui-user-id", "x-openwebui-user-email", "x-openwebui-user-name")


@dataclass(frozen=True)
class EndUser:
    id: str
    field: str | None = None  # one of END_USER_FIELDS, or None for memoryd's option and the headers


def is_unfilled(value: str) -> bool:
    """Whether `value` is blank, or a template macro that the frontend did not expand."""
    return not value.strip() or "{{" in value


def read_option_header(headers: Headers, name: str) -> str | None:
    value = headers.get(f"x-memoryd-{name}")
    return value and unquote(value.encode("latin-1"), errors="surrogateescape")


def read_header_user(headers: Headers) -> str | None:
    """The user id in `headers`, or an empty string if the header is present but unreadable."""
    if (user_id := read_option_header(headers, "user")) is not None:
        return user_id
    if (jwt := headers.get("x-openwebui-user-jwt")) is None:
        return next((headers[name] for name in _OPEN_WEBUI_HEADERS if name in headers), None)
    # The signature is not verified: the caller has a valid token, and could as well send the id.
    try:
        subject = get_nested(parse_json(base64.urlsafe_b64decode(jwt.split(".")[1] + "==")), "sub")
    except IndexError, ValueError:
        return ""
    return subject if isinstance(subject, str) else ""


def read_body_user(body: dict[str, Any], ignored_fields: Collection[str] = ()) -> EndUser | None:
    """The first of END_USER_FIELDS that has a value. Clients send null or "" for no user."""
    for field in END_USER_FIELDS:
        value = get_nested(body, *field.split("."))
        value = get_nested(value, "id") or value  # Open WebUI sends `user` as an object to pipeline models
        if field not in ignored_fields and value not in (None, "", {}, []):
            user_id = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
            if user_id.strip():
                return EndUser(user_id, field)
    return None
