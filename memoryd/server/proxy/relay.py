"""Relay of an upstream response to a client that may disconnect at any time."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import httpx
import structlog
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from memoryd.core.errors import MemorydError
from memoryd.server.middleware import build_error_response
from memoryd.server.proxy.upstream import UpstreamResponse

log = structlog.get_logger()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class CancellableResponse(Response):
    """Runs `handler` and cancels it if the client disconnects, even before the upstream's first byte."""

    def __init__(self, handler: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler_task = asyncio.create_task(self._handler(send))
        disconnect_task = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([handler_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            handler_task.cancel()
            disconnect_task.cancel()
            await asyncio.wait([handler_task, disconnect_task])
        try:
            if not handler_task.cancelled():
                handler_task.result()
        except MemorydError as error:  # only ever raised before the first byte
            await build_error_response(error.http_status, str(error))(scope, receive, send)


async def relay_response(
    upstream_response: UpstreamResponse,
    send: Send,
    on_chunk: Callable[[bytes], Awaitable[None]] | None = None,
) -> None:
    """Send `upstream_response` to the client unchanged, calling `on_chunk` before each chunk is sent."""

    async def send_chunk(chunk: bytes) -> None:
        if on_chunk:
            await on_chunk(chunk)
        await send({"type": "http.response.body", "body": chunk, "more_body": True})

    try:
        status_code = upstream_response.response.status_code
        await send(
            {"type": "http.response.start", "status": status_code, "headers": upstream_response.headers}
        )
        await send_chunk(upstream_response.head)
        async for chunk in upstream_response.remaining_chunks:
            await send_chunk(chunk)
        await send({"type": "http.response.body", "body": b""})
    except httpx.HTTPError as error:
        # The response is left incomplete, so that the client also sees a broken connection.
        log.warning("proxy_upstream_broke_off", cause=type(error).__name__)
    finally:
        await upstream_response.response.aclose()
