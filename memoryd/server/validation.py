"""One policy for memoryd's own routes: an unknown body field or query parameter is refused by name."""

from collections.abc import Sequence
from typing import Any

from fastapi import Request, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict

from memoryd.core.errors import InvalidInputError
from memoryd.core.text import truncate_text
from memoryd.core.validation import get_first_error
from memoryd.llm.compatibility import parse_json

_UNKNOWN_NAME_ERROR = "extra_forbidden"
_MAX_DISPLAYED_NAMES = 10
_MAX_NAME_CHARS = 80


class RequestBody(BaseModel):
    """The base class of every request body, and of every object nested in one."""

    model_config = ConfigDict(extra="forbid")


async def reject_unknown_input(request: Request) -> None:
    """Reject what no `RequestBody` validates: query parameters, and a body on a route that takes none."""
    route: APIRoute = request.scope["route"]
    if route.path == "/v1/messages" and request.method == "POST":
        await _reject_anthropic_request(request)
    locations = []
    if request.query_params:
        declared = {p.alias for p in get_flat_params(route.dependant) if _is_query_parameter(p.field_info)}
        locations += [("query", name) for name in request.query_params if name not in declared]
    if route.body_field is None and "requestBody" not in (route.openapi_extra or {}):
        body = parse_json(await request.body())
        locations += [("body", name) for name in body] if isinstance(body, dict) else []
    if locations:
        raise RequestValidationError([{"type": _UNKNOWN_NAME_ERROR, "loc": each} for each in locations])


def _is_query_parameter(field_info: object) -> bool:
    """The fields of a query parameter model are plain pydantic fields."""
    return not isinstance(field_info, params.Path | params.Header | params.Cookie)


async def _reject_anthropic_request(request: Request) -> None:
    """Anthropic's Messages API has the same path, and its `messages` would validate."""
    is_json = request.headers.get("content-type", "").startswith("application/json")
    body = await request.json() if is_json and await request.body() else None
    if "anthropic-version" in request.headers or (isinstance(body, dict) and "model" in body):
        raise InvalidInputError(
            "memoryd does not serve Anthropic's Messages API: POST /v1/messages only stores messages, and "
            "has no field `model` or `max_tokens`. Nothing was stored. Set the client to the "
            "OpenAI-compatible API, /v1/chat/completions."
        )


def describe_validation_errors(errors: Sequence[Any]) -> str:
    """Unknown names take precedence, since a misspelt required field is also reported as missing."""
    if unknown := [error["loc"] for error in errors if error["type"] == _UNKNOWN_NAME_ERROR]:
        kind = "query parameter" if unknown[0][0] == "query" else "field"
        paths = [_format_location(location) for location in unknown if location[0] == unknown[0][0]]
        names = ", ".join(repr(truncate_text(path, _MAX_NAME_CHARS)) for path in paths[:_MAX_DISPLAYED_NAMES])
        return f"Unknown {kind}{'s' * (len(paths) > 1)} {names}. /openapi.json lists the valid ones."
    if isinstance(errors[0].get("input"), bytes):
        return "Send JSON, with the header `Content-Type: application/json`."
    first_error = get_first_error(errors)
    if first_error.type == "json_invalid":
        return "The body is not valid JSON."
    return f"Bad {_format_location(first_error.location) or 'the request'}: {first_error.reason}."


def _format_location(location: Sequence[str | int]) -> str:
    return ".".join(map(str, location[1:]))
