"""The CLI's API client: it calls the running daemon, or else the same routes in this process."""

import atexit
import gc
import json
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from memoryd.core import errors
from memoryd.core.error_body import parse_error_message
from memoryd.core.paths import HomePaths

if TYPE_CHECKING:
    from fastapi import FastAPI

    from memoryd.memory import Memory

_IN_PROCESS_TOKEN = "in-process"
_ERRORS_BY_STATUS = {
    error.http_status: error
    for error in (
        errors.InvalidInputError,
        errors.ForbiddenError,
        errors.NotFoundError,
        errors.TooLargeError,
        errors.JobFailedError,
        errors.UnavailableError,
    )
}


def get_daemon_address() -> dict[str, Any] | None:
    """Return the url, host, port, token and database of this home's daemon, or None if none is running."""
    home = HomePaths.from_environment()
    try:
        address: dict[str, Any] = json.loads(home.address_path.read_bytes())
        # A copied or moved home has the address file of a daemon that uses another directory.
        daemon_home = HomePaths.from_directory(Path(address["home"]))
        if not home.get_identity() == address["home_identity"] == daemon_home.get_identity():
            return None
        # A killed daemon leaves its address file, and its pid and port may have been reused.
        if not _is_locked(home.lock_path):
            return None
        socket.create_connection((address["host"], address["port"]), timeout=2).close()
    except OSError, ValueError, LookupError, TypeError:
        return None
    return address


def _is_locked(path: Path) -> bool:
    try:
        if sys.platform == "win32":
            import filelock

            with filelock.FileLock(path, blocking=False):
                pass
        else:
            import fcntl  # filelock's own mechanism on POSIX, without its import time

            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError, TimeoutError:
        return True
    return False


@contextmanager
def _suspend_gc() -> Iterator[None]:
    """Disable garbage collection during imports, where it frees nothing and takes 20% of a command's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@cache
def open_memory() -> Memory:
    """Open the memory in this process, whether or not a daemon also has it open."""
    with _suspend_gc():
        from memoryd.core.config import load_settings
        from memoryd.daemon.logging import set_up_logging
        from memoryd.memory import Memory
        from memoryd.services.database import get_database_name

    home = HomePaths.from_environment()
    set_up_logging("error")
    settings = load_settings(home)
    if (daemon := get_daemon_address()) and daemon["database"] != get_database_name(home, settings):
        raise errors.InvalidInputError(
            f"The running daemon uses another database: {daemon['database']}. Stop it, or give this command "
            f"the same database_url, best in {home.config_path}."
        )
    memory = Memory(home, settings)
    atexit.register(memory.close)
    memory.ingestion.ingest_pending_changes(wait_for_lock=False)
    return memory


def call_api(method: str, path: str, body: Any = None, params: Mapping[str, Any] | None = None) -> Any:
    """Call the route `path` and return its parsed JSON. A `body` of bytes is sent raw, any other as JSON."""
    return json.loads(call_api_raw(method, path, body, params) or "null")


def call_api_raw(method: str, path: str, body: Any = None, params: Mapping[str, Any] | None = None) -> bytes:
    query_params = {name: value for name, value in (params or {}).items() if value is not None}
    target = f"{path}?{urlencode(query_params, doseq=True, errors='replace')}" if query_params else path
    is_raw = isinstance(body, bytes)
    payload = body if is_raw or body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/octet-stream" if is_raw else "application/json"}
    address = get_daemon_address()
    headers["Authorization"] = f"Bearer {address['token'] if address else _IN_PROCESS_TOKEN}"
    status_code, response_body = (
        _request_daemon(address, method, target, payload, headers)
        if address
        else _request_in_process(method, target, payload, headers)
    )
    if status_code < 400:
        return response_body
    message = parse_error_message(response_body) or f"The daemon answered {status_code}. Its log says why."
    raise _ERRORS_BY_STATUS.get(
        status_code, errors.InvalidInputError if status_code < 500 else errors.MemorydError
    )(message)


def _request_daemon(
    address: Mapping[str, Any], method: str, target: str, payload: bytes | None, headers: dict[str, str]
) -> tuple[int, bytes]:
    # http.client, since importing httpx would take a third of a query's time.
    connection = HTTPConnection(address["host"], address["port"])
    try:
        connection.request(method, target, payload, headers)
        response = connection.getresponse()
        return response.status, response.read()
    except (OSError, HTTPException) as error:
        raise errors.UnavailableError(
            f"The daemon broke off the request ({error}). See `memoryd status`."
        ) from None
    finally:
        connection.close()


@cache
def _get_app() -> FastAPI:
    memory = open_memory()
    with _suspend_gc():
        from memoryd.server.app import create_app

        return create_app(memory, [_IN_PROCESS_TOKEN], api_only=True)


def _request_in_process(
    method: str, target: str, payload: bytes | None, headers: dict[str, str]
) -> tuple[int, bytes]:
    import asyncio

    import httpx

    async def send_request() -> httpx.Response:
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(_get_app()), base_url="http://localhost"
        ) as client:
            return await client.request(method, target, content=payload, headers=headers)

    response = asyncio.run(send_request())
    return response.status_code, response.content
