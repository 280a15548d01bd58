"""Low-cost change detection for another application's table."""

import time
from collections.abc import Sequence
from pathlib import Path
from time import monotonic

from memoryd.sources.tracking import get_file_signature
from memoryd.store.transfer.external import ExternalDatabase

# SQLite writes its file shortly before a commit is visible, so a file modified this recently is reread.
_RECENT_WRITE_SECONDS = 2
# A checksum reads the whole table. After a slow one, wait for its duration times this factor.
_SLOW_CHECKSUM_SECONDS, _BUSY_BACKOFF_FACTOR = 0.25, 19
# Without a commit on the server, only a view that depends on time or a remote server can have changed.
_IDLE_BACKOFF_FACTOR = 500


class TableChangeDetector:
    def __init__(self, external_db: ExternalDatabase, table: str, columns: Sequence[str]) -> None:
        self._external_db, self._table, self._columns = external_db, table, columns
        self._checksum: object = None
        self._commits = ""
        self._checksum_time = self._checksum_seconds = 0.0

    def get_change_token(self) -> object:
        """Return a value that changes when the table does, or None if that cannot be determined."""
        if not (file := self._external_db.file):
            return self._get_throttled_checksum()
        signatures = [get_file_signature(file), get_file_signature(Path(f"{file}-wal"))]
        is_recent = any(
            signature and abs(time.time() - signature[0] / 1e9) < _RECENT_WRITE_SECONDS
            for signature in signatures
        )
        return None if is_recent else signatures

    def _get_throttled_checksum(self) -> object:
        # First, so that one made during the checksum is not missed.
        commits = self._external_db.get_transaction_snapshot()
        if commits == self._commits:
            backoff_seconds = self._checksum_seconds * _IDLE_BACKOFF_FACTOR
        else:
            backoff_seconds = (
                self._checksum_seconds * _BUSY_BACKOFF_FACTOR
                if self._checksum_seconds > _SLOW_CHECKSUM_SECONDS
                else 0
            )
        if (start_time := monotonic()) >= self._checksum_time + backoff_seconds:
            self._checksum = self._external_db.compute_checksum(self._table, self._columns)
            self._commits, self._checksum_time = commits, monotonic()
            self._checksum_seconds = self._checksum_time - start_time
        return self._checksum
