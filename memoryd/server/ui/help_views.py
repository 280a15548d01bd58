"""Help views, the API reference, logout and the fallback route."""

from fastapi import Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from memoryd.core.errors import NotFoundError
from memoryd.server.middleware import UI_PATH
from memoryd.server.ui import sessions
from memoryd.server.ui.api_reference import ApiReference
from memoryd.server.ui.page_context import PageContextDep
from memoryd.server.ui.security import create_owner_router

router = create_owner_router()


@router.get("/connect")
def show_connect_help(page_context: PageContextDep) -> Response:
    return page_context.render_page("connect")


@router.get("/api")
def show_api_reference(page_context: PageContextDep) -> Response:
    return page_context.render_page("api", reference=ApiReference(page_context.request.app.openapi()))


@router.get("/openapi.json")
def get_openapi_schema(request: Request) -> Response:
    return JSONResponse(request.app.openapi())


@router.post("/logout")
def log_out(request: Request) -> Response:
    response = RedirectResponse(UI_PATH, 303)
    sessions.end_session(request, response)
    return response


@router.get("/{rest:path}")
def handle_unknown_path(page_context: PageContextDep, rest: str) -> Response:
    if rest:
        raise NotFoundError("There is no such page.")
    return RedirectResponse(page_context.build_url(""), 303)
