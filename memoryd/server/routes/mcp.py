"""MCP over streamable HTTP.

Each request gets its own stateless server, bound to the request's space and token. The tools call the API
routes with that token, so they have the same scope checks as any other client.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import httpx
from fastapi import APIRouter, FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from memoryd.core.error_body import parse_error_message
from memoryd.core.errors import InvalidInputError, MemorydError
from memoryd.server.auth import AccessDep
from memoryd.server.end_user import is_unfilled

if TYPE_CHECKING:
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

# A tool blocks one thread of the routes' pool while its route needs another. Unlimited, they would deadlock.
_MAX_CONCURRENT_REQUESTS = 4
_BODY_HEADERS = (b"content-length", b"content-type", b"transfer-encoding")


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.mcp_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
    yield


router = APIRouter(include_in_schema=False, lifespan=_manage_lifespan)


class _McpResponse(Response):
    """Passes the ASGI call to the SDK's transport."""

    def __init__(self, request: Request, space: str) -> None:
        super().__init__()
        self._app, self._space, self._loop = request.app, space, asyncio.get_running_loop()
        self._forwarded_headers = [header for header in request.headers.raw if header[0] not in _BODY_HEADERS]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._app.state.mcp_semaphore:
            session_manager = await asyncio.to_thread(self._create_session_manager)
            async with session_manager.run():
                await session_manager.handle_request(scope, receive, send)

    def _create_session_manager(self) -> StreamableHTTPSessionManager:
        # Imported on first use and outside the event loop, because the SDK is large and slow to import.
        from mcp.server.transport_security import TransportSecuritySettings

        from memoryd.server.mcp import create_server

        server = create_server(self._space, self._call_api)
        server.streamable_http_app(
            stateless_http=True,
            json_response=True,
            # RequestGuardMiddleware has checked Host and Origin against the settings.
            transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
        )
        return server.session_manager

    def _call_api(
        self, method: str, path: str, body: Any = None, params: Mapping[str, Any] | None = None
    ) -> Any:
        """Call the route `path` from a tool's thread, and return its parsed JSON."""
        request = httpx.Request(
            method, f"http://localhost{path}", json=body, params=params, headers=self._forwarded_headers
        )
        response = asyncio.run_coroutine_threadsafe(self._send_request(request), self._loop).result()
        if response.is_error:
            raise MemorydError(parse_error_message(response.content))
        return response.json()

    async def _send_request(self, request: httpx.Request) -> httpx.Response:
        response = await httpx.ASGITransport(self._app).handle_async_request(request)
        await response.aread()
        return response


@router.post("/mcp")
@router.post("/spaces/{space:path}/mcp")
async def serve_mcp(request: Request, access: AccessDep, space: str | None = None) -> Response:
    if space is not None and is_unfilled(space):
        raise InvalidInputError(f"The space {space!r} in the URL is blank or an unfilled {{{{macro}}}}.")
    return _McpResponse(request, access.authorize_space(space))
