"""Creates the clients for all outbound HTTP requests.

A request to this machine or its private network never goes through the proxy in `HTTP_PROXY` and the like.
"""

import ipaddress
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import httpx
from pydantic import SecretStr

from memoryd.core.errors import InvalidInputError

_CONNECT_TIMEOUT_SECONDS = 10
_PRIVATE_DOMAINS = (
    ".local",
    ".internal",
    ".lan",
    ".localhost",
    ".localdomain",
    ".home",
    ".home.arpa",
    ".ts.net",
)

_get_tls_context = cache(httpx.create_ssl_context)


def is_local(base_url: str) -> bool:
    """Return True if the host of `base_url` is this machine or on a private network."""
    host = (urlsplit(base_url).hostname or "").removesuffix(".")
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(_PRIVATE_DOMAINS)


def _build_options(base_url: str, api_key: SecretStr | None) -> dict[str, Any]:
    headers = {"Accept-Encoding": "identity", "User-Agent": "memoryd"}
    if api_key and (key := api_key.get_secret_value().strip()):
        if not (key.isascii() and key.isprintable()):
            host = urlsplit(base_url).hostname
            raise InvalidInputError(
                f"The API key for {host} holds a character that no key has. Copy it again."
            )
        headers["Authorization"] = f"Bearer {key}"
    return {
        "base_url": base_url,
        "headers": headers,
        # No read timeout by default: an LLM's response can take minutes.
        "timeout": httpx.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=16),
        "verify": _get_tls_context(),
        "trust_env": not is_local(base_url),
    }


def create_client(base_url: str, api_key: SecretStr | None = None) -> httpx.Client:
    return httpx.Client(**_build_options(base_url, api_key))


def create_async_client(base_url: str, api_key: SecretStr | None = None) -> httpx.AsyncClient:
    return httpx.AsyncClient(**_build_options(base_url, api_key))


def send_direct_request(method: str, url: str, **request_options: Any) -> httpx.Response:
    """Send one request to a server of the user's own, bypassing the proxy even for a public host name."""
    options = _build_options(url, None)
    options["trust_env"] = False
    with httpx.Client(**options) as client:
        return client.request(method, url, **request_options)


def configure_hub_client() -> None:
    """Apply the proxy rule to model downloads. huggingface_hub accepts only an httpx2 client."""
    import httpx2
    import huggingface_hub
    from huggingface_hub.constants import ENDPOINT
    from huggingface_hub.errors import OfflineModeIsEnabled

    def prepare_request(request: httpx2.Request) -> None:
        if huggingface_hub.is_offline_mode():
            raise OfflineModeIsEnabled("HF_HUB_OFFLINE is set")
        # The hub also uses HF_HUB_ETAG_TIMEOUT for connecting, where a large value overflows the selector.
        request.extensions["timeout"] = request.extensions["timeout"] | {"connect": _CONNECT_TIMEOUT_SECONDS}

    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(
            event_hooks={"request": [prepare_request]},
            follow_redirects=True,
            timeout=None,
            verify=httpx2.create_ssl_context(),
            trust_env=not is_local(ENDPOINT),
        )
    )
