"""The daemon's lifecycle: single-instance lock, start-up, readiness notification and shutdown on SIGTERM."""

import asyncio
import ctypes
import errno
import gc
import json
import os
import platform
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import filelock
import structlog
import uvicorn

from memoryd.core.config import Settings
from memoryd.core.errors import InvalidInputError, UnavailableError
from memoryd.core.paths import HomePaths, write_private_file
from memoryd.daemon.jobs import JobScheduler
from memoryd.daemon.logging import set_up_logging
from memoryd.memory import Memory
from memoryd.server.app import create_app
from memoryd.server.auth import OwnerTokens, get_owner_token, hash_configured_token
from memoryd.services.database import get_database_name
from memoryd.services.tokens import generate_secret

log = structlog.get_logger()

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h
_TICK_SECONDS = 0.4
_GRACEFUL_SHUTDOWN_SECONDS = 5
_MAX_SHUTDOWN_SECONDS = 15


@contextmanager
def hold_daemon_lock(home: HomePaths) -> Iterator[None]:
    """Hold the lock file of `home` for the block. The operating system releases it if the process dies."""
    # The timeout outlasts a command's probe of the lock.
    lock = filelock.FileLock(home.lock_path, timeout=0.2, mode=0o600)
    try:
        home.data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
        home.address_path.unlink(missing_ok=True)  # stale, since its daemon no longer holds the lock
    except filelock.Timeout:
        raise UnavailableError(
            f"A daemon is already running on {home.data_directory}. Stop it, or set another MEMORYD_HOME."
        ) from None
    except OSError as error:
        raise UnavailableError(
            f"Cannot write to {home.data_directory}: {error.strerror}. Fix that, or set MEMORYD_HOME."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=512
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InvalidInputError(
                f"Port {port} is in use by another program. Choose another with --port."
            ) from None
        raise InvalidInputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _notify_systemd(state: str) -> None:
    if sys.platform == "linux" and (address := os.environ.get("NOTIFY_SOCKET")):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(state.encode(), "\0" + address[1:] if address.startswith("@") else address)


def _reject_scoped_token(memory: Memory, owner_secret: str) -> None:
    if scoped_token := memory.tokens.find_token(owner_secret):
        raise InvalidInputError(
            f"The setting `token` holds the scoped token {scoped_token.name!r}, which would become "
            "the owner's. Unset MEMORYD_TOKEN."
        )


def _tune_process() -> None:
    # Beside a busy thread, a search takes 13 ms instead of 16, since NumPy calls wait less for the GIL.
    sys.setswitchinterval(0.00005)
    if platform.libc_ver()[0] == "glibc":
        # Use one malloc arena and return large blocks to the OS at once, which saves 15% of memory.
        for option, value in ((_ARENA_MAX, 1), (_MMAP_THRESHOLD, 2 * 2**20), (_TRIM_THRESHOLD, 4 * 2**20)):
            ctypes.CDLL(None).mallopt(option, value)


class _DaemonServer(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, on_ready: Callable[[], None], on_stop: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._on_ready, self._on_stop = on_ready, on_stop

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def main_loop(self) -> None:
        """Tick less often than uvicorn's 10 Hz, which would account for half of the idle CPU time."""
        while not await self.on_tick(0):
            await asyncio.sleep(_TICK_SECONDS)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_stop()
        await super().shutdown(sockets)


def run_daemon(home: HomePaths, settings: Settings, announce: Callable[[str, str], None]) -> None:
    """Serve until SIGTERM or SIGINT. Once ready, call `announce` with the URL and the owner token."""
    set_up_logging(settings.log_level)
    _tune_process()
    # uvicorn re-raises the signal after its shutdown; this handler lets the clean-up below run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        stack.enter_context(hold_daemon_lock(home))
        listener = stack.enter_context(_open_listener(settings.server.host, settings.server.port))
        memory = Memory(home, settings)
        stack.callback(memory.close)
        # The CLI gets a separate token, because the owner token may be known only to this process.
        token, command_token = get_owner_token(home, settings), generate_secret()
        _reject_scoped_token(memory, token)
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        schedule = JobScheduler(memory)

        def on_ready() -> None:
            with suppress(OSError):  # on a full disk, the CLI opens the database directly
                address = {"url": url, "host": host, "port": port, "token": command_token, "pid": os.getpid()}
                address["configured_token_hash"] = hash_configured_token(settings)
                location = {"home": str(home.data_directory), "home_identity": home.get_identity()}
                write_private_file(
                    home.address_path,
                    json.dumps(address | location | {"database": get_database_name(home, settings)}),
                )
            stack.callback(home.address_path.unlink, missing_ok=True)
            gc.freeze()  # keeps imported modules out of full collections during requests
            schedule.start()
            stack.callback(schedule.stop)
            _notify_systemd("READY=1")
            log.info("ready", url=url, extractor="llm" if settings.llm.base_url else "built-in")
            announce(url, token)

        def on_stop() -> None:
            _notify_systemd("STOPPING=1")
            # Jobs can be interrupted safely at any point, so exit after a timeout instead of waiting for
            # them.
            exit_timer = threading.Timer(_MAX_SHUTDOWN_SECONDS, os._exit, [0])
            exit_timer.daemon = True
            exit_timer.start()
            memory.learner.close()

        config = uvicorn.Config(
            create_app(memory, OwnerTokens(home, settings, command_token)),
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_SECONDS,
        )
        _DaemonServer(config, on_ready, on_stop).run([listener])
