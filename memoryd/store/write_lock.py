"""An in-process queue for SQLite's write lock, with pauses that let other programs write."""

import threading
import time

# A waiting SQLite client tries the lock every 100 ms, and commonly gives up after 5 s.
_GAP_SECONDS = 0.12
_SECONDS_BETWEEN_GAPS = 1.5


class SqliteWriteQueue:
    """Serializes writer threads, because SQLite's busy handler polls slowly.

    Periodic gaps avoid starving other programs.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_lock = threading.Lock()  # stops a batched job from overtaking a waiting thread
        self._held_seconds = self._acquired_at = self._released_at = 0.0

    def acquire(self, timeout: float) -> bool:
        """Acquire the lock, first pausing if a gap is due. Return False after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        if not self._entry_lock.acquire(timeout=timeout):
            return False
        try:
            if not self._lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
                return False
        finally:
            self._entry_lock.release()
        remaining_gap_seconds = self._released_at + _GAP_SECONDS - time.monotonic()
        if remaining_gap_seconds <= 0 or self._held_seconds >= _SECONDS_BETWEEN_GAPS:
            try:
                time.sleep(max(remaining_gap_seconds, 0))
            except KeyboardInterrupt:
                self._lock.release()
                raise
            self._held_seconds = 0.0
        self._acquired_at = time.monotonic()
        return True

    def release(self) -> None:
        self._released_at = time.monotonic()
        self._held_seconds += self._released_at - self._acquired_at
        self._lock.release()
