"""Storage of new messages, and ingestion of the rows that other programs write to `message`."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from memoryd.core.types import Message
from memoryd.learn.budget.throttle import BackgroundThrottle
from memoryd.store.database import Database
from memoryd.store.messages import ingestion, messages
from memoryd.store.messages.naive_times import NaiveTimeRule

__all__ = ["IngestionService", "NaiveTimeRule"]

_INGEST_TIMEOUT_SECONDS = 0.25


class IngestionService:
    def __init__(self, db: Database, throttle: BackgroundThrottle) -> None:
        self._db, self._throttle = db, throttle
        self._newest_turn_id: int | None = None
        self._executor = ThreadPoolExecutor(1, "ingestion")
        self._overdue_jobs: set[Future[int]] = set()  # no new job is submitted while one is blocked

    def add_messages(self, space: str, chat: str, new_messages: Sequence[Message]) -> list[int | None]:
        self.record_chat_activity()
        with self._db.write(space) as tx:
            return messages.add_messages(tx, chat, new_messages)

    def load_time_rule(self) -> NaiveTimeRule:
        with self._db.read() as session:
            return NaiveTimeRule.load_rule(session)

    def record_chat_activity(self) -> None:
        self._throttle.record_chat_activity()

    def ingest_pending_changes(self, wait_for_lock: bool = True) -> bool:
        """Drain `message_change` into `turn`. Return True if rows were queued or vectors are pending.

        If `wait_for_lock` is False, skip PostgreSQL spaces that stay locked for 50 ms.
        """
        queue_status = ingestion.get_queue_status(self._db)
        if queue_status.has_pending_rows or self._newest_turn_id not in (None, queue_status.newest_turn_id):
            self.record_chat_activity()
        self._newest_turn_id = queue_status.newest_turn_id
        while queue_status.has_pending_rows and ingestion.ingest_next_batch(self._db, wait_for_lock):
            if self._throttle.stop_event.is_set():
                break
        return queue_status.has_pending_rows or queue_status.has_pending_vectors

    def ingest_before_read(self) -> None:
        """Ingest one batch of queued rows before a read, waiting at most `_INGEST_TIMEOUT_SECONDS`."""
        if (
            all(job.done() for job in self._overdue_jobs)
            and ingestion.get_queue_status(self._db).has_pending_rows
        ):
            job = self._executor.submit(ingestion.ingest_next_batch, self._db, wait_for_lock=False)
            self._overdue_jobs = wait([job], _INGEST_TIMEOUT_SECONDS).not_done

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
