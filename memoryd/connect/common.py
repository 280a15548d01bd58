"""Set-up shared by all frontends: the daemon's URL and a connection check."""

from contextlib import suppress
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import httpx
import tomlkit

from memoryd.core.config import Settings, edit_config
from memoryd.core.error_body import parse_error_message
from memoryd.core.errors import InvalidInputError, UnavailableError
from memoryd.core.paths import HomePaths
from memoryd.llm.http import send_direct_request

CHECK_TIMEOUT_SECONDS = 30


def validate_url(url: str) -> str:
    with suppress(httpx.InvalidURL, ValueError):
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and urlsplit(url).port != 0:
            return url.rstrip("/")
    raise InvalidInputError(f"{url!r} is not an address. Write all of it, such as http://127.0.0.1:3000.")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def get_hostname(url: str) -> str:
    return urlsplit(url).hostname or ""


def choose_url(requested_url: str | None, previous_url: str | None, local_url: str) -> str:
    """Return `requested_url`, or else a non-loopback `previous_url`, or else `local_url`.

    A non-loopback URL was set deliberately.
    """
    return requested_url or (
        previous_url if previous_url and not is_loopback(get_hostname(previous_url)) else local_url
    )


def allow_host(home: HomePaths, settings: Settings, url: str) -> bool:
    """Add the host name in `url` to server.allowed_hosts if needed. Return True if the config changed."""
    host, allowed_hosts = get_hostname(url), settings.server.allowed_hosts
    with suppress(ValueError):
        ip_address(host)
        return False
    if host in ("localhost", settings.server.host, *allowed_hosts):
        return False
    edit_config(
        home,
        lambda config: config.setdefault("server", tomlkit.table()).update(
            allowed_hosts=[*allowed_hosts, host]
        ),
    )
    return True


def call_daemon(url: str, token: str, body: Any = None) -> Any:
    """Call `url` with `token`, as a frontend would, and return the JSON.

    On failure, raise with the reason.
    """
    method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {token}"}
    try:
        response = send_direct_request(method, url, json=body, headers=headers, timeout=CHECK_TIMEOUT_SECONDS)
        if response.is_success:
            return response.json()
        reason = parse_error_message(response.content) or f"{url} answered {response.status_code}."
    except httpx.HTTPError as error:
        reason = f"no answer from {url} ({type(error).__name__})."
    except ValueError:
        reason = f"{url} answered {response.status_code}."
    raise UnavailableError(f"The set-up is saved, but its check failed: {reason}")
