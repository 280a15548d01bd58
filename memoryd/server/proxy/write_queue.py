"""The proxy's deferred writes: exchanges, counters and problems."""

import asyncio
import threading
import time
from collections import Counter
from functools import partial

import structlog

from memoryd.core.errors import MemorydError
from memoryd.core.write_behind import WriteBehindQueue
from memoryd.memory import Memory
from memoryd.server.proxy.transcript import ChatExchange

log = structlog.get_logger()

WRITE_WAIT_SECONDS = 0.25
CLOSE_TIMEOUT_SECONDS = 5
STATUS_INTERVAL_SECONDS = 5
MAX_PENDING_WRITES = 1000


def describe_error(error: Exception) -> str:
    """Return the message of a memoryd `error`, or only the type of any other, whose text may quote a chat."""
    return str(error) if isinstance(error, MemorydError) else f"{type(error).__name__}."


class ProxyWriteQueue:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._writer = WriteBehindQueue("proxy-writes")
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._problems: dict[str, str | None] = {}
        self._reported_problems: dict[str, str | None] = {}
        self._next_status_time = 0.0

    def increment_counter(self, outcome: str) -> None:
        with self._lock:
            self._counts[f"proxy_{outcome}"] += 1

    def report_problem(self, topic: str, error_message: str | None) -> None:
        """Set the `error_message` that `memoryd status` shows for `topic`. None clears it."""
        with self._lock:
            self._problems[f"proxy_{topic}"] = error_message

    def flush(self) -> None:
        """Queue a write of the counters and problems, after the pending exchanges."""
        self._writer.submit_write(self._write_status)

    def enqueue_exchange(self, space: str, chat: str | None, exchange: ChatExchange) -> None:
        if self._count_pending_exchanges() < MAX_PENDING_WRITES:
            self._writer.submit_write(partial(self._write_exchange, space, chat, exchange), key=space)
        else:
            self._report_write_failure("Too many exchanges wait for the database.")

    async def wait_for_writes(self, space: str) -> None:
        """Wait briefly for the pending writes of `space`, so that its latest messages can be recalled."""
        if futures := [future for future, key in self._writer.get_pending_writes().items() if key == space]:
            await asyncio.wait([asyncio.wrap_future(futures[-1])], timeout=WRITE_WAIT_SECONDS)

    def drain_writes(self) -> None:
        """Block until the writes that were queued before this call have finished."""
        self._writer.flush()

    def close(self) -> None:
        self._writer.close(CLOSE_TIMEOUT_SECONDS)

    def _count_pending_exchanges(self) -> int:
        return sum(key is not None for key in self._writer.get_pending_writes().values())

    def _write_exchange(self, space: str, chat: str | None, exchange: ChatExchange) -> None:
        try:
            if self._memory.recorder.quotes_recent_reply(space, exchange.task_input):
                self.increment_counter("frontend_tasks")
                return
            was_recorded = self._memory.recorder.record_window(space, exchange.window, exchange.reply, chat)
        except Exception as error:
            self._report_write_failure(describe_error(error))
        else:
            self.increment_counter("recorded" if was_recorded else "recorded_by_another_route")
            self.report_problem("recording", None)

    def _report_write_failure(self, reason: str) -> None:
        log.warning("proxy_recording_failed", cause=reason)
        self.increment_counter("recording_failed")
        self.report_problem("recording", f"The proxy could not record an exchange: {reason}")

    def _write_status(self) -> None:
        # Pending exchanges have priority. Each is followed by a flush, so the status is written later.
        if time.monotonic() < self._next_status_time and self._count_pending_exchanges():
            return
        self._next_status_time = time.monotonic() + STATUS_INTERVAL_SECONDS
        with self._lock:
            counts, self._counts = self._counts, Counter()
            problems, self._problems = self._problems, {}
        for topic, error_message in problems.items() - self._reported_problems.items():
            self._memory.status.set_problem(topic, error_message)
        self._reported_problems |= problems
        for name, increment in counts.items():
            self._memory.status.increment_counter(name, increment)
