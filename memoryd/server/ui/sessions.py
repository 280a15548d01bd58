"""Browser sessions, which require both a cookie and a key in every URL.

Browsers send a cookie to every port of its host, so the cookie alone must not grant access. Only an HMAC
keyed with the owner's token is stored, so changing that token ends every session.
"""

import secrets

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import URL

from memoryd.core.signing import matches_secret, sign_text
from memoryd.server.middleware import UI_PATH
from memoryd.services.sessions import BrowserSessionService

SESSION_DAYS = 30


def _get_session_service(request: Request) -> BrowserSessionService:
    service: BrowserSessionService = request.app.state.memory.browser_sessions
    return service


def _get_cookie_name(request: Request) -> str:
    """Return a name that includes the port, so that two daemons on one host do not share a cookie."""
    return f"memoryd_{request.headers.get('host', '').rpartition(']')[2].partition(':')[2]}"


def _get_cookie_secret(request: Request) -> str:
    return request.cookies.get(_get_cookie_name(request), "")


def _sign_with_owner_token(request: Request, text: str) -> str:
    return sign_text(next(iter(request.app.state.owner_tokens)), text)


def _hash_session(request: Request, secret: str) -> str:
    return _sign_with_owner_token(request, f"session:{secret}")


def _get_url_key(request: Request, secret: str) -> str:
    return _sign_with_owner_token(request, f"address:{secret}")


def _has_valid_cookie(request: Request) -> bool:
    if not (secret := _get_cookie_secret(request)):
        return False
    return _get_session_service(request).is_active(_hash_session(request, secret))


def is_logged_in(request: Request) -> bool:
    key = request.query_params.get("key", "")
    return matches_secret(key, _get_url_key(request, _get_cookie_secret(request))) and _has_valid_cookie(
        request
    )


def get_form_token(request: Request) -> str:
    """Return the CSRF token for the session of `request`."""
    return _sign_with_owner_token(request, f"form:{_get_cookie_secret(request)}")


def start_session(request: Request, redirect_url: str) -> Response:
    """Log in and redirect to `redirect_url`. A valid session is renewed, so that its URLs keep working."""
    secret = _get_cookie_secret(request) if _has_valid_cookie(request) else secrets.token_urlsafe(32)
    _get_session_service(request).save_session(_hash_session(request, secret), SESSION_DAYS * 86_400)
    response = RedirectResponse(
        URL(redirect_url).include_query_params(key=_get_url_key(request, secret)), 303
    )
    is_https = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    response.set_cookie(
        _get_cookie_name(request),
        secret,
        SESSION_DAYS * 86_400,
        path=UI_PATH,
        secure=is_https,
        httponly=True,
        samesite="lax",
    )
    return response


def end_session(request: Request, response: Response) -> None:
    _get_session_service(request).delete_session(_hash_session(request, _get_cookie_secret(request)))
    response.delete_cookie(_get_cookie_name(request), path=UI_PATH, httponly=True)
