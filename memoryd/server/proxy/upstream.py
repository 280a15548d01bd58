"""HTTP client for the upstream model server, and discovery of its context window sizes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import httpx
from starlette.datastructures import Headers

from memoryd.core.config import Settings
from memoryd.core.errors import InvalidInputError, JobFailedError, MemorydError
from memoryd.llm import compatibility
from memoryd.llm.compatibility import BACKGROUND_HEADER
from memoryd.llm.context_window import look_up_windows, select_window
from memoryd.llm.error_text import decode_error_text
from memoryd.llm.http import create_async_client
from memoryd.server.proxy.reply import ReplyParser

VIA_HEADER = "x-memoryd-via"
WINDOW_CACHE_SECONDS = 60
FIRST_LOOKUP_WAIT_SECONDS = 1
LOOKUP_TIMEOUT_SECONDS = 10

_HOP_BY_HOP = ("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "content-length")
_DROPPED_REQUEST_HEADERS = frozenset(
    (
        *_HOP_BY_HOP,
        "host",
        "expect",
        "content-type",
        "content-encoding",
        "accept-encoding",
        "origin",
        "referer",
    )
) | {"authorization", "api-key", "x-api-key", "cookie", "forwarded", "x-real-ip"}
_DROPPED_REQUEST_PREFIXES = ("x-memoryd-", "x-openwebui-", "x-forwarded-", "proxy-", "sec-")
_DROPPED_RESPONSE_HEADERS = frozenset((*_HOP_BY_HOP, "date", "server", "set-cookie", "location", "alt-svc"))
_DROPPED_RESPONSE_PREFIXES = ("access-control-", "strict-transport-")


class ProxyLoopError(MemorydError):
    http_status = 508


@dataclass
class UpstreamResponse:
    """A response whose first chunk, or whole body if it is not streamed, has been read into `head`."""

    response: httpx.Response
    head: bytes
    remaining_chunks: AsyncIterator[bytes]
    is_stream: bool

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        lowercase_headers = (
            (name.decode("latin-1").lower(), value) for name, value in self.response.headers.raw
        )
        return [
            (name.encode("latin-1"), value)
            for name, value in lowercase_headers
            if name not in _DROPPED_RESPONSE_HEADERS and not name.startswith(_DROPPED_RESPONSE_PREFIXES)
        ]

    @cached_property
    def _error_text(self) -> str:
        """The error message sent instead of a reply, even with status 200. Empty if there is none."""
        if self.response.is_success:
            if b"error" not in self.head:
                return ""
            parser = ReplyParser(self.is_stream)
            parser.feed_chunk(self.head)
            parser.flush_buffer()
            if parser.has_text or not parser.has_error:
                return ""
        return decode_error_text(self.head)

    @property
    def is_context_overflow(self) -> bool:
        status = 400 if self.response.is_success else self.response.status_code
        return compatibility.is_context_overflow(status, self._error_text)

    @property
    def rejects_system_role(self) -> bool:
        return bool(compatibility.SYSTEM_ROLE_ERROR_PATTERN.search(self._error_text))


class UpstreamClient:
    def __init__(self, settings: Settings) -> None:
        base_url = settings.proxy.base_url or settings.llm.base_url
        if base_url is None:
            raise InvalidInputError(
                "The proxy has nowhere to send the chat. Set proxy.base_url or llm.base_url."
            )
        # llm.api_key is sent only to llm.base_url.
        key = settings.proxy.api_key or (settings.llm.api_key if base_url == settings.llm.base_url else None)
        self._base_url = base_url
        self._client = create_async_client(base_url, key)
        self._instance_id = secrets.token_hex(6)
        self._configured_window = settings.proxy.context_tokens
        self._windows: dict[str, int] = {}
        self._lookup_task: asyncio.Task[None] | None = None
        self._cache_expires_at = 0.0

    async def close(self) -> None:
        if self._lookup_task:
            self._lookup_task.cancel()
        await self._client.aclose()

    def check_for_loop(self, headers: Headers) -> None:
        if self._instance_id in headers.get(VIA_HEADER, ""):
            raise ProxyLoopError(
                "The proxy's upstream is this memoryd itself. Set proxy.base_url to the model's server."
            )

    async def send_request(self, path: str, headers: Headers, body: bytes | None = None) -> UpstreamResponse:
        """Send a GET to `path`, or a POST if there is a `body`. The caller must close the response."""
        request = self._client.build_request(
            "GET" if body is None else "POST",
            path,
            content=body,
            headers=self._build_request_headers(headers),
        )
        try:
            response = await compatibility.send_with_retry(self._client, request)
            is_stream = "event-stream" in response.headers.get("content-type", "") and response.is_success
            head, remaining_chunks = bytearray(), response.aiter_raw()
            async for chunk in remaining_chunks:
                head += chunk
                if is_stream or len(head) > compatibility.MAX_RESPONSE_BYTES:
                    break
        except httpx.HTTPError as error:
            host = compatibility.format_host(self._base_url)
            raise JobFailedError(
                f"The proxy got no answer from {host} ({type(error).__name__}). Check that it is running."
            ) from None
        return UpstreamResponse(response, bytes(head), remaining_chunks, is_stream)

    def _build_request_headers(self, headers: Headers) -> list[tuple[bytes, bytes]]:
        token = headers.get("authorization", "").rpartition(" ")[2]
        forwarded_headers = {
            name: value
            for name, value in headers.items()
            if name not in _DROPPED_REQUEST_HEADERS
            and not name.startswith(_DROPPED_REQUEST_PREFIXES)
            and not (token and token in value)
        }
        forwarded_headers["content-type"] = "application/json"
        forwarded_headers[VIA_HEADER] = f"{headers.get(VIA_HEADER, '')} {self._instance_id}".strip()
        if BACKGROUND_HEADER in headers:
            forwarded_headers[BACKGROUND_HEADER] = "1"
        return [
            (name.encode("latin-1"), value.encode("latin-1")) for name, value in forwarded_headers.items()
        ]

    async def get_context_window(self, model: Any) -> int | None:
        """Return the context window of `model` in tokens, or None.

        Only the first call waits for the lookup.
        """
        if self._configured_window:
            return self._configured_window
        if self._lookup_task is None:
            self._lookup_task = asyncio.create_task(self._look_up_windows())
            await asyncio.wait([self._lookup_task], timeout=FIRST_LOOKUP_WAIT_SECONDS)
        return select_window(self._windows, model)

    def refresh_windows(self) -> None:
        """Refresh expired window sizes in the background.

        Call this after a chat request, when it delays no reply and Ollama has the model loaded.
        """
        if self._lookup_task and self._lookup_task.done() and time.monotonic() > self._cache_expires_at:
            self._cache_expires_at = time.monotonic() + WINDOW_CACHE_SECONDS
            self._lookup_task = asyncio.create_task(self._look_up_windows())

    async def _look_up_windows(self) -> None:
        self._windows |= await look_up_windows(self._base_url, self._try_get_json)

    async def _try_get_json(self, url: str) -> Any:
        with suppress(httpx.HTTPError, TimeoutError):
            async with (
                asyncio.timeout(LOOKUP_TIMEOUT_SECONDS),
                self._client.stream("GET", url, headers={VIA_HEADER: self._instance_id}) as response,
            ):
                if response.is_success:
                    return compatibility.parse_json(await compatibility.read_limited_body(response) or b"")
        return None
