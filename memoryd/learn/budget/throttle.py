"""Throttling of background work during a live chat, after an LLM failure and at shutdown."""

import threading
import time

_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 5, 600
# Background work stops yielding to chat, for one batch, after either limit.
MAX_CANCELLED_CALLS = 3
MAX_DEFERRAL_SECONDS = 1800


class BackgroundThrottle:
    def __init__(self, yields_to_chat: bool, idle_seconds: float) -> None:
        self._yields_to_chat = yields_to_chat
        self._idle_seconds = idle_seconds
        self._chat_live_until = self._paused_until = self._backoff_seconds = self._deferred_since = 0.0
        self._cancelled_call_count = 0
        self._is_call_protected = self._was_batch_protected = False
        self._cancel_events: set[threading.Event] = set()
        self.stop_event = threading.Event()

    def record_chat_activity(self) -> None:
        if self._yields_to_chat:
            if not self.is_chat_live:
                self._deferred_since = time.monotonic()
            self._chat_live_until = time.monotonic() + self._idle_seconds
            if not self._is_call_protected:
                self.cancel_calls()

    @property
    def is_chat_live(self) -> bool:
        return time.monotonic() < self._chat_live_until

    @property
    def _is_overdue(self) -> bool:
        return self.is_chat_live and time.monotonic() - self._deferred_since > MAX_DEFERRAL_SECONDS

    @property
    def is_yielding(self) -> bool:
        """Whether background work is suspended for a live chat."""
        return self.is_chat_live and not (self._is_overdue or self._is_call_protected)

    @property
    def is_starved(self) -> bool:
        """Whether background work advances only by taking priority over chat."""
        return self._was_batch_protected or self._is_call_protected or self._cancelled_call_count > 1

    @property
    def can_work(self) -> bool:
        return not (self.stop_event.is_set() or self.is_yielding or self.remaining_backoff_seconds)

    @property
    def remaining_backoff_seconds(self) -> float:
        return max(0.0, self._paused_until - time.monotonic())

    def start_backoff(self, min_seconds: float | None = None) -> None:
        """Suspend background work for at least `min_seconds`. Each consecutive call doubles the backoff."""
        self._backoff_seconds = min(
            max(2 * self._backoff_seconds, _INITIAL_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS
        )
        self._paused_until = time.monotonic() + max(self._backoff_seconds, min(min_seconds or 0, 86_400))
        self._restore_chat_priority()

    def reset_backoff(self) -> None:
        self._backoff_seconds = self._paused_until = 0.0

    def record_cancellation(self) -> None:
        self._cancelled_call_count += 1

    def record_progress(self) -> None:
        """Record that a batch or a consolidation has finished, which gives priority back to chat."""
        self._was_batch_protected = self._is_call_protected
        self._restore_chat_priority()

    def _restore_chat_priority(self) -> None:
        self._is_call_protected = False
        self._cancelled_call_count, self._deferred_since = 0, time.monotonic()

    def begin_call(self) -> threading.Event:
        """Return an event that is set when the background LLM call must be cancelled.

        Pass it to `end_call` afterwards.
        """
        self._is_call_protected |= self._is_overdue or self._cancelled_call_count >= MAX_CANCELLED_CALLS
        self._cancel_events.add(cancel_event := threading.Event())
        if self.stop_event.is_set() or self.is_yielding:
            cancel_event.set()
        return cancel_event

    def end_call(self, cancel_event: threading.Event) -> None:
        self._cancel_events.discard(cancel_event)

    def cancel_calls(self) -> None:
        for cancel_event in self._cancel_events.copy():
            cancel_event.set()
