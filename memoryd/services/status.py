"""The status report: queue sizes, failures, active problems and token usage."""

import math
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

from memoryd.core.config import Settings
from memoryd.core.types import TurnState
from memoryd.learn.consolidation.steps import PROBLEM_TOPIC_PREFIX
from memoryd.learn.scheduler import Learner
from memoryd.llm.compatibility import format_host
from memoryd.recall.engine import Recall
from memoryd.services.ingestion import IngestionService
from memoryd.store import end_users
from memoryd.store.database import Database, Session
from memoryd.store.messages import extraction_queue
from memoryd.store.system import spaces, state, usage
from memoryd.store.tables import Turn

_USAGE_DAYS = 30
_MAX_REPORTED_FAILURES = 20
_STARVATION_MESSAGE = (
    "Chat leaves the LLM too little idle time for extraction, so some batches run during chat and can delay "
    "a reply. Use a faster model or a separate endpoint."
)


class FailureView(BaseModel):
    id: int
    space: str
    cause: str
    unreadable: bool  # its row must be updated or deleted, since a retry cannot help


class UsageView(BaseModel):
    day: str
    job: str
    calls: int
    prompt_tokens: int
    completion_tokens: int


class StatusView(BaseModel):
    messages: int
    unindexed: int
    pending: int
    held: int  # the part of `pending` that is imported history awaiting acceptance
    failed: int
    extractor: str
    embedder: str
    paused: str | None = None
    retry_at: datetime | None = None  # the next attempt after a failure
    failures: list[FailureView] = []
    # The following fields describe the whole installation, so only the owner receives them.
    llm: str | None = None
    problems: dict[str, str] = {}
    daily_token_cap: int | None = None
    usage: list[UsageView] = []
    counters: dict[str, int] = {}


def _build_failure_view(turn: Turn) -> FailureView:
    is_unreadable = turn.state == TurnState.UNREADABLE
    return FailureView(id=turn.id, space=turn.space, cause=turn.problem or "", unreadable=is_unreadable)


class StatusService:
    def __init__(
        self, db: Database, settings: Settings, recall: Recall, learner: Learner, ingestion: IngestionService
    ) -> None:
        self._db, self._settings, self._recall = db, settings, recall
        self._learner, self._ingestion = learner, ingestion
        self.job_errors: dict[str, str] = {}  # not stored, because the database may be the cause

    def get_status(
        self, space_names: extraction_queue.SpaceFilter = None, is_owner: bool = True
    ) -> StatusView:
        self._ingestion.ingest_before_read()
        settings, recall, learner = self._settings, self._recall, self._learner
        url, pause_reason = settings.llm.base_url, None
        backoff = timedelta(seconds=math.ceil(learner.throttle.remaining_backoff_seconds))
        retry_at = (datetime.now(UTC) + backoff).astimezone(settings.zone) if backoff else None
        if url and learner.usage_tracker.is_cap_reached():
            pause_reason = (
                f"The daily cap of {settings.llm.daily_token_cap:,} tokens is reached. Work resumes tomorrow."
            )
        elif retry_at:
            pause_reason = f"The last attempt failed. The next is at {retry_at:%Y-%m-%d %H:%M:%S %Z}."
        elif learner.throttle.is_yielding:
            pause_reason = "A chat is using the LLM's machine. Work resumes when it is idle."
        unindexed_count = recall.count_unindexed(space_names)
        with self._db.read() as session:
            counts = extraction_queue.count_by_state(session, space_names)
            failures = extraction_queue.list_failed_turns(session, space_names, _MAX_REPORTED_FAILURES)
            status = StatusView(
                **counts | {"held": counts["held"] if url else 0},  # type: ignore[arg-type]
                unindexed=unindexed_count,
                extractor="llm" if url else "built-in",
                embedder=recall.get_embedder_status(),
                paused=pause_reason,
                retry_at=retry_at,
                failures=[*map(_build_failure_view, failures)],
            )
            if is_owner:
                first_day = datetime.now(settings.zone).date() - timedelta(days=_USAGE_DAYS - 1)
                status.llm = url and " at ".join(filter(None, (settings.llm.model, format_host(url))))
                status.problems = (
                    self._get_stored_problems(session)
                    | end_users.find_single_use_problems(session)
                    | learner.find_quality_problems()
                    | self._get_process_errors()
                )
                if learner.throttle.is_starved and status.pending > status.held:
                    status.problems["shared GPU"] = _STARVATION_MESSAGE
                status.daily_token_cap = settings.llm.daily_token_cap or None
                status.usage = [
                    UsageView(**row.model_dump()) for row in usage.list_usage_since(session, first_day)
                ]
                status.counters = state.get_counters(session)
        return status

    def set_problem(self, topic: str, error_message: str | None) -> None:
        """Set the `error_message` that the status shows for `topic`. None clears it."""
        state.set_problem(self._db, topic, error_message)

    def increment_counter(self, name: str, increment: int) -> None:
        state.increment_counter(self._db, name, increment)

    def check_database(self) -> str:
        """Raise if the database is damaged. Otherwise return its file path, or "PostgreSQL"."""
        self._db.check_integrity()
        return str(self._db.path or "PostgreSQL")

    def _get_stored_problems(self, session: Session) -> dict[str, str]:
        """Return the stored problems by topic, except those of an LLM or a space that has been removed."""

        def is_applicable(topic: str) -> bool:
            has_llm = self._learner.llm is not None
            if (space := topic.removeprefix(PROBLEM_TOPIC_PREFIX)) != topic:
                return has_llm and any(row.name == space for row in spaces.list_spaces(session))
            return has_llm or topic not in ("llm", "history")

        problems = state.get_problems(session)
        return {topic: problem["message"] for topic, problem in problems.items() if is_applicable(topic)}

    def _get_process_errors(self) -> dict[str, str]:
        """Return this process's errors by topic, each distinct error once even if several jobs have it."""
        errors = {"database": self._db.last_write_error} | self.job_errors
        topics = {error_message: topic for topic, error_message in reversed(errors.items()) if error_message}
        return {topic: error_message for error_message, topic in topics.items()}
