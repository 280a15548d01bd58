"""Route classes for the web UI: session and CSRF checks, security headers and error pages."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from memoryd.core.errors import ForbiddenError, MemorydError
from memoryd.core.signing import matches_secret
from memoryd.core.validation import get_first_error
from memoryd.server.middleware import UI_PATH
from memoryd.server.ui import sessions
from memoryd.server.ui.rendering import build_ui_url, render_html, restrict_to_ui

RouteHandler = Callable[[Request], Awaitable[Response]]

_PRESERVED_FIELDS = ("title", "text", "keys")
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    # Erased text must not persist in the browser's cache.
    "Cache-Control": "no-store",
}


class _PublicRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_guarded(request: Request) -> Response:
            try:
                # Another port on this host is "same-site", so SameSite cookies do not block it.
                if request.method == "POST" and request.headers.get("sec-fetch-site", "").endswith("-site"):
                    raise ForbiddenError("This form was sent from another site.")
                response = await self.handle_request(request, handler)
            except MemorydError as error:
                response = _render_error(request, error.http_status, str(error))
            except RequestValidationError as error:
                first_error = get_first_error(error.errors())
                response = _render_error(
                    request, 422, f"Bad {first_error.location[-1]}: {first_error.reason}."
                )
            except HTTPException as error:
                response = _render_error(request, error.status_code, error.detail)
            for name, value in _SECURITY_HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return handle_guarded

    async def handle_request(self, request: Request, handler: RouteHandler) -> Response:
        return await handler(request)


class _OwnerRoute(_PublicRoute):
    async def handle_request(self, request: Request, handler: RouteHandler) -> Response:
        if not await run_in_threadpool(sessions.is_logged_in, request):
            return_url = (
                f"{request.url.path}?{request.url.query}"
                if request.method == "GET"
                else _get_back_url(request)
            )
            return render_html("login", 401, back=return_url, error_message=None)
        if request.method == "POST":
            form = await request.form()
            request.state.form_text = "\n\n".join(
                str(form[name]) for name in _PRESERVED_FIELDS if form.get(name)
            )
            if not matches_secret(str(form.get("form_token")), sessions.get_form_token(request)):
                raise ForbiddenError("This form is out of date or came from elsewhere. Reload the page.")
        return await handler(request)


def _get_back_url(request: Request) -> str:
    params = request.query_params
    return restrict_to_ui(
        params.get("back") or build_ui_url("", space=params.get("space"), key=params.get("key"))
    )


def _render_error(request: Request, status_code: int, message: str) -> Response:
    """Render an error page that includes the submitted text, so that the user can copy it."""
    form_text = getattr(request.state, "form_text", None)
    return render_html(
        "error", status_code, message=message, back=_get_back_url(request), form_text=form_text
    )


def create_public_router() -> APIRouter:
    return APIRouter(route_class=_PublicRoute, include_in_schema=False)


def create_owner_router() -> APIRouter:
    return APIRouter(prefix=UI_PATH, route_class=_OwnerRoute, include_in_schema=False)
