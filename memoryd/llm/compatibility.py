"""HTTP and JSON helpers for OpenAI-compatible servers, shared by the LLM client and the proxy."""

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

import httpx

from memoryd.core.text import list_part_texts

# Marks memoryd's own requests, so that an intermediate memoryd proxy neither injects into nor stores them.
BACKGROUND_HEADER = "X-Memoryd-Background"
MAX_RESPONSE_BYTES = 8 * 2**20

CONNECTION_DROPPED_ERRORS = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)

_CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context[ _-]?(length|size|window|limit|overflow)|(prompt|input|request) (is )?too (long|large)"
    r"|too many (input )?tokens|maximum (number of tokens|model length)|reduce the length"
)

SYSTEM_ROLE_ERROR_PATTERN = re.compile(
    "system (role|message)|roles must alternate|developer instruction|'system'"
)


def format_host(base_url: str) -> str:
    """Return only the host and port of `base_url`, because its other parts may contain a key."""
    return urlsplit(base_url).netloc.rpartition("@")[2]


async def send_with_retry(client: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
    """Send `request` and return the response unread. Retry once if the connection drops before a response."""
    try:
        return await client.send(request, stream=True)
    except CONNECTION_DROPPED_ERRORS:
        return await client.send(request, stream=True)


async def read_limited_body(response: httpx.Response) -> bytes | None:
    """Return the body of `response`, or None if it exceeds `MAX_RESPONSE_BYTES`."""
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_RESPONSE_BYTES:
            return None
    return bytes(body)


def parse_json(data: bytes | str) -> Any:
    """Parse `data`; return None if it is not valid JSON."""
    try:
        return json.loads(data)
    except ValueError, RecursionError:
        return None


def get_nested(value: Any, *path: str | int) -> Any:
    """Return the item at `path` in the JSON `value`, or None if there is none."""
    for key in path:
        if isinstance(key, str) and isinstance(value, dict):
            value = value.get(key)
        elif isinstance(key, int) and isinstance(value, list) and value:
            value = value[key] if key < len(value) else None
        else:
            return None
    return value


def filter_objects(value: Any) -> Iterable[dict[str, Any]]:
    """Return the objects in the JSON array `value`; an empty list if `value` is not an array."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def get_content_text(content: Any) -> str:
    """Return the text of a message's `content`, which is a string or an array of parts."""
    if isinstance(content, str):
        return content
    return "\n".join(list_part_texts(filter_objects(content)))


def get_embedded_error(reply: Any) -> Any:
    """Return the error object that some servers put in a 200 `reply`, or None."""
    return (
        get_nested(reply, "error")
        or get_nested(reply, "choices", 0, "error")
        or get_nested(reply, 0, "error")
    )


def is_context_overflow(status: int, text: str) -> bool:
    return status == 413 or (status in (400, 422, 500) and bool(_CONTEXT_OVERFLOW_PATTERN.search(text)))
