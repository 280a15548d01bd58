"""Construction of the FastAPI application and its error handlers."""

from collections.abc import Collection
from importlib.metadata import version

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from memoryd.core.errors import MemorydError
from memoryd.memory import Memory
from memoryd.server.middleware import (
    LatencyMiddleware,
    RequestGuardMiddleware,
    build_error_response,
    create_latency_histogram,
)
from memoryd.server.routes import (
    agenda,
    context,
    export,
    facts,
    forget,
    jobs,
    lore,
    messages,
    metrics,
    recall,
    sources,
    spaces,
    tokens,
)
from memoryd.server.validation import describe_validation_errors, reject_unknown_input


def _include_routes(app: FastAPI, api_only: bool) -> None:
    """Add the routers to `app`. Routes are matched in order, so the latency-critical ones come first."""
    validation = [Depends(reject_unknown_input)]
    for module in (recall, context):
        app.include_router(module.router, dependencies=validation)
    if not api_only:
        # Imported here, so that a command that runs without a daemon does not load them.
        from memoryd.server.routes import mcp, proxy
        from memoryd.server.ui import activity, editing, forgetting, help_views, login, prompts, views

        # No `validation`: the proxy and MCP have their own formats, and the web UI receives browser forms.
        # `help_views` has the catch-all route of the web UI, so it is last.
        for module in (proxy, mcp, login, views, editing, prompts, activity, forgetting, help_views):
            app.include_router(module.router)
    for module in (agenda, export, facts, forget, jobs, lore, messages, metrics, sources, spaces, tokens):
        app.include_router(module.router, dependencies=validation)


def create_app(memory: Memory, owner_tokens: Collection[str], api_only: bool = False) -> FastAPI:
    """Create the application. If `api_only` is set, it has no proxy, MCP server or web UI."""
    # FastAPI's own documentation pages load scripts from the network.
    app = FastAPI(title="memoryd", version=version("memoryd"), docs_url=None, redoc_url=None)
    app.state.memory, app.state.owner_tokens = memory, owner_tokens
    _include_routes(app, api_only)

    @app.get("/healthz")
    async def check_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.exception_handler(MemorydError)
    async def handle_memoryd_error(_: Request, error: MemorydError) -> Response:
        return build_error_response(error.http_status, str(error))

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> Response:
        not_found_message = "There is no such route. An OpenAI client's base URL ends in /v1."
        response = build_error_response(
            error.status_code, not_found_message if error.status_code == 404 else str(error.detail)
        )
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        return build_error_response(422, describe_validation_errors(error.errors()))

    app.state.latency = create_latency_histogram()
    app.add_middleware(LatencyMiddleware, histogram=app.state.latency)
    app.add_middleware(RequestGuardMiddleware, memory=memory, owner_tokens=owner_tokens)
    if origins := memory.settings.server.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    return app
