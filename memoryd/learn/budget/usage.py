"""Token accounting for background LLM calls, with the daily cap and cancellation during a live chat."""

import threading
from datetime import date, datetime

from memoryd.core.config import Settings
from memoryd.core.errors import JobFailedError
from memoryd.core.types import Json
from memoryd.learn.budget.throttle import BackgroundThrottle
from memoryd.learn.prompts.schema import PromptTemplate
from memoryd.llm.client import LlmClient
from memoryd.store.database import Database
from memoryd.store.system import usage


class TokenCapReachedError(JobFailedError):
    pass


class TokenUsageTracker:
    def __init__(self, db: Database, settings: Settings, throttle: BackgroundThrottle) -> None:
        self._db, self._settings, self._throttle = db, settings, throttle
        self.response_count = 0  # calls that consumed tokens

    def is_cap_reached(self, fraction: float = 1) -> bool:
        if not self._settings.llm.base_url:
            return False
        with self._db.read() as session:
            return (
                0
                < self._settings.llm.daily_token_cap * fraction
                <= usage.count_tokens_on_day(session, self._get_today())
            )

    def send_prompt(
        self,
        llm: LlmClient,
        prompt: PromptTemplate,
        text: str,
        max_tokens: int,
        *,
        cancellable: bool,
        capped: bool,
    ) -> Json:
        """Send `prompt` with `text` and record the usage.

        If `capped`, raise `TokenCapReachedError` at the daily cap; if `cancellable`, a live chat cancels the
        call.
        """

        def record_usage(prompt_tokens: int, completion_tokens: int) -> None:
            self.response_count += 1
            with self._db.transaction() as session:
                usage.record_usage(session, self._get_today(), prompt.job, prompt_tokens, completion_tokens)

        if capped and self.is_cap_reached():
            raise TokenCapReachedError("The daily token cap is reached. Work resumes tomorrow.")
        cancel_event = self._throttle.begin_call() if cancellable else threading.Event()
        try:
            return llm.request_json(
                prompt.instructions,
                text,
                prompt.schema,
                name=prompt.job,
                max_tokens=max_tokens,
                cancel=cancel_event,
                on_usage=record_usage,
            )
        finally:
            self._throttle.end_call(cancel_event)

    def _get_today(self) -> date:
        return datetime.now(self._settings.zone).date()
