"""Middleware that validates each request's host, origin, token and size, and measures latency."""

import ipaddress
from codecs import BOM_UTF8
from collections.abc import Collection
from urllib.parse import urlsplit

import numpy as np
from prometheus_client import Histogram
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from memoryd.core import limits
from memoryd.core.errors import (
    ForbiddenError,
    InvalidInputError,
    MemorydError,
    TooLargeError,
    UnavailableError,
)
from memoryd.memory import Memory
from memoryd.server.auth import AccessScope, authenticate_token

UI_PATH = "/ui"  # authenticated by session cookie instead of by token
_PUBLIC_PATHS = ("/healthz", "/", UI_PATH)
_PROXY_PATH_SUFFIXES = ("/v1/chat/completions", "/v1/models")
_MAX_UI_BODY_BYTES = 2 * 2**20
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[]{},"'))
_TIMED_PATHS = ("/v1/recall", "/v1/context")
_LATENCY_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class UnauthorizedError(MemorydError):
    http_status = 401


def build_error_response(status_code: int, message: str) -> JSONResponse:
    """Return an error in OpenAI's format, so that chat frontends display `message`."""
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "5"}}.get(status_code)
    sanitized_message = message.encode(errors="replace").decode()
    return JSONResponse({"error": {"message": sanitized_message, "code": status_code}}, status_code, headers)


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _check_json_limits(body: bytes) -> None:
    """Check the nesting depth and value count of `body` before parsing, which can take 30 times its size."""
    if body.count(b"[") + body.count(b"{") <= limits.REQUEST_NESTING and len(body) <= limits.REQUEST_VALUES:
        return
    structural_bytes = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NON_STRUCTURAL_BYTES)
    outside_strings = b"".join(structural_bytes.split(b'"', 4 * limits.REQUEST_VALUES)[::2])
    brackets = np.frombuffer(outside_strings.replace(b",", b"")[: 2 * limits.REQUEST_VALUES], np.uint8)
    # NumPy takes 3 ms at the size limit, where a Python loop would block the event loop for 100 ms.
    # In ASCII, the two opening brackets have the bit of value 2 set and the closing ones do not.
    if np.cumsum((brackets & 2).astype(np.int8) - 1, dtype=np.int32).max(initial=0) > limits.REQUEST_NESTING:
        raise limits.build_nesting_error("The request")
    if len(brackets) // 2 + outside_strings.count(b",") >= limits.REQUEST_VALUES:
        raise TooLargeError(f"The request holds more than the limit of {limits.REQUEST_VALUES:,} values.")


class RequestGuardMiddleware:
    def __init__(self, app: ASGIApp, memory: Memory, owner_tokens: Collection[str]) -> None:
        self._app, self._memory, self._owner_tokens = app, memory, owner_tokens
        self._token_cache: dict[str, AccessScope] = {}
        server = memory.settings.server
        self._allowed_hosts = {
            "localhost",
            server.host.lower(),
            *(host.lower() for host in server.allowed_hosts),
        }
        self._allowed_origins = {origin.rstrip("/").lower() for origin in server.allowed_origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                receive = await self._validate_request(scope, receive)
            except MemorydError as error:
                return await build_error_response(error.http_status, str(error))(scope, receive, send)
            except ClientDisconnect:
                return None
        return await self._app(scope, receive, send)

    async def _validate_request(self, scope: Scope, receive: Receive) -> Receive:
        """Validate the request and return a `receive` callable that replays its buffered body."""
        headers, path = Headers(scope=scope), scope["path"]
        if path != "/healthz":
            self._check_host_and_origin(headers)
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        access = await self._authenticate_request(secret.strip() if scheme.lower() == "bearer" else "", path)
        if access is None and path not in _PUBLIC_PATHS and not path.startswith(f"{UI_PATH}/"):
            raise UnauthorizedError(
                "Send a valid token as `Authorization: Bearer TOKEN`. See `memoryd token`."
            )
        scope.setdefault("state", {})["access"] = access
        body = await _read_body(headers, receive, limits.REQUEST_BYTES if access else _MAX_UI_BODY_BYTES)
        if "json" in headers.get("content-type", "") and b"\0" in body[:4]:
            raise InvalidInputError("Send JSON as UTF-8.")
        if body.removeprefix(BOM_UTF8).lstrip()[:1] in (b"{", b"["):
            _check_json_limits(body)
        buffered_messages: list[Message] = [{"type": "http.request", "body": body}]

        async def replay_body() -> Message:
            return buffered_messages.pop() if buffered_messages else await receive()

        return replay_body

    async def _authenticate_request(self, secret: str, path: str) -> AccessScope | None:
        """Return the scope of `secret`. If the database is unavailable, proxy paths use the cached scope."""
        if path.startswith("/v1/tokens/"):
            self._token_cache.clear()  # a token is being revoked
        try:
            access = await authenticate_token(self._memory, self._owner_tokens, secret)
        except UnavailableError:
            if secret in self._token_cache and path.endswith(_PROXY_PATH_SUFFIXES):
                return self._token_cache[secret]
            raise
        if access:
            self._token_cache[secret] = access
        else:
            self._token_cache.pop(secret, None)
        return access

    def _check_host_and_origin(self, headers: Headers) -> None:
        """Reject unknown hosts and origins.

        IP addresses are allowed, since DNS rebinding needs a host name.
        """
        authority = headers.get("host", "localhost").lower()
        try:
            host = urlsplit(f"//{authority}").hostname or ""
        except ValueError:
            host = ""
        if host not in self._allowed_hosts and not _is_ip_address(host):
            raise ForbiddenError(f"The host name {host!r} is not in the setting server.allowed_hosts.")
        origin = headers.get("origin", "").lower()
        if origin and origin.partition("://")[2] != authority and origin not in self._allowed_origins:
            raise ForbiddenError(f"The origin {origin!r} is not in the setting server.allowed_origins.")


async def _read_body(headers: Headers, receive: Receive, max_bytes: int) -> bytes:
    size_error = TooLargeError(f"The request is over the limit of {max_bytes // 2**20} MB.")
    if (content_length := headers.get("content-length", "")).isdecimal() and int(content_length) > max_bytes:
        raise size_error
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message.get("body", b"")
        if len(body) > max_bytes:
            raise size_error
        if not message.get("more_body"):
            return bytes(body)


def create_latency_histogram() -> Histogram:
    return Histogram(
        "memoryd_recall_seconds", "Time to answer", ["route"], registry=None, buckets=_LATENCY_BUCKETS
    )


class LatencyMiddleware:
    def __init__(self, app: ASGIApp, histogram: Histogram) -> None:
        self._app, self._timers = app, {path: histogram.labels(path) for path in _TIMED_PATHS}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (timer := self._timers.get(scope.get("path", ""))) is None:
            return await self._app(scope, receive, send)
        with timer.time():
            return await self._app(scope, receive, send)
