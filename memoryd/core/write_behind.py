"""A queue of writes that one thread runs in order, so that no reply waits for the database."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import structlog

log = structlog.get_logger()


class WriteBehindQueue:
    def __init__(self, name: str) -> None:
        self._name = name
        self._executor = ThreadPoolExecutor(1, thread_name_prefix=name)
        self._lock = threading.Lock()
        self._keys_by_write: dict[Future[None], str | None] = {}

    def submit_write(self, write: Callable[[], None], key: str | None = None) -> None:
        """Queue `write`. `key` labels it for `get_pending_writes`."""
        with self._lock:
            future = self._executor.submit(self._run_write, write)
            self._keys_by_write[future] = key
        future.add_done_callback(self._remove_write)

    def get_pending_writes(self) -> dict[Future[None], str | None]:
        """Return the unfinished writes and their keys, oldest first."""
        with self._lock:
            return dict(self._keys_by_write)

    def flush(self, timeout_seconds: float | None = None) -> None:
        """Wait for the writes that were queued before this call."""
        wait(self.get_pending_writes(), timeout_seconds)

    def close(self, timeout_seconds: float | None = None) -> None:
        """Wait for the pending writes, and cancel those that have not started after `timeout_seconds`."""
        self.flush(timeout_seconds)
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _run_write(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            # The error's message may quote a chat.
            log.warning("write_failed", queue=self._name, error=type(error).__name__)

    def _remove_write(self, future: Future[None]) -> None:
        with self._lock:
            del self._keys_by_write[future]
