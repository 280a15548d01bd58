"""Routes that need no session: login and static assets."""

from typing import Annotated

from fastapi import Form, Request, Response
from fastapi.responses import RedirectResponse

from memoryd.core.signing import matches_secret
from memoryd.server.middleware import UI_PATH
from memoryd.server.ui import sessions
from memoryd.server.ui.login_links import LoginCodeRegistry
from memoryd.server.ui.rendering import ICON, STYLE, render_html, restrict_to_ui
from memoryd.server.ui.security import create_public_router

router = create_public_router()

_login_codes = LoginCodeRegistry()
_CACHE_HEADERS = {"Cache-Control": "max-age=86400"}


@router.get("/")
def redirect_to_ui() -> Response:
    return RedirectResponse(UI_PATH, 303)


@router.get(f"{UI_PATH}/login")
def log_in_by_link(request: Request, code: str = "") -> Response:
    if _login_codes.redeem_code(code, request.app.state.owner_tokens):
        return sessions.start_session(request, UI_PATH)
    return render_html(
        "login", 401, back=UI_PATH, error_message=code and "That link has been used or has expired."
    )


@router.post(f"{UI_PATH}/login")
def log_in_by_token(request: Request, token: Annotated[str, Form()] = "", back: str = "") -> Response:
    if matches_secret(token.strip(), *request.app.state.owner_tokens):
        return sessions.start_session(request, restrict_to_ui(back))
    return render_html("login", 401, back=back, error_message="That is not the owner's token.")


@router.get(f"{UI_PATH}/style.css")
async def get_stylesheet() -> Response:
    return Response(STYLE, media_type="text/css", headers=_CACHE_HEADERS)


@router.get(f"{UI_PATH}/icon.svg")
async def get_icon() -> Response:
    return Response(ICON, media_type="image/svg+xml", headers=_CACHE_HEADERS)
